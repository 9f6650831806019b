"""A streamed tensor is held to an ordinary one, and a pass of many calls to the same calls alone."""

import argparse
import copy
import random

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from weightsmith.errors import WeightsmithError
from weightsmith.models.independence import are_independent
from weightsmith.models.streaming import tensor as streamed_tensors
from weightsmith.models.streaming.loaders import streaming
from weightsmith.models.streaming.passes import in_one_pass
from weightsmith.models.streaming.tensor import StreamedTensor, in_memory, number_weights, row_blocks
from weightsmith.models.torch_interop import from_torch
from weightsmith.progress import ignore
from weightsmith.tensors.tensor import StreamTensor

pytestmark = pytest.mark.usefixtures("streamed")
SEED = 77


def on_disk(values, reads=None):
    """A streamed tensor that can only be read in order. `reads` gets an item each time that it is."""
    stored = from_torch(values)

    def pieces():
        if reads is not None:
            reads.append(1)
        return stored.chunks()

    return streamed_tensors.streamed(StreamTensor(stored.dtype, stored.shape, pieces))


def write_into_view(x, y):
    x = x.clone()
    x[2:5, 1:].mul_(3)
    x[0] = y[1]
    return x


def add_in_place(x, y):
    x = x.clone()
    before = x * 1
    x.data += y
    return x - 2 * before


STEPS = [
    lambda x, y: x.t().contiguous().view(x.shape),
    lambda x, y: x.half().float(),
    lambda x, y: x * y[:, :1] + y[0],
    lambda x, y: torch.cat([x, y])[3 : 3 + len(x)],
    lambda x, y: torch.cat([x, y], 1)[:, 2 : 2 + x.shape[1]],
    lambda x, y: torch.cat([torch.stack([x, y]), torch.stack([y, x])], 1)[1, 4 : 4 + len(x)],
    lambda x, y: torch.stack([x, y], -1).flatten(1).chunk(2, 1)[1],
    lambda x, y: (x.unflatten(1, (3, -1)) * y[:, :3, None]).flatten(1),
    lambda x, y: (x.contiguous().view(torch.int32) & -256).view(torch.float32),
    lambda x, y: x[:, :4] @ y[:4] / 4,
    lambda x, y: torch.zeros_like(x).copy_(y) + x.softmax(1),
    lambda x, y: copy.deepcopy(x.detach()).neg_() + 2 * x,
    lambda x, y: x.clone().unsqueeze_(0).squeeze_(0),
    write_into_view,
    add_in_place,
]


@pytest.mark.parametrize("seed", range(60))
def test_any_sequence_of_operations_gives_torchs_values(seed):
    torch.manual_seed(seed)
    plain, other = torch.randn(2, 20, 18)
    lazy = on_disk(plain)
    for step in random.Random(seed).choices(STEPS, k=4):
        plain = step(plain, other)
        if seed % 3:
            with streaming(SEED):
                lazy = step(lazy, on_disk(other))
        else:
            lazy = step(lazy, on_disk(other))
    assert isinstance(lazy, StreamedTensor) or not seed % 3
    x, ids = torch.randn(2, 40 if seed % 2 else 3, 18), torch.randint(20, (2, 5))
    with torch.no_grad():
        torch.testing.assert_close(in_memory(lazy), plain)
        torch.testing.assert_close(torch.cat(list(row_blocks(lazy))), plain)
        torch.testing.assert_close(
            functional.linear(x, lazy), functional.linear(x, plain), atol=1e-3, rtol=1e-4
        )
        torch.testing.assert_close(functional.embedding(ids, lazy), plain[ids])


def test_equality_sees_one_other_element_in_the_last_block():
    values = torch.randn(40, 30)
    other = values.clone()
    other[-1, -1] += 1
    assert torch.equal(on_disk(values), values) and not torch.equal(on_disk(values), on_disk(other))


def test_making_and_loading_a_model_reads_no_weight():
    def make():
        return nn.Sequential(nn.Embedding(30, 16, padding_idx=0), nn.Linear(16, 30))

    plain, reads = make(), []
    with streaming(SEED):
        model = make()
        state = {name: on_disk(value.half(), reads) for name, value in plain.state_dict().items()}
        reads.clear()
        model.load_state_dict(state)
    assert not reads and isinstance(model[1].weight, nn.Parameter)
    ids = torch.arange(30)
    with torch.no_grad():
        torch.testing.assert_close(model(ids), plain.half().float()(ids))


def test_a_constructor_that_sets_its_own_seed_gets_its_own_numbers():
    def make():
        torch.manual_seed(5)
        return nn.Linear(30, 30).weight, torch.randn(30, 30), torch.rand(3)

    with streaming(SEED):
        made = make()
    assert isinstance(made[1], StreamedTensor)
    assert all(map(torch.equal, made, make()))


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_the_libraries_loaders_give_streamed_tensors(tmp_path, save):
    state = {"large": torch.randn(30, 20).bfloat16(), "small": torch.arange(3)}
    save(state, tmp_path / "file")
    with streaming(SEED):
        load = torch.load if save is torch.save else safetensors.torch.load_file
        loaded = load(tmp_path / "file")
    assert isinstance(loaded["large"], StreamedTensor)
    assert all(torch.equal(loaded[name], state[name]) for name in state)


def test_a_tensor_inside_an_object_is_loaded_as_it_is(tmp_path):
    values = torch.randn(30, 20)
    torch.save({"args": argparse.Namespace(mean=values)}, tmp_path / "file")
    with streaming(SEED):
        loaded = torch.load(tmp_path / "file", weights_only=False)
    assert torch.equal(loaded["args"].mean, values)


def test_code_that_wants_a_weights_address_is_refused():
    with pytest.raises(WeightsmithError, match=r"can't be streamed.*address.*project\.max_memory"):
        on_disk(torch.ones(10, 10)).data_ptr()


class Experts(nn.Module):
    """Each input goes through the experts that it names, and then through a common layer."""

    def __init__(self, weights):
        super().__init__()
        self.experts = nn.ModuleList(nn.ParameterList([each]) for each in weights[:-1])
        self.last = nn.ParameterList([weights[-1]])

    @torch.no_grad()
    def forward(self, x, chosen):
        for index in chosen:
            x = functional.linear(x, self.experts[index][0]).tanh()
        return x @ self.last[0]


@pytest.mark.parametrize(("is_crowded", "expected_reads"), [(False, 4), (True, 9)])
def test_calls_that_go_different_ways_share_one_read_of_each_weight(is_crowded, expected_reads):
    values, reads = torch.randn(4, 9, 9), []
    plain, model = Experts(values), Experts([on_disk(each, reads) for each in values])
    number_weights(model)
    inputs = [
        (torch.randn(rows, 9), chosen) for rows, chosen in [(1, [2]), (3, [0, 1]), (2, []), (5, [0, 2])]
    ]
    calls = [lambda each=each: model(*each) for each in inputs]
    results = dict(in_one_pass(calls, lambda: is_crowded, lambda: False, ignore))
    assert len(reads) == expected_reads
    torch.testing.assert_close(results, {index: plain(*each) for index, each in enumerate(inputs)})


def test_a_call_that_fails_leaves_the_others_their_results():
    model = Experts([on_disk(each) for each in torch.randn(2, 9, 9)])
    calls = [lambda chosen=chosen: model(torch.ones(1, 9), chosen) for chosen in ([0], [0, 5], [])]
    assert sorted(dict(in_one_pass(calls, lambda: False, lambda: False, ignore))) == [0, 2]


@pytest.mark.parametrize(
    ("is_shared", "scales", "expected"),
    [
        (False, [1, 2], True),
        (True, [1, 2], False),
        (True, [None, 1, 2, 1, None], False),
        (True, [1, 1], None),
    ],
)
def test_calls_that_share_a_value_are_found_although_their_labels_are_the_same(is_shared, scales, expected):
    weight, shared = on_disk(torch.randn(9, 9)), {}

    @torch.no_grad()
    def label(scale):
        kept = shared if is_shared else {}
        kept["x"] = torch.ones(1, 9) * scale
        functional.linear(kept["x"], weight)
        return {"label": functional.linear(kept["x"], weight).argmax(1)}

    assert are_independent([lambda scale=scale: label(scale) for scale in scales]) is expected
