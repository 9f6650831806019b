"""An export that has lost a branch on a value fails. One whose other side changes nothing is fine."""

import logging
import sys

import numpy as np
import pytest
import torch
from torch import nn

from tests.checks.models import Plain, noise, staged, with_data

ONNX = {"format": "onnx", "exporter": "torchscript"}


def require(condition):
    if not condition:
        raise ValueError("bad input")


class Branches(Plain):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(8, 4)
        self.special = 777

    def asserts(self, x):
        assert x.isfinite().all(), f"{x.max().item()} is not finite"
        return self(x)

    def raises_in_else(self, x):
        if x.isfinite().all():
            y = self(x)
        else:
            raise ValueError("not finite")
        return y

    def raises_in_a_helper(self, x):
        require(bool(x.abs().max() < 1e30))
        return self(x)

    def raises_on_two_conditions(self, x):
        is_bad = x.isnan().any() and x.isinf().any()
        require(not is_bad)
        return self(x)

    def exits(self, x):
        if x.isnan().any():
            sys.exit(1)
        return self(x)

    def reports(self, x):
        mean = x.mean().item()
        logging.getLogger("net").debug("mean %s, first %s", mean, x[0].tolist())
        if x.isnan().any():
            print("NaN found")
        return self(x)

    def copies(self, x):
        if x.isnan().any():
            x = x.clone()
        return self(x)

    def mends_nan(self, x):
        if x.isnan().any():
            x = x.nan_to_num()
        return self(x)

    def mends_in_place(self, x):
        if x.isnan().any():
            x[x.isnan()] = 0
        return self(x)

    def mends_on_two_conditions(self, x):
        if x.isnan().any() and x.isinf().any():
            x = x.nan_to_num()
        return self(x)

    def mends_after_an_assertion(self, x):
        if x.isnan().any():
            assert x.isinf().any()
            x = x.nan_to_num()
        return self(x)

    def takes_another_layer(self, x):
        return (self.other if x[0, 0] == 0.123 else self)(x)

    def looks_for_a_value(self, x):
        return self(-x if 777 in x else x)

    def looks_in_a_list(self, x):
        return self(-x if self.special in x[0].tolist() else x)

    def tests_a_number(self, x):
        number = int(x[0, 0] * 1e-6)
        return self(-x if number % 500 == 499 else x)

    def loops_over_what_it_finds(self, x):
        for row, column in (x == 777).nonzero().tolist():
            x[row, column] = 0
        return self(x)

    def normalises(self, x):
        if x.abs().max() > 50:
            x = x / x.abs().max()
        return self(x)

    def normalises_a_number(self, x):
        if x.abs().max().item() > 50:
            x = x / 50
        return self(x)

    def loops(self, x):
        for _ in range(int(x.abs().max() // 20) + 1):
            x = x * 0.5
        return self(x)


@pytest.mark.parametrize(
    "call",
    [
        "asserts",
        "raises_in_else",
        "raises_in_a_helper",
        "raises_on_two_conditions",
        "exits",
        "reports",
        "copies",
    ],
)
def test_a_branch_that_computes_nothing_else_is_not_lost(tmp_path, call, capsys):
    assert staged(tmp_path, Branches, ONNX, call=call).warnings() == {}
    assert "NaN found" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "call",
    [
        "mends_nan",
        "mends_in_place",
        "mends_on_two_conditions",
        "mends_after_an_assertion",
        "takes_another_layer",
        "looks_for_a_value",
        "looks_in_a_list",
        "tests_a_number",
        "loops_over_what_it_finds",
    ],
)
def test_a_branch_that_no_input_reaches_fails(tmp_path, call):
    failure = staged(tmp_path, Branches, ONNX, call=call).failures()["frozen-branch"]
    assert "tests/checks/test_branches.py:" in failure and "no input was found" in failure


@pytest.mark.parametrize("call", ["normalises", "normalises_a_number", "loops"])
def test_an_input_that_goes_the_other_way_is_found(tmp_path, call):
    failure = staged(tmp_path, Branches, ONNX, call=call).failures()["frozen-branch"]
    assert "scaled by" in failure and "Tracing freezes what tests/checks/test_branches.py:" in failure


def test_one_odd_sample_among_many_is_found(tmp_path):
    samples = noise(300, 8)
    samples[222, 0] = np.float32(0.123)
    artifact = staged(tmp_path, Branches, ONNX, call="takes_another_layer", **with_data(tmp_path, samples))
    assert "on sample 222" in artifact.failures()["frozen-branch"]


def test_inputs_keep_to_their_range(tmp_path):
    inputs = {"x": {"shape": ["batch", 8], "range": [0, 1]}}
    failure = staged(tmp_path, Branches, ONNX, call="normalises", inputs=inputs).failures()["frozen-branch"]
    assert "no input was found" in failure


@pytest.mark.parametrize("call", ["mends_nan", "normalises"])
def test_a_lost_branch_can_be_accepted(tmp_path, call):
    options = ONNX | {"check": {"accept": ["frozen-branch"]}}
    assert staged(tmp_path, Branches, options, call=call).check()["accepted"]["failures"]


def test_a_lossy_file_does_not_hide_a_lost_branch(tmp_path):
    options = ONNX | {"quantize": "dynamic", "check": {"tolerance": 9}}
    assert "frozen-branch" in staged(tmp_path, Branches, options, call="normalises").failures()


def test_a_script_keeps_its_branches(tmp_path):
    artifact = staged(tmp_path, Scripted, {"format": "torchscript", "method": "script"})
    assert artifact.warnings() == {}
    assert torch.jit.load(artifact.path)(torch.full((1, 8), torch.nan)).isfinite().all()


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Plain()

    def forward(self, x):
        if x.isnan().any():
            x = x.nan_to_num()
        return self.layer(x)
