"""Models that draw random numbers: the file draws its own, and is checked with the model's."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional

from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError


def durations(y):
    """As in VITS: one draw decides the size of the next."""
    length = (y + torch.randn_like(y)).abs().ceil().sum(1).max().long()
    frames = torch.arange(length).float()[None] * y[:, :1]
    return (frames + 5 * torch.randn_like(frames)).mean(1, keepdim=True) + y


def unused(y):
    torch.poisson(y.abs())
    return y if np.random.rand() < 2 and torch.rand([]) < 2 else -y


@torch.jit.script_if_tracing
def diffuses(y: torch.Tensor) -> torch.Tensor:
    for _ in range(y.size(0)):
        if bool(y.sum() > 0):
            y = y * 0.5 - torch.rand_like(y)
        y = y + torch.randn_like(y)
    return y


DRAWS = {
    "plain": lambda y: y + torch.randn_like(y),
    "faint": lambda y: y + 0.003 * torch.randn_like(y),
    "continuous": lambda y: (
        y * torch.rand(8) + torch.randn_like(y) - torch.randn(y.shape) * torch.rand_like(y.T).T
        + torch.normal(y, y.abs()) + torch.normal(1.0, 2.0, (8,)) + torch.empty_like(y).uniform_(-1, 2)
        + functional.gumbel_softmax(y) + distributions.Normal(y, 2.0).rsample()
        + torch.randn(8) * torch.randn(8)
    ),
    "discrete": lambda y: (
        torch.bernoulli(y.sigmoid()) + torch.randint(-3, 5, y.shape) + torch.randint_like(y, 4)
        + functional.dropout(y, 0.3) + functional.dropout1d(y[None], 0.5)[0]
        + torch.multinomial(y.softmax(1), 3, True).sum(1, keepdim=True)
        + distributions.Categorical(logits=y).sample()[:, None]
    ),
    "durations": durations,
    "diffuses": diffuses,
    "after_unused": lambda y: unused(y) + torch.randn_like(y),
    "unused": unused,
    "times_zero": lambda y: y + 0 * torch.randn_like(y) + 0 * float(np.random.rand()),
    "own_seed": lambda y: y + float(np.random.RandomState(0).rand()),
    "poisson": lambda y: torch.poisson(y.abs()),
    "numpy": lambda y: y + float(np.random.rand()),
    "numpy_generator": lambda y: y + float(np.random.default_rng().random()),
    "python": lambda y: y if random.random() < 0.5 else -y,
    "rare_python": lambda y: -y if random.random() < 0.001 else y,
    "rare_numpy": lambda y: -y if np.random.uniform() > 0.999 else y,
    "rare_torch": lambda y: -y if torch.rand(()) < 0.01 else y,
    "rare_in_place": lambda y: -y if torch.empty(1).uniform_().item() > 0.99 else y,
    "rejecting": lambda y: y + 0 * (random.randint(0, 9) + np.random.randn() + np.random.exponential()),
    "item": lambda y: y + torch.rand(1).item(),
    "generator": lambda y: y + torch.randn(8, generator=torch.Generator().manual_seed(1)),
}  # fmt: skip


class Sampler(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, y):
        return DRAWS[self.draw](y)


def noisy(draw):
    return nn.Sequential(nn.Linear(8, 8), Sampler(draw))


def staged(root, draw, variant=None, **options):
    artifacts = {"onnx": {"format": "onnx", "exporter": "torchscript", **options}}
    if variant:
        artifacts["variant"] = {"format": "onnx", "from": "onnx", **variant}
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.noisy", "draw": draw},
        "inputs": {"x": {"shape": ["batch", 8], "range": [-1, 1]}},
        "dims": {"batch": 3},
        "artifacts": artifacts,
    }
    return Staged(root, recipe, list(artifacts)[-1])


def draws_anew(path):
    session = onnxruntime.InferenceSession(path)
    first, second = (session.run(None, {"x": np.ones((5, 8), np.float32)})[0] for _ in range(2))
    return not np.array_equal(first, second) and b"seed" not in path.read_bytes()


@pytest.mark.parametrize(
    ("draw", "exporter"),
    [
        *((draw, exporter) for draw in ("continuous", "discrete") for exporter in ("torchscript", "dynamo")),
        *((draw, "auto") for draw in ("durations", "diffuses", "after_unused")),
    ],
)
def test_the_file_draws_its_own_numbers_and_is_exact_with_the_models(tmp_path, draw, exporter):
    artifact = staged(tmp_path, draw, exporter=exporter)
    results = artifact.check()
    assert results["outputs"]["error"] < 1e-5 and results["noise"]["operators"]
    assert draws_anew(artifact.path) and not artifact.details["rejected"]


LOSSY = {"check": {"tolerance": 0.1}}


@pytest.mark.parametrize(
    ("draw", "variant"),
    [
        ("continuous", {"dtype": "float16"}),
        ("discrete", {"dtype": "float16"}),
        ("diffuses", {"dtype": "float16"}),
        ("continuous", {"simplify": True}),
        ("continuous", {"quantize": "dynamic"} | LOSSY),
        ("continuous", {"quantize": "static"} | LOSSY),
    ],
)
def test_variants_keep_the_random_operators_and_their_bytes(tmp_path, draw, variant):
    artifact = staged(tmp_path / "a", draw, variant)
    assert artifact.check()["noise"] and draws_anew(artifact.path)
    if variant.get("quantize") == "static":
        assert artifact.path.read_bytes() == staged(tmp_path / "b", draw, variant).path.read_bytes()


def freeze(node):
    torch.manual_seed(0)
    value = onnx.numpy_helper.from_array(torch.randn(3, 8).numpy())
    node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=value))


def with_attribute(name, value):
    return lambda node: node.attribute.append(onnx.helper.make_attribute(name, value))


@pytest.mark.parametrize(
    ("draw", "options", "damage", "words"),
    [
        ("plain", {}, freeze, "frozen, missing or scaled.*randn_like.*module '1'"),
        ("plain", {}, with_attribute("seed", 1.0), "has a seed"),
        ("plain", {}, with_attribute("scale", 1.01), "relative L2"),
        ("plain", {}, lambda node: setattr(node, "op_type", "RandomUniformLike"), "relative L2"),
        ("plain", {"quantize": "dynamic", "check": {"tolerance": 2}}, with_attribute("scale", 2.0), "scaled"),
        ("faint", {"dtype": "float16"}, with_attribute("scale", 1e-9), "missing"),
    ],
)
def test_a_wrong_random_operator_fails(tmp_path, draw, options, damage, words):
    artifact = staged(tmp_path, draw, dynamic=False, **options)
    model = onnx.load(artifact.path)
    damage(next(node for node in model.graph.node if node.op_type == "RandomNormalLike"))
    onnx.save(model, artifact.path)
    with pytest.raises(CheckError, match=words):
        artifact.check()


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        ("poisson", "`poisson`, which a file of format onnx"),
        ("numpy", "numpy.random"),
        ("numpy_generator", "numpy.random"),
        ("python", "Python's `random`"),
        ("rare_python", "Python's `random`"),
        ("rare_numpy", "numpy.random"),
        ("rare_torch", "`rand`, and turns them into a Python value"),
        ("rare_in_place", "`uniform`, and turns them into a Python value"),
        ("item", "`rand`, and turns them into a Python value"),
        ("generator", "a generator of its own"),
    ],
)
def test_a_draw_that_no_file_can_hold_is_refused_before_the_export(tmp_path, monkeypatch, draw, words):
    monkeypatch.delattr(torch.onnx, "export")
    with pytest.raises(WeightsmithError, match=rf"module '1' \(Sampler\) draws .*{words}"):
        staged(tmp_path, draw)


def test_another_runtime_has_to_say_that_it_keeps_random_operators(tmp_path, monkeypatch):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.noisy", "draw": "poisson"},
        "inputs": {"x": {"shape": [3, 8]}},
        "artifacts": {"it": {"format": "torchscript"}},
    }
    artifact = Staged(tmp_path, recipe)
    assert artifact.check()["noise"]["operators"] == ["poisson"]
    monkeypatch.delattr(type(artifact.format), "keeps_noise")
    with pytest.raises(WeightsmithError, match="`poisson`, which a file of format torchscript"):
        Staged(tmp_path, recipe)


@pytest.mark.parametrize("draw", ["unused", "times_zero", "own_seed", "rejecting"])
def test_a_draw_without_an_effect_needs_nothing(tmp_path, draw):
    assert "noise" not in staged(tmp_path, draw).check()
