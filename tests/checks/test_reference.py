"""The model that a recipe makes must be the one that was trained."""

import logging
import random

import numpy as np
import pytest
import torch
from torch import nn

from tests.checks.models import Plain, staged

ONNX = {"format": "onnx", "exporter": "torchscript"}
DRAWS = {
    "buffer": lambda: torch.randn(8),
    "attribute": lambda: torch.randn(8),
    "array": lambda: np.random.default_rng().normal(size=8).astype("f"),
    "numbers": lambda: torch.randperm(8).tolist(),
    "number": random.random,
    "seeded": lambda: torch.randn(8, generator=torch.Generator().manual_seed(7)),
    "table": lambda: torch.arange(8.0).sin(),
}


class Drawn(Plain):
    def __init__(self, how, is_used=True):
        super().__init__()
        self.is_used = is_used
        if how == "buffer":
            self.register_buffer("offset", DRAWS[how](), persistent=False)
        else:
            self.offset = DRAWS[how]()

    def forward(self, x):
        return super().forward(x + torch.as_tensor(self.offset) * self.is_used)


class Unregistered(Plain):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4)]

    def forward(self, x):
        return self.layers[0](super().forward(x))


class Sloped(Plain):
    def __init__(self, slope=0.01, width=4, title="net"):
        nn.Linear.__init__(self, 8, width)
        self.slope = slope

    def forward(self, x):
        return nn.functional.leaky_relu(super().forward(x) - 1, self.slope)


class HandsOn(Sloped):
    def __init__(self, **arguments):
        super().__init__(**arguments)


class Windowed(Plain):
    def __init__(self, window=512):
        super().__init__()
        self.window = window

    def forward(self, x):
        return super().forward(x[:, -self.window :]).mean(1)


class DrawsOnce(Plain):
    offset = None

    def forward(self, x):
        if self.offset is None:
            self.offset = torch.randn(8)
        return super().forward(x + self.offset)


def reporting(how, is_loaded=False):
    text = {
        "log": "Some weights were newly initialized: ['bias']",
        "print": "_IncompatibleKeys(missing_keys=['bias'], unexpected_keys=[])",
        "fine": "_IncompatibleKeys(missing_keys=[], unexpected_keys=['fc.bias'])",
    }[how]
    (logging.getLogger("library").warning if how == "log" else print)(text)
    model = Plain()
    if is_loaded:
        model.load_state_dict({"weight": torch.eye(4, 8), "bias": torch.ones(4)})
    return model


def from_checkpoint(root, model, options=ONNX, arguments=None, saved=None, **keys):
    state = Plain().state_dict()
    torch.save({"state_dict": state, "hyper_parameters": saved} if saved else state, root / "net.pt")
    return staged(root, model, options, arguments, source={"path": "net.pt"}, **keys)


@pytest.mark.parametrize("how", ["buffer", "attribute", "array", "numbers", "number"])
def test_random_values_that_no_checkpoint_holds_fail(tmp_path, how):
    assert "'offset'" in from_checkpoint(tmp_path, Drawn, arguments={"how": how}).failures()["random-values"]
    assert from_checkpoint(tmp_path, Drawn, arguments={"how": how, "is_used": False}).warnings() == {}


@pytest.mark.parametrize("how", ["seeded", "table"])
def test_values_that_the_constructor_always_makes_alike_are_fine(tmp_path, how):
    assert from_checkpoint(tmp_path, Drawn, arguments={"how": how}).warnings() == {}


def test_a_layer_in_a_plain_list_was_never_saved(tmp_path):
    failure = from_checkpoint(tmp_path, Unregistered, {"format": "safetensors"}).failures()["random-values"]
    assert "'layers.0.weight'" in failure


def test_a_random_weight_that_may_be_missing_fails(tmp_path):
    torch.save({"weight": torch.eye(4, 8)}, tmp_path / "net.pt")
    artifact = staged(tmp_path, Plain, ONNX, source={"path": "net.pt"}, load={"allow_missing": ["bias"]})
    assert "'bias'" in artifact.failures()["random-values"]


def test_without_inputs_a_doubt_is_a_warning(tmp_path):
    artifact = from_checkpoint(tmp_path, Drawn, {}, {"how": "buffer"}, inputs={})
    assert list(artifact.warnings()) == ["random-values"]


@pytest.mark.parametrize("how", ["log", "print"])
def test_a_constructor_that_reports_new_weights_fails_unless_they_are_replaced(tmp_path, how):
    assert (
        "initialised bias anew"
        in staged(tmp_path, reporting, arguments={"how": how}).failures()["new-weights"]
    )
    assert from_checkpoint(tmp_path, reporting, arguments={"how": how}).warnings() == {}
    loaded = staged(tmp_path, reporting, arguments={"how": how, "is_loaded": True})
    assert list(loaded.warnings()) == ["new-weights"]


def test_a_report_without_missing_keys_is_fine(tmp_path):
    assert staged(tmp_path, reporting, arguments={"how": "fine"}).warnings() == {}


def test_a_saved_argument_that_changes_the_outputs_fails(tmp_path):
    failure = from_checkpoint(tmp_path, Sloped, saved={"slope": 0.3, "title": "run 7"}).failures()
    assert "{_checkpoint_: hyper_parameters/slope}" in failure["hyperparameters"]
    assert from_checkpoint(tmp_path, Sloped, arguments={"slope": 0.3}, saved={"slope": 0.3}).warnings() == {}


def test_one_for_a_base_class_or_for_long_inputs_fails_too(tmp_path):
    assert "hyperparameters" in from_checkpoint(tmp_path, HandsOn, saved={"slope": 0.3}).failures()
    keys = {"inputs": {"x": {"shape": [1, "time", 8]}}, "dims": {"time": 8}}
    assert "hyperparameters" in from_checkpoint(tmp_path, Windowed, saved={"window": 128}, **keys).failures()


def test_numbers_that_the_first_call_draws_and_keeps_fail(tmp_path):
    assert "'offset'" in from_checkpoint(tmp_path, DrawsOnce).failures()["stateful-model"]


def test_one_that_changes_none_is_a_warning_and_one_that_the_weights_rule_out_is_nothing(tmp_path):
    assert list(from_checkpoint(tmp_path, Sloped, saved={"title": "run 7"}).warnings()) == ["hyperparameters"]
    assert from_checkpoint(tmp_path, Sloped, saved={"width": 224}).warnings() == {}
