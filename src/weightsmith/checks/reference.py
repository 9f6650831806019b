"""Whether the model that the recipe makes is the one that was trained.

Every artifact is compared with that model, so no comparison shows it if it is not. Where there is a doubt,
the model is made again in the other way. If its outputs then differ, the doubt is a failure.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checks.compare import outputs_differ
from weightsmith.checks.inputs import TestInputs
from weightsmith.errors import WeightsmithError, listing
from weightsmith.findings import Finding, Severity
from weightsmith.models.hyperparameters import Contradiction, contradictions
from weightsmith.models.loading import without_allowed
from weightsmith.models.pickle_differences import Difference, Restorer
from weightsmith.models.pickled_model import Stored, pickled_model
from weightsmith.models.saved_arguments import saved_value
from weightsmith.models.saved_state import same_values
from weightsmith.models.session import ModelInstance, ModelSession
from weightsmith.models.targets import UserCodeError, locate, user_code
from weightsmith.models.torch_internals import weight_hooks
from weightsmith.models.value_flow import tensors_in
from weightsmith.tensors.digests import data_digest
from weightsmith.transforms.source import LoadedSource

_MOST_CONTRADICTIONS = 8
# How many containers and objects deep a module's attributes are searched.
_DEPTH = 3
# What every module has, and what its state dict covers.
_OWN_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


def doubts_about_reference(
    session: ModelSession, graphs: Sequence[TestInputs], source: LoadedSource | None, is_graph: bool
) -> list[Finding]:
    """The findings for one artifact. Without `graphs` the model can't be run, and no doubt is settled."""
    # A graph of `source: model` holds the very values that its owner gets from the constructor.
    holds_constructors_values = source is None and is_graph
    examples = [graph.model.key(graph.model.example()) for graph in graphs]
    key = data_digest(["doubts", holds_constructors_values, examples])
    if key not in session.remembered:
        findings = list(_random_findings(session, graphs, holds_constructors_values))
        if source is not None and not findings:
            findings += _prepare_findings(session, graphs)
        if source is not None and session.spec.model is not None:
            findings += _argument_findings(session, graphs, source.checkpoint)
            if pickled := pickled_model(source):
                findings += _pickle_findings(session, graphs, pickled)
        session.remembered[key] = findings
    return list(session.remembered[key])


def _random_findings(
    session: ModelSession, graphs: Sequence[TestInputs], holds_constructors_values: bool
) -> Iterator[Finding]:
    """For values that the constructor draws at random, and that no checkpoint replaces."""
    if not session.new_weights and (holds_constructors_values or not session.may_draw):
        return
    unsaved = _unsaved_values(session.reference().unprepared(), session)
    if not (session.new_weights or any(map(_may_be_drawn, unsaved.values()))):
        return
    with session.remade(replace(session.spec, seed=(session.spec.seed + 1) % 2**32)) as other:
        others = _unsaved_values(other.unprepared(), session)
        names = [name for name, value in unsaved.items() if not _are_equal(value, others.get(name))]
        changes_outputs = bool(names or session.new_weights) and _changes_outputs(graphs, other)
    if session.new_weights:
        message = (
            f"the model's constructor reports that it initialised {session.new_weights} anew, so the "
            "artifact holds values that were never trained. Use a checkpoint that has them, or the class "
            "that it was trained with."
        )
        yield Finding("new-weights", message, None if changes_outputs or not graphs else Severity.WARNING)
    elif names and (changes_outputs or not graphs):
        message = (
            f"the model's constructor fills {listing((repr(name) for name in names), 3)} with random numbers "
            "that the checkpoint doesn't hold, so they are not those that it was trained with. Save them in "
            "the checkpoint, as a buffer does, or have the constructor draw them from a generator with the "
            "seed that training had."
        )
        yield Finding("random-values", message, None if changes_outputs else Severity.WARNING)


def _prepare_findings(session: ModelSession, graphs: Sequence[TestInputs]) -> Iterator[Finding]:
    """For a layer that `prepare` adds. Most are filled with trained values right away."""
    if not (session.prepare_draws and graphs):
        return
    with session.remade(replace(session.spec, seed=(session.spec.seed + 1) % 2**32)) as other:
        changes_outputs = _changes_outputs(graphs, other)
    if changes_outputs:
        message = (
            "`prepare` draws random numbers that change the model's outputs, as a new layer without trained "
            "weights does. Load that layer's weights in the step, or make it a part of `model`."
        )
        yield Finding("random-values", message)


def _argument_findings(
    session: ModelSession, graphs: Sequence[TestInputs], checkpoint: Checkpoint
) -> Iterator[Finding]:
    """For arguments that the checkpoint has saved with other values."""
    assert session.spec.model is not None
    defaults = _default_arguments(locate(session.spec.model["_target_"], "model"))
    found: dict[Severity, list[str]] = {Severity.FAILURE: [], Severity.WARNING: []}
    for each in contradictions(session.kind.arguments(), checkpoint, defaults)[:_MOST_CONTRADICTIONS]:
        if severity := _severity_of(each, session, graphs):
            found[severity].append(str(each))
    for severity, sentences in found.items():
        if sentences:
            yield Finding("hyperparameters", " ".join(sentences[:3]), severity)


def _severity_of(
    contradiction: Contradiction, session: ModelSession, graphs: Sequence[TestInputs]
) -> Severity | None:
    """A failure if the saved value gives other outputs. None if it can't be what the model was made with."""
    _, *path = contradiction.key.split(".")
    model = _with_argument(session.spec.model, path, saved_value(contradiction.saved))
    try:
        with session.remade(replace(session.spec, model=model)) as other:
            return Severity.FAILURE if _changes_outputs(graphs, other) else Severity.WARNING
    except UserCodeError:
        return Severity.WARNING
    except WeightsmithError:
        # The weights don't fit a model with that value, so the name means something else there.
        return None


def _pickle_findings(
    session: ModelSession, graphs: Sequence[TestInputs], pickled: Stored
) -> Iterator[Finding]:
    """For what a pickled module holds beside its weights, where the constructor makes it otherwise."""
    differences = _differences_that_matter(session, graphs, Restorer(pickled))
    if differences and graphs and (cached := _cached_by_calls(session, graphs)):
        differences = _differences_that_matter(session, graphs, Restorer(pickled, cached))
    if not differences:
        return
    differences.sort(key=lambda each: (each.is_addition, not each.is_value))
    first = differences[0]
    value = f"{{_checkpoint_: {first.place}}}" if first.is_value else "{_target_: ...}"
    if first.is_addition:
        value += ", _new_: true"
    message = (
        "the checkpoint holds a whole module, which is not the one that `model` makes: "
        f"{listing(map(str, differences), 6)}. Change the model's arguments, or set each in `prepare`, as in "
        f"{{_target_: weightsmith.set_attributes, {first.name}: {value}}}."
    )
    yield Finding("pickle-differs", message, None if graphs else Severity.WARNING)


def _differences_that_matter(
    session: ModelSession, graphs: Sequence[TestInputs], restorer: Restorer
) -> list[Difference]:
    """All of them, unless the model gives the reference's outputs once it is made like the pickled one."""
    try:
        with session.changed(restorer.restore) as other:
            if not restorer.differences or (graphs and not _changes_outputs(graphs, other)):
                return []
    except WeightsmithError:
        if not restorer.differences:
            raise
    return restorer.differences if graphs else _settings_left_open(restorer.differences, session)


def _settings_left_open(differences: list[Difference], session: ModelSession) -> list[Difference]:
    """Without a call: those that don't look like a cache or a label, and that `prepare` doesn't name."""
    named = {name for step in session.spec.prepare if isinstance(step, Mapping) for name in step}
    return [each for each in differences if not each.is_addition and each.name not in named]


def _cached_by_calls(session: ModelSession, graphs: Sequence[TestInputs]) -> set[str]:
    """The attributes that a call sets on a module where it also stores tensors: a cache and its keys."""
    names: dict[torch.nn.Module, str] = {}
    cached = set()

    def note_names(model: torch.nn.Module) -> None:
        names.update((module, name) for name, module in model.named_modules())

    with session.changed(note_names) as other:
        for graph in graphs:
            before = {module: _attributes(module) for module in names}
            runner, inputs = graph.model.with_instance(other), graph.model.example().inputs
            with runner.isolated(), user_code("running the model"):
                runner.call(*(inputs[name].clone() for name in runner.tensors))
                for module, prefix in names.items():
                    old = before[module]
                    stored = {
                        name: value
                        for name, value in _attributes(module).items()
                        if name not in old or list(map(id, value)) != list(map(id, old[name]))
                    }
                    if tensors_in(list(stored.values())):
                        cached |= {f"{prefix}.{name}".lstrip(".") for name in stored}
    return cached


def _attributes(module: torch.nn.Module) -> dict[str, list[Any]]:
    """Each attribute and buffer, followed by the tensors that it holds now."""
    attributes = vars(module) | dict(module.named_buffers(recurse=False))
    return {
        name: [value, *tensors_in(value)] for name, value in attributes.items() if name not in _OWN_ATTRIBUTES
    }


def _with_argument(arguments: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    written = dict(arguments) if isinstance(arguments, Mapping) else {}
    return written | {path[0]: _with_argument(written.get(path[0]), path[1:], value)}


def _changes_outputs(graphs: Sequence[TestInputs], other: ModelInstance) -> bool:
    """A window or a table may matter only at a long size."""
    for graph in graphs:
        run = graph.model.with_instance(other).run
        for case in (*graph.usual, *graph.other_sizes.long):
            if outputs_differ(run(case.inputs), graph.model.reference(case), 1e-5):
                return True
    return False


def _unsaved_values(model: torch.nn.Module, session: ModelSession) -> dict[str, Any]:
    """The model's tensors, arrays and numbers that don't come from its checkpoint, by name."""
    state = model.state_dict(keep_vars=True)
    saved = {id(state[name]) for name in without_allowed(list(state), session.spec.load.allow_missing)}
    saved |= set(map(id, model.modules()))
    values = {name: value for name, value in state.items() if id(value) not in saved}
    for prefix, module in model.named_modules():
        ignored = {*_OWN_ATTRIBUTES, *weight_hooks(module)}
        attributes = {name: value for name, value in vars(module).items() if name not in ignored}
        for name, value in (attributes | dict(module.named_buffers(recurse=False))).items():
            values.update(_values_in(f"{prefix}.{name}".lstrip("."), value, saved, _DEPTH))
    return values


def _values_in(name: str, value: Any, saved: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    if id(value) in saved or not depth:
        return
    is_sequence = isinstance(value, list | tuple)
    is_numbers = is_sequence and all(isinstance(item, int | float) for item in value)
    if is_numbers or isinstance(value, torch.Tensor | np.ndarray | float):
        yield name, value
    elif isinstance(value, torch.nn.Module):
        # A layer in a plain list is in no state dict.
        for parameter_name, parameter in value.named_parameters():
            yield from _values_in(f"{name}.{parameter_name}", parameter, saved, depth)
    elif not callable(value) and not inspect.ismodule(value):
        items = enumerate(value) if is_sequence else getattr(value, "__dict__", {}).items()
        for key, item in value.items() if isinstance(value, Mapping) else items:
            yield from _values_in(f"{name}.{key}", item, saved, depth - 1)


def _may_be_drawn(value: Any) -> bool:
    """Whether the value is worth making the model again for. Sizes and settings are short."""
    if isinstance(value, float):
        return float(f"{value:.6g}") != value
    if isinstance(value, list | tuple):
        return len(value) > 4 or any(isinstance(item, float) and _may_be_drawn(item) for item in value)
    return True


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        has_values = not (first.is_meta or torch.nn.parameter.is_lazy(first))
        return not has_values or same_values(first.to_dense(), second.to_dense())
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.dtype.hasobject or first.tobytes() == second.tobytes()
    return repr(first) == repr(second)


def _default_arguments(target: Any) -> dict[str, Any]:
    """The defaults of a function or class, and of the base classes that it hands `**kwargs` on to."""
    defaults: dict[str, Any] = {}
    for callee in target.__mro__ if inspect.isclass(target) else [target]:
        try:
            parameters = inspect.signature(callee).parameters.values()
        except (TypeError, ValueError):
            break
        defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        } | defaults
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            break
    return defaults
