"""Names each undocumented part of doit's runner that we rely on, so that an upgrade shows what has moved."""

import inspect
import re

from doit import runner
from doit.control import TaskDispatcher

from weightsmith.tasks.runner_internals import _CopyingReporter


def test_the_runner_has_what_we_wrap_and_set():
    assert list(inspect.signature(runner.Runner).parameters)[:2] == ["dep_manager", "reporter"]
    assert runner.Runner(None, None).continue_ is False
    assert "self.run_tasks(task_dispatcher)" in inspect.getsource(runner.Runner.run_all)
    assert runner.MRunner.run_all is runner.MThreadRunner.run_all is runner.Runner.run_all
    dispatcher = TaskDispatcher({}, {}, ["a"])
    assert (dispatcher.tasks, dispatcher.selected_tasks) == ({}, ["a"])


def test_doits_processes_find_each_method_that_they_call_on_the_reporters_class():
    source = inspect.getsource(runner.Runner.execute_task) + inspect.getsource(runner.Runner.teardown)
    names = re.findall(r"self\.reporter\.(\w+)", source)
    assert len(names) == 3 and all(hasattr(_CopyingReporter, name) for name in names)
