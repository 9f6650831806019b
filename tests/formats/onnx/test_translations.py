"""Operators whose export must hold at every size. onnxruntime runs each file, and torch is the oracle."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.staging import Staged


@torch.jit.script_if_tracing
def scripted_quotient(x: torch.Tensor) -> torch.Tensor:
    return x + (9 - x.size(2)) // 4


def centre(x):
    """Pads or crops to a height of 9."""
    missing = 9 - x.shape[2]
    return functional.pad(x, [0, 0, missing // 2, missing - missing // 2])


SIZE_ARITHMETIC = {
    "centre": centre,
    "ceiling": lambda x: x - (-x.shape[2] // 4),
    "negative divisor": lambda x: x + x.shape[2] // -3,
    "both signs": lambda x: x + (7 - x.shape[2]) // (2 * x.shape[3] - 13),
    "remainder": lambda x: x + (9 - x.shape[2]) % 4,
}
OTHERS = {
    "scripted": scripted_quotient,
    "shift": lambda x: x + ((9 - x.shape[2]) >> 1),
    "floats": lambda x: (x * 9) // 2,
    "int32": lambda x: (x * 9).int() // 2,
    "dilated": lambda x: functional.conv2d(x, torch.ones(1, 2, 2, 3), padding="same", dilation=3),
}
POOLING = {
    "mean": lambda x: functional.adaptive_avg_pool2d(x, (3, 4)),
    "maximum": lambda x: functional.adaptive_max_pool2d(x, (4, 3)),
    "one axis": lambda x: functional.adaptive_avg_pool2d(x, (None, 1)),
    "1d": lambda x: functional.adaptive_max_pool1d(x[0], 5) + functional.adaptive_avg_pool1d(x[0], 5),
    "3d": lambda x: functional.adaptive_avg_pool3d(x[None], 3),
    "area": lambda x: functional.interpolate(x, scale_factor=1.5, mode="area"),
}
FUNCTIONS = SIZE_ARITHMETIC | OTHERS | POOLING
FUNCTIONS["halves"] = lambda x: x[:, :, : (x.shape[2] + 1) // 2]
FUNCTIONS["pools the centre"] = lambda x: functional.adaptive_avg_pool2d(x[:, :, : -(-x.shape[2] // 3)], 2)


class Applies(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        return FUNCTIONS[self.name](x)


def export(root, name, **options):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.Applies", "name": name},
        "inputs": {"x": {"shape": [1, 2, "height", "width"]}},
        "dims": {"height": 12, "width": 12},
        "artifacts": {"it": {"format": "onnx", "exporter": "torchscript"} | options},
    }
    return Staged(root, recipe).path


def assert_right(path, name, heights=range(1, 20), tolerance=1e-5):
    session = onnxruntime.InferenceSession(path)
    for height in heights:
        x = torch.randn(1, 2, height, 24 - height, generator=torch.Generator().manual_seed(height))
        (found,) = session.run(None, {"x": x.numpy()})
        np.testing.assert_allclose(found, FUNCTIONS[name](x).numpy(), atol=tolerance, strict=True)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", SIZE_ARITHMETIC | OTHERS | POOLING)
def test_torchscript_is_right_at_every_size(tmp_path, name, opset):
    assert_right(export(tmp_path, name, opset=opset), name)


@pytest.mark.parametrize("name", SIZE_ARITHMETIC)
def test_dynamo_rounds_sizes_as_python_does(tmp_path, name):
    assert_right(export(tmp_path, name, exporter="dynamo"), name)


@pytest.mark.parametrize("name", ["centre", "mean", "maximum"])
@pytest.mark.parametrize("options", [{"dynamic": False}, {"dtype": "float16"}, {"simplify": True}])
def test_they_hold_under_other_options(tmp_path, name, options):
    assert_right(export(tmp_path, name, **options), name, heights=[12], tolerance=5e-3)


def test_a_quotient_that_cannot_be_negative_stays_one_division(tmp_path):
    operators = [node.op_type for node in onnx.load(export(tmp_path, "halves")).graph.node]
    assert "Div" in operators and "Less" not in operators


def test_a_fixed_size_stays_known_after_a_negative_quotient(tmp_path):
    path = export(tmp_path, "pools the centre", dynamic=False)
    assert_right(path, "pools the centre", heights=[12])
    assert "AveragePool" in [node.op_type for node in onnx.load(path).graph.node]
