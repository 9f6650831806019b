"""Every check is fed a file that it must reject."""

import numpy as np
import onnx
import onnxruntime
import pytest
from torch import nn

from tests.formats.onnx.models import IMAGE, Classifier, scale_initializer, spoil, stage
from tests.staging import Staged
from weightsmith.errors import CheckError


def rename_input(model):
    model.graph.input[0].name = model.graph.node[0].input[0] = "other"


def fix_batch(model):
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = 1


def widen_output(model):
    model.graph.node[-1].output[0] = "narrow"
    model.graph.node.append(onnx.helper.make_node("Cast", ["narrow"], ["output"], to=onnx.TensorProto.DOUBLE))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE


def keep_first_row(model):
    """Right at the example size only."""
    model.graph.node[-1].output[0] = "all"
    model.graph.initializer.insert(0, onnx.numpy_helper.from_array(np.array([0]), "first"))
    model.graph.node.append(onnx.helper.make_node("Gather", ["all", "first"], ["output"]))


def reshape_to_one_row(model):
    model.graph.node[-1].output[0] = "all"
    model.graph.initializer.insert(0, onnx.numpy_helper.from_array(np.array([1, 5]), "row"))
    model.graph.node.append(onnx.helper.make_node("Reshape", ["all", "row"], ["output"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.graph.node.pop(0), "checker rejects"),
        (lambda model: setattr(model.opset_import[0], "version", 19), "opset is 19, not 18"),
        (lambda model: setattr(model, "ir_version", 11), "IR version is 11"),
        (lambda model: setattr(model.graph.node[0], "doc_string", "/home/a/net.py"), "exporter's notes"),
        (lambda model: model.metadata_props.pop(), "its metadata is {}"),
        (rename_input, r"its inputs are \['other'\]"),
        (fix_batch, r"float32 \[1, 3, 8, 8\]`, not `image: float32 \[batch"),
        (widen_output, "output: float64"),
        (keep_first_row, r"at batch=2.*shape \[1, 5\]"),
        (reshape_to_one_row, "fails at batch=2: onnxruntime can't run it"),
        (scale_initializer("head.bias", np.nan), "holds NaN"),
        (scale_initializer("body.3.weight", 1.01), r"first part at module 'body.3' \(Conv2d\)"),
        (scale_initializer("body.0.weight", 1.01), r"first part at module 'body.0'"),
        (scale_initializer("head.weight", 1.01), r"first part at module 'head' \(Linear\)"),
        (scale_initializer("emap", 2), "'emap' is not the array"),
        (lambda model: model.graph.initializer.append(model.graph.initializer.pop(0)), "last initializers"),
    ],
)
def test_a_spoiled_file_is_rejected(tmp_path, change, message):
    np.save(tmp_path / "emap.npy", np.ones(3))
    staged = stage(
        tmp_path, Classifier, IMAGE, {"initializers": {"emap": "emap.npy"}, "metadata": {"a": "b"}}
    )
    spoil(staged, change)
    with pytest.raises(CheckError, match=message):
        staged.check(alone=True)
    assert [file.name for file in staged.folder.iterdir()] == ["it.onnx"]


def test_the_session_of_the_judged_export_does_not_vouch_for_another_file(tmp_path):
    staged = stage(tmp_path, Classifier, IMAGE)
    spoil(staged, scale_initializer("head.weight", 2))
    with pytest.raises(CheckError, match="relative L2 error"):
        staged.check()


class Subtracts(nn.Module):
    def forward(self, x, unused, memory):
        difference = x - memory
        return difference, difference, memory


def stage_named(root):
    inputs = {name: {"shape": [1, 4]} for name in ("x", "unused", "memory")}
    recipe = {"source": "model", "model": {"_target_": f"{__name__}.Subtracts"}, "inputs": inputs}
    return Staged(root, recipe | {"outputs": ["a", "b", "kept"], "artifacts": {"it": {"format": "onnx"}}})


def test_unused_repeated_and_passed_on_tensors_keep_their_names(tmp_path):
    staged = stage_named(tmp_path)
    staged.check()
    feed = {name: np.full((1, 4), value, "f") for name, value in {"memory": 2, "unused": 0, "x": 7}.items()}
    found = onnxruntime.InferenceSession(staged.path).run(["kept", "b", "a"], feed)
    assert [array[0, 0] for array in found] == [2, 5, 5]


@pytest.mark.parametrize("swaps", [{"x": "memory", "memory": "x"}, {"a": "kept", "kept": "a"}])
def test_swapped_names_are_rejected(tmp_path, swaps):
    def swap(model):
        for port in (*model.graph.input, *model.graph.output):
            port.name = swaps.get(port.name, port.name)
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = [swaps.get(name, name) for name in names]

    staged = stage_named(tmp_path)
    spoil(staged, swap)
    with pytest.raises(CheckError, match=r"its (in|out)puts are"):
        staged.check()


def test_a_truncated_file_is_rejected(tmp_path):
    staged = stage(tmp_path, Classifier, IMAGE)
    staged.path.write_bytes(staged.path.read_bytes()[:-100])
    with pytest.raises(CheckError, match="checker rejects"):
        staged.check()


@pytest.mark.parametrize(
    ("options", "message"), [({"dtype": "float16"}, "but it holds"), ({"quantize": "dynamic"}, "nothing to")]
)
def test_a_float32_file_does_not_pass_for_a_smaller_one(tmp_path, options, message):
    staged = stage(tmp_path, Classifier, IMAGE, options, base={})
    staged.path.write_bytes(staged.materials.parent.path.read_bytes())
    with pytest.raises(CheckError, match=message):
        staged.check()
