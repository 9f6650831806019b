"""The front door for doit, and the only package that knows it. A dodo.py calls `config` and `creator`.

invocation.py        this process's run of doit: its lock on the project, its database and its end
graph.py             chooses the recipes that a command needs, and makes their tasks
actions.py           what those tasks do
user_tasks.py        the user's own tasks, and which task makes which path
early.py             runs a task ahead of doit's order
reporter.py          the lines and the summary, which progress.py writes to the terminal
supervisor.py        follows a run for `doit report` and for summary/, keeping its outcomes in journal.py
messages.py          doit's errors, with the line that was meant, and its help
embedded.py          runs a dodo.py for the `weightsmith` command and for the Python API
doit_internals.py    every use of a part of doit that is not documented, with runner_internals.py
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from doit.exceptions import InvalidDodoFile

from weightsmith.errors import WeightsmithError
from weightsmith.memory import without_collecting
from weightsmith.tasks import messages
from weightsmith.tasks.doit_internals import FileDepChecker
from weightsmith.tasks.invocation import invocation

__all__ = ["config", "creator"]


def config(dodo_file: str, **options: Any) -> dict[str, Any]:
    """The value for DOIT_CONFIG. `options` are further settings of doit, such as `verbosity=2`."""
    from weightsmith.tasks.reporter import Reporter
    from weightsmith.tasks.summary.writer import summary_writer

    messages.install()
    try:
        run = invocation(Path(os.path.abspath(dodo_file)).parent)
        # Made this early so that a run whose dodo.py crashes further down has a summary too.
        messages.copy_mistakes_to(summary_writer(run).note_error)
        database = run.database()
    except WeightsmithError as error:
        raise _as_doit_error(error) from None
    defaults: dict[str, Any] = {
        "backend": "json",
        "dep_file": database,
        "check_file_uptodate": FileDepChecker,
        "reporter": Reporter,
        # doit hangs if one of its processes is killed, so it gets threads that drive our own workers.
        "par_type": "thread",
    }
    if run.line.command == "forget":
        # `doit forget` without a task loops over the default tasks, and crashes if they are None.
        defaults["default_tasks"] = []
    return defaults | options


def creator(namespace: dict[str, Any]) -> Callable[[], Iterator[dict[str, Any]]]:
    """The task creator for a dodo.py, given its `globals()`."""

    def create() -> Iterator[dict[str, Any]]:
        from weightsmith.tasks.graph import TaskGraph

        try:
            with without_collecting(freeze=True):
                yield from TaskGraph(namespace, create).tasks()
        except WeightsmithError as error:
            raise _as_doit_error(error) from None

    messages.remember_dodo(namespace, create)
    return create


def _as_doit_error(error: WeightsmithError) -> Exception:
    """An error that doit prints without a traceback."""
    from weightsmith.engine.results import failure_message

    return InvalidDodoFile(failure_message(error))  # type: ignore[no-any-return]
