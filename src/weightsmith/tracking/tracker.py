"""The watch of one worker: it keeps the hooks' events, and knows which of them count for the present job."""

import ast
import contextlib
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from weightsmith.tracking.hooks import origins
from weightsmith.tracking.hooks.callers import Caller, frames_from, module_of, origin_of_frame
from weightsmith.tracking.hooks.files import FileHooks
from weightsmith.tracking.hooks.imports import ImportHooks
from weightsmith.tracking.hooks.journal import JOURNAL, USUAL_PATH, Journal
from weightsmith.tracking.hooks.launches import is_python
from weightsmith.tracking.hooks.origins import busy
from weightsmith.tracking.hooks.variables import VariableHooks
from weightsmith.tracking.modules import modules_of_distribution, usual_path
from weightsmith.tracking.startup.launch import with_startup


class Event(NamedTuple):
    """The hooks' modules list the kinds."""

    kind: str
    name: str
    # What was there at the time.
    seen: Any
    # How often the path had been written to by then.
    writes: int = 0


# Events belong to the model, to the present job, or to the module (by its name) whose import caused them.
_MODEL, _JOB = "<model>", "<job>"


class Watch:
    """The model stays loaded between jobs, so what it reads counts for every job of the worker.

    Data targets, metrics and commands run in `separately()`. What they and plugins read counts only for the
    job that called them. Until `start`, as in doit's own process, every method does nothing.
    """

    def __init__(self) -> None:
        # For each path that was written to, the stamp or digest that it had before each write.
        self.written: dict[str, list[Any]] = {}
        # The paths that the present job has used, and those among them that it replaced before all else.
        self._used: set[str] = set()
        self._replaced: set[str] = set()
        self._events: defaultdict[str, dict[Event, None]] = defaultdict(dict)
        self._files = FileHooks(self._report)
        self._imports = ImportHooks(self._report, self._files, usual_path(), every_library=False)
        self._journal: str | None = None
        self._journal_read = 0
        self._journal_lock = threading.RLock()
        # In a forked child, where to send the events.
        self._forked: Journal | None = None
        # Inside `separately()`, how many calls from our code into the user's were under way at its start.
        self._depth: int | None = None
        self._plugins: set[str] = set()
        self._plugin_makes_model = False
        # The events of earlier jobs, each with the code that could have kept what it read.
        self._earlier: list[tuple[set[str], dict[Event, None]]] = []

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
        VariableHooks(self._report, self._imports).install()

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
        events = self._events.pop(_JOB, {})
        self._earlier.append(
            (self._code_of(events), {each: None for each in events if each.kind not in ("uses", "calls")})
        )
        self._used, self._replaced = set(), set()

    @contextlib.contextmanager
    def separately(self) -> Iterator[None]:
        """What is read inside counts for this job, and not for the model."""
        with busy:
            self._read_journal()
            outer, self._depth = self._depth, len(_calls(sys._getframe()))
        try:
            yield
        finally:
            with busy:
                self._read_journal()
                self._depth = outer

    @contextlib.contextmanager
    def command(self, words: list[str], at_original: Callable[[Event], Event]) -> Iterator[None]:
        """Run another program inside. `at_original` turns an event on a copy into one on its original."""
        if self._journal is None:
            yield
            return
        earlier, self._events[_JOB], ours = self._events[_JOB], {}, set(self.written)
        with busy:
            # The file system's clock is coarser than Python's, and lags behind it.
            os.utime(self._journal)
            started = os.stat(self._journal).st_ctime_ns
        try:
            with self.separately():
                with busy:
                    self._files.note_launch(words, None)
                yield
        finally:
            events = list(self._events[_JOB])
            if Event("start", "", None) not in events:
                # No Python has reported: it may be too old, or run in a container.
                pythons = (word for word in words if word.endswith(".py") or is_python(word))
                events += [Event("script", os.path.basename(word), None) for word in pythons][-1:]
            made = {path for path, before in self.written.items() if before[0] is None} - ours
            with busy:
                scratch = _scratch_among(events, started)
            kept = (each for each in events if scratch.isdisjoint(origins.upward(each.name)))
            self._events[_JOB] = earlier | {
                each if each.name in made else at_original(each): None for each in kept
            }

    def note_import(self, name: str) -> None:
        """Count the module that a dotted name leads through, though it may have been imported already."""
        if self._journal:
            with busy:
                self._imports.note(name := name.replace(":", "."), None)
                if name.partition(".")[0] not in self._imports.modules:
                    self._report("calls", name.partition(".")[0], None, None)

    def note_arguments(self, arguments: Iterable[object]) -> None:
        """Count the files that a target's arguments name: it may hand them to a reader that we can't see."""
        if self._journal:
            self._files.note_words(list(arguments))

    def events(self, with_model: bool) -> list[Event]:
        """All that counts for the present job so far."""
        with busy:
            self._read_journal()
            found = dict(self._events[_JOB])
            code = self._code_of(found)
            # Code may keep what it has read for an earlier job, and never read it again.
            for earlier, events in self._earlier:
                if not code.isdisjoint(earlier):
                    found |= events
            if with_model:
                found |= self._events[_MODEL]
            for name in self._modules_in(found):
                found |= self._events[name]
            return list(found)

    def _report(self, kind: str, name: str, seen: object, caller: Caller | None) -> None:
        if self._forked:
            self._forked.report(kind, name, seen, caller)
        elif kind == "write":
            # A child's events that came before it must be taken before it.
            self._read_journal()
            self._add(kind, name, seen, [])
        else:
            owner = self._imports.compiling or self._owner(caller)
            is_shared = owner == _JOB and self._depth is None and self._plugin_makes_model
            self._add(kind, name, seen, [owner, _MODEL] if is_shared else [owner])

    def _add(self, kind: str, name: str, seen: Any, owners: list[str]) -> None:
        if kind == "write":
            is_whole, before = seen
            # A file that the job replaces unseen holds only the job's work. One that it creates may be made
            # only if it is missing, so that one counts.
            if is_whole and before and name not in self._used:
                self._replaced.add(name)
            self.written.setdefault(name, []).append(before)
        elif name not in self._replaced:
            for owner in owners:
                self._events[owner][Event(kind, name, seen, len(self.written.get(name, ())))] = None
        if kind != "either":
            self._used.add(name)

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

    def _code_of(self, events: Collection[Event]) -> set[str]:
        """The modules that a job has called in this process: the user's, and the libraries that it names."""
        return self._modules_in(events) | {event.name for event in events if event.kind == "calls"}

    def _read_journal(self) -> None:
        if self._journal is None or self._forked:
            return
        with self._journal_lock, open(self._journal, "rb") as file:
            file.seek(self._journal_read)
            # Outside `separately()`, it may be the model or the job's plugin that has started the process.
            owners = [_JOB] if self._depth is not None else [_MODEL, _JOB] if self._plugins else [_MODEL]
            for line in file.read().split(b"\n")[:-1]:
                self._journal_read += len(line) + 1
                kind, name, seen = ast.literal_eval(line.decode())
                self._add(kind, name, seen, owners)


def _scratch_among(events: list[Event], started: int) -> set[str]:
    """The files that were read, are younger than the command and are gone, and the folders gone with them."""
    stamped = (each for each in events if each.kind in ("read", "either", "code") and each.seen)
    young = {each.name for each in stamped if not isinstance(each.seen, str) and each.seen[2] >= started}
    return {path for name in young for path in origins.upward(name) if not os.path.lexists(path)}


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


watch = Watch()
