"""What doit's users expect of `forget` and `always`, and of a project that they can't write to."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.checkpoint_files import save_checkpoint
from tests.project import Run

ALL_BUILT = dict.fromkeys(["net:half", "net:body", "net:bins"], "built")


@pytest.mark.slow
def test_a_forgotten_task_is_built_once_more(weights_project):
    project = weights_project
    project.doit()
    project.doit("forget", "net:half")
    assert "forget" in project.weightsmith("status", ok=None).output
    assert project.doit().outcomes == {"net:half": "built"}
    assert project.doit().outcomes == {}
    for arguments in (["forget"], ["forget", "--all"], ["clean", "--forget"]):
        project.doit(*arguments)
        assert project.doit().outcomes == ALL_BUILT, arguments


def test_forgetting_a_family_forgets_its_members(weights_project):
    project = weights_project
    project.append("recipes/net.yaml", "foreach: {size: [s, m]}\n")
    project.doit()
    project.doit("forget", "net:body")
    assert project.doit().outcomes == {"net-s:body": "built", "net-m:body": "built"}


def test_always_is_read_wherever_doit_reads_it(weights_project):
    project = weights_project
    project.doit()
    project.write("pyproject.toml", "[tool.doit]\nalways = true\n")
    assert project.doit().outcomes == ALL_BUILT
    project.write("pyproject.toml", "")
    project.write("doit.cfg", "[GLOBAL]\nalways = no\n[run]\nalways = yes\n")
    assert project.doit().outcomes == ALL_BUILT
    project.append("dodo.py", "DOIT_CONFIG['always'] = False\n")
    assert project.doit().outcomes == {}


def doit_that_heeds_permissions(project):
    command = [sys.executable, "-m", "doit", "--continue"]
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root can write anywhere")
        command = ["setpriv", "--bounding-set=-dac_override", *command]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    return Run(done.returncode, done.stdout + done.stderr)


@pytest.mark.parametrize("folder", [".", "artifacts"])
def test_a_read_only_project_fails_only_where_there_is_work(weights_project, folder):
    project = weights_project
    project.append("dodo.py", "def task_mine(): return {'actions': ['touch x'], 'file_dep': ['dodo.py']}\n")
    project.doit()
    subprocess.run(["chmod", "-R", "a-w", project / folder], check=True)
    try:
        run = doit_that_heeds_permissions(project)
        assert (run.code, "3 up to date" in run.output, "-- mine" in run.output) == (0, True, True), (
            run.output
        )
        (project / "net.ckpt").chmod(0o644)
        save_checkpoint(project / "net.ckpt", head=1)
        run = doit_that_heeds_permissions(project)
    finally:
        subprocess.run(["chmod", "-R", "u+w", project.root], check=True)
    assert run.code and run.outcomes == {"net:half": "failed"}
    assert "it is stale (2 of 4 tensors changed), and " in run.output and "can't be written to" in run.output
