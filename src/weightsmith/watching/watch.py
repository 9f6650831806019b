"""The watch of one worker: it keeps the hooks' events, and knows which of them count for the present job."""

import ast
import contextlib
import gc
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from weightsmith.watching.hooks import origins
from weightsmith.watching.hooks.callers import Caller, frames_from, module_of, origin_of_frame
from weightsmith.watching.hooks.files import FileHooks, files_of_command
from weightsmith.watching.hooks.imports import ImportHooks
from weightsmith.watching.hooks.journal import JOURNAL, USUAL_PATH, Journal
from weightsmith.watching.hooks.origins import busy
from weightsmith.watching.hooks.variables import VariableHooks
from weightsmith.watching.modules import modules_of_distribution, usual_path
from weightsmith.watching.startup.launch import with_startup


class Event(NamedTuple):
    """The hooks' modules list the kinds."""

    kind: str
    name: str
    # What was there at the time.
    seen: Any
    # Whether the user's code did it by itself, and not through a library.
    is_direct: bool


# Events belong to the model, to the present job, or to the module (by its name) whose import caused them.
_MODEL, _JOB = "<model>", "<job>"
_MOST_OBJECTS = 20_000


class Watch:
    """The model stays loaded between jobs, so what it reads counts for every job of the worker.

    Data targets, metrics and commands run in `separately()`. What they and plugins read counts only for the
    job that called them. Until `start`, as in doit's own process, every method does nothing.
    """

    def __init__(self) -> None:
        self.written: set[str] = set()
        self._events: defaultdict[str, dict[Event, None]] = defaultdict(dict)
        self._files = FileHooks(self._report)
        self._imports = ImportHooks(self._report, self._files, usual_path(), every_library=False)
        self._journal: str | None = None
        self._journal_read = 0
        # In a forked child, where to send the events.
        self._forked: Journal | None = None
        # Inside `separately()`, how many calls from our code into the user's were under way at its start.
        self._depth: int | None = None
        self._plugins: set[str] = set()
        self._plugin_makes_model = False
        # Earlier jobs: their modules, their events, and whether the modules kept something from the call.
        self._earlier: list[tuple[set[str], dict[Event, None], bool]] = []
        self._states: dict[str, int] = {}

    def start(self, import_roots: list[str], journal: str) -> None:
        """Make the project importable. Watch this process from now on, and the Pythons that it starts."""
        sys.path[:0] = import_roots
        self._imports.usual -= set(import_roots)
        self._journal = journal
        open(journal, "wb").close()
        os.environ[JOURNAL], os.environ[USUAL_PATH] = journal, os.pathsep.join(self._imports.usual)
        os.environ["PYTHONPATH"] = with_startup(os.environ.get("PYTHONPATH"))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_forked", Journal(journal)))
        self._files.install()
        self._imports.install()
        VariableHooks(self._report, self._imports, without_user=False).install()

    def follow_plugin(self, location: str, distribution: str, makes_model: bool = False) -> None:
        """Take a plugin's modules for the user's code, wherever they are. Call it before their import.

        `location` is its entry point's `module:Class`. If it makes the model, its reads count for the model.
        """
        self._plugin_makes_model |= makes_model
        top = location.partition(":")[0].partition(".")[0]
        if top not in self._plugins:
            with busy:
                modules = {top, *modules_of_distribution(distribution)}
            origins.follow(modules)
            self._plugins |= modules

    def next_job(self) -> None:
        with busy:
            events = self._events.pop(_JOB, {})
            if calls := {event: None for event in events if event.kind not in ("uses", "import", "absent")}:
                modules = self._modules_in(events)
                has_kept = any(_state_of(name) != self._states.get(name) for name in modules)
                self._earlier.append((modules, calls, has_kept))
            self._states = {}

    @contextlib.contextmanager
    def separately(self, original: Callable[[str], str] = str) -> Iterator[None]:
        """What is read inside counts for this job, and not for the model.

        `original` gives the path that a path stands for, if other processes are given links or copies.
        """
        with busy:
            self._read_journal()
            outer, self._depth = self._depth, len(_calls(sys._getframe()))
        try:
            yield
        finally:
            with busy:
                self._read_journal(original)
                self._depth = outer

    def note_import(self, name: str) -> None:
        """Count the module that a dotted name leads through, though it may have been imported already."""
        if self._journal:
            with busy:
                self._imports.note(name.replace(":", "."), None)

    def note_arguments(self, arguments: Iterable[object]) -> None:
        """Count the files that a target's arguments name: it may hand them to a reader that we can't see."""
        if self._journal:
            self._files.note_words(list(arguments))

    def note_command(self, words: Iterable[object]) -> None:
        """Count the files that a command line names, unless the command changes them."""
        if self._journal:
            with busy:
                for path in files_of_command(list(words), None):
                    self._report("either", path, self._files.settled_stamp(path), None)

    def events(self, with_model: bool) -> list[Event]:
        """All that counts for the present job so far."""
        with busy:
            self._read_journal()
            own = self._events[_JOB]
            modules, found = self._modules_in(own), dict(own)
            has_read = any(event.kind in ("read", "either") for event in own)
            # A function that has cached what it read for an earlier job doesn't read it again.
            for earlier, calls, has_kept in self._earlier:
                if (has_kept or not has_read) and not modules.isdisjoint(earlier):
                    found |= calls
            if with_model:
                found |= self._events[_MODEL]
            for name in self._modules_in(found):
                found |= self._events[name]
            return list(found)

    def _report(self, kind: str, name: str, seen: object, caller: Caller | None) -> None:
        if self._forked:
            self._forked.report(kind, name, seen, caller)
        elif kind == "write":
            self.written.add(name)
        else:
            owner = self._imports.compiling or self._owner(caller)
            event = Event(kind, name, seen, caller is None or caller.is_direct)
            self._events[owner][event] = None
            if owner == _JOB and self._depth is None and self._plugin_makes_model:
                self._events[_MODEL][event] = None
            if owner == _JOB and kind in ("read", "either", "list", "probe", "env"):
                self._remember_states()

    def _owner(self, caller: Caller | None) -> str:
        calls = _calls(sys._getframe())
        for frame in calls[0] if calls else ():
            if frame.f_code.co_name == "<module>" and module_of(frame) in self._imports.modules:
                return module_of(frame)
        if self._depth is not None:
            # One call deeper, a metric has called the model through us.
            return _JOB if len(calls) <= self._depth + 1 else _MODEL
        is_plugin = calls and caller and caller.frame in calls[0] and self._is_plugin(calls[0][-1])
        return _JOB if is_plugin else _MODEL

    def _is_plugin(self, frame: FrameType) -> bool:
        return module_of(frame).partition(".")[0] in self._plugins

    def _modules_in(self, events: Iterable[Event]) -> set[str]:
        """The user's modules that these events lead to, however indirectly."""
        found: set[str] = set()
        waiting = list(events)
        while waiting:
            if (event := waiting.pop()).kind == "uses" and event.name not in found:
                found.add(event.name)
                waiting += self._events[event.name]
        return found

    def _remember_states(self) -> None:
        """Note what the modules hold before the job's first read, to see later whether they kept it."""
        for name in self._imports.modules.keys() - self._states.keys():
            self._states[name] = _state_of(name)

    def _read_journal(self, original: Callable[[str], str] = str) -> None:
        if self._journal is None or self._forked:
            return
        with open(self._journal, "rb") as file:
            file.seek(self._journal_read)
            lines = file.read().split(b"\n")[:-1]
        self._journal_read += sum(map(len, lines)) + len(lines)
        # Outside `separately()`, it may be the model or the job's plugin that has started the process.
        owners = [_JOB] if self._depth is not None else [_MODEL, _JOB] if self._plugins else [_MODEL]
        events = [Event(*ast.literal_eval(line.decode())) for line in lines]
        written = {event.name for event in events if event.kind == "write"}
        self.written |= written
        for event in (event for event in events if event.kind != "write"):
            if event.kind != "link" and event.name not in written:
                event = _at_original(event, original)
            for owner in owners:
                self._events[owner][event] = None


def _at_original(event: Event, original: Callable[[str], str]) -> Event:
    if event.kind != "list":
        return event._replace(name=original(event.name))
    folder = os.path.normpath(original(os.path.join(event.name, "")))
    # The original folder may hold its files under other names, so it is listed again.
    return event if folder == event.name else event._replace(name=folder, seen=None)


def _calls(frame: FrameType) -> list[list[FrameType]]:
    """The user's frames on the stack, the innermost first, in one group for each call from our code."""
    calls: list[list[FrameType]] = [[]]
    for each in frames_from(frame):
        origin = origin_of_frame(each)
        if origin == origins.USER:
            calls[-1].append(each)
        elif origin == origins.OURS and calls[-1]:
            calls.append([])
    return [call for call in calls if call]


def _state_of(name: str) -> int:
    """A number that changes when a module's variables, classes, closures or caches gain an object."""
    variables = getattr(sys.modules.get(name), "__dict__", {})
    waiting = [value for key, value in variables.items() if not key.startswith("__")]
    seen = {id(variables), id(variables.get("__builtins__"))}
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(item := waiting.pop()) not in seen:
            seen.add(id(item))
            home = item.__module__ if type(item) in (type, FunctionType) else type(item).__module__
            if home in (name, "builtins", "collections", "functools") and type(item) is not ModuleType:
                waiting += gc.get_referents(item)
    # If there is too much to look through, assume that something has changed.
    return hash((frozenset(seen), os.urandom(8) if waiting else None))


watch = Watch()
