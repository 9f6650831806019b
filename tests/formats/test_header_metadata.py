"""The source's safetensors header, as the official reader finds it in the artifact."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_model, save_file, save_model

import weightsmith
from tests.formats.test_strict_load import Tied
from tests.staging import Staged

HEADER = {"format": "pt", "alpha": "32", "ss_folder": "/home/me"}


def stage(root, artifacts, header=HEADER, state=None, **source):
    if header:
        save_file(state or {"a": torch.ones(4), "b": torch.ones(4)}, root / "in.safetensors", header)
    artifacts = {name: {"format": "safetensors"} | keys for name, keys in artifacts.items()}
    return Staged(root, {"source": {"path": "in.safetensors"} | source, "artifacts": artifacts}, "it")


def header_of(staged):
    assert staged.warnings() == {}
    first, *others = (safe_open(file, "pt").metadata() for file in staged.folder.glob("*.safetensors"))
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({"dtype": "float16"}, HEADER),
        ({"shard_size": 16}, HEADER),
        ({"metadata": {"alpha": "8", "by": "me"}}, HEADER | {"alpha": "8", "by": "me"}),
        ({"drop_metadata": ["ss_*"]}, {"format": "pt", "alpha": "32"}),
        ({"drop_metadata": ["*"], "metadata": {"alpha": "8"}}, {"format": "pt", "alpha": "8"}),
    ],
)
def test_it_is_kept_and_reaches_a_child(tmp_path, keys, wanted):
    assert header_of(stage(tmp_path, {"it": keys})) == wanted
    assert header_of(stage(tmp_path, {"parent": keys, "it": {"from": "parent"}})) == wanted


def test_a_format_without_a_header_says_so_once(tmp_path):
    to_torch = {"format": "torch", "from": "first"}
    assert (
        "alpha, ss_folder" in stage(tmp_path, {"first": {}, "it": to_torch}).warnings()["metadata-left-out"]
    )
    assert stage(tmp_path, {"first": {"drop_metadata": ["*"]}, "it": to_torch}).warnings() == {}
    assert header_of(stage(tmp_path, {"first": {}, "second": to_torch, "it": {"from": "second"}})) == HEADER


def test_entries_that_would_be_false_are_corrected(tmp_path):
    header = {"format": "pt", "dtype": "torch.float32", "precision": "fp32", "ss_mixed_precision": "fp32"}
    header |= {"modelspec.hash_sha256": "0x12", "sshs_model_hash": "12"}
    wanted = {"format": "pt", "dtype": "torch.bfloat16", "precision": "bf16", "ss_mixed_precision": "fp32"}
    assert header_of(stage(tmp_path, {"it": {"dtype": "bfloat16"}}, header)) == wanted
    assert header_of(stage(tmp_path, {"it": {"dtype": "bfloat16", "metadata": "keep"}}, header)) == header

    header = {"format": "pt", "_quantization_metadata": "{}"}
    state = {"weight": torch.ones(2).to(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}
    assert header_of(stage(tmp_path, {"it": {}}, header, state)) == header
    assert header_of(stage(tmp_path, {"it": {}}, header, state, fold=["scales"])) == {"format": "pt"}


def test_a_tie_in_the_header_follows_its_tensor(tmp_path):
    save_model(Tied(), tmp_path / "in.safetensors")
    copy = stage(tmp_path, {"it": {}}, None)
    assert header_of(copy) == {"format": "pt", "head.weight": "embed.weight"}
    load_model(Tied(), copy.path)
    Tied().load_state_dict(weightsmith.load(copy.path))
    renamed = stage(tmp_path, {"it": {}}, None, rename=[{"pattern": "^", "to": "net."}])
    assert header_of(renamed) == {"format": "pt", "net.head.weight": "net.embed.weight"}
    assert header_of(stage(tmp_path, {"it": {"drop": ["embed.weight"]}}, None)) == {"format": "pt"}

    to_torch = {"format": "torch"}
    for artifacts in ({"it": to_torch}, {"first": {}, "it": to_torch | {"from": "first"}}):
        message = stage(tmp_path, artifacts, None).failures()["tied-name-missing"]
        assert "`source.ties: [[embed.weight, head.weight]]`" in message
    tied = stage(tmp_path, {"it": to_torch}, None, ties=[["embed.weight", "head.weight"]])
    assert tied.warnings() == {}
    Tied().load_state_dict(torch.load(tied.path))


@pytest.mark.slow
def test_a_change_to_the_header_alone_builds_the_artifact_and_its_child_again(project):
    artifacts = {"full": {"format": "safetensors"}, "half": {"format": "safetensors", "from": "full"}}
    project.recipe("net", {"source": {"path": "in.safetensors"}, "artifacts": artifacts})
    for alpha in ("8", "16"):
        save_file({"w": torch.ones(2)}, project / "in.safetensors", {"alpha": alpha})
        assert project.doit().outcomes == {"net:full": "built", "net:half": "built"}
        assert safe_open(project / "artifacts/net/half.safetensors", "pt").metadata()["alpha"] == alpha
    project.doit("release", "release.version=1")
    assert "2 identical" in project.weightsmith("reproduce", "releases/1").output
