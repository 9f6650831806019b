"""Follows a run from its first task to its end, for the summary and for `doit report`.

Both must be written although tasks have failed, and whichever reporter doit uses.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from weightsmith.engine.project.project import Project
from weightsmith.engine.results import failure_message
from weightsmith.errors import WeightsmithError
from weightsmith.storage.paths import portable_path
from weightsmith.tasks.doit_internals import CommandLine
from weightsmith.tasks.journal import Entry, with_dependencies
from weightsmith.tasks.runner_internals import RunControl, copy_reports_to, supervise_run
from weightsmith.tasks.summary.writer import SummaryWriter

if TYPE_CHECKING:
    from weightsmith.tasks.summary.content import Status

# doit's exit status for a task that has failed.
_FAILURE = 1


class Supervisor:
    """Does nothing until `follow` is called, so that a plain build doesn't pay for it."""

    def __init__(self, project: Project, line: CommandLine, summary: SummaryWriter) -> None:
        self._project = project
        self._line = line
        self._summary = summary
        self._journal = summary.journal
        self._is_following = False
        self._control: RunControl | None = None
        # The tasks that the run should reach, each after those that it needs.
        self._due: list[str] = []
        # Those that only `report` needs. Their earlier failures are shown, and not tried again.
        self.only_for_report: Collection[str] = ()
        # Empty, unless `report` is run although a task has failed.
        self.entries_after_failure: Mapping[str, Entry] = {}

    def follow(self) -> None:
        """Keep a journal of the tasks from now on, and act at the start and the end of doit's run."""
        if self._is_following:
            return
        self._is_following = True
        copy_reports_to(self._journal)
        supervise_run(self._supervise, self._write_missed_report)

    def entries(self) -> dict[str, Entry]:
        """What became of each task. Those that have not ended count as cut short."""
        if self._control is None:
            return {}
        return self._journal.entries(self._control.tasks, self._due)

    def entries_for_parent(self) -> dict[str, Entry]:
        """In one of doit's processes, the entries of the tasks that it has run early."""
        return self._journal.entries_for_parent()

    def _supervise(self, control: RunControl, run: Callable[[], int]) -> int:
        """Returns doit's exit status."""
        self._control = control
        self._due = with_dependencies(control.tasks, control.selected)
        self._prepare_report(control)
        try:
            status = run()
        except KeyboardInterrupt:
            self._write_summary("interrupted")
            raise
        except BaseException as error:
            self._summary.note_error(failure_message(error))
            self._write_summary("error")
            raise

        if self._journal.runtime_errors:
            self._summary.note_error("\n".join(self._journal.runtime_errors))
        if status == 0:
            is_written = self._write_summary("passed")
        elif any(entry.outcome == "failed" for entry in self.entries().values()):
            is_written = self._write_summary("failed")
        else:
            is_written = self._write_summary("error")
        return status if is_written else status or _FAILURE

    def _prepare_report(self, control: RunControl) -> None:
        """If `report` is asked for, have the run try all that it needs, but for what is known to fail."""
        if "report" not in self._line.arguments or not _is_ours(control.tasks.get("report")):
            return
        others = [name for name in control.selected if name != "report"]
        self.only_for_report = set(self._due).difference(with_dependencies(control.tasks, others))
        # Beside other tasks, the user may rely on a failure stopping those.
        if not others and "continue" not in self._line.options:
            control.continue_after_failures()

    def _write_missed_report(self, control: RunControl) -> None:
        """After the last task, run `report` if a failed or ignored task has kept doit from it."""
        if "report" not in self._due or not _is_ours(control.tasks["report"]):
            return
        entries = self.entries()
        if entries["report"].outcome in ("skipped", "not run", "ignored"):
            self.entries_after_failure = entries
            control.run_regardless("report")

    def _write_summary(self, status: Status) -> bool:
        """Returns False if it can't be written."""
        if not self._summary.is_open:
            return True
        try:
            self._summary.finish(status, self.entries(), self._outputs())
        except WeightsmithError as error:
            print(f"error: {error}", file=sys.stderr)
            return False
        return True

    def _outputs(self) -> Mapping[str, str]:
        """What `report` and `release` write, if they are tasks of ours."""
        from weightsmith.release.manifest import REPORT

        assert self._control is not None
        project = self._project
        release = project.settings.release
        paths = {
            "report": project.artifacts_dir / REPORT,
            "release": project.root / release.dir / (release.version or ""),
        }
        ours = [name for name in paths if _is_ours(self._control.tasks.get(name))]
        return {name: portable_path(paths[name], project.root) for name in ours}


def _is_ours(task: Any) -> bool:
    return task is not None and "weightsmith" in (task.meta or {})
