"""Small tensors are read, cast and hashed many at a time. That must not show in any result."""

import io
import pickle
import zipfile

import pytest
import safetensors.torch
import torch

from tests.checkpoints.oracle import assert_same, raw, rezipped, saved, weights_of
from weightsmith.checkpoints.pickles.unpickle import Unpickler
from weightsmith.checkpoints.writers.torch import write_torch
from weightsmith.engine.convert import convert
from weightsmith.errors import WeightsmithError
from weightsmith.tensors import batches
from weightsmith.tensors.batches import map_bytes
from weightsmith.tensors.digests import tensor_digest, tensor_digests
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import StreamTensor

DTYPES = [torch.float32] * 4 + [torch.float16, torch.bfloat16, torch.float64, torch.int64]
SHAPES = [(), (0,), (1,), (64,), (300,), (5, 7), (2, 0, 3), (2, 3, 4), (2, 1, 3, 2), (70, 70)]


def mixed_state(count=600):
    """Runs of like tensors, with ties, views, transposes and values that need care among them."""
    generator, state = torch.Generator().manual_seed(0), {}
    for n in range(count):
        values = torch.randn(SHAPES[n % len(SHAPES)], generator=generator) * 10.0 ** (n % 13 - 9)
        state[f"{n}.weight"] = values.to(DTYPES[n // 25 % len(DTYPES)])
    state["13.weight"][5], state["233.weight"][0] = float("nan"), 1e6
    state["43.weight"][1] = float("-inf")
    flat = torch.randn(900, generator=generator)
    state |= {f"view{n}.weight": part for n, part in enumerate(flat.split(9))}
    return state | {"tied.weight": state["4.weight"], "turned.weight": state["5.weight"].T}


@pytest.fixture(params=["zip", "legacy", "deflated"])
def source(request, tmp_path):
    path = saved(tmp_path / "a.pt", mixed_state(), request.param == "legacy")
    is_deflated = request.param == "deflated"
    return rezipped(path, tmp_path / "b.pt", compression=zipfile.ZIP_DEFLATED) if is_deflated else path


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_files_and_manifests_are_those_of_streaming_each_tensor(source, name, dtype, tmp_path, monkeypatch):
    def written(folder):
        convert(
            str(source),
            folder / name,
            [f"dtype={dtype}", "on_overflow=clamp", "check.accept=[empty-tensors]"],
            manifest=True,
        )
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    batched = written(tmp_path / "batched")
    monkeypatch.setattr(batches, "SMALL", 0)
    assert written(tmp_path / "streamed") == batched
    found = (
        torch.load(io.BytesIO(batched[name])) if name == "out.pt" else safetensors.torch.load(batched[name])
    )
    for key, value in mixed_state().items():
        if key not in ("13.weight", "233.weight") and value.is_floating_point():
            assert raw(found[key]) == raw(value.to(getattr(torch, dtype))), key


def test_an_overflow_in_a_batch_names_its_tensor(source, tmp_path):
    with pytest.raises(WeightsmithError, match=r"'233\.weight' holds 1e\+06"):
        convert(str(source), tmp_path / "out.pt", ["dtype=float16"])


def test_digests_are_those_of_each_tensor_alone(source):
    weights = weights_of(source)
    assert tensor_digests(weights) == {name: tensor_digest(tensor) for name, tensor in weights.items()}


@pytest.mark.parametrize(("length", "word"), [(3, "few"), (5, "many")])
def test_a_small_tensor_is_held_to_its_size(length, word):
    tensor = StreamTensor(FLOAT32, (4,), lambda: [torch.ones(length).numpy()])
    with pytest.raises(ValueError, match=f"too {word} bytes"):
        map_bytes(lambda _, pieces: list(pieces), [tensor])


@pytest.mark.parametrize("writer", ["zip", "legacy", "ours"])
def test_ordinary_tensors_are_unpickled_in_one_step_each(writer, tmp_path, monkeypatch):
    state = mixed_state()
    path = saved(tmp_path / "a.pt", state, writer == "legacy")
    if writer == "ours":
        write_torch(path := tmp_path / "b.pt", weights_of(tmp_path / "a.pt"))
    calls, call = [], Unpickler._call
    monkeypatch.setattr(Unpickler, "_call", lambda *arguments: calls.append(1) or call(*arguments))
    weights = weights_of(path)
    assert_same(weights, state)
    assert weights["tied.weight"] is weights["4.weight"]
    assert len(calls) < 20


def test_a_pickle_that_refers_to_the_inside_of_a_tensor(tmp_path):
    shape = (2, 3)

    class Sharing(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, torch.Tensor) or value.shape != shape:
                return NotImplemented
            function, (storage, offset, _, *rest) = value.__reduce_ex__(2)
            return function, (storage, offset, shape, *rest)

    module = type("pickle", (), {"Pickler": Sharing})
    state = {"a.weight": torch.randn(4), "b.weight": torch.randn(shape), "c.weight": torch.randn(shape)}
    torch.save(state, tmp_path / "a.pt", pickle_module=module)
    assert_same(weights_of(tmp_path / "a.pt"), state)
