"""float16 as it really runs. The oracles are onnx's ReferenceEvaluator, and torch in half."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional

from tests.staging import Staged
from weightsmith.errors import CheckError
from weightsmith.formats.onnx.float16.convert import convert_to_float16, prepare_for_float16
from weightsmith.formats.onnx.float16.keep_float32 import Float32Needs
from weightsmith.formats.onnx.options import OnnxOptions


def rms(h):
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)


def attends(h, fill=None):
    scores = h[:, :, None] * h[:, None] / 1e3
    hidden = torch.ones(16, 16, dtype=torch.bool).triu(1)
    return (scores + torch.zeros_like(scores).masked_fill(hidden, fill or torch.finfo(h.dtype).min)).softmax(
        -1
    )[:, 9]


def pads(h):
    """A harmless overflow, beside a row that is all padding and so keeps only its mask's last digits."""
    row = (h.tanh() * 9 + torch.full_like(h, torch.finfo(h.dtype).min)).softmax(-1)
    return row + h.pow(3).tanh()


@torch.jit.script_if_tracing
def in_a_branch(h: torch.Tensor) -> torch.Tensor:
    if bool(h.max() > -1e3):
        h = h * torch.rsqrt((h * h).mean(-1, keepdim=True))
    return h


@torch.jit.script_if_tracing
def in_a_loop(h: torch.Tensor) -> torch.Tensor:
    total = h * 0
    for _ in range(h.size(0)):
        total = total + h * h
    return h / total.max().sqrt()


@torch.jit.script_if_tracing
def resizes(h: torch.Tensor) -> torch.Tensor:
    if bool(h.max() > -1e3):
        h = functional.interpolate(h[:, None], scale_factor=2.0)[:, 0, :16].cumsum(1)
    return h


def normalises_tiny(h):
    h = h * 1e-4
    return h / torch.sqrt((h * h).mean(-1, keepdim=True) + 1e-12)


def adds_up(h):
    """Nothing is out of range, but each sum loses most of `h`."""
    return (h + 3000 + h) - 3000


@torch.jit.script_if_tracing
def adds_up_in_a_loop(h: torch.Tensor) -> torch.Tensor:
    total = h * 0 + 3000
    for _ in range(h.size(0)):
        if bool(h.max() > -1e3):
            total = total + h
    return total - 3000


def draws(h):
    return h + torch.randn_like(h)


MIDDLES = {
    "normalises_tiny": normalises_tiny,
    "scales_down": lambda h: (h * 2000 * 1e-7) * 2000,
    "adds_up": adds_up,
    "adds_up_in_a_loop": adds_up_in_a_loop,
    "draws": draws,
    "draws_and_adds_up": lambda h: adds_up(draws(h)),
    "plain": lambda h: h.relu(),
    "squares": rms,
    "casts_up": lambda h: rms(h.float()).to(h.dtype),
    "casts_softmax": lambda h: h.softmax(-1, dtype=torch.float32).type_as(h) * 3,
    "casts_nothing": lambda h: h.to(h.dtype).tanh(),
    "normalises": lambda h: functional.layer_norm(h, [16]),
    "attends": attends,
    "pads": pads,
    "fills": lambda h: attends(h, -1e9),
    "saturates": lambda h: 1 / (1 + h.exp()),
    "in_a_branch": in_a_branch,
    "in_a_loop": in_a_loop,
    "resizes": resizes,
}


class Middle(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, h):
        return MIDDLES[self.name](h)


def net(middle, bias):
    model = nn.Sequential(nn.Linear(8, 16), Middle(middle), nn.Linear(16, 4))
    model[0].bias.data[3] = bias
    return model


def staged(root, middle, bias=800.0, x=None, **artifacts):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.net", "middle": middle, "bias": bias},
        "inputs": {"x": {"shape": ["batch", 8], **(x or {})}},
        "dims": {"batch": 4},
        "artifacts": artifacts,
    }
    return Staged(root, recipe, list(artifacts)[-1])


HALF = {"format": "onnx", "dtype": "float16"}
X = torch.linspace(-2, 2, 32).reshape(4, 8)


def true_error(artifact, x=X):
    with np.errstate(all="ignore"), torch.no_grad():
        found = ReferenceEvaluator(onnx.load(artifact.path)).run(None, {"x": x.numpy()})[0]
        expected = artifact.materials.model().module(x).numpy()
    return np.nan_to_num(np.linalg.norm(found - expected) / np.linalg.norm(expected), nan=1.0)


def kept(artifact):
    types = {node.name: node.op_type for node in onnx.load(artifact.path).graph.node}
    nodes = artifact.details.get("float32_nodes", {})
    return {reason: {types.get(name, "inner") for name in names} for reason, names in nodes.items()}


@pytest.mark.parametrize("middle", ["squares", "normalises", "in_a_branch", "in_a_loop"])
def test_what_would_overflow_stays_in_float32(tmp_path, middle):
    artifact = staged(tmp_path, middle, half=HALF)
    artifact.check()
    assert true_error(artifact) < 5e-3 and "Gemm" not in kept(artifact)["overflow"]
    assert "float32 for what would overflow (" in artifact.format.summary(artifact.details)


@pytest.mark.parametrize("middle", ["squares", "in_a_branch", "in_a_loop"])
def test_a_file_that_overflows_is_refused(tmp_path, monkeypatch, middle):
    monkeypatch.setattr("weightsmith.formats.onnx.float16.keep_float32._overflowing_nodes", lambda *_: set())
    monkeypatch.setattr("weightsmith.formats.onnx.float16.keep_float32._underflowing_nodes", lambda *_: set())
    artifact = staged(tmp_path, middle, half=HALF)
    assert true_error(artifact) > 0.05
    with pytest.raises(CheckError, match=r"overflows where it really runs in float16.* reaches \d"):
        artifact.check()


@pytest.mark.parametrize("middle", ["normalises_tiny", "scales_down"])
def test_what_would_underflow_stays_in_float32(tmp_path, middle):
    artifact = staged(tmp_path, middle, 0.0, half=HALF)
    artifact.check()
    assert true_error(artifact) < 5e-3
    assert "float32 for what would underflow (" in artifact.format.summary(artifact.details)


def test_a_file_that_underflows_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("weightsmith.formats.onnx.float16.keep_float32._underflowing_nodes", lambda *_: set())
    artifact = staged(tmp_path, "normalises_tiny", 0.0, half=HALF)
    assert true_error(artifact) > 0.05
    with pytest.raises(CheckError, match=r"underflows where it really runs in float16.*'/1/Mul"):
        artifact.check()


GUARDED = {
    "rsqrt": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12),
    "normalize": lambda x: functional.normalize(x),
    "log": lambda x: (x * x + x.flip(1) ** 2).clamp(min=1e-10).log(),
}


class Guarded(nn.Linear):
    def __init__(self, name):
        super().__init__(8, 4)
        self.name = name

    def forward(self, x):
        return super().forward(GUARDED[self.name](x))


class TinyWeights(nn.Linear):
    def __init__(self):
        super().__init__(8, 1024, bias=False)
        self.weight.data *= 1e-6

    def forward(self, x):
        return super().forward(x * 2000)


def staged_model(root, model, dtype="float32"):
    inputs = {"x": {"shape": ["batch", 8], "dtype": dtype}}
    return Staged(root, {"source": "model", "model": model, "inputs": inputs, "artifacts": {"half": HALF}})


@pytest.mark.parametrize("name", GUARDED)
def test_an_epsilon_holds_for_quiet_inputs_that_no_sample_shows(tmp_path, name):
    artifact = staged_model(tmp_path, {"_target_": f"{__name__}.Guarded", "name": name})
    artifact.check()
    assert true_error(artifact, X * 0) < 5e-3 and true_error(artifact, X * 1e-4) < 5e-3
    assert "Gemm" not in kept(artifact)["underflow"]


def test_a_large_weight_of_tiny_values_stays_in_float32(tmp_path):
    artifact = staged_model(tmp_path, {"_target_": f"{__name__}.TinyWeights"})
    artifact.check()
    assert true_error(artifact) < 5e-3


@pytest.mark.parametrize("middle", ["adds_up", "adds_up_in_a_loop", "draws_and_adds_up"])
def test_rounding_that_a_cpu_hides_is_refused(tmp_path, middle):
    artifact = staged(tmp_path, middle, 0.0, half=HALF)
    with pytest.raises(CheckError, match="relative L2 error"):
        artifact.check()


@pytest.mark.parametrize("middle", ["adds_up", "adds_up_in_a_loop"])
def test_the_check_rounds_as_the_reference_evaluator_does(tmp_path, middle):
    artifact = staged(tmp_path, middle, 0.0, half=HALF)
    expected = ReferenceEvaluator(onnx.load(artifact.path)).run(None, {"x": X.numpy()})[0]
    with artifact.format.runner(artifact.materials, artifact.path, artifact.details) as run:
        found = run({"x": X})["output"]
    assert true_error(artifact) > 0.05
    np.testing.assert_allclose(found, expected, atol=5e-3)


def test_a_model_that_draws_is_rounded_on_its_own_draws(tmp_path):
    assert 1e-5 < staged(tmp_path, "draws", 0.0, half=HALF).check()["outputs"]["error"] < 5e-3


class Words(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.table, self.head = nn.Embedding(64, 32), nn.Linear(32, 64)
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_embedding_is_checked(tmp_path, is_tied):
    artifact = staged_model(tmp_path, {"_target_": f"{__name__}.Words", "is_tied": is_tied}, dtype="int64")
    assert 1e-5 < artifact.check()["outputs"]["error"] < 5e-3


class HalfPorts(nn.Linear):
    def forward(self, x):
        return super().forward(x.float()).half(), x


def test_inputs_and_outputs_in_float16_keep_their_type(tmp_path):
    model = {"_target_": f"{__name__}.HalfPorts", "in_features": 8, "out_features": 4}
    assert staged_model(tmp_path, model, dtype="float16").check()["outputs"]["error"] < 5e-3


def test_the_file_is_also_compared_as_onnxruntime_runs_it(tmp_path, monkeypatch):
    artifact = staged(tmp_path, "plain", 0.0, half=HALF)
    wrong = onnx.load(artifact.path)
    next(node for node in wrong.graph.node if node.op_type == "Relu").op_type = "Abs"
    session = onnxruntime.InferenceSession(wrong.SerializeToString())
    monkeypatch.setattr("weightsmith.formats.onnx.runtime.open_session", lambda *_, device: session)
    with pytest.raises(CheckError, match="relative L2 error"):
        artifact.check()


def test_one_large_sample_among_many_is_found(tmp_path):
    samples = np.random.RandomState(0).randn(300, 8).astype(np.float32) * 25
    samples[201] *= 40
    np.save(tmp_path / "x.npy", samples)
    artifact = staged(tmp_path, "squares", 0.0, {"data": "x.npy"}, half=HALF)
    assert true_error(artifact, torch.from_numpy(samples[201:202])) < 5e-3


@pytest.mark.parametrize(
    ("middle", "export", "operators"),
    [
        ("casts_up", {"exporter": "torchscript"}, {"Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul"}),
        ("casts_up", {"exporter": "dynamo"}, {"Pow", "ReduceMean", "Add", "Sqrt", "Reciprocal", "Mul"}),
        ("casts_softmax", {"simplify": True}, {"Softmax"}),
        ("casts_softmax", {"prune": {"sparsity": 0.3}, "check": {"tolerance": 1}}, {"Softmax"}),
    ],
)
def test_what_the_model_casts_up_stays_in_float32(tmp_path, middle, export, operators):
    variant = HALF | {"from": "full", "check": export.get("check", {})}
    artifact = staged(tmp_path, middle, 1.0, full={"format": "onnx"} | export, half=variant)
    artifact.check()
    assert kept(artifact) == {"cast_up": operators}
    assert artifact.format.uses().model and artifact.format.uses().inputs


@pytest.mark.parametrize("middle", ["plain", "casts_nothing", "attends", "fills", "resizes"])
def test_a_model_that_fits_keeps_nothing(tmp_path, middle):
    artifact = staged(tmp_path, middle, 20.0, half=HALF)
    artifact.check()
    assert kept(artifact) == {}


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        ("squares", "`pow` in module '1' (Middle) gives 6.4"),
        ("fills", "`masked_fill` in module '1'"),
        *((middle, "") for middle in ("plain", "casts_up", "normalises", "attends", "pads")),
        ("saturates", ""),
    ],
)
def test_a_weights_file_warns_if_torch_in_half_goes_wrong(tmp_path, middle, words):
    bias = 30.0 if middle == "saturates" else 800.0
    artifact = staged(tmp_path, middle, bias, half={"format": "safetensors", "dtype": "float16"})
    model = artifact.materials.model().module
    try:
        works = torch.allclose(copy.deepcopy(model).half()(X.half()).float(), model(X), rtol=0.02, atol=0.02)
    except RuntimeError:
        works = False
    warning = artifact.warnings().get("half-overflow", "")
    assert words in warning and works == (not warning) == (not words)


def test_bfloat16_has_the_range_of_float32(tmp_path):
    assert staged(tmp_path, "squares", half={"format": "safetensors", "dtype": "bfloat16"}).warnings() == {}


DETECTS = """
<ir_version: 8, opset_import: ["": 18]>
main (float[1, 2, 4] boxes, float[1, 1, 2] scores, float[1, 1, 4, 4] image, bool go)
=> (float[?, 1, 4, 4] crops) {
    crops = If (go) <
        then_branch = yes () => (float[?, 1, 4, 4] resized) {
            most = Constant <value = int64[1] {9}> ()
            overlap = Constant <value = float[1] {0.5}> ()
            chosen = NonMaxSuppression (boxes, scores, most, overlap)
            zero = Constant <value = int64 {0}> ()
            two = Constant <value = int64 {2}> ()
            images = Gather <axis = 1> (chosen, zero)
            rows = Gather <axis = 1> (chosen, two)
            all = Gather (boxes, zero)
            regions = Gather (all, rows)
            pooled = RoiAlign <output_height = 2, output_width = 2> (image, regions, images)
            squares = Constant <value = float[4] {1, 1, 4, 4}> ()
            scales = Sqrt (squares)
            resized = Resize (pooled, "", scales)
        },
        else_branch = no () => (float[?, 1, 4, 4] same) { same = Relu (image) }
    >
}
"""


def test_operators_without_a_float16_form_stay_valid_in_a_branch():
    full = onnx.parser.parse_model(DETECTS)
    model = ir.from_proto(full)
    prepare_for_float16(model)
    converted, _ = convert_to_float16(model, OnnxOptions(format="onnx"), set(), Float32Needs())
    half = ir.to_proto(converted)
    onnx.checker.check_model(half, full_check=True)
    given = {
        "boxes": np.array([[[0, 0, 2, 2], [2, 2, 4, 4]]], np.float32),
        "scores": np.array([[[0.2, 0.9]]], np.float32),
        "image": np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4),
        "go": np.array(True),
    }
    found, expected = (
        onnxruntime.InferenceSession(m.SerializeToString()).run(None, given) for m in (half, full)
    )
    assert found[0].shape == (2, 1, 4, 4) and np.allclose(found, expected, rtol=2e-3)
