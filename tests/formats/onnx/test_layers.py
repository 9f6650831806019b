"""Layers that need care: computed weights, grouped transposed convolutions, recurrent layers in float16."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

from tests.formats.onnx.models import arrays
from tests.staging import Staged

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
EXPORTERS = ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)]


def stage(root, model, shape, options, **arguments):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.{model.__name__}", **arguments},
        "inputs": {"x": {"shape": ["batch", *shape], "range": [-1, 1]}},
        "artifacts": {"it": {"format": "onnx"} | options},
    }
    return Staged(root, recipe)


def operators(staged):
    return [node.op_type for node in onnx.load(staged.path).graph.node]


class NormedByHand(nn.Conv1d):
    def forward(self, x):
        weight = self.weight / self.weight.square().sum((1, 2), keepdim=True).sqrt()
        return functional.conv1d(x, weight, self.bias * 2)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.hooked = nn.utils.weight_norm(nn.Conv1d(8, 8, 1))
        self.up = parametrizations.weight_norm(nn.ConvTranspose1d(8, 8, 1), dim=None)
        self.spectral = nn.utils.spectral_norm(nn.Conv1d(8, 8, 1))
        self.by_hand = NormedByHand(8, 8, 1)
        self.pruned = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)
        self.stacked = parametrizations.spectral_norm(parametrizations.orthogonal(nn.Linear(8, 8)))
        # Its estimate of the norm is random until it has been trained.
        self.spectral(torch.ones(1, 8, 1))

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return self.by_hand(x)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_computed_weights_are_stored_and_the_model_keeps_its_parts(tmp_path, exporter):
    staged = stage(tmp_path, Normed, [8, 8], {"exporter": exporter})
    model = staged.materials.model()
    assert set(operators(staged)) == {"Conv", "ConvTranspose", "MatMul", "Add"}
    assert len(arrays(staged)) == 12
    assert {"hooked.weight", "up.weight", "spectral.weight", "by_hand.weight"} <= arrays(staged).keys()
    assert staged.check()["outputs"]["error"] < 1e-5
    assert list(model.module.state_dict()) == list(Normed().state_dict()) and model.session.is_pristine()
    assert parametrize.is_parametrized(model.module.up) and model.module.hooked._forward_pre_hooks


def test_folded_weights_are_quantized_and_keep_their_names(tmp_path):
    options = {"quantize": "static", "check": {"tolerance": 0.2}}
    assert stage(tmp_path, Normed, [8, 8], options).details["quantization"]["share"] == 1
    options["keep_dtype"] = ["hooked.weight_v", "up"]
    stored = arrays(stage(tmp_path, Normed, [8, 8], options))
    assert stored["hooked.weight"].dtype == stored["up.weight"].dtype == np.float32


class Gain(nn.Module):
    gain = 1

    def forward(self, weight):
        return weight * self.gain


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = parametrize.register_parametrization(nn.Linear(8, 8), "weight", Gain())
        self.down, self.up = nn.Parameter(torch.randn(8, 1)), nn.Parameter(torch.randn(1, 8))

    def forward(self, x):
        self.linear.parametrizations.weight[0].gain = x.mean()
        return self.linear(x) @ (self.down @ self.up)


def test_a_weight_that_follows_the_input_or_would_grow_stays_computed(tmp_path):
    staged = stage(tmp_path, Modulated, [8], {})
    assert staged.check()["outputs"]["error"] < 1e-5
    assert [array.size for array in arrays(staged).values()].count(64) == 1


class Upsampler(nn.Module):
    def __init__(self, rank, outputs, groups, tied=False):
        super().__init__()
        self.down = getattr(nn, f"Conv{rank}d")(outputs, 8, 4, 2)
        self.up = getattr(nn, f"ConvTranspose{rank}d")(8, outputs, 4, 2, groups=groups)
        self.head = nn.Linear(8, 8)
        if tied:
            self.up.weight = self.down.weight

    def forward(self, x):
        return self.head(self.up(self.down(x).relu()))


@pytest.mark.parametrize(
    ("rank", "outputs", "groups", "tied"),
    [
        (1, 8, 2, False),
        (2, 6, 2, False),
        (2, 8, 8, False),
        (1, 16, 8, False),
        (2, 4, 4, False),
        (1, 4, 1, True),
    ],
)
def test_grouped_transposed_convolutions_in_static_int8(tmp_path, rank, outputs, groups, tied):
    options = {"quantize": "static", "check": {"tolerance": 0.05}}
    arguments = {"rank": rank, "outputs": outputs, "groups": groups, "tied": tied}
    staged = stage(tmp_path, Upsampler, [outputs, *[8] * rank], options, **arguments)
    assert staged.check() and staged.details["quantization"]["share"] == 1
    if groups == 8:
        assert arrays(staged)["up.weight_scale"].shape == (8,)


@pytest.mark.parametrize("options", [{"quantize": "dynamic"}, {"quantize": "int4"}, {"opset": 11}], ids=str)
def test_grouped_transposed_convolutions_in_other_modes(tmp_path, options):
    options = {"quantize": "static", "check": {"tolerance": 0.15}} | options
    stage(tmp_path, Upsampler, [8, 8], options, rank=1, outputs=8, groups=2).check()


JOINS = {
    "cat": lambda a, b: torch.cat([a, b], -1),
    "sum": lambda a, b: a + b,
    "gate": lambda a, b: a * b,
    "first": lambda a, b: a,
}


class TwoRecurrent(nn.Module):
    def __init__(self, kind, join):
        super().__init__()
        self.first, self.second = (getattr(nn, kind)(8, 8, batch_first=True) for _ in range(2))
        self.head = nn.Linear(16 if join == "cat" else 8, 4)
        self.join = join

    def forward(self, x):
        return self.head(JOINS[self.join](self.first(x)[0], self.second(x)[0]))


class CastAfterTranspose(nn.Linear):
    def forward(self, x):
        return super().forward((x * 9).int().transpose(0, 1).float())


@pytest.mark.slow
def test_onnxruntime_loads_products_after_a_transpose_of_the_batch(tmp_path):
    half = {"dtype": "float16", "exporter": "torchscript"}
    artifacts = [
        stage(tmp_path / join, TwoRecurrent, [6, 8], half, kind=kind, join=join)
        for kind, join in zip(["GRU", "LSTM", "RNN", "GRU"], JOINS, strict=True)
    ]
    options = {"exporter": "torchscript"}
    artifacts.append(stage(tmp_path, CastAfterTranspose, [6, 8], options, in_features=8, out_features=4))
    # In another process, since the fault is a crash.
    load = "import sys, onnxruntime; [onnxruntime.InferenceSession(path) for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", load, *(each.path for each in artifacts)], check=True)
    assert all(each.check()["outputs"]["error"] < 1e-2 for each in artifacts)


def test_other_products_are_left_as_they_are(tmp_path):
    staged = stage(tmp_path, Normed, [8, 8], {"dtype": "float16"})
    assert set(operators(staged)) == {"Conv", "ConvTranspose", "MatMul", "Add", "Cast"}
