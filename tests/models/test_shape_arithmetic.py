"""Expressions in the shapes of inputs and outputs."""

import onnxruntime
import pytest
import torch
from torch import nn

from tests.checks.models import staged
from weightsmith.errors import WeightsmithError

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.mix = nn.Conv2d(3, 4, 4, 4), nn.Conv2d(8, 4, 1)

    def forward(self, frame, state):
        larger = frame.repeat_interleave(2, dim=2)
        return larger, self.mix(torch.cat([self.down(frame), state], 1)).tanh()


def recurrent(root, options, state="h // 4", larger="2 * h", h=16):
    inputs = {
        "frame": {"shape": [1, 3, "h", "w"]},
        "state": {"shape": [1, "8 // 2", state, "w//4"], "fill": 0},
    }
    outputs = {"larger": {"shape": [1, 3, larger, "w"]}, "next": {"feeds": "state"}}
    return staged(root, Net, options, inputs=inputs, dims={"h": h, "w": 16}, outputs=outputs)


@pytest.mark.parametrize(
    ("options", "h"),
    [
        ({"format": "onnx", "exporter": "torchscript"}, 16),
        pytest.param({"format": "onnx", "exporter": "dynamo"}, 4, marks=pytest.mark.slow),
        pytest.param({"format": "pt2"}, 4, marks=pytest.mark.slow),
        pytest.param({"format": "torchscript"}, 16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_file_takes_other_sizes(tmp_path, options, h):
    artifact = recurrent(tmp_path, options, h=h)
    assert not artifact.warnings()
    inputs = {"frame": torch.randn(1, 3, 40, 12), "state": torch.randn(1, 4, 10, 3)}
    if options["format"] == "onnx":
        session = onnxruntime.InferenceSession(artifact.path)
        assert session.get_inputs()[1].shape == session.get_outputs()[1].shape == [1, 4, "h // 4", "w//4"]
        found = map(torch.tensor, session.run(None, {name: each.numpy() for name, each in inputs.items()}))
    elif options["format"] == "pt2":
        found = torch.export.load(artifact.path).module()(*inputs.values())
    else:
        found = torch.jit.load(artifact.path)(*inputs.values())
    torch.testing.assert_close(tuple(found), artifact.materials.model().module(**inputs))


def test_an_expression_is_fixed_with_its_operands(tmp_path):
    artifact = recurrent(tmp_path, {"format": "onnx", "dynamic": ["w"]})
    assert not artifact.warnings()
    session = onnxruntime.InferenceSession(artifact.path)
    shapes = [port.shape for port in (*session.get_inputs(), *session.get_outputs())]
    assert shapes == [[1, 3, 16, "w"], [1, 4, 4, "w//4"], [1, 3, 32, "w"], [1, 4, 4, "w//4"]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"state": "h / 4"}, r"arithmetic takes .* \+ - \* //"),
        ({"state": "height // 4"}, r"the inputs use 'height', which has no size"),
        ({"state": "h - 17"}, r"inputs: 'h - 17' comes to -1"),
        ({"state": "4 // 0"}, r"inputs: .* divides by zero"),
        ({"larger": "3 * h"}, r"outputs.larger.shape is .* returns \[1, 3, 32, 16\]"),
        ({"larger": "h + 16"}, r"outputs.larger.shape is .* at h=32"),
    ],
)
def test_a_wrong_expression_is_refused(tmp_path, keys, message):
    with pytest.raises(WeightsmithError, match=message):
        recurrent(tmp_path, {"format": "onnx"}, **keys).check()
