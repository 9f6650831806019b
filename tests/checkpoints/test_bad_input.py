import gzip
import os
import pickle
import tarfile
import tracemalloc
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints.oracle import network, refusal, rezipped, saved
from weightsmith.checkpoints import limits

STATE = network().state_dict()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "git lfs pull"),
        ("version https://git-lfs.github.com/spec/v1\r\n".encode("utf-8-sig"), "git lfs pull"),
        (b"\n<!DOCTYPE html><html><title>Google Drive</title>", "an HTML page"),
        ("<html>".encode("utf-16"), "an HTML page"),
        (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "an XML document"),
        (b'{"error": "Repository not found"}', "Repository not found"),
        (b"Entry not found", "is text, not a checkpoint. It starts: 'Entry not found'"),
        (bytes(4096), "starts with zeros"),
        (gzip.compress(b"x")[:-4], "compressed, and is truncated"),
        (b"GGUF\x03\x00\x00\x00", "ends inside its GGUF header"),
        (b"\x08\x08\x12\x07pytorch", "an ONNX model, not a checkpoint"),
        (b"\xde\xad\xbe\xef" * 9, "starts with de ad be ef"),
        (b"\xff" * 5 + bytes(3) + b"{}", "limit of 128,000,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_stands_where_weights_should(tmp_path, content, cause):
    path = tmp_path / "model.pt"
    path.write_bytes(content)
    message = refusal(path)
    assert message[1:].startswith("model.pt is ")
    assert cause in message


def test_archives_that_cannot_be_read(tmp_path):
    path = saved(tmp_path / "a.pt", STATE)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive, tarfile.open(tmp_path / "a.tar", "w") as tar:
        archive.write(__file__, "a.py")
        tar.add(__file__, "a.py")
    assert "without a checkpoint: it holds 'a.py'" in refusal(tmp_path / "a.zip")
    assert "without a checkpoint: it holds 'a.py'" in refusal(tmp_path / "a.tar")
    assert "other than deflate" in refusal(rezipped(path, tmp_path / "b.pt", compression=zipfile.ZIP_BZIP2))


@pytest.mark.skipif(os.name == "nt", reason="needs links and pipes")
def test_things_that_are_not_files(tmp_path):
    (tmp_path / "link.pt").symlink_to("gone.pt")
    os.mkfifo(tmp_path / "pipe.pt")
    assert "link to gone.pt, which is missing" in refusal(tmp_path / "link.pt")
    assert "not a regular file" in refusal(tmp_path / "pipe.pt")


@pytest.mark.parametrize(
    "write",
    [torch.save, save_file, lambda state, path: saved(path, state, legacy=True)],
    ids=["zip", "safetensors", "legacy"],
)
def test_truncation_anywhere_is_named(tmp_path, write):
    path = tmp_path / "model"
    write(STATE, path)
    for size in range(path.stat().st_size - 1, 0, -7):
        os.truncate(path, size)
        assert "truncated" in refusal(path), size


@pytest.mark.parametrize(
    ("member", "change", "cause"),
    [
        ("data/0", lambda data: None, "storage '0' is missing"),
        ("data/0", lambda data: data[:-4], "shorter than its pickle says"),
        ("data.pkl", lambda data: data.replace(b"QK\x00", b"QK\x01"), "reaches outside its storage"),
        ("data.pkl", lambda data: data[:-9], "ends early"),
    ],
)
def test_archives_with_good_crcs_and_bad_contents(tmp_path, member, change, cause):
    path = saved(tmp_path / "a.pt", STATE)
    spoiled = rezipped(
        path, tmp_path / "b.pt", lambda name, data: change(data) if name.endswith(member) else data
    )
    assert cause in refusal(spoiled)


def doubled(levels):
    """Pickle for a tuple of twice the value below it, so many times over."""
    return b"2\x86" * levels


ARRAY = pickle.dumps(STATE["0.bias"].numpy(), 2)[2:-1]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"Nr\xff\xff\xff\x7f", "holds no tensors"),
        (b"\x8e" + (2**40).to_bytes(8, "little"), "ends early"),
        (b"})" + b"\x85" * 20_000 + b"Ns", "values in a dict's key"),
        (b"})" + doubled(80) + b"Ns", "values in a dict's key"),
        (b"\x8f()" + doubled(80) + b"\x90", "holds no tensors"),
        (b"]" * 5000 + b"a" * 4999, "levels of nesting"),
        (b"}X\x01\x00\x00\x00a" + ARRAY + b"s" + doubled(80), "tensors"),
        (b"\x8b\x00\x10\x00\x00" + b"\x01" * 4096, "bytes for an integer"),
        (
            b"c_codecs\nencode\nq\x00X\x00\x10\x00\x00" + b"a" * 4096 + b"\x85q\x01" + b"h\x00h\x01R" * 99,
            "expands",
        ),
        (b"cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R", "corrupt"),
        (b"\x82\x01", "unknown instruction"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_small_pickles_that_ask_for_much(tmp_path, monkeypatch, body, cause):
    monkeypatch.setattr(limits, "TENSORS", 1000)
    (tmp_path / "a.pt").write_bytes(b"\x80\x02" + body + b".")
    tracemalloc.start()
    try:
        message = refusal(tmp_path / "a.pt", "/" if cause == "tensors" else None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert cause in message
    assert peak < 10_000_000


@pytest.mark.parametrize(
    ("limit", "body", "cause"),
    [
        ("PICKLE_STEPS", b"N0" * 60_000, "pickle instructions"),
        ("CONTAINERS", b"]" + b"]a" * 60_000, "pickled objects"),
        ("CONTAINERS", b"N" + b"\x85" * 60_000, "pickled objects"),
        ("VALUES", b"N" + b"\x94" * 60_000, "pickled values"),
        ("PICKLE_STACK", b"(" * 60_000, "values on the pickle's stack"),
        ("DESCRIPTION_BYTES", b"N0" * 60_000, "bytes of pickle"),
    ],
    ids=["steps", "lists", "tuples", "memo", "stack", "bytes"],
)
def test_limits_on_a_pickle(tmp_path, monkeypatch, limit, body, cause):
    monkeypatch.setattr(limits, limit, 10_000)
    (tmp_path / "a.pt").write_bytes(b"\x80\x02" + body + b"N.")
    assert f"past the limit of 10,000 {cause}" in refusal(tmp_path / "a.pt")


@pytest.mark.parametrize(
    "write", [torch.save, save_file, lambda state, path: saved(path, state, legacy=True)]
)
@pytest.mark.parametrize("count", [11, 200])
def test_the_limit_on_tensors(tmp_path, monkeypatch, write, count):
    monkeypatch.setattr(limits, "TENSORS", 10)
    write({str(index): torch.ones(1) for index in range(count)}, tmp_path / "a")
    assert "past the limit of 10 tensors" in refusal(tmp_path / "a")


@pytest.mark.parametrize(("limit", "cause"), [("VALUES", "JSON values"), ("CONTAINERS", "JSON objects")])
def test_limits_on_json(tmp_path, monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 10)
    save_file(STATE, tmp_path / "a")
    assert f"past the limit of 10 {cause}" in refusal(tmp_path / "a")


def test_a_compressed_pickle_is_measured_before_it_is_inflated(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DESCRIPTION_BYTES", 10_000)
    path = saved(tmp_path / "a.pt", {"log": " " * 20_000})
    assert "bytes for 'data.pkl'" in refusal(
        rezipped(path, tmp_path / "b.pt", compression=zipfile.ZIP_DEFLATED)
    )


def test_a_tiny_file_that_stands_for_terabytes(tmp_path):
    assert "expanded tensor" in refusal(
        saved(tmp_path / "a.pt", {"weight": torch.ones(1).expand(2**20, 2**20)})
    )


@pytest.mark.parametrize(
    "value", [b"\x8c\2ab", b"X\2\0\0\0ab", b"C\2ab", b"Mab", b"Jabcd", b"Gabcdefgh", b"F1\n", b"\x8a\2ab"]
)
def test_strings_and_numbers_count_though_the_pickle_remembers_none(tmp_path, monkeypatch, value):
    monkeypatch.setattr(limits, "VALUES", 100)
    (tmp_path / "a.pt").write_bytes(b"\x80\x04](" + value * 101 + b"e.")
    assert "past the limit of 100 pickled strings and numbers" in refusal(tmp_path / "a.pt")
