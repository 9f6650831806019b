"""Runs an artifact on the cases and keeps running sums. These are numbers only: verdicts.py judges them."""

import math
import statistics
from dataclasses import dataclass, field

import torch

from weightsmith.checks.cases import Cases
from weightsmith.checks.channels import Channels
from weightsmith.checks.classes import Predictions
from weightsmith.checks.compare import Difference, MismatchError, ShapeError, comparable
from weightsmith.checks.rows import match_rows
from weightsmith.errors import CheckError, RunError
from weightsmith.models.data import Samples
from weightsmith.models.inputs import Case, Tensors, batch_size
from weightsmith.models.runner import Runner
from weightsmith.models.targets import UserCodeError

_LABELS = "a share of unequal labels"
_ROWS = "a share of unmatched rows"


@dataclass(frozen=True)
class Piece:
    """One sample's part in an output, or a whole case's where samples can't be told apart."""

    index: int
    where: str
    # Whether it counts towards the error. The others only try another size or another branch.
    is_pooled: bool
    count: int
    squared_error: float = 0.0
    squared_norm: float = 0.0
    # Labels or rows that differ, out of `total`.
    unequal: int = 0
    total: int = 0


@dataclass
class OutputMeasure:
    name: str
    # What `unequal` counts in its pieces.
    counted: str = _LABELS
    pieces: list[Piece] = field(default_factory=list)
    channels: dict[tuple[int, int], Channels] = field(default_factory=dict)
    peak: float = 0.0

    def pooled(self, spare: int = 0) -> Difference:
        """The error over all compared samples together. `spare` labels or rows may differ for free."""
        pieces = [piece for piece in self.pieces if piece.is_pooled]
        error = math.sqrt(sum(p.squared_error for p in pieces) / (sum(p.squared_norm for p in pieces) or 1.0))
        share = max(sum(p.unequal for p in pieces) - spare, 0) / (sum(p.total for p in pieces) or 1)
        worst = max(pieces, key=lambda p: (p.unequal, p.squared_error / (p.squared_norm or 1)), default=None)
        index = worst.index if worst else 0
        if share > error:
            return Difference(self.name, share, index, measure=self.counted)
        return Difference(self.name, error, index)

    def worst_piece(self, is_pooled: bool, floored: bool = True) -> Difference | None:
        """Near zero a relative error means little, so each is held to the usual size at least."""
        sizes = [p.squared_norm / p.count for p in self.pieces if p.is_pooled and p.count and p.squared_norm]
        usual = statistics.median(sizes) if sizes and floored else 0.0
        found = []
        for piece in (piece for piece in self.pieces if piece.is_pooled == is_pooled):
            error = math.sqrt(piece.squared_error / (max(piece.squared_norm, usual * piece.count) or 1.0))
            found.append(Difference(self.name, error, piece.index, piece.where))
            # Rounding can always change one label, where two scores are nearly equal.
            if piece.unequal > 1:
                share = (piece.unequal - 1) / piece.total
                found.append(Difference(self.name, share, piece.index, piece.where, measure=self.counted))
        return max(found, key=lambda each: each.error, default=None)


@dataclass
class Measurements:
    outputs: dict[str, OutputMeasure] = field(default_factory=dict)
    # The first case that couldn't be run or compared. Measuring stops there.
    problem: Difference | None = None
    # The first output of another shape, where measuring was asked to go on.
    other_shape: Difference | None = None
    predictions: Predictions | None = None
    samples: int = 0
    real: bool = False

    def worst(self) -> Difference:
        """The largest error of any output in any one case or sample."""
        found = (each.worst_piece(pooled) for each in self.outputs.values() for pooled in (True, False))
        nothing = Difference(next(iter(self.outputs), ""), 0.0)
        return self.problem or max(filter(None, found), key=lambda each: each.error, default=nothing)


def measure(
    run: Runner,
    cases: Cases,
    classes: bool = False,
    labels: Samples | None = None,
    any_shape: bool = False,
) -> Measurements:
    """Where there are real samples, only they are pooled. `classes` also counts top-1 and accuracy."""
    found, spec = Measurements(real=cases.has_samples), cases.model.spec
    outputs: Tensors = {}
    for index, (case, expected) in enumerate(cases):
        state = {fed: outputs[name] for name, fed in spec.feeds.items()} if case.step else {}
        try:
            outputs = run(case.inputs | state)
        except (RunError, UserCodeError) as error:
            found.problem = Difference("", math.inf, index, case.label, str(error))
            break
        if list(outputs) != list(expected):
            raise CheckError(f"its outputs are {list(outputs)}, and the source model's {list(expected)}")
        if classes and found.predictions is None:
            found.predictions = Predictions(spec, case, expected, labels)
        _CaseMeasure(found, cases, index, case).add(outputs, expected, any_shape)
        if found.problem:
            break
    return found


class _CaseMeasure:
    def __init__(self, found: Measurements, cases: Cases, index: int, case: Case) -> None:
        self._found, self._spec, self._index, self._case = found, cases.model.spec, index, case
        self._is_pooled = not case.probe and (bool(case.rows) or not found.real)
        data, self._batches = cases.model.data, cases.model.batches
        sampled = (batch_size(data[name], tuple(case.inputs[name].shape)) for name in data)
        self._batch = next(sampled, None) or next((len(x) for x in case.inputs.values() if x.ndim), 1)

    def add(self, actual: Tensors, expected: Tensors, any_shape: bool) -> None:
        found, case = self._found, self._case
        if self._batches:
            actual, expected = (self._batches.compared(case.inputs, each) for each in (actual, expected))
        if self._is_pooled and not case.step:
            found.samples += len(case.rows) or self._batch
        as_rows = [name for name in expected if self._spec.output(name).compare == "rows"]
        for name in [*(name for name in expected if name not in as_rows), *as_rows[:1]]:
            try:
                if name in as_rows:
                    self._add_rows(actual, expected, as_rows)
                elif self._spec.output(name).compare != "metric":
                    self._add_output(name, actual[name], expected[name])
            except MismatchError as error:
                difference = Difference(name, math.inf, self._index, case.label, str(error))
                if not (any_shape and isinstance(error, ShapeError)):
                    found.problem = difference
                    return
                found.other_shape = found.other_shape or difference
        if found.predictions and self._is_pooled:
            name = found.predictions.output
            found.predictions.add(case, self._real_rows(actual[name]), self._real_rows(expected[name]))

    def _real_rows(self, output: torch.Tensor) -> torch.Tensor:
        """Without the repeated samples that fill up the last batch."""
        count = len(self._case.rows)
        return output[:count] if 0 < count < self._batch and self._has_samples(output) else output

    def _has_samples(self, output: torch.Tensor) -> bool:
        """Whether the output has a row for each sample of the batch."""
        return output.ndim > 0 and len(output) == self._batch

    def _add_output(self, name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        measured = self._found.outputs.setdefault(name, OutputMeasure(name))
        if actual.shape != expected.shape:
            raise ShapeError(actual, expected)
        has_samples = self._has_samples(expected)
        actual, expected = self._real_rows(actual), self._real_rows(expected)
        if _are_labels(self._spec.output(name).compare, actual, expected):
            unequal = int((actual != expected).sum())
            measured.pieces.append(self._piece(None, 0, unequal=unequal, total=expected.numel()))
        else:
            self._add_values(measured, actual, expected, has_samples)

    def _add_rows(self, actual: Tensors, expected: Tensors, names: list[str]) -> None:
        for name, rows in match_rows(actual, expected, names, self._batch).items():
            measured = self._found.outputs.setdefault(name, OutputMeasure(name, _ROWS))
            total = len(rows.expected) + rows.unmatched
            measured.pieces.append(self._piece(None, 0, unequal=rows.unmatched, total=total))
            if rows.expected.is_floating_point():
                self._add_values(measured, rows.actual, rows.expected, has_samples=False)

    def _add_values(
        self, measured: OutputMeasure, actual: torch.Tensor, expected: torch.Tensor, has_samples: bool
    ) -> None:
        actual, expected = comparable(actual, expected)
        if not expected.numel():
            return
        errors, norms = (actual - expected).square_(), expected.square()
        count = len(expected) if has_samples and self._case.rows else 1
        sums = (each.reshape(count, -1).sum(1).tolist() for each in (errors, norms))
        for place, (error, norm) in enumerate(zip(*sums, strict=True)):
            row = self._case.rows[place] if count == len(self._case.rows) else None
            measured.pieces.append(self._piece(row, expected.numel() // count, error, norm))
        if not self._is_pooled:
            return
        measured.peak = max(measured.peak, math.sqrt(float(norms.max())))
        # The first axis counts samples or rows, unless it is the only one.
        for axis in {min(1, expected.ndim - 1), expected.ndim - 1} - {-1, 0 if has_samples else -1}:
            if (size := expected.shape[axis]) > 1:
                if (axis, size) not in measured.channels:
                    measured.channels[axis, size] = Channels(axis, size)
                measured.channels[axis, size].add(errors, norms)

    def _piece(self, row: int | None, count: int, error: float = 0, norm: float = 0, **counts: int) -> Piece:
        where = self._case.label if row is None or self._case.step else f" on sample {row}"
        return Piece(self._index, where, self._is_pooled, count, error, norm, **counts)


def _are_labels(declared: str | None, actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if declared or expected.is_floating_point() or expected.is_complex():
        return declared == "labels"
    # Pixels and sound are stored in narrow integers, and rounding moves them by one.
    if expected.dtype in (torch.uint8, torch.int8, torch.int16) and expected.numel():
        peak = float(expected.double().abs().max())
        return peak < 100 or float((actual.double() - expected.double()).abs().max()) > peak / 50
    return True
