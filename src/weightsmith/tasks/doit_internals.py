"""Every use of a part of doit that its documentation doesn't promise.

pyproject.toml holds doit to one minor version, and tests/tasks/test_doit_internals.py names each of these
parts. One that has gone fails as it is imported or read, and `_assign` sees to those that are only set.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import doit
from doit import Globals, cmd_run, doit_cmd, get_initial_workdir
from doit.action import PythonAction
from doit.cmd_base import DodoTaskLoader, DoitCmdBase
from doit.cmd_help import Help
from doit.cmdparse import CmdOption, CmdParse, CmdParseError
from doit.control import ExecNode
from doit.dependency import MD5Checker
from doit.doit_cmd import DoitConfig, DoitMain, reset_vars
from doit.exceptions import InvalidCommand, InvalidDodoFile, InvalidTask, TaskFailed, UnmetDependency
from doit.loader import get_module, load_tasks
from doit.runner import FAILURE, SUCCESS, MThreadRunner, Runner
from doit.task import Stream, Task, dict_to_task

from weightsmith.errors import WeightsmithError
from weightsmith.storage.digests import digest_json
from weightsmith.storage.paths import expand
from weightsmith.storage.stamps import stamp

# Given a task's name, this keeps other threads and processes from working on that task.
TaskLock = Callable[[str], AbstractContextManager[None]]
# The errors that doit shows without a traceback.
MISTAKES = (CmdParseError, InvalidCommand, InvalidDodoFile, InvalidTask)
_COMMANDS = {command.get_name(): command for command in DoitMain.DOIT_CMDS}


# The command line and the configuration. doit keeps both to itself, and tells a task creator nothing.


@dataclass(frozen=True)
class CommandLine:
    """doit's command line, parsed."""

    command: str = "help"
    # Tasks and targets, and any options of the user's own tasks.
    arguments: list[str] = field(default_factory=list)
    # Every KEY=VALUE, in order.
    assignments: list[str] = field(default_factory=list)
    # The options that were given, under doit's names for them.
    options: dict[str, Any] = field(default_factory=dict)


def read_command_line(argv: Sequence[str]) -> CommandLine:
    """Parse the arguments with doit's own parsers and in its order, so that both agree on what is a task."""
    try:
        _, words = _parser(DodoTaskLoader.cmd_options).parse_only(list(argv))
    except CmdParseError:
        words = list(argv)
    assignments = [word for word in words if "=" in word and not word.startswith("-")]
    words = [word for word in words if word not in assignments]

    name = "run"
    if words and words[0] in _COMMANDS:
        name = words.pop(0)

    parser = _command_parser(name)
    empty_lists: dict[str, list[str]] = {option.name: [] for option in parser.options if option.type is list}
    try:
        options, arguments = parser.parse_only(words, empty_lists)
    except CmdParseError:
        # An option of some plugin. Without knowing the selection, all tasks are made.
        return CommandLine("unknown", [], assignments)
    return CommandLine(name, list(arguments), assignments, dict(options))


def options_of(command: str) -> dict[str, bool]:
    """Each option of one of doit's commands as it is typed, and whether it takes a value."""
    options = {}
    for option in _command_parser(command).options:
        for dashes, name in (("-", option.short), ("--", option.long), ("--", option.inverse)):
            if name:
                options[dashes + name] = option.type is not bool
    return options


def config_sections() -> dict[str, Any]:
    """The sections of doit.cfg and pyproject.toml, in the folder where doit was started."""
    config = DoitConfig()
    with contextlib.chdir(get_initial_workdir() or "."):
        config.loads(filter(os.path.exists, ("pyproject.toml", "doit.cfg")))
    return dict(config.as_dict())


def run_options_in(sections: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `doit run` that these sections set."""
    values = sections.get("GLOBAL", {}) | sections.get("run", {})
    options = (CmdOption(option) for option in cmd_run.Run.cmd_options if option["name"] in values)
    return {option.name: option.str2type(values[option.name]) for option in options}


def uses_processes(options: Mapping[str, Any]) -> bool:
    """Whether `doit run` runs tasks in several processes with these options."""
    return bool(options.get("num_process")) and options.get("par_type") != "thread"


def use_threads_for_processes() -> None:
    """Make `doit run -P process` use threads."""
    _assign(cmd_run, "MRunner", MThreadRunner)


def clear_variables() -> None:
    """Make `doit.get_var` give its defaults, in a dodo.py that is run without doit."""
    reset_vars()


def _command_parser(name: str) -> CmdParse:
    return _parser([*DoitCmdBase.base_options, *DodoTaskLoader.cmd_options, *_COMMANDS[name].cmd_options])


def _parser(options: Sequence[Mapping[str, Any]]) -> CmdParse:
    return CmdParse([CmdOption(option) for option in options])


# What doit says, and its exit status


def on_error(show: Callable[[BaseException], None]) -> None:
    """Have `show` print the error that ends a command, in place of doit. It has no hook for that."""

    def write(text: str) -> None:
        # doit writes while it handles the exception.
        if error := sys.exception():
            show(error)
        else:
            sys.stderr.write(text)

    # Only doit's own module sees this, so what tasks print is left alone.
    _assign(doit_cmd, "sys", SimpleNamespace(**vars(sys) | {"stderr": SimpleNamespace(write=write)}))


def extend_help(introduction: str, about_task: Callable[[str], str]) -> None:
    """Print `introduction` before doit's own help, and `about_task(name)` after its help on a task."""
    print_usage = Help.print_usage
    help_on_task = Help._execute

    def print_both(command: Any, commands: Any) -> None:
        print(introduction)
        print_usage(command, commands)

    # doit passes the arguments by the names in this signature.
    def help_at_length(command: Any, pos_args: list[str]) -> bool:
        is_task = bool(help_on_task(command, pos_args))
        if is_task:
            print(about_task(pos_args[0]), end="")
        return is_task

    Help.print_usage = print_both
    Help._execute = help_at_length


def count_skipped_tasks_as_failures() -> None:
    """Keep the exit status at 1 when `--continue` skips what needs a failed task. doit would make it 2."""
    handle = Runner._handle_task_error

    def handle_and_keep_status(runner: Any, node: Any, failure: Any) -> None:
        status = runner.final_result
        handle(runner, node, failure)
        if isinstance(failure, UnmetDependency):
            runner.final_result = FAILURE if status == SUCCESS else status

    Runner._handle_task_error = handle_and_keep_status


def end_only_the_action_on_exit() -> None:
    """Let `sys.exit` in a Python action end that action. doit would exit at once, even with 0."""
    execute = PythonAction.execute

    def execute_until_exit(action: Any, *arguments: Any, **keys: Any) -> Any:
        try:
            return execute(action, *arguments, **keys)
        except SystemExit as end:
            if end.code:
                return TaskFailed(f"its action called sys.exit({end.code!r})")
            return None

    PythonAction.execute = execute_until_exit


# Loading tasks


def load_dodo(file: str) -> dict[str, Any]:
    """Import a dodo.py as doit does, and return its globals."""
    return dict(vars(get_module(file)))


def tasks_in(
    namespace: Mapping[str, Any], arguments: Sequence[str], sections: Mapping[str, Any]
) -> list[Task]:
    """Call the task creators among a dodo.py's globals."""
    return list(load_tasks(namespace, allow_delayed=True, args=list(arguments), config=sections))


def task_from_dict(name: str, keys: Mapping[str, Any]) -> Task:
    """The task with this full name, from a dict like those that a task creator yields."""
    keys = {key: value for key, value in keys.items() if key != "basename"}
    return dict_to_task(keys | {"name": name})


def group_task(name: str, members: list[str]) -> Task:
    """A task that does nothing but depend on others."""
    return Task(name, None, task_dep=members, has_subtask=True)


def named_dependencies(task: Task) -> list[str]:
    """The tasks that a task depends on by name or by a glob of names, and not through a file."""
    return [*task.task_dep, *task.wild_dep, *task.setup_tasks, *task.calc_dep]


def add_calculated_dependencies(task: Task, tasks: Mapping[str, Task]) -> None:
    """Give a task the dependencies that its `calc_dep` tasks have worked out. Those must have run."""
    for name in list(task.calc_dep):
        task.update_deps(tasks[name].values)


def is_delayed(task: Task) -> bool:
    """Whether it stands for the tasks of a `create_after` creator, which are made only later."""
    return bool(task.loader)


def takes_arguments(task: Task) -> bool:
    """Whether words after its name on the command line may be meant for it."""
    return bool(task.params or task.creator_params or task.pos_arg or task.loader)


def set_parameters(task: Task, arguments: list[str], sections: Mapping[str, Any]) -> None:
    """Give a task the parameters that doit would take from the configuration and the command line."""
    _assign(task, "cfg_values", sections.get(f"task:{task.name}"))
    if task.name not in arguments:
        return
    positional = task.init_options(arguments[arguments.index(task.name) + 1 :])
    if task.pos_arg and task.pos_arg_val is None:
        task.pos_arg_val = positional


# Running a task outside doit's own loop


class SingleTaskRunner:
    """Runs one task as `doit run` would: only if it is not up to date, and saving its success."""

    def __init__(self, reporter: Any, options: Mapping[str, Any]) -> None:
        """`options` are those of `doit run`."""
        self._runner = Runner(
            Globals.dep_manager,
            reporter,
            always_execute=bool(options.get("always")),
            stream=Stream(options.get("verbosity")),
        )

    def run(self, task: Task, tasks: Mapping[str, Task], lock: TaskLock) -> bool:
        """Returns False if it fails. `tasks` must hold those that it depends on, and they must have run."""
        node = ExecNode(task, None)
        # A task that doit is running just now may look up to date, since its targets are there.
        with lock(task.name):
            must_run = self._runner.select_task(node, tasks)
        if not must_run and node.run_status == "run":
            # doit asks twice about a task with setup tasks, and runs those in between.
            must_run = self._runner.select_task(node, tasks)
        if must_run:
            failure = self._runner.execute_task(task)
            self._runner.process_task_result(node, failure)
        return bool(node.run_status != "failure")

    def teardown(self) -> None:
        """Run the task's teardown actions, if it has run."""
        self._runner.teardown()


def execute_each_task_once(lock: TaskLock) -> None:
    """doit has its own copy of each task. Make the one that is executed second take the first's result."""
    execute = Task.execute
    done: dict[str, tuple[Task, Any]] = {}

    def execute_once(task: Task, stream: Any) -> Any:
        with lock(task.name):
            if task.name not in done:
                done[task.name] = task, execute(task, stream)
            first, failure = done[task.name]
        _assign(task, "executed", True)
        task.result = first.result
        task.values = first.values
        task.meta = first.meta
        return failure

    Task.execute = execute_once


# doit's database


class RecordedPath(str):
    """A `file_dep` that our own records track. doit uses it to order tasks, and must not hash it."""


class FileDepChecker(MD5Checker):  # type: ignore[misc]
    """doit's check of `file_dep`: none for our tasks, and its usual one for the user's.

    A user's task may also depend on a folder, since some artifacts are folders.
    """

    def info(self, file_path: str) -> Any:
        """What `check_modified` is given as `file_stat`."""
        if isinstance(file_path, RecordedPath):
            return None
        return os.stat(file_path)

    def check_modified(self, file_path: str, file_stat: Any, state: Any) -> bool:
        """Whether the file differs from the `state` that `get_state` gave."""
        if isinstance(file_path, RecordedPath):
            return False
        if os.path.isdir(file_path) or isinstance(state, str):
            return bool(state != _folder_state(file_path))
        return bool(super().check_modified(file_path, file_stat, state))

    def get_state(self, dep: str, current_state: Any) -> Any:
        """What doit saves about a dependency. Only a folder's state is a string."""
        if isinstance(dep, RecordedPath):
            return 1
        if os.path.isdir(dep):
            return _folder_state(dep)
        if isinstance(current_state, str):
            # It was a folder.
            current_state = None
        return super().get_state(dep, current_state)


def on_forget(before_one: Callable[[str], None], before_all: Callable[[], None]) -> None:
    """Call these functions before doit's database forgets one task, and before it forgets all."""
    database = Globals.dep_manager
    remove = database.remove
    remove_all = database.remove_all

    def forget_one(task: str) -> Any:
        before_one(task)
        return remove(task)

    def forget_all() -> Any:
        before_all()
        return remove_all()

    database.remove = forget_one
    database.remove_all = forget_all


def forget_all_tasks() -> None:
    """Do what `doit forget --all` does."""
    Globals.dep_manager.remove_all()
    print("forgetting all tasks")


def on_failure_to_save(handle: Callable[[OSError], None]) -> None:
    """If doit can't save its database, give the error to `handle` in place of raising it."""
    database = Globals.dep_manager
    if database is None:
        return
    close = database.close

    def close_or_handle() -> None:
        try:
            close()
        except OSError as error:
            handle(error)

    database.close = close_or_handle


def _folder_state(folder: str) -> str:
    return digest_json([(file, stamp(file)) for file in expand(folder, Path())])


def _assign(owner: object, name: str, value: object) -> None:
    """Set an attribute that doit must already have. Setting one that it no longer uses would do nothing."""
    if not hasattr(owner, name):
        version = ".".join(map(str, doit.__version__))
        raise WeightsmithError(
            f"doit {version} has no `{name}`, which Weightsmith relies on. "
            "Install the version of doit that Weightsmith requires."
        )
    setattr(owner, name, value)
