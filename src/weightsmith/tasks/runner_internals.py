"""Following doit's runner, through parts that its documentation doesn't promise. See doit_internals.py.

doit has one reporter, which the user may choose, and no hook at a run's start or end.
"""

from collections.abc import Callable, Mapping
from typing import Any

from doit.control import ExecNode
from doit.runner import Runner
from doit.task import Task


class _CopyingReporter:
    """A reporter that also passes each call to a listener, if that has such a method."""

    # doit's processes ask the reporter's class whether it has these, and then have us call them.
    execute_task: Any = property(lambda self: self._both("execute_task"))
    teardown_task: Any = property(lambda self: self._both("teardown_task"))
    cleanup_error: Any = property(lambda self: self._both("cleanup_error"))

    def __init__(self, reporter: Any, listener: object) -> None:
        self._reporter = reporter
        self._listener = listener

    def __getattr__(self, name: str) -> Any:
        return self._both(name)

    def _both(self, name: str) -> Any:
        report = getattr(self._reporter, name)
        if not hasattr(self._listener, name):
            return report

        def call(*arguments: Any) -> None:
            getattr(self._listener, name)(*arguments)
            report(*arguments)

        return call


def copy_reports_to(listener: object) -> None:
    """Have every runner that is made from now on tell the listener what it tells its reporter."""
    initialize = Runner.__init__

    def initialize_with_copy(runner: Any, database: Any, reporter: Any, *rest: Any, **keys: Any) -> None:
        initialize(runner, database, _CopyingReporter(reporter, listener), *rest, **keys)

    Runner.__init__ = initialize_with_copy


class RunControl:
    """A run of doit, with its tasks by name and the names of those that were asked for."""

    def __init__(self, runner: Any, dispatcher: Any) -> None:
        self._runner = runner
        self.tasks: Mapping[str, Task] = dispatcher.tasks
        self.selected: list[str] = list(dispatcher.selected_tasks)

    def continue_after_failures(self) -> None:
        """Do as with --continue."""
        self._runner.continue_ = True

    def run_regardless(self, name: str) -> None:
        """Run a task in this process, whatever has become of those that it depends on."""
        node = ExecNode(self.tasks[name], None)
        if self._runner.select_task(node, self.tasks):
            self._runner.process_task_result(node, self._runner.execute_task(node.task))


def supervise_run(
    around: Callable[[RunControl, Callable[[], int]], int], after_tasks: Callable[[RunControl], None]
) -> None:
    """Give `around` the function that does the run, and take the exit status from it.

    `after_tasks` is called before the reporter's last words, unless the run is cut short.
    """
    run_all = Runner.run_all

    def supervised(runner: Any, dispatcher: Any) -> int:
        control = RunControl(runner, dispatcher)
        run_tasks = runner.run_tasks

        def run_tasks_and_more(dispatcher: Any) -> None:
            run_tasks(dispatcher)
            after_tasks(control)

        runner.run_tasks = run_tasks_and_more
        return around(control, lambda: run_all(runner, dispatcher))

    Runner.run_all = supervised
