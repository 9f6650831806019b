"""LiteRT files in `inspect` and `diff`. The fields' numbers are those of its schema.fbs."""

from pathlib import Path
from typing import Any

from weightsmith.formats.runtime.flat_tables import Table, has_identifier
from weightsmith.formats.viewer import Contents, Viewer

_DTYPES = {0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16", 9: "int8"}
_DTYPES |= {10: "float64"}


class LitertViewer(Viewer):
    title = "a LiteRT model"

    def recognizes(self, path: Path) -> bool:
        return has_identifier(path, b"TFL3")

    def contents(self, path: Path) -> Contents:
        from weightsmith.tensors.tensor import ArrayTensor
        from weightsmith.tensors.weights import Weights

        model = Table.root(path)
        graphs, buffers = model.tables(2), model.tables(4)
        tensors, properties = graphs[0].tables(0), dict[str, Any]()
        for field, side in enumerate(("inputs", "outputs")):
            names = {
                each.number(1, 4): each.text(0) for own in model.tables(7)[:1] for each in own.tables(field)
            }
            indices = graphs[0].array(field + 1, "<i4").tolist()
            properties[side] = [_port(names.get(index), tensors[index]) for index in indices]
        properties["operators"] = sum(len(graph.tables(3)) for graph in graphs)
        weights = {}
        for index, tensor in enumerate(each for graph in graphs for each in graph.tables(0)):
            if len(data := _data(buffers[tensor.number(2, 4)])):
                dtype = _DTYPES.get(tensor.number(1, 1))
                array = data.view(dtype).reshape(tensor.array(0, "<i4")) if dtype else data
                weights[f"{index} {tensor.text(3)}"] = ArrayTensor(array)
        return Contents(properties, Weights(weights))


def _port(name: str | None, tensor: Table) -> str:
    dtype = _DTYPES.get(tensor.number(1, 1), "?")
    return f"{name or tensor.text(3)}: {dtype} {tensor.array(0, '<i4').tolist()}"


def _data(buffer: Table) -> Any:
    import numpy as np

    # A large model keeps its weights after the tables.
    if (start := buffer.number(1, 8)) > 1:
        return np.frombuffer(buffer.content, "u1", buffer.number(2, 8), start)
    return buffer.array(0, "u1")
