"""The report on what a checkpoint holds, as data and as text. Without `stats`, no elements are read."""

from collections import Counter
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import TOP, candidates, entry_at, find_weights, top_level_keys
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.parts.whole import as_it_is
from weightsmith.checkpoints.search.candidates import WeightsCandidate
from weightsmith.checkpoints.search.pitfalls import (
    checkpoint_findings,
    loader_findings,
    option_findings,
    state_dict_findings,
)
from weightsmith.checkpoints.search.roles import Role, role_within
from weightsmith.checkpoints.search.state_dicts import is_extra
from weightsmith.checkpoints.tree import BRANCHES, Global, Inert, children, is_module, tensors_in
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.registry import BUILT_IN, format_names, viewer_of
from weightsmith.inspection.artifacts import GRAPHS_KIND, graphs_in, inspect_graphs, render_graphs
from weightsmith.inspection.files import format_among
from weightsmith.tensors.batches import map_tensors
from weightsmith.tensors.statistics import tensor_row, tensor_statistics
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted, escape_controls, format_size, left_out, table
from weightsmith.transforms.masks import soft_mask_findings

SCHEMA_VERSION = 1


_FIRST_TENSORS = 12
_FIRST_ENTRIES = 30
_SUMMARY_LENGTH = 60
_METADATA_LENGTH = 80
_ROLE_TITLES = {
    "weights": "weights",
    "ema": "EMA",
    "optimizer": "optimizer",
    "mask": "masks",
    "other": "other",
}
# float16 rounds to infinity from here.
_FLOAT16_OVERFLOW = 65520


def inspect(
    path: Path, stats: bool = False, place: str | None = None, member: str | None = None
) -> dict[str, Any]:
    """The report on a checkpoint or an artifact. Its `kind` says which."""
    if member is not None:
        return inspect_checkpoint(open_checkpoint(path, member), stats, place)
    if place is None and (format_name := format_among(BUILT_IN, path)):
        return _inspect_artifact(format_name, path, stats, place)
    try:
        checkpoint = open_checkpoint(path)
    except WeightsmithError:
        if format_name := format_among(format_names(), path):
            return _inspect_artifact(format_name, path, stats, place)
        if place is None and (graphs := graphs_in(path)):
            return {"schema_version": SCHEMA_VERSION, **inspect_graphs(path, graphs, stats)}
        raise
    return inspect_checkpoint(checkpoint, stats, place)


def inspect_checkpoint(checkpoint: Checkpoint, stats: bool, place: str | None) -> dict[str, Any]:
    """The report on an opened checkpoint. It describes the weights at `place`, or else every candidate."""
    checkpoint, part = as_it_is(checkpoint)
    choices = candidates(checkpoint)
    sizes = _bytes_by_role(checkpoint, choices)
    if place is not None or len(choices) == 1 or not (choices or part):
        described = [_describe_chosen(checkpoint, place, choices, stats)]
    else:
        described = [_describe_candidate(checkpoint, candidate, stats) for candidate in choices]
    report: dict[str, Any] = {
        "schema_version": SCHEMA_VERSION,
        "kind": "checkpoint",
        "path": str(checkpoint.path),
        "container": checkpoint.container,
    }
    if checkpoint.member:
        report["member"] = checkpoint.member
    if part:
        report["part"] = part
    return report | {
        "size": sum(file.stat().st_size for file in checkpoint.files),
        "files": [str(file) for file in checkpoint.files],
        "bytes": sizes,
        "entries": _top_level_entries(checkpoint),
        "candidates": [candidate.place or TOP for candidate in choices],
        "weights": described,
        "classes": list(checkpoint.classes),
        "metadata": dict(checkpoint.metadata),
    }


def render_inspection(report: dict[str, Any], everything: bool = False) -> str:
    """The text for a report of `inspect`. Long lists are cut short, unless `everything` is set."""
    if report["kind"] == GRAPHS_KIND:
        return render_graphs(report, everything)
    if report["kind"] != "checkpoint":
        return viewer_of(report["kind"]).render(report, everything)
    most_entries = None if everything else _FIRST_ENTRIES
    most_tensors = None if everything else _FIRST_TENSORS
    sections = [
        [_heading(report), *_part_lines(report)],
        _size_lines(report),
        _entry_lines(report["entries"], most_entries),
        *(_weights_lines(weights, most_tensors) for weights in report["weights"]),
        _candidate_lines(report["candidates"]),
        _class_lines(report["classes"], most_entries),
        _metadata_lines(report["metadata"]),
    ]
    return "\n\n".join("\n".join(map(escape_controls, lines)) for lines in sections if lines)


def _inspect_artifact(format_name: str, path: Path, stats: bool, place: str | None) -> dict[str, Any]:
    viewer = viewer_of(format_name)
    if place is not None:
        raise WeightsmithError(f"{path} is {viewer.title}: it has no places for --weights to choose from")
    return {"schema_version": SCHEMA_VERSION, **viewer.inspect(path, stats), "kind": format_name}


def _bytes_by_role(checkpoint: Checkpoint, choices: list[WeightsCandidate]) -> dict[str, int]:
    """The size of the tensors in each role. A shared tensor counts once, and as a weight if it is one."""
    roles: dict[Tensor, Role] = {}
    for candidate in sorted(choices, key=lambda candidate: candidate.role != "weights"):
        for tensor in candidate.tensors.values():
            if isinstance(tensor, Tensor):
                roles.setdefault(tensor, candidate.role)
    _add_other_roles(roles, checkpoint.tree)
    sizes = dict.fromkeys(_ROLE_TITLES, 0)
    for tensor, role in roles.items():
        sizes[role] += tensor.nbytes
    return sizes


def _add_other_roles(roles: dict[Tensor, Role], tree: Any) -> None:
    """Give each tensor outside the candidates the role that the nearest key above it suggests."""
    seen: set[int] = set()
    todo: list[tuple[Any, Role, str]] = [(tree, "other", "")]
    while todo:
        node, role, name = todo.pop()
        if isinstance(node, Tensor):
            roles.setdefault(node, role)
        elif role == "optimizer" or is_extra(name) or is_module(node):
            for tensor in tensors_in(node, seen):
                if isinstance(tensor, Tensor):
                    roles.setdefault(tensor, role)
        elif isinstance(node, BRANCHES) and id(node) not in seen:
            seen.add(id(node))
            for key, value in children(node).items():
                inner_role: Role = role
                if isinstance(value, BRANCHES):
                    inner_role = role_within(role, key, value)
                todo.append((value, inner_role, key))


def _top_level_entries(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The top-level entries of a file that holds more than a state dict. A shared tensor counts once."""
    top = children(checkpoint.tree)
    seen = {id(checkpoint.tree)}
    entries = []
    for key in top_level_keys(checkpoint):
        value = top[key]
        tensors = [tensor for tensor in tensors_in(value, seen) if isinstance(tensor, Tensor)]
        entries.append(
            {
                "key": key,
                "value": _summary(value),
                "tensors": len(tensors),
                "bytes": sum(tensor.nbytes for tensor in tensors),
            }
        )
    return entries


def _summary(value: Any) -> str:
    """A few words for any value in a checkpoint's tree."""
    if isinstance(value, str):
        if len(value) > _SUMMARY_LENGTH:
            return f"{value[:_SUMMARY_LENGTH]!r}…"
        return repr(value)
    if value is None or isinstance(value, int | float | Tensor):
        return repr(value)[:_SUMMARY_LENGTH]
    if isinstance(value, dict):
        return f"dict of {len(value):,}"
    if isinstance(value, list | tuple | bytes):
        return f"{type(value).__name__} of {len(value):,}"
    if isinstance(value, Inert):
        return value.kind
    if isinstance(value, Global):
        return value.name
    return "storage"


def _describe_chosen(
    checkpoint: Checkpoint, place: str | None, choices: list[WeightsCandidate], stats: bool
) -> dict[str, Any]:
    """Raises the same errors as a build if there are no tensors, or only placeholders."""
    place, weights = find_weights(checkpoint, place, option="--weights")
    for candidate in choices:
        if candidate.place == place:
            return _describe(checkpoint, place, candidate.role, weights, stats)
    return _describe(checkpoint, place, "weights", weights, stats)


def _describe_candidate(checkpoint: Checkpoint, candidate: WeightsCandidate, stats: bool) -> dict[str, Any]:
    """For one candidate of several, an error goes into the report and doesn't hide the others."""
    try:
        _, weights = find_weights(checkpoint, candidate.place, option="--weights")
    except WeightsmithError as error:
        return {"place": candidate.place or TOP, "role": candidate.role, "problem": str(error)}
    return _describe(checkpoint, candidate.place, candidate.role, weights, stats)


def _describe(
    checkpoint: Checkpoint, place: str, role: Role, weights: Weights, stats: bool
) -> dict[str, Any]:
    names = weights.names_by_tensor()
    dtypes: Counter[str] = Counter()
    for tensor in names:
        dtypes[tensor.dtype.name] += tensor.nbytes
    measured = {}
    if stats:
        measured = dict(zip(names, map_tensors(tensor_statistics, names), strict=True))
    findings = [
        *loader_findings(checkpoint, entry_at(checkpoint, place)),
        *checkpoint_findings(checkpoint, place, weights, with_masks=True),
        *soft_mask_findings(weights),
        *state_dict_findings(weights),
        *option_findings(weights),
    ]
    described = {
        "place": place or TOP,
        "role": role,
        "elements": sum(tensor.size for tensor in names),
        "bytes": dtypes.total(),
        "dtypes": dict(dtypes.most_common()),
        "ties": [tied for tied in names.values() if len(tied) > 1],
        "extras": list(weights.extras),
        "notes": [finding.message for finding in findings],
        "tensors": [
            {"name": name, "dtype": tensor.dtype.name, "shape": list(tensor.shape), "bytes": tensor.nbytes}
            | measured.get(tensor, {})
            for name, tensor in weights.items()
        ],
    }
    if stats:
        described["statistics"] = _totals(list(measured.values()))
    return described


def _totals(statistics: list[dict[str, Any]]) -> dict[str, Any]:
    totals = {key: sum(row[key] for row in statistics) for key in ("zeros", "nan", "inf")}
    return totals | {"max_abs": max(row["max_abs"] for row in statistics)}


def _heading(report: dict[str, Any]) -> str:
    heading: str = report["path"]
    if "member" in report:
        heading += f", its member {report['member']}"
    heading += f": {report['container']}, {format_size(report['size'])}"
    if len(report["files"]) > 1:
        heading += f" in {counted(len(report['files']), 'file')}"
    dense_size = sum(report["bytes"].values())
    if report["container"] == "sparse" and dense_size:
        heading += f", {report['size'] / dense_size:.1%} of the dense {format_size(dense_size)}"
    return heading


def _part_lines(report: dict[str, Any]) -> list[str]:
    if "part" not in report:
        return []
    return [f"Only a part of a model: {report['part']}"]


def _size_lines(report: dict[str, Any]) -> list[str]:
    sizes = {_ROLE_TITLES[role]: size for role, size in report["bytes"].items() if size}
    # There may be no rest: compression and views can make the tensors larger than the file.
    rest = report["size"] - sum(sizes.values())
    if rest > 0:
        sizes["not tensors"] = rest
    total = sum(sizes.values())
    rows = [(name, format_size(size), f"{size / total:.1%}") for name, size in sizes.items()]
    return ["Where the bytes go", *table(rows, right={1, 2})]


def _entry_lines(entries: list[dict[str, Any]], most: int | None) -> list[str]:
    if not entries:
        return []
    rows = []
    for entry in entries[:most]:
        count = size = ""
        if entry["tensors"]:
            count = counted(entry["tensors"], "tensor")
            size = format_size(entry["bytes"])
        rows.append((entry["key"], entry["value"], count, size))
    return ["Top level", *table(rows, right={3}), *left_out(len(entries), most)]


def _weights_lines(weights: dict[str, Any], most: int | None) -> list[str]:
    what = "EMA weights" if weights["role"] == "ema" else "Weights"
    where = "the top level" if weights["place"] == TOP else f"'{weights['place']}'"
    title = f"{what} at {where}"
    if "problem" in weights:
        return [f"{title} can't be used", f"  {weights['problem']}"]
    tensors = weights["tensors"]
    facts = [("dtypes", ", ".join(f"{name} {format_size(size)}" for name, size in weights["dtypes"].items()))]
    facts += [("tied", listing(names, 8).replace(", ", " = ")) for names in weights["ties"][:most]]
    if weights["extras"]:
        facts.append(("not tensors", listing(weights["extras"])))
    if "statistics" in weights:
        facts += _statistics_rows(weights)
    facts += [("note", note) for note in weights["notes"]]
    size = f"{counted(weights['elements'], 'element')}, {format_size(weights['bytes'])}"
    return [
        f"{title}: {counted(len(tensors), 'tensor')}, {size}",
        *table(facts),
        "",
        *table([tensor_row(tensor) for tensor in tensors[:most]], right={3, 4}),
        *left_out(len(tensors), most),
    ]


def _statistics_rows(weights: dict[str, Any]) -> list[tuple[str, str]]:
    totals = weights["statistics"]
    rows = [("zeros", f"{totals['zeros'] / max(weights['elements'], 1):.1%}")]
    non_finite = [tensor["name"] for tensor in weights["tensors"] if tensor["nan"] or tensor["inf"]]
    if non_finite:
        rows.append(("non-finite", f"{totals['nan']:,} NaN, {totals['inf']:,} inf, in {listing(non_finite)}"))
    else:
        rows.append(("non-finite", "none"))
    too_large = [
        tensor["name"]
        for tensor in weights["tensors"]
        if "float" in tensor["dtype"] and tensor["max_abs"] >= _FLOAT16_OVERFLOW
    ]
    if too_large:
        rows.append(("too large for float16", listing(too_large)))
    return rows


def _candidate_lines(places: list[str]) -> list[str]:
    if not places:
        return []
    if len(places) == 1:
        return [f"source.weights: {places[0]} (the only candidate, so it can be left out)"]
    return [f"source.weights must choose one of: {', '.join(places)}"]


def _class_lines(names: list[str], most: int | None) -> list[str]:
    if not names:
        return []
    lines = [f"  {name}" for name in sorted(names, key=_is_in_every_torch_file)[:most]]
    return ["Classes and functions named (none was imported)", *lines, *left_out(len(names), most)]


def _is_in_every_torch_file(name: str) -> bool:
    """Such names say little, so they are listed last."""
    return name.startswith(("torch._utils.", "collections.")) or "Storage" in name


def _metadata_lines(metadata: dict[str, str]) -> list[str]:
    if not metadata:
        return []
    rows = []
    for key, text in list(metadata.items())[:_FIRST_ENTRIES]:
        if len(text) > _METADATA_LENGTH:
            text = text[:_METADATA_LENGTH] + "…"
        rows.append((key, text))
    return ["Metadata", *table(rows)]
