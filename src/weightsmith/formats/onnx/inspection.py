"""Reading an ONNX file of any origin, for `inspect`, `diff` and `reproduce`. This must not import torch."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.numpy_helper import to_array

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.graph import name_of, port_of, unused_name
from weightsmith.formats.viewer import changed_keys
from weightsmith.models.ports import Port
from weightsmith.storage.digests import digest_bytes
from weightsmith.tensors.differences import compare_weights, comparison_lines, relative_distance
from weightsmith.tensors.dtypes import DTYPES, FLOAT32, INT64
from weightsmith.tensors.statistics import tensor_statistics
from weightsmith.tensors.tensor import Array, StreamTensor, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted, escape_controls, format_size, left_out, table

# Beyond these lengths, an attribute is shown by a digest.
_SHOWN_CHARACTERS = 60
_SHOWN_ELEMENTS = 8
# How many of each are listed, unless everything is asked for.
_SHOWN_ROWS = 12
_SHOWN_OPERATORS = 20
_SHOWN_NAMES = 8


class OnnxFile:
    """An ONNX file as a header, a table of nodes and lazy tensors. A data file is opened only to read one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.model = files.load(path)
            self.initializers = self._initializers_by_name()
            self.header = self._describe_header()
            self.nodes = self._describe_nodes()
            self.weights = Weights(
                {name: self._lazy_tensor(name, tensor) for name, tensor in self.initializers.items()}
            )
            # Text that isn't UTF-8 comes back as bytes, and fails here.
            json.dumps([self.header, self.nodes, list(self.initializers), self.data_files()])
        except WeightsmithError:
            raise
        except OSError as error:
            raise WeightsmithError(f"{path} can't be read: {error.strerror}") from error
        except Exception as error:
            raise WeightsmithError(f"{path} is not a whole ONNX model: it is truncated or corrupt") from error
        # The opsets follow the graph, so a file that is cut between the two still parses.
        if not self.model.opset_imports or not self.model.graph.outputs:
            raise WeightsmithError(f"{path} is not a whole ONNX model: it lacks its graph or its opset")

    def data_files(self) -> list[str]:
        """The names of the other files that hold its initializers."""
        names = {_data_file_of(tensor) for tensor in self.initializers.values()}
        return sorted(names - {""})

    def _initializers_by_name(self) -> dict[str, ir.TensorProtocol]:
        # Sibling subgraphs may use one name twice.
        taken: set[str] = set()
        return {
            unused_name(name_of(value), taken): tensor for value, tensor in files.initializers(self.model)
        }

    def _describe_header(self) -> dict[str, Any]:
        model = self.model
        # Before IR version 4, initializers had to be listed as inputs too.
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        return {
            "ir_version": model.ir_version,
            "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
            "producer": " ".join(part for part in (model.producer_name, model.producer_version) if part),
            "metadata": dict(model.metadata_props),
            "inputs": [port_of(value).as_data() for value in inputs],
            "outputs": [port_of(value).as_data() for value in model.graph.outputs],
        }

    def _describe_nodes(self) -> dict[str, dict[str, Any]]:
        """What each node computes, under its name, or else under its first output's."""
        bodies: list[ir.Graph | ir.Function] = [self.model.graph, *self.model.functions.values()]
        taken: set[str] = set()
        nodes = {}
        for body in bodies:
            for node in ir.traversal.RecursiveGraphIterator(body):
                name = name_of(node)
                if not name and node.outputs:
                    name = name_of(node.outputs[0])
                nodes[unused_name(name, taken)] = self._describe_node(node)
        return nodes

    def _describe_node(self, node: ir.Node) -> dict[str, Any]:
        operator = node.op_type
        if node.domain:
            operator = f"{node.domain}.{operator}"
        description: dict[str, Any] = {
            "operator": operator,
            "inputs": ["" if value is None else value.name for value in node.inputs],
            "outputs": [value.name for value in node.outputs],
        }
        for name, attribute in node.attributes.items():
            description[f"attribute {name}"] = self._describe_attribute(attribute)
        return description

    def _describe_attribute(self, attribute: ir.Attr) -> str:
        """A short text that differs if the attribute's value does."""
        if attribute.is_ref():
            return f"@{attribute.ref_attr_name}"
        if attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            # Their nodes are listed with the others.
            graphs = [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
            return str([[value.name for value in (*graph.inputs, *graph.outputs)] for graph in graphs])
        if attribute.type == ir.AttributeType.TENSOR:
            tensor = attribute.as_tensor()
            array = self._read(attribute.name, tensor)
            if array.size <= _SHOWN_ELEMENTS:
                content = str(array.tolist())
            else:
                content = digest_bytes(array.tobytes())[:16]
            return f"{_dtype_name(tensor)} {list(array.shape)} {content}"
        text = str(attribute.value)
        if len(text) <= _SHOWN_CHARACTERS:
            return text
        return f"{text[:_SHOWN_CHARACTERS]}... {digest_bytes(text.encode())[:16]}"

    def _lazy_tensor(self, name: str, tensor: ir.TensorProtocol) -> Tensor:
        """The tensor in one of our dtypes. Types that torch lacks are widened, and strings become digests."""
        dtype = DTYPES.get(_dtype_name(tensor))
        widened_dtype = FLOAT32 if tensor.dtype.is_floating_point() else INT64

        def pieces() -> Iterator[Array]:
            array = np.ascontiguousarray(self._read(name, tensor)).reshape(-1)
            if dtype:
                yield array.view(dtype.storage)
            elif tensor.dtype == ir.DataType.STRING:
                yield np.array([int(digest_bytes(bytes(text))[:15], 16) for text in array], np.int64)
            else:
                yield array.astype(widened_dtype.storage)

        return StreamTensor(dtype or widened_dtype, tensor.shape.numpy(), pieces)

    def _read(self, name: str, tensor: ir.TensorProtocol) -> Array:
        try:
            return tensor.numpy()
        except Exception as error:
            problem = f"'{name}' can't be read"
            if data_file := _data_file_of(tensor):
                problem += f" from the data file {data_file}"
            raise WeightsmithError(f"{self.path}: {problem}: {error}") from error


def _data_file_of(tensor: ir.TensorProtocol) -> str:
    """The name of the tensor's data file. It is empty if the tensor is in the model's own file."""
    if isinstance(tensor, ir.ExternalTensor) and tensor.base_dir:
        return str(tensor.location)
    return ""


def _dtype_name(tensor: ir.TensorProtocol) -> str:
    if tensor.dtype == ir.DataType.STRING:
        return "string"
    return tensor.dtype.numpy().name


# `weightsmith inspect`.


def inspect_onnx(path: Path, stats: bool) -> dict[str, Any]:
    """The report on one file, as JSON data. With `stats`, the initializers' values are read."""
    file = OnnxFile(path)
    operators = Counter(node["operator"] for node in file.nodes.values())
    return {
        "path": str(path),
        "size": path.stat().st_size,
        "data_files": {name: _size_if_present(path.parent / name) for name in file.data_files()},
        **file.header,
        "nodes": operators.total(),
        "operators": dict(operators.most_common()),
        "initializers": _describe_initializers(file, stats),
    }


def render_onnx(report: dict[str, Any], everything: bool = False) -> str:
    """`inspect_onnx`'s report as text. It lists only the largest initializers, unless `everything` is set."""
    operators = [f"{count} {name}" for name, count in report["operators"].items()]
    shown_operators = len(operators) if everything else _SHOWN_OPERATORS
    sections = [
        _heading_lines(report),
        ["Inputs", *(f"  {Port(**port)}" for port in report["inputs"])],
        ["Outputs", *(f"  {Port(**port)}" for port in report["outputs"])],
        [counted(report["nodes"], "node"), f"  {listing(operators, shown_operators)}"],
    ]
    if report["initializers"]:
        sections.append(_initializer_lines(report["initializers"], everything))
    if report["metadata"]:
        sections.append(["Metadata", *table(list(report["metadata"].items()))])
    return "\n\n".join("\n".join(map(escape_controls, lines)) for lines in sections)


def _size_if_present(path: Path) -> int | None:
    if not path.is_file():
        return None
    return path.stat().st_size


def _describe_initializers(file: OnnxFile, stats: bool) -> list[dict[str, Any]]:
    unused = {
        name
        for name, value in file.model.graph.initializers.items()
        if not value.uses() and not value.is_graph_output()
    }
    rows = []
    for name, tensor in file.initializers.items():
        row: dict[str, Any] = {
            "name": name,
            "dtype": _dtype_name(tensor),
            "shape": list(file.weights[name].shape),
            "bytes": tensor.nbytes,
            "used": name not in unused,
        }
        if stats and tensor.dtype != ir.DataType.STRING:
            row |= tensor_statistics(file.weights[name])
        rows.append(row)
    return rows


def _heading_lines(report: dict[str, Any]) -> list[str]:
    title = f"{report['path']}: ONNX, {format_size(report['size'])}"
    if report["producer"]:
        title += f", by {report['producer']}"
    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    lines = [title, f"  IR version {report['ir_version']}, opset {opsets}"]
    for name, size in report["data_files"].items():
        if size is None:
            lines.append(f"  data file {name}: MISSING")
        else:
            lines.append(f"  data file {name}: {format_size(size)}")
    return lines


def _initializer_lines(rows: list[dict[str, Any]], everything: bool) -> list[str]:
    bytes_by_dtype: Counter[str] = Counter()
    for row in rows:
        bytes_by_dtype[row["dtype"]] += row["bytes"]
    totals = ", ".join(f"{format_size(size)} of {dtype}" for dtype, size in bytes_by_dtype.most_common())
    shown = rows
    if not everything:
        shown = sorted(rows, key=lambda row: -row["bytes"])[:_SHOWN_ROWS]
    cells = [
        (row["name"], row["dtype"], str(row["shape"]), format_size(row["bytes"]), _statistics_text(row))
        for row in shown
    ]
    lines = [f"{counted(len(rows), 'initializer')}: {totals}", *table(cells, right={3})]
    lines += left_out(len(rows), len(shown), "smaller")
    unused = [row["name"] for row in rows if not row["used"]]
    if unused:
        lines.append(f"  used by no node: {listing(unused)}")
    not_finite = [row["name"] for row in rows if row.get("nan") or row.get("inf")]
    if not_finite:
        lines.append(f"  with NaN or infinities: {listing(not_finite)}")
    return lines


def _statistics_text(row: dict[str, Any]) -> str:
    if "zeros" not in row:
        return ""
    share = row["zeros"] / max(math.prod(row["shape"]), 1)
    return f"{share:.1%} zeros, max abs {row['max_abs']:.3g}"


# `weightsmith diff`.


def diff_onnx(a: Path, b: Path, tolerance: float | None) -> dict[str, Any]:
    """How two files differ in header, nodes and initializers. `tolerance` is for the initializers' values."""
    file_a = OnnxFile(a)
    file_b = OnnxFile(b)
    header = changed_keys(file_a.header, file_b.header)
    # Some consumers find an initializer by its being the last.
    last_a = list(file_a.model.graph.initializers)[-1:]
    last_b = list(file_b.model.graph.initializers)[-1:]
    if last_a != last_b and file_a.initializers.keys() == file_b.initializers.keys():
        header["last initializer"] = [*last_a, *last_b]
    nodes = _diff_nodes(file_a.nodes, file_b.nodes)
    initializers = compare_weights(file_a.weights, file_b.weights, tolerance)
    # Who wrote a file is shown, but says nothing about what it computes.
    is_header_equal = header.keys() <= {"producer"}
    return {
        "a": str(a),
        "b": str(b),
        "equal": initializers["equal"] and not any(nodes.values()) and is_header_equal,
        "header": header,
        "nodes": nodes,
        "initializers": initializers,
    }


def render_onnx_diff(report: dict[str, Any], everything: bool = False) -> str:
    """`diff_onnx`'s report as text. It lists only the first differences, unless `everything` is set."""
    lines = [f"A: {report['a']}", f"B: {report['b']}"]
    if report["header"]:
        lines.append("Header")
        lines += [f"  {_change_text(key, sides)}" for key, sides in report["header"].items()]
    if any(report["nodes"].values()):
        lines += ["Nodes", *_node_diff_lines(report["nodes"], everything)]
    if changes := comparison_lines(report["initializers"], everything):
        lines += ["Initializers", *changes]
    verdict = "Equal" if report["equal"] else "Different"
    identical = counted(report["initializers"]["identical"], "identical initializer")
    lines.append(f"{verdict}, with {identical}.")
    return "\n".join(map(escape_controls, lines))


def _diff_nodes(nodes_a: dict[str, Any], nodes_b: dict[str, Any]) -> dict[str, list[Any]]:
    changed = []
    for name, node in nodes_a.items():
        if name not in nodes_b:
            continue
        if changes := changed_keys(node, nodes_b[name]):
            changed.append({"name": name, "changes": changes})
    return {
        "changed": changed,
        "only_in_a": [name for name in nodes_a if name not in nodes_b],
        "only_in_b": [name for name in nodes_b if name not in nodes_a],
    }


def _node_diff_lines(nodes: dict[str, list[Any]], everything: bool) -> list[str]:
    shown = nodes["changed"] if everything else nodes["changed"][:_SHOWN_ROWS]
    lines = []
    for node in shown:
        changes = [_change_text(key, sides) for key, sides in node["changes"].items()]
        lines.append(f"  {node['name']}: {'; '.join(changes)}")
    lines += left_out(len(nodes["changed"]), len(shown))
    for side, names in (("A", nodes["only_in_a"]), ("B", nodes["only_in_b"])):
        if names:
            shown_names = len(names) if everything else _SHOWN_NAMES
            lines.append(f"  only in {side}: {listing(names, shown_names)}")
    return lines


def _change_text(key: str, sides: list[Any]) -> str:
    return f"{key} {' -> '.join(map(_value_text, sides))}"


def _value_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    items = []
    for item in value:
        # The header lists ports, and a node lists names.
        if isinstance(item, dict):
            items.append(str(Port(**item)))
        else:
            items.append(str(item))
    return f"({', '.join(items)})"


# `weightsmith reproduce`.


def rounding_error(old: Path, new: Path, is_calibrated: bool) -> float:
    """How far apart two files are that different CPUs have built from one recipe.

    It is infinite if they differ in anything but the initializers whose last bits depend on the CPU.
    """
    try:
        old_model = onnx.load(old)
        new_model = onnx.load(new)
    except DecodeError:
        return math.inf
    may_differ = _cpu_dependent_initializers(old_model.graph, is_calibrated)
    worst = 0.0
    for before, after in zip(old_model.graph.initializer, new_model.graph.initializer, strict=False):
        if before.name not in may_differ or before == after:
            continue
        if (before.name, before.data_type, before.dims) != (after.name, after.data_type, after.dims):
            return math.inf
        worst = max(worst, _distance_beyond_rounding(to_array(before), to_array(after)))
        # So that the comparison below is of all the rest.
        after.CopyFrom(before)
    if old_model != new_model:
        return math.inf
    return worst


def _cpu_dependent_initializers(graph: onnx.GraphProto, is_calibrated: bool) -> set[str]:
    """The names of calibrated scales, of the biases that are rounded by them, and of convolutions' weights.

    The exporter folds BatchNorm into those with MKL's square root, whose last bit depends on the CPU.
    """
    integer_biases = {
        tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT32
    }
    names: set[str] = set()
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose"):
            names.update(node.input[1:])
        elif is_calibrated and node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            names.update(node.input[1:])
            if node.input[0] in integer_biases:
                names.add(node.input[0])
    return names


def _distance_beyond_rounding(before: Array, after: Array) -> float:
    if before.dtype.kind in "iu":
        # A value that lay on the edge between two integers may fall on the other side.
        after = np.where(np.abs(after.astype(np.int64) - before) <= 1, before, after)
    return relative_distance([(before.ravel(), after.ravel())])
