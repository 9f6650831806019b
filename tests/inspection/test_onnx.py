import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx.inspection import inspect_onnx
from weightsmith.inspection.diff import diff, render_diff
from weightsmith.inspection.inspect import inspect, render_inspection

WEIGHT = np.arange(8, dtype=np.float32).reshape(4, 2)


def write(path, weight=WEIGHT, alpha=0.5, opset=18, batch="batch", others=(), swap=False, **saving):
    initializers = [
        numpy_helper.from_array(weight, "w"),
        numpy_helper.from_array(np.ones(3, np.int8), "e\x1bmap"),
    ]
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w"], ["h"], "product"),
            helper.make_node("LeakyRelu", ["h"], ["y"], alpha=alpha),
        ],
        "graph",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 4])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 2])],
        [*others, *(initializers[::-1] if swap else initializers)],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), path, **saving)
    return path


def test_inspect_reports_ports_operators_and_initializers(tmp_path):
    report = inspect(write(tmp_path / "a.onnx"), stats=True)
    json.dumps(report, allow_nan=False)
    assert report["opsets"] == {"ai.onnx": 18}
    assert report["operators"] == {"MatMul": 1, "LeakyRelu": 1}
    assert report["initializers"][0].items() >= {"name": "w", "bytes": 32, "zeros": 1, "max_abs": 7}.items()
    text = render_inspection(report)
    assert "x: float32 [batch, 4]" in text and "y: float32 [?, 2]" in text
    assert r"used by no node: e\x1bmap" in text


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"weight": WEIGHT + np.eye(4, 2, dtype=np.float32)}, "w  float32  2 of 8 differ"),
        ({"alpha": 0.25}, "y: attribute alpha 0.5 -> 0.25"),
        ({"opset": 17}, 'opsets {"ai.onnx": 18} -> {"ai.onnx": 17}'),
        ({"batch": 1}, "inputs (x: float32 [batch, 4]) -> (x: float32 [1, 4])"),
        ({"swap": True}, "-> w"),
    ],
)
def test_diff_names_what_differs(tmp_path, change, line):
    report = diff(write(tmp_path / "a.onnx"), write(tmp_path / "b.onnx", **change))
    assert not report["equal"]
    assert line in render_diff(report)


def test_a_tolerance_applies_to_initializers(tmp_path):
    a, b = write(tmp_path / "a.onnx"), write(tmp_path / "b.onnx", WEIGHT * np.float32(1.001))
    assert [diff(a, b, tolerance)["equal"] for tolerance in (None, 1e-4, 1e-2)] == [False, False, True]


@pytest.mark.parametrize(
    ("dtype", "first", "second"),
    [(TensorProto.INT4, 1, 2), (TensorProto.BFLOAT16, 1.0, 2.0), (TensorProto.STRING, b"a", b"b")],
)
def test_types_that_numpy_lacks_are_compared_too(tmp_path, dtype, first, second):
    a, b = (
        write(tmp_path / f"{index}.onnx", others=[helper.make_tensor("odd", dtype, [2], [first, value])])
        for index, value in enumerate((first, second))
    )
    assert diff(a, a)["equal"]
    assert [(row["name"], row["differing"]) for row in diff(a, b)["initializers"]["changed"]] == [("odd", 1)]
    assert "odd" in render_inspection(inspect(a, stats=True))


def test_a_data_file_is_followed_and_missed(tmp_path):
    split = write(tmp_path / "b.onnx", save_as_external_data=True, location="b.data", size_threshold=0)
    assert diff(write(tmp_path / "a.onnx"), split)["equal"]
    (tmp_path / "b.data").unlink()
    assert "data file b.data: MISSING" in render_inspection(inspect(split))
    with pytest.raises(WeightsmithError, match=r"'w' can't be read from the data file b\.data"):
        inspect(split, stats=True)


def test_every_truncation_gets_a_message(tmp_path):
    whole = write(tmp_path / "a.onnx").read_bytes()
    for length in range(len(whole)):
        (tmp_path / "a.onnx").write_bytes(whole[:length])
        with pytest.raises(WeightsmithError, match="not a whole ONNX model"):
            inspect_onnx(tmp_path / "a.onnx", stats=True)


def test_a_changed_byte_gives_a_report_or_a_message(tmp_path):
    whole, refused = write(tmp_path / "a.onnx").read_bytes(), 0
    for position in range(len(whole)):
        for flipped in (0x01, 0x20, 0x80):
            changed = bytearray(whole)
            changed[position] ^= flipped
            (tmp_path / "b.onnx").write_bytes(changed)
            try:
                json.dumps(report := inspect(tmp_path / "b.onnx", stats=True))
                render_inspection(report)
                render_diff(diff(tmp_path / "a.onnx", tmp_path / "b.onnx"))
            except WeightsmithError:
                refused += 1
    assert 0 < refused < 3 * len(whole)
