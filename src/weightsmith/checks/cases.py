"""The cases of a check, with the outputs that are expected for them."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

import torch

from weightsmith.checks.compare import check_comparable
from weightsmith.checks.sizes import Varied
from weightsmith.checks.steps import generates, next_step
from weightsmith.models.half import HalfRunner
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import UserCodeError
from weightsmith.models.tensor_store import TensorStore
from weightsmith.progress import Advance, counting

# A model whose outputs feed its inputs is run for this many steps from a case that is no part of a stream.
_FEW_STEPS = 4
# A model that generates goes on for this many steps from its first sample.
_GENERATED_STEPS = 32
# In parameters. The weights file of a larger model that generates takes fewer steps, from more cases.
_LARGE_MODEL = 250_000_000
# Only this many cases are continued. More would repeat what these show about the state.
_MOST_CONTINUED = 16
# A speech decoder's state takes tens of megabytes. Past this many bytes, no further case is continued.
_MOST_STATE = 30_000_000
# A stream whose length the recipe doesn't set ends once its states take this many bytes on disk.
_MOST_STREAMED = 300_000_000
# A stream whose state is still growing by this factor is run again, until it has this many steps.
_STILL_GROWING = 1.2
_LONGEST_STREAM = 4096
# The most cases that go through a streamed model together, and the bytes of inputs at which a group ends.
_MOST_TOGETHER = 128
_MOST_INPUT_BYTES = 150_000_000
# For showing progress: about how long a later step takes, against a first one.
_STEP_WORK = 0.25

T = TypeVar("T")


def work_of(step: int) -> float:
    """What a case at this step counts for, in the progress of a check."""
    return _STEP_WORK if step else 1.0


def weighted(advance: Advance, step: int) -> Advance:
    """For counting the calls of one step."""
    return lambda calls: advance(calls * work_of(step))


def groups_for(
    run: ModelRunner | HalfRunner, items: Iterable[T], inputs_of: Callable[[T], Tensors]
) -> Iterator[list[T]]:
    """The items in groups whose inputs a model can take in one pass. Unless it is streamed, one at a time."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += sum(tensor.nbytes for tensor in inputs_of(item).values())
        if not run.runs_together or len(group) == _MOST_TOGETHER or size > _MOST_INPUT_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


@dataclasses.dataclass(frozen=True)
class _Entry:
    # Without its inputs, which are under `key` in `store`.
    case: Case
    key: str
    store: TensorStore


class Cases:
    """Cases with their expected outputs, kept on disk.

    They are recorded before the artifact is loaded, so that one model is in memory at a time.
    """

    def __init__(self, model: ModelRunner, varied: Varied = None, cases: Iterable[Case] = ()) -> None:
        """The expected outputs are those of `model`. The source model's are kept for all artifacts."""
        self.model = model
        self._varied = varied
        self._inputs = TensorStore()
        self._expected = model.session.reference_outputs if model.is_source else TensorStore()
        self._entries: list[_Entry] = []
        self._continued = 0
        # Of the first steps of the cases that were continued.
        self._state_bytes = 0
        self._most_continued, self._most_state = _MOST_CONTINUED, _MOST_STATE
        self.add(cases)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> tuple[Case, Tensors]:
        return self.case(index), self._expected[self.key(index)]

    def case(self, index: int) -> Case:
        """A case with its inputs, and without reading its outputs."""
        entry = self._entries[index]
        return dataclasses.replace(entry.case, inputs=entry.store[entry.key])

    def __iter__(self) -> Iterator[tuple[Case, Tensors]]:
        return (self[index] for index in range(len(self)))

    @property
    def outlines(self) -> list[Case]:
        """The cases without their inputs, which needn't be read."""
        return [entry.case for entry in self._entries]

    @property
    def has_samples(self) -> bool:
        """Whether any case holds real samples as they are."""
        return any(case.rows for case in self.outlines)

    def key(self, index: int) -> str:
        """What identifies a case among those of all graphs."""
        return self._entries[index].key

    def add(self, cases: Iterable[Case]) -> None:
        """Run the model on these cases. Where outputs feed inputs, a few following steps are added too."""
        self._add_each(cases, first_steps=_FEW_STEPS, later_steps=_FEW_STEPS)

    def add_samples(self, cases: Iterable[Case], steps: int | None, until_settled: bool) -> None:
        """Add batches of samples. A model with state gets them as one stream, or generates from each.

        The other arguments are those of `Sampling`.
        """
        if generates(self.model):
            if steps is not None:
                self._add_each(cases, steps, steps, is_unlimited=True)
            elif self._varied is None and self.model.session.parameters > _LARGE_MODEL:
                self._add_in_few_steps(list(cases))
            else:
                self._add_each(cases, _GENERATED_STEPS, _FEW_STEPS)
        elif self.model.spec.feeds:
            if until_settled and steps is None:
                cases = self._repeated_until_settled(cases)
            self._add_stream(cases, is_unlimited=steps is not None)
        else:
            self.add(cases)

    def extend(self, other: "Cases") -> None:
        """Add cases that are recorded already, for the same model."""
        self._entries += other._entries

    def keep_up_to(self, largest: Mapping[str, int]) -> None:
        """Leave out the probes and the steps that are larger. A state that grows never shrinks again."""

        def fits(case: Case) -> bool:
            return all(case.dims[dim] <= size for dim, size in largest.items())

        self._entries = [
            each for each in self._entries if fits(each.case) or not (each.case.probe or each.case.step)
        ]

    def _add_each(
        self, cases: Iterable[Case], first_steps: int, later_steps: int, is_unlimited: bool = False
    ) -> None:
        """Add the first case with up to `first_steps`, and the others with up to `later_steps`."""
        steps = first_steps
        for group in groups_for(self.model, cases, lambda case: case.inputs):
            if len(group) > 1:
                self._record_together(group, later_steps)
            for case in group:
                self._add_with_steps(case, steps, is_unlimited)
                steps = later_steps

    def _add_in_few_steps(self, cases: list[Case]) -> None:
        """Generate as many tokens from more prompts, since each step is a pass through a streamed model.

        It goes by the model's size, and not by the machine's memory, so that every machine compares the same.
        """
        tokens = _GENERATED_STEPS - 1 + (_FEW_STEPS - 1) * (min(len(cases), _MOST_CONTINUED) - 1)
        self._most_continued, self._most_state = 2 * _MOST_CONTINUED, _MOST_STREAMED
        steps = 1 + math.ceil(tokens / min(len(cases), self._most_continued))
        self._add_each(cases, steps, steps)

    def _record_together(self, cases: list[Case], steps: int) -> None:
        """Record the outputs of these cases in one pass, and those of each further step in another."""
        if not generates(self.model):
            steps = 1
        with counting(
            len(cases) + (steps - 1) * min(len(cases), self._most_continued) * _STEP_WORK
        ) as advance:
            for step in range(steps):
                if step == 1:
                    cases = self._those_continued(cases)
                if step:
                    cases = list(filter(None, map(self._next_generated, cases)))
                new = {self.model.key(case): case for case in cases}
                keys = [key for key in new if key not in self._expected]
                results = self.model.together([new[key].inputs for key in keys], weighted(advance, step))
                for index, outputs in results:
                    self._expected[keys[index]] = outputs
                cases = [case for key, case in new.items() if key in self._expected]

    def _those_continued(self, cases: list[Case]) -> list[Case]:
        """Those of the recorded cases that `_add_with_steps` will go on from."""
        chosen: list[Case] = []
        state_bytes = self._state_bytes
        for case in cases:
            if not case.probe and self._has_room(self._continued + len(chosen), state_bytes):
                chosen.append(case)
                state_bytes += self._bytes_of_state(self._expected[self.model.key(case)])
        return chosen

    def _next_generated(self, case: Case) -> Case | None:
        return next_step(self.model, self._varied, case, self._expected[self.model.key(case)], case)

    def _has_room(self, continued: int, state_bytes: int) -> bool:
        return continued < self._most_continued and state_bytes < self._most_state

    def _record(self, case: Case) -> Tensors:
        if self.model.is_source:
            key = self.model.record(case)
        else:
            key = self.model.key(case)
            if key not in self._expected:
                self._expected[key] = self.model.run(case.inputs)
        outputs = self._expected[key]
        check_comparable(case, outputs, self.model.is_source)
        if key not in self._inputs:
            self._inputs[key] = case.inputs
        self._entries.append(_Entry(dataclasses.replace(case, inputs={}), key, self._inputs))
        return outputs

    def _add_with_steps(self, case: Case, steps: int, is_unlimited: bool = False) -> None:
        outputs = self._record(case)
        if case.probe or not (self.model.spec.feeds and self._has_room(self._continued, self._state_bytes)):
            return
        self._continued += 1
        self._state_bytes += self._bytes_of_state(outputs)
        streamed = 0
        while case.step + 1 < steps and (is_unlimited or streamed < _MOST_STREAMED):
            following = next_step(self.model, self._varied, case, outputs, self._upcoming(case))
            if following is None:
                return
            try:
                outputs = self._record(following)
            except UserCodeError as error:
                # Any model with a cache comes to the end of its positions.
                if following.step >= _FEW_STEPS:
                    return
                raise UserCodeError(
                    f"the source model can't go on from its own state{following.label}. "
                    f"If an input grows with the state, "
                    f"say so in dims, as in `total: past + sequence`.\n{error}"
                ) from error
            streamed += self._bytes_of_state(outputs)
            case = following

    def _upcoming(self, case: Case) -> Case:
        """The inputs of the step after `case`, but for the state."""
        if generates(self.model):
            return case
        return self.model.inputs.case(case.dims, len(self) + 1)

    def _add_stream(self, cases: Iterable[Case], is_unlimited: bool) -> None:
        """Each case goes on from the last one's state. Where it can't, a new stream starts with it."""
        last: tuple[Case, Tensors] | None = None
        streamed = 0
        for case in cases:
            step = None
            if last and (is_unlimited or streamed < _MOST_STREAMED):
                step = self._record_step(*last, case)
            last = step or (case, self._record(case))
            streamed += self._bytes_of_state(last[1])

    def _repeated_until_settled(self, cases: Iterable[Case]) -> Iterator[Case]:
        """The cases of a stream, and then all of them again for as long as the state keeps growing.

        A slow average, or a count, shows what rounding does to it only once it has become large.
        """
        start = len(self)
        yield from cases
        while (length := len(self) - start) < _LONGEST_STREAM and self._is_growing(start, length):
            for index in range(start, start + min(length, _LONGEST_STREAM - length)):
                yield dataclasses.replace(self[index][0], step=0, is_repeat=True)

    def _is_growing(self, start: int, length: int) -> bool:
        """Whether the state in the last quarter of an unbroken stream is larger than in the second."""
        quarter = length // 4
        if not quarter or self._entries[-1].case.step != length - 1:
            return False

        def magnitudes(first: int) -> torch.Tensor:
            """The mean and the largest magnitude of each state, averaged over a quarter."""
            steps = []
            for entry in self._entries[first : first + quarter]:
                outputs = self._expected[entry.key]
                states = [
                    outputs[name].double().abs() for name in self.model.spec.feeds if outputs[name].numel()
                ]
                steps.append([float(figure) for state in states for figure in (state.mean(), state.max())])
            return torch.tensor(steps).mean(0)

        return bool((magnitudes(len(self) - quarter) > _STILL_GROWING * magnitudes(start + quarter)).any())

    def _record_step(self, case: Case, outputs: Tensors, upcoming: Case) -> tuple[Case, Tensors] | None:
        if following := next_step(self.model, self._varied, case, outputs, upcoming):
            with suppress(UserCodeError):
                return following, self._record(following)
        return None

    def _bytes_of_state(self, outputs: Tensors) -> int:
        return sum(outputs[name].nbytes for name in self.model.spec.feeds)
