import pytest

from tests.checkpoint_files import LAYERS_CODE, MODEL_CODE, MODEL_KEYS, save_checkpoint

WEIGHTS_ARTIFACTS = {
    "half": {"format": "torch", "dtype": "float16"},
    "body": {"format": "safetensors", "keep": ["body.*"]},
    "bins": {"format": "bins", "from": "half"},
}


@pytest.fixture
def weights_project(project):
    """The recipe `net`, with no model: half, body (one layer of two), and bins made from half."""
    save_checkpoint(project / "net.ckpt")
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": WEIGHTS_ARTIFACTS})
    return project


@pytest.fixture
def model_project(project):
    """The recipe `net`, whose model in net.py imports layers.py, with the artifacts half and full."""
    save_checkpoint(project / "net.ckpt")
    project.write("net.py", MODEL_CODE)
    project.write("layers.py", LAYERS_CODE)
    artifacts = {"half": WEIGHTS_ARTIFACTS["half"], "full": {"format": "torch"}}
    project.recipe("net", {"source": {"path": "net.ckpt"}, **MODEL_KEYS, "artifacts": artifacts})
    return project
