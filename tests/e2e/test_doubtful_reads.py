"""In doubt, it counts: reads that look like the job's own, the machine's or nobody's."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest

from tests.e2e.test_command_reads import commands, install, script
from tests.e2e.test_indirect_reads import assert_followed
from tests.e2e.test_reads import reasons

COPY = "open(sys.argv[1], 'w').write(open('settings.txt').read())\n"
CREATIONS = {
    "if missing": "os.path.exists('settings.txt') or open('settings.txt', 'w').write('1')",
    "by a flag": "if not os.path.exists('done'): open('settings.txt', 'w').write('1'), open('done', 'w')",
    "exclusively": "with contextlib.suppress(OSError): open('settings.txt', 'x').write('1')",
    "by renaming": "if not glob.glob('s*.txt'): open('t', 'w').write('1'), os.rename('t', 'settings.txt')",
    "by a program": "os.path.exists('settings.txt') or subprocess.run(['cp', 'dodo.py', 'settings.txt'])",
    "and rewritten": "text = open('settings.txt', 'a+'); text.seek(0); text = text.read() or '1'\n"
    "open('settings.txt', 'w').write(text)",
}


def tool(project, code):
    project.write("tool.py", f"import contextlib, glob, os, subprocess, sys\n{code}")
    commands(project, out=["python", "tool.py", "{output}"])


def runs_of(project):
    return len((project / "../runs").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("way", CREATIONS)
def test_a_file_that_the_job_creates_and_reads_is_followed(project, way):
    tool(project, f"{CREATIONS[way]}\n{COPY}")
    assert_followed(project, lambda: project.write("settings.txt", "2"), "settings.txt changed")
    project.doit()
    assert project.artifacts()["net/out"] == b"2" and project.doit().outcomes == {}


def test_a_scratch_file_that_is_replaced_unread_does_not_count(project):
    project.write("settings.txt", "left from earlier")
    tool(project, f"open('settings.txt', 'w').write(os.urandom(4).hex())\n{COPY}")
    project.doit()
    project.write("settings.txt", "2")
    assert reasons(project) == {}


EDIT_ONCE = "echo >> ../runs; [ -e ../saved ] || { touch ../saved; echo 2 > settings.txt; }"


@pytest.mark.parametrize(
    "run",
    [
        ["sh", "-c", f'cat "$0" > {{output}}; {EDIT_ONCE}', "settings.txt"],
        [
            "python",
            "-c",
            f"import os; open('{{output}}', 'w').write(open('settings.txt', 'r+').read())\n"
            f"os.system({EDIT_ONCE!r})",
        ],
    ],
    ids=["an argument", "opened for updating"],
)
def test_a_file_that_is_saved_during_the_job_is_read_again_and_stays_an_input(project, run):
    project.write("settings.txt", "1\n")
    commands(project, out=run)
    project.append("recipes/net.yaml", "deps: []")
    project.doit()
    assert project.artifacts()["net/out"] == b"2\n" and runs_of(project) == 2
    project.write("settings.txt", "3\n")
    assert reasons(project) == {"net:out": "settings.txt changed"}


def test_a_file_beside_the_input_that_is_saved_after_it_was_copied(project):
    project.write("settings.txt", "1\n")
    read = "open(os.path.dirname('{input}') + '/settings.txt').read()"
    commands(
        project,
        out=["python", "-c", f"import os; os.system({EDIT_ONCE!r}); open('{{output}}', 'w').write({read})"],
    )
    project.append("recipes/net.yaml", "deps: []")
    project.doit()
    assert project.artifacts()["net/out"] == b"2\n"


def test_a_file_that_a_program_updates_in_every_run_costs_extra_runs_only_once(project):
    project.write("timings", "")
    commands(project, out=["sh", "-c", 'echo >> "$0"; echo >> ../runs; echo > {output}', "timings"])
    project.append("recipes/net.yaml", "deps: []")
    project.doit()
    assert runs_of(project) == 3 and project.doit().outcomes == {}
    project.write("timings", "edited")
    assert "timings changed" in project.doit().output and runs_of(project) == 4


SCRIPTS = {
    "an interpreter": (["sh", "pack", "{output}"], "sh"),
    "a suffix": (["env", "A=1", "bash", "pack.sh", "{output}"], "pack.sh"),
    "a shebang": (["./packer", "{output}"], "packer"),
    "from Python": (["python", "-c", "import os; os.system('cat l*/* > {output}')"], "sh"),
    "an unwatched Python": (["env", "-i", sys.executable, "pack.py", "{output}"], "pack.py"),
    "the project's folder": (["tar", "-cf", "{output}", "-C", ".", "l1"], "tar"),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", SCRIPTS)
def test_a_script_without_deps_runs_every_time_and_says_why(project, way):
    run, name = SCRIPTS[way]
    for file in ("pack", "pack.sh", "packer"):
        project.write(file, ("#!/bin/sh\n" if file == "packer" else "") + 'cat l*/* > "$1"').chmod(0o755)
    project.write("pack.py", "import sys; open(sys.argv[1], 'w').write(open('l1/a').read())")
    project.write("l1/a", "cat")
    commands(project, out=run)
    why = f"what {name} reads can't be seen, so it runs every time"
    assert why in project.doit().output
    project.write("l1/a", "dog")
    assert why in project.doit("release", "release.version=1").output
    assert b"dog" in (project / "releases/1/net/out").read_bytes()
    for deps in ("net.artifacts.out.deps=[l1]", "net.artifacts.out.deps=[]", "net.deps=[]"):
        assert why not in project.doit(deps).output and project.doit(deps).outcomes == {}
    assert why in reasons(project)["net:out"]


def test_a_plain_program_needs_no_deps_for_the_files_and_folders_that_it_is_given(project):
    project.write("assets/deep/a", "cat")
    commands(project, out=["cp", "-r", "assets", "{output}"])
    assert_followed(project, lambda: project.write("assets/deep/a", "dog"), "assets/deep/a changed")
    assert_followed(project, lambda: project.write("assets/b", ""), "assets/b appeared")


def test_every_file_of_a_checkpoints_folder_counts_for_a_program_that_gets_it(project):
    commands(project, out=["cp", "-r", "{input}", "{output}"])
    project.write("model/config.json", "1")
    (project / "net.ckpt").rename(project / "model/net.npz")
    project.write("recipes/net.yaml", (project / "recipes/net.yaml").read_text().replace("net.ckpt", "model"))
    assert_followed(project, lambda: project.write("model/config.json", "2"), "model/config.json changed")


@pytest.mark.parametrize(
    "run", ["exec(text, {})", "exec(text)", "exec(compile(text, '<config>', 'exec'))", "eval(text)"]
)
def test_what_evaluated_text_reads_counts(project, run):
    project.write("classes.txt", "cat")
    project.write("config.py", "open('classes.txt').read(), __import__('os').getenv('WIDTH')")
    script(project, f"text = open('config.py').read()\n{run}")
    assert_followed(project, lambda: project.write("classes.txt", "dog"), "classes.txt changed")
    assert "$WIDTH changed" in reasons(project, env={"WIDTH": "2"})["net:out"]


def test_a_package_that_evaluated_text_imports_counts_by_version(project, tmp_path):
    install(tmp_path / "site", "library", "1.0")
    project.write(
        "net.py",
        "import torch\nexec('import library')\nmake = torch.nn.ReLU\ndef net(): return torch.nn.Linear(1, 1)",
    )
    project.recipe("net", "source: model\nmodel: {_target_: net.net}\nartifacts: {a: {format: torch}}")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    project.doit(env=env)
    install(tmp_path / "site", "library", "2.0")
    assert reasons(project, env=env) == {"net:a": "library 1.0 → 2.0"}


def test_a_variable_counts_whatever_its_name(project):
    names = ["PAD_TOKEN", "USER_DIM", "LANGUAGE", "CUDA_ARCH", "HOME", "PATH"]
    project.write("net.yaml", "".join(f"{name}: ${{oc.env:{name},0}}\n" for name in names))
    script(project, "from omegaconf import OmegaConf\nOmegaConf.resolve(OmegaConf.load('net.yaml'))")
    project.doit()
    for name in names:
        assert reasons(project, env={name: f"{os.getenv(name)}:/x"}) == {"net:out": f"${name} changed"}


def test_a_file_counts_wherever_a_library_reads_it(project, tmp_path):
    library = "import os\nopen('at_import.txt')\ndef load(): open(os.path.expanduser('~/.config/app/labels'))"
    install(tmp_path / "site", "library", "1.0", library)
    for name in ("../home/.config/app/labels", "at_import.txt"):
        project.write(name, "cat")
    script(project, "import library\nlibrary.load()")
    env = {"PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path / "home")}
    project.doit(env=env)
    for name in ("../home/.config/app/labels", "at_import.txt"):
        project.write(name, "dog")
    assert reasons(project, env=env)["net:out"] == "at_import.txt changed; ~/.config/app/labels changed"


SELECT = """
import sqlite3, sys
open(sys.argv[1], "w").write(str(sqlite3.connect("a.db").execute("select v from t").fetchall()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_watched", [True, False])
def test_a_databases_write_ahead_log_counts_with_it(project, is_watched):
    commands(project, out=[*([] if is_watched else ["env", "-i"]), sys.executable, "-c", SELECT, "{output}"])
    project.append("recipes/net.yaml", "" if is_watched else "deps: [a.db]")
    writer = sqlite3.connect(project / "a.db")
    writer.executescript("pragma journal_mode=wal; create table t(v); insert into t values (1)")
    for value in (2, 3):
        project.doit()
        assert project.doit().outcomes == {}
        writer.executescript(f"update t set v = {value}")
        assert reasons(project) == {"net:out": "a.db-wal changed"}
    writer.close()
    project.doit()
    assert project.artifacts()["net/out"] == b"[(3,)]"
    subprocess.run([sys.executable, "-c", SELECT, os.devnull], cwd=project.root, check=True)
    assert project.doit().outcomes == {}


@pytest.mark.parametrize(
    ("lines", "runs"),
    [
        ('cp settings.txt mid; python tool.py "$1" mid; rm mid', 1),
        ('mkdir w$$; cp settings.txt w$$/a; python tool.py "$1" w$$/a; rm -r w$$', 1),
        (
            'touch x; python -c "import os; os.listdir(), os.path.exists(\'x\')"; rm x; cp settings.txt "$1"',
            3,
        ),
    ],
)
def test_a_scripts_scratch_files_do_not_keep_it_from_building(project, lines, runs):
    project.write("settings.txt", "1")
    project.write("tool.py", "import shutil, sys; shutil.copy(sys.argv[2], sys.argv[1])")
    project.write("pack.sh", f"echo >> ../runs; {lines}")
    commands(project, out=["sh", "pack.sh", "{output}"])
    deps = "net.artifacts.out.deps=[settings.txt]"
    project.doit(deps)
    assert project.doit(deps).outcomes == {} and runs_of(project) == runs


def test_an_input_that_is_deleted_during_a_script_is_not_its_scratch(project):
    project.write("settings.txt", "1")
    tool(project, f"open(sys.argv[1], 'w').write('none')\nif os.path.exists('settings.txt'): {COPY}")
    commands(project, out=["sh", "-c", "python tool.py {output}; rm -f settings.txt"])
    project.doit("net.artifacts.out.deps=[]")
    assert project.artifacts()["net/out"] == b"none"


def test_an_empty_folder_that_joblib_lists_and_removes_is_temporary(project):
    script(project, "import joblib; joblib.Parallel(2)(joblib.delayed(abs)(n) for n in (1, 2))")
    assert project.doit().outcomes == {"net:out": "built"} and project.doit().outcomes == {}


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_shared_memory_that_outlasts_the_job_is_temporary(project):
    folder = f"/dev/shm/pool-{os.urandom(8).hex()}"
    script(project, f"import os; os.mkdir('{folder}'); os.listdir('{folder}')")
    project.doit()
    os.rmdir(folder)
    assert project.doit().outcomes == {}


def test_a_file_that_a_library_looks_for_in_the_project_while_it_is_imported(project):
    script(project, "import matplotlib")
    assert_followed(
        project, lambda: project.write("matplotlibrc", "lines.linewidth: 9"), "matplotlibrc appeared"
    )


def attaching(project, statement):
    def insert(value):
        with contextlib.closing(sqlite3.connect(project / "a.db")) as database:
            database.executescript(f"create table if not exists t(v); insert into t values ({value})")

    insert(1)
    write = "open(sys.argv[1], 'w').write(str(c.execute('select v from a.t').fetchall()))"
    tool(project, f"import sqlite3\nc = sqlite3.connect(':memory:')\nc.execute({statement})\n{write}")
    return lambda: insert(2)


def test_an_attached_database_is_followed(project):
    assert_followed(project, attaching(project, "\"attach 'a.db' as a\""), "a.db changed")


def test_a_database_that_is_attached_by_a_parameter_needs_deps(project):
    change = attaching(project, "'attach ? as a', ['a.db']")
    assert "what SQLite's ATTACH reads can't be seen" in project.doit().output
    change()
    project.doit()
    assert project.artifacts()["net/out"] == b"[(1,), (2,)]"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_what_git_reads_needs_deps(project):
    subprocess.run(["git", "init", "-q", "-b", "one"], cwd=project.root, check=True)
    tool(project, "subprocess.run(['git', 'branch', '--show-current'], stdout=open(sys.argv[1], 'w'))")
    assert "what git reads can't be seen" in project.doit().output
    subprocess.run(["git", "checkout", "-q", "-b", "two"], cwd=project.root, check=True)
    project.doit()
    assert project.artifacts()["net/out"] == b"two\n"


@pytest.mark.parametrize("deps", [None, []])
def test_a_library_whose_reader_has_moved_is_never_up_to_date_and_says_why(project, tmp_path, deps):
    install(tmp_path / "site", "soundfile", "99.0", "__version__ = '99.0'")
    script(project, "import soundfile")
    if deps is not None:
        project.append("recipes/net.yaml", "deps: []\n")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    message = "can't watch soundfile.SoundFile in soundfile 99.0, so it runs every time: install another"
    assert message in project.doit(env=env).output
    assert message in reasons(project, env=env)["net:out"]
