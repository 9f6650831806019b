"""What a script's ONNX files say that its call of the exporter doesn't: it may have edited them since."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from weightsmith.checkpoints.sniff import is_onnx
from weightsmith.errors import WeightsmithError, listing
from weightsmith.record.draft import Artifact, Draft, Either, Mark, Recorded
from weightsmith.storage.paths import portable_path

_DEFAULT_OPSET = 18
_OLDEST_OPSET = 11


def read_onnx_files(recorded: Recorded, root: Path) -> None:
    """Complete the drafts' ONNX artifacts, and add those for simplified copies."""
    exports = [(draft, each) for draft in recorded.drafts for each in draft.artifacts if "opset" in each.keys]
    copies = [file for file in recorded.other_files if _is_onnx(file)]
    for draft, artifact in exports:
        asked, names = artifact.keys.pop("opset"), artifact.keys.pop("output_names")
        if artifact.script_file is None or not artifact.script_file.is_file():
            artifact.script_file = None
            artifact.keys |= {"opset": asked} if asked else {}
            continue
        model = onnx.load(artifact.script_file, load_external_data=False)
        _set_opset(draft, artifact, asked, opset_of(model))
        if names and isinstance(artifact.signature, dict):
            # An edit may have added outputs that the model doesn't have.
            count = len(names) if artifact.is_edited else len(model.graph.output)
            artifact.signature["outputs"] = [
                *names[:count],
                *(f"output_{index}" for index in range(len(names), count)),
            ]
        artifact.keys |= _additions(draft, artifact.script_file, model, recorded.arrays, root)
        if recorded.has_simplified and not copies:
            artifact.keys["simplify"] = True
    if recorded.has_simplified and len(copies) == len(exports) == 1:
        (draft, export), (file,) = exports[0], copies
        keys = {"format": "onnx", "file": file.name, "from": export.name, "simplify": True}
        draft.artifacts.append(Artifact("simplified", keys, export.signature, file, examples=export.examples))
        recorded.other_files.remove(file)
        return
    for file in copies:
        text = (
            f"{file.name} has no artifact, since no exporter of torch's wrote it. An artifact with `from` "
            "can have `simplify`, `dtype` or `quantize`."
        )
        recorded.drafts[0].marks.append(Mark("TODO", "artifacts", text))
        recorded.other_files.remove(file)


def opset_of(model: onnx.ModelProto) -> int:
    return next(int(each.version) for each in model.opset_import if each.domain in ("", "ai.onnx"))


def _is_onnx(file: Path) -> bool:
    try:
        return is_onnx(file)
    except WeightsmithError:
        return False


def _set_opset(draft: Draft, artifact: Artifact, asked: int | None, written: int) -> None:
    assert artifact.script_file is not None
    opset = max(asked or written, _OLDEST_OPSET)
    if asked and asked != written:
        name = artifact.script_file.name
        text = f"the script asks for opset {asked}, and torch has written {name} with opset {written}."
        draft.marks.append(Mark("MISTAKE", "artifacts", text))
        artifact.keys["opset"] = Either(opset, written)
        return
    if opset != written:
        draft.marks.append(
            Mark(
                "NOTE",
                "artifacts",
                f"the script's opset is {written}, and the oldest for an artifact is {opset}.",
            )
        )
    if asked or opset != _DEFAULT_OPSET:
        artifact.keys["opset"] = opset


def _additions(
    draft: Draft, file: Path, model: onnx.ModelProto, arrays: Sequence[Path], root: Path
) -> dict[str, Any]:
    """The keys for the metadata, and for the initializers that no node uses."""
    used = set(_used_names(model.graph))
    initializers = {}
    unknown = []
    for tensor in model.graph.initializer:
        if tensor.name in used:
            continue
        values = onnx.numpy_helper.to_array(tensor, str(file.parent))
        if source := next((each for each in arrays if _holds(each, values)), None):
            initializers[tensor.name] = portable_path(source, root)
        elif tensor.name not in {each.name for each in (*model.graph.input, *model.graph.value_info)}:
            unknown.append(tensor.name)
    if unknown:
        text = (
            f"{file.name} has initializers that no node uses ({listing(unknown, 3)}). If they are needed, "
            "save them as .npy files and name them under `initializers`."
        )
        draft.marks.append(Mark("TODO", "artifacts", text))
    if model.metadata_props:
        draft.marks.append(Mark("NOTE", "artifacts", f"the metadata is fixed, as {file.name} has it now."))
    keys = {"initializers": initializers, "metadata": {each.key: each.value for each in model.metadata_props}}
    return {key: value for key, value in keys.items() if value}


def _used_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (each.name for each in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                yield from _used_names(inner)


def _holds(file: Path, values: np.ndarray[Any, Any]) -> bool:
    with contextlib.suppress(OSError, ValueError):
        array = np.load(file, mmap_mode="r")
        return array.dtype == values.dtype and np.array_equal(array, values)
    return False
