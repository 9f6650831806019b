"""torch.export archives in `inspect` and `diff`. They are read as zip and JSON, without torch."""

import hashlib
import json
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weightsmith.formats.runtime.signature_file import SIGNATURE_FILE, read_signature
from weightsmith.formats.viewer import Contents, Viewer, zip_folder

# By their numbers in torch's export schema.
_DTYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)),
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
}


class Pt2Viewer(Viewer):
    title = "a torch.export program"

    def recognizes(self, path: Path) -> bool:
        return zip_folder(path, "archive_format") is not None

    def contents(self, path: Path) -> Contents:
        from weightsmith.tensors.weights import Weights

        folder = zip_folder(path, "archive_format")
        with zipfile.ZipFile(path) as archive:
            program = json.loads(archive.read(f"{folder}models/model.json"))
            signature = f"{folder}extra/{SIGNATURE_FILE}"
            properties: dict[str, Any] = {}
            if signature in archive.namelist():
                properties |= read_signature(archive.read(signature))
            tensors: dict[str, Any] = {}
            # Names with the same view of the same member are tied.
            views: dict[str, Any] = {}
            is_whole = True
            for kind in ("weights", "constants"):
                listed = json.loads(archive.read(f"{folder}data/{kind}/model_{kind}_config.json"))["config"]
                for name, entry in listed.items():
                    if entry["use_pickle"]:
                        is_whole = False
                        continue
                    tensor = _tensor(path, f"{folder}data/{kind}/{entry['path_name']}", entry["tensor_meta"])
                    tensors[name] = views.setdefault(json.dumps(entry), tensor)
        nodes = program["graph_module"]["graph"]["nodes"]
        operators = Counter(node["target"].removeprefix("torch.ops.") for node in nodes)
        properties |= {
            "torch": program.pop("torch_version", None),
            "operators": dict(operators.most_common()),
        }
        structure = hashlib.sha256(json.dumps(program).encode()).hexdigest()
        return Contents(properties, Weights(tensors), structure if is_whole else None)


def _tensor(path: Path, member: str, meta: dict[str, Any]) -> Any:
    import numpy as np

    from weightsmith.tensors.dtypes import DTYPES
    from weightsmith.tensors.tensor import StreamTensor

    dtype = DTYPES[_DTYPES[meta["dtype"]]]
    shape = [size["as_int"] for size in meta["sizes"]]
    strides = [step["as_int"] * dtype.itemsize for step in meta["strides"]]
    offset = meta["storage_offset"]["as_int"] * dtype.itemsize

    def pieces() -> Iterator[Any]:
        if all(shape):
            with zipfile.ZipFile(path) as archive:
                yield np.ndarray(shape, dtype.storage, archive.read(member), offset, strides).ravel()

    return StreamTensor(dtype, shape, pieces)
