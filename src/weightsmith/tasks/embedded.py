"""A project's dodo.py, run from outside doit's own command: for its side effects, or for results as data."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

import msgspec
from doit.cmd_base import ModuleTaskLoader
from doit.doit_cmd import DoitMain, reset_vars
from doit.exceptions import InvalidDodoFile
from doit.loader import get_module

from weightsmith.engine.project.project import Project, find_root
from weightsmith.engine.records import Records
from weightsmith.engine.results import Result
from weightsmith.errors import WeightsmithError
from weightsmith.tasks.board import board
from weightsmith.tasks.invocation import Invocation
from weightsmith.tasks.reporter import Reporter, report_of


def open_project(overrides: list[str]) -> Project:
    """The project around the current folder, as doit would see it: dodo.py may set variables or resolvers."""
    root = find_root(Path.cwd())
    Invocation.under_doit = False
    reset_vars()
    os.chdir(root)
    sys.path.insert(0, str(root))
    try:
        runpy.run_path(str(root / "dodo.py"), run_name="dodo")
    except Exception as error:
        raise WeightsmithError(f"dodo.py fails: {error!r}") from None
    return Project(root, overrides)


class _Collector(Reporter):
    def __init__(self, outstream: Any, options: dict[str, Any]) -> None:
        super().__init__(outstream, options)
        self.results: list[Result] = []

    def skip_uptodate(self, task: Any) -> None:
        super().skip_uptodate(task)
        self._collect(task, None)

    def add_success(self, task: Any) -> None:
        super().add_success(task)
        self._collect(task, None)

    def add_failure(self, task: Any, fail: Any) -> None:
        super().add_failure(task, fail)
        if task.name in board.plans or task.actions:
            self._collect(task, fail.get_msg().strip() if task.executed else f"it needs {fail.message}")

    def _collect(self, task: Any, failure: str | None) -> None:
        if report := report_of(task):
            self.results.append(report.result)
        elif failure is not None:
            self.results.append(Result(task.name, "failed", failure))
        elif (plan := board.plans.get(task.name)) and board.project:
            folder = board.project.artifacts_dir / plan.job.recipe
            record = Records(board.project).load(plan.job.recipe, plan.job.name)
            files = (
                tuple(folder / file.path for file in record.entry.files)
                if record
                else (folder / plan.job.file,)
            )
            self.results.append(Result(task.name, "fresh", "", files, folder / plan.manifest_file))

    def complete_run(self) -> None:
        super().complete_run()
        # A task that was run early is reported again when doit gets to it.
        results: dict[str, Result] = {}
        for result in self.results:
            results.setdefault(result.task, result)
        Path(_results_file).write_bytes(msgspec.json.encode(list(results.values()), enc_hook=str))


_results_file = ""


def main() -> int:
    """`python -m weightsmith.tasks.embedded RESULTS_FILE ARGUMENT...`, in the project's folder."""
    global _results_file
    _results_file = sys.argv.pop(1)
    try:
        namespace = dict(vars(get_module("dodo.py")))
    except InvalidDodoFile as error:
        sys.exit(f"ERROR: {error}")
    namespace["DOIT_CONFIG"] = {**namespace.get("DOIT_CONFIG", {}), "reporter": _Collector}
    return int(DoitMain(ModuleTaskLoader(namespace)).run(sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(main())
