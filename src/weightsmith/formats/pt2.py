"""`format: pt2`: the archive that `torch.export.load` opens."""

from __future__ import annotations

import hashlib
import json
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.formats.base import Details
from weightsmith.formats.runtime.files import SIGNATURE_FILE, read_signature, write_signature
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
from weightsmith.formats.viewer import Contents, Viewer, zip_folder
from weightsmith.toolchains.toolchain import Toolchain

if TYPE_CHECKING:
    from weightsmith.models.graph import Graph
    from weightsmith.tensors.weights import Weights


# The dtypes by their numbers in torch's export schema. This format uses only what a plugin could, so it
# doesn't share the checkpoint reader's table. A test holds both to torch's.
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}


class Pt2Viewer(Viewer):
    """Reads a torch.export archive as zip and JSON, without torch."""

    title = "a torch.export program"

    def recognizes(self, path: Path) -> bool:
        return zip_folder(path, "archive_format") is not None

    def contents(self, path: Path) -> Contents:
        folder = zip_folder(path, "archive_format")
        properties: dict[str, Any] = {}
        with zipfile.ZipFile(path) as archive:
            program = json.loads(archive.read(f"{folder}models/model.json"))
            signature = f"{folder}extra/{SIGNATURE_FILE}"
            if signature in archive.namelist():
                properties |= read_signature(archive.read(signature))
            weights, has_pickles = _read_weights(path, archive, f"{folder}data")

        nodes = program["graph_module"]["graph"]["nodes"]
        operators = Counter(node["target"].removeprefix("torch.ops.") for node in nodes)
        # The version is taken out of the program, so that it doesn't change the digest below.
        properties["torch"] = program.pop("torch_version", None)
        properties["operators"] = dict(operators.most_common())
        if has_pickles:
            # Pickled values are not read, so only the same bytes are equal.
            return Contents(properties, weights)
        return Contents(properties, weights, hashlib.sha256(json.dumps(program).encode()).hexdigest())


class Pt2Format(RuntimeFormat[RuntimeOptions]):
    """A torch.export program, with the names of its inputs and outputs in an extra file."""

    suffix = ".pt2"
    is_renamable = True
    viewer = Pt2Viewer
    honours = frozenset({"dynamic", "dtype", "keep_dtype", "on_overflow"})

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        import torch

        from weightsmith.formats.runtime.capture import exported

        graph, details = self.cast(graph)
        signature = {SIGNATURE_FILE: write_signature(graph.inputs, graph.outputs, graph.size_ranges)}
        # Given a path, torch would name the folder inside the archive after it.
        with path.open("wb") as file:
            torch.export.save(exported(graph), file, extra_files=signature)
        return details

    @contextmanager
    def load(self, path: Path, tools: Toolchain) -> Iterator[Loaded]:
        import torch

        with path.open("rb") as file:
            module = torch.export.load(file).module()
        yield lambda inputs: module(*inputs.values())

    def keeps_noise(self, operator: str) -> bool:
        return True

    def keeps_control_flow(self) -> bool:
        # The exporter refuses a branch on a value, and the file refuses a size that takes another branch.
        return True


def _read_weights(path: Path, archive: zipfile.ZipFile, folder: str) -> tuple[Weights, bool]:
    """The program's weights and constants, and whether any were left out because they are pickled."""
    from weightsmith.tensors.weights import Weights

    tensors: dict[str, Any] = {}
    # Names with the same view of the same member are tied.
    by_view: dict[str, Any] = {}
    has_pickles = False
    for group in ("weights", "constants"):
        entries = json.loads(archive.read(f"{folder}/{group}/model_{group}_config.json"))["config"]
        for name, entry in entries.items():
            if entry["use_pickle"]:
                has_pickles = True
                continue
            tensor = _tensor(path, f"{folder}/{group}/{entry['path_name']}", entry["tensor_meta"])
            tensors[name] = by_view.setdefault(json.dumps(entry), tensor)
    return Weights(tensors), has_pickles


def _tensor(path: Path, member: str, meta: dict[str, Any]) -> Any:
    """A lazy tensor over one member of the archive."""
    import numpy as np

    from weightsmith.tensors.dtypes import DTYPES
    from weightsmith.tensors.tensor import StreamTensor

    dtype = DTYPES[_DTYPES[meta["dtype"]]]
    shape = [size["as_int"] for size in meta["sizes"]]
    strides = [stride["as_int"] * dtype.itemsize for stride in meta["strides"]]
    offset = meta["storage_offset"]["as_int"] * dtype.itemsize

    def chunks() -> Iterator[Any]:
        if all(shape):
            with zipfile.ZipFile(path) as archive:
                yield np.ndarray(shape, dtype.storage, archive.read(member), offset, strides).ravel()

    return StreamTensor(dtype, shape, chunks)
