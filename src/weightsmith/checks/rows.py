"""Detections: an unordered, varying number of rows, matched with the source model's before comparing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from weightsmith.checks.compare import ShapeError
from weightsmith.models.inputs import Tensors

# Two rows are the same detection up to this distance, in units of each column's own size.
_FURTHEST = 0.25
# This many of a segmentation mask's numbers are enough to match it.
_MOST_COLUMNS = 256


@dataclass(frozen=True)
class Matched:
    """One output's rows that both sides have, in the same order, and how many only one side has."""

    actual: torch.Tensor
    expected: torch.Tensor
    unmatched: int


def match_rows(actual: Tensors, expected: Tensors, names: Sequence[str], batch: int) -> dict[str, Matched]:
    """Outputs with the same number of rows, such as boxes, scores and labels, are matched as one table."""
    tables: dict[object, list[str]] = defaultdict(list)
    has_batch = any(expected[name].ndim > 2 for name in names) and all(
        side[name].ndim > 1 and len(side[name]) == batch for name in names for side in (actual, expected)
    )
    axis = int(has_batch)
    for name in names:
        ours, theirs = actual[name], expected[name]
        if ours.ndim != theirs.ndim or not ours.ndim or ours.shape[axis + 1 :] != theirs.shape[axis + 1 :]:
            raise ShapeError(ours, theirs)
        tables[ours.shape[axis], theirs.shape[axis]].append(name)
    found = {}
    for table in tables.values():
        ours_by_name: dict[str, list[torch.Tensor]] = defaultdict(list)
        theirs_by_name: dict[str, list[torch.Tensor]] = defaultdict(list)
        unmatched = 0
        for our_rows, their_rows in zip(
            _images(actual, table, axis), _images(expected, table, axis), strict=True
        ):
            our_places, their_places = _pairs(our_rows, their_rows)
            unmatched += max(len(our_rows[0]), len(their_rows[0])) - len(our_places)
            for name, ours, theirs in zip(table, our_rows, their_rows, strict=True):
                ours_by_name[name].append(ours[our_places])
                theirs_by_name[name].append(theirs[their_places])
        for name in table:
            found[name] = Matched(torch.cat(ours_by_name[name]), torch.cat(theirs_by_name[name]), unmatched)
    return found


def _images(outputs: Tensors, names: list[str], axis: int) -> Iterator[Sequence[torch.Tensor]]:
    return zip(*(outputs[name] if axis else [outputs[name]] for name in names), strict=True)


def _pairs(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
    """The places of rows that are each other's nearest, the nearest first."""
    if not len(ours[0]) or not len(theirs[0]):
        return [], []
    distances = torch.zeros(len(ours[0]), len(theirs[0]), dtype=torch.float64)
    for our_rows, their_rows in zip(ours, theirs, strict=True):
        first, second = _columns(our_rows), _columns(their_rows)
        if their_rows.is_floating_point():
            scale = second.square().mean(0).sqrt().clamp(min=1e-12)
            distances += torch.cdist(first / scale, second / scale).square() / max(len(scale), 1)
        else:
            distances += torch.cdist(first, second, p=0) / max(first.shape[1], 1)
    distances = distances.nan_to_num(torch.inf)
    our_places: list[int] = []
    their_places: list[int] = []
    while True:
        nearest = distances.min(1)
        is_mutual = distances.argmin(0)[nearest.indices] == torch.arange(len(distances))
        rows = (is_mutual & (nearest.values <= _FURTHEST**2)).nonzero().flatten()
        if not len(rows):
            return our_places, their_places
        our_places += rows.tolist()
        their_places += nearest.indices[rows].tolist()
        distances[rows] = torch.inf
        distances[:, nearest.indices[rows]] = torch.inf


def _columns(rows: torch.Tensor) -> torch.Tensor:
    flat = rows.reshape(len(rows), -1)
    return flat[:, :: max(1, flat.shape[1] // _MOST_COLUMNS)].double()
