import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.project import REPOSITORY
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.sparse.encode import Sieve, assemble, encode
from weightsmith.checkpoints.writers.safetensors import write_safetensors
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import CHUNK, ArrayTensor
from weightsmith.tensors.weights import Weights

ENCODINGS = ["bitmask", "csr", "coo"]
PAGE = (REPOSITORY / "docs/formats/sparse.md").read_text(encoding="utf-8")
SMALL = np.array([[0, 1, 2], [0, 0, 0], [3, -0.0, 4]], np.float32)


def write(path, tensors, choice):
    weights = Weights(tensors)
    with Sieve(path.parent) as sieve:
        encoded = {tensor: encode(sieve.sieve(tensor), choice) for tensor in weights.names_by_tensor()}
        write_safetensors(path, *assemble(weights, encoded))
    return path


def read(path):
    return {name: tensor.array() for name, tensor in find_weights(open_checkpoint(path), "")[1].items()}


def documented_decoder(path):
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], namespace)
    return namespace["load_sparse"](path)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def parts_of(path):
    with safe_open(path, "numpy") as file:
        return {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    dtype=st.sampled_from([dtype for dtype in DTYPES.values() if dtype.safetensors]),
    shape=st.lists(st.sampled_from([0, 1, 3, 8, 17]), max_size=3),
    density=st.sampled_from([0, 0.02, 0.3, 1]),
    signed_zeros=st.booleans(),
    choice=st.sampled_from(["auto", *ENCODINGS]),
)
def test_any_bit_patterns_come_back(tmp_path_factory, dtype, shape, density, signed_zeros, choice):
    random, width = np.random.default_rng(0), dtype.itemsize
    size = int(np.prod(shape))
    raw = random.integers(2 if dtype.kind == "bool" else 256, size=(size, width), dtype=np.uint8)
    zeros = random.random(size) >= density
    raw[zeros] = 0
    if signed_zeros and dtype.kind != "bool":
        raw[zeros & (random.random(size) < 0.5), -1] = 0x80
    array = raw.reshape(-1).view(dtype.storage).reshape(shape)
    path = write(tmp_path_factory.getbasetemp() / "any", {"t": ArrayTensor(array, dtype)}, choice)
    assert find_weights(open_checkpoint(path), "")[1]["t"].dtype is dtype
    assert_same_bits(read(path)["t"], array)
    if dtype.is_native:
        assert_same_bits(documented_decoder(path)["t"], array)
    if choice == "auto":
        stored = path.read_bytes()
        assert len(stored) - 8 - int.from_bytes(stored[:8], "little") <= array.nbytes


@pytest.mark.parametrize("choice", ENCODINGS)
@pytest.mark.parametrize("shape", [(2, 2 * CHUNK + 3), (2 * CHUNK + 3, 2), (4, CHUNK), (1111, 333, 3)])
def test_tensors_of_many_chunks_with_empty_and_full_stretches(tmp_path, shape, choice):
    flat = np.random.default_rng(0).standard_normal(np.prod(shape), np.float32)
    flat[: CHUNK + 5] = 0
    flat[5 * CHUNK // 2 :] *= flat[5 * CHUNK // 2 :] > 1
    flat[4 * CHUNK - 9 :] = 0
    array = flat.reshape(shape)
    path = write(tmp_path / "big", {"t": ArrayTensor(array)}, choice)
    assert "t:negative_zeros" in parts_of(path)[0]
    assert_same_bits(read(path)["t"], array)
    assert_same_bits(documented_decoder(path)["t"], array)


@pytest.mark.parametrize("choice", ["auto", *ENCODINGS])
def test_a_tensor_that_starts_dense(tmp_path, choice):
    array = np.zeros((3, CHUNK), np.float16)
    array[0] = 1
    assert_same_bits(read(write(tmp_path / "f", {"t": ArrayTensor(array)}, choice))["t"], array)
    assert (tmp_path / "f").stat().st_size < array.nbytes + 1000


def test_the_documented_decoder_reads_ties_and_bfloat16(tmp_path):
    import ml_dtypes

    halves = (np.eye(40) * -3).astype(ml_dtypes.bfloat16)
    tied = ArrayTensor(halves.view("u2"), DTYPES["bfloat16"])
    found = documented_decoder(write(tmp_path / "f", {"z": tied, "a": tied}, "auto"))
    assert list(found) == ["z", "a"]
    assert_same_bits(found["a"], halves)


@pytest.mark.parametrize(("percent", "best"), [(50, "bitmask"), (90, "bitmask"), (99, "csr")])
def test_sizes_are_as_documented_and_auto_takes_the_smallest(tmp_path, percent, best):
    row = re.search(rf"^\| {percent}% \|(.*)\|$", PAGE, re.MULTILINE)[1]
    documented = iter(map(float, re.findall(r"[\d.]+", row)))
    kept = np.arange(512 * 4608).reshape(512, 4608) % 100 >= percent
    with Sieve(tmp_path) as sieve:
        both = [sieve.sieve(ArrayTensor(kept.astype(dtype))) for dtype in ("f4", "f2")]
    for encoding in ENCODINGS:
        for sieved in both:
            share = 100 * encode(sieved, encoding).nbytes / sieved.tensor.nbytes
            assert share == pytest.approx(next(documented), rel=0.03)
    assert encode(both[0], "auto").encoding == best


def test_a_name_that_a_part_needs_is_refused(tmp_path):
    with pytest.raises(WeightsmithError, match="keeps the name 'w:values'"):
        write(tmp_path / "f", {"w": ArrayTensor(SMALL), "w:values": ArrayTensor(SMALL)}, "coo")


def entry(**fields):
    return {"tensors": json.dumps({"w": {"encoding": "coo", "shape": [3, 3]} | fields})}


@pytest.mark.parametrize(
    ("encoding", "parts", "metadata", "message"),
    [
        ("coo", {}, {"version": "2"}, "version 2 of the sparse format.*Upgrade"),
        ("coo", {}, {"version": "one"}, "no valid version"),
        ("coo", {}, {"tensors": "{"}, "'tensors' in its metadata"),
        ("coo", {}, {"modules": "[" * 100_000}, "'modules' in its metadata"),
        ("coo", {}, {"extras": '{"w": 1}'}, "lists w twice"),
        ("coo", {}, entry(encoding="bsr"), "bsr"),
        ("coo", {}, entry(shape=[-3, -3]), "not valid"),
        ("coo", {}, entry(shape=[2**30, 2**30]), "limit"),
        ("coo", {}, entry(shape=[2, 2]), "can't be"),
        ("coo", {}, entry(encoding="tied", to="w"), "doesn't come before"),
        ("coo", {}, entry(encoding="dense"), "lacks 'w'"),
        ("coo", {"stray": [1]}, {}, "doesn't account for stray"),
        ("coo", {"w:positions": [1, 2, 6, 7]}, {}, r"positions of uint8 \[4\]"),
        ("coo", {"w:positions": [1, 2, 6, 7, 9]}, {}, "out of range"),
        ("coo", {"w:positions": [1, 2, 2, 7, 8]}, {}, "out of order"),
        ("csr", {"w:columns": [1, 3, 0, 1, 2]}, {}, "out of range"),
        ("csr", {"w:columns": [2, 1, 0, 1, 2]}, {}, "out of order"),
        ("csr", {"w:row_ends": [2, 1, 5]}, {}, "end before they start"),
        ("csr", {"w:row_ends": [2, 2, 4]}, {}, "places for fewer"),
        ("csr", {"w:row_ends": [2, 2, 6]}, {}, "out of range"),
        ("bitmask", {"w:mask": [255, 1]}, {}, "places for more"),
        ("bitmask", {"w:mask": [1, 1]}, {}, "places for fewer"),
        ("bitmask", {"w:mask": [15, 2]}, {}, "past the end"),
        ("bitmask", {"w:negative_zeros": [2, 0]}, {}, "both a value and a negative zero"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, encoding, parts, metadata, message):
    array = np.where(SMALL.view("u4") == 1 << 31, np.float32(9), SMALL)
    stored, header = parts_of(write(tmp_path / "good", {"w": ArrayTensor(array)}, encoding))
    changed = {name: np.array(numbers, np.uint8) for name, numbers in parts.items()}
    save_file(stored | changed, tmp_path / "bad", header | metadata)
    with pytest.raises(WeightsmithError, match=f"bad.*{message}"):
        read(tmp_path / "bad")


@pytest.mark.parametrize("choice", ENCODINGS)
def test_random_damage_gives_tensors_or_a_message(tmp_path, choice):
    tensors = {"w": ArrayTensor(SMALL), "v": ArrayTensor(np.eye(20, dtype=np.float16) * -1)}
    good = write(tmp_path / "good", tensors, choice).read_bytes()
    random, refused = np.random.default_rng(0), 0
    for _ in range(400):
        bad = bytearray(good)
        bad[random.integers(len(bad))] = random.choice([*b"0189-", 0, 1, 255])
        (tmp_path / "bad").write_bytes(bad)
        try:
            read(tmp_path / "bad")
        except WeightsmithError:
            refused += 1
    assert 200 < refused < 400
