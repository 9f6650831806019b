"""How a model came to be what the script ran or exported, as `source`, `load`, `model` and `prepare`.

A model is made, loaded, and changed. There may be several ways to say that, and the first that accounts for
every change is taken.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from weightsmith.checkpoints.find import candidates
from weightsmith.errors import listing
from weightsmith.models.torch_internals import uncompiled
from weightsmith.record.draft import MISSING, InexpressibleError, Mark
from weightsmith.record.events import Call, Pickled, Recording
from weightsmith.record.loading import Loading, find_loading, hidden_by_strict, load_key, loading_marks
from weightsmith.record.matching import Match, StateDict, as_stored, best_matches, match
from weightsmith.record.origins import Origins
from weightsmith.record.script_code import ScriptCode
from weightsmith.record.snapshots import Snapshot, joined
from weightsmith.record.steps import Steps
from weightsmith.record.timeline import Moment, Timelines, out_of_sight
from weightsmith.record.values import Values
from weightsmith.scaffold.model import model_lines
from weightsmith.schema.base import MODEL, RESULT
from weightsmith.storage.paths import portable_path


@dataclass(frozen=True)
class History:
    source: Any
    model: Any
    # The model as it is made.
    made: Snapshot
    values: Values
    load: dict[str, Any] = field(default_factory=dict)
    steps: tuple[Any, ...] = ()
    marks: tuple[Mark, ...] = ()
    # Where the module that was asked about is, in the prepared model.
    path: str = ""
    # False if the script left the model with its constructor's weights.
    is_loaded: bool = True

    @property
    def keys(self) -> dict[str, Any]:
        keys = {"source": self.source, "load": self.load, "model": self.model, "prepare": list(self.steps)}
        return {key: value for key, value in keys.items() if value}

    @property
    def label(self) -> str:
        return type(self.made.module).__name__

    @property
    def is_complete(self) -> bool:
        return all(mark.kind != "TODO" for mark in self.marks)

    def marked(self, mark: Mark) -> "History":
        return replace(self, marks=(*self.marks, mark))


class Histories:
    def __init__(
        self,
        recording: Recording,
        sources: Sequence[StateDict],
        origins: Origins,
        script: ScriptCode,
        root: Path,
    ) -> None:
        self._recording = recording
        self._sources = sources
        self._root = root
        self._steps = Steps(recording)
        self.timelines = Timelines(recording, self._steps)
        # These know the config files, and no checkpoint.
        self.values = Values(root, script, origins, self.timelines.construction)

    def of(self, state: Snapshot, time: int) -> History:
        """The history of the module that held `state` at this time."""
        if (inner := unwrapped(state.module)) is not state.module:
            return self.of(state.part(state.path_of(inner) or ""), time)
        if owner := self.timelines.owner(state, time):
            path, whole = owner
            history = self.of(whole, time)
            return replace(history, path=joined(history.path, path))
        attempts = []
        for attempt in self._ways(Moment(time, state)):
            try:
                attempts.append(attempt())
            except InexpressibleError as error:
                attempts.append(self._unknown(state, error))
            if attempts[-1].is_complete:
                return attempts[-1]
        if attempts:
            return attempts[0]
        return self._unknown(state, out_of_sight(state.module))

    def of_unloaded(self, state: Snapshot, found: Match) -> History:
        """For a model that the script only made, when the recipe has to load it."""
        values = self._values_with(found.state_dict)
        model = self.timelines.target(state, self._recording.now(), values)
        return History(found.source(self._root), model, state, values, load_key(state, found))

    def _ways(self, end: Moment) -> Iterator[Callable[[], History]]:
        module = end.state.module
        timeline = [*self.timelines.of(module, end.time), end]
        if pickled := next((each for each in self._recording.pickled if each.state.module is module), None):
            yield partial(self._unpickled, pickled, end)
            return
        makers = self.timelines.makers(module, end.time)
        loading = find_loading(self._recording, self._sources, timeline, makers)
        derivers = [
            call
            for call in makers
            if self._loaded_among(call, module) and not (loading and loading.adds_to(call.after[id(module)]))
        ]
        fillers = [
            call for call in self._recording.calls if call.end < end.time and self._fills(call, module)
        ]
        loaders = [call for call in makers if call.is_from_user and self._recording.data_read_in(call)]
        if loading and not derivers:
            yield partial(self._loaded, loading, timeline)
        for call in (*derivers, *fillers):
            yield partial(self._derived, call, end)
        for call in loaders:
            yield partial(self._loaded_by, call, end)
        if makers and not (loading or derivers or fillers or loaders):
            yield partial(self._never_loaded, makers[-1], timeline)

    def _fills(self, call: Call, module: torch.nn.Module) -> bool:
        """Whether the call changed the module's tensors, and had a loaded model to take them from."""
        if call.is_use or id(module) not in call.before:
            return False
        is_changed = call.before[id(module)].tensors != call.after[id(module)].tensors
        return is_changed and bool(self._loaded_among(call, module))

    def _loaded_among(self, call: Call, module: torch.nn.Module) -> list[Snapshot]:
        """The call's other modules that had weights from a checkpoint."""
        read = [each for each in self._sources if each.time < call.start]
        others = [state for state in call.before.values() if state.module is not module]
        return [state for state in others if self._has_had(state, read, call.start)]

    def _has_had(self, state: Snapshot, sources: list[StateDict], time: int) -> bool:
        moments = [*self.timelines.of(state.module, time), Moment(time, state)]
        return any(best_matches(sources, moment.state.weights) for moment in moments)

    def _loaded(self, loading: Loading, timeline: list[Moment]) -> History:
        """The usual way: the model is made, and then given a state dict."""
        moment = loading.moment
        found = match(loading.state_dict, moment.state.tensors, for_model=True)
        values = self._values_with(loading.state_dict)
        unloaded = moment.state
        if moment.call and moment.call.name == "load_state_dict":
            unloaded = next(each.state for each in timeline if each.time == moment.call.start)
        model = self.timelines.target(unloaded, moment.time, values)
        marks = tuple(loading_marks(loading, found, timeline, self._sources))
        history = History(
            found.source(self._root),
            model,
            timeline[0].state,
            values,
            load_key(moment.state, found),
            marks=marks,
        )
        if not history.is_complete:
            history = replace(history, steps=(MISSING,))
        return self._prepared(history, moment, timeline[-1])

    def _derived(self, call: Call, end: Moment) -> History:
        """The call made the module from a loaded model, or filled it with that one's weights."""
        module = end.state.module
        given = {id(state.module): self.of(state, call.start) for state in self._loaded_among(call, module)}
        history = next(iter(given.values()))
        if any(other.keys != history.keys for other in given.values()):
            raise InexpressibleError(f"{call} joins models that were loaded separately")

        def construction(argument: torch.nn.Module, values: Values) -> Any:
            if id(argument) in given:
                return {MODEL: given[id(argument)].path or "."}
            if argument is module:
                return self.timelines.target(call.before[id(module)], call.start, values)
            return self.timelines.new_part(argument, values)

        if call.code is not copy.deepcopy.__code__:
            step = self._steps.function_step(call, replace(history.values, construction=construction))
            if id(module) in call.before:
                step[RESULT] = next((name for name, value in call.arguments.items() if value is module), "")
                if step[RESULT] not in step:
                    raise InexpressibleError(f"{call} takes the model that it fills without a name")
            history = replace(history, steps=(*history.steps, step), path="")
        return self._prepared(history, Moment(call.end, call.after[id(module)]), end)

    def _loaded_by(self, maker: Call, end: Moment) -> History:
        """A function of the user's or of a library makes the model with its weights."""
        made = maker.after[id(maker.result)]
        files = listing([file.name for file in self._recording.data_read_in(maker)], 3)
        history = History("model", self.values.target(maker), made, self.values)
        history = history.marked(Mark("NOTE", "source", f"{maker.name}() reads {files} by itself."))
        return self._prepared(history, Moment(maker.end, made), end)

    def _unpickled(self, pickled: Pickled, end: Moment) -> History:
        """The class is named, as `init` does it, if that is sure to give the model. Else it is unpickled."""
        history = self._by_class(pickled) or self._by_unpickling(pickled)
        return self._prepared(history, Moment(pickled.time, pickled.state), end)

    def _by_class(self, pickled: Pickled) -> History | None:
        place = "" if pickled.key is None else str(pickled.key)
        for source in self._sources:
            if (source.checkpoint.path, source.place) == (pickled.file, place):
                found = as_stored(source)
                lines = model_lines(found.load(), self._root, may_be_live=True)
                if keys := yaml.safe_load("\n".join(lines)):
                    return History(found.source(self._root), keys["model"], pickled.state, self.values)
        return None

    def _by_unpickling(self, pickled: Pickled) -> History:
        name = pickled.file.name
        if any(type(each).__module__ == "__main__" for each in pickled.state.modules.values()):
            raise InexpressibleError(f"{name} is a pickled model whose class only the script itself can name")
        path = portable_path(pickled.file, self._root)
        model = {"_target_": "torch.load", "f": path, "map_location": "cpu", "weights_only": False}
        if pickled.key is not None:
            model = {"_target_": "operator.getitem", "_args_": [model, pickled.key]}
        text = (
            f"{name} is a pickled model that doesn't show its arguments, so every build unpickles it, as the "
            "script does. That runs its code. To avoid it, name the class here, and the file under `source`."
        )
        return History("model", model, pickled.state, self.values).marked(Mark("NOTE", "model", text))

    def _never_loaded(self, maker: Call, timeline: list[Moment]) -> History:
        end = timeline[-1]
        made = Moment(maker.end, maker.after[id(maker.result)])
        spare = self._unused_sources(end)
        values = self._values_with(spare[0]) if len(spare) == 1 else self.values
        history = History(
            "model", self.timelines.target(made.state, made.time + 1, values), timeline[0].state, values
        )
        history = self._prepared(history, made, end)
        if not end.state.parameters:
            return history
        if not history.is_complete:
            if not self._sources or end.state.weights == made.state.weights:
                return history
            text = (
                f"the weights of {history.label} are not those of a checkpoint that the script loads. If it "
                "averages several, use `source.average`."
            )
            return History(MISSING, history.model, history.made, values).marked(Mark("TODO", "source", text))
        hidden = hidden_by_strict(timeline)
        text = f"the weights were never loaded{hidden}: the script's {history.label} is random."
        source: Any = MISSING if spare else "model"
        if len(spare) == 1:
            source = as_stored(spare[0]).source(self._root)
            text += f" The recipe loads {spare[0]}, which the script reads."
        else:
            text += " Name the checkpoint here."
        return replace(history, source=source, is_loaded=False).marked(Mark("MISTAKE", "source", text))

    def _unused_sources(self, end: Moment) -> list[StateDict]:
        """The sets of weights that the script read, that may fit, and that no other model got."""
        others = [state for state in self.timelines.made_by_script() if state.module is not end.state.module]
        shapes = {each.shape for each in end.state.weights.values()}
        return [
            source
            for source in self._sources
            if source.place in [each.place for each in candidates(source.checkpoint)]
            and any(tensor.shape in shapes for tensor in source.weights.values())
            and not any(self._has_had(state, [source], self._recording.now()) for state in others)
        ]

    def _unknown(self, state: Snapshot, reason: InexpressibleError) -> History:
        found = best_matches(self._sources, state.tensors)
        source = as_stored(found[0]).source(self._root) if found else MISSING
        text = f"{reason}. Write a function that returns the model, and name it here."
        return History(source, MISSING, state, self.values).marked(Mark("TODO", "model", text))

    def _prepared(self, history: History, start: Moment, end: Moment) -> History:
        """The history, with what was done to its model between two moments."""
        values = replace(history.values, construction=self.timelines.new_part)
        steps, marks = self._steps.between(start.time, start.state, end.time, end.state, values)
        return replace(history, steps=(*history.steps, *steps), marks=(*history.marks, *marks))

    def _values_with(self, source: StateDict) -> Values:
        return replace(self.values, origins=self.values.origins.with_source(source.checkpoint))


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside DataParallel or `torch.compile`, which a recipe leaves out."""
    is_parallel = isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    inner: torch.nn.Module = module.get_submodule("module") if is_parallel else uncompiled(module)
    if inner is module:
        return module
    return unwrapped(inner)
