"""bins and tkdnn as a user builds and compares them."""

import json
import shutil

import numpy as np
import pytest

from tests.formats.tkdnn.numpy_engine import run_network
from tests.project import Project

RECIPE = """
source: model
model: {_target_: examples.resnet.ResNet, depth: 18, num_classes: 4, width: 4}
inputs:
  image: {shape: [batch, 3, 32, 32]}
artifacts:
  bins: {format: bins}
  tkdnn: {format: tkdnn, from: bins}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"))
    project.copy_examples()
    project.recipe("net", RECIPE)
    assert project.doit(env={"PYTHONHASHSEED": "1"}).outcomes == {"net:bins": "built", "net:tkdnn": "built"}
    return project


def test_an_engines_wrong_layer_is_found(built, project):
    ours, theirs = built / "artifacts/net/tkdnn", project / "engine"

    def run_engine(folder):
        theirs.mkdir(exist_ok=True)
        for name, value in run_network(folder)[1].items():
            value.astype("<f4").tofile(theirs / f"{name}.bin")

    run_engine(ours)
    assert (
        "all within 0.0001" in project.weightsmith("diff", ours / "debug", theirs, "--tolerance=1e-4").output
    )

    port = shutil.copytree(ours, project / "port")
    shifted = port / "layers/layer2-1-conv1.bin"
    np.roll(np.fromfile(shifted, "<f4"), -1).tofile(shifted)
    run_engine(port)
    run = project.weightsmith("diff", theirs, ours / "debug", "--json", ok=False)
    assert (run.code, json.loads(run.output)["first"]["module"]) == (1, "layer2.1.bn1")


def test_only_activations_depend_on_the_cpu(built, project):
    project.copy_examples()
    # The constructor's random numbers depend on the CPU too, so the second build starts from the first's.
    shutil.copytree(built / "artifacts/net/bins", project / "weights")
    project.recipe("net", RECIPE.replace("source: model", "source: {path: weights}"))
    old_cpu = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "PYTHONHASHSEED": "2"}
    project.doit(env=old_cpu)
    first, second = built.artifacts(), project.artifacts()
    assert second.keys() == first.keys()
    changed = [name for name in first if first[name] != second[name] and "manifest" not in name]
    assert all(name.startswith("net/tkdnn/debug/") for name in changed)
    assert project.manifest("net:tkdnn")["details"]["computed_with"] == {"threads": 1, "cpu": "DEFAULT"}
