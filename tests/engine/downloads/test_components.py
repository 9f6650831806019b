"""Of a pipeline's repository, only the chosen weights of the components that it lists are fetched."""

import json

import fsspec
import pytest

from tests.engine.downloads.helpers import weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.layouts import CheckpointLayout
from weightsmith.storage.paths import files_under

STEM = "diffusion_pytorch_model"
INDEX = {
    "unet": ["diffusers", "A"],
    "vae": ["diffusers", "B"],
    "scheduler": ["diffusers", "C"],
    "x": [None, None],
}
PLAIN = {
    "model_index.json": json.dumps(INDEX).encode(),
    f"unet/{STEM}.safetensors": weights(1),
    f"vae/{STEM}.safetensors": weights(2),
}
HALF = {
    f"unet/{STEM}.safetensors.index.fp16.json": json.dumps({"weight_map": {"w": "a.safetensors"}}).encode(),
    "unet/a.safetensors": weights(3),
}
OTHERS = {
    f"unet/{STEM}.bin": b"again",
    f"vae_1_0/{STEM}.safetensors": weights(4),
    "all.safetensors": weights(5),
}


@pytest.mark.parametrize("place", ["hub", "storage"])
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipelines_weights_are_chosen_by_its_index(hub, tmp_path, place, variant):
    files, url = PLAIN | HALF | OTHERS, "hf://org/net"
    if place == "hub":
        hub.push("main", files)
    else:
        url = f"memory://{tmp_path.name}"
        fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{name}": data for name, data in files.items()})
    local = Downloads(tmp_path, "download").locate(url, None, Activity(), CheckpointLayout(variant))
    expected = (PLAIN | HALF).keys() - {f"unet/{STEM}.safetensors"} if variant else PLAIN.keys()
    assert set(files_under(local)) == expected
    tree = open_checkpoint(local, variant=variant).tree
    assert {name: tensor.array()[0] for name, tensor in tree.items()} == {
        "unet.w": 3 if variant else 1,
        "vae.w": 2,
    }
