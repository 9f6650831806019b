"""Whole networks, run from the files alone by a reader that knows nothing of the writer."""

import numpy as np
import pytest
import yaml

from examples.resnet import ResNet
from tests.formats.tkdnn.exporting import Export
from tests.formats.tkdnn.numpy_engine import run_network
from tests.project import REPOSITORY
from tests.staging import Staged


def assert_replays(staged, layers):
    staged.check()
    index, values = run_network(staged.path)
    assert len(list((staged.path / "layers").iterdir())) == layers
    # The engine has no value for a convolution on its own, only for the layer that includes its BatchNorm.
    dumps = [dump for dump in index["debug"] if not dump["fused_into"]]
    assert len(index["debug"]) - len(dumps) == layers - 1
    for dump in dumps:
        expected = np.fromfile(staged.path / dump["file"], "<f4").reshape(dump["shape"])
        np.testing.assert_allclose(values[dump["value"]], expected, atol=1e-3, err_msg=dump["file"])
    model = staged.materials.model()
    (logits,) = model.reference(model.example()).values()
    assert logits.std() > 0.1
    np.testing.assert_allclose(values[index["outputs"][0]["value"]], logits.numpy(), atol=1e-3)


def test_a_resnet_101(tmp_path):
    assert_replays(Export(tmp_path, ResNet(101, 10, width=4), (1, 3, 64, 64)), layers=105)


@pytest.mark.network
def test_the_pretrained_resnet_18(tmp_path):
    from huggingface_hub import hf_hub_download

    recipe = yaml.safe_load((REPOSITORY / "recipes/resnet18.yaml").read_text())
    repository, _, rest = recipe["source"]["path"].removeprefix("hf://").partition("@")
    revision, file = rest.split("/")
    del recipe["defaults"]
    recipe["source"] = {"path": hf_hub_download(repository, file, revision=revision)}
    recipe["artifacts"] = {"tkdnn": {"format": "tkdnn"}}
    assert_replays(Staged(tmp_path, recipe), layers=21)
