"""What keeps a large model's build small: one model at a time, and no copy of a tied table."""

import weakref

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from tests.formats.onnx import models
from tests.formats.onnx.models import TOKENS, recipe, scale_initializer, spoil
from tests.staging import Staged
from weightsmith.errors import CheckError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.layers import state_dict_names, weights_of
from weightsmith.formats.onnx.runtime import loading_bytes, open_edited, open_session
from weightsmith.formats.onnx.tied_weights import multiply_without_transposing
from weightsmith.models import session

MADE = weakref.WeakSet()


class Counted(models.Tied):
    def __init__(self):
        super().__init__()
        MADE.add(self)


@pytest.fixture
def loads(monkeypatch):
    """Every model counts as large. For each file that onnxruntime loads, how many models were alive."""
    alive, load = [], onnxruntime.InferenceSession

    def counting(source, *arguments, **keywords):
        if isinstance(source, str):
            alive.append(len(MADE))
        return load(source, *arguments, **keywords)

    MADE.clear()
    monkeypatch.setattr(session, "_KEPT_BESIDE_ANOTHER", 0)
    monkeypatch.setattr(onnxruntime, "InferenceSession", counting)
    return alive


def stage_counted(root, options=None, inputs=TOKENS):
    torch.manual_seed(0)
    torch.save(models.Tied().state_dict(), root / "last.pt")
    keys = recipe(Counted, inputs, {"it": options or {}}, dims={"length": 3}, source={"path": "last.pt"})
    return Staged(root, keys | {"model": {"_target_": f"{__name__}.Counted"}})


def test_a_model_is_freed_while_its_export_is_judged_and_checked(tmp_path, loads):
    assert stage_counted(tmp_path).check()["outputs"]["error"] < 1e-5
    assert loads == [0, 0]


def test_the_file_is_loaded_once_more_for_all_the_samples(tmp_path, loads):
    np.save(tmp_path / "ids.npy", np.arange(60).reshape(20, 3))
    inputs = {"ids": {"shape": ["batch", "length"], "dtype": "int64", "data": "ids.npy"}}
    assert stage_counted(tmp_path, inputs=inputs).check()["outputs"]["samples"] == 20
    assert loads == [0, 0]


def test_the_judged_export_does_not_vouch_for_another_file(tmp_path, loads):
    staged = stage_counted(tmp_path)
    spoil(staged, scale_initializer("embed.weight", 2))
    with pytest.raises(CheckError, match="first part at module 'embed'"):
        staged.check()


def test_with_room_for_both_the_model_stays(tmp_path, loads, monkeypatch):
    monkeypatch.setattr(session, "_OVERHEAD", 0)
    artifact = stage_counted(tmp_path)
    assert loads == [1]
    # The checks load the file again, since they give it more threads.
    assert artifact.check()["outputs"]["error"] < 1e-5 and len(loads) == 2


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"quantize": "dynamic", "keep_dtype": ["mix"]}]
)
def test_freeing_the_model_changes_no_byte(tmp_path, monkeypatch, options):
    kept = stage_counted(tmp_path, options)
    before = kept.path.read_bytes()
    monkeypatch.setattr(session, "_KEPT_BESIDE_ANOTHER", 0)
    freed = stage_counted(tmp_path, options)
    assert (freed.path.read_bytes(), freed.details) == (before, kept.details)


TABLE = np.random.default_rng(0).normal(size=(256, 128)).astype(np.float32)


def saved(path, reader="MatMul", outputs=("y",), dtype=np.float32):
    nodes = [helper.make_node("Transpose", ["table"], ["t"]), helper.make_node(reader, ["x", "t"], ["y"])]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, *results = (helper.make_tensor_value_info(name, kind, None) for name in ("x", *outputs))
    graph = helper.make_graph(
        nodes, "g", [x], results, [numpy_helper.from_array(TABLE.astype(dtype), "table")]
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(128,), (3, 128), (2, 3, 128), (2, 0, 128)])
def test_a_product_with_a_transposed_table_is_the_same_without_the_transpose(tmp_path, shape, dtype):
    path = saved(tmp_path / "it.onnx", dtype=dtype)
    copy = files.load_copy(path)
    assert {name: table.name for name, table in multiply_without_transposing(copy).items()} == {"t": "table"}
    assert len(copy.graph) == 1
    given = {"x": np.random.default_rng(1).normal(size=shape).astype(dtype)}
    (found,), (expected,) = (
        s.run(None, given) for s in (open_edited(copy, tmp_path, 1), open_session(path, 1))
    )
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-4 if dtype == np.float32 else 0.1)


@pytest.mark.parametrize("other_use", [{"reader": "Add"}, {"outputs": ("y", "t")}])
def test_a_transpose_that_anything_else_reads_stays(tmp_path, other_use):
    path = saved(tmp_path / "it.onnx", **other_use)
    copy = files.load_copy(path)
    assert not multiply_without_transposing(copy)
    assert ir.to_proto(copy) == ir.to_proto(files.load_copy(path))


def test_a_transposed_table_is_expected_to_be_held_three_times_while_it_loads(tmp_path):
    assert loading_bytes(saved(tmp_path / "it.onnx")) == 3 * TABLE.nbytes


def test_a_square_tensor_is_not_tied_to_its_transposed_view(tmp_path):
    square = nn.Linear(4, 4).weight.detach()
    state = {"a": square, "b": square.T, "c": square.view(torch.int32), "d": square.view(4, 4)}
    assert state_dict_names(files.load(saved(tmp_path / "it.onnx")), state, {})["tied"] == [["a", "d"]]


def test_a_table_is_read_once_to_tell_it_from_a_mask(tmp_path):
    model, reads = files.load(saved(tmp_path / "it.onnx")), []
    table = model.graph.initializers["table"]
    table.const_value = ir.LazyTensor(
        lambda: reads.append(1) or ir.tensor(TABLE), ir.DataType.FLOAT, ir.Shape(TABLE.shape)
    )
    assert weights_of(model) == weights_of(model) == {table: TABLE.size}
    assert len(reads) == 1
