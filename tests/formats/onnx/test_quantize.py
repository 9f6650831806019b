"""What each quantizer reaches, how onnxruntime runs it, and what is said about the rest."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from torch import nn

from tests.formats.onnx import models
from tests.formats.onnx.models import IMAGE, TOKENS, Classifier, arrays, session
from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.quantization.calibration import bins_by_entropy
from weightsmith.pipeline.write import summary_of

PIXELS = {"image": {"shape": ["batch", 3, 8, 8], "range": [0, 1]}}
STEPS = {"x": {"shape": ["batch", 3, 16]}}
IDS = {"ids": {"shape": ["batch", 3], "dtype": "int64", "range": [0, 64]}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        return (x + self.b(self.a(x).relu())).relu()


def residual():
    stem = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stem, Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


class Recurrent(nn.Module):
    def __init__(self, kind="LSTM"):
        super().__init__()
        self.rnn = getattr(nn, kind)(16, 16, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2))

    def encode(self, x):
        for layer in self.layers:
            x = x + layer(x).relu()
        return x


class Text(nn.Module):
    """An embedding, two MatMuls behind a method that exporters don't see, and a scaled Gemm."""

    def __init__(self, width=64):
        super().__init__()
        self.embed, self.encoder, self.head = nn.Embedding(64, width), Encoder(width), nn.Linear(width, 16)

    def forward(self, ids):
        pooled = self.encoder.encode(self.embed(ids)).mean(1)
        return torch.addmm(self.head.bias, pooled, self.head.weight.T, beta=2, alpha=0.5)


def normed():
    return nn.Sequential(nn.Embedding(64, 8), nn.LayerNorm(8), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))


def stage(root, model, inputs, options, base=None, **arguments):
    artifacts = {"base": {"format": "onnx", **(base or {})}}
    artifacts["it"] = {"format": "onnx", "from": "base", "check": {"tolerance": 0.25}, **options}
    target = {"_target_": f"{model.__module__}.{model.__name__}", **arguments}
    return Staged(root, {"source": "model", "model": target, "inputs": inputs, "artifacts": artifacts}, "it")


def as_onnxruntime_runs_it(staged):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(staged.root / "optimized.onnx"), 3
    onnxruntime.InferenceSession(staged.path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def quantized_by_onnxruntime(source, root, has_convolutions):
    model = onnx.load(source)
    # Its quantizer transposes a Gemm's weight, and older ones then fail on the shape that is declared for it.
    del model.graph.value_info[:]
    quantization.quantize_dynamic(
        model,
        root / "theirs.onnx",
        weight_type=quantization.QuantType.QUInt8 if has_convolutions else quantization.QuantType.QInt8,
        reduce_range=not has_convolutions,
        per_channel=True,
    )
    return SimpleNamespace(root=root, path=root / "theirs.onnx")


def float_matrices(staged):
    found = arrays(staged).items()
    return [a.shape for name, a in found if a.dtype == np.float32 and a.ndim > 1 and "_scale" not in name]


def test_every_convolution_and_residual_sum_runs_in_integers(tmp_path):
    staged = stage(tmp_path, residual, PIXELS, {"quantize": "static"})
    run = as_onnxruntime_runs_it(staged)
    assert {op: n for op, n in run.items() if "Conv" in op or "Add" in op} == {
        "QLinearConv": 5,
        "QLinearAdd": 2,
    }
    assert staged.format.summary(staged.details) == "opset 18, static int8, 100% of weights quantized"
    assert staged.check()["outputs"]["error"] < 0.03


def test_signed_activations_can_still_be_had(tmp_path):
    found = arrays(stage(tmp_path, residual, PIXELS, {"quantize": "static", "activations": "int8"}))
    assert found["image_zero_point"].dtype == np.int8
    assert np.uint8 not in {array.dtype.type for array in found.values()}


@pytest.mark.parametrize(("model", "inputs"), [(Classifier, IMAGE), (Recurrent, STEPS), (normed, IDS)])
def test_dynamic_int8_has_the_numbers_and_the_kernels_of_onnxruntimes_quantizer(tmp_path, model, inputs):
    ours = stage(tmp_path / "a", model, inputs, {"quantize": "dynamic"})
    theirs = quantized_by_onnxruntime(
        ours.materials.parent.path, tmp_path, has_convolutions=model is Classifier
    )
    feed = {name: tensor.numpy() for name, tensor in ours.materials.model().example().inputs.items()}
    np.testing.assert_array_equal(session(ours).run(None, feed), session(theirs).run(None, feed))
    assert as_onnxruntime_runs_it(ours) == as_onnxruntime_runs_it(theirs)
    assert ours.details["quantization"] == {"mode": "dynamic", "share": 1}


def test_the_key_quantizer_takes_only_its_default(tmp_path):
    plain = stage(tmp_path / "a", normed, IDS, {"quantize": "dynamic"})
    named = stage(tmp_path / "b", normed, IDS, {"quantize": "dynamic", "quantizer": "weightsmith"})
    assert named.path.read_bytes() == plain.path.read_bytes()
    with pytest.raises(WeightsmithError, match=r"`quantizer: onnxruntime` is not supported\. Remove the key"):
        stage(tmp_path, normed, IDS, {"quantize": "dynamic", "quantizer": "onnxruntime"})


@pytest.mark.parametrize(("width", "block_size", "opset"), [(64, None, 18), (41, 16, 13), (7, 128, 18)])
def test_int4_takes_products_and_embeddings_with_standard_operators(tmp_path, width, block_size, opset):
    options = {"quantize": "int4", "block_size": block_size}
    staged = stage(tmp_path, Text, IDS, options, {"opset": opset}, width=width)
    assert staged.details["quantization"].items() >= {"share": 1, "block_size": block_size or 32}.items()
    assert 0.01 < staged.check()["outputs"]["error"] < 0.2
    assert (staged.details["opset"], float_matrices(staged)) == (21, [])
    assert set(staged.warnings()) <= {"noise-samples"}
    assert as_onnxruntime_runs_it(staged)["MatMulNBits"] == 3
    feed = {"ids": np.array([[0, 63, 5]])}
    portable = ReferenceEvaluator(str(staged.path)).run(None, feed)
    np.testing.assert_allclose(portable, session(staged).run(None, feed), atol=0.02)


def test_onnxruntime_multiplies_by_packed_weights_before_a_relu_too(tmp_path):
    staged = stage(tmp_path, normed, {"ids": IDS["ids"] | {"shape": ["batch"]}}, {"quantize": "int4"})
    assert as_onnxruntime_runs_it(staged)["MatMulNBits"] == 2


def test_int4_is_a_fifth_of_float32_and_smaller_with_larger_blocks(tmp_path):
    sizes = []
    for block_size in (32, 128):
        staged = stage(tmp_path, Text, IDS, {"quantize": "int4", "block_size": block_size}, width=256)
        sizes.append(staged.path.stat().st_size)
    assert sizes[1] < sizes[0] < staged.materials.parent.path.stat().st_size / 5.5


@pytest.mark.parametrize("width", [41, 256])
def test_keep_int8_gives_the_named_layers_eight_bits(tmp_path, width):
    sizes, errors, feed = [], [], {"ids": np.array([[0, 63, 5]])}
    for names, in_four_bits in (([], 3), (["encoder"], 1), (["*"], 0)):
        staged = stage(tmp_path, Text, IDS, {"quantize": "int4", "keep_int8": names}, width=width)
        sizes.append(staged.path.stat().st_size)
        errors.append(staged.check()["outputs"]["error"])
        operators = as_onnxruntime_runs_it(staged)
        assert (float_matrices(staged), operators["MatMulNBits"]) == ([], in_four_bits)
        assert not operators["Range"], "the 8-bit weights are unpacked once, on loading"
        portable = ReferenceEvaluator(str(staged.path)).run(None, feed)
        np.testing.assert_allclose(portable, session(staged).run(None, feed), atol=0.03)
    assert sizes[0] < sizes[1] and errors[2] < min(errors[:2]) / 5
    with pytest.raises(WeightsmithError, match="keep_int8: 'encodr' matches no tensor or module"):
        stage(tmp_path, Text, IDS, {"quantize": "int4", "keep_int8": ["encodr"]})


def test_a_float32_file_does_not_pass_for_int4(tmp_path):
    staged = stage(tmp_path, Text, IDS, {"quantize": "int4"}, {"opset": 21})
    staged.path.write_bytes(staged.materials.parent.path.read_bytes())
    with pytest.raises(CheckError, match="nothing to quantize"):
        staged.check()


def test_a_large_part_left_in_float_is_a_note_unless_it_is_named(tmp_path):
    staged = stage(tmp_path, Recurrent, STEPS, {"quantize": "dynamic"}, kind="GRU")
    assert staged.details["quantization"]["share"] == round(128 / (128 + 4 * 48 * 16), 4)
    assert staged.notes()["left-in-float"].startswith("96% of the weights stay in float32")
    assert "GRU (rnn.weight_" in staged.notes()["left-in-float"]
    named = stage(tmp_path, Recurrent, STEPS, {"quantize": "dynamic", "keep_dtype": ["rnn"]}, kind="GRU")
    assert "left-in-float" not in named.notes()
    assert named.format.summary(named.details).endswith(", 4% of weights quantized")


def test_an_operator_that_only_onnxruntime_has_is_a_note(tmp_path):
    options = {"quantize": "dynamic"}
    assert "DynamicQuantizeLSTM" in stage(tmp_path, Recurrent, STEPS, options).notes()["onnxruntime-only"]
    assert stage(tmp_path, Recurrent, STEPS, options | {"keep_dtype": ["rnn"]}).notes() == {}


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_keep_dtype_takes_the_models_own_names(tmp_path, exporter):
    staged = stage(tmp_path, Text, IDS, {"dtype": "float16"}, {"exporter": exporter}, width=32)
    layer, head = (32, 32), {(16, 32), (32, 16)}
    for options in (
        {"quantize": "dynamic"},
        {"quantize": "int4"},
        {"quantize": "static"},
        {"dtype": "float16"},
    ):
        for name, count in (
            ("encoder", 2),
            ("encoder.layers.1", 1),
            ("encoder.layers.0.weight", 1),
            ("head", 0),
        ):
            staged.job.options.update({"dtype": None, "quantize": None, "keep_dtype": [name]} | options)
            staged.start_again()
            staged.format.write(staged.materials, staged.path)
            left = float_matrices(staged)
            assert left == [layer] * count if count else len(left) == 1 and left[0] in head, (options, name)


class Tied(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 32), nn.Linear(32, 64, bias=False)
        self.rnn = getattr(nn, middle)(32, 32, 2, batch_first=True) if middle else None
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.ones(200, 200).tril(), persistent=False)

    def forward(self, ids):
        x = self.embed(ids) * self.mask[: ids.shape[0], None, :32]
        return self.head(self.rnn(x)[0] if self.rnn else x)


def float_readers(staged):
    graph = onnx.load(staged.path).graph
    floats = {
        each.name for each in graph.initializer if each.data_type == 1 and sorted(each.dims) == [32, 64]
    }
    return sorted(node.op_type for node in graph.node if floats.intersection(node.input))


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_tied_tensor_is_kept_for_all_its_readers_and_a_module_for_itself(tmp_path, exporter):
    staged = stage(tmp_path, Tied, IDS, {"quantize": "dynamic"}, {"exporter": exporter}, middle=None)
    both = ["Gather", "MatMul"]
    for name, kept in {
        "embed.weight": both,
        "head.weight": both,
        "embed": both[:1],
        "head": both[1:],
    }.items():
        staged.job.options.update({"keep_dtype": [name]})
        staged.start_again()
        staged.format.write(staged.materials, staged.path)
        assert float_readers(staged) == kept, name


def test_the_share_counts_a_tied_weight_once(tmp_path):
    staged = stage(tmp_path, Tied, IDS, {"quantize": "dynamic"}, middle="GRU")
    sizes = {name: each.numel() for name, each in Tied("GRU").named_parameters() if each.ndim > 1}
    assert staged.details["quantization"]["share"] == round(sizes["embed.weight"] / sum(sizes.values()), 4)


def test_each_layer_of_an_lstm_has_its_own_name(tmp_path):
    for name in ("rnn.*_l0", "rnn.weight_hh_l1"):
        staged = stage(tmp_path, Tied, IDS, {"quantize": "dynamic", "keep_dtype": [name]}, middle="LSTM")
        layers = [
            node.op_type == "LSTM" for node in onnx.load(staged.path).graph.node if "LSTM" in node.op_type
        ]
        assert layers == [name.endswith("0"), name.endswith("1")]


def test_a_folder_gives_each_share_and_one_of_its_graphs_may_stay_in_float(tmp_path):
    graphs = {"whole": {"inputs": IDS}, "part": {"call": "encoder.encode", "inputs": STEPS}}
    options = {
        "format": "onnx",
        "quantize": "dynamic",
        "keep_dtype": ["encoder", "head"],
        "check": {"tolerance": 0.1},
    }
    model = {"_target_": f"{__name__}.Text", "width": 16}
    staged = Staged(
        tmp_path, {"source": "model", "model": model, "graphs": graphs, "artifacts": {"it": options}}
    )
    assert set(staged.warnings()) == {"noise-samples"}
    # The embedding's 1,024, beside three matrices of 256.
    shares = "int8, 57% of weights quantized in whole, 0% of weights quantized in part"
    assert summary_of(staged.artifact, staged.details).endswith(shares)


def test_int4_reads_its_weights_from_a_data_file(tmp_path, monkeypatch):
    expected = arrays(stage(tmp_path, Text, IDS, {"quantize": "int4"}))
    monkeypatch.setattr(files, "LARGEST_FILE", 1000)
    staged = stage(tmp_path, Text, IDS, {"quantize": "int4"})
    assert files.data_file(staged.path).exists() and staged.check()
    assert {n: a.tobytes() for n, a in arrays(staged).items()} == {
        n: a.tobytes() for n, a in expected.items()
    }


def test_keep_dtype_suggests_a_module(tmp_path):
    with pytest.raises(WeightsmithError, match=r"matches no tensor or module\. Did you mean 'encoder'"):
        stage(tmp_path, Text, IDS, {"quantize": "dynamic", "keep_dtype": ["encodr"]})


@pytest.mark.parametrize("method", ["percentile", "entropy"])
def test_calibration_methods_leave_a_rare_outlier_out_of_the_range(tmp_path, method):
    images = np.random.default_rng(0).normal(size=(1024, 3, 8, 8)).astype(np.float32)
    np.save(tmp_path / "clean.npy", images[:64])
    images[7, 0, 0, 0] = 300
    np.save(tmp_path / "spiked.npy", images)
    inputs = {"image": {"shape": [64, 3, 8, 8], "data": "clean.npy"}}
    options = {"quantize": "static", "calibration": {"image": "spiked.npy"}}
    plain = stage(tmp_path, residual, inputs, options)
    scale, error = arrays(plain)["image_scale"], plain.check()["outputs"]["error"]
    staged = stage(tmp_path, residual, inputs, options | {"calibration_method": method})
    assert arrays(staged)["image_scale"] < scale / 5
    assert staged.check()["outputs"]["error"] < error / 2


def test_entropy_clips_nothing_of_values_that_fill_their_range():
    assert bins_by_entropy(np.full(2048, 100.0), is_signed=False) == 2048


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    staged = stage(tmp_path, Text, IDS, {"quantize": "dynamic"})
    parent = onnx.load(staged.materials.parent.path)
    models.scale_initializer("embed.weight", np.inf)(parent)
    onnx.save(parent, staged.materials.parent.path)
    with pytest.raises(WeightsmithError, match=r"'embed.weight' holds an infinity"):
        staged.format.write(staged.materials, staged.path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "dynamic", "block_size": 32}, "needs `quantize: int4`"),
        ({"quantize": "int4", "block_size": 20}, "block_size"),
        ({"quantize": "int4", "opset": 13}, "opset 21 or more"),
        ({"quantize": "dynamic", "calibration_method": "entropy"}, "needs `quantize: static`"),
        ({"activations": "int8"}, "needs `quantize: static`"),
    ],
)
def test_keys_of_another_quantizer_are_refused(tmp_path, options, message):
    with pytest.raises(WeightsmithError, match=message):
        models.stage(tmp_path, models.Tied, TOKENS, options, dims={"length": 3})
