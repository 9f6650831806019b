"""A fault in our own merging or reading is on both sides of a comparison. The libraries must show it."""

import dataclasses
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.kinds.test_adapters import merged, train
from tests.kinds.tiny import TEXT, save, staged, tokenizer
from tests.staging import Staged
from weightsmith.checks import source as checks
from weightsmith.errors import CheckError
from weightsmith.models.kinds.transformers import conversions
from weightsmith.tensors.tensor import ArrayTensor
from weightsmith.transforms import source
from weightsmith.transforms.lora import merge, targets
from weightsmith.transforms.lora.adapter import LoraAdapter

pytestmark = pytest.mark.filterwarnings("ignore")
MIXED = """
import torch
from transformers.pytorch_utils import Conv1D

def make():
    return torch.nn.Sequential(Conv1D(8, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 3))
"""


def with_wrong_scale(monkeypatch):
    right = LoraAdapter.layer

    def layer(*arguments):
        made = right(*arguments)
        return dataclasses.replace(made, scaling=made.scaling * 1.01)

    monkeypatch.setattr(LoraAdapter, "layer", layer)


def without_saved_tensors(monkeypatch):
    monkeypatch.setattr(merge._Merger, "_load_saved", lambda *_: None)


def the_wrong_way_round(monkeypatch):
    monkeypatch.setattr(targets.Targets, "_is_square_transposed", lambda *_: False)


def still_tied(monkeypatch):
    monkeypatch.setattr(merge._Merger, "broken_tie", lambda _: [])


@pytest.mark.parametrize("fault", [with_wrong_scale, without_saved_tensors, the_wrong_way_round, still_tied])
@pytest.mark.parametrize("format_", ["native", "onnx"])
def test_a_broken_merge_fails_the_build(tmp_path, monkeypatch, fault, format_):
    model = save(tmp_path / "hf", "GPT2LMHeadModel", tokenizer(), n_layer=1)
    train(model, tmp_path / "adapter", target_modules=["attn.c_proj", "wte"], modules_to_save=["ln_f"])
    fault(monkeypatch)
    # However much the artifact itself may lose.
    artifact = {"format": format_, "check": {"tolerance": 10, "samples": 2}}
    failures = merged(tmp_path, artifact, kind={"name": "transformers", "cache": False}).failures()
    assert "its outputs have an error" in failures["source-differs"] or fault is with_wrong_scale
    assert "other values in" in failures["source-differs"]


def test_experts_that_are_mixed_up_fail_the_build(tmp_path, monkeypatch):
    model = save(tmp_path / "hf", "MixtralForCausalLM", **TEXT, num_key_value_heads=1, num_local_experts=12)
    train(model, tmp_path / "adapter", target_modules=[], target_parameters=["down_proj"])
    assert not merged(tmp_path).failures()
    # Then expert 10 comes before expert 2.
    monkeypatch.setattr(conversions, "sorted", lambda names, key: sorted(names), raising=False)
    assert "experts.down_proj" in merged(tmp_path).failures()["source-differs"]


def test_a_merge_that_peft_cannot_check_is_not_ok(tmp_path, monkeypatch):
    train(save(tmp_path / "hf", "LlamaForCausalLM"), tmp_path / "adapter", target_modules=["q_proj"])
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["absent"]}))
    assert "absent" in merged(tmp_path).failures()["merge-unchecked"]
    monkeypatch.setattr(checks, "library_version", lambda name: None)
    assert "pip install peft" in merged(tmp_path).failures()["merge-unchecked"]


@pytest.mark.slow
def test_the_recipes_own_model_says_which_way_round_its_weights_are(project):
    project.write("mixed.py", MIXED)
    base = nn.Sequential(Conv1D(8, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    torch.save(base.state_dict(), project / "base.pt")
    trained = train(base, project / "adapter", target_modules=["0", "1", "2"])
    recipe = {"source": {"path": "base.pt", "lora": "adapter"}, "model": {"_target_": "mixed.make"}}
    project.recipe(
        "net", recipe | {"inputs": {"x": {"shape": [2, 8]}}, "artifacts": {"out": {"format": "torch"}}}
    )
    project.doit()
    torch.testing.assert_close(
        dict(torch.load(project / "artifacts/net/out.pt")), dict(trained.merge_and_unload().state_dict())
    )
    output = project.doit("net.source.lora=[{path: adapter, transposed: []}]", ok=False).output
    assert "source-differs" in output and "0.weight" in output


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "shards"])
def test_a_checkpoint_that_we_misread_fails_the_build(tmp_path, monkeypatch, file):
    model = save(tmp_path / "hf", "BertForSequenceClassification", tokenizer())
    if file != "model.safetensors":
        (tmp_path / "hf/model.safetensors").unlink()
    if file == "shards":
        model.save_pretrained(tmp_path / "hf", max_shard_size="5KB")
    if file == "pytorch_model.bin":
        torch.save(model.state_dict(), tmp_path / "hf" / file)
    assert not staged(tmp_path, {"format": "native"}).notes()
    right = source.find_weights

    def misread(*arguments, **options):
        place, weights = right(*arguments, **options)
        wrong = ArrayTensor(weights["classifier.weight"].array()[::-1])
        return place, weights.with_tensors(dict(weights) | {"classifier.weight": wrong})

    monkeypatch.setattr(source, "find_weights", misread)
    with pytest.raises(CheckError, match="logits"):
        staged(tmp_path, {"format": "native"}).check()


def test_a_file_that_the_library_cannot_open_is_noted(tmp_path):
    model = save(tmp_path / "hf", "BertForSequenceClassification", tokenizer())
    (tmp_path / "hf/model.safetensors").unlink()
    # With `weights_only`, torch reads no later protocol.
    torch.save(model.state_dict(), tmp_path / "hf/pytorch_model.bin", pickle_protocol=4)
    assert "transformers failed opening it" in staged(tmp_path, {"format": "native"}).notes()["own-reference"]


def fp8_recipe(tmp_path, side):
    """For a Llama whose projections have a scale for each square block."""
    save(tmp_path / "hf", "LlamaForCausalLM", tokenizer())
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "hf/model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = torch.rand([math.ceil(size / side) for size in tensors[name].shape]) + 0.5
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    save_file(tensors, tmp_path / "hf/model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [side, side]}
    config = tmp_path / "hf/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))
    return {
        "source": {"path": "hf", "fold": ["scales"]},
        "kind": "transformers",
        "artifacts": {"out": {"format": "native"}},
    }


def test_short_blocks_are_not_held_to_a_library_that_spreads_them_evenly(tmp_path):
    assert "blocks" in Staged(tmp_path, fp8_recipe(tmp_path, 12)).notes()["own-reference"]


def test_scales_that_are_folded_otherwise_than_by_the_library_fail_the_build(tmp_path, monkeypatch):
    recipe = fp8_recipe(tmp_path, 8)
    assert not Staged(tmp_path, recipe).notes()
    right = source.find_weights

    def misread(*arguments, **options):
        place, weights = right(*arguments, **options)
        name = "model.layers.0.self_attn.q_proj.weight_scale_inv"
        return place, weights.with_tensors(dict(weights) | {name: ArrayTensor(weights[name].array().T)})

    monkeypatch.setattr(source, "find_weights", misread)
    assert "q_proj.weight" in Staged(tmp_path, recipe).failures()["source-differs"]
