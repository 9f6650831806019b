"""float16, int8, simplify, trailing initializers, and artifacts made from an export."""

import numpy as np
import onnx
import pytest
import torch

from tests.formats.onnx import models
from tests.formats.onnx.models import IMAGE, TOKENS, VECTOR, Classifier, arrays, built, ports, session, stage
from weightsmith.errors import CheckError, WeightsmithError

HALF = {"dtype": "float16"}
LOOSE = {"check": {"tolerance": 0.1}}


def operators(staged):
    return [node.op_type for node in onnx.load(staged.path).graph.node]


@pytest.fixture
def calibrated(tmp_path):
    np.save(tmp_path / "images.npy", np.random.default_rng(0).normal(size=(16, 3, 8, 8)))
    return {"quantize": "static", "calibration": {"image": "images.npy"}, **LOOSE}


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_float16_weights_equal_torchs_cast_behind_float32_ports(tmp_path, exporter):
    staged = built(tmp_path, Classifier, IMAGE, HALF | {"exporter": exporter})
    weight = staged.materials.model().module.head.weight.detach().half().numpy()
    assert arrays(staged)["head.weight"].tobytes() == weight.tobytes()
    running = session(staged)
    assert {port.type for port in (*running.get_inputs(), *running.get_outputs())} == {"tensor(float)"}
    assert 0 < staged.results["outputs"]["error"] < staged.results["outputs"]["tolerance"] == 1e-2


def test_keep_dtype_spares_a_layer_by_its_name_in_the_state_dict(tmp_path):
    found = arrays(built(tmp_path, Classifier, IMAGE, HALF | {"keep_dtype": ["body.0.*"]}, base={}))
    assert (found["body.0.weight"].dtype, found["body.3.weight"].dtype) == (np.float32, np.float16)
    with pytest.raises(WeightsmithError, match="keep_dtype: 'tail' matches no tensor"):
        stage(tmp_path, Classifier, IMAGE, HALF | {"keep_dtype": ["tail"]})


def test_overflow_is_an_error_unless_kept_or_clamped(tmp_path):
    with pytest.raises(WeightsmithError, match=r"can't hold the values of divisor.*on_overflow"):
        stage(tmp_path, models.Huge, VECTOR, HALF)
    kept = built(tmp_path, models.Huge, VECTOR, HALF | {"on_overflow": "keep"})
    assert (arrays(kept)["divisor"][0], kept.details["float32"]) == (1e5, ["divisor"])
    clamped = built(tmp_path, models.Huge, VECTOR, HALF | {"on_overflow": "clamp"})
    assert (arrays(clamped)["divisor"][0], clamped.details["clamped"]) == (65504, ["divisor"])


def test_float16_survives_explicit_casts_and_a_mask_of_finfo_min(tmp_path):
    assert built(tmp_path, models.Masked, VECTOR, HALF).results["outputs"]["error"] < 1e-2


def test_float16_leaves_a_step_in_float64_alone_but_refuses_such_weights(tmp_path):
    assert built(tmp_path, models.DoublePositions, VECTOR, HALF).results["outputs"]["error"] < 1e-2
    staged = stage(tmp_path, models.DoublePositions, VECTOR, HALF)
    staged.materials.model().module.double()
    staged.materials.model().session.remembered.clear()
    with pytest.raises(CheckError, match=r"dtype is float16, but it holds .*float64"):
        staged.check()


@pytest.mark.parametrize(
    "options", [HALF, HALF | {"simplify": True}, {"quantize": "dynamic", **LOOSE}], ids=str
)
def test_a_batch_first_lstm_loads_with_onnxruntimes_default_settings(tmp_path, options):
    inputs = {"x": {"shape": ["batch", "length", 4]}}
    staged = built(tmp_path, models.Recurrent, inputs, options, dims={"length": 3})
    assert session(staged).run(None, {"x": np.ones((3, 7, 4), np.float32)})[0].shape == (3, 7, 3)


def test_float16_still_counts_past_2048(tmp_path):
    staged = built(tmp_path, models.Positions, VECTOR, HALF)
    (output,) = session(staged).run(None, {"x": np.zeros((5000, 4), np.float32)})
    np.testing.assert_allclose(output[:, 0], np.sin(np.arange(5000)), atol=1e-3)


@pytest.mark.parametrize("opset", [11, 18])
def test_static_int8_loads_at_every_opset(tmp_path, calibrated, opset):
    staged = built(tmp_path, Classifier, IMAGE, calibrated, base={"opset": opset})
    assert arrays(staged)["body.3.weight_quantized"].dtype == np.int8
    assert staged.details["quantization"] == {
        "mode": "static",
        "share": 1,
        "activations": "uint8",
        "calibration_method": "minmax",
        "per_channel": opset == 18,
        "calibration_batches": 16,
    }
    assert staged.results["onnx"]["opset"] == opset


@pytest.mark.parametrize("kind", ["static", "dynamic", "recurrent"])
def test_signed_weights_cannot_overflow_a_cpu_without_vnni(tmp_path, calibrated, kind):
    if kind == "static":
        staged = stage(tmp_path, Classifier, IMAGE, calibrated)
    else:
        recurrent = models.Recurrent, {"x": {"shape": ["batch", "length", 4]}}
        model, inputs = recurrent if kind == "recurrent" else (models.Tied, TOKENS)
        staged = stage(tmp_path, model, inputs, {"quantize": "dynamic"}, dims={"length": 3})
    weights = [array for array in arrays(staged).values() if array.dtype == np.int8 and array.ndim > 1]
    assert weights
    assert all(2 * 255 * np.abs(array.astype(int)).max() < 2**15 for array in weights)


def test_calibration_data_sets_the_scales(tmp_path, calibrated):
    before = arrays(stage(tmp_path, Classifier, IMAGE, calibrated))["image_scale"]
    np.save(tmp_path / "images.npy", np.load(tmp_path / "images.npy") * 100)
    staged = stage(tmp_path, Classifier, IMAGE, calibrated)
    assert arrays(staged)["image_scale"] == pytest.approx(100 * before)
    assert staged.format.input_files() == ["images.npy"]


def test_calibration_samples_drawn_at_random_do_not_depend_on_what_ran_before(tmp_path):
    calibration = {"image": {"_target_": f"{models.__name__}.random_images"}}
    staged = stage(tmp_path, Classifier, IMAGE, {"quantize": "static", "calibration": calibration}, base={})
    staged.format.write(staged.materials, tmp_path / "it.onnx")
    assert (tmp_path / "it.onnx").read_bytes() == staged.path.read_bytes()


@pytest.mark.parametrize("fold", [True, False])
def test_dynamic_int8_reaches_tied_and_unfolded_weights(tmp_path, fold):
    options = {"quantize": "dynamic", "fold_constants": fold, **LOOSE}
    staged = built(tmp_path, models.Tied, TOKENS, options, dims={"length": 3})
    assert operators(staged).count("MatMulInteger") == 2


def test_dynamic_int8_passes_over_a_computed_weight_until_it_is_folded(tmp_path):
    options = {"quantize": "dynamic", "fold_constants": False, **LOOSE}
    assert operators(built(tmp_path, models.weight_normed, IMAGE, options)).count("ConvInteger") == 1
    staged = built(tmp_path, models.weight_normed, IMAGE, options | {"simplify": True})
    assert operators(staged).count("ConvInteger") == 2


def test_keep_dtype_spares_a_layer_from_quantizing(tmp_path):
    staged = built(tmp_path, Classifier, IMAGE, {"quantize": "dynamic", "keep_dtype": ["body.0.*"], **LOOSE})
    assert [op for op in operators(staged) if "Conv" in op] == ["Conv", "ConvInteger"]


def test_int8_without_a_check_shows_the_figures_and_a_line_that_passes(tmp_path):
    with pytest.raises(CheckError, match=r"relative L2 error 0\.\d+, and top-1 agreement \d+") as caught:
        built(tmp_path, Classifier, IMAGE, {"quantize": "dynamic"})
    tolerance = float(str(caught.value).rpartition("check: {tolerance: ")[2].rstrip("}"))
    built(tmp_path, Classifier, IMAGE, {"quantize": "dynamic", "check": {"tolerance": tolerance}})


def test_quantizing_nothing_is_an_error(tmp_path):
    with pytest.raises(CheckError, match="nothing to quantize"):
        built(tmp_path, models.Positions, VECTOR, {"quantize": "dynamic", **LOOSE})


def test_simplify_removes_nodes_and_keeps_the_ports(tmp_path):
    plain = built(tmp_path / "plain", Classifier, IMAGE, {"fold_constants": False})
    simple = built(tmp_path, Classifier, IMAGE, {"simplify": True}, base={"fold_constants": False})
    assert len(operators(simple)) < len(operators(plain))
    assert ports(session(simple).get_outputs()) == {"output": ["batch", 5]}


@pytest.mark.parametrize("options", [{"simplify": True}, HALF, {"quantize": "dynamic"}], ids=str)
def test_passes_keep_unused_inputs_and_repeated_outputs(tmp_path, options):
    inputs = {**TOKENS, "ignored": {"shape": [2]}, **VECTOR}
    keys = {"dims": {"length": 3}, "outputs": ["hidden", "again", "same"]}
    running = session(built(tmp_path, models.Several, inputs, options | LOOSE, **keys))
    assert [*ports(running.get_inputs()), *ports(running.get_outputs())] == [*inputs, *keys["outputs"]]


@pytest.mark.parametrize("options", [{}, {"simplify": True}, HALF, {"quantize": "dynamic"}], ids=str)
def test_a_variant_inherits_the_export_and_its_trailing_initializer(tmp_path, monkeypatch, options):
    emap = np.random.default_rng(0).normal(size=(6, 6)).astype(">f4").T
    np.save(tmp_path / "emap.npy", emap)
    exports, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: exports.append(export(*a, **k)))
    base = {"opset": 12, "input_names": ["in"], "initializers": {"emap": "emap.npy"}, "metadata": {"b": "1"}}
    staged = built(tmp_path, Classifier, IMAGE, options | LOOSE | {"metadata": {"a": "2"}}, base=base)
    model = onnx.load(staged.path)
    last = onnx.numpy_helper.to_array(model.graph.initializer[-1])
    assert last.dtype == np.float32 and np.array_equal(last, emap)
    assert (model.opset_import[0].version, len(exports)) == (12, 1)
    assert ports(session(staged).get_inputs()) == {"in": ["batch", 3, 8, 8]}
    assert [(each.key, each.value) for each in model.metadata_props] == [("a", "2"), ("b", "1")]


def test_initializers_keep_their_order_and_take_their_names_from_the_models_tensors(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    np.savez(tmp_path / "b.npz", **{"head.bias": np.ones(2), "other": np.zeros(1)})
    found = arrays(built(tmp_path, Classifier, IMAGE, {"initializers": {"z": "a.npy", "head.bias": "b.npz"}}))
    assert [(name, array.tolist()) for name, array in found.items()][-2:] == [
        ("z", [0, 1, 2]),
        ("head.bias", [1, 1]),
    ]


def test_an_initializer_that_is_no_array_is_refused(tmp_path):
    (tmp_path / "emap.npy").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(WeightsmithError, match=r"emap\.npy can't be read"):
        stage(tmp_path, Classifier, IMAGE, {"initializers": {"emap": "emap.npy"}})


def test_a_variant_can_rename_and_be_checked_at_more_sizes(tmp_path):
    staged = built(tmp_path, Classifier, IMAGE, {"output_names": ["y"], "dims": {"batch": [3, 7]}}, base={})
    assert list(ports(session(staged).get_outputs())) == ["y"]
    assert staged.results["outputs"]["dims"] == [{"batch": 3}, {"batch": 7}]


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        (None, {"opset": 10}, "at least 11"),
        (None, {"dtype": "bf16"}, "bfloat16"),
        (None, HALF | {"quantize": "dynamic"}, "not both"),
        (None, {"keep_dtype": ["a"]}, "keep_dtype can't be used"),
        (None, {"on_overflow": "keep"}, "on_overflow can't be used"),
        (None, {"calibration": {"image": "a.npy"}}, "needs `quantize: static`"),
        (None, {"quantize": "static"}, "needs samples"),
        (None, {"quantize": "static", "calibration": {"imgae": "a.npy"}}, "Did you mean 'image'"),
        (None, {"dynamic": ["bacth"]}, "Did you mean 'batch'"),
        (None, {"input_names": ["a", "b"]}, "input_names has 2"),
        (None, {"output_names": ["a", "b"]}, "output_names has 2"),
        (None, {"output_names": ["image"]}, "'image' is used twice"),
        (None, {"initializers": {"image": "a.npy"}}, "'image' is used twice"),
        ({"opset": 11}, {"opset": 18}, "opset can't be changed"),
        ({"dynamic": False}, {"dynamic": True}, "dynamic can't be changed"),
        ({"dynamic": False}, {"dims": {"batch": 4}}, "can't change the shapes"),
        ({}, {"drop": ["a"]}, "drop can't be used"),
        ({}, {"prune": {"sparsity": 0.5}}, "prune can't be used"),
        (HALF, {"quantize": "dynamic"}, "not in float32"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, base, options, message):
    with pytest.raises(WeightsmithError, match=message):
        stage(tmp_path, Classifier, IMAGE, options, base=base)
