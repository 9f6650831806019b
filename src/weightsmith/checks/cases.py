"""The cases of one check: inputs and the outputs that are expected for them, on disk."""

import dataclasses
from collections.abc import Iterable, Iterator

from weightsmith.checks.compare import check_comparable
from weightsmith.checks.sizes import Varied
from weightsmith.errors import WeightsmithError
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.ports import fits
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import UserCodeError
from weightsmith.models.tensor_store import TensorStore
from weightsmith.schema.dims import derive

STEPS = 4
# Each of these begins several steps. Further cases would only repeat what they show about the state.
_MOST_STARTS = 16
# A speech decoder's state takes tens of megabytes. Past this much, for samples or for the other cases,
# no further one begins steps.
_MOST_STATE = 30_000_000


class Cases:
    """They are recorded before the artifact is loaded, so that one model is in memory at a time."""

    def __init__(self, model: ModelRunner, varied: Varied = None, of_source: bool = True) -> None:
        """Without `of_source`, the outputs expected are those of the model that is being held."""
        self.model = model
        self._varied = varied
        self._store = TensorStore()
        self._expected = model.session.references if of_source else TensorStore()
        self._of_source = of_source
        self._starts = 0
        self._state_bytes = {True: 0, False: 0}
        self.has_samples = False
        # Each case without its inputs, and the key of its tensors.
        self._cases: list[tuple[Case, str]] = []

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, index: int) -> tuple[Case, Tensors]:
        case, key = self._cases[index]
        return dataclasses.replace(case, inputs=self._store[key]), self._expected[key]

    def __iter__(self) -> Iterator[tuple[Case, Tensors]]:
        return (self[index] for index in range(len(self)))

    def add(self, cases: Iterable[Case]) -> None:
        for case in cases:
            outputs = self._record(case)
            self.has_samples |= bool(case.rows) and not case.probe
            has_room = self._starts < _MOST_STARTS and self._state_bytes[bool(case.rows)] < _MOST_STATE
            if self.model.spec.feeds and not case.probe and has_room:
                self._starts += 1
                self._state_bytes[bool(case.rows)] += sum(outputs[n].nbytes for n in self.model.spec.feeds)
                self._add_steps(case, outputs)

    def _record(self, case: Case) -> Tensors:
        if self._of_source:
            key = self.model.record(case)
        else:
            key = self.model.key(case)
            self._expected[key] = self.model.run(case.inputs)
        outputs = self._expected[key]
        check_comparable(case, outputs, self._of_source)
        if key not in self._store:
            self._store[key] = case.inputs
        self._cases.append((dataclasses.replace(case, inputs={}), key))
        return outputs

    def _add_steps(self, case: Case, outputs: Tensors) -> None:
        for _ in range(1, STEPS):
            if (following := self._following(case, outputs)) is None:
                return
            try:
                case, outputs = following, self._record(following)
            except UserCodeError as error:
                raise UserCodeError(
                    f"the source model can't go on from its own state{following.label}. "
                    f"If an input grows with the state, "
                    f"say so in dims, as in `total: past + sequence`.\n{error}"
                ) from error

    def _following(self, case: Case, outputs: Tensors) -> Case | None:
        """The next step, or None if the state has grown past what a file of fixed sizes takes."""
        model, dims = self.model, dict(case.dims)
        for name, fed in model.spec.feeds.items():
            spec, state = model.tensors[fed], outputs[name]
            dtype = str(state.dtype).removeprefix("torch.")
            if dtype != spec.dtype or not fits(spec.axes, state.shape, {}):
                raise WeightsmithError(
                    f"outputs.{name}.feeds: '{name}' is {dtype} {list(state.shape)}, "
                    f"and the input '{fed}' takes {spec.dtype} {list(spec.axes)}"
                )
            dims |= {axis: n for axis, n in zip(spec.axes, state.shape, strict=True) if isinstance(axis, str)}
        chosen = model.batches.following(case.inputs, outputs) if model.batches else {}
        fed_inputs = set(model.spec.feeds.values())
        chosen = {
            name: chosen[name].to(case.inputs[name].dtype)
            for name in model.tensors
            if name in chosen and name not in fed_inputs
        }
        for name, tensor in chosen.items():
            sizes = zip(model.tensors[name].axes, tensor.shape, strict=True)
            dims |= {axis: n for axis, n in sizes if isinstance(axis, str)}
        dims = derive(model.spec.dims, dims)
        if self._varied is not None and any(
            dims[d] != n for d, n in case.dims.items() if d not in self._varied
        ):
            return None
        chosen |= {fed: outputs[name] for name, fed in model.spec.feeds.items()}
        if len(chosen) == len(model.tensors):
            made = dataclasses.replace(case, dims=dims)
        else:
            made = model.case(dims, len(self) + 1, [row + len(case.rows) for row in case.rows])
        return dataclasses.replace(made, inputs=made.inputs | chosen, step=case.step + 1)
