"""`format: native` for transformers, and what its loading refuses."""

import json
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from tests.kinds.tiny import save, staged, tokenizer
from tests.staging import Staged
from weightsmith.cli.main import main
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.schema.source import Source
from weightsmith.transforms.source import load_source

CLASSIFIER = "BertForSequenceClassification"
NATIVE = {"format": "native", "check": {"samples": 2}}
HALF = NATIVE | {"dtype": "float16"}
IDS = torch.tensor([[1, 9, 30, 44, 2]])


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def assert_answers_as(folder, model):
    reopened = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    torch.testing.assert_close(reopened(IDS).logits, model(IDS).logits)


def test_a_half_folder_loads_as_float16_with_all_its_files(tmp_path):
    model = save(tmp_path / "hf", CLASSIFIER, tokenizer())
    edit_json(tmp_path / "hf/config.json", torch_dtype="float32")
    (tmp_path / "hf/1_Pooling").mkdir()
    for name in ("1_Pooling/config.json", "modules.json", "trainer_state.json", "optimizer.pt"):
        (tmp_path / "hf" / name).write_text("{}")
    built = staged(tmp_path, HALF)
    assert not built.warnings()
    assert sorted(file.relative_to(built.path).as_posix() for file in built.path.rglob("*.*")) == [
        "1_Pooling/config.json", "config.json", "model.safetensors", "modules.json", "tokenizer.json",
        "tokenizer_config.json",
    ]  # fmt: skip
    assert json.loads((built.path / "config.json").read_text())["torch_dtype"] == "float16"
    classify = transformers.pipeline("text-classification", str(built.path))
    assert classify.model.dtype == torch.float16
    expected = model(**tokenizer()("Fine.", return_tensors="pt")).logits.softmax(-1).max().item()
    assert classify("Fine.")[0]["score"] == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: edit_json(path / "config.json", dtype="float32"), "loads them as float32"),
        (lambda path: edit_json(path / "config.json", layer_norm_eps=0.5), "output 'logits'"),
        (lambda path: (path / "config.json").write_text("{"), "not valid JSON"),
        (lambda path: (path / "tokenizer.json").unlink(), "tokenizer.json"),
        (lambda path: edit_weights(path, lambda state: {n: -t for n, t in state.items()}), "read back"),
    ],
)
def test_a_wrong_folder_fails(tmp_path, spoil, message):
    save(tmp_path / "hf", CLASSIFIER, tokenizer())
    built = staged(tmp_path, HALF)
    spoil(built.path)
    with pytest.raises(WeightsmithError, match=message):
        built.check(alone=True)


def test_only_what_no_output_reads_may_be_dropped(tmp_path):
    save(tmp_path / "hf", "BertModel", tokenizer())
    built = staged(tmp_path, NATIVE | {"drop": ["pooler.*"]})
    built.check()
    assert not any("pooler" in name for name in load_file(built.path / "model.safetensors"))
    save(tmp_path / "other/hf", CLASSIFIER, tokenizer())
    with pytest.raises(CheckError, match="NaN"):
        staged(tmp_path / "other", NATIVE | {"drop": ["*.pooler.*"]}).check()


def test_pruning_is_judged_on_sentences(tmp_path):
    save(tmp_path / "hf", CLASSIFIER, tokenizer())
    built = staged(tmp_path, {"format": "native", "prune": {"sparsity": 0.3}, "check": {"tolerance": 0.9}})
    results = built.check()
    assert "warnings" not in results
    assert results["outputs"]["samples"] == 40
    assert results["outputs"]["error"] > 0
    reopened = transformers.AutoModel.from_pretrained(built.path)
    assert (reopened.pooler.dense.weight == 0).any()


def test_an_average_of_trainer_checkpoints(tmp_path):
    first, second = (save(tmp_path / f"run/checkpoint-{n}", CLASSIFIER, seed=n) for n in (1, 2))
    built = staged(tmp_path, NATIVE, source={"average": ["run/checkpoint-1", "run/checkpoint-2"]})
    built.check()
    first.load_state_dict({n: (t + second.state_dict()[n]) / 2 for n, t in first.state_dict().items()})
    assert_answers_as(built.path, first)


def test_an_adapter_that_brings_its_own_head(tmp_path, monkeypatch):
    import peft

    save(tmp_path / "hf", "BertForPreTraining", tokenizer())
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf", num_labels=3)
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    monkeypatch.chdir(tmp_path)
    assert main(["init", "adapter"]) == 0
    recipe = yaml.safe_load((tmp_path / "recipes/adapter.yaml").read_text())
    built = Staged(tmp_path, recipe | {"artifacts": {"out": NATIVE}})
    built.check()
    assert_answers_as(built.path, tuned.eval())


def test_a_tied_head_is_stored_once(tmp_path):
    model = save(tmp_path / "hf", "GPT2LMHeadModel")
    (tmp_path / "hf/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "hf/pytorch_model.bin")
    built = staged(tmp_path, NATIVE)
    built.check()
    assert "lm_head.weight" not in load_file(built.path / "model.safetensors")
    torch.testing.assert_close(type(model).from_pretrained(built.path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_a_half_model_that_generates_gets_no_warning(tmp_path, name):
    save(tmp_path / "hf", name, tokenizer())
    assert not staged(tmp_path, HALF).warnings()


def test_other_weights_formats_load_through_the_library_too(tmp_path):
    save(tmp_path / "hf", "ViTModel")
    assert staged(tmp_path, {"format": "safetensors", "dtype": "float16"}).check()["outputs"]["error"] > 0


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({"task": "sequence-classification"}, {}, r"missing from the checkpoint .*classifier"),
        ({}, {"num_hidden_layers": 1}, r"unexpected by the model .*layer\.1"),
        ({}, {"intermediate_size": 8}, r"is \[24\] in the checkpoint and \[8\] in the model"),
        ({}, {"model_type": "newest"}, "has no architecture 'newest'.*_target_"),
        ({}, {"architectures": ["MyBert"]}, "has no class MyBert.*kind.task"),
        ({}, {"quantization_config": {"quant_method": "fp8"}}, r"source.fold: \[scales\]"),
        ({"task": "object-detection"}, {}, "no 'bert' model for object-detection"),
    ],
)
def test_loading_is_strict(tmp_path, options, config, message):
    save(tmp_path / "hf", "BertModel", num_hidden_layers=2)
    edit_json(tmp_path / "hf/config.json", **config)
    with pytest.raises(WeightsmithError, match=message):
        staged(tmp_path, NATIVE, options).check()


def test_another_task_leaves_the_head_out(tmp_path):
    save(tmp_path / "hf", "BertForMaskedLM")
    built = staged(tmp_path, {"format": "onnx"}, {"task": "embeddings"})
    assert [port["name"] for port in built.details["graphs"]["model"]["outputs"]] == ["last_hidden_state"]


def test_an_unknown_task_gets_what_to_write_by_hand(tmp_path):
    save(tmp_path / "hf", "BertForMultipleChoice")
    with pytest.raises(WeightsmithError, match="Write `inputs` and `outputs`"):
        staged(tmp_path, {"format": "onnx"})
    assert list(staged(tmp_path, {"format": "native"}).warnings()) == ["not-run"]
    inputs = {"input_ids": {"shape": ["batch", 3, 6], "dtype": "int64", "range": [3, 90]}}
    built = staged(tmp_path, {"format": "onnx", "file": "own"}, inputs=inputs, outputs=["logits"])
    assert not built.warnings()
    assert (built.path / "model.onnx").is_file()


OWN_CODE = """
import pathlib, transformers
pathlib.Path({ran!r}).touch()

class OwnConfig(transformers.BertConfig):
    model_type = "own"

class OwnClassifier(transformers.BertForSequenceClassification):
    config_class = OwnConfig
"""


def test_code_that_comes_with_a_model_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    save(tmp_path / "hf", CLASSIFIER)
    (tmp_path / "hf/own.py").write_text(OWN_CODE.format(ran=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnClassifier"}
    edit_json(
        tmp_path / "hf/config.json", model_type="own", architectures=["OwnClassifier"], auto_map=classes
    )
    with pytest.raises(WeightsmithError, match="trust_remote_code: true"):
        staged(tmp_path, NATIVE).check()
    assert not (tmp_path / "ran").exists()
    built = staged(tmp_path, NATIVE, {"trust_remote_code": True})
    assert not built.warnings()
    assert (built.path / "own.py").is_file()


def test_a_missing_library_gets_the_install_command(tmp_path, monkeypatch):
    save(tmp_path / "hf", CLASSIFIER)
    monkeypatch.setattr("weightsmith.models.kinds.base.library_version", lambda name: None)
    with pytest.raises(WeightsmithError, match="pip install transformers"):
        staged(tmp_path, {"format": "onnx"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "transfomers"}, "Did you mean 'transformers'"),
        ({"kind": {"task": "fill-mask"}}, "kind.name"),
        ({"kind": {"name": "transformers", "task": "text-clasification"}}, "mean 'text-classification'"),
        ({"kind": {"name": "transformers", "cash": False}}, "kind.cash: unknown key"),
        ({"kind": None}, "format native needs the recipe to have `kind`"),
        ({"kind": None, "samples": {"text": "a.txt"}}, "samples: they need a `kind`"),
        ({"samples": {"text": "a.txt", "images": "*.png"}}, "one of text, images and audio"),
        ({"samples": {"text": "a.txt"}, "labels": "label"}, "labels: a column needs"),
        ({"source": "model"}, "needs a checkpoint"),
        ({"source": {"path": "hf/model.safetensors"}, "dims": {"batch": 4}}, "Did you mean 'batch_size'"),
        ({"source": {"path": "alone.safetensors"}}, "needs a config.json"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    save(tmp_path / "hf", CLASSIFIER)
    (tmp_path / "alone.safetensors").write_bytes((tmp_path / "hf/model.safetensors").read_bytes())
    recipe = {"source": {"path": "hf"}, "kind": "transformers", "artifacts": {"out": {"format": "native"}}}
    with pytest.raises(WeightsmithError, match=message):
        Staged(tmp_path, recipe | keys).check()


def test_only_a_runtimes_folder_is_respelled_for_transformers_4(tmp_path):
    with_extra = tokenizer()
    with_extra.add_special_tokens({"extra_special_tokens": ["!"]})
    save(tmp_path / "hf", "LlamaForCausalLM", with_extra)
    built = staged(tmp_path, NATIVE)
    name = "tokenizer_config.json"
    assert (built.path / name).read_bytes() == (tmp_path / "hf" / name).read_bytes()
    built.materials.kind().write_side_files(tmp_path / "runtime")
    settings = json.loads((tmp_path / "runtime" / name).read_text())
    assert settings["additional_special_tokens"] == ["!"] and "extra_special_tokens" not in settings
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "runtime").extra_special_tokens == ["!"]


@pytest.mark.parametrize("shard_size", [None, "4kB"])
def test_a_variant_is_written_and_read_under_the_librarys_names(tmp_path, shard_size):
    save(tmp_path / "hf", "BertModel", tokenizer())
    halved = {"format": "native", "dtype": "float16", "variant": "fp16", "shard_size": shard_size}
    built = staged(tmp_path, halved | {"check": {"samples": 2}})
    assert not built.warnings()
    assert transformers.AutoModel.from_pretrained(built.path, variant="fp16").dtype == torch.float16

    # Copied, since `save_pretrained` deletes the shards that it finds in its folder.
    (built.path / "model.safetensors").write_bytes((tmp_path / "hf/model.safetensors").read_bytes())
    source = {"path": str(built.path), "variant": "fp16"}
    weights = load_source(Source(**source), Path).weights
    assert {tensor.dtype.name for tensor in weights.values()} == {"float16"}
