"""Inputs that lie outside the project or among its outputs, and recipes that affect each other."""

import os
import shutil
import sys

import pytest

from tests.checkpoint_files import LAYERS_CODE, MODEL_KEYS, save_checkpoint
from tests.project import Project

SOURCE = {"source": {"path": "net.ckpt"}}
HALF = {"half": {"format": "torch", "dtype": "float16"}}


def command(code, file, **keys):
    return {"format": "command", "file": file, "run": [sys.executable, "-c", code, "{output}"], **keys}


def test_a_copy_of_the_project_watches_its_own_neighbours(model_project, tmp_path):
    first = Project(tmp_path / "first/project")
    shutil.copytree(model_project.root, tmp_path / "first/src")
    first.write("conf/config.yaml", "project: {code: [../src]}")
    first.recipe(
        "code", {"source": {"path": "../src/net.ckpt"}, "model": MODEL_KEYS["model"], "artifacts": HALF}
    )
    first.recipe("data", {"source": {"path": "../net.ckpt"}, "artifacts": HALF})
    save_checkpoint(tmp_path / "first/net.ckpt")
    first.doit()
    assert first.manifest("code:half")["checks"]["fits_model"] == {"tensors": 4}

    shutil.copytree(tmp_path / "first/src", tmp_path / "second/src")
    second = Project(first.root.rename(tmp_path / "second/project"))
    second.write("../src/layers.py", LAYERS_CODE + "# changed\n")
    save_checkpoint(tmp_path / "second/net.ckpt", head=1)
    output = second.weightsmith("status").output
    assert "../src/layers.py changed" in output and "2 of 4 tensors changed" in output


@pytest.mark.slow
def test_calibration_code_beside_the_model_decides_the_bytes(model_project):
    project = model_project
    project.append("net.py", "\ndef samples():\n    return torch.randn(8, 4) * 1\n")
    int8 = {"format": "onnx", "from": "onnx", "quantize": "static", "check": {"tolerance": 1}}
    artifacts = {
        "onnx": {"format": "onnx"},
        "int8": int8 | {"calibration": {"x": {"_target_": "net.samples"}}},
    }
    project.recipe("net", {**SOURCE, **MODEL_KEYS, "artifacts": artifacts})
    project.doit()
    before = project.artifacts()["net/int8.onnx"]
    project.write("net.py", (project / "net.py").read_text().replace("* 1\n", "* 3\n"))
    project.doit()
    assert project.artifacts()["net/int8.onnx"] != before


def test_a_program_is_looked_for_again_when_path_changes(weights_project):
    project = weights_project
    tool = {"format": "command", "file": "out", "run": ["mytool", "{output}"]}
    project.recipe("net", {**SOURCE, "deps": ["notes.txt"], "artifacts": {"tool": tool}})
    project.write("notes.txt", "a")
    for version in ("v1", "v2"):
        project.write(f"{version}/mytool", f'#!/bin/sh\necho {version} > "$1"\n').chmod(0o755)
        env = {"PATH": f"{project / version}{os.pathsep}{os.environ['PATH']}"}
        project.doit(env=env)
        assert project.artifacts()["net/out"] == f"{version}\n".encode()
    project.write("notes.txt", "b")
    assert "notes.txt changed" in project.doit(env=env).output


def test_globs_keep_out_of_our_output_unless_they_name_it(project):
    save_checkpoint(project / "runs/a.pt")
    family = {"foreach": {"run": {"glob": "**/*.pt"}}, "source": {"path": "${each.run}"}, "artifacts": HALF}
    project.recipe("z", family)
    pack = command("import sys; open(sys.argv[1], 'w').write('x')", "pack", deps=["artifacts/z-*/*.pt"])
    project.recipe("a", {"source": {"path": "runs/a.pt"}, "artifacts": {"pack": pack}})
    assert list(project.doit("a").outcomes) == ["z-runs-a:half", "a:pack"]
    assert project.doit().outcomes == {}
    (project / "runs/a.pt").rename(project / "runs/b.pt")
    project.doit("clean", "z")
    assert sorted(project.artifacts()) == ["a/pack", "a/pack.manifest.json"]


def test_artifacts_never_take_each_others_side_files_or_anothers_source(weights_project):
    project = weights_project
    code = "import sys\nfor p in sys.argv[1], sys.argv[1][:-5] + 'log': open(p, 'w').write('x')"
    project.recipe("two", {**SOURCE, "artifacts": {name: command(code, f"{name}.bin") for name in "ab"}})
    assert "it and 'a' would both write log" in project.doit("two", ok=False).output
    assert sorted(project.artifacts()) == ["two/a.bin", "two/a.manifest.json", "two/log"]

    precious = save_checkpoint(project / "artifacts/net/bins/precious.ckpt")
    project.recipe("other", {"source": {"path": "artifacts/net/bins/precious.ckpt"}, "artifacts": HALF})
    project.doit("net", "other")
    assert precious.exists()


def test_what_is_not_asked_for_does_not_break_a_build(weights_project):
    project = weights_project
    project.recipe("later", {"default": False, "source": {"path": "???"}, "artifacts": HALF})
    tasks = """
    from doit import get_var
    JOBS = int(get_var("jobs", "2"))

    def task_publish():
        return {"task_dep": ["release"], "file_dep": ["artifacts/net"], "actions": ["true"]}
    """
    project.append("dodo.py", tasks)
    assert len(project.doit("net").outcomes) == 3
    assert "0 of 3 stale" in project.weightsmith("status").output
    assert "a release needs a version" in project.doit("publish", ok=False).output
    assert "warning: recipes/later.yaml: source.path" in project.doit("list").output
    assert project.doit("later", "later.source.path=net.ckpt").outcomes == {"later:half": "restored"}


def test_a_users_task_gets_the_current_digest_from_an_older_database(weights_project):
    project = weights_project
    task = """
    def task_show():
        action = "echo %(digest)s >> digests"
        return {"getargs": {"digest": ("net:half", "digest")}, "actions": [action], "uptodate": [False]}
    """
    project.append("dodo.py", task)
    project.doit()
    database = (project / ".weightsmith/doit.json").read_text()
    save_checkpoint(project / "net.ckpt", body=1)
    project.doit()
    project.write(".weightsmith/doit.json", database)
    project.doit()
    first, second, third = (project / "digests").read_text().split()
    assert first != second == third
