import json

import pytest
import safetensors.torch
import torch

from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError


@pytest.fixture
def source(tmp_path):
    embedding = torch.arange(12.0).view(4, 3)
    state = {
        "embed": embedding,
        "odd": torch.tensor([True, False, True]),
        "large": torch.linspace(0, 1, 100),
        "steps": torch.tensor(100_000),
        "head": embedding,
    }
    torch.save(state, tmp_path / "last.pt")
    return state


def stage(root, **options):
    artifacts = {"model": {"format": "safetensors", **options}}
    return Staged(root, {"source": {"path": "last.pt"}, "artifacts": artifacts})


def test_the_official_reader_loads_every_name_of_a_tie(tmp_path, source):
    staged = stage(tmp_path, dtype="bf16", metadata={"version": "1.10", "模型": '"<b>'})
    assert staged.check() == staged.check(alone=True) == {"read_back": {"tensors": 5}}
    expected = {
        name: value.bfloat16() if value.is_floating_point() else value for name, value in source.items()
    }
    torch.testing.assert_close(safetensors.torch.load_file(staged.path), expected, rtol=0, atol=0)
    with safetensors.safe_open(staged.path, "pt") as file:
        assert file.metadata() == {"format": "pt", "version": "1.10", "模型": '"<b>'}


def test_entries_that_are_not_tensors_are_left_out_and_said_to_be(tmp_path):
    torch.save({"fc.weight": torch.ones(2), "fc._extra_state": {"a": 1}}, tmp_path / "last.pt")
    staged = stage(tmp_path)
    assert list(staged.failures()) == ["state-left-out"]
    assert staged.details["omitted"] == ["fc._extra_state"]
    assert staged.format.summary(staged.details) == "can't hold fc._extra_state"


@pytest.mark.parametrize("file", [None, "model.safetensors.index.json"])
def test_shards_are_filled_in_order_and_a_large_tensor_stands_alone(tmp_path, source, file):
    staged = stage(tmp_path, shard_size="56B", file=file)
    staged.check()
    assert staged.path.name == "model.safetensors.index.json"
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 1, 2, 3, 3)]
    assert json.loads(staged.path.read_text()) == {
        "metadata": {"total_size": 507},
        "weight_map": dict(zip(source, shards, strict=True)),
    }
    for name, shard in zip(source, shards, strict=True):
        assert torch.equal(safetensors.torch.load_file(staged.folder / shard)[name], source[name])


def test_transformers_loads_the_shards(tmp_path):
    pytest.importorskip("transformers")
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    torch.save(model.state_dict(), tmp_path / "last.pt")
    staged = stage(tmp_path, shard_size="2kB")
    assert staged.details["shards"] > 2
    model.config.save_pretrained(staged.folder)
    torch.testing.assert_close(
        GPT2LMHeadModel.from_pretrained(staged.folder).state_dict(), model.state_dict()
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("model-00002-of-00003.safetensors", b"\0\0\x80\x3f", b"\0\0\x80\x40", "values of large"),
        ("model-00002-of-00003.safetensors", b"F32", b"I32", "'large' is int32"),
        ("model-00003-of-00003.safetensors", b'"pt"', b'"tf"', "metadata of model-00003"),
        ("model-00003-of-00003.safetensors", b"\0\0\x30\x41", b"", "can't be read back"),
        ("model.safetensors.index.json", b"507", b"508", "its index"),
        ("model.safetensors.index.json", b"00002-of", b"00009-of", "can't be read back"),
    ],
)
def test_the_check_catches_a_wrong_file(tmp_path, source, file, old, new, message):
    staged = stage(tmp_path, shard_size=56)
    (staged.folder / file).write_bytes((staged.folder / file).read_bytes().replace(old, new))
    for alone in (False, True):
        with pytest.raises(CheckError, match=message):
            staged.check(alone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_size": 0}, "can't be 0"),
        ({"file": "model.safetensors.index.json"}, "set shard_size"),
        ({"envelope": {"weights": "model"}}, "unknown key"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(tmp_path, source, options, message):
    with pytest.raises(WeightsmithError, match=message):
        stage(tmp_path, **options)
