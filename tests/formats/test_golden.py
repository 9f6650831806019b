"""The bytes of the weights formats are the same on every machine and with every version of a library.

A digest here changes only with a deliberate change of format, which gives users' releases new digests too.
"""

import hashlib
from collections import OrderedDict

import numpy as np
import pytest
import torch

from tests.staging import Staged

ENVELOPE = {
    "weights": "model",
    "copy": ["config"],
    "set": {"iteration": 0, "learning_rate": 0.0001},
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 2e-4, "betas": [0.8, 0.99], "eps": 1e-9},
}
HALF = {"dtype": "float16", "on_overflow": "clamp"}
BF16 = {"dtype": "bfloat16", "on_overflow": "clamp"}
GOLDEN = {
    "stripped": ({"format": "torch"}, "080ee742ff6b872c3d868d7be74fa7e2"),
    "half": ({"format": "torch", **HALF}, "1640e776e64a2450f7e01f1f5b2adc61"),
    "bf16": ({"format": "torch", **BF16}, "2883ae9ab4460a550db09e15d9f26e62"),
    "envelope": ({"format": "torch", **HALF, "envelope": ENVELOPE}, "170eaa9deaea71ee311adcb094d02478"),
    "safetensors": (
        {"format": "safetensors", "metadata": {"b": "2", "a": "é"}},
        "0ce3ea12fd24f20412d8a52b53ce6811",
    ),
    "shards": ({"format": "safetensors", **BF16, "shard_size": "10kB"}, "d5b5d6bd635ec61683a333214c6b7752"),
}


def noise(dtype, count):
    """Any bit patterns, NaNs and subnormals included, from a stream that no library's version changes."""
    data = hashlib.shake_128(str(dtype).encode()).digest(count * dtype.itemsize)
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(dtype)


@pytest.mark.parametrize("name", GOLDEN)
def test_bytes_are_pinned(tmp_path, name):
    weight = noise(torch.float32, 300_000).view(600, 500).T
    state = OrderedDict(weight=weight, tied=weight, steps=torch.tensor(70_000), _extra_state={"on": True})
    for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint16):
        state[str(dtype)] = noise(dtype, 2001)
    state._metadata = {"": {"version": 1}}
    torch.save({"state_dict": state, "config": [1, 2.5, "三", None, (b"x",)]}, tmp_path / "last.ckpt")
    options, expected = GOLDEN[name]
    recipe = {
        "source": {"path": "last.ckpt", "weights": "state_dict"},
        "model": {"_target_": "torch.nn.Linear", "in_features": 600, "out_features": 500, "bias": False},
        "load": {"allow_unexpected": ["*"]},
        "artifacts": {name: options},
    }
    staged = Staged(tmp_path, recipe)
    staged.check()
    files = b"".join(path.name.encode() + path.read_bytes() for path in sorted(staged.folder.iterdir()))
    assert hashlib.sha256(files).hexdigest()[:32] == expected
