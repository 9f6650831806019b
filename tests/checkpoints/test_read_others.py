"""safetensors, shards, NumPy's files and bare pickles."""

import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.checkpoints.oracle import assert_same, flip_bit_in, network, refusal, saved, weights_of
from weightsmith.checkpoints.open import checkpoint_files, open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import CHUNK


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([dtype for dtype in DTYPES.values() if dtype.safetensors]))
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    data = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 256, 512, np.uint8)
    flat = torch.from_numpy(data % 2 if dtype.kind == "bool" else data).view(getattr(torch, dtype.name))
    return flat[: int(np.prod(shape))].reshape(shape).clone()


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(state=st.dictionaries(st.text(max_size=8), tensors(), min_size=1, max_size=4))
def test_what_the_libraries_write_reads_back(tmp_path_factory, state):
    path = tmp_path_factory.getbasetemp() / "round-trip"
    save_file(state, path)
    weights = weights_of(path)
    assert_same({name: weights[name] for name in sorted(weights)}, dict(sorted(load_file(path).items())))
    assert_same(weights_of(saved(path, state)), state)
    assert_same(weights_of(saved(path, state, legacy=True)), state)


def by_hand(path, header, data=bytes(8)):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(begin, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def test_safetensors_order_and_metadata(tmp_path):
    path = by_hand(tmp_path / "a.pt", {"z": entry(4, 8), "__metadata__": {"k": "v"}, "a": entry(0, 4)})
    checkpoint = open_checkpoint(path)
    assert (checkpoint.container, list(checkpoint.tree), checkpoint.metadata) == (
        "safetensors",
        ["z", "a"],
        {"k": "v"},
    )


@pytest.mark.parametrize("length", [0x0280, 0x0808, 0x1208, 0x7B, 0x3C, 0x8B1F])
def test_a_header_length_that_looks_like_another_signature(tmp_path, length):
    path = by_hand(tmp_path / "a", json.dumps({"a": entry(0, 8, [2])}, separators=",:").ljust(length))
    assert_same(weights_of(path), {"a": torch.zeros(2)})


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(0, 400, [100])}, "outside the file"),
        ({"a": entry(8, 0)}, "outside the file"),
        ({"a": entry(-4, 0)}, "other than sizes"),
        ({"a": entry(0, 8, [3])}, "its offsets span 8 bytes"),
        ({"a": entry(0, 8, [2]), "b": entry(4, 8)}, "overlap"),
        ({"a": entry(0, 4)}, "4 bytes after its last tensor"),
        ({"a": entry(0, 8, [16], "F4")}, "dtype 'F4'"),
        ({"a": entry(0, 8, [1] * 40)}, "32 dimensions"),
        ({"a": 3}, "entry for 'a' is corrupt"),
        ({"__metadata__": {"a": 1}}, "metadata"),
        ('{"a": 1, "a": 2}', "a name twice"),
        ({"\ud800": entry(0, 8, [2])}, "header is corrupt"),
        ({"__metadata__": {"a": "\ud800"}}, "header is corrupt"),
        ('{"a": ', "header is corrupt"),
        ('{"a": ' + "[" * 100_000, "nesting"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_safetensors(tmp_path, header, cause):
    assert cause in refusal(by_hand(tmp_path / "a.safetensors", header))


def sharded(folder, state, write=save_file, index="model.safetensors.index.json"):
    names = {name: f"model-0000{number % 2 + 1}-of-00002.bin" for number, name in enumerate(state)}
    for file in set(names.values()):
        write({name: state[name] for name in state if names[name] == file}, folder / file)
    (folder / index).write_text(json.dumps({"weight_map": names}), "utf-8-sig")
    return folder / index


@pytest.mark.parametrize("write", [save_file, torch.save])
def test_shards_by_index_or_folder(tmp_path, write):
    state = network().state_dict()
    index = sharded(tmp_path, state, write)
    (tmp_path / "config.json").write_text("{}")
    for path in (index, tmp_path):
        assert_same(weights_of(path), state)
        assert (
            checkpoint_files(path)
            == list(open_checkpoint(path).files)
            == [index, *sorted(tmp_path.glob("*.bin"))]
        )


def test_an_index_saved_as_utf_16(tmp_path):
    state = network().state_dict()
    index = sharded(tmp_path, state)
    index.write_text(index.read_text("utf-8-sig"), "utf-16")
    assert_same(weights_of(index), state)


def test_shards_that_disagree_with_their_index(tmp_path):
    index = sharded(tmp_path, network().state_dict())
    names = json.loads(index.read_bytes())["weight_map"]

    def refusal_with(changed):
        index.write_text(json.dumps({"weight_map": changed}))
        return refusal(tmp_path)

    assert "missing: gone.bin" in refusal_with(names | {"x": "gone.bin"})
    assert "'x' in model-00001-of-00002.bin, which lacks it" in refusal_with(names | {"x": names["0.weight"]})
    assert "doesn't list '0.bias'" in refusal_with({name: names[name] for name in names if name != "0.bias"})
    assert "where a shard should be" in refusal_with({"x": index.name})
    for outside in ("../a.bin", "/a.bin", "..\\a.bin", "C:a.bin"):
        assert "not inside its folder" in refusal_with({"x": outside})
    (tmp_path / names["0.bias"]).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "00002.bin is a Git LFS pointer" in refusal_with(names)
    index.unlink()
    assert "without their *.index.json" in refusal(tmp_path)


def test_which_file_of_a_folder(tmp_path):
    assert "it is empty" in refusal(tmp_path)
    state = {"weight": torch.ones(2)}
    saved(tmp_path / "best.ckpt", state)
    assert_same(weights_of(tmp_path), state)
    saved(tmp_path / "last.ckpt", state)
    assert "several checkpoints: best.ckpt, last.ckpt" in refusal(tmp_path)
    saved(tmp_path / "pytorch_model.bin", state)
    assert checkpoint_files(tmp_path) == [tmp_path / "pytorch_model.bin"]
    save_file(state, tmp_path / "model.safetensors")
    assert checkpoint_files(tmp_path) == [tmp_path / "model.safetensors"]
    sharded(tmp_path, state)
    assert "earlier save" in refusal(tmp_path)


ARRAYS = {
    "long": np.arange(CHUNK + 9, dtype=np.float32),
    "fortran": np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
    "big-endian": np.arange(5, dtype=">i4"),
    "block/flag": np.array(True),
    "empty": np.ones((0, 2), np.float16),
}
TENSORS = {
    name: torch.from_numpy(array.astype(array.dtype.name, order="C")) for name, array in ARRAYS.items()
}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(tmp_path, write):
    write(tmp_path / "a.npz", **ARRAYS, labels=np.array(["cat"]), config=np.array({"depth": 2}))
    assert_same(weights_of(tmp_path / "a.npz"), TENSORS)


@pytest.mark.parametrize("count", [5, 5000, CHUNK * 2])
def test_npz_crc(tmp_path, count):
    array = np.arange(count, dtype=np.float32)
    np.savez(tmp_path / "a.npz", weight=array)
    assert "CRC" in refusal(flip_bit_in(tmp_path / "a.npz", array.tobytes()))


@pytest.mark.parametrize("offset", [32, 46], ids=["comment's length", "name"])
def test_damage_to_the_directory_cannot_hide_or_rename_an_array(tmp_path, offset):
    np.savez(tmp_path / "a.npz", a=np.ones(2), b=np.ones(2))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[data.index(b"PK\x01\x02") + offset] = ord("z")
    (tmp_path / "a.npz").write_bytes(data)
    assert "corrupt" in refusal(tmp_path / "a.npz")


def test_npz_with_a_dtype_that_has_no_name(tmp_path):
    np.savez(tmp_path / "a.npz", good=np.ones(2), weight=np.zeros(3, "V2"))
    assert "'weight' has the dtype void16" in refusal(tmp_path / "a.npz")


def test_npy_is_one_tensor(tmp_path):
    np.save(tmp_path / "a.npy", ARRAYS["fortran"])
    assert_same(weights_of(tmp_path / "a.npy"), {"tensor": TENSORS["fortran"]})


@pytest.mark.parametrize("protocol", range(6))
def test_a_bare_pickle_of_arrays(tmp_path, protocol):
    tied = {**ARRAYS, "again": ARRAYS["long"]}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": tied, "__author__": "x"}, protocol))
    weights = weights_of(tmp_path / "a.pkl")
    assert_same(weights, {**TENSORS, "again": TENSORS["long"]})
    assert weights["again"] is weights["long"]


def test_torch_tensors_in_a_bare_pickle(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"weight": torch.ones(2)}))
    assert "Save it with torch.save" in refusal(tmp_path / "a.pkl")


def test_listing_a_missing_file(tmp_path):
    with pytest.raises(WeightsmithError, match="does not exist"):
        checkpoint_files(tmp_path / "gone.pt")
