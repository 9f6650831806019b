import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from weightsmith.release.reproduce.comparison import rounding_only

TKDNN = {"format": "tkdnn", "options": {"file": "t"}, "details": {"activations": "debug"}}
INT8 = {"format": "onnx", "options": {"file": "m.onnx", "quantize": "static"}, "details": {}}
VALUES = np.linspace(-1, 1, 300_000, dtype=np.float32)
NEXT = np.nextafter(VALUES, np.float32(2))


@pytest.mark.parametrize(
    ("name", "values", "is_rounding"),
    [
        ("t/debug/a.bin", NEXT, True),
        ("t/layers/a.bin", NEXT, False),
        ("t/debug/a.bin", VALUES * np.float32(1.001), False),
        ("t/debug/a.bin", VALUES[:-1], False),
        ("t/debug/a.bin", np.append(VALUES[:-1], np.float32("nan")), False),
        ("t/debug/a.bin", np.append(VALUES[:-1], np.float32(0)), False),
    ],
)
def test_only_the_last_bits_of_activations_are_rounding(tmp_path, name, values, is_rounding):
    for side, data in (("old", VALUES), ("new", values)):
        (tmp_path / side / name).parent.mkdir(parents=True)
        data.tofile(tmp_path / side / name)
    assert bool(rounding_only(TKDNN, [name], tmp_path / "old", tmp_path / "new")) == is_rounding


def save_quantized(folder, scale=0.5, weight=3, bias=70_000, last="Relu"):
    values = {"scale": np.float32(scale), "w": np.int8([weight]), "b": np.int32([bias])}
    nodes = [helper.make_node("DequantizeLinear", [name, "scale"], [f"{name}f"]) for name in "wb"]
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in values.items()]
    graph = helper.make_graph([*nodes, helper.make_node(last, ["wf"], ["y"])], "g", [], [], tensors)
    folder.mkdir()
    onnx.save(helper.make_model(graph), folder / "m.onnx")
    return folder


@pytest.mark.parametrize(
    ("change", "is_rounding"),
    [
        ({"scale": 0.5000001, "bias": 70_001}, True),
        ({"scale": 0.51}, False),
        ({"bias": 71_000}, False),
        ({"weight": 4}, False),
        ({"last": "Tanh"}, False),
    ],
)
def test_only_the_last_bits_of_calibrated_scales_are_rounding(tmp_path, change, is_rounding):
    old, new = save_quantized(tmp_path / "old"), save_quantized(tmp_path / "new", **change)
    assert bool(rounding_only(INT8, ["m.onnx"], old, new)) == is_rounding
    assert not rounding_only(INT8 | {"options": {"file": "m.onnx"}}, ["m.onnx"], old, new)


def test_a_file_that_is_no_onnx_model_is_a_real_difference(tmp_path):
    (tmp_path / "a.onnx").write_bytes(b"\xff" * 9)
    manifest = {"format": "onnx", "details": {}, "options": {"file": "a.onnx", "quantize": "static"}}
    assert rounding_only(manifest, ["a.onnx"], tmp_path, tmp_path) is None


@pytest.mark.parametrize(
    ("operator", "factor", "is_rounding"),
    [("Conv", 1 + 2e-7, True), ("Conv", 1.001, False), ("MatMul", 1 + 2e-7, False)],
)
def test_only_a_convolutions_weights_may_differ_in_their_last_bits(tmp_path, operator, factor, is_rounding):
    for name, scale in (("old", 1), ("new", factor)):
        weight = onnx.numpy_helper.from_array(np.full((1, 1, 2), scale, np.float32), "w")
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(operator, ["x", "w"], ["y"])], "g", [], [], [weight]
        )
        (tmp_path / name).mkdir()
        onnx.save(onnx.helper.make_model(graph), tmp_path / name / "m.onnx")
    manifest = {"format": "onnx", "options": {"file": "m.onnx"}}
    assert bool(rounding_only(manifest, ["m.onnx"], tmp_path / "old", tmp_path / "new")) == is_rounding
