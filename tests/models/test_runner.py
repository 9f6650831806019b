import math
from collections import namedtuple
from pathlib import Path

import msgspec
import pytest
import torch
from torch import nn

from weightsmith.checks.compare import output_error
from weightsmith.checks.sizes import size_cases
from weightsmith.errors import WeightsmithError
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner
from weightsmith.models.session import ModelSession
from weightsmith.schema.model import ModelSpec

A, B = torch.zeros(1), torch.ones(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed = nn.Linear(4, 1)
        self.seen = []

    def forward(self, a, b):
        return a - b

    def noisy(self, x):
        self.seen.append(x)
        self.last = x.add_(torch.rand_like(x))
        return x

    def at_most_four(self, x):
        return x + torch.arange(4)[: x.shape[1]]


def runner(inputs, **keys):
    spec = {
        "source": "model",
        "model": {"_target_": "tests.models.test_runner.Net"},
        "inputs": inputs,
        **keys,
    }
    spec = msgspec.convert(spec, ModelSpec)
    return ModelRunner(ModelSession(spec, None), spec, Path())


def sizes(call, dims, varied=None):
    model = runner({"x": {"shape": ["n", "m"]}}, call=call, dims=dims)
    return [tuple(case.dims.values()) for case in size_cases(model, varied)]


def test_an_input_goes_to_the_parameter_of_its_name():
    one = {"shape": [1]}
    assert runner({"b": one, "a": one}).run({"b": B, "a": A})["output"] == -1
    assert runner({"b": one, "c": one}).run({"b": B, "c": A})["output"] == -1


def test_a_call_is_seeded_and_leaves_the_inputs_and_the_model_alone():
    model, x = runner({"x": {"shape": [3]}}, call="noisy"), torch.zeros(3)
    assert torch.equal(model.run({"x": x})["output"], model.run({"x": x})["output"])
    assert not x.any() and model.module.seen == [] and not hasattr(model.module, "last")


def test_sizes_are_listed_or_implied():
    assert sizes("noisy", {"n": 1, "m": 4}) == [(1, 4), (2, 8)]
    assert sizes("noisy", {"n": [1, 5, 7], "m": [4]}) == [(1, 4), (5, 4), (7, 4)]
    assert sizes("noisy", {"n": 1, "m": [4, 6]}, ["m"]) == [(1, 4), (1, 6)]
    assert sizes("at_most_four", {"n": 1, "m": 4}) == [(1, 4), (2, 2)]


def test_a_size_that_the_model_fixes_is_an_error_only_where_it_is_claimed_to_be_dynamic():
    assert sizes("fixed", {"n": 1, "m": 4}) == [(1, 4), (2, 4)]
    with pytest.raises(WeightsmithError, match="dynamic 'm' can't be checked"):
        sizes("fixed", {"n": 1, "m": 4}, ["n", "m"])


@pytest.mark.parametrize(("name", "visible"), [("decoder_attention_mask", 1), ("src_key_padding_mask", 0)])
def test_a_random_mask_leaves_the_first_token_visible(name, visible):
    mask = runner({name: {"shape": [32, 4], "dtype": "bool"}}).example().inputs[name]
    assert (mask[:, 0] == visible).all() and 0 < mask[:, 1].sum() < 32


def test_a_call_that_the_model_lacks_lists_its_submodules():
    with pytest.raises(WeightsmithError, match=r"no method or submodule 'encoder'.*fixed"):
        runner({}, call="encoder").run({})


@pytest.mark.parametrize(
    ("value", "names", "expected"),
    [
        (A, [], {"output": 0}),
        ((A, None, [B]), [], {"output_0": 0, "output_2.0": 1}),
        (namedtuple("Pair", "a b")(A, B), [], {"a": 0, "b": 1}),
        ({"a": A, "b": B}, ["b"], {"b": 1}),
        ({"a": A, "b": B}, ["x", "y"], {"x": 0, "y": 1}),
    ],
)
def test_outputs_are_named(value, names, expected):
    assert {name: tensor.item() for name, tensor in name_outputs(value, names).items()} == expected


@pytest.mark.parametrize(
    ("value", "names", "message"),
    [(3, [], "without any tensor"), ((A, B), ["x"], "returns 2"), ({"a": A, "b": B}, ["b", "x"], "position")],
)
def test_ambiguous_outputs_are_refused(value, names, message):
    with pytest.raises(WeightsmithError, match=message):
        name_outputs(value, names)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([0.0, 0.5], [0.0, 0.0], 0.5),
        ([-math.inf, 3.0], [-math.inf, 2.0], 0.5),
        ([-3e38, 3.0], [-3e38, 2.0], 0.5),
        ([-65504.0, 3.0], [-1e9, 2.0], 0.5),
        ([0.0, 2.0], [-1e9, 2.0], math.inf),
        ([0.0, 2.0], [-math.inf, 2.0], math.inf),
        ([math.nan, 2.0], [1.0, 2.0], math.inf),
        ([[1.0, 1.0]], [1.0, 1.0], math.inf),
        ([True, False], [True, True], 0.5**0.5),
    ],
)
def test_comparison(actual, expected, error):
    assert output_error(torch.tensor(actual), torch.tensor(expected)) == pytest.approx(error)
