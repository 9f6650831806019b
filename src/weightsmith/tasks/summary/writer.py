"""Writes a run's summary: as `running` before any work, and again however the run ends.

So the file never holds an earlier run's results while it could be taken for this one's.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING

from weightsmith.errors import WeightsmithError
from weightsmith.storage.digests import digest_json
from weightsmith.tasks.invocation import Invocation
from weightsmith.tasks.journal import Entry, Journal
from weightsmith.tasks.progress import board

if TYPE_CHECKING:
    from weightsmith.engine.project.project import Project
    from weightsmith.tasks.summary.content import Status, Summary
    from weightsmith.tasks.summary.destination import Destination

_KEY = "project.summary"
_NO_TASK_STARTED = "doit stopped before it started on the tasks. Its output says why."


class SummaryWriter:
    """The summary of one command. It does nothing unless that is `doit run` and `project.summary` is set."""

    def __init__(self, run: Invocation) -> None:
        self._run = run
        self._started = time.time()
        # The supervisor fills it. Tasks may run early, and so before a run that never gets to its own.
        self.journal = Journal()
        self._project: Project | None = None
        self._destination: Destination | None = None
        self._error: str | None = None
        # The command line's assignments that can set the path.
        self._assignments = [text for text in run.line.assignments if _key_of(text) in (_KEY, "profile")]
        self._names_the_path = any(_key_of(text) == _KEY for text in self._assignments)
        # A doit that one of our tasks has started must not speak for the whole run.
        is_nested = not run.holds_lock and not run.read_only
        self._is_due = run.line.command == "run" and (not is_nested or self._names_the_path)
        if self._is_due:
            run.resources.callback(self._write_if_cut_short)

    @property
    def is_open(self) -> bool:
        """Whether `start` has found that a summary is wanted."""
        return self._destination is not None

    def start(self, project: Project, user_files: Iterable[str]) -> None:
        """Refuse a path that can't be used, and write that the run has started."""
        self._project = project
        setting = project.settings.project.summary
        if not self._is_due or setting is None:
            self._is_due = False
            return
        from weightsmith.engine.project.project import Project
        from weightsmith.tasks.summary.destination import Destination

        destination = Destination(project.root, setting)
        try:
            destination.check(project)
            if destination.holds_a_summary():
                # At once, since the next step takes a while and may fail.
                self._open(destination)
            # Composing every recipe must not run tasks, nor affect the run's own view of the files.
            destination.refuse_inputs(
                Project(project.root, [each.text for each in project.overrides]), user_files
            )
            if not self.is_open:
                self._open(destination)
        except WeightsmithError:
            self._is_due = self.is_open
            raise
        if destination.is_json and not self._names_the_path:
            project.state.save(self._state_file(), setting)

    def note_error(self, message: str) -> None:
        """Keep the reason why doit gives up."""
        self._error = self._error or message

    def finish(self, status: Status, entries: Mapping[str, Entry], outputs: Mapping[str, str]) -> None:
        """Write the results. `outputs` has the paths that our `report` and `release` write."""
        if self._destination is None or self._project is None:
            return
        from weightsmith.tasks.summary.content import count_outcomes, summarize_tasks

        summary = self._summary(status)
        summary.tasks = summarize_tasks(self._project, board.plans, entries, outputs)
        summary.counts = count_outcomes(summary.tasks)
        self._is_due = False
        self._destination.write(summary)

    def _open(self, destination: Destination) -> None:
        destination.write(self._summary("running"))
        self._destination = destination

    def _write_if_cut_short(self) -> None:
        """As the process ends, write the summary of a run that never got to its tasks."""
        if not self._is_due:
            return
        status: Status = "error"
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            status = "interrupted"
        else:
            self.note_error(_NO_TASK_STARTED)
        try:
            self._destination = self._destination or self._find_destination()
            if self._destination is not None and self._project is not None:
                self.finish(status, self.journal.entries({}, ()), {})
            elif self._destination is not None:
                self._destination.write(self._summary(status))
        except WeightsmithError as error:
            print(f"error: {error}", file=sys.stderr)

    def _find_destination(self) -> Destination | None:
        """The destination of a run that has ended before its settings were read, as far as it can be told."""
        from weightsmith.engine.project.project import Project
        from weightsmith.engine.project.state import State

        root = self._run.root
        is_remembered = False
        try:
            self._project = Project(root, self._assignments)
            setting = self._project.settings.project.summary
        except WeightsmithError:
            setting = self._path_on_command_line()
            if not self._names_the_path:
                setting = State(root).load(self._state_file(), str)
                is_remembered = True
        if setting is None:
            return None

        from weightsmith.tasks.summary.destination import Destination

        destination = Destination(root, setting)
        if is_remembered and not destination.holds_a_summary():
            return None
        destination.check(self._project)
        if self._project is not None and not destination.holds_a_summary():
            destination.refuse_inputs(self._project, ())
        return destination

    def _path_on_command_line(self) -> str | None:
        """The path as an override gives it, unless that takes composing."""
        from weightsmith.recipes.overrides import parse_override

        for text in reversed(self._assignments):
            if _key_of(text) == _KEY:
                with contextlib.suppress(WeightsmithError):
                    value = parse_override(text).value()
                    if isinstance(value, str) and "${" not in value:
                        return os.path.expanduser(value)
                return None
        return None

    def _state_file(self) -> str:
        """Holds the path that the settings last gave with these profiles."""
        return f"summary/{digest_json(self._assignments)[:12]}"

    def _summary(self, status: Status) -> Summary:
        from weightsmith.tasks.summary.content import Redactor, Summary, redactor_of

        summary = Summary(
            status=status,
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
            seconds=round(time.time() - self._started, 3),
        )
        if self._error is not None:
            error = self._error
            if self._project is not None:
                error = redactor_of(self._project, board.plans.values())(error)
            summary.error = Redactor(self._run.root, self._run.line.assignments)(error)
        return summary


@cache
def summary_writer(run: Invocation) -> SummaryWriter:
    """The one SummaryWriter that `config` and the task creator share."""
    return SummaryWriter(run)


def _key_of(assignment: str) -> str:
    return assignment.partition("=")[0].lstrip("+")
