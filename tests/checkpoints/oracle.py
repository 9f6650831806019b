"""torch as the judge of what a reader should give, and ways to make and spoil checkpoints."""

import zipfile

import pytest
import torch

from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import CHUNK


def saved(path, tree, legacy=False, **options):
    torch.save(tree, path, _use_new_zipfile_serialization=not legacy, **options)
    return path


def weights_of(path, place=None):
    return find_weights(open_checkpoint(path), place)[1]


def raw(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def assert_same(weights, state):
    """Names, order, dtypes, shapes and bits, in chunks as `Tensor.chunks` promises them."""
    assert list(weights) == list(state)
    for name, expected in state.items():
        tensor = weights[name]
        assert (f"torch.{tensor.dtype}", tensor.shape) == (str(expected.dtype), tuple(expected.shape)), name
        chunks = list(tensor.chunks())
        assert all(chunk.size == CHUNK for chunk in chunks[:-1]), name
        assert all(chunk.dtype == tensor.dtype.storage and chunk.flags.c_contiguous for chunk in chunks), name
        assert b"".join(chunk.tobytes() for chunk in chunks) == raw(expected), name


def refusal(path, place=None):
    """The message that reading all of it ends with, less the folder, which has the test's name."""
    with pytest.raises(WeightsmithError) as caught:
        for tensor in weights_of(path, place).values():
            tensor.array()
    return str(caught.value).replace(f"{path if path.is_dir() else path.parent}", "")


def rezipped(path, target, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """`change` gives each member's new content, or None to leave it out."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return target


def flip_bit_in(path, content):
    data = bytearray(path.read_bytes())
    data[data.index(content) + len(content) // 2] ^= 1
    path.write_bytes(data)
    return path


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.Linear(4, 2, bias=False)
    )


def adam_state(model):
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        optimizer.state[parameter] = {
            "step": torch.tensor(1.0),
            "exp_avg": torch.rand_like(parameter),
            "exp_avg_sq": torch.rand_like(parameter),
        }
    return optimizer.state_dict()
