"""OpenVINO's IR in `inspect` and `diff`. The graph is XML, so this needs no OpenVINO."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.formats.runtime.pairs import graph_files, label
from weightsmith.formats.viewer import Contents, Viewer

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

    from weightsmith.tensors.tensor import Tensor

_KINDS = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint", "boolean": "bool"}


class OpenvinoViewer(Viewer):
    title = "an OpenVINO model"

    def recognizes(self, path: Path) -> bool:
        return bool(_graphs(path))

    def contents(self, path: Path) -> Contents:
        from xml.etree import ElementTree

        from weightsmith.storage.digests import digest_file, digest_json
        from weightsmith.tensors.weights import Weights

        files, properties, tensors = _graphs(path), dict[str, Any](), dict[str, "Tensor"]()
        for file in files:
            net, prefix = ElementTree.parse(file).getroot(), label(file, files)
            layers = net.findall("layers/layer")
            sources = {
                edge.get("to-layer"): f"layers/layer[@id='{edge.get('from-layer')}']"
                f"/output/port[@id='{edge.get('from-port')}']"
                for edge in net.iterfind("edges/edge")
            }
            inputs = [each.find("output/port") for each in layers if each.get("type") == "Parameter"]
            outputs = [net.find(sources[each.get("id")]) for each in layers if each.get("type") == "Result"]
            kinds = Counter(each.get("type") for each in layers)
            properties |= {
                f"{prefix}inputs": [_port(each) for each in inputs if each is not None],
                f"{prefix}outputs": [_port(each) for each in outputs if each is not None],
                f"{prefix}operators": {
                    kind: count
                    for kind, count in kinds.most_common()
                    if kind not in ("Parameter", "Result", "Const")
                },
            }
            if (weights := file.with_suffix(".bin")).is_file():
                tensors |= {prefix + name: tensor for name, tensor in _constants(net, weights)}
        beside = [file.with_suffix(".bin") for file in files]
        structure = digest_json([digest_file(file) for file in files])
        beside = [file for file in beside if path.is_file() or not file.is_file()]
        return Contents(properties, Weights(tensors), structure, beside)


def _graphs(path: Path) -> list[Path]:
    return graph_files(path, ".xml", b"<net ") if path.is_dir() or path.suffix == ".xml" else []


def _dtype(name: str) -> str:
    return re.sub(r"^[a-z]+", lambda kind: _KINDS.get(kind[0], kind[0]), name.lower())


def _port(port: Element) -> str:
    axes = ", ".join("?" if dim.text == "-1" else dim.text or "" for dim in port.iterfind("dim"))
    return f"{port.get('names', '')}: {_dtype(port.get('precision', ''))} [{axes}]"


def _constants(net: Element, weights: Path) -> Iterator[tuple[str, Tensor]]:
    import numpy as np

    from weightsmith.tensors.tensor import ArrayTensor

    content = np.memmap(weights, "u1", "r") if weights.stat().st_size else np.empty(0, "u1")
    for index, layer in enumerate(net.iter("layer")):
        if layer.get("type") == "Const" and (data := layer.find("data")) is not None:
            start, dtype = int(data.attrib["offset"]), _dtype(data.attrib["element_type"])
            array: Any = np.frombuffer(content, "u1", int(data.attrib["size"]), start)
            # Types of less than a byte are shown as their bytes.
            if re.fullmatch(r"bool|u?int(8|16|32|64)|b?float(16|32|64)", dtype):
                array = array.view(dtype).reshape([int(n) for n in re.findall(r"\d+", data.attrib["shape"])])
            yield f"{index} {layer.get('name')}", ArrayTensor(array)
