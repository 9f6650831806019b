"""peft's own merge is the oracle."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel, GPT2Model
from transformers.pytorch_utils import Conv1D

from weightsmith.engine.convert import convert
from weightsmith.errors import WeightsmithError

pytestmark = pytest.mark.filterwarnings("ignore")
GPT2 = GPT2Config(
    vocab_size=50,
    n_positions=16,
    n_embd=16,
    n_layer=1,
    n_head=2,
    num_labels=3,
    bos_token_id=0,
    eos_token_id=0,
)
TOKENS = "token_adapter.trainable_tokens_delta"
LAYERS = ["embed", "wide", "square", "conv1", "conv2", "point", "conv3"]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def net(dtype=torch.float32):
    layers = {
        "embed": nn.Embedding(30, 12),
        # More than one chunk, which ends inside a row.
        "wide": nn.Linear(700, 400),
        "square": nn.Linear(12, 12),
        "conv1": nn.Conv1d(4, 6, 3),
        "conv2": nn.Conv2d(4, 6, 3),
        "point": nn.Conv2d(6, 6, 1),
        "conv3": nn.Conv3d(2, 3, 2),
        "attention": nn.MultiheadAttention(12, 2),
        "norm": nn.BatchNorm1d(4),
        "head": nn.Linear(12, 3),
    }
    return nn.ModuleDict({"body": nn.ModuleDict(layers)}).to(dtype)


def train(base, folder="adapter", **settings):
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def by_peft(base, *folders, scale=1.0):
    model = copy.deepcopy(base)
    for folder in folders or ["adapter"]:
        model = PeftModel.from_pretrained(model, folder)
        for layer in model.modules():
            if hasattr(layer, "set_scale"):
                layer.set_scale("default", scale)
        model = model.merge_and_unload()
    return dict(model.state_dict())


def by_us(tmp_path, base, lora="[{path: adapter, transposed: []}]"):
    if isinstance(base, nn.Module):
        torch.save(base.state_dict(), "base.pt")
    convert(base if isinstance(base, str) else "base.pt", tmp_path / "out.pt", [f"source.lora={lora}"])
    return dict(torch.load("out.pt"))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True},
        {"use_dora": True},
        {
            "rank_pattern": {"wide": 2, r"conv\d": 3, "conv2": 5},
            "alpha_pattern": {"^body.square": 1, "ide": 9},
        },
        {"modules_to_save": ["head", "norm"], "bias": "all"},
        {"bias": "lora_only", "init_lora_weights": "gaussian"},
        {"lora_bias": True, "target_modules": LAYERS[1:]},
        {"target_modules": ["attention"], "rank_pattern": {"attention": 2}},
        *({"target_modules": ["wide"], "init_lora_weights": each} for each in ("orthogonal", "nora", "mica")),
    ],
    ids=str,
)
def test_merging_equals_peft(tmp_path, settings):
    base = net()
    train(base, **{"target_modules": LAYERS} | settings)
    found = by_us(tmp_path, base)
    torch.testing.assert_close(found, by_peft(base), rtol=1e-6, atol=2e-7)
    assert any(not torch.equal(found[name], tensor) for name, tensor in base.state_dict().items())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("dora", [False, True])
def test_other_precisions_are_rounded_where_peft_rounds(tmp_path, dtype, dora):
    base = net(dtype)
    layers = LAYERS if dora else [*LAYERS, "attention"]
    train(base, target_modules=layers, use_dora=dora, modules_to_save=["head"])
    found, wanted = by_us(tmp_path, base), by_peft(base)
    torch.testing.assert_close(found, wanted)
    if dtype != torch.float64:
        assert all((found[name] != wanted[name]).float().mean() < 0.01 for name in wanted)


def test_several_adapters_merge_in_turn_each_with_its_scale(tmp_path):
    base = net()
    train(base, "first", target_modules=LAYERS)
    train(base, "second", target_modules=["wide"], use_dora=True)
    found = by_us(tmp_path, base, "[{path: first, scale: 0.5, transposed: []}, {path: second, scale: 0.5}]")
    torch.testing.assert_close(found, by_peft(base, "first", "second", scale=0.5))


@pytest.mark.parametrize("targets", [["attn.c_proj"], ["attn.c_proj", "score"], ["c_attn", "c_proj"]])
@pytest.mark.parametrize("dora", [False, True])
def test_conv1d_layers_are_transposed_whatever_the_saved_flag_says(tmp_path, targets, dora):
    base = GPT2ForSequenceClassification(GPT2)
    base.save_pretrained("base")
    train(base, target_modules=targets, use_dora=dora)
    torch.testing.assert_close(by_us(tmp_path, "base", "adapter"), by_peft(base))


@pytest.mark.parametrize("square", [nn.Linear, Conv1D])
def test_without_a_model_a_square_weight_is_not_guessed(tmp_path, square):
    base = nn.ModuleDict({"square": square(8, 8), "out": nn.Linear(8, 3)})
    train(base, target_modules=["square", "out"])
    with pytest.raises(WeightsmithError, match=r"square\.weight.*`model`.*transposed: \[\]"):
        by_us(tmp_path, base, "adapter")
    listed = "['squ*']" if square is Conv1D else "[]"
    torch.testing.assert_close(
        by_us(tmp_path, base, f"[{{path: adapter, transposed: {listed}}}]"), by_peft(base)
    )


@pytest.mark.parametrize(
    ("layers", "targets"),
    [
        (lambda: {"a": nn.Linear(8, 8, bias=False), "b": Conv1D(3, 8)}, ["a", "b"]),
        (lambda: {"a": Conv1D(8, 8), "b": nn.Linear(8, 3)}, ["a"]),
        (lambda: {"a": nn.MultiheadAttention(8, 2), "b": nn.Linear(8, 3)}, ["a", "b"]),
    ],
    ids=["no bias", "the only layer", "attention"],
)
def test_what_the_files_settle_needs_no_model(tmp_path, layers, targets):
    base = nn.ModuleDict(layers())
    train(base, target_modules=targets)
    torch.testing.assert_close(by_us(tmp_path, base, "adapter"), by_peft(base))


def test_a_wider_file_has_what_the_bases_precision_would_lose(tmp_path):
    base = net(torch.bfloat16)
    train(base, target_modules=["wide"])
    torch.save(base.state_dict(), "base.pt")
    convert("base.pt", tmp_path / "out.pt", ["source.lora=adapter", "dtype=float32"])
    torch.testing.assert_close(dict(torch.load("out.pt")), by_peft(base.float()), rtol=1e-6, atol=2e-7)


def test_a_bare_base_gains_the_head_that_the_adapter_saved(tmp_path):
    GPT2Model(GPT2).save_pretrained("bare")
    base = GPT2ForSequenceClassification.from_pretrained("bare")
    train(base, task_type="SEQ_CLS", target_modules=["c_attn"])
    wanted = {name.removeprefix("transformer."): tensor for name, tensor in by_peft(base).items()}
    torch.testing.assert_close(by_us(tmp_path, "bare", "adapter"), wanted)


def test_a_grown_vocabulary_replaces_the_tied_embedding(tmp_path):
    base = GPT2LMHeadModel(copy.deepcopy(GPT2))
    base.save_pretrained("base")
    base = GPT2LMHeadModel.from_pretrained("base")
    base.resize_token_embeddings(53, mean_resizing=False)
    train(base, task_type="CAUSAL_LM", target_modules=["c_attn"])
    wanted = by_peft(base)
    del wanted["lm_head.weight"]
    torch.testing.assert_close(by_us(tmp_path, "base"), wanted)


@pytest.mark.parametrize("settings", [{"target_modules": ["wte"]}, {"target_modules": ["lm_head"]}])
def test_an_adapter_on_a_tied_embedding_needs_a_configuration_that_unties_it(tmp_path, settings):
    base = GPT2LMHeadModel(GPT2)
    base.save_pretrained("base")
    train(base, **settings)
    with pytest.raises(WeightsmithError, match=r"which the base ties to it.*kind: transformers"):
        by_us(tmp_path, base)
    with pytest.raises(WeightsmithError, match=r"untied-head: .*tie_word_embeddings"):
        by_us(tmp_path, "base")
    (tmp_path / "base/config.json").unlink()
    with pytest.raises(WeightsmithError, match="kind: transformers"):
        by_us(tmp_path, "base")


def test_a_tie_that_only_the_header_records_is_seen(tmp_path):
    base = nn.ModuleDict({"embed": nn.Embedding(9, 4), "head": nn.Linear(4, 9, bias=False)})
    base.head.weight = base.embed.weight
    save_model(base, "base.safetensors")
    train(base, target_modules=["embed"])
    with pytest.raises(WeightsmithError, match="which the base ties to it"):
        by_us(tmp_path, "base.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"target_parameters": ["w"]}, "which parameter each tensor is for"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"r": 5}, "the rank 5"),
        ({"r": "many"}, "not as peft writes it"),
        ({"use_dora": True}, "lacks 'body.square.lora_magnitude_vector'"),
        ({"rank_pattern": {"(": 1}}, "no regular expression"),
    ],
    ids=str,
)
def test_what_we_cannot_merge_exactly_is_refused_by_name(tmp_path, change, message):
    base, config = net(), tmp_path / "adapter/adapter_config.json"
    train(base, target_modules=["square"])
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(WeightsmithError, match=message):
        by_us(tmp_path, base)


@pytest.mark.parametrize(
    ("file", "name", "tensor", "message"),
    [
        ("base", "body.square.weight", None, "'body.square.weight', and the base has no such tensor"),
        ("base", "body.square.weight", torch.ones(12, 13), r"the base's is \[12, 13\]"),
        ("base", "body.square.weight", torch.ones(12, 12).to(torch.int8), "is quantized"),
        ("adapter", f"body.embed.{TOKENS}", torch.ones(2, 12), "against its trainable_token_indices"),
        ("adapter", "base_model.model.stray.bias", torch.ones(2), "'stray.bias', and the base has no"),
        ("adapter", "base_model.model.body.square.lora_B.weight", None, "lacks 'body.square.lora_B'"),
        ("adapter", "base_model.model.body.square.lora_E", torch.ones(2), "lora_E"),
        ("adapter", "base_model.model.body.head.weight", torch.ones(0), "ZeRO-3"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, file, name, tensor, message):
    base = net()
    train(base, target_modules=["square"])
    save_file(base.state_dict(), "base.safetensors")
    path = {"base": "base.safetensors", "adapter": "adapter/adapter_model.safetensors"}[file]
    tensors = {key: value.clone() for key, value in load_file(path).items() if key != name}
    save_file(tensors | ({} if tensor is None else {name: tensor}), path)
    with pytest.raises(WeightsmithError, match=message):
        by_us(tmp_path, "base.safetensors")
