import dataclasses
import hashlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.project import REPOSITORY
from tests.staging import Staged
from weightsmith.errors import CheckError
from weightsmith.models.torch_interop import to_state_dict


def stage(root, state, **keys):
    torch.save(state, root / "model.pt")
    return Staged(root, {"source": {"path": "model.pt"}, "artifacts": {"s": {"format": "sparse"} | keys}})


def scrambled(*shape):
    """Numbers in [-1, 1) that no library's random generator has a say in."""
    integers = np.arange(np.prod(shape), dtype=np.uint64) ** 2 * 2654435761 % 65521
    return torch.from_numpy(integers.astype(np.float32) / 32768 - 1).reshape(shape)


def test_ninety_percent_zeros_take_under_fourteen_percent(tmp_path):
    state = {"conv": scrambled(128, 64, 3, 3), "fc": scrambled(100, 512), "bias": scrambled(100)}
    staged = stage(tmp_path, state, prune={"sparsity": 0.9})
    assert staged.check() == {"read_back": {"tensors": 3}}
    assert staged.path.name == "s.sparse.safetensors"
    assert staged.path.stat().st_size <= 0.14 * sum(tensor.nbytes for tensor in state.values())
    assert staged.format.summary(staged.details) == "89.9% zeros"
    stored, rows = load_file(staged.path), staged.details["sparsity"]["tensors"]
    assert rows["bias"] == {"zeros": 0, "elements": 100, "sparsity": 0, "encoding": "dense", "size": 400}
    assert rows["fc"]["size"] == stored["fc:values"].nbytes + stored["fc:mask"].nbytes
    assert rows["fc"]["zeros"] == 51200 - len(stored["fc:values"])


def test_a_forgotten_mask_shows_in_the_summary(tmp_path):
    staged = stage(tmp_path, {"model": {"w": torch.ones(9, 9)}, "mask": {"w": torch.eye(9)}})
    assert "no smaller than dense (see source.mask" in staged.format.summary(staged.details)


def test_a_checkpoint_masked_by_multiplying_is_still_small_and_exact(tmp_path):
    weight = scrambled(300, 300)
    weight *= weight.abs() > 0.9
    staged = stage(tmp_path, {"w": weight})
    assert staged.path.stat().st_size < 0.17 * weight.nbytes
    assert staged.format.read(staged.path)["w"].array().tobytes() == weight.numpy().tobytes()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_values_that_the_cast_flushes_are_left_out(tmp_path, dtype):
    weight = torch.full((10, 10), 1e-42) + torch.eye(10) / 3
    staged = stage(tmp_path, {"w": weight}, dtype=dtype)
    staged.check(alone=True)
    assert torch.equal(load_file(staged.path)["w:values"], weight.diag().to(getattr(torch, dtype)))


def test_torch_to_sparse_to_torch_gives_the_bytes_of_torch_to_torch(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 9))
    model[2].weight = model[0].weight
    state = model.state_dict()
    state["0.weight"].relu_()
    state["2._extra_state"] = {"steps": 3, "names": ["a"]}
    staged = stage(tmp_path, state)
    staged.check()
    assert staged.details["sparsity"]["tensors"]["2.weight"]["encoding"] == "tied"
    files = [
        Staged(tmp_path, {"source": {"path": path}, "artifacts": {name: {"format": "torch"}}}).path
        for name, path in (("direct", "model.pt"), ("back", str(staged.path)))
    ]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert torch.load(files[1])._metadata == state._metadata


def test_entries_that_json_cannot_hold_are_named(tmp_path):
    staged = stage(tmp_path, {"w": torch.eye(4), "a._extra_state": {1: (2, 3)}, "b._extra_state": "text"})
    assert "can't hold a._extra_state, so" in staged.failures()["state-left-out"]
    assert staged.format.summary(staged.details) == "75% zeros, can't hold a._extra_state"
    assert to_state_dict(staged.format.read(staged.path))["b._extra_state"] == "text"


@pytest.mark.parametrize("encoding", ["bitmask", "csr", "coo"])
@pytest.mark.parametrize("alone", [False, True])
def test_the_check_sees_any_changed_byte_of_data(tmp_path, encoding, alone):
    staged = stage(tmp_path, {"w": torch.eye(3, 5)}, encoding=encoding)
    assert staged.details["sparsity"]["tensors"]["w"]["encoding"] == encoding
    good = staged.path.read_bytes()
    for offset in range(8 + int.from_bytes(good[:8], "little"), len(good)):
        staged.path.write_bytes(good[:offset] + bytes([good[offset] ^ 1]) + good[offset + 1 :])
        with pytest.raises(CheckError):
            staged.check(alone)


@pytest.mark.parametrize(
    ("keys", "digest"),
    [
        ({"prune": {"sparsity": 0.9}}, "36f18ba9caee3a48"),
        (
            {"prune": {"sparsity": 0.99, "scope": "layer"}, "encoding": "csr", "dtype": "float16"},
            "e5446158d45568cb",
        ),
        ({"prune": {"pattern": "2:4"}, "encoding": "coo", "dtype": "bfloat16"}, "00e052adf8a13597"),
    ],
)
def test_golden_bytes(tmp_path, keys, digest):
    shared = scrambled(700, 400)
    state = {"embed": shared, "conv": scrambled(16, 8, 3, 3), "steps": torch.tensor(7), "head": shared}
    staged = stage(tmp_path, state, **keys)
    assert hashlib.sha256(staged.path.read_bytes()).hexdigest()[:16] == digest
    for threads in (1, 4):
        staged.context = dataclasses.replace(staged.context, threads=threads)
        staged.start_again()
        assert staged.format.write(staged.materials, tmp_path / "again") == staged.details
        assert (tmp_path / "again").read_bytes() == staged.path.read_bytes()


def test_planning_needs_no_numpy_and_building_no_torch(tmp_path):
    script = f"""
import sys
import weightsmith.formats.m2m.format, weightsmith.formats.sparse
assert "numpy" not in sys.modules
from tests.staging import Staged
source = dict(path={str(REPOSITORY / "examples/lottery/embedded.pt")!r}, mask=dict(key="mask"))
for name in ("sparse", "m2m"):
    artifacts = {{name: dict(format=name, prune=dict(sparsity=0.95))}}
    Staged({str(tmp_path)!r}, dict(source=source, artifacts=artifacts)).check()
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
