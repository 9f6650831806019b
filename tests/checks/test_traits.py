"""Checks share their calls of the model, and still see all that separate calls would."""

import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.checks.models import Plain
from tests.staging import Staged
from weightsmith.checks.evidence import carried_state, warn_of_what_a_graph_loses
from weightsmith.checks.traits import traits_of
from weightsmith.errors import CheckError

TKDNN = {"format": "tkdnn"}
TORCHSCRIPT = {"format": "torchscript"}


class Keeps(Plain):
    """Each call keeps state in another way, with too small an effect to fail a comparison."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))
        self.by_name, self.in_order = {"count": 0}, [0]
        self.apart = SimpleNamespace(count=0, first=None, calls=0)

    def moved(self, x, count):
        return self(x) * (1 + 3e-5 * min(count, 1))

    def nothing(self, x):
        self.apart.calls += 1
        return self(x)

    def in_a_dict(self, x):
        self.by_name["count"] += 1
        return self.moved(x, self.by_name["count"] - 1)

    def in_a_list(self, x):
        self.in_order[0] += 1
        return self.moved(x, self.in_order[0] - 1)

    def behind_a_buffer(self, x):
        self.count.numpy()[0] += 1
        return self.moved(x, float(self.count) - 1)

    def in_an_object(self, x):
        self.apart.count += 1
        return self(x) * (1 + 1.5e-5 * self.apart.count)

    def an_average(self, x):
        """It starts at its first input, so two calls on that alone are alike."""
        mean = float(x.mean())
        self.apart.first = mean if self.apart.first is None else (self.apart.first + mean) / 2
        return self(x) + self.apart.first

    def from_its_second_call(self, x):
        self.apart.count += 1
        return self(x) * min(self.apart.count, 2)

    def only_in_inference_mode(self, x):
        return self(x) * (2 if torch.is_inference_mode_enabled() else 1)

    def rounds_by_threads(self, x):
        return self(x) * torch.get_num_threads()

    def with_numpy(self, x):
        return self(x) + np.random.rand()

    def with_python(self, x):
        return self(x) + random.random()


def staged(root, options, call):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.Keeps"},
        "call": call,
        "inputs": {"x": {"shape": [1, 8]}},
        "artifacts": {"it": options},
    }
    return Staged(root, recipe)


def test_a_tkdnn_build_calls_the_model_three_times(tmp_path):
    artifact = staged(tmp_path, TKDNN, "nothing")
    assert artifact.warnings() == {}
    assert artifact.materials.model().module.apart.calls == 3


def test_checking_an_export_takes_at_most_three_more_calls(tmp_path):
    artifact = staged(tmp_path, TORCHSCRIPT, "nothing")
    module = artifact.materials.model().module
    module.apart.calls = 0
    assert artifact.warnings() == {}
    # One is the second case, one repeats it, and one is traced to look for branches.
    assert module.apart.calls <= 3


@pytest.mark.parametrize("call", ["in_a_dict", "in_a_list", "behind_a_buffer", "in_an_object", "an_average"])
@pytest.mark.parametrize("is_second_between", [False, True])
def test_state_is_seen_wherever_it_is_kept(tmp_path, call, is_second_between):
    materials = staged(tmp_path, {"format": "torch"}, call).materials
    model, warnings = materials.model(), {}
    first, second = materials.test_inputs(()).usual
    traits_of(model, second if is_second_between else None)
    warn_of_what_a_graph_loses(model, first, second, warnings.__setitem__)
    assert list(warnings) == ["stateful-model"]


@pytest.mark.parametrize(("call", "is_stateful"), [("rounds_by_threads", False), ("in_an_object", True)])
def test_more_threads_in_the_check_than_in_the_export_are_no_state(tmp_path, call, is_stateful):
    materials = staged(tmp_path, {"format": "torch"}, call).materials
    model, session = materials.model(), materials.session()
    session.machine = dataclasses.replace(session.machine, threads=session.spec.threads + 1)
    first, second = materials.test_inputs(()).usual
    model.record(first)
    model.record(second)
    with session.checking():
        assert bool(carried_state(model, first, second)) == is_stateful


@pytest.mark.parametrize("call", ["in_a_dict", "in_a_list"])
def test_state_is_seen_after_a_trace(tmp_path, call):
    assert list(staged(tmp_path, TKDNN, call).failures()) == ["stateful-model"]


@pytest.mark.parametrize("call", ["from_its_second_call", "only_in_inference_mode"])
def test_a_trace_that_no_other_call_repeats_is_no_reference(tmp_path, call):
    with pytest.raises(CheckError, match="relative L2 error"):
        staged(tmp_path, TKDNN, call).check()


@pytest.mark.parametrize(("call", "words"), [("with_numpy", "numpy.random"), ("with_python", "`random`")])
def test_numbers_that_a_trace_has_frozen_fail_its_check(tmp_path, call, words):
    with pytest.raises(CheckError, match=words):
        staged(tmp_path, TKDNN, call).check()
