"""A command's Python programs are watched as model code is. Needing no torch, they test it cheaply."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.e2e.test_reads import reasons
from tests.project import Project
from tests.servers.ports import wait_until

WRITE = "import sys\nopen(sys.argv[-1], 'w').write('x')\n"


def save_source(project, size):
    with open(project / "net.ckpt", "wb") as file:
        np.savez(file, w=np.ones(size, np.uint8))
    return (project / "net.ckpt").read_bytes()


def commands(project, **runs):
    save_source(project, 100)
    artifacts = {name: {"format": "command", "file": name, "run": run} for name, run in runs.items()}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})


def script(project, code, *arguments):
    project.write("tool.py", code)
    project.append("tool.py", f"\n{WRITE}")
    commands(project, out=["python", "tool.py", *arguments, "{output}"])


def install(site, name, version, code=""):
    for old in site.glob(f"{name}-*"):
        shutil.rmtree(old)
    (site / f"{name}-{version}.dist-info").mkdir(parents=True)
    (site / f"{name}-{version}.dist-info/RECORD").write_text(f"{name}.py,,\n")
    (site / f"{name}.py").write_text(code)


def test_python_is_followed_however_it_is_started(project):
    code = "import sys\nsys.path.append('lib')\nimport helper\n" + WRITE
    for name in ("tool.py", "pack/__main__.py"):
        project.write(name, code)
    project.write("lib/helper.py", "open('table.txt').read()")
    project.write("table.txt", "a")
    project.write("shebang", f"#!{sys.executable} -E\n{code}").chmod(0o755)
    project.write("wrap.sh", '#!/bin/sh\nPYTHONPATH=lib python3 -I tool.py "$1"').chmod(0o755)
    runs = {
        "module": ["python", "-m", "pack", "{output}"],
        "bare": ["python", "-S", "-Wignore", "-Bm", "pack", "{output}"],
        "inline": ["python", "-Ic", code, "{output}"],
        "shebang": ["./shebang", "{output}"],
        "shell": ["sh", "-c", "./wrap.sh {output}"],
    }
    commands(project, **runs)
    project.append("recipes/net.yaml", "deps: []")
    project.doit()
    assert reasons(project) == {}
    project.append("lib/helper.py", "\n")
    project.append("table.txt", "\n")
    assert reasons(project) == {f"net:{name}": "lib/helper.py changed; table.txt changed" for name in runs}


def test_what_is_looked_for_and_listed_counts_and_what_is_written_does_not(project, tmp_path):
    code = """
    import importlib.util, os, pathlib, sys, time
    os.path.exists("out/local.cfg"), pathlib.Path("flag").is_file(), os.path.getsize("sized")
    open(os.path.realpath("current")).read()
    try:
        open("out/override.json")
    except OSError:
        pass
    sys.path.insert(0, "out")
    importlib.util.find_spec("fused"), importlib.util.find_spec("fast")
    [folders.remove("out") for _, folders, _ in os.walk(".") if "out" in folders]
    [open(entry.path).read() for entry in os.scandir("data") if entry.name.endswith(".txt")]
    open(f"data/run-{time.time_ns()}.log", "w")
    if not os.path.exists("data/index"):
        open("data/index", "w")
    """
    for name in ("out/x", "flag", "sized", "v1", "v2", "data/a.txt", os.fsdecode(b"data/caf\xe9.txt")):
        project.write(name, name[:2])
    (project / "current").symlink_to("v1")
    script(project, code)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    project.doit(env=env)
    project.write("flag", "other content")
    assert project.doit(env=env).outcomes == {}

    def reason_after(*names):
        before = {name: (project / name).read_text() for name in names if (project / name).exists()}
        for name in names:
            project.write(name, "new")
        reason = reasons(project, env=env)["net:out"]
        for name in names:
            project.write(name, before[name]) if name in before else (project / name).unlink()
        return reason

    assert reason_after("data/run-1.log") == "data/run-1.log appeared"
    assert reason_after("out/local.cfg") == "out/local.cfg appeared"
    reason = reason_after("data/b.txt", "sized", os.fsdecode(b"data/caf\xe9.txt"))
    assert reason == "data/b.txt appeared; data/caf\\xe9.txt changed; sized changed"
    assert (
        reason_after("out/override.json", "out/fast.py") == "out/fast.py appeared; out/override.json appeared"
    )
    (project / "current").unlink()
    (project / "current").symlink_to("v2")
    install(tmp_path / "site", "fused", "1.0")
    assert reasons(project, env=env)["net:out"] == "current changed; the module fused is now installed"


def test_variables_count_also_through_a_library_or_a_copy(project, tmp_path):
    library = "import os\nos.getenv('AT_IMPORT')\ndef gain(): return os.getenv('USER_GAIN')"
    install(tmp_path / "site", "library", "1.0", library)
    code = """
    import os, shutil, subprocess, library
    os.path.expandvars("$EXPANDED"), library.gain(), dict(os.environ).get("COPIED")
    [name for name, value in os.environ.items() if name.startswith("NET_")]
    os.path.expanduser("~"), subprocess.run(["true"], env=os.environ.copy())
    """
    script(project, code)
    env = {"PYTHONPATH": str(tmp_path / "site"), "UNREAD": "1"}
    project.doit(env=env)
    others = dict.fromkeys(["UNREAD", "AT_IMPORT", "TERM"], "2") | {"PATH": f"{os.environ['PATH']}:/x"}
    assert reasons(project, env=env | others) == {}
    read = dict.fromkeys(["COPIED", "EXPANDED", "USER_GAIN"], "2")
    assert (
        reasons(project, env=env | read)["net:out"]
        == "$COPIED changed; $EXPANDED changed; $USER_GAIN changed"
    )
    assert reasons(project, env=env | {"NET_WIDTH": "2"})["net:out"] == "$NET_* changed"


def test_an_installed_package_counts_by_version_wherever_it_lies(project, tmp_path):
    venv = tmp_path / "other"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    sites = {
        "path": tmp_path / "hpc",
        "vendor": project / "vendor",
        "venv": next(venv.glob("lib/*/site-packages")),
    }
    for name, site in sites.items():
        install(site, f"by_{name}", "1.0", WRITE)
    commands(
        project,
        path=["python", "-m", "by_path", "{output}"],
        vendor=["python", "-c", "import sys; sys.path.insert(0, 'vendor'); import by_vendor", "{output}"],
        venv=[str(venv / "bin/python"), "-m", "by_venv", "{output}"],
    )
    env = {"PYTHONPATH": str(sites["path"])}
    project.doit(env=env)
    for name, site in sites.items():
        install(site, f"by_{name}", "1.0", "edited = True")
    assert reasons(project, env=env) == {}
    for name, site in sites.items():
        install(site, f"by_{name}", "2.0")
    stale = reasons(project, env=env)
    assert [reason.replace("-", "_") for reason in stale.values()] == [
        f"by_{name} 1.0 → 2.0" for name in sites
    ]


@pytest.mark.parametrize("is_spelt_out", [False, True])
def test_a_copied_repository_watches_the_code_that_it_would_run(tmp_path, is_spelt_out):
    first = Project(tmp_path / "a/export")
    first.write("../lib/net.py", "")
    lib = (
        repr(str(tmp_path / "a/lib"))
        if is_spelt_out
        else "str(pathlib.Path(__file__).resolve().parents[1] / 'lib')"
    )
    script(first, f"import pathlib, sys\nsys.path.insert(0, {lib})\nimport net")
    first.doit()
    copy = Project(shutil.copytree(tmp_path / "a", tmp_path / "b") / "export")
    assert copy.doit().outcomes == {}
    used, unused = (first, copy) if is_spelt_out else (copy, first)
    unused.write("../lib/net.py", "edited = True")
    assert reasons(copy) == {}
    used.write("../lib/net.py", "edited = True")
    assert reasons(copy)["net:out"].endswith("lib/net.py changed")


def test_a_module_that_now_comes_from_elsewhere_is_seen(project, tmp_path):
    for name in "ab":
        project.write(f"../{name}/net.py", f"NAME = '{name}'")
    script(project, "import net")
    project.doit(env={"PYTHONPATH": str(tmp_path / "a")})
    assert reasons(project, env={"PYTHONPATH": f"{tmp_path / 'empty'}:{tmp_path / 'a'}"}) == {}
    reason = reasons(project, env={"PYTHONPATH": str(tmp_path / "b")})["net:out"]
    assert reason == f"the module net is now at {tmp_path / 'b/net.py'}"


def test_deps_reach_through_linked_folders(project):
    project.write("../shared/labels.txt", "cat")
    project.write("assets/readme", "")
    (project / "assets/labels").symlink_to("../../shared")
    (project / "assets/circle").symlink_to("..")
    commands(project, out=["sh", "-c", "cat assets/*/labels.txt > {output}"])
    project.append("recipes/net.yaml", "deps: [assets]")
    project.doit()
    project.write("../shared/labels.txt", "dog")
    assert reasons(project) == {"net:out": "assets/labels/labels.txt changed"}


RECORDING = """
import json, os, sys
config = open(sys.argv[1].removesuffix(".ckpt") + ".json").read()
open(sys.argv[1] + ".litter", "w")
json.dump([sys.argv[1:], config, os.environ.get("OMP_NUM_THREADS")], open(sys.argv[2], "w"))
"""


@pytest.mark.slow
def test_a_tool_sees_the_same_paths_everywhere_and_leaves_no_litter(project, monkeypatch):
    project.write("tool.py", RECORDING)
    project.write("net.json", "a config")
    commands(project, out=["python", "tool.py", "{input}", "{output}"])
    project.doit("release", "release.version=1", env={"OMP_NUM_THREADS": "3"})
    paths, config, threads = json.loads(project.artifacts()["net/out"])
    assert not any(map(os.path.isabs, paths)) and (config, threads) == ("a config", "3")
    assert not list(project.root.rglob("*.litter"))
    assert "identical" in project.weightsmith("reproduce", "releases/1", env={"OMP_NUM_THREADS": "3"}).output
    assert reasons(project, env={"OMP_NUM_THREADS": "2"}) == {"net:out": "$OMP_NUM_THREADS changed"}
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    project.write("other/net.json", "another")
    shutil.copy(project / "net.ckpt", project / "other")
    assert (
        "the checkpoint's folder changed"
        in project.weightsmith("status", "net.source.path=other/net.ckpt").output
    )
    project.write("net.json", "another")
    assert reasons(project) == {"net:out": "net.json changed"}
    assert "data net.json changed" in project.weightsmith("reproduce", "releases/1", ok=False).output


@pytest.mark.parametrize("size", [100, 9_000_000])
@pytest.mark.parametrize("tool", ["shell", "python"])
def test_a_tool_cannot_write_through_to_the_source_or_its_neighbours(project, tool, size):
    names = ["input.onnx", "config.json", "assets/vocab.txt"]
    if tool == "shell":
        lines = [f"echo x >> $(dirname {{input}})/{name}" for name in ("input.ckpt", *names)]
        run = ["sh", "-c", "; ".join([*lines, "echo > {output}"])]
    else:
        lines = [
            f"open(os.path.dirname('{{input}}') + '/{name}', 'r+').write('x')"
            for name in ("input.ckpt", *names)
        ]
        run = ["python", "-c", "; ".join(["import os", *lines, "open('{output}', 'w').write('x')"])]
    commands(project, out=run)
    project.append("recipes/net.yaml", "deps: []")
    before = {"net.ckpt": save_source(project, size)}
    for name in ["net.onnx", *names[1:]]:
        before[name] = project.write(name, "a" * size).read_bytes()
    project.doit()
    assert {name: (project / name).read_bytes() for name in before} == before


LARGE_NEIGHBOURS = """
import os, pathlib, sys
beside = pathlib.Path(sys.argv[1]).parent
names = sorted(entry.name for entry in os.scandir(beside) if entry.is_file() and entry.name.endswith(".big"))
sizes = [len(open(beside / name).read()) for name in ("input.big", "tables/deep/a")]
unread = sum(os.lstat(name, dir_fd=os.open(beside, os.O_RDONLY)).st_size for name in ["unread.big"])
open(sys.argv[2], "w").write(str([names, sizes, unread]))
"""


def test_large_neighbours_are_copied_when_python_asks_for_them_or_deps_names_them(project):
    for name in ("net.big", "unread.big", "tables/deep/a"):
        project.write(name, "a" * 9_000_000)
    project.write("tool.py", LARGE_NEIGHBOURS)
    shell = ["sh", "-c", "wc -c < $(dirname {input})/tables/deep/a > {output}"]
    commands(project, out=["python", "tool.py", "{input}", "{output}"], shell=shell)
    assert "only if `deps` names it: net.big, tables" in project.doit("--continue", ok=False).output
    assert (
        project.artifacts()["net/out"] == b"[['input.big', 'net.big', 'unread.big'], [9000000, 9000000], 0]"
    )
    project.doit("net:shell", "net.artifacts.shell.deps=[tables]")
    assert int(project.artifacts()["net/shell"]) == 9_000_000
    project.append("tables/deep/a", "a")
    assert reasons(project)["net:out"] == "tables/deep/a changed"


def test_temporary_files_go_with_the_job_or_after_a_kill_with_the_next_run(project, tmp_path):
    code = """
    import os, tempfile, time
    tempfile.mkstemp()
    if not os.path.exists("started"):
        open("started", "w"), time.sleep(600)
    """
    script(project, code)
    (tmp_path / "tmp").mkdir()
    process = project.start("doit", env={"TMPDIR": str(tmp_path / "tmp")})
    wait_until((project / "started").exists)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert list((tmp_path / "tmp").rglob("tmp*"))
    project.doit(env={"TMPDIR": str(tmp_path / "tmp")})
    assert not list((tmp_path / "tmp").iterdir())
