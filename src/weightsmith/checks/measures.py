"""Running an artifact on the cases, and keeping sums of its errors. verdicts.py judges these numbers."""

import copy
import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from weightsmith.checks.cases import Cases, groups_for, weighted, work_of
from weightsmith.checks.classes import Predictions
from weightsmith.checks.compare import (
    Channels,
    Cosines,
    Difference,
    Divergence,
    MismatchError,
    ShapeError,
    comparable,
    match_rows,
)
from weightsmith.errors import CheckError, RunError
from weightsmith.models.data import Samples
from weightsmith.models.half import HalfRunner
from weightsmith.models.inputs import Case, Tensors, batch_size
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.targets import UserCodeError
from weightsmith.models.tensor_store import TensorStore
from weightsmith.progress import Advance, counting
from weightsmith.schema.model import SENTENCE_EMBEDDING, ModelSpec

_LABELS = "a share of unequal labels"
_ROWS = "a share of unmatched rows"
# For showing progress: about the share of the time that comparing takes, beside running a streamed model.
_COMPARING = 0.15


@dataclass(frozen=True)
class Piece:
    """One sample's part in an output, or a whole case's where samples can't be told apart."""

    # The case's place among the cases, and words for it such as ` on sample 3`.
    index: int
    where: str
    # Whether it counts towards the error. The others only try another size or another branch.
    is_pooled: bool
    # The number of elements in the two sums.
    count: int
    squared_error: float = 0.0
    squared_norm: float = 0.0
    # Labels or rows that differ, out of `total`.
    unequal: int = 0
    total: int = 0


@dataclass
class OutputMeasure:
    """The errors of one output, over all cases."""

    name: str
    # What `unequal` counts in its pieces.
    counted: str = _LABELS
    pieces: list[Piece] = field(default_factory=list)
    # By the axis and its size.
    channels: dict[tuple[int, int], Channels] = field(default_factory=dict)
    # The sizes that each axis has had. One that has several counts frames or pixels, and not channels.
    axis_sizes: dict[int, set[int]] = field(default_factory=dict)
    # The largest magnitude among the source model's values.
    peak: float = 0.0

    def add_values(
        self, actual: torch.Tensor, expected: torch.Tensor, places: list[str], index: int, is_pooled: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Add the values of the case at `index`, as finite float64. Every format's values come through here.

        They are cut into equal pieces, one for each of `places`. Returns the squared errors and the squared
        expected values, element by element.
        """
        errors, norms = (actual - expected).square_(), expected.square()
        error_sums = errors.reshape(len(places), -1).sum(1).tolist()
        norm_sums = norms.reshape(len(places), -1).sum(1).tolist()
        count = expected.numel() // len(places)
        for where, error, norm in zip(places, error_sums, norm_sums, strict=True):
            self.pieces.append(Piece(index, where, is_pooled, count, error, norm))
        return errors, norms

    def pooled(self, may_differ: int = 0) -> Difference:
        """The error over all compared samples together. `may_differ` labels or rows are not counted."""
        pieces = [piece for piece in self.pieces if piece.is_pooled]
        if not pieces:
            return Difference(self.name, 0.0)
        squared_norm = sum(piece.squared_norm for piece in pieces) or 1.0
        error = math.sqrt(sum(piece.squared_error for piece in pieces) / squared_norm)
        unequal = max(sum(piece.unequal for piece in pieces) - may_differ, 0)
        share = unequal / (sum(piece.total for piece in pieces) or 1)
        worst = max(
            pieces, key=lambda piece: (piece.unequal, piece.squared_error / (piece.squared_norm or 1))
        )
        if share > error:
            return Difference(self.name, share, worst.index, measure=self.counted)
        return Difference(self.name, error, worst.index)

    def worst_piece(self, among: Collection[int] | None = None, floored: bool = True) -> Difference | None:
        """The largest error among the pieces of the cases at these places, or else among the pooled ones.

        Near zero a relative error means little. So if `floored`, it is relative to the usual size at least.
        """
        usual = self._usual_square() if floored else 0.0
        differences = []
        for piece in self.pieces:
            if not (piece.is_pooled if among is None else piece.index in among):
                continue
            error = math.sqrt(piece.squared_error / (max(piece.squared_norm, usual * piece.count) or 1.0))
            differences.append(Difference(self.name, error, piece.index, piece.where))
            # Rounding can always change one label, where two scores are nearly equal.
            if piece.unequal > 1:
                share = (piece.unequal - 1) / piece.total
                differences.append(
                    Difference(self.name, share, piece.index, piece.where, measure=self.counted)
                )
        return max(differences, key=lambda difference: difference.error, default=None)

    def error_over(self, among: Collection[int]) -> float:
        """The error of the values in the cases at these places together, floored as in `worst_piece`."""
        pieces = [piece for piece in self.pieces if piece.index in among]
        usual = self._usual_square()
        squared_norm = sum(max(piece.squared_norm, usual * piece.count) for piece in pieces)
        return math.sqrt(sum(piece.squared_error for piece in pieces) / (squared_norm or 1.0))

    def _usual_square(self) -> float:
        """The median, over the pooled pieces, of the mean square of the source model's values."""
        pieces = (piece for piece in self.pieces if piece.is_pooled and piece.count and piece.squared_norm)
        return statistics.median([piece.squared_norm / piece.count for piece in pieces] or [0.0])


@dataclass
class Measurements:
    """How one graph of an artifact differs from the source model."""

    outputs: dict[str, OutputMeasure] = field(default_factory=dict)
    # The outputs that only become inputs, so that later steps or graphs judge them.
    passed_on: frozenset[str] = frozenset()
    # The outputs that others are computed from, such as the token states beside a sentence's embedding.
    intermediate: frozenset[str] = frozenset()
    # The first case that couldn't be run or compared. Measuring stops there, unless it has a finding's code.
    problem: Difference | None = None
    # The cases that are not pooled, by their places: the code of the finding if one is wrong, or else ''.
    unpooled: dict[int, str] = field(default_factory=dict)
    # The problems of cases with such a code.
    probe_problems: list[Difference] = field(default_factory=list)
    # The places of the cases at a tiny size that the artifact can't be run on.
    refused: list[int] = field(default_factory=list)
    # The first output of another shape, where measuring was asked to go on.
    other_shape: Difference | None = None
    predictions: Predictions | None = None
    cosines: Cosines | None = None
    samples: int = 0
    # The length of the longest run of steps that each go on from the last one's state.
    steps: int = 1
    # Whether they are real ones, and not noise.
    real: bool = False
    # For a language model's logits.
    divergence: Divergence = field(default_factory=Divergence)
    # Where a stream repeats its samples: the measurements up to there. A long end could hide a bad start.
    first_pass: "Measurements | None" = None
    # The name of what ran the artifact, for a format that has a choice.
    runtime: str = ""

    @property
    def judged(self) -> list[OutputMeasure]:
        """The outputs that are not only passed on."""
        return [output for name, output in self.outputs.items() if name not in self.passed_on]

    def error(self) -> float:
        """The pooled error of the worst output, among the judged and final ones if there are any."""
        final = [output for output in self.judged if output.name not in self.intermediate]
        return max((output.pooled().error for output in final or self.outputs.values()), default=0.0)

    def similarity(self) -> float | None:
        """The mean cosine similarity, if it was measured."""
        if self.cosines is None:
            return None
        return self.cosines.mean()

    def agreement(self) -> float | None:
        """The top-1 agreement, if classes were counted."""
        if self.predictions is None:
            return None
        return self.predictions.agreement()

    def accuracies(self) -> tuple[float, float] | None:
        """The source model's accuracy and the artifact's, if labels were counted."""
        if self.predictions is None:
            return None
        return self.predictions.accuracies()

    def describe(self) -> str:
        """The figures over all samples, as a list in words."""
        figures = f"relative L2 error {self.error():.3g}"
        if self.divergence.tokens:
            figures += f", KL divergence {self.divergence.mean():.3g}"
        similarity, agreement = self.similarity(), self.agreement()
        if similarity is not None and self.intermediate:
            # An embedding has no classes.
            figures += f", and mean cosine similarity {min(similarity, 0.9999):.4f}"
        elif agreement is not None:
            figures += f", and top-1 agreement {agreement:.1%}"
        return figures

    def worst(self, finding: str = "") -> Difference:
        """The largest error of any output in one case or sample, among the cases with this finding's code."""
        places = {index for index, code in self.unpooled.items() if code == finding}
        found = [output.worst_piece(places) for output in self.judged]
        if finding:
            found += [problem for problem in self.probe_problems if problem.index in places]
        else:
            found += [self.problem, *(output.worst_piece() for output in self.judged)]
        nothing = Difference(next(iter(self.outputs), ""), 0.0)
        return max(filter(None, found), key=lambda each: each.error, default=nothing)

    def worst_probe(self) -> Difference:
        """As `worst`, among the cases with any code."""
        codes = sorted(set(self.unpooled.values()) - {""})
        return max(map(self.worst, codes), key=lambda each: each.error, default=Difference("", 0.0))


@dataclass(frozen=True)
class Wanted:
    """What is measured besides each output's error."""

    # Top-1 agreement, and with `labels` accuracy too.
    classes: bool = False
    labels: Samples | None = None
    cosine: bool = False
    # The KL divergence, if the model predicts tokens.
    divergence: bool = False
    # Whether an output of another shape is skipped.
    any_shape: bool = False
    # The outputs that later steps or graphs judge.
    passed_on: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Chain:
    """What the artifact's graphs hand to each other: each gets the artifact's outputs, not the source's."""

    # The artifact's outputs by the key of their case. All its graphs share it.
    store: TensorStore
    # This graph's outputs that others take.
    outputs: frozenset[str] = frozenset()


def measure(
    run: Runner, cases: Cases, wanted: Wanted | None = None, chain: Chain | None = None
) -> Measurements:
    """Run the artifact on each case, until one can't be run or compared.

    Where there are real samples, only they are pooled.
    """
    with counting(sum(work_of(case.step) for case in cases.outlines)) as advance:
        return _measure(run, cases, wanted or Wanted(), chain, advance)


def _measure(
    run: Runner, cases: Cases, wanted: Wanted, chain: Chain | None, advance: Advance
) -> Measurements:
    intermediate = _intermediate_outputs(cases.model.spec)
    measured = Measurements(passed_on=wanted.passed_on, intermediate=intermediate, real=cases.has_samples)
    rows: set[int] = set()
    outputs: Tensors = {}
    ahead = _run_together(run, cases, chain, lambda work: advance(work * (1 - _COMPARING)))
    twins = _later_twins(cases)
    for index, (case, expected) in enumerate(cases):
        if case.is_repeat and measured.first_pass is None:
            # The labels may be an open file, and don't change.
            measured.first_pass = copy.deepcopy(measured, {id(wanted.labels): wanted.labels})
            measured.first_pass.samples = len(rows) or measured.samples
        one_case = _CaseMeasure(measured, cases, index, case)
        try:
            if str(index) in ahead:
                outputs = ahead[str(index)]
                advance(work_of(case.step) * _COMPARING)
            else:
                outputs = run(_inputs_of_artifact(cases, case, outputs, chain))
                advance(work_of(case.step))
                for twin in twins.get(index, ()):
                    ahead[str(twin)] = outputs
        except (RunError, UserCodeError) as error:
            problem: Difference | None = Difference("", math.inf, index, case.label, str(error))
        else:
            problem = one_case.add(outputs, expected, wanted)
        if problem and case.tiny_dim and not problem.output:
            measured.refused.append(index)
        elif problem and case.finding:
            measured.probe_problems.append(problem)
        elif problem:
            measured.problem = problem
            break
        elif chain and chain.outputs:
            chain.store[cases.key(index)] = {name: outputs[name] for name in chain.outputs}
        rows.update(case.rows if one_case.is_pooled else ())
        measured.steps = max(measured.steps, case.step + 1)
    measured.samples = len(rows) or measured.samples
    return measured


def _later_twins(cases: Cases) -> dict[int, list[int]]:
    """For a case's place, those of the later ones with the same inputs, as when the example is a sample."""
    if cases.model.spec.feeds:
        return {}
    places: dict[str, list[int]] = {}
    for index, case in enumerate(cases.outlines):
        if not case.received:
            places.setdefault(cases.key(index), []).append(index)
    return {first: later for first, *later in places.values()}


def _intermediate_outputs(spec: ModelSpec) -> frozenset[str]:
    """Those with `compare: intermediate`, as long as another output is compared by its values."""
    ways = {name: spec.output(name).compare for name in spec.outputs}
    if set(ways.values()) <= {"intermediate", "metric"}:
        return frozenset()
    return frozenset(name for name, way in ways.items() if way == "intermediate")


def _inputs_of_artifact(cases: Cases, case: Case, last_outputs: Tensors, chain: Chain | None) -> Tensors:
    """The artifact goes on from its own state and its own earlier graphs, as it will for its consumer."""
    inputs = dict(case.inputs)
    if chain:
        inputs |= {name: chain.store[key][output] for name, (key, output) in case.received.items()}
    if case.step:
        inputs |= {fed: last_outputs[name] for name, fed in cases.model.spec.feeds.items()}
    return inputs


def _run_together(run: Runner, cases: Cases, chain: Chain | None, advance: Advance) -> TensorStore:
    """A streamed model's outputs by the case's place, from one pass for each step. Any may be missing."""
    ahead = TensorStore()
    if not isinstance(run, ModelRunner | HalfRunner):
        return ahead

    def with_inputs(index: int) -> tuple[int, Tensors]:
        case = cases.case(index)
        return index, _inputs_of_artifact(cases, case, ahead[str(index - 1)] if case.step else {}, chain)

    steps = [case.step for case in cases.outlines]
    places = [index for index, step in enumerate(steps) if not step]
    while len(places) > 1 and run.runs_together:
        for group in groups_for(run, map(with_inputs, places), lambda pair: pair[1]):
            counter = weighted(advance, steps[places[0]])
            for index, outputs in run.together([inputs for _, inputs in group], counter):
                ahead[str(group[index][0])] = outputs
        places = [index + 1 for index in places if str(index) in ahead and any(steps[index + 1 : index + 2])]
    return ahead


class _CaseMeasure:
    """Adds the outputs of one case to the measurements."""

    def __init__(self, measured: Measurements, cases: Cases, index: int, case: Case) -> None:
        self._measured = measured
        self._spec = cases.model.spec
        self._batches = cases.model.inputs.batches
        self._index = index
        self._case = case
        self.is_pooled = not case.probe and (bool(case.rows) or not measured.real)
        self._batch = _samples_in(case, cases.model.inputs.data)
        if not self.is_pooled:
            measured.unpooled[index] = case.finding

    def add(self, actual: Tensors, expected: Tensors, wanted: Wanted) -> Difference | None:
        """Returns the first output that can't be compared, if there is one."""
        measured, case = self._measured, self._case
        if list(actual) != list(expected):
            raise CheckError(f"its outputs are {list(actual)}, and the source model's {list(expected)}")
        if wanted.classes and measured.predictions is None:
            measured.predictions = Predictions.for_model(self._spec, case, expected, wanted.labels)
        is_embedder = bool(measured.intermediate) and _has_vectors(expected.get(SENTENCE_EMBEDDING))
        if (wanted.cosine or is_embedder) and measured.cosines is None:
            measured.cosines = Cosines.for_outputs(expected)
        if self._batches:
            actual, expected = (self._batches.compared(case.inputs, each) for each in (actual, expected))
        if problem := self._add_outputs(actual, expected, wanted.any_shape):
            return problem
        if not self.is_pooled:
            return None
        if not case.step:
            measured.samples += self._batch
        if measured.predictions:
            name = measured.predictions.output
            # Each step of a stream has samples with labels of their own. A generated token has none.
            labelled = case if self._batches else replace(case, step=0)
            measured.predictions.add(labelled, self._real_rows(actual[name]), self._real_rows(expected[name]))
        if wanted.divergence and self._batches:
            logits = [self._batches.token_logits(case.inputs, each) for each in (actual, expected)]
            if logits[0] is not None and logits[1] is not None and logits[0].shape == logits[1].shape:
                measured.divergence.add(logits[0], logits[1])
        if measured.cosines:
            name = measured.cosines.output
            measured.cosines.add(self._real_rows(actual[name]), self._real_rows(expected[name]))
        return None

    def _add_outputs(self, actual: Tensors, expected: Tensors, any_shape: bool) -> Difference | None:
        measured = self._measured
        as_rows = [name for name in expected if self._spec.output(name).compare == "rows"]
        for name in [*(name for name in expected if name not in as_rows), *as_rows[:1]]:
            try:
                if name in as_rows:
                    self._add_rows(actual, expected, as_rows)
                elif self._spec.output(name).compare != "metric":
                    self._add_output(name, actual[name], expected[name])
            except MismatchError as error:
                is_other_shape = isinstance(error, ShapeError)
                difference = Difference(
                    name, math.inf, self._index, self._case.label, str(error), is_other_shape=is_other_shape
                )
                if not (any_shape and is_other_shape):
                    return difference
                measured.other_shape = measured.other_shape or difference
        return None

    def _real_rows(self, output: torch.Tensor) -> torch.Tensor:
        """Without the repeated samples that fill up the last batch."""
        count = len(self._case.rows)
        if 0 < count < self._batch and self._has_samples(output):
            return output[:count]
        return output

    def _has_samples(self, output: torch.Tensor) -> bool:
        """Whether the output has a row for each sample of the batch."""
        return output.ndim > 0 and len(output) == self._batch

    def _add_output(self, name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        output = self._measured.outputs.setdefault(name, OutputMeasure(name))
        if actual.shape != expected.shape:
            raise ShapeError(actual, expected)
        has_samples = self._has_samples(expected)
        actual, expected = self._real_rows(actual), self._real_rows(expected)
        if _are_labels(self._spec.output(name).compare, actual, expected):
            unequal = int((actual != expected).sum())
            output.pieces.append(self._counted_piece(unequal, expected.numel()))
        else:
            self._add_values(output, actual, expected, has_samples)

    def _add_rows(self, actual: Tensors, expected: Tensors, names: list[str]) -> None:
        for name, rows in match_rows(actual, expected, names, self._batch).items():
            output = self._measured.outputs.setdefault(name, OutputMeasure(name, _ROWS))
            total = len(rows.expected) + rows.unmatched
            output.pieces.append(self._counted_piece(rows.unmatched, total))
            if rows.expected.is_floating_point():
                self._add_values(output, rows.actual, rows.expected, has_samples=False)

    def _add_values(
        self, output: OutputMeasure, actual: torch.Tensor, expected: torch.Tensor, has_samples: bool
    ) -> None:
        actual, expected = comparable(actual, expected)
        if not expected.numel():
            return
        samples = len(expected) if has_samples and self._case.rows else 1
        errors, norms = output.add_values(
            actual, expected, self._places(samples), self._index, self.is_pooled
        )
        for axis, size in enumerate(expected.shape):
            output.axis_sizes.setdefault(axis, set()).add(size)
        if not self.is_pooled:
            return
        output.peak = max(output.peak, math.sqrt(float(norms.max())))
        # The first axis counts samples or rows, unless it is the only one.
        axes = {min(1, expected.ndim - 1), expected.ndim - 1} - {-1}
        if has_samples:
            axes.discard(0)
        for axis in axes:
            size = expected.shape[axis]
            if size > 1 and len(output.axis_sizes[axis]) == 1:
                if (axis, size) not in output.channels:
                    output.channels[axis, size] = Channels(axis, size)
                output.channels[axis, size].add(errors, norms)

    def _places(self, count: int) -> list[str]:
        """Words for each of the case's `count` pieces: its sample, where each has one."""
        case = self._case
        if count == len(case.rows) and not case.step:
            return [f" on sample {row}" for row in case.rows]
        return [case.label] * count

    def _counted_piece(self, unequal: int, total: int) -> Piece:
        return Piece(self._index, self._case.label, self.is_pooled, 0, unequal=unequal, total=total)


def _samples_in(case: Case, data: dict[str, Samples]) -> int:
    """The size of the case's batch: by the first input that has data, or else by the first with an axis."""
    sampled = (batch_size(data[name], tuple(case.inputs[name].shape)) for name in data)
    leading = (len(tensor) for tensor in case.inputs.values() if tensor.ndim)
    return next(sampled, None) or next(leading, 1)


def _has_vectors(output: torch.Tensor | None) -> bool:
    return output is not None and output.is_floating_point() and output.ndim > 0 and output.shape[-1] > 1


def _are_labels(declared: str | None, actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether an output is compared by the share of unequal elements. `declared` is its `compare` key."""
    if declared or expected.is_floating_point() or expected.is_complex():
        return declared == "labels"
    # Pixels and sound are stored in narrow integers, and rounding moves them by one.
    if expected.dtype in (torch.uint8, torch.int8, torch.int16) and expected.numel():
        peak = float(expected.double().abs().max())
        return peak < 100 or float((actual.double() - expected.double()).abs().max()) > peak / 50
    return True
