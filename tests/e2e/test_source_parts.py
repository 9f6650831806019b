"""A source of several parts, through real builds, the cache and a release."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint_files import LAYERS_CODE, MODEL_CODE, MODEL_KEYS, save_checkpoint, state_dict
from tests.project import Project


@pytest.mark.slow
def test_every_part_of_a_source_is_followed_and_released(tmp_path):
    project, built = Project(tmp_path), {"net:merged": "built"}
    project.write("net.py", MODEL_CODE)
    project.write("layers.py", LAYERS_CODE)
    for epoch in (1, 2):
        save_checkpoint(project / f"runs/epoch_{epoch}.pt", body=epoch)
    project.write("tuned/adapter_config.json", json.dumps({"r": 1, "lora_alpha": 1}))
    pair = {"body.lora_A.weight": torch.ones(1, 4), "body.lora_B.weight": torch.ones(6, 1)}
    save_file(pair, project / "tuned/adapter_model.safetensors")
    source = {"average": ["runs/epoch_*.pt"], "lora": "tuned"}
    recipe = {"source": source, "artifacts": {"merged": {"format": "safetensors"}}}
    project.recipe("net", recipe)

    def assert_holds(epochs, added):
        mean = torch.stack([state_dict(epoch)["body.weight"] for epoch in epochs]).mean(0)
        found = load_file(project / "artifacts/net/merged.safetensors")["body.weight"]
        torch.testing.assert_close(found, mean + added)

    assert project.doit().outcomes == built
    save_checkpoint(project / "runs/epoch_1.pt", body=1, optimizer=5)
    assert project.doit().outcomes == {}
    save_checkpoint(project / "runs/epoch_3.pt", body=3)
    assert project.doit().outcomes == built
    assert_holds((1, 2, 3), 1)
    (project / "runs/epoch_3.pt").unlink()
    assert project.doit().outcomes == {"net:merged": "restored"}
    project.write("tuned/adapter_config.json", json.dumps({"r": 1, "lora_alpha": 3}))
    assert project.doit().outcomes == built
    assert_holds((1, 2), 3)

    # With a model, a worker opens the parts too.
    project.recipe("net", recipe | MODEL_KEYS)
    project.doit("release", "release.version=1")
    [release] = (project / "releases").glob("*/")
    project.weightsmith("reproduce", release)
    save_checkpoint(project / "runs/epoch_1.pt", body=9)
    assert "runs/epoch_1.pt" in project.weightsmith("reproduce", release, ok=False).output
