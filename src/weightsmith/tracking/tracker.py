"""A worker's tracker: it keeps the hooks' events, and knows which of them count for the present job."""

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
from weightsmith.tracking.hooks.commands import is_python
from weightsmith.tracking.hooks.file_state import STAMP_CTIME
from weightsmith.tracking.hooks.files import FileHooks
from weightsmith.tracking.hooks.imports import ImportHooks
from weightsmith.tracking.hooks.journal import JOURNAL, USUAL_PATH, Journal
from weightsmith.tracking.hooks.origins import busy
from weightsmith.tracking.hooks.variables import VariableHooks
from weightsmith.tracking.modules import modules_of_distribution, usual_path
from weightsmith.tracking.startup.launch import with_startup

# An event belongs to one of these owners, or to the module (by its name) whose import caused it.
_MODEL = "<model>"
_JOB = "<job>"
_EVERY_JOB = "<every job>"


class Event(NamedTuple):
    """One thing that a hook has reported. The hooks' modules list the kinds."""

    kind: str
    name: str
    # What was there at the time.
    seen: Any
    # How often the path had been written to by then.
    writes: int = 0


# A set of events that keeps their order.
_Events = dict[Event, None]


class _EarlierJob(NamedTuple):
    # The modules that it called, which may have kept what they read.
    modules: set[str]
    events: _Events


class Tracker:
    """Collects what the user's code reads in a worker and in its child processes.

    The model stays loaded between jobs, so what it reads counts for every job of the worker.
    Data targets, metrics and commands run in `separately()`. What they and plugins read counts only for the
    job that called them. Until `start`, as in doit's own process, every method does nothing.
    """

    def __init__(self) -> None:
        # For each path that was written to, the stamp or digest that it had before each write.
        self.written: dict[str, list[Any]] = {}
        # The paths that the present job has used, and those among them that it replaced before all else.
        self._used: set[str] = set()
        self._replaced: set[str] = set()
        # By their owner.
        self._events: defaultdict[str, _Events] = defaultdict(dict)
        self._earlier_jobs: list[_EarlierJob] = []
        self._files = FileHooks(self._report)
        self._imports = ImportHooks(self._report, self._files, usual_path(), every_library=False)
        # The file that child processes append their events to, and how much of it has been read.
        self._journal: str | None = None
        self._journal_offset = 0
        self._journal_lock = threading.RLock()
        # In a forked child, where to send the events.
        self._parent_journal: Journal | None = None
        # Inside `separately()`, how many calls from our code into the user's were under way at its start.
        self._separate_depth: int | None = None
        self._plugin_modules: set[str] = set()
        self._plugin_makes_model = False

    def start(self, import_roots: list[str], journal: str) -> None:
        """Make the project importable. Track this process from now on, and the Pythons that it starts."""
        sys.path[:0] = import_roots
        self._imports.usual_path -= set(import_roots)
        self._journal = journal
        open(journal, "wb").close()
        os.environ[JOURNAL] = journal
        os.environ[USUAL_PATH] = os.pathsep.join(self._imports.usual_path)
        os.environ["PYTHONPATH"] = with_startup(os.environ.get("PYTHONPATH"))

        def report_to_parent() -> None:
            self._parent_journal = Journal(journal)

        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=report_to_parent)
        self._files.install()
        self._imports.install()
        VariableHooks(self._report, self._imports).install()

    def follow_plugin(self, location: str, distribution: str, makes_model: bool = False) -> None:
        """Take a plugin's modules for the user's code, wherever they are. Call it before their import.

        `location` is its entry point's `module:Class`. If it makes the model, its reads count for the model.
        """
        self._plugin_makes_model |= makes_model
        package = location.partition(":")[0].partition(".")[0]
        if package not in self._plugin_modules:
            with busy:
                modules = {package, *modules_of_distribution(distribution)}
            origins.treat_as_user_code(modules)
            self._plugin_modules |= modules

    def next_job(self) -> None:
        """Put the present job's events aside, and begin another job."""
        events = self._events.pop(_JOB, {})
        reads = {event: None for event in events if event.kind not in ("uses", "calls")}
        self._earlier_jobs.append(_EarlierJob(self._called_modules(events), reads))
        self._used = set()
        self._replaced = set()

    @contextlib.contextmanager
    def separately(self) -> Iterator[None]:
        """What is read inside counts for this job, and not for the model."""
        with busy:
            self._read_journal()
            outer_depth = self._separate_depth
            self._separate_depth = len(_calls_into_user_code(sys._getframe()))
        try:
            yield
        finally:
            with busy:
                self._read_journal()
                self._separate_depth = outer_depth

    @contextlib.contextmanager
    def command(self, words: list[str], at_original: Callable[[Event], Event]) -> Iterator[None]:
        """Run another program inside. `at_original` turns an event on a copy into one on its original."""
        if self._journal is None:
            yield
            return
        job_events = self._events[_JOB]
        self._events[_JOB] = {}
        written_before = set(self.written)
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
                events += _untracked_python(words)
            created = {path for path, before in self.written.items() if before[0] is None} - written_before
            with busy:
                scratch = _scratch_among(events, started)
            for event in events:
                if not scratch.isdisjoint(origins.upward(event.name)):
                    continue
                if event.name not in created:
                    event = at_original(event)
                job_events[event] = None
            self._events[_JOB] = job_events

    def note_import(self, name: str) -> None:
        """Count the module that a dotted name leads through, though it may have been imported already."""
        if self._journal is None:
            return
        name = name.replace(":", ".")
        package = name.partition(".")[0]
        with busy:
            self._imports.note(name, None)
            if package not in self._imports.user_modules:
                self._report("calls", package, None, None)

    def note_arguments(self, arguments: Iterable[object]) -> None:
        """Count the files that a target's arguments name: it may hand them to a reader that we can't see."""
        if self._journal:
            self._files.note_words(list(arguments))

    def events(self, with_model: bool) -> list[Event]:
        """All that counts for the present job so far."""
        with busy:
            self._read_journal()
            events = self._events[_JOB] | self._events[_EVERY_JOB]
            called = self._called_modules(events)
            # Code may keep what it has read for an earlier job, and never read it again.
            for earlier in self._earlier_jobs:
                if not called.isdisjoint(earlier.modules):
                    events |= earlier.events
            if with_model:
                events |= self._events[_MODEL]
            for module in self._used_modules(events):
                events |= self._events[module]
            return list(events)

    def _report(self, kind: str, name: str, seen: object, caller: Caller | None) -> None:
        if self._parent_journal:
            self._parent_journal.report(kind, name, seen, caller)
        elif kind == "write":
            # A child's events that came before it must be taken before it.
            self._read_journal()
            self._add(kind, name, seen, [])
        elif kind == "untracked":
            # A library is imported only once, and any later job may use it.
            self._add(kind, name, seen, [_EVERY_JOB])
        else:
            owner = self._imports.compiling or self._owner(caller)
            owners = [owner]
            if owner == _JOB and self._separate_depth is None and self._plugin_makes_model:
                owners.append(_MODEL)
            self._add(kind, name, seen, owners)

    def _add(self, kind: str, name: str, seen: Any, owners: list[str]) -> None:
        if kind == "write":
            is_whole, before = seen
            # A file that the job replaces unread holds only the job's work. One that it creates may be made
            # only if it is missing, so that one counts.
            if is_whole and before and name not in self._used:
                self._replaced.add(name)
            self.written.setdefault(name, []).append(before)
        elif name not in self._replaced:
            event = Event(kind, name, seen, writes=len(self.written.get(name, ())))
            for owner in owners:
                self._events[owner][event] = None
        if kind != "either":
            self._used.add(name)

    def _owner(self, caller: Caller | None) -> str:
        """Who the present read belongs to, by the call stack."""
        calls = _calls_into_user_code(sys._getframe())
        innermost_call = calls[0] if calls else []
        for frame in innermost_call:
            if frame.f_code.co_name == "<module>" and module_of(frame) in self._imports.user_modules:
                return module_of(frame)
        if self._separate_depth is not None:
            # Any deeper, a metric has called the model through us.
            if len(calls) > self._separate_depth + 1:
                return _MODEL
            return _JOB
        if caller and caller.frame in innermost_call and self._is_plugin(innermost_call[-1]):
            return _JOB
        return _MODEL

    def _is_plugin(self, frame: FrameType) -> bool:
        return module_of(frame).partition(".")[0] in self._plugin_modules

    def _used_modules(self, events: Iterable[Event]) -> set[str]:
        """The user's modules that these events lead to, however indirectly."""
        modules: set[str] = set()
        waiting = list(events)
        while waiting:
            event = waiting.pop()
            if event.kind == "uses" and event.name not in modules:
                modules.add(event.name)
                waiting += self._events[event.name]
        return modules

    def _called_modules(self, events: Collection[Event]) -> set[str]:
        """The modules that a job has called in this process: the user's, and the libraries that it names."""
        return self._used_modules(events) | {event.name for event in events if event.kind == "calls"}

    def _read_journal(self) -> None:
        """Take in the events that child processes have reported since the last time."""
        if self._journal is None or self._parent_journal:
            return
        with self._journal_lock, open(self._journal, "rb") as file:
            file.seek(self._journal_offset)
            owners = self._owners_of_children()
            # The part after the last newline is still being written.
            for line in file.read().split(b"\n")[:-1]:
                self._journal_offset += len(line) + 1
                kind, name, seen = ast.literal_eval(line.decode())
                self._add(kind, name, seen, owners)

    def _owners_of_children(self) -> list[str]:
        if self._separate_depth is not None:
            return [_JOB]
        if self._plugin_modules:
            # Either the model or the job's plugin may have started the process.
            return [_MODEL, _JOB]
        return [_MODEL]


def _untracked_python(words: list[str]) -> list[Event]:
    """The `script` event for a command's Python that never reported: it may be too old, or in a container."""
    for word in reversed(words):
        if word.endswith(".py") or is_python(word):
            return [Event("script", os.path.basename(word), None)]
    return []


def _scratch_among(events: list[Event], started: int) -> set[str]:
    """The files that were read, are younger than the command and are gone, and the folders gone with them."""
    young_files = set()
    for event in events:
        has_stamp = event.kind in ("read", "either", "code") and isinstance(event.seen, tuple)
        if has_stamp and event.seen[STAMP_CTIME] >= started:
            young_files.add(event.name)
    return {path for file in young_files for path in origins.upward(file) if not os.path.lexists(path)}


def _calls_into_user_code(innermost: FrameType) -> list[list[FrameType]]:
    """The user's frames on the stack, the innermost first, in one group for each call from our code."""
    calls: list[list[FrameType]] = [[]]
    for frame in frames_from(innermost):
        origin = origin_of_frame(frame)
        if origin == origins.USER:
            calls[-1].append(frame)
        elif origin == origins.OURS and calls[-1]:
            calls.append([])
    return [call for call in calls if call]


tracker = Tracker()
