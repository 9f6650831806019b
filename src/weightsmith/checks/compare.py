"""How far one output of an artifact is from the source model's: whole, by channel, or row by row."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.saved_state import same_values
from weightsmith.schema.model import SENTENCE_EMBEDDING

DROPPED_HINT = (
    "Dropped tensors are set to NaN in this check, or changed if they hold integers: "
    "the model needs one that keep or drop removes. If its constructor makes that tensor right, "
    "name it in load.allow_missing."
)
# From this size on, a mask's value stands for infinity. The second limit is the same for float16.
_MASK = 1e9
_HALF_MASK = 65504.0
# Less than this is rounding, in a file in float32.
_NO_EFFECT = 1e-6
# Channels belong to one scale as long as no step between their sizes is larger than this.
_SCALE_STEP = 10.0
# With fewer values, a channel's norm is too noisy to use.
_FEWEST_VALUES = 3
# Two rows are the same detection up to this distance, in units of each column's own size.
_FURTHEST = 0.25
# This many of a segmentation mask's numbers are enough to match it.
_MOST_COLUMNS = 256
# Logits are large, so only this many tokens' are widened to float64 at a time.
TOKENS_AT_A_TIME = 16


@dataclass(frozen=True)
class Difference:
    """How one output differs in one place. With a `problem`, `error` is infinite, and no tolerance passes."""

    output: str
    error: float
    # The case's place among the cases, and words for it such as ` at batch=2`.
    index: int = 0
    where: str = ""
    problem: str = ""
    measure: str = "a relative L2 error"
    # Whether the problem is that the two outputs have different shapes.
    is_other_shape: bool = False

    def describe(self, tolerance: float | None) -> str:
        """The sentence for a comparison that has failed."""
        if not self.output:
            return f"it fails{self.where}: {self.problem.rstrip('.')}."
        subject = f"output '{self.output}'{self.where}"
        if self.problem:
            return f"{subject} {self.problem}."
        if tolerance is None:
            return f"{subject} has {self.measure} of {self.error:.3g}."
        return f"{subject} has {self.measure} of {self.error:.3g}, over the tolerance {tolerance:g}."


class MismatchError(CheckError):
    """Two outputs can't be measured against each other."""


class ShapeError(MismatchError):
    """Two outputs have different shapes."""

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        super().__init__(f"has the shape {list(actual.shape)}, and the source model's {list(expected.shape)}")


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 norm of the difference over that of `expected`; where that is zero, the norm alone."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    difference = float(torch.linalg.vector_norm(actual.to(wide) - expected.to(wide)))
    return difference / (float(torch.linalg.vector_norm(expected.to(wide))) or 1.0)


def output_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative error outside masks, or infinity if the two can't be compared."""
    try:
        return relative_error(*comparable(actual, expected))
    except MismatchError:
        return math.inf


def outputs_differ(first: Tensors, second: Tensors, by: float = _NO_EFFECT) -> bool:
    """Whether the names differ, or any output has a larger error than `by`."""
    return first.keys() != second.keys() or any(
        not same_values(first[name], second[name]) and output_error(first[name], second[name]) > by
        for name in first
    )


def comparable(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as finite float64. Masked logits would drown every other difference, so they become zeros."""
    if actual.shape != expected.shape:
        raise ShapeError(actual, expected)
    if expected.is_complex():
        actual, expected = torch.view_as_real(actual.to(expected.dtype)), torch.view_as_real(expected)
    actual, expected = actual.double(), expected.double()
    if expected.numel() and float(expected.abs().max()) >= _MASK:
        masked = _masked(expected)
        if not (actual[masked] * expected[masked].sign() >= _HALF_MASK).all():
            raise MismatchError("lacks the infinities or mask values that the source model's has")
        actual, expected = actual.masked_fill(masked, 0), expected.masked_fill(masked, 0)
    if not actual.sum().isfinite():
        raise MismatchError("holds NaN or infinities that the source model's does not")
    return actual, expected


def check_comparable(case: Case, expected: Tensors, of_source: bool = True) -> None:
    """Refuse expected outputs that hold NaN. That is the recipe's fault, and no artifact's."""
    for name, output in expected.items():
        if not output.isnan().any():
            continue
        if not of_source:
            raise WeightsmithError(f"with this artifact's weights, output '{name}' holds NaN. {DROPPED_HINT}")
        raise WeightsmithError(
            f"the source model's output '{name}'{case.label} holds NaN, so nothing can be compared with "
            "it. Check the weights, and give the inputs a range or data that the model expects."
        )


def _masked(output: torch.Tensor) -> torch.Tensor:
    """Infinities, and one very negative value throughout: what code writes in place of them."""
    masked = output.isinf()
    low = (output <= -_MASK) & ~masked
    if low.any() and not low.all() and output[low].min() == output[low].max():
        return masked | low
    return masked


@dataclass(frozen=True)
class ChannelError:
    """The relative error of the channels from `first` to `last` along an axis."""

    axis: int
    first: int
    last: int
    error: float

    @property
    def where(self) -> str:
        if self.first == self.last:
            return f" in channel {self.first} of axis {self.axis}"
        return f" in channels {self.first} to {self.last} of axis {self.axis}"


class Channels:
    """Running sums of the error for each channel along one axis of an output.

    Beside boxes in pixels, a detector's scores could be anything without moving the whole output's error.
    """

    def __init__(self, axis: int, size: int) -> None:
        self._axis = axis
        self._count = 0
        self._errors, self._norms, self._largest = torch.zeros(3, size, dtype=torch.float64)

    def add(self, squared_error: torch.Tensor, squared_norm: torch.Tensor) -> None:
        """Add one case, given element by element."""
        errors, norms = (
            each.reshape(math.prod(each.shape[: self._axis]), len(self._errors), -1)
            for each in (squared_error, squared_norm)
        )
        self._count += errors.numel() // len(self._errors)
        self._errors += errors.sum((0, 2))
        self._norms += norms.sum((0, 2))
        self._largest = torch.maximum(self._largest, errors.amax((0, 2)))

    def worst(self, negligible: float) -> tuple[ChannelError | None, ChannelError | None]:
        """The worst channel, and the worst group of channels that are small beside others.

        Differences that never reach `negligible` don't count: a channel near zero is mostly rounding.
        """
        errors = self._errors * (self._largest.sqrt() > negligible)
        if not errors.any():
            return None, None
        groups = self._scales()
        floors = torch.empty_like(self._norms)
        for group in groups:
            # A channel may be near zero by chance, so its error is relative to the typical norm of its group.
            floors[group] = self._norms[group].mean()
        ratios = errors / torch.maximum(self._norms, floors).clamp(min=negligible**2 or 1e-300)
        index = int(ratios.argmax())
        channel = ChannelError(self._axis, index, index, math.sqrt(float(ratios[index])))
        small_groups = []
        for group in groups[:-1]:
            norm = float(self._norms[group].sum()) or negligible**2 or 1
            error = math.sqrt(float(errors[group].sum()) / norm)
            small_groups.append(ChannelError(self._axis, int(group.min()), int(group.max()), error))
        return channel, max(small_groups, key=lambda group: group.error, default=None)

    def _scales(self) -> list[torch.Tensor]:
        """The channels in groups of like size, the smallest first."""
        norms, order = self._norms.sort(stable=True)
        if self._count < _FEWEST_VALUES:
            return [order]
        steps = (norms[1:] > norms[:-1] * _SCALE_STEP**2).nonzero().flatten() + 1
        return list(order.tensor_split(steps.tolist()))


class Cosines:
    """The running mean of the cosine similarity between an output's rows, which lie along its last axis."""

    def __init__(self, output: str) -> None:
        self.output = output
        self._sum = 0.0
        self._rows = 0

    @classmethod
    def for_outputs(cls, outputs: Tensors) -> "Cosines":
        """For the output `sentence_embedding`, or else for the first."""
        name = SENTENCE_EMBEDDING if SENTENCE_EMBEDDING in outputs else next(iter(outputs))
        output = outputs[name]
        if not output.is_floating_point() or not output.ndim or output.shape[-1] < 2:
            raise WeightsmithError(
                f"check.cosine needs vectors along the last axis of the output '{name}', which is "
                f"{str(output.dtype).removeprefix('torch.')} {list(output.shape)}. Use check.tolerance."
            )
        return cls(name)

    def add(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        self._rows += math.prod(expected.shape[:-1])
        if actual.shape != expected.shape:
            return
        actual, expected = comparable(actual, expected)
        lengths = actual.norm(dim=-1) * expected.norm(dim=-1)
        # A row of zeros has no direction, and is like only another such row.
        are_equal = (actual == expected).all(-1).double()
        self._sum += float(torch.where(lengths > 0, (actual * expected).sum(-1) / lengths, are_equal).sum())

    def mean(self) -> float | None:
        return self._sum / self._rows if self._rows else None


class Divergence:
    """The running mean of KL(source || artifact) in nats, over the tokens that a language model predicts."""

    def __init__(self) -> None:
        self.tokens = 0
        self._sum = 0.0

    def add(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Add logits that have a row for each token."""
        for start in range(0, len(expected), TOKENS_AT_A_TIME):
            rows = slice(start, start + TOKENS_AT_A_TIME)
            log_actual, log_expected = (each[rows].double().log_softmax(-1) for each in (actual, expected))
            # A token that the source never gives adds nothing.
            terms = (log_expected.exp() * (log_expected - log_actual)).nan_to_num(0)
            self._sum += float(terms.sum())
        self.tokens += len(expected)

    def mean(self) -> float:
        # Rounding can take a divergence of nearly zero below it.
        return max(self._sum / self.tokens, 0.0)


@dataclass(frozen=True)
class Matched:
    """One output's rows that both sides have, in the same order, and how many only one side has."""

    actual: torch.Tensor
    expected: torch.Tensor
    unmatched: int


def match_rows(actual: Tensors, expected: Tensors, names: Sequence[str], batch: int) -> dict[str, Matched]:
    """Pair the rows of outputs whose order and number may vary, such as detections.

    Outputs with the same number of rows, such as boxes, scores and labels, are matched as one table.
    """
    has_batch = any(expected[name].ndim > 2 for name in names) and all(
        side[name].ndim > 1 and len(side[name]) == batch for name in names for side in (actual, expected)
    )
    row_axis = int(has_batch)
    tables: dict[tuple[int, int], list[str]] = defaultdict(list)
    for name in names:
        first, second = actual[name], expected[name]
        same_columns = (
            first.ndim == second.ndim and first.shape[row_axis + 1 :] == second.shape[row_axis + 1 :]
        )
        if not first.ndim or not same_columns:
            raise ShapeError(first, second)
        tables[first.shape[row_axis], second.shape[row_axis]].append(name)
    matched: dict[str, Matched] = {}
    for table in tables.values():
        matched |= _match_table(
            table, _by_image(actual, table, has_batch), _by_image(expected, table, has_batch)
        )
    return matched


def _by_image(outputs: Tensors, names: list[str], has_batch: bool) -> list[Sequence[torch.Tensor]]:
    """For each image of the batch, its rows in each of the outputs."""
    if has_batch:
        return list(zip(*(outputs[name] for name in names), strict=True))
    return [[outputs[name] for name in names]]


def _match_table(
    names: list[str], actual: list[Sequence[torch.Tensor]], expected: list[Sequence[torch.Tensor]]
) -> dict[str, Matched]:
    actual_rows: dict[str, list[torch.Tensor]] = defaultdict(list)
    expected_rows: dict[str, list[torch.Tensor]] = defaultdict(list)
    unmatched = 0
    for actual_image, expected_image in zip(actual, expected, strict=True):
        actual_places, expected_places = _nearest_pairs(actual_image, expected_image)
        unmatched += max(len(actual_image[0]), len(expected_image[0])) - len(actual_places)
        for index, name in enumerate(names):
            actual_rows[name].append(actual_image[index][actual_places])
            expected_rows[name].append(expected_image[index][expected_places])
    return {
        name: Matched(torch.cat(actual_rows[name]), torch.cat(expected_rows[name]), unmatched)
        for name in names
    }


def _nearest_pairs(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
) -> tuple[list[int], list[int]]:
    """The places of rows that are each other's nearest, the nearest first."""
    if not len(actual[0]) or not len(expected[0]):
        return [], []
    distances = _squared_distances(actual, expected)
    actual_places: list[int] = []
    expected_places: list[int] = []
    while True:
        nearest = distances.min(1)
        is_mutual = distances.argmin(0)[nearest.indices] == torch.arange(len(distances))
        rows = (is_mutual & (nearest.values <= _FURTHEST**2)).nonzero().flatten()
        if not len(rows):
            return actual_places, expected_places
        actual_places += rows.tolist()
        expected_places += nearest.indices[rows].tolist()
        distances[rows] = torch.inf
        distances[:, nearest.indices[rows]] = torch.inf


def _squared_distances(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> torch.Tensor:
    """Between each two rows, summed over the outputs. Integers, such as labels, are only equal or not."""
    distances = torch.zeros(len(actual[0]), len(expected[0]), dtype=torch.float64)
    for actual_rows, expected_rows in zip(actual, expected, strict=True):
        first, second = _columns(actual_rows), _columns(expected_rows)
        if expected_rows.is_floating_point():
            scale = second.square().mean(0).sqrt().clamp(min=1e-12)
            distances += torch.cdist(first / scale, second / scale).square() / max(len(scale), 1)
        else:
            distances += torch.cdist(first, second, p=0) / max(first.shape[1], 1)
    return distances.nan_to_num(torch.inf)


def _columns(rows: torch.Tensor) -> torch.Tensor:
    flat = rows.reshape(len(rows), -1)
    return flat[:, :: max(1, flat.shape[1] // _MOST_COLUMNS)].double()
