"""What a script does to a model, as the steps of `prepare`.

A call that changes the model is a step. What changes between calls was assigned by the script's own lines.
"""

import dataclasses
import inspect
from functools import cached_property
from typing import Any

import torch

from weightsmith.errors import listing
from weightsmith.record.draft import MISSING, Either, InexpressibleError, Mark
from weightsmith.record.events import Call, Recording
from weightsmith.record.snapshots import (
    Fingerprint,
    Opaque,
    Snapshot,
    changes,
    fingerprint,
    is_module,
    joined,
)
from weightsmith.record.values import Values
from weightsmith.schema.base import METHOD, MODEL

_SET_ATTRIBUTES = "weightsmith.set_attributes"
_CASTS = ("to", "type", "half", "bfloat16", "float")
_ABSENT = object()


class Steps:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def between(
        self, start: int, state: Snapshot, end: int, final: Snapshot, values: Values
    ) -> tuple[list[Any], list[Mark]]:
        """The steps that take a model from one state to a later one, and marks for what no step gives."""
        steps: list[Any] = []
        marks = []
        # Why the calls since the last step could not be steps.
        reasons: list[str] = []
        if idle := _idle_assignments(state, final, values):
            steps.append({"_target_": _SET_ATTRIBUTES} | idle)

        def catch_up(reached: Snapshot) -> None:
            try:
                self._refuse_new_values(state, reached)
                if assignments := self._assignments(state, reached, _within(values, state)):
                    step: dict[str, Any] = {"_target_": _SET_ATTRIBUTES}
                    if _count_of_marks(assignments):
                        step["_args_"] = [{MODEL: "."}]
                    steps.append(step | assignments)
            except InexpressibleError as error:
                steps.append(MISSING)
                text = "; ".join([str(error), *reasons[:1]])
                marks.append(
                    Mark(
                        "TODO",
                        "prepare",
                        f"{text}. Do that in a function that takes the model, and name it here.",
                    )
                )
            reasons.clear()

        for call in sorted(self._recording.calls, key=lambda call: call.start):
            paths = {key: state.path_of(each.module) for key, each in call.before.items()}
            if call.start < start or call.end > end or all(path is None for path in paths.values()):
                continue
            before = after = state
            for key, path in paths.items():
                if path is not None:
                    before, after = (
                        before.with_part(path, call.before[key]),
                        after.with_part(path, call.after[key]),
                    )
            is_cast = call.name in _CASTS and call.namespace["__name__"].startswith("torch.nn")
            step = None
            if not (call.is_use or is_cast):
                if not changes(before, after).paths or self._holds_use(call):
                    continue
                try:
                    step = self._step(call, before, values)
                except InexpressibleError as error:
                    reasons.append(str(error))
                    continue
            catch_up(before)
            if step:
                steps.append(step)
            state, start = after, call.end
        catch_up(final)
        return steps, marks

    def function_step(self, call: Call, values: Values) -> dict[str, Any]:
        """A step whose arguments get `_model_` from `values`. As the first, the model needs no mark."""
        step = values.target(call)
        first = next(iter(call.arguments), "")
        if step.get(first) == {MODEL: "."} and _count_of_marks(step) == 1:
            del step[first]
        return step

    def assigned_paths(self, before: Snapshot, after: Snapshot) -> list[str]:
        """What differs, apart from the tensors' values and types."""
        changed = changes(before, after, self._volatile)
        tensors = [
            name for name in changed.tensors if name not in before.tensors or name not in after.tensors
        ]
        attributes = [
            name
            for name in changed.attributes
            if not _is_cast(before.attributes.get(name), after.attributes.get(name))
        ]
        # Libraries leave private notes on the modules that they handle.
        attributes = [name for name in attributes if name in before.attributes or not _is_private(name)]
        return [*changed.modules, *tensors, *attributes]

    def with_assignments(self, target: Any, before: Snapshot, after: Snapshot, values: Values) -> Any:
        """The target for a model that the script changes before it loads it."""
        if assignments := self._assignments(before, after, values):
            return {"_target_": _SET_ATTRIBUTES, "_args_": [target]} | assignments
        return target

    @cached_property
    def _volatile(self) -> set[str]:
        """What running a model changes, such as a cache. Not every run has snapshots to show it."""
        uses = [call for call in self._recording.calls if call.is_use]
        states = [state for call in self._recording.calls for state in call.after.values()]
        paths = set()
        for call in uses:
            for key, before in call.before.items():
                if changed := changes(before, call.after[key]).paths:
                    prefixes = {state.path_of(before.module) for state in states} - {None}
                    paths |= {joined(prefix or "", path) for prefix in prefixes for path in changed}
        return paths

    def _holds_use(self, call: Call) -> bool:
        """Whether it also ran or saved a model, so that the steps are among the calls that it made."""
        times = [each.start for each in self._recording.calls if each.is_use]
        times += [save.time for save in self._recording.saves]
        return any(call.start < time < call.end for time in times)

    def _step(self, call: Call, state: Snapshot, values: Values) -> Any:
        values = _within(values, state)
        if call.name == "load_state_dict":
            raise InexpressibleError(f"{call} loads more weights")
        if (
            is_module(call.result)
            and state.path_of(call.result) is None
            and id(call.result) not in call.before
        ):
            raise InexpressibleError(f"{call} changes the model while it makes another")
        name, owner = next(iter(call.arguments.items()))
        path = state.path_of(owner) if is_module(owner) else None
        if (
            path is None
            or call.is_constructor
            or not inspect.ismethod(getattr(owner, call.name, None))
            or "." not in call.code.co_qualname
        ):
            return self.function_step(call, values)
        if arguments := values.arguments(call, without=[name]):
            return {METHOD: joined(path, call.name)} | arguments
        return joined(path, call.name)

    def _refuse_new_values(self, before: Snapshot, after: Snapshot) -> None:
        names = changes(before, after, self._volatile).tensors
        if changed := [
            name for name in names if not _is_cast(before.tensors.get(name), after.tensors.get(name))
        ]:
            raise InexpressibleError(f"the script changes {listing(changed, 3)} after loading")

    def _assignments(self, before: Snapshot, after: Snapshot, values: Values) -> dict[str, Any]:
        assignments = {}
        for path in self.assigned_paths(before, after):
            if path == "forward" and replaced_forward(after.module):
                continue
            owner, _, name = path.rpartition(".")
            try:
                value = _assigned(path, before, after)
                assignments[path] = values.of(
                    value, values.origins.assigned(after.modules.get(owner), name, value)
                )
            except InexpressibleError as error:
                raise InexpressibleError(f"the script sets the model's {path} to {error}") from None
            is_inherited = hasattr(type(before.modules.get(owner)), name)
            if not (is_inherited or path in before.attributes or path in before.modules):
                assignments["_new_"] = True
        return assignments


def _idle_assignments(first: Snapshot, final: Snapshot, values: Values) -> dict[str, Any]:
    """Those from a file that change nothing, but will once the file changes."""
    assignments = {}
    for each in values.origins.assignments:
        owner = final.path_of(each.owner) if is_module(each.owner) else None
        if owner is None or not (each.is_certain and isinstance(each.key, str)):
            continue
        path = joined(owner, each.key)
        value = final.attributes.get(path, _ABSENT)
        if first.attributes.get(path) == value and values.is_from_a_file(value, each.expression):
            assignments[path] = values.of(value, each.expression)
    return assignments


def replaced_forward(module: torch.nn.Module) -> str:
    """The method that the script has put in the place of `forward`, if it has."""
    method = vars(module).get("forward")
    if inspect.ismethod(method) and method == getattr(module, method.__name__, None):
        return method.__name__
    return ""


def _within(values: Values, state: Snapshot) -> Values:
    """Values in which the model and its submodules are marks."""

    def construction(module: torch.nn.Module, inner: Values) -> Any:
        path = state.path_of(module)
        if path is None:
            return values.construction(module, inner)
        return {MODEL: path or "."}

    return dataclasses.replace(values, construction=construction)


def _count_of_marks(value: Any) -> int:
    """How often `_model_` stands in a step. With any, the model is not its first argument."""
    if isinstance(value, Either):
        value = value.plain
    if isinstance(value, dict):
        return (MODEL in value) + _count_of_marks(list(value.values()))
    if isinstance(value, list):
        return sum(map(_count_of_marks, value))
    return 0


def _is_private(path: str) -> bool:
    return path.rpartition(".")[2].startswith("_")


def _is_cast(before: Any, after: Any) -> bool:
    are_tensors = isinstance(before, Fingerprint) and isinstance(after, Fingerprint)
    return are_tensors and before.shape == after.shape and before.dtype != after.dtype


def _assigned(path: str, before: Snapshot, after: Snapshot) -> Any:
    """The value that the script gave to a submodule or an attribute."""
    if path in before.modules or path in after.modules:
        return after.modules.get(path)
    name = path.rpartition(".")[2]
    if name == "__class__":
        raise InexpressibleError("another class")
    if name.startswith("_forward"):
        raise InexpressibleError("other hooks")
    if path not in after.attributes:
        raise InexpressibleError("a new parameter" if path in after.tensors else "nothing")
    seen = after.attributes[path]
    if isinstance(seen, bool | int | float | str | None):
        return seen
    # A snapshot doesn't hold other values, so the attribute must still have this one.
    value: Any = after.module
    for part in path.split("."):
        value = getattr(value, part, _ABSENT)
    is_other_object = isinstance(seen, Opaque) and seen.identity != id(value)
    is_other_tensor = isinstance(seen, Fingerprint) and not (
        isinstance(value, torch.Tensor) and fingerprint(value) == seen
    )
    if value is _ABSENT or is_other_object or is_other_tensor:
        raise InexpressibleError("a value that it later replaces")
    return value
