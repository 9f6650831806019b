"""What one watched call on the example shows about a model. It serves several checks."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace

from weightsmith.checks.compare import outputs_differ
from weightsmith.models.analysis.control_flow import ControlFlowObserver, remember_observation
from weightsmith.models.analysis.rng import UsedGenerators, watching_generators
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.outputs import name_outputs, non_tensor_outputs
from weightsmith.models.runner import ModelRunner
from weightsmith.models.saved_state import SavedState, same_values
from weightsmith.models.targets import user_code


@dataclass(frozen=True)
class ModelTraits:
    """How a call of the source model behaves, besides its outputs."""

    generators: UsedGenerators
    # What the result holds besides tensors.
    left_out: list[str]
    # Whether the call changed one of the model's attributes or buffers.
    leaves_state: bool
    # Whether it gave the same outputs as another call on the example.
    is_repeatable: bool = True
    # The key of a case that was run between those two calls.
    between: str | None = None


def traits_of(model: ModelRunner, between: Case | None = None, earlier: Tensors | None = None) -> ModelTraits:
    """The source model's traits. They are found once, and the arguments only spare further calls.

    With `between` run between the two calls, they also show state that only another input leaves.
    `earlier` are the example's outputs from a call that a format has made for its own ends. If the watched
    call gives the same bits, they stand as the reference.
    """
    question = ["traits", model.key(model.example())]
    return model.remembered(question, lambda source: _find_traits(source, between, earlier))


def _find_traits(model: ModelRunner, between: Case | None, earlier: Tensors | None) -> ModelTraits:
    example = model.example()
    if earlier is None:
        model.record(example)
    between_key = model.record(between) if between else None
    outputs, traits = _watched_call(model, example)
    if earlier is not None:
        key, references = model.key(example), model.session.reference_outputs
        if not _are_identical(outputs, earlier):
            # The reference is only computed below, so nothing has run between it and the watched call.
            between_key = None
        elif key not in references:
            references[key] = outputs
    is_repeatable = not outputs_differ(outputs, model.reference(example))
    return replace(traits, is_repeatable=is_repeatable, between=between_key)


def _are_identical(first: Tensors, second: Tensors) -> bool:
    return list(first) == list(second) and all(same_values(first[name], second[name]) for name in first)


def _watched_call(model: ModelRunner, case: Case) -> tuple[Tensors, ModelTraits]:
    """The same call also observes the control flow, where the model allows that."""
    observer = ControlFlowObserver()
    try:
        with warnings.catch_warnings(action="ignore"):
            outputs, traits = _call(model, case, observer)
    except Exception:
        # `observe` will try for itself, and report it if the model can't be observed.
        return _call(model, case, None)
    remember_observation(model, case, observer.observation)
    return outputs, traits


def _call(
    model: ModelRunner, case: Case, observer: ControlFlowObserver | None
) -> tuple[Tensors, ModelTraits]:
    inputs = [tensor.clone() for tensor in case.inputs.values()]
    model.bind()
    with model.isolated(), user_code("running the model"):
        has_changed = SavedState(model.module).watch()
        with ExitStack() as watchers:
            generators = watchers.enter_context(watching_generators(model.module))
            if observer:
                observer.mark_inputs(inputs)
                watchers.enter_context(observer)
            result = model.call(*inputs)
            outputs = name_outputs(result, model.spec.outputs)
        if observer:
            observer.mark_outputs(outputs.values())
        traits = ModelTraits(generators, non_tensor_outputs(result, model.spec.outputs), has_changed())
        return {name: tensor.detach().clone() for name, tensor in outputs.items()}, traits
