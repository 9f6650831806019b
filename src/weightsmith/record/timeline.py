"""What became of each module in a recording, and the `_target_` that makes it."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import torch

from weightsmith.record.draft import InexpressibleError
from weightsmith.record.events import Call, Recording
from weightsmith.record.snapshots import Snapshot, is_module
from weightsmith.record.steps import Steps
from weightsmith.record.values import Values
from weightsmith.tracking.hooks.origins import is_user_code


class Moment(NamedTuple):
    time: int
    state: Snapshot
    # The call that had just ended.
    call: Call | None = None


class Timelines:
    def __init__(self, recording: Recording, steps: Steps) -> None:
        self._recording = recording
        self._steps = steps

    def of(self, module: torch.nn.Module, time: int) -> list[Moment]:
        """Every snapshot of the module before this time, also as a part of another."""
        found = []
        for moment in self._moments:
            if moment.time < time and (path := moment.state.path_of(module)) is not None:
                found.append(moment._replace(state=moment.state.part(path)))
        return found

    def makers(self, module: torch.nn.Module, time: int) -> list[Call]:
        """The module's constructor, and the functions around it that returned it. Inner ones come first."""
        makers = [call for call in self._makers if call.result is module and call.end <= time]
        # A getter only hands on what existed before.
        if not makers or self.of(module, makers[0].start):
            return []
        return [call for call in makers if call.start <= makers[0].start]

    def made_by_script(self) -> list[Snapshot]:
        """The last state of each module with weights that the script's own code made."""
        modules = {id(call.result): call.result for call in self._makers if call.is_from_user}
        states = [self.of(module, self._recording.now())[-1].state for module in modules.values()]
        return [state for state in states if state.parameters]

    def owner(self, state: Snapshot, time: int) -> tuple[str, Snapshot] | None:
        """For a module that the script didn't make itself: its path in the model that holds it, and that."""
        if any(call.is_from_user for call in self.makers(state.module, time)):
            return None
        births = [(call.end, call.result) for call in self._makers if call.is_from_user]
        births += [(each.time, each.state.module) for each in self._recording.pickled]
        for born, module in sorted(births, key=lambda each: each[0]):
            if born < time and module is not state.module:
                whole = self.of(module, time)[-1].state
                if path := whole.path_of(state.module):
                    return path, whole.with_part(path, state)
        return None

    def last_change(self, state: Snapshot, time: int) -> int:
        """The time since which the module has had these parameters."""
        for moment in reversed(self.of(state.module, time)):
            if moment.state.weights != state.weights:
                break
            time = moment.time
        return time

    def target(self, state: Snapshot, time: int, values: Values) -> Any:
        """The target that makes a module as it was at this time, apart from its tensors' values."""
        key = id(state.module)
        calls = self._calls_that_give(state.module, time)
        # One after which the script assigned nothing is the shortest to write.
        calls.sort(key=lambda call: bool(self._steps.assigned_paths(call.after[key], state)))
        errors = []
        for call in calls:
            try:
                target = self._with_arguments_of(call, values).target(call)
                return self._steps.with_assignments(target, call.after[key], state, values)
            except InexpressibleError as error:
                errors.append(error)
        raise errors[0] if errors else out_of_sight(state.module)

    def construction(self, module: torch.nn.Module, values: Values) -> Any:
        """The target for a module that is an argument, or that replaces a part of the model."""
        makers = self.makers(module, self._recording.now())
        if not makers:
            raise out_of_sight(module)
        return self.target(makers[-1].after[id(module)], makers[-1].end + 1, values)

    def new_part(self, module: torch.nn.Module, values: Values) -> Any:
        """As `construction`, for a part that comes after loading, and so can't have weights of its own."""
        makers = self.makers(module, self._recording.now())
        if makers and makers[-1].before:
            return values.target(makers[-1])
        if next(module.parameters(), None) is not None:
            raise InexpressibleError(f"a {type(module).__name__} with weights that are not the checkpoint's")
        return self.construction(module, values)

    @cached_property
    def _moments(self) -> list[Moment]:
        moments = [Moment(each.time, each.state) for each in self._recording.pickled]
        for call in self._recording.calls:
            moments += [Moment(call.start, state) for state in call.before.values()]
            moments += [Moment(call.end, state, call) for state in call.after.values()]
        return sorted(moments, key=lambda each: each.time)

    @cached_property
    def _makers(self) -> list[Call]:
        """The calls that returned a module which they were not given."""
        calls = self._recording.calls
        return [call for call in calls if is_module(call.result) and id(call.result) not in call.before]

    def _calls_that_give(self, module: torch.nn.Module, time: int) -> list[Call]:
        """The calls that a recipe could name to get the module before it is loaded, the plainest first."""
        makers = self.makers(module, time)
        own = [call for call in makers if call.is_from_user]
        loads = [each for times in self._recording.checkpoints.values() for each in times if each < time]
        # A function that also loads the last checkpoint is for `source: model`.
        last_load = max(loads, default=-1)
        calls = [call for call in own if call.is_constructor or not call.start < last_load < call.end]
        # A library, such as Hydra or Lightning, may have called the constructor.
        for call in makers:
            is_wanted = is_user_code(call.code.co_filename) or len(calls) == len(own)
            if call.is_constructor and not call.is_from_user and is_wanted:
                calls.append(call)
        # A function may change a new model, as by adding adapters, and return it.
        for call in self._recording.calls:
            is_function = call.is_from_user and "." not in call.code.co_qualname
            if is_function and call.result is module and id(module) in call.before and call.end < time:
                calls.append(call)
        return calls

    def _with_arguments_of(self, call: Call, values: Values) -> Values:
        """Values that make each module among the call's arguments as the call got it."""

        def construction(argument: torch.nn.Module, values: Values) -> Any:
            if id(argument) in call.before:
                return self.target(call.before[id(argument)], call.start, values)
            return self.construction(argument, values)

        return dataclasses.replace(values, construction=construction)


def out_of_sight(module: torch.nn.Module) -> InexpressibleError:
    return InexpressibleError(f"no call that makes the script's {type(module).__name__} was seen")
