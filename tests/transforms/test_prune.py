import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import prune as torch_prune

from weightsmith.errors import WeightsmithError
from weightsmith.models.torch_interop import from_state_dict, to_state_dict
from weightsmith.schema.artifact import Prune
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import CHUNK, StreamTensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.prune import describe_sparsity, measure_sparsity, prune

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


def pruned(state, threads=2, **spec):
    return to_state_dict(prune(from_state_dict(state), Prune(**spec), threads))


def by_stable_sort(tensors, sparsity):
    flat = torch.cat([tensor.double().flatten() for tensor in tensors])
    flat[flat.abs().argsort(stable=True)[: round(sparsity * len(flat))]] = 0
    return flat + 0.0


def assert_same_numbers(tensors, expected):
    found = torch.cat([tensor.double().flatten() for tensor in tensors])
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert not found[found == 0].signbit().any()


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Linear(16, 5))


@pytest.mark.parametrize("scope", ["global", "layer"])
def test_equals_torchs_own_pruning(scope):
    model = network()
    found = pruned(model.state_dict(), sparsity=0.7, scope=scope)
    layers = [(model[0], "weight"), (model[2], "weight")]
    for group in [layers] if scope == "global" else [[layer] for layer in layers]:
        torch_prune.global_unstructured(group, torch_prune.L1Unstructured, amount=0.7)
    for layer in layers:
        torch_prune.remove(*layer)
    torch.testing.assert_close(dict(found), dict(model.state_dict()), rtol=0, atol=0)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    dtypes=st.lists(st.sampled_from(FLOATS), min_size=1, max_size=3),
    sparsity=st.sampled_from([0, 1]) | st.floats(0, 1),
    most=st.sampled_from([0, 5, 1000]),
    coarse=st.booleans(),
    seed=st.integers(0, 99),
)
def test_is_exact_for_any_dtypes_ties_and_number_of_passes(dtypes, sparsity, most, coarse, seed):
    torch.manual_seed(seed)
    state = {}
    for index, dtype in enumerate(dtypes):
        tensor = torch.randn(5, 7, dtype=torch.float64)
        state[f"w{index}"] = (tensor.round() if coarse else tensor).to(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("weightsmith.transforms.prune.MOST_CANDIDATES", most)
        found = pruned(state, sparsity=sparsity)
    assert [tensor.dtype for tensor in found.values()] == dtypes
    assert_same_numbers(found.values(), by_stable_sort(state.values(), sparsity))


@pytest.mark.parametrize("threads", [1, 3])
def test_equal_magnitudes_go_in_order_across_chunks_and_tensors(threads, monkeypatch):
    monkeypatch.setattr("weightsmith.transforms.prune.MOST_CANDIDATES", 1000)
    state = {"a": torch.ones(2, 100), "b": -torch.ones(3, CHUNK), "c": torch.ones(2, 100)}
    flat = torch.cat([tensor.flatten() for tensor in pruned(state, threads, sparsity=0.5).values()])
    assert not flat[: len(flat) // 2].any()
    assert flat[len(flat) // 2 :].all()


@pytest.mark.parametrize("most", [0, 100])
def test_nan_and_infinity_are_the_largest(most, monkeypatch):
    monkeypatch.setattr("weightsmith.transforms.prune.MOST_CANDIDATES", most)
    weight = torch.tensor([[-float("nan"), 1e38, -float("inf"), 1e-45]])
    for sparsity in (0.25, 0.5, 0.75, 1):
        assert_same_numbers(
            pruned({"w": weight}, sparsity=sparsity).values(), by_stable_sort([weight], sparsity)
        )


def test_a_tied_tensor_counts_once_and_stays_tied():
    small, large = torch.full((2, 2), 1.0), torch.full((2, 2), 2.0)
    state = {"embed": small, "body": large, "head": small}
    found = pruned(state, sparsity=0.75)
    assert found["head"] is found["embed"]
    assert (found["embed"].count_nonzero(), found["body"].count_nonzero()) == (0, 2)
    assert pruned(state, sparsity=1, except_=("head",))["embed"].all()


@pytest.mark.parametrize(
    ("spec", "zeroed"),
    [
        ({}, ["0.weight", "2.weight"]),
        ({"only": ("*",)}, ["0.weight", "2.weight"]),
        ({"only": ("0.*",)}, ["0.weight"]),
        ({"only": ("2.*", "0.bias")}, ["0.bias", "2.weight"]),
        ({"except_": ("0.*",)}, ["2.weight"]),
    ],
)
def test_which_tensors_are_pruned(spec, zeroed):
    state = network().state_dict() | {"ids": torch.ones(2, 2, dtype=torch.int64), "empty": torch.ones(0, 2)}
    found = pruned(state, sparsity=1, **spec)
    assert [name for name in state if not torch.equal(found[name], state[name])] == zeroed


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"sparsity": 0.5, "only": ("3.*",)}, r"prune.only: '3\.\*' matches no tensor"),
        ({"sparsity": 0.5, "except_": ("2",)}, r"prune.except: .* Did you mean '2\.\*'"),
        ({"sparsity": 0.5, "only": ("*tracked",)}, "int64.*needs floating"),
        ({"sparsity": 0.5, "except_": ("*",)}, "leaves nothing"),
        ({"pattern": "2:4", "only": ("0.*",)}, r"0.weight \(float32 \[8, 3, 3, 3\]\).*multiple of 4"),
    ],
)
def test_a_choice_that_prunes_nothing_is_refused(spec, message):
    with pytest.raises(WeightsmithError, match=message):
        pruned(network().state_dict(), **spec)


def test_weights_without_a_matrix_are_refused():
    with pytest.raises(WeightsmithError, match="nothing to prune"):
        pruned({"bias": torch.ones(4)}, sparsity=0.5)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(6, 12), (5, 8, 3), (600, 52, 3, 3)])
def test_two_of_four_keeps_the_largest_along_the_input_channels(dtype, shape):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * 3).round().to(dtype)
    groups = weight.double().movedim(1, -1).reshape(-1, 4)
    expected = groups.scatter(1, groups.abs().argsort(stable=True)[:, :2], 0)
    found = pruned({"w": weight}, pattern="2:4")["w"]
    assert_same_numbers([found.double().movedim(1, -1)], expected.flatten())


def test_two_of_four_leaves_an_rgb_stem_dense():
    found = pruned(network().state_dict(), pattern="2:4")
    assert found["0.weight"].all()
    assert found["2.weight"].count_nonzero() == 40


@pytest.mark.parametrize("spec", [{"sparsity": 0.9}, {"sparsity": 0.9, "scope": "layer"}, {"pattern": "2:4"}])
def test_memory_is_far_below_one_tensor(spec):
    chunk = np.random.default_rng(0).standard_normal(CHUNK, np.float32)
    weights = Weights({"w": StreamTensor(FLOAT32, (64, CHUNK), lambda: [chunk] * 64)})
    tracemalloc.start()
    try:
        zeros = measure_sparsity(prune(weights, Prune(**spec), 1))["zeros"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert zeros == round(spec.get("sparsity", 0.5) * 64 * CHUNK)
    assert peak < weights.nbytes / 5


def test_sparsity_counts_both_zeros_and_a_tie_once():
    shared = torch.tensor([0.0, -0.0, float("nan"), 1.0], dtype=torch.bfloat16)
    state = {
        "a": shared,
        "b": shared,
        "ids": torch.tensor([-128, 0], dtype=torch.int8),
        "none": torch.ones(0),
    }
    measured = measure_sparsity(from_state_dict(state))
    assert (measured["zeros"], measured["elements"], measured["sparsity"]) == (3, 6, 0.5)
    assert [row["zeros"] for row in measured["tensors"].values()] == [2, 2, 1, 0]
    assert describe_sparsity(measured) == "50% zeros"
    assert describe_sparsity({"zeros": 99_999, "elements": 100_000, "sparsity": 0.99999}) == "99.9% zeros"
