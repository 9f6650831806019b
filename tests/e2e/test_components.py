"""Each component of a pipeline is stale by itself, through real `doit` runs."""

import shutil

import pytest

from tests.kinds import pipelines
from tests.project import Project

pytestmark = pytest.mark.slow
ARTIFACTS = {
    "half": {"format": "native", "dtype": "float16"},
    "onnx": {"format": "onnx", "graphs": ["text_encoder", "vae_encoder"]},
}


def test_a_new_component_leaves_the_others_in_place_and_gives_the_bytes_of_a_fresh_build(
    project, tmp_path_factory
):
    pipelines.stable_diffusion().save_pretrained(project / "sd")
    project.recipe("sd", {"source": {"path": "sd"}, "kind": "diffusers", "artifacts": ARTIFACTS})
    project.doit()
    before = project.written()

    # Its configuration changes too. A published file that was edited must not be kept.
    pipelines.vae(layers_per_block=2).save_pretrained(project / "sd/vae")
    (project / "artifacts/sd/half/unet/diffusion_pytorch_model.safetensors").write_bytes(b"edited")
    output = project.doit().output
    assert output.count("; kept text_encoder)") == 2
    changed = {name for name, stamp in project.written().items() if before[name] != stamp}
    assert {name.split("/")[2] for name in changed if "manifest" not in name} == {
        "unet", "vae", "vae_encoder", "vae_decoder",
    }  # fmt: skip
    assert not project.doit().outcomes

    fresh = Project(tmp_path_factory.mktemp("fresh"))
    for folder in ("sd", "recipes"):
        shutil.copytree(project / folder, fresh / folder)
    fresh.doit()
    assert fresh.artifacts() == project.artifacts()
