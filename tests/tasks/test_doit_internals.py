"""Names each undocumented part of doit that tasks/ relies on, so that an upgrade shows what has moved."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from doit import cmd_run
from doit.control import ExecNode
from doit.dependency import Dependency, JsonDB
from doit.task import Task

from weightsmith.errors import WeightsmithError
from weightsmith.tasks import doit_internals
from weightsmith.tasks.doit_internals import CommandLine, read_command_line, run_options_in


@pytest.mark.parametrize(
    "name",
    [
        "cmd_base:DodoTaskLoader.cmd_options",
        "cmd_base:DoitCmdBase.base_options",
        "cmd_help:Help._execute",
        "cmd_help:Help.print_usage",
        "cmd_run:Run.cmd_options",
        "cmdparse:CmdOption.str2type",
        "cmdparse:CmdParse.parse_only",
        "cmdparse:CmdParseError",
        "dependency:MD5Checker.info",
        "doit_cmd:DoitConfig.as_dict",
        "doit_cmd:DoitConfig.loads",
        "doit_cmd:DoitMain.DOIT_CMDS",
        "doit_cmd:reset_vars",
        "doit_cmd:sys",
        "exceptions:UnmetDependency",
        "loader:get_module",
        "loader:load_tasks",
        "runner:MThreadRunner",
        "runner:Runner._handle_task_error",
        "runner:Runner.execute_task",
        "runner:Runner.process_task_result",
        "runner:Runner.select_task",
        "runner:Runner.teardown",
        "task:Stream",
        "task:Task.execute",
        "task:Task.init_options",
        "task:Task.update_deps",
        "task:dict_to_task",
    ],
)
def test_doit_has(name):
    pkgutil.resolve_name(f"doit.{name}")


@pytest.mark.parametrize(
    "name",
    [
        *("task_dep", "wild_dep", "setup_tasks", "calc_dep", "loader", "has_subtask"),
        *("params", "creator_params", "pos_arg", "pos_arg_val", "cfg_values"),
        *("executed", "result", "values", "meta"),
    ],
)
def test_a_task_has(name):
    assert hasattr(Task("a", None), name)


@pytest.mark.parametrize("name", ["remove", "remove_all", "close"])
def test_the_database_has(tmp_path, name):
    assert callable(getattr(Dependency(JsonDB, str(tmp_path / "doit.json")), name))


def test_a_node_has_a_status():
    assert ExecNode(Task("a", None), None).run_status is None


def test_the_run_command_looks_up_its_process_runner_where_we_replace_it():
    assert "MRunner" in vars(cmd_run)
    assert "MRunner" in inspect.getsource(cmd_run.Run)


def test_setting_what_doit_no_longer_has_is_an_error(monkeypatch):
    monkeypatch.delattr(cmd_run, "MRunner")
    with pytest.raises(WeightsmithError, match=r"doit 0\.\d+\.\d+ has no `MRunner`"):
        doit_internals.use_threads_for_processes()


@pytest.mark.parametrize(
    ("words", "option"),
    [
        ("run -a", "always"),
        ("run -s", "single"),
        ("run -n 2", "num_process"),
        ("run -P thread", "par_type"),
        ("run -v 2", "verbosity"),
        ("run -r json", "reporter"),
        ("clean -a", "cleanall"),
        ("forget --all", "forget_all"),
        ("forget --disable-default", "forget_disable_default"),
    ],
)
def test_an_option_has_the_name_that_we_ask_for(words, option):
    assert option in read_command_line(words.split()).options


def test_the_command_line_and_the_configuration_are_read_as_doit_reads_them():
    assert read_command_line(["net", "a.b=1"]) == CommandLine("run", ["net"], ["a.b=1"], {})
    assert run_options_in({"GLOBAL": {"num_process": "2"}}) == {"num_process": 2}


def test_the_other_modules_import_only_doits_classes_for_extending_it():
    documented = {"InvalidDodoFile", "TaskFailed", "UnmetDependency", "PythonAction", "ConsoleReporter"}
    documented |= {"ModuleTaskLoader", "DodoTaskLoader", "DoitMain", "Task"}
    for file in Path(doit_internals.__file__).parent.glob("*.py"):
        if not file.name.endswith("_internals.py"):
            for names in re.findall(r"^\s*from doit\S* import (.*)", file.read_text(), re.MULTILINE):
                assert set(names.split(", ")) <= documented, file.name
