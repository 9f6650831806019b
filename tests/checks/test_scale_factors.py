"""A scale factor in float32 gives another size than torch's at a few sizes, and those are tried."""

import math

import numpy as np
import pytest
import yaml
from torch import nn
from torch.nn import functional

from tests.checks.models import staged
from weightsmith.checks import scale_factors
from weightsmith.checks.sizes import TooLargeError, size_probe

ONNX = {"format": "onnx", "exporter": "torchscript"}


class Scales(nn.Conv1d):
    def __init__(self, factor, stride):
        super().__init__(2, 2, 1, stride)
        self.factor = factor

    def forward(self, x):
        return functional.interpolate(super().forward(x), scale_factor=self.factor, mode="linear")


def scales(root, options, factor=0.7, stride=1, time=32):
    keys = {"inputs": {"x": {"shape": [1, 2, "time"]}}, "dims": {"time": time}}
    return staged(root, Scales, options, {"factor": factor, "stride": stride}, **keys)


@pytest.mark.parametrize("factor", [0.7, 0.35, 1.1, 1 / 3, 1.5])
@pytest.mark.parametrize(("stride", "size", "step"), [(1, 32, 1), (4, 33, 1), (1, 200, 8)])
def test_the_first_misrounded_size_is_found(tmp_path, factor, stride, size, step):
    def is_misrounded(time):
        length = math.ceil(time / stride)
        return int(length * factor) != int(np.float32(length) * np.float32(factor))

    time = {"size": size, "max": 2000, "multiple_of": step}
    inputs = scales(tmp_path, {}, factor, stride, time).materials.test_inputs(["time"])
    expected = list(filter(is_misrounded, range(step, 2001, step)))[:1]
    assert [found.size for found in inputs.misroundings] == expected


def test_an_onnx_file_fails_until_its_range_ends_before_that_size(tmp_path):
    failure = scales(tmp_path, ONNX).failures()["frozen-size"]
    assert "[1, 2, 63], and the source model's [1, 2, 62]" in failure and "scale_factor=0.7" in failure
    dims = yaml.safe_load(failure.rpartition("dims: ")[2])
    assert dims == {"time": {"size": 32, "max": 89}}
    assert scales(tmp_path, ONNX, **dims).warnings() == {}


@pytest.mark.parametrize(
    ("options", "factor"),
    [(ONNX, 1.5), (ONNX, 1 / 3), (ONNX | {"dynamic": False}, 0.7), ({"format": "torchscript"}, 0.7)],
)
def test_a_file_that_scales_as_torch_does_builds(tmp_path, options, factor):
    assert scales(tmp_path, options, factor).warnings() == {}


def test_a_size_that_is_too_large_to_try_fails_where_the_factor_is_rounded(tmp_path, monkeypatch):
    def probe(model, sizes):
        if sizes["time"] > 64:
            raise TooLargeError
        return size_probe(model, sizes)

    monkeypatch.setattr(scale_factors, "size_probe", probe)
    assert "max: 89" in scales(tmp_path, ONNX).failures()["frozen-size"]
    assert scales(tmp_path, {"format": "torchscript"}).warnings() == {}
