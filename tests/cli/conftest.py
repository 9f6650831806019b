import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.project import Project

# It is only composed, so its model need not exist.
GRAPH = """
default: false
source: {path: net.safetensors}
model: {_target_: models.make, width: 32}
inputs: {x: {shape: [batch, 32]}}
dims: {batch: 2}
artifacts:
  graph: {format: onnx, dtype: float16}
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A project as `init` makes it, with the recipes net (stripped, half, safetensors) and mlp (graph)."""
    project = Project(tmp_path_factory.mktemp("small"))
    save_file({"weight": np.linspace(0, 1, 64, dtype="f4").reshape(8, 8)}, project / "net.safetensors")
    project.weightsmith("init", "net.safetensors")
    project.recipe("mlp", GRAPH)
    return project
