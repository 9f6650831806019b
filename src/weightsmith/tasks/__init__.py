"""The front door for doit, and the only package that knows it. A dodo.py calls these two functions."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from doit.exceptions import InvalidDodoFile

from weightsmith.errors import WeightsmithError
from weightsmith.memory import without_collecting
from weightsmith.tasks.invocation import invocation

__all__ = ["config", "creator"]


def config(dodo_file: str, **options: Any) -> dict[str, Any]:
    """The value for DOIT_CONFIG. `options` are further settings of doit, such as `verbosity=2`."""
    from weightsmith.tasks.checker import Checker
    from weightsmith.tasks.reporter import Reporter

    try:
        run = invocation(Path(os.path.abspath(dodo_file)).parent)
        database = run.database()
    except WeightsmithError as error:
        raise _refusal(error) from None
    return {
        # `doit forget` without a task loops over the default tasks, and crashes if they are None.
        **({"default_tasks": []} if run.line.command == "forget" else {}),
        "backend": "json",
        "dep_file": database,
        "check_file_uptodate": Checker,
        "reporter": Reporter,
        # doit hangs if one of its processes is killed, so it gets threads that drive our own workers.
        "par_type": "thread",
        **options,
    }


def creator(namespace: dict[str, Any]) -> Callable[[], Iterator[dict[str, Any]]]:
    """The task creator for a dodo.py, given its `globals()`."""

    def create() -> Iterator[dict[str, Any]]:
        from weightsmith.tasks.graph import Graph

        try:
            with without_collecting(freeze=True):
                yield from Graph(namespace, create).tasks()
        except WeightsmithError as error:
            raise _refusal(error) from None

    return create


def _refusal(error: WeightsmithError) -> Exception:
    from weightsmith.engine.failures import failure_message

    return InvalidDodoFile(failure_message(error))  # type: ignore[no-any-return]
