"""The code that loads each released artifact with its consumer's library, from the release's folder."""

import posixpath
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import BUILT_IN, format_class
from weightsmith.formats.safetensors import INDEX_SUFFIX
from weightsmith.release.card.libraries import ModelFolder, import_line, native_code, preprocessor_code
from weightsmith.release.card.markup import literal
from weightsmith.release.overview import ShownArtifact, ShownModel, graph_details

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


def folder_of(
    model: ShownModel, artifact: ShownArtifact, kind: Mapping[str, Any], release: Path
) -> ModelFolder:
    """An artifact's main file or folder, with the names of the files in it."""
    file = artifact.at("options", "file")
    names = [
        each.path.removeprefix(f"{file}/") for each in artifact.files if each.path.startswith(f"{file}/")
    ]
    return ModelFolder(release, f"{model.name}/{file}", tuple(names), kind)


def is_native(artifact: ShownArtifact) -> bool:
    """Whether the library of the recipe's kind opens it."""
    return artifact.format == "native" or artifact.options.get("load") == "native"


def snippets(
    model: ShownModel, artifact: ShownArtifact, folder: ModelFolder, constructor: Mapping[str, Any]
) -> list[Snippet]:
    """The blocks that load one artifact. There are none if nothing is known to read it."""
    if artifact.format not in BUILT_IN:
        return _plugin_snippets(artifact, folder)
    if is_native(artifact):
        return _python(native_code(folder, artifact.options.get("variant"), constructor))
    if artifact.format == "bundle":
        return _bundle_snippets(model, artifact, folder, constructor)
    if artifact.format == "command":
        return _command_snippets(artifact, folder)
    return _of_files(_own_files(artifact, folder)) + _python(preprocessor_code(folder))


def _own_files(artifact: ShownArtifact, folder: ModelFolder) -> list[_File]:
    """The main file of each of the artifact's graphs, or its only one."""
    name = artifact.format
    if name == "safetensors" and artifact.options.get("shard_size"):
        return [_File(name, folder.path.removesuffix(INDEX_SUFFIX) + INDEX_SUFFIX, artifact.options)]
    if graphs := graph_details(artifact.manifest or {}):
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


def _plugin_snippets(artifact: ShownArtifact, folder: ModelFolder) -> list[Snippet]:
    try:
        format_type = format_class(artifact.format)
    except WeightsmithError:
        return []
    calls = [(folder.path, artifact.at("details") or {})]
    if graphs := graph_details(artifact.manifest or {}):
        paths = _graph_paths(graphs, format_type.suffix, folder)
        calls = [(paths[graph], details) for graph, details in graphs.items()]
    return [snippet for path, details in calls for snippet in _python(format_type.snippet(path, details))]


def _command_snippets(artifact: ShownArtifact, folder: ModelFolder) -> list[Snippet]:
    paths = [f"{folder.path}/{name}" for name in folder.names] or [folder.path]
    if files := [_File(name, path, {}, _label(path)) for path in paths if (name := _format_by_name(path))]:
        return _of_files(files)
    load = artifact.options.get("load") or ""
    target = load if isinstance(load, str) else load.get("_target_", "")
    imported = import_line(target)
    if imported is None or artifact.at("model", "graphs"):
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


def _bundle_snippets(
    model: ShownModel, bundle: ShownArtifact, folder: ModelFolder, constructor: Mapping[str, Any]
) -> list[Snippet]:
    """A whole artifact in the bundle is loaded as it is elsewhere, and a file of one by its ending."""
    members = {artifact.name: artifact for artifact in model.lineage}
    found: list[Snippet] = []
    files: dict[str, _File] = {}
    for target, source in bundle.options["files"].items():
        name, _, pattern = source.partition("/")
        if name not in members:
            continue
        member = members[name]
        place = posixpath.normpath(f"{folder.path}/{target}")
        paths = [f"{folder.path}/{each}" for each in folder.names]
        inside = tuple(path.removeprefix(f"{place}/") for path in paths if path.startswith(f"{place}/"))
        if (
            is_native(member)
            and not pattern
            and (place in paths or "config.json" in inside or "model_index.json" in inside)
        ):
            copy = ModelFolder(folder.release, place, inside, folder.kind)
            found += _python(native_code(copy, member.options.get("variant"), constructor))
        elif member.format in _INDEXED and not pattern:
            files[place] = _File(member.format, place, member.options, _label(place))
        elif member.format in _LOADERS and member.format not in _INDEXED:
            suffix = _GRAPH_SUFFIXES.get(member.format) or format_class(member.format).suffix
            if member.options.get("shard_size"):
                suffix = INDEX_SUFFIX
            for path in paths:
                is_whole = path == place and not pattern
                if is_whole or (f"{path}/".startswith(f"{place}/") and _has_suffix(path, suffix)):
                    files.setdefault(path, _File(member.format, path, member.options, _label(path)))
    return found + _of_files(files.values())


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
