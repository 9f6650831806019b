"""Models in the channels-last layout, whose tensors are not in the order of their axes."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.staging import Staged
from weightsmith.formats.onnx import files

LAYOUTS = {2: torch.channels_last, 3: torch.channels_last_3d}


class Net(nn.Module):
    def __init__(self, rank=2):
        super().__init__()
        convolution = getattr(nn, f"Conv{rank}d")
        # The second weight is large enough to be streamed.
        self.body = nn.Sequential(convolution(3, 48, 1), nn.ReLU(), convolution(48, 48, 3))
        self.layout = LAYOUTS[rank]
        self.to(memory_format=self.layout)

    def forward(self, x):
        if self.layout == torch.channels_last_3d:
            return self.body(x.contiguous(memory_format=self.layout))
        # This view is possible only in that layout.
        return self.body(x).movedim(1, -1).view(-1, 48)


def stage(root, options, rank=2):
    model = Net(rank)
    torch.save(model.state_dict(), root / "last.pt")
    recipe = {
        "source": {"path": "last.pt"},
        "model": {"_target_": f"{__name__}.Net", "rank": rank},
        "inputs": {"x": {"shape": ["batch", 3, *[4] * rank]}},
        "artifacts": {"it": options},
    }
    return Staged(root, recipe), model


@pytest.mark.parametrize(("rank", "largest_file"), [(2, files.LARGEST_FILE), (3, 1000)])
@pytest.mark.parametrize("exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)])
def test_onnx(tmp_path, monkeypatch, exporter, rank, largest_file):
    monkeypatch.setattr(files, "LARGEST_FILE", largest_file)
    staged, model = stage(tmp_path, {"format": "onnx", "exporter": exporter}, rank)
    x = torch.randn(2, 3, *[4] * rank)
    (found,) = onnxruntime.InferenceSession(staged.path).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "name", ["torch", "safetensors", "bins", "torchscript", pytest.param("pt2", marks=pytest.mark.slow)]
)
def test_other_formats_in_float16(tmp_path, name):
    staged, _ = stage(tmp_path, {"format": name, "dtype": "float16"})
    assert staged.check()["outputs"]["error"] < 2e-3
