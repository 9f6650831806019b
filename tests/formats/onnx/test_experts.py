"""Quantizing layers that keep their experts in one tensor, however they read it."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.formats.onnx import models
from tests.formats.onnx.test_quantize import stage as stage_variant
from weightsmith.formats.onnx import files

TOKENS = {"x": {"shape": ["batch", 32]}, "chosen": {"shape": ["batch", 2], "dtype": "int64", "range": [0, 8]}}
# For tokens of [batch, 32] and a stack of [8, 32, 41], the results of each token's two chosen experts.
WAYS = {
    "right": lambda x, stack, chosen: (x[:, None, None] @ stack[chosen]).squeeze(2),
    "left": lambda x, stack, chosen: (stack.transpose(1, 2)[chosen] @ x[:, None, :, None]).squeeze(3),
    "einsum": lambda x, stack, chosen: torch.einsum("bi,bkio->bko", x, stack[chosen]),
    "two indices": lambda x, stack, chosen: torch.einsum(
        "bi,bkio->bko", x, stack.view(2, 4, 32, 41)[chosen // 4, chosen % 4]
    ),
    "all, by einsum": lambda x, stack, chosen: of_all(torch.einsum("bi,eio->beo", x, stack), chosen),
    "all, by product": lambda x, stack, chosen: of_all((x @ stack).transpose(0, 1), chosen),
    "all, in a loop": lambda x, stack, chosen: of_all(torch.stack([x @ each for each in stack], 1), chosen),
}


def of_all(results, chosen):
    return results.gather(1, chosen[..., None].expand(-1, -1, results.shape[-1]))


class Experts(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way = way
        # One scale for all of them would leave nothing of the smallest.
        self.stack = nn.Parameter(torch.randn(8, 32, 41) * torch.logspace(-3, 1, 8)[:, None, None])

    def forward(self, x, chosen):
        return nn.functional.normalize(WAYS[self.way](x, self.stack, chosen), dim=-1)


def stage(root, way, variant, export=None):
    return stage_variant(root, Experts, TOKENS, variant, export, way=way)


def weight_bytes(path):
    return sum(tensor.nbytes for _, tensor in files.initializers(files.load(path)))


def assert_is_small_and_right(staged, tolerance):
    assert staged.details["quantization"]["share"] == 1
    assert weight_bytes(staged.path) < 0.31 * weight_bytes(staged.materials.parent.path)
    assert "left-in-float" not in staged.notes()
    x, chosen = torch.randn(4, 32), torch.arange(8).view(4, 2)
    (found,) = models.session(staged).run(None, {"x": x.numpy(), "chosen": chosen.numpy()})
    expected = staged.materials.model().module(x, chosen).detach().numpy()
    assert np.linalg.norm(found - expected, axis=-1).max() < tolerance


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("mode", "tolerance"), [("dynamic", 0.03), ("int4", 0.2)])
def test_stacked_experts_are_quantized(tmp_path, way, mode, tolerance):
    assert_is_small_and_right(stage(tmp_path, way, {"quantize": mode}), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["right", "two indices", "all, by einsum"])
def test_also_as_dynamo_looks_them_up(tmp_path, way):
    assert_is_small_and_right(stage(tmp_path, way, {"quantize": "dynamic"}, {"exporter": "dynamo"}), 0.03)


def test_keep_int8_and_the_oldest_opset_take_them(tmp_path):
    assert_is_small_and_right(stage(tmp_path, "right", {"quantize": "int4", "keep_int8": ["stack"]}), 0.03)
    assert_is_small_and_right(stage(tmp_path, "right", {"quantize": "dynamic"}, {"opset": 11}), 0.03)


class NarrowTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.randn(8, 256, 2)), nn.Linear(32, 2)

    def forward(self, x, chosen):
        return self.table[chosen] + self.head(x)[:, None, None]


def test_the_note_does_not_recommend_the_quantizer_that_was_used(tmp_path):
    note = stage_variant(tmp_path, NarrowTable, TOKENS, {"quantize": "dynamic"}).notes()["left-in-float"]
    assert "`quantize: dynamic` takes" not in note and "`dtype: float16`" in note
