"""`inspect`'s report for the terminal."""

from typing import Any

from weightsmith.errors import listing
from weightsmith.formats.registry import viewer_of
from weightsmith.inspection import artifacts as graph_folders
from weightsmith.tensors.statistics import tensor_row
from weightsmith.text import escape_controls, left_out, table
from weightsmith.units import counted, format_size

_FIRST_TENSORS = 12
_FIRST_ENTRIES = 30
_ROLES = {"weights": "weights", "ema": "EMA", "optimizer": "optimizer", "mask": "masks", "other": "other"}
# float16 rounds to infinity from here.
_HALF_OVERFLOW = 65520


def render_inspection(report: dict[str, Any], everything: bool = False) -> str:
    """Long lists are cut short, unless `everything` is asked for."""
    if report["kind"] == graph_folders.KIND:
        return graph_folders.render_graphs(report, everything)
    if report["kind"] != "checkpoint":
        return viewer_of(report["kind"]).render(report, everything)
    sections = [
        _heading(report),
        _where_bytes_go(report),
        _entries(report["entries"], None if everything else _FIRST_ENTRIES),
        *(_weights(each, None if everything else _FIRST_TENSORS) for each in report["weights"]),
        _choice(report["candidates"]),
        _classes(report["classes"], everything),
        _metadata(report),
    ]
    return "\n\n".join("\n".join(map(escape_controls, lines)) for lines in sections if lines)


def _heading(report: dict[str, Any]) -> list[str]:
    files = f" in {counted(len(report['files']), 'file')}" if len(report["files"]) > 1 else ""
    member = f", its member {report['member']}" if "member" in report else ""
    heading = f"{report['path']}{member}: {report['container']}, {format_size(report['size'])}{files}"
    if report["container"] == "sparse" and (dense := sum(report["bytes"].values())):
        heading += f", {report['size'] / dense:.1%} of the dense {format_size(dense)}"
    return [heading]


def _where_bytes_go(report: dict[str, Any]) -> list[str]:
    sizes = {_ROLES[role]: size for role, size in report["bytes"].items() if size}
    # There may be no rest: compression and views can make the tensors larger than the file.
    if (rest := report["size"] - sum(sizes.values())) > 0:
        sizes["not tensors"] = rest
    total = sum(sizes.values())
    rows = [(name, format_size(size), f"{size / total:.1%}") for name, size in sizes.items()]
    return ["Where the bytes go", *table(rows, right={1, 2})]


def _entries(entries: list[dict[str, Any]], most: int | None) -> list[str]:
    rows = [
        (
            entry["key"],
            entry["value"],
            counted(entry["tensors"], "tensor") if entry["tensors"] else "",
            format_size(entry["bytes"]) if entry["tensors"] else "",
        )
        for entry in entries[:most]
    ]
    return ["Top level", *table(rows, right={3}), *left_out(len(entries), most)] if entries else []


def _weights(weights: dict[str, Any], most: int | None) -> list[str]:
    where = "the top level" if weights["place"] == "/" else f"'{weights['place']}'"
    title = f"{'EMA weights' if weights['role'] == 'ema' else 'Weights'} at {where}"
    if "problem" in weights:
        return [f"{title} can't be used", f"  {weights['problem']}"]
    tensors = weights["tensors"]
    facts = [("dtypes", ", ".join(f"{name} {format_size(size)}" for name, size in weights["dtypes"].items()))]
    facts += [("tied", listing(names, 8).replace(", ", " = ")) for names in weights["ties"][:most]]
    if weights["extras"]:
        facts.append(("not tensors", listing(weights["extras"])))
    if "statistics" in weights:
        facts += _statistics(weights)
    facts += [("note", note) for note in weights["notes"]]
    size = f"{counted(weights['elements'], 'element')}, {format_size(weights['bytes'])}"
    return [
        f"{title}: {counted(len(tensors), 'tensor')}, {size}",
        *table(facts),
        "",
        *table([tensor_row(tensor) for tensor in tensors[:most]], right={3, 4}),
        *left_out(len(tensors), most),
    ]


def _statistics(weights: dict[str, Any]) -> list[tuple[str, str]]:
    totals, tensors = weights["statistics"], weights["tensors"]
    spoiled = [tensor["name"] for tensor in tensors if tensor["nan"] or tensor["inf"]]
    facts = [
        ("zeros", f"{totals['zeros'] / max(weights['elements'], 1):.1%}"),
        (
            "non-finite",
            f"{totals['nan']:,} NaN, {totals['inf']:,} inf, in {listing(spoiled)}" if spoiled else "none",
        ),
    ]
    large = [
        each["name"] for each in tensors if "float" in each["dtype"] and each["max_abs"] >= _HALF_OVERFLOW
    ]
    return [*facts, ("too large for float16", listing(large))] if large else facts


def _choice(places: list[str]) -> list[str]:
    if len(places) > 1:
        return [f"source.weights must choose one of: {', '.join(places)}"]
    return [f"source.weights: {places[0]} (the only candidate, so it can be left out)"] if places else []


def _classes(names: list[str], everything: bool) -> list[str]:
    """The section on classes. Those that every torch file names come last."""
    names = sorted(
        names, key=lambda name: name.startswith(("torch._utils.", "collections.")) or "Storage" in name
    )
    most = None if everything else _FIRST_ENTRIES
    lines = [f"  {name}" for name in names[:most]]
    return (
        ["Classes and functions named (none was imported)", *lines, *left_out(len(names), most)]
        if names
        else []
    )


def _metadata(report: dict[str, Any]) -> list[str]:
    items = list(report["metadata"].items())
    rows = [(key, value[:80] + "…" * (len(value) > 80)) for key, value in items[:_FIRST_ENTRIES]]
    return ["Metadata", *table(rows)] if rows else []
