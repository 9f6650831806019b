"""When a tool fails, the message is whole, names the module, and gives a remedy that helps."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.staging import Staged
from weightsmith.errors import WeightsmithError

STEPS = {
    "nothing": lambda x: x,
    "newer operator": torch.tril,
    "no operator": lambda x: torch.linalg.eigvalsh(x @ x.transpose(1, 2)),
    "branch": lambda x: x.sinh() if x.abs().sum() > 0 else x,
    "fixed size": lambda x: x.unfold(0, 1, 1),
    "branch on a size": lambda x: x if len(x) == 1 else -x,
    "float64": lambda x: functional.conv1d(x.double(), torch.ones(1, 2, 1).double()),
    "infinite": lambda x: functional.conv1d(x / 0, torch.ones(1, 2, 1)).nan_to_num(0, 0, 0),
    "complex": lambda x: torch.complex(x, x),
}


class Step(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        return STEPS[self.name](x)


class Net(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first = nn.Conv1d(2, 2, 1)
        self.body = nn.Sequential(nn.Tanh(), Step(step))

    def forward(self, x):
        return self.body(self.first(x))


def build(root, step, **options):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.Net", "step": step},
        "inputs": {"x": {"shape": ["batch", 2, 4], "range": [0, 1]}},
        "artifacts": {"it": {"format": "onnx", "exporter": "torchscript"} | options},
    }
    Staged(root, recipe).check()


def failure(root, step, **options):
    with pytest.raises(WeightsmithError) as caught:
        build(root, step, **options)
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "options", "remedy"),
    [("newer operator", {"opset": 11}, "`opset: 18`"), ("fixed size", {}, "`exporter: dynamo`")],
)
def test_the_key_that_is_named_has_been_tried(tmp_path, step, options, remedy):
    _, cause, advice = failure(tmp_path, step, **options).splitlines()
    assert "in module 'body.1' (Step)" in cause and cause.endswith(".") and "scope" not in cause
    assert advice == f"  With {remedy}, the export is right."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "remedy"),
    [("no operator", "other operators"), ("branch", "torch.where"), ("complex", "view_as_real")],
)
def test_no_key_is_named_if_none_helps(tmp_path, step, remedy):
    message = failure(tmp_path, step, exporter="auto", opset=20, dynamic=step == "no operator")
    assert message.count("in module 'body.1' (Step)") == (1 if step == "complex" else 2)
    assert remedy in message and "dynamic" not in message


@pytest.mark.slow
def test_fixed_sizes_are_advised_where_they_help(tmp_path):
    options = {"quantize": "dynamic", "opset": 20, "exporter": "auto", "check": {"tolerance": 9}}
    assert "With `dynamic: false`, the export is right." in failure(tmp_path, "branch on a size", **options)


def test_an_operator_that_onnxruntime_lacks(tmp_path):
    message = failure(tmp_path, "float64")
    assert "can't load it, in module 'body.1'" in message and "compute it in float32" in message


def test_the_layer_on_which_the_quantizer_fails(tmp_path):
    options = {"quantize": "static", "check": {"tolerance": 1}}
    message = failure(tmp_path, "infinite", **options)
    assert "a Conv in module 'body.1': it meets an infinity" in message and "Add 'body.1' to keep" in message
    build(tmp_path, "infinite", keep_dtype=["body.1"], **options)


def test_the_layer_on_which_the_simplifier_fails(tmp_path, monkeypatch):
    def slim(model):
        for node in model.graph.node:
            if node.op_type == "Tanh":
                raise ValueError("no pattern\nfits")

    monkeypatch.setattr("onnxslim.slim", slim)
    message = failure(tmp_path, "nothing", simplify=True)
    assert "fails in module 'body.0': ValueError: no pattern fits. Remove `simplify`" in message
