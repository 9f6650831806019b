"""Runs a project's dodo.py from outside doit's own command: for its side effects, or for results as data."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

import msgspec
from doit.cmd_base import ModuleTaskLoader
from doit.doit_cmd import DoitMain
from doit.exceptions import InvalidDodoFile

from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project, find_root
from weightsmith.engine.records import Records
from weightsmith.engine.results import Result
from weightsmith.errors import WeightsmithError
from weightsmith.tasks import doit_internals
from weightsmith.tasks.invocation import Invocation
from weightsmith.tasks.progress import board
from weightsmith.tasks.reporter import Reporter, report_of


def open_project(overrides: list[str]) -> Project:
    """The project around the current folder, as doit would see it: dodo.py may set variables or resolvers."""
    root = find_root(Path.cwd())
    Invocation.under_doit = False
    doit_internals.clear_variables()
    os.chdir(root)
    sys.path.insert(0, str(root))
    try:
        runpy.run_path(str(root / "dodo.py"), run_name="dodo")
    except InvalidDodoFile as error:
        raise WeightsmithError(str(error)) from None
    except Exception as error:
        raise WeightsmithError(f"dodo.py fails: {error!r}") from None
    return Project(root, overrides)


class _ResultsReporter(Reporter):
    """Also writes each task's Result to a JSON file when the run ends."""

    # Set on the class, since it is doit that makes the reporter.
    results_file: Path

    def __init__(self, outstream: Any, options: dict[str, Any]) -> None:
        super().__init__(outstream, options)
        self._results: dict[str, Result] = {}

    def skip_uptodate(self, task: Any) -> None:
        super().skip_uptodate(task)
        self._collect(task, failure=None)

    def add_success(self, task: Any) -> None:
        super().add_success(task)
        self._collect(task, failure=None)

    def add_failure(self, task: Any, fail: Any) -> None:
        super().add_failure(task, fail)
        is_group = task.name not in board.plans and not task.actions
        if is_group:
            return
        if task.executed:
            self._collect(task, fail.get_msg().strip())
        else:
            self._collect(task, f"it needs {fail.message}")

    def complete_run(self) -> None:
        super().complete_run()
        self.results_file.write_bytes(msgspec.json.encode(list(self._results.values()), enc_hook=str))

    def _collect(self, task: Any, failure: str | None) -> None:
        if report := report_of(task):
            result = report.result
        elif failure is not None:
            result = Result(task.name, "failed", failure)
        elif task.name in board.plans and board.project:
            result = _fresh_result(board.project, board.plans[task.name])
        else:
            return
        # A task that was run early is reported again when doit gets to it.
        self._results.setdefault(result.task, result)


def _fresh_result(project: Project, plan: Plan) -> Result:
    folder = project.artifacts_dir / plan.job.recipe
    names = [plan.job.file]
    if record := Records(project).load(plan.job.recipe, plan.job.name):
        names = [file.path for file in record.entry.files]
    files = tuple(folder / name for name in names)
    return Result(plan.task, "fresh", "", files, folder / plan.manifest_file)


def main() -> int:
    """`python -m weightsmith.tasks.embedded RESULTS_FILE ARGUMENT...`, in the project's folder."""
    _ResultsReporter.results_file = Path(sys.argv.pop(1))
    try:
        namespace = doit_internals.load_dodo("dodo.py")
    except InvalidDodoFile as error:
        sys.exit(f"error: {error}")
    namespace["DOIT_CONFIG"] = {**namespace.get("DOIT_CONFIG", {}), "reporter": _ResultsReporter}
    return int(DoitMain(ModuleTaskLoader(namespace)).run(sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(main())
