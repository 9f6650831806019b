"""One watched call on the example. It answers for several checks, which would each need a call."""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from weightsmith.checks.compare import outputs_differ
from weightsmith.models.generators import Drawn, watching_generators
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.observing import Observer, remember_observation
from weightsmith.models.outputs import left_out, name_outputs
from weightsmith.models.runner import ModelRunner
from weightsmith.models.saved_state import SavedState, same_values
from weightsmith.models.targets import user_code


@dataclass(frozen=True)
class Survey:
    drawn: Drawn
    # What the result holds besides tensors.
    lost: list[str]
    # Whether the call changed one of the model's attributes or buffers.
    leaves_state: bool
    # Whether it gave the outputs of another call on the example.
    is_repeatable: bool = True
    # The key of a case that was run between those two calls.
    between: str | None = None


def survey(model: ModelRunner, between: Case | None = None, earlier: Tensors | None = None) -> Survey:
    """It is made once, and the arguments only spare further calls.

    With `between` run in between, the repeat also shows state that only another input leaves.
    `earlier` are the example's outputs from a call that a format has made for its own ends. If the watched
    call gives the same bits, they stand as the reference.
    """
    example = model.example()
    key = model.key(example)

    def make() -> Survey:
        first = model.reference(example) if earlier is None else earlier
        other = model.record(between) if between else None
        outputs, found = _watched_call(model, example)
        if earlier is not None:
            is_same = list(outputs) == list(first) and all(same_values(outputs[n], first[n]) for n in first)
            if is_same and key not in model.session.references:
                model.session.references[key] = outputs
            first, other = model.reference(example), other if is_same else None
        return replace(found, is_repeatable=not outputs_differ(outputs, first), between=other)

    return model.remembered(["survey", key], make)


def _watched_call(model: ModelRunner, case: Case) -> tuple[Tensors, Survey]:
    # Not every model that runs can be observed.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        found = _call(model, case, observer := Observer())
        remember_observation(model, case, observer.seen)
        return found
    return _call(model, case, None)


def _call(model: ModelRunner, case: Case, observer: Observer | None) -> tuple[Tensors, Survey]:
    inputs, _ = [tensor.clone() for tensor in case.inputs.values()], model.binding
    with model.isolated(), user_code("running the model"):
        has_changed = SavedState(model.module).watch()
        with watching_generators(model.module) as drawn, observer.of(inputs) if observer else nullcontext():
            result = model.call(*inputs)
            outputs = name_outputs(result, model.spec.outputs)
        if observer:
            observer.note_outputs(outputs.values())
        found = Survey(drawn, left_out(result, model.spec.outputs), has_changed())
        return {name: tensor.detach().clone() for name, tensor in outputs.items()}, found
