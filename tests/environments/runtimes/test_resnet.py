import os
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.project import Project
from tests.toolchains.pythons import bare_python


@pytest.mark.network
def test_one_recipe_builds_seven_runtimes_and_its_release_is_reproduced(project, tmp_path):
    project.copy_examples("runtimes")
    litert = f"project.toolchains.litert={os.environ['TOOLCHAIN_PYTHON']}"
    run = project.doit("release", "release.version=1", "release.include=[runtimes]", litert)
    assert list(run.outcomes.values()) == ["built"] * 7, run.output
    assert all(project.manifest(task)["checks"]["outputs"]["error"] < 1e-5 for task in run.outcomes)
    assert project.doit("runtimes", litert).outcomes == {}
    shutil.rmtree(project / "artifacts")
    assert list(project.doit("runtimes", litert).outcomes.values()) == ["restored"] * 7

    # From another folder, and with every toolchain in a Python that has no Weightsmith.
    moved = Project(shutil.move(project.root, tmp_path / "elsewhere"))
    other = bare_python(tmp_path / "env", sysconfig.get_path("purelib"), Path(torch.__file__).parents[1])
    others = [f"project.toolchains.{name}={other}" for name in ("openvino", "executorch", "ncnn")]
    assert moved.doit("runtimes", litert, *others).outcomes == {}
    assert "reproduced: 7 identical" in moved.weightsmith("reproduce", "releases/1", litert, *others).output
