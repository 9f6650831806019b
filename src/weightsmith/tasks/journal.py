"""What became of each task in one `doit run`, whichever reporter and runner doit uses."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from doit.exceptions import UnmetDependency

from weightsmith.tasks.doit_internals import named_dependencies
from weightsmith.tasks.reporter import report_of

if TYPE_CHECKING:
    from weightsmith.engine.results import ShownResult

# In a task's `meta`, the entries of the tasks that one of doit's processes ran early for it.
EARLY_ENTRIES = "early entries"


class Entry(NamedTuple):
    """The outcome of one task."""

    # built, restored, checked, up to date, done, failed, skipped, ignored, interrupted or not run.
    outcome: str
    # Why it was built, or why not. For `report` and `release`, what they have written.
    reason: str = ""
    seconds: float | None = None
    # For an artifact that had work to do.
    report: ShownResult | None = None

    @property
    def is_success(self) -> bool:
        return self.outcome in ("built", "restored", "checked", "up to date", "done")


class Journal:
    """Hears what doit tells its reporter, and keeps an entry for each task that has actions."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._entries: dict[str, Entry] = {}
        self._started: dict[str, float] = {}
        # Why doit has given up the run, if it has.
        self.runtime_errors: list[str] = []

    def execute_task(self, task: Any) -> None:
        self._started.setdefault(task.name, time.monotonic())

    def skip_uptodate(self, task: Any) -> None:
        self._add(task, Entry("up to date"))

    def skip_ignore(self, task: Any) -> None:
        self._add(task, Entry("ignored"))

    def add_success(self, task: Any) -> None:
        meta = task.meta or {}
        if report := report_of(task):
            self._add(task, Entry(report.word, report.result.reason, report.seconds, report))
        elif "weightsmith" not in meta:
            self._add(task, Entry("done", "", self._seconds(task)))
        elif "note" in meta:
            self._add(task, Entry("done", meta["note"], self._seconds(task)))
        else:
            # An artifact of which only doit's own database was out of date.
            self._add(task, Entry("up to date"))

    def add_failure(self, task: Any, fail: Any) -> None:
        if isinstance(fail, UnmetDependency):
            self._add(task, Entry("skipped", f"needs {fail.message}"))
        elif report := report_of(task):
            self._add(task, Entry("failed", report.result.reason, report.seconds, report))
        else:
            # Of a traceback, the last part has the exception.
            reason = "\n".join([fail.message, *fail.traceback[-1:]]).strip()
            self._add(task, Entry("failed", reason, self._seconds(task)))

    def runtime_error(self, message: str) -> None:
        self.runtime_errors.append(message)

    def entries_for_parent(self) -> dict[str, Entry]:
        """In one of doit's processes, the entries that the main process may not have."""
        if os.getpid() == self._process:
            return {}
        return {name: entry for name, entry in self._entries.items() if entry.outcome != "up to date"}

    def entries(self, tasks: Mapping[str, Any], names: Iterable[str]) -> dict[str, Entry]:
        """Once the run has ended, an entry for each task that it reached or should have.

        `names` are those that it should have, each after all that it depends on.
        """
        entries = dict(self._entries)
        broken = {name for name, entry in entries.items() if entry.outcome in ("failed", "skipped")}
        for name in names:
            if name in entries:
                continue
            missing = [need for need in named_dependencies(tasks[name]) if need in broken]
            if missing:
                broken.add(name)
            if not _has_work(tasks[name]):
                continue
            if missing:
                entries[name] = Entry("skipped", f"needs {' '.join(missing)}")
            elif name in self._started:
                entries[name] = Entry("interrupted", "", self._seconds(tasks[name]))
            else:
                entries[name] = Entry("not run", "the run stopped before it")
        return entries

    def _add(self, task: Any, entry: Entry) -> None:
        for name, early in (task.meta or {}).get(EARLY_ENTRIES, {}).items():
            self._keep(name, early)
        if _has_work(task):
            self._keep(task.name, entry)

    def _keep(self, name: str, entry: Entry) -> None:
        """A task that was run early is reported again when doit gets to it, so the first outcome counts."""
        earlier = self._entries.get(name)
        is_news = entry.outcome == "failed" and earlier is not None and earlier.outcome != "failed"
        if earlier is None or earlier.outcome in ("up to date", "skipped", "ignored") or is_news:
            self._entries[name] = entry

    def _seconds(self, task: Any) -> float | None:
        if task.name not in self._started:
            return None
        return time.monotonic() - self._started[task.name]


def _has_work(task: Any) -> bool:
    """False for a group, which only depends on other tasks."""
    return bool(task.actions)


def with_dependencies(tasks: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """These tasks and all that they need, each after those that it needs.

    Setup tasks are left out, since they run only if their task does.
    """
    ordered = []
    visited = set()
    waiting = [(name, False) for name in reversed(list(names))]
    while waiting:
        name, is_ready = waiting.pop()
        if is_ready:
            ordered.append(name)
        elif name in tasks and name not in visited:
            visited.add(name)
            waiting.append((name, True))
            needs = [*tasks[name].task_dep, *sorted(tasks[name].calc_dep)]
            waiting += [(need, False) for need in reversed(needs)]
    return ordered
