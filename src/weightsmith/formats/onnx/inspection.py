"""`inspect` and `diff` for ONNX files."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from weightsmith.errors import listing
from weightsmith.formats.onnx.contents import OnnxFile, dtype_name
from weightsmith.formats.viewer import changed_keys
from weightsmith.models.ports import Port
from weightsmith.tensors.differences import compare_weights
from weightsmith.tensors.differences_text import comparison_lines
from weightsmith.tensors.statistics import tensor_statistics
from weightsmith.text import escape_controls, left_out, table
from weightsmith.units import counted, format_size

_FIRST_ROWS = 12


def inspect_onnx(path: Path, stats: bool) -> dict[str, Any]:
    file = OnnxFile(path)
    weights = file.weights
    unused = {
        name
        for name, value in file.model.graph.initializers.items()
        if not value.uses() and not value.is_graph_output()
    }
    initializers = [
        {
            "name": name,
            "dtype": dtype_name(tensor),
            "shape": list(weights[name].shape),
            "bytes": tensor.nbytes,
            "used": name not in unused,
            **(tensor_statistics(weights[name]) if stats and dtype_name(tensor) != "string" else {}),
        }
        for name, tensor in file.initializers.items()
    ]
    data_files = {name: path.parent / name for name in file.data_files()}
    operators = Counter(node["operator"] for node in file.nodes.values())
    return {
        "path": str(path),
        "size": path.stat().st_size,
        "data_files": {
            name: each.stat().st_size if each.is_file() else None for name, each in data_files.items()
        },
        **file.header,
        "nodes": operators.total(),
        "operators": dict(operators.most_common()),
        "initializers": initializers,
    }


def render_onnx(report: dict[str, Any], everything: bool = False) -> str:
    """Only the largest initializers are listed, unless `everything` is asked for."""
    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    made_by = f", by {report['producer']}" if report["producer"] else ""
    heading = [
        f"{report['path']}: ONNX, {format_size(report['size'])}{made_by}",
        f"  IR version {report['ir_version']}, opset {opsets}",
        *(
            f"  data file {name}: {'MISSING' if size is None else format_size(size)}"
            for name, size in report["data_files"].items()
        ),
    ]
    operators = [f"{count} {name}" for name, count in report["operators"].items()]
    sections = [
        heading,
        ["Inputs", *(f"  {Port(**port)}" for port in report["inputs"])],
        ["Outputs", *(f"  {Port(**port)}" for port in report["outputs"])],
        [counted(report["nodes"], "node"), f"  {listing(operators, len(operators) if everything else 20)}"],
        _initializer_lines(report["initializers"], everything),
        ["Metadata", *table(list(report["metadata"].items()))] if report["metadata"] else [],
    ]
    return "\n\n".join("\n".join(map(escape_controls, lines)) for lines in sections if lines)


def diff_onnx(a: Path, b: Path, tolerance: float | None) -> dict[str, Any]:
    """Equal means the same header, nodes and initializers. `tolerance` is for the initializers' values."""
    first, second = OnnxFile(a), OnnxFile(b)
    header = changed_keys(first.header, second.header)
    nodes_a, nodes_b = first.nodes, second.nodes
    common = [name for name in nodes_a if name in nodes_b]
    nodes = {
        "changed": [
            {"name": name, "changes": changes}
            for name in common
            if (changes := changed_keys(nodes_a[name], nodes_b[name]))
        ],
        "only_in_a": [name for name in nodes_a if name not in nodes_b],
        "only_in_b": [name for name in nodes_b if name not in nodes_a],
    }
    # Some consumers find an initializer by its being the last.
    last = [list(file.model.graph.initializers)[-1:] for file in (first, second)]
    if last[0] != last[1] and first.initializers.keys() == second.initializers.keys():
        header["last initializer"] = [last[0][0], last[1][0]]
    initializers = compare_weights(first.weights, second.weights, tolerance)
    return {
        "a": str(a),
        "b": str(b),
        # Who wrote a file is shown, but says nothing about what it computes.
        "equal": initializers["equal"] and not any(nodes.values()) and header.keys() <= {"producer"},
        "header": header,
        "nodes": nodes,
        "initializers": initializers,
    }


def render_onnx_diff(report: dict[str, Any], everything: bool = False) -> str:
    lines = [f"A: {report['a']}", f"B: {report['b']}"]
    if report["header"]:
        lines += ["Header", *(f"  {_change(key, sides)}" for key, sides in report["header"].items())]
    if any((nodes := report["nodes"]).values()):
        shown = nodes["changed"] if everything else nodes["changed"][:_FIRST_ROWS]
        lines.append("Nodes")
        for node in shown:
            lines.append(f"  {node['name']}: {'; '.join(_change(*each) for each in node['changes'].items())}")
        lines += left_out(len(nodes["changed"]), len(shown))
        for side in "ab":
            if names := nodes[f"only_in_{side}"]:
                lines.append(f"  only in {side.upper()}: {listing(names, len(names) if everything else 8)}")
    if changes := comparison_lines(report["initializers"], everything):
        lines += ["Initializers", *changes]
    identical = counted(report["initializers"]["identical"], "identical initializer")
    lines.append(f"{'Equal' if report['equal'] else 'Different'}, with {identical}.")
    return "\n".join(map(escape_controls, lines))


def _initializer_lines(initializers: list[dict[str, Any]], everything: bool) -> list[str]:
    if not initializers:
        return []
    sizes: Counter[str] = Counter()
    for each in initializers:
        sizes[each["dtype"]] += each["bytes"]
    by_dtype = ", ".join(f"{format_size(size)} of {dtype}" for dtype, size in sizes.most_common())
    largest = sorted(initializers, key=lambda each: -each["bytes"])[:_FIRST_ROWS]
    shown = initializers if everything else largest
    rows = [
        (each["name"], each["dtype"], str(each["shape"]), format_size(each["bytes"]), _figures(each))
        for each in shown
    ]
    lines = [f"{counted(len(initializers), 'initializer')}: {by_dtype}", *table(rows, right={3})]
    lines += left_out(len(initializers), len(shown), "smaller")
    if unused := [each["name"] for each in initializers if not each["used"]]:
        lines.append(f"  used by no node: {listing(unused)}")
    if broken := [each["name"] for each in initializers if each.get("nan") or each.get("inf")]:
        lines.append(f"  with NaN or infinities: {listing(broken)}")
    return lines


def _figures(initializer: dict[str, Any]) -> str:
    if "zeros" not in initializer:
        return ""
    share = initializer["zeros"] / max(math.prod(initializer["shape"]), 1)
    return f"{share:.1%} zeros, max abs {initializer['max_abs']:.3g}"


def _change(key: str, sides: list[Any]) -> str:
    return f"{key} {' -> '.join(map(_shown, sides))}"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(str(Port(**each) if isinstance(each, dict) else each) for each in value)})"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
