"""What a checkpoint holds, as data. Without `stats`, no tensor's elements are read."""

from collections import Counter
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import TOP, candidates, find_weights, notes_on, top_level_keys
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.passed_over import passed_over_notes
from weightsmith.checkpoints.search.pitfalls import oddity_notes, option_notes, stray_tensor_notes
from weightsmith.checkpoints.search.roles import Role, role_of
from weightsmith.checkpoints.search.state_dicts import is_extra
from weightsmith.checkpoints.tree import BRANCHES, children, is_module, tensors_in
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import BUILT_IN, format_names, viewer_of
from weightsmith.inspection.artifacts import graphs_in, inspect_graphs
from weightsmith.inspection.recognition import format_among
from weightsmith.tensors.batches import map_tensors
from weightsmith.tensors.statistics import tensor_statistics
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.masks import soft_mask_notes

SCHEMA_VERSION = 1


def inspect(
    path: Path, stats: bool = False, place: str | None = None, member: str | None = None
) -> dict[str, Any]:
    """The report on a checkpoint or an artifact. Its `kind` says which."""
    if member is not None:
        return inspect_checkpoint(open_checkpoint(path, member), stats, place)
    if place is not None or not (name := format_among(BUILT_IN, path)):
        try:
            checkpoint = open_checkpoint(path)
        except WeightsmithError:
            if not (name := format_among(format_names(), path)):
                if place is None and (graphs := graphs_in(path)):
                    return {"schema_version": SCHEMA_VERSION, **inspect_graphs(path, graphs, stats)}
                raise
        else:
            return inspect_checkpoint(checkpoint, stats, place)
    viewer = viewer_of(name)
    if place is not None:
        raise WeightsmithError(f"{path} is {viewer.title}: it has no places for --weights to choose from")
    return {"schema_version": SCHEMA_VERSION, **viewer.inspect(path, stats), "kind": name}


def inspect_checkpoint(checkpoint: Checkpoint, stats: bool, place: str | None) -> dict[str, Any]:
    found = candidates(checkpoint)
    roles: dict[Tensor, Role] = {}
    for candidate in sorted(found, key=lambda each: each.role != "weights"):
        for tensor in candidate.tensors.values():
            if isinstance(tensor, Tensor):
                roles.setdefault(tensor, candidate.role)
    _add_other_roles(roles, checkpoint.tree)
    sizes: Counter[str] = Counter()
    for tensor, role in roles.items():
        sizes[role] += tensor.nbytes

    if place is not None or len(found) < 2:
        # This raises the same errors as a build if there are no tensors, or only placeholders.
        chosen, weights = find_weights(checkpoint, place, option="--weights")
        role = next((each.role for each in found if each.place == chosen), "weights")
        described = [_describe(checkpoint, chosen, role, weights, stats)]
    else:
        described = [_describe_candidate(checkpoint, each.place, each.role, stats) for each in found]
    return {
        "schema_version": SCHEMA_VERSION,
        "kind": "checkpoint",
        "path": str(checkpoint.path),
        "container": checkpoint.container,
        **({"member": checkpoint.member} if checkpoint.member else {}),
        "size": sum(file.stat().st_size for file in checkpoint.files),
        "files": [str(file) for file in checkpoint.files],
        "bytes": {role: sizes[role] for role in ("weights", "ema", "optimizer", "mask", "other")},
        "entries": _entries(checkpoint),
        "candidates": [each.place or TOP for each in found],
        "weights": described,
        "classes": list(checkpoint.classes),
        "metadata": dict(checkpoint.metadata),
    }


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
                inner = role_of(key, value) if isinstance(value, BRANCHES) else "weights"
                todo.append((value, role if inner == "weights" else inner, key))


def _entries(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The top-level entries of a file that holds more than a state dict. A shared tensor counts once."""
    top = children(checkpoint.tree)
    seen = {id(checkpoint.tree)}
    entries = []
    for key in top_level_keys(checkpoint):
        value = top[key]
        tensors = [each for each in tensors_in(value, seen) if isinstance(each, Tensor)]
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
    if isinstance(value, str):
        return repr(value[:60]) + "…" * (len(value) > 60)
    if value is None or isinstance(value, int | float | Tensor):
        return repr(value)[:60]
    if isinstance(value, dict | list | tuple | bytes):
        return f"{'dict' if isinstance(value, dict) else type(value).__name__} of {len(value):,}"
    return str(getattr(value, "kind", None) or getattr(value, "name", "storage"))


def _describe_candidate(checkpoint: Checkpoint, place: str, role: Role, stats: bool) -> dict[str, Any]:
    try:
        weights = find_weights(checkpoint, place, option="--weights")[1]
    except WeightsmithError as error:
        return {"place": place or TOP, "role": role, "problem": str(error)}
    return _describe(checkpoint, place, role, weights, stats)


def _describe(
    checkpoint: Checkpoint, place: str, role: Role, weights: Weights, stats: bool
) -> dict[str, Any]:
    names = weights.names_by_tensor()
    dtypes: Counter[str] = Counter()
    for tensor in names:
        dtypes[tensor.dtype.name] += tensor.nbytes
    measured = dict(zip(names, map_tensors(tensor_statistics, names), strict=True)) if stats else {}
    described = {
        "place": place or TOP,
        "role": role,
        "elements": sum(tensor.size for tensor in names),
        "bytes": dtypes.total(),
        "dtypes": dict(dtypes.most_common()),
        "ties": [tied for tied in names.values() if len(tied) > 1],
        "extras": list(weights.extras),
        "notes": [
            *notes_on(checkpoint, place),
            *passed_over_notes(checkpoint, place, weights, masked=False),
            *stray_tensor_notes(checkpoint, weights),
            *soft_mask_notes(weights),
            *oddity_notes(weights),
            *option_notes(weights),
        ],
        "tensors": [
            {"name": name, "dtype": tensor.dtype.name, "shape": list(tensor.shape), "bytes": tensor.nbytes}
            | measured.get(tensor, {})
            for name, tensor in weights.items()
        ],
    }
    if stats:
        totals = {key: sum(each[key] for each in measured.values()) for key in ("zeros", "nan", "inf")}
        described["statistics"] = totals | {"max_abs": max(each["max_abs"] for each in measured.values())}
    return described
