"""Each private name of torch that the ONNX export uses is there, and does what is expected of it."""

import pytest
import torch
from torch import nn
from torch.distributions import Distribution, Normal
from torch.nn.utils import prune

from tests.formats.onnx import models
from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx.exporter_internals import (
    replacing_weights,
    torchscript_shift,
    unvalidated_distributions,
    withholding_weights,
)
from weightsmith.models.torch_internals import weight_hooks

PASSES = [
    "_jit_pass_onnx_graph_shape_type_inference",
    "_jit_pass_onnx_deduplicate_initializers",
    "_jit_pass_inline",
]


@pytest.mark.parametrize("name", PASSES)
def test_a_missing_pass_fails_the_export_by_its_name(tmp_path, monkeypatch, name):
    monkeypatch.delattr(torch._C, name)
    with pytest.raises(WeightsmithError, match=f"has no torch._C.{name}\\."):
        models.stage(tmp_path, models.partly_scripted, models.VECTOR, {})


def test_a_missing_translation_fails_by_its_name(monkeypatch):
    monkeypatch.delattr("torch.onnx._internal.torchscript_exporter.symbolic_opset11.__rshift_")
    with pytest.raises(WeightsmithError, match=r"has no torch\.onnx.*__rshift_"):
        torchscript_shift(None, None, None)


def test_the_exporter_neither_infers_from_large_weights_nor_writes_them(tmp_path, monkeypatch):
    infer, inferred_from = torch._C._jit_pass_onnx_graph_shape_type_inference, []

    def recording(graph, weights, opset):
        inferred_from.append(sorted(weights))
        infer(graph, weights, opset)

    monkeypatch.setattr(torch._C, "_jit_pass_onnx_graph_shape_type_inference", recording)
    layer = nn.Linear(256, 256)
    with withholding_weights() as withheld:
        torch.onnx.export(layer, (torch.ones(1, 256),), tmp_path / "it.onnx", dynamo=False)
    assert ["bias"] in inferred_from and ["bias", "weight"] not in inferred_from
    assert list(withheld) == ["weight"] and torch.equal(withheld["weight"], layer.weight)
    assert (tmp_path / "it.onnx").stat().st_size < layer.weight.nbytes / 10


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_the_hooks_that_compute_weights_are_found_and_put_back():
    layer = prune.identity(nn.utils.weight_norm(nn.Linear(2, 2)), "bias")
    assert list(weight_hooks(layer)) == ["weight", "bias"]
    with replacing_weights(layer, {"weight": torch.eye(2), "bias": torch.ones(2)}):
        assert layer(torch.ones(2)).tolist() == [2, 2] and "weight" in layer.state_dict()
    assert len(weight_hooks(layer)) == 2 and "weight" not in layer.state_dict()


def test_distributions_validate_again_after_the_block(monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)
    with unvalidated_distributions():
        Normal(0.0, -1.0)
    with pytest.raises(ValueError, match="scale"):
        Normal(0.0, -1.0)
