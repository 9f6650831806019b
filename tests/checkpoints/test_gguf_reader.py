"""GGUF files that the gguf package wrote, and broken ones."""

import random
import struct

import gguf
import numpy as np
import pytest

import weightsmith
from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf.viewer import GgufViewer
from weightsmith.inspection.diff import diff
from weightsmith.inspection.inspect import inspect

Q8_0 = gguf.GGMLQuantizationType.Q8_0
VALUES = np.random.default_rng(0).standard_normal((6, 64)).astype(np.float32)


def write(path, last_token="z", values=VALUES, parts=1):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(64)
    writer.add_token_list([*map(str, range(50)), last_token])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_uint16("split.count", parts)
    writer.add_tensor("half", values[:, :5].astype(np.float16))
    writer.add_tensor("blocks", gguf.quantize(values, Q8_0), raw_dtype=Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_load_gives_the_values(tmp_path):
    state = weightsmith.load(write(tmp_path / "model.bin"))
    np.testing.assert_array_equal(state["half"], VALUES[:, :5].astype(np.float16))
    np.testing.assert_array_equal(state["blocks"], gguf.dequantize(gguf.quantize(VALUES, Q8_0), Q8_0))
    with pytest.raises(WeightsmithError, match="one part of a split"):
        weightsmith.load(write(tmp_path / "part.gguf", parts=2))


def test_inspect_shows_the_metadata_and_the_stored_types(tmp_path):
    report = inspect(write(tmp_path / "model.gguf"), stats=True)
    assert report["properties"]["nested"] == [[1, 2], [3]]
    assert report["properties"]["tokenizer.ggml.tokens"].startswith("51 items")
    assert [(row["dtype"], row["bytes"]) for row in report["tensors"]] == [("float16", 60), ("q8_0", 408)]
    assert "q8_0" in GgufViewer().render(report, False)


def test_diff_sees_tensors_and_tokens(tmp_path):
    first = write(tmp_path / "a")
    assert diff(first, write(tmp_path / "b"))["equal"]
    assert list(diff(first, write(tmp_path / "c", "y"))["properties"]) == ["tokenizer.ggml.tokens"]
    near = write(tmp_path / "d", values=VALUES * 1.01)
    assert [diff(first, near, tolerance)["equal"] for tolerance in (None, 0.1)] == [False, True]


def header(tensors, keys, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest


def entry(name, size, offset, type_=0):
    return struct.pack("<Q1sIQIQ", 1, name, 1, size, type_, offset)


KEY = struct.pack("<Q1sI", 1, b"k", 9)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (header(0, 0, version=3 << 24), "big-endian"),
        (header(2**60, 0), "limit of 500,000 tensors"),
        (header(0, 2**60), "limit of 5,000,000 values"),
        (header(0, 1, struct.pack("<Q", 2**62)), "truncated"),
        (header(0, 1, KEY + struct.pack("<IQ", 8, 2**40)), "limit of 5,000,000 values"),
        (header(0, 1, KEY + struct.pack("<IQ", 9, 1) * 200), "nesting"),
        (header(1, 0, entry(b"a", 2**50, 0)), "lies outside"),
        (header(1, 0, entry(b"a", 32, 0, 999)), "unknown type 999"),
        (header(1, 0, entry(b"a", 33, 0, 8)), "no whole blocks"),
        (header(2, 0, entry(b"a", 16, 0) + entry(b"b", 16, 32) + bytes(200)), "overlaps"),
        (header(2, 0, entry(b"a", 8, 0) + entry(b"a", 8, 32) + bytes(200)), "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused(tmp_path, content, cause):
    (tmp_path / "model.gguf").write_bytes(content)
    for read in (inspect, weightsmith.load):
        with pytest.raises(WeightsmithError, match=cause):
            read(tmp_path / "model.gguf")


def test_damage_gives_a_message_or_values(tmp_path):
    data, draw, refused = write(tmp_path / "model.gguf").read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[draw.randrange(4, 850)] = draw.randrange(256)
        (tmp_path / "model.gguf").write_bytes(damaged)
        try:
            weightsmith.load(tmp_path / "model.gguf")
        except WeightsmithError:
            refused += 1
    assert refused > 100
