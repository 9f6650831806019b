"""For a release's model card: the code that loads each built-in format with its consumer's library."""

import posixpath
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import BUILT_IN, format_class
from weightsmith.formats.safetensors import INDEX_SUFFIX
from weightsmith.models.kinds.snippets import (
    ModelFolder,
    import_line,
    literal,
    native_code,
    preprocessor_code,
)
from weightsmith.storage.side_files import MODEL_MARKS

# The Hub's names for the libraries that open each format, the most usable first.
HUB_LIBRARIES = {
    "gguf": "gguf",
    "onnx": "onnx",
    "openvino": "openvino",
    "litert": "litert",
    "executorch": "executorch",
    "ncnn": "ncnn",
    "pt2": "pytorch",
    "torchscript": "pytorch",
    "torch": "pytorch",
    "m2m": "pytorch",
    "safetensors": "safetensors",
}
# These formats hold only language models.
LANGUAGE_FORMATS = ("gguf",)
# Those of the formats whose files say by their names what they are, also if a command wrote them.
_SUFFIXES = {
    ".onnx": "onnx",
    ".gguf": "gguf",
    ".pt2": "pt2",
    ".pte": "executorch",
    ".tflite": "litert",
    ".torchscript": "torchscript",
    ".sparse.safetensors": "sparse",
    ".safetensors": "safetensors",
}
# The ending of a graph's main file, for the formats whose artifact is always a folder.
_GRAPH_SUFFIXES = {"openvino": ".xml", "ncnn": ".param"}
_INDEXED = ("bins", "tkdnn")

_SPARSE_DECODER = """import json

import ml_dtypes  # For bfloat16.
import numpy as np
from safetensors import safe_open


def load_sparse(path):
    with safe_open(path, "numpy") as file:
        entries = json.loads(file.metadata()["tensors"])
        parts = {key: file.get_tensor(key) for key in file.keys()}
    tensors = {}
    for name, entry in entries.items():
        encoding = entry["encoding"]
        if encoding in ("dense", "tied"):
            tensors[name] = parts[name] if encoding == "dense" else tensors[entry["to"]]
            continue
        flat = np.zeros(np.prod(entry["shape"], dtype=int), parts[f"{name}:values"].dtype)
        if encoding == "bitmask":
            where = np.flatnonzero(np.unpackbits(parts[f"{name}:mask"], bitorder="little"))
        elif encoding == "coo":
            where = parts[f"{name}:positions"]
        else:
            counts = np.diff(parts[f"{name}:row_ends"].astype(int), prepend=0)
            starts = np.arange(0, flat.size, flat.size // counts.size)
            where = np.repeat(starts, counts) + parts[f"{name}:columns"].astype(int)
        flat[where] = parts[f"{name}:values"]
        if (signs := parts.get(f"{name}:negative_zeros")) is not None:
            flat[np.flatnonzero(np.unpackbits(signs, bitorder="little"))] = -0.0
        tensors[name] = flat.reshape(entry["shape"])
    return tensors
"""


class Snippet(NamedTuple):
    """One block of code."""

    language: str
    code: str


class Released(NamedTuple):
    """An artifact of a release."""

    options: Mapping[str, Any]
    details: Mapping[str, Any]
    # Each graph's details, if it is a folder of graphs.
    graphs: Mapping[str, Any]
    folder: ModelFolder
    # The recorded recipe that it belongs to.
    recipe: Mapping[str, Any]

    @property
    def format(self) -> str:
        return str(self.options["format"])


class _File(NamedTuple):
    """A file that a consumer opens."""

    format: str
    # In the release.
    path: str
    # Of the artifact that it is, or is copied from.
    options: Mapping[str, Any]
    # Tells its variable from those of the artifact's other files.
    label: str = ""


class _Code(NamedTuple):
    imports: str
    statements: str


def is_native(options: Mapping[str, Any]) -> bool:
    """Whether the library of the recipe's kind opens an artifact with these options."""
    return "native" in (options["format"], options.get("load"))


def snippets(artifact: Released) -> list[Snippet]:
    """The blocks that load one artifact, from the release's folder. None if nothing is known to read it."""
    folder = artifact.folder
    if artifact.format not in BUILT_IN:
        return _plugin_snippets(artifact, folder)
    if is_native(artifact.options):
        return _native_snippets(folder, artifact.options, artifact.recipe)
    if artifact.format == "bundle":
        return _bundle_snippets(artifact, folder)
    if artifact.format == "command":
        return _command_snippets(artifact, folder)
    return _of_files(_own_files(artifact, folder)) + _python(preprocessor_code(folder))


def _native_snippets(
    folder: ModelFolder, options: Mapping[str, Any], recipe: Mapping[str, Any]
) -> list[Snippet]:
    return _python(native_code(folder, options.get("variant"), recipe.get("model") or {}))


def _own_files(artifact: Released, folder: ModelFolder) -> list[_File]:
    """The main file of each of the artifact's graphs, or its only one."""
    name = artifact.format
    if name == "safetensors" and artifact.options.get("shard_size"):
        return [_File(name, folder.path.removesuffix(INDEX_SUFFIX) + INDEX_SUFFIX, artifact.options)]
    if graphs := artifact.graphs:
        suffix = _GRAPH_SUFFIXES.get(name) or format_class(name).suffix
        paths = _graph_paths(graphs, suffix, folder)
        return [_File(name, path, artifact.options, graph) for graph, path in paths.items()]
    if name in _GRAPH_SUFFIXES:
        return [_File(name, f"{folder.path}/model{_GRAPH_SUFFIXES[name]}", artifact.options)]
    return [_File(name, folder.path, artifact.options)]


def _graph_paths(graphs: Iterable[str], suffix: str, folder: ModelFolder) -> dict[str, str]:
    """Each graph's path in the release. That of a pipeline's component is in the component's subfolder."""
    paths = {}
    for graph in graphs:
        name = f"{graph}/model{suffix}"
        if not any(each == name or each.startswith(f"{name}/") for each in folder.names):
            name = graph + suffix
        paths[graph] = f"{folder.path}/{name}"
    return paths


def _plugin_snippets(artifact: Released, folder: ModelFolder) -> list[Snippet]:
    try:
        format_type = format_class(artifact.format)
    except WeightsmithError:
        return []
    calls = [(folder.path, artifact.details)]
    if graphs := artifact.graphs:
        paths = _graph_paths(graphs, format_type.suffix, folder)
        calls = [(paths[graph], details) for graph, details in graphs.items()]
    return [
        snippet for path, details in calls for snippet in _python(format_type.snippet(path, dict(details)))
    ]


def _command_snippets(artifact: Released, folder: ModelFolder) -> list[Snippet]:
    paths = [f"{folder.path}/{name}" for name in folder.names] or [folder.path]
    if files := [_File(name, path, {}, _label(path)) for path in paths if (name := _format_by_name(path))]:
        return _of_files(files)
    load = artifact.options.get("load") or ""
    target = load if isinstance(load, str) else load.get("_target_", "")
    imported = import_line(target)
    if imported is None or artifact.recipe.get("graphs"):
        return []
    statement, name = imported
    keywords = "" if isinstance(load, str) else _keywords(load)
    return _python(
        f"from pathlib import Path\n\n{statement}\n\nrun = {name}(Path({literal(folder.path)}){keywords})"
    )


def _keywords(target: Mapping[str, Any]) -> str:
    return "".join(
        f", {key}={value!r}" for key, value in target.items() if key.isidentifier() and key[0] != "_"
    )


def _bundle_snippets(bundle: Released, folder: ModelFolder) -> list[Snippet]:
    """A whole artifact in the bundle is loaded as it is elsewhere, and a file of one by its ending."""
    paths = [f"{folder.path}/{each}" for each in folder.names]
    found: list[Snippet] = []
    files: dict[str, _File] = {}
    for target, source in bundle.options["files"].items():
        name, _, pattern = source.partition("/")
        # A file of the project's is of no artifact.
        options = bundle.recipe["artifacts"].get(name)
        if options is None:
            continue
        format_name = options["format"]
        place = posixpath.normpath(f"{folder.path}/{target}")
        inside = [path for path in paths if path.startswith(f"{place}/")]
        is_whole = not pattern and (place in paths or format_name in _INDEXED)
        if is_native(options):
            names = tuple(path.removeprefix(f"{place}/") for path in inside)
            if is_whole or (not pattern and not MODEL_MARKS.isdisjoint(names)):
                copy = ModelFolder(folder.release, place, names, folder.kind)
                found += _native_snippets(copy, options, bundle.recipe)
        elif format_name in _LOADERS:
            main_files = [place] if is_whole else _main_files(options, [place] if place in paths else inside)
            for path in main_files:
                files.setdefault(path, _File(format_name, path, options, _label(path)))
    return found + _of_files(files.values())


def _main_files(options: Mapping[str, Any], paths: list[str]) -> list[str]:
    """Those of the copies of an artifact's files that a consumer opens."""
    name = options["format"]
    suffix = _GRAPH_SUFFIXES.get(name) or format_class(name).suffix
    if options.get("shard_size"):
        suffix = INDEX_SUFFIX
    return [path for path in paths if suffix and _has_suffix(path, suffix)]


def _has_suffix(path: str, suffix: str) -> bool:
    """Whether a path ends so, and not in a longer ending of another format."""
    return path.endswith(suffix) and _format_by_name(path) == _format_by_name(suffix)


def _format_by_name(path: str) -> str | None:
    return next((name for suffix, name in _SUFFIXES.items() if path.endswith(suffix)), None)


def _label(path: str) -> str:
    return posixpath.basename(path).partition(".")[0]


def _of_files(files: Iterable[_File]) -> list[Snippet]:
    """One block of Python for each format among the files, and a command for each GGUF file."""
    by_format: dict[str, list[_File]] = {}
    for file in files:
        by_format.setdefault(file.format, []).append(file)
    found = []
    for name, group in by_format.items():
        if name == "gguf":
            commands = [
                f"llama-completion -m {shlex.quote(f'./{file.path}')} -p Hello -n 32 -no-cnv"
                for file in group
            ]
            found.append(Snippet("sh", "\n".join(commands)))
        codes = [_LOADERS[name](file, prefix) for file, prefix in zip(group, _prefixes(group), strict=True)]
        imports = "\n".join(dict.fromkeys(code.imports for code in codes))
        found += _python("\n".join([imports, "", *(code.statements for code in codes)]))
    return found


def _prefixes(files: list[_File]) -> list[str]:
    """What each file's variable starts with, so that they all differ."""
    if len(files) == 1:
        return [""]
    labels = [file.label for file in files]
    if len(set(labels)) == len(labels) and all(label.isidentifier() for label in labels):
        return [f"{label}_" for label in labels]
    return [f"file{number}_" for number in range(1, len(files) + 1)]


def _python(code: str | None) -> list[Snippet]:
    return [Snippet("python", code)] if code else []


def _torch(file: _File, prefix: str) -> _Code:
    envelope = file.options.get("envelope")
    keys = "".join(f"[{literal(key)}]" for key in envelope["weights"].split("/")) if envelope else ""
    return _Code(
        "import torch", f"{prefix}state_dict = torch.load({literal(file.path)}, weights_only=True){keys}"
    )


def _safetensors(file: _File, prefix: str) -> _Code:
    if not file.path.endswith(INDEX_SUFFIX):
        return _Code(
            "from safetensors.torch import load_file", f"{prefix}state_dict = load_file({literal(file.path)})"
        )
    return _Code(
        "import json\nfrom pathlib import Path\n\nfrom safetensors.torch import load_file",
        f"index = Path({literal(file.path)})\n"
        f"{prefix}state_dict = {{}}\n"
        'for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):\n'
        f"    {prefix}state_dict |= load_file(index.with_name(shard))",
    )


def _bins(file: _File, prefix: str) -> _Code:
    return _Code(
        "import json\nfrom pathlib import Path\n\nimport ml_dtypes  # For bfloat16.\nimport numpy as np",
        f"folder = Path({literal(file.path)})\n"
        f"{prefix}tensors = {{\n"
        '    each["tensor"]: np.fromfile(folder / each["file"], each["dtype"]).reshape(each["shape"])\n'
        '    for each in json.loads((folder / "index.json").read_bytes())["files"]\n'
        "}",
    )


def _tkdnn(file: _File, prefix: str) -> _Code:
    return _Code(
        "import json\nfrom pathlib import Path\n\nimport numpy as np",
        "# Each file in layers/ goes to the constructor of a tkDNN layer, in the order of index.json.\n"
        f"folder = Path({literal(file.path)})\n"
        f'{prefix}network = json.loads((folder / "index.json").read_bytes())\n'
        f'{prefix}layers = {{file.stem: np.fromfile(file, "<f4") for file in folder.glob("layers/*.bin")}}',
    )


def _ncnn(file: _File, prefix: str) -> _Code:
    weights = file.path.removesuffix(".param") + ".bin"
    return _Code(
        "import ncnn",
        f"{prefix}net = ncnn.Net()\n{prefix}net.load_param({literal(file.path)})\n"
        f"{prefix}net.load_model({literal(weights)})",
    )


def _one_line(imports: str, statement: str) -> Callable[[_File, str], _Code]:
    """A loader whose statement has {} in place of the path."""
    return lambda file, prefix: _Code(imports, prefix + statement.format(literal(file.path)))


_LOADERS: dict[str, Callable[[_File, str], _Code]] = {
    "torch": _torch,
    "m2m": _torch,
    "safetensors": _safetensors,
    "sparse": _one_line(_SPARSE_DECODER, "tensors = load_sparse({})"),
    "bins": _bins,
    "tkdnn": _tkdnn,
    "onnx": _one_line("import onnxruntime", "session = onnxruntime.InferenceSession({})"),
    "pt2": _one_line("import torch", "model = torch.export.load({}).module()"),
    "torchscript": _one_line("import torch", "model = torch.jit.load({})"),
    "openvino": _one_line("import openvino", 'model = openvino.Core().compile_model({}, "CPU")'),
    "executorch": _one_line(
        "from executorch.runtime import Runtime", "program = Runtime.get().load_program({})"
    ),
    "ncnn": _ncnn,
    "litert": _one_line(
        "from ai_edge_litert.interpreter import Interpreter", "run = Interpreter({}).get_signature_runner()"
    ),
    "gguf": _one_line("from gguf import GGUFReader", "reader = GGUFReader({})"),
}
