"""The table of exit statuses in docs/reference/commands.md is true, and errors have one prefix."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.project import REPOSITORY
from weightsmith.cli.help import COMMANDS
from weightsmith.cli.main import main
from weightsmith.engine.project.project import Project
from weightsmith.signals import Terminated, raise_on_signals

TASKS = """
import time
from doit import get_var

def crash():
    raise ValueError("of the user's")

def wait():
    print("waiting", flush=True)
    time.sleep(60)

def task_raises():
    return {"actions": [crash]}

def task_waits():
    return {"actions": [wait], "verbosity": 2}

if get_var("broken"):
    crash()
"""
# Each command line, with its row of the table.
CASES = {
    "doit net": ("All", 0),
    "weightsmith verify releases/1": ("All", 0),
    "doit net net.source.path=missing.pt": ("doit", 1),
    # doit itself would give 2, for the recipe's task that is skipped.
    "doit --continue net net.source.path=missing.pt": ("doit", 1),
    "doit raises": ("doit", 2),
    "doit nett": ("doit", 3),
    "doit -x": ("doit", 3),
    "doit forget nett": ("doit", 3),
    "doit net net.seed=x": ("doit", 3),
    "doit broken=1": ("doit", 3),
    "weightsmith diff net.safetensors releases/1/net/half.pt": ("diff", 1),
    "weightsmith verify releases/damaged": ("verify", 1),
    "weightsmith status --exit-code net.artifacts.half.dtype=bfloat16": ("status --exit-code", 1),
    "weightsmith reproduce releases/1 net.source.path=other.safetensors": ("reproduce", 1),
    "weightsmith bench mlp": ("bench", 1),
    "weightsmith status nett": ("weightsmith", 2),
}


@pytest.fixture(scope="module")
def table():
    """The page's pairs of command and status."""
    page = (REPOSITORY / "docs/reference/commands.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.*?) \| ([\d, ]+) \|", page, re.MULTILINE)
    return {
        (command.strip("`"), int(status))
        for commands, statuses in rows
        for command in commands.split(", ")
        for status in statuses.split(", ")
    }


@pytest.fixture(scope="module")
def released(small):
    small.doit("release", "release.version=1")
    small.append("dodo.py", TASKS)
    shutil.copytree(small / "releases/1", small / "releases/damaged")
    (small / "releases/damaged/net/half.pt").unlink()
    save_file({"weight": np.ones((8, 8), "f4")}, small / "other.safetensors")
    # It fails before torch is imported.
    small.write(
        "recipes/mlp.yaml", (small / "recipes/mlp.yaml").read_text().replace("net.safe", "missing.safe")
    )
    return small


def test_every_row_has_a_case(table):
    # tests/record has the first, which takes a model. The others have tests below.
    others = {("record", 1), ("tune", 1), ("All", 130), ("All", 143)}
    assert table == {*CASES.values(), *others}


@pytest.mark.parametrize("line", CASES)
def test_a_command_exits_as_the_table_says(released, line):
    program, *words = shlex.split(line)
    program_file = Path(sys.executable).with_name(program)
    done = subprocess.run([program_file, *words], cwd=released.root, capture_output=True, text=True)
    assert done.returncode == CASES[line][1], done.stdout + done.stderr
    is_error = CASES[line] in (("doit", 3), ("weightsmith", 2))
    assert len(re.findall(r"^error: ", done.stderr, re.MULTILINE)) == is_error
    assert "ERROR: " not in done.stderr and "error: " not in done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_doit_with_its_own_status(released, number):
    with released.start("doit", "waits") as process:
        assert "waiting\n" in process.stdout
        process.send_signal(number)
        process.communicate(timeout=60)
    assert process.returncode == 128 + number


def test_a_signal_that_comes_twice_at_once_does_not_cut_the_cleaning_up_short():
    steps = []
    with pytest.raises(Terminated), raise_on_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            steps.append("cleaned up")
    assert steps == ["cleaned up"]


@pytest.mark.parametrize(("code", "status"), [(0, 0), (5, 1)])
def test_an_action_that_exits_ends_only_itself(project, code, status):
    project.append(
        "dodo.py", f"import sys\ndef task_script(): return {{'actions': [lambda: sys.exit({code})]}}\n"
    )
    project.append("dodo.py", "def task_later(): return {'actions': ['touch done']}\n")
    (project / "recipes").mkdir()
    assert project.doit("--continue", "script", "later", ok=None).code == status
    assert (project / "done").exists()


def test_tune_gives_1_if_nothing_passes(released, monkeypatch, capsys):
    # tests/bench has real searches, which take many seconds.
    monkeypatch.setattr("weightsmith.cli.tune.open_project", lambda overrides: Project(released.root))
    monkeypatch.setattr("weightsmith.cli.tune._search", lambda *arguments: ([], None))
    assert main(["tune", "mlp:graph", "--for", "size"]) == 1
    assert "nothing passes" in capsys.readouterr().err


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_gives_2_for_a_mistake_and_for_a_crash(name, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main([name, "--nonsense"]) == 2
    assert capsys.readouterr().err.startswith("error: ")

    monkeypatch.setattr(f"weightsmith.cli.{name}.run", lambda arguments: 1 / 0)
    assert main(shlex.split(COMMANDS[name].examples[0])[1:]) == 2
    shown = capsys.readouterr().err
    assert shown.startswith("Traceback") and "\nerror: unexpected ZeroDivisionError" in shown
