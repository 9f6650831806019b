"""The writers, with torch, safetensors and zipfile as the readers."""

import errno
import json
import pickle
import threading
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from weightsmith.checkpoints.writers import file as write_file
from weightsmith.checkpoints.writers import safetensors as safetensors_writer
from weightsmith.checkpoints.writers import zip_archive as write_zip
from weightsmith.checkpoints.writers.safetensors import write_safetensors
from weightsmith.checkpoints.writers.torch import write_torch
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES, FLOAT32
from weightsmith.tensors.tensor import CHUNK, ArrayTensor, StreamTensor
from weightsmith.tensors.weights import Weights

QUICK = settings(max_examples=60, derandomize=True, deadline=None, database=None)
WRITERS = {
    "torch": lambda path, tensors, threads=None: write_torch(path, Weights(tensors), threads),
    "safetensors": lambda path, tensors, threads=None: write_safetensors(path, tensors, {}, threads),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def random_tensor(dtype, shape, seed=0):
    count = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "bool" else 256, count, np.uint8)
    return ArrayTensor(data.view(dtype.storage).reshape(shape), dtype)


def state_dicts(dtypes):
    shapes = st.lists(st.integers(0, 4), max_size=4)
    tensors = st.builds(random_tensor, st.sampled_from(dtypes), shapes, st.integers(0, 99))
    return st.dictionaries(st.text(max_size=8), tensors, min_size=1, max_size=6)


def assert_holds(loaded, tensors):
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (loaded[name].dtype, loaded[name].shape) == (getattr(torch, tensor.dtype.name), tensor.shape)
        if tensor.size:
            assert loaded[name].reshape(-1).view(torch.uint8).numpy().tobytes() == tensor.array().tobytes()


hashable = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(2**200), 2**200)
    | st.floats(allow_nan=False)
    | st.text(st.characters())
    | st.binary()
    | st.complex_numbers(allow_nan=False)
)
plain_data = st.recursive(
    hashable | st.binary().map(bytearray),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(hashable, inner),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("written")


@QUICK
@given(state_dicts(list(DTYPES.values())), st.booleans())
def test_torch_loads_any_tensors(scratch, tensors, mmap):
    write_torch(scratch / "any.pt", Weights(tensors))
    loaded = torch.load(scratch / "any.pt", mmap=mmap)
    assert type(loaded) is OrderedDict and list(loaded) == list(tensors)
    assert all(tensor.is_contiguous() for tensor in loaded.values())
    assert_holds(loaded, tensors)


@QUICK
@given(plain_data)
def test_torch_loads_any_plain_data(scratch, data):
    write_torch(scratch / "data.pt", {"data": data})
    assert repr(torch.load(scratch / "data.pt")["data"]) == repr(data)


@QUICK
@given(
    state_dicts([dtype for dtype in DTYPES.values() if dtype.safetensors]),
    st.dictionaries(st.text(), st.text()),
)
def test_safetensors_loads_any_tensors_and_each_is_aligned(scratch, tensors, metadata):
    path = scratch / "any.safetensors"
    write_safetensors(path, tensors, metadata)
    assert_holds(safetensors.torch.load_file(path), tensors)
    with safetensors.safe_open(path, "pt") as file:
        assert (file.metadata() or {}) == metadata
    start = 8 + int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8:start])
    for name, tensor in tensors.items():
        assert (start + header[name]["data_offsets"][0]) % tensor.dtype.itemsize == 0


@pytest.mark.parametrize(
    "limits", [{}, {"ZIP64_BYTES": 1000}, {"ZIP64_MEMBERS": 2}], ids=["plain", "large", "many"]
)
def test_the_zip_is_valid_and_aligned(tmp_path, monkeypatch, limits):
    for name, limit in limits.items():
        monkeypatch.setattr(write_zip, name, limit)
    tensors = {"a": random_tensor(DTYPES["int8"], [3]), "b": random_tensor(FLOAT32, [2 * CHUNK + 1])}
    tensors["c"] = random_tensor(FLOAT32, [2])
    path = tmp_path / "a.pt"
    write_torch(path, Weights(tensors))
    assert (b"PK\6\6" in path.read_bytes()[-120:]) == bool(limits)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    mapped = torch.load(path, mmap=True)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in mapped.values())
    assert_holds(mapped, tensors)
    assert_holds(torch.load(path), tensors)
    assert torch.load(path, map_location="meta")["b"].is_meta


def test_torch_bytes_ignore_the_name_dict_type_string_identity_and_strides(tmp_path):
    matrix, word = np.arange(6.0).reshape(2, 3), "word"
    first = {"w": ArrayTensor(matrix), "words": [word, word], "set": {0, 8}}
    second = OrderedDict(w=ArrayTensor(np.asfortranarray(matrix)), words=[word, "".join(word)], set={8, 0})
    assert pickle.dumps(first["words"]) != pickle.dumps(second["words"])
    write_torch(tmp_path / "first.pt", first)
    write_torch(tmp_path / "second.pth", second)
    assert (tmp_path / "first.pt").read_bytes() == (tmp_path / "second.pth").read_bytes()
    assert torch.load(tmp_path / "first.pt")["set"] == {0, 8}


def test_safetensors_bytes_ignore_the_order_of_metadata(tmp_path):
    tensors = {"w": random_tensor(FLOAT32, [2])}
    write_safetensors(tmp_path / "first", tensors, {"a": "1", "b": "2"})
    write_safetensors(tmp_path / "second", tensors, {"b": "2", "a": "1"})
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@each_writer
def test_bytes_ignore_threads_and_early_write_back(tmp_path, monkeypatch, write):
    tensors = {f"t{seed}": random_tensor(FLOAT32, [seed * 40_000], seed) for seed in range(12)}
    write(tmp_path / "threaded", tensors, 4)
    monkeypatch.setattr(write_file, "_sync_file_range", lambda: None)
    write(tmp_path / "serial", tensors, 1)
    assert (tmp_path / "threaded").read_bytes() == (tmp_path / "serial").read_bytes()


@each_writer
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_an_os_error(write):
    with pytest.raises(OSError) as caught:
        write(Path("/dev/full"), {"w": random_tensor(FLOAT32, [9])})
    assert caught.value.errno == errno.ENOSPC


@each_writer
@pytest.mark.parametrize("length", [3, 5])
def test_a_tensor_of_the_wrong_length_is_never_written_in_silence(tmp_path, write, length):
    with pytest.raises(ValueError, match="yielded too"):
        write(tmp_path / "a", {"w": StreamTensor(FLOAT32, [4], lambda: [np.zeros(length, np.float32)])})


@each_writer
def test_ctrl_c_stops_the_other_threads_in_mid_tensor(tmp_path, write):
    started, interrupted = threading.Event(), threading.Event()
    others, chunks = [], []

    def pieces():
        if threading.current_thread() is threading.main_thread():
            started.wait()
            raise KeyboardInterrupt
        others.append(threading.current_thread())
        started.set()
        interrupted.wait()
        for index in range(4):
            chunks.append(index)
            yield np.zeros(CHUNK, np.float32)

    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "a", {name: StreamTensor(FLOAT32, [4 * CHUNK], pieces) for name in "abc"}, 2)
    interrupted.set()
    others[0].join()
    assert chunks == [0]


@pytest.mark.parametrize(
    ("value", "message"), [(Path("x"), "not plain data"), (1 << 3000, "3001 bits")], ids=["path", "integer"]
)
def test_what_torch_load_would_refuse_is_refused_first(tmp_path, value, message):
    with pytest.raises(WeightsmithError, match=message):
        write_torch(tmp_path / "a.pt", {"value": value})


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("__metadata__", "float32", "reserves the name"),
        ("w", "complex128", "'w' is complex128"),
        ("w\udc80", "float32", "valid Unicode"),
        ("w" * 200, "float32", "shard_size"),
    ],
    ids=["reserved", "dtype", "surrogate", "header"],
)
def test_what_safetensors_cannot_hold_is_refused(tmp_path, monkeypatch, name, dtype, message):
    monkeypatch.setattr(safetensors_writer, "LARGEST_HEADER", 200)
    with pytest.raises(WeightsmithError, match=message):
        write_safetensors(tmp_path / "a", {name: random_tensor(DTYPES[dtype], [1])}, {})
