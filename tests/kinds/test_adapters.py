"""An adapter is a whole fine-tune: what it changed reaches each artifact's files."""

import json
import shutil

import gguf
import onnxruntime
import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from tests.formats.gguf import models as chat
from tests.kinds.tiny import TEXT, save, tokenizer
from tests.staging import Staged
from weightsmith.cli.main import main
from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf import llama_cpp

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([[5, 9, 30, 7, 2]])
TUNED_TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"


def train(model, folder, **settings):
    """Save an adapter whose weights have moved, and return the model that has it on."""
    torch.manual_seed(1)
    trained = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2} | settings)).eval()
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    # peft takes a new vocab_size for new embeddings, which a model for speech doesn't have.
    is_speech = isinstance(model, transformers.Wav2Vec2ForCTC)
    trained.save_pretrained(folder, save_embedding_layers=False if is_speech else "auto")
    return trained


def merged(root, artifact=None, base="hf", kind="transformers", **source):
    recipe = {"source": {"path": base, "lora": "adapter"} | source, "kind": kind}
    return Staged(root, recipe | {"artifacts": {"out": artifact or {"format": "native"}}})


def read(file):
    return json.loads(file.read_bytes())


def chat_fine_tune(root, **settings):
    """A tied chat model that learns a new end token, as Trainer saves it. Returns it with its tokenizer."""
    chat.save(root, tie_word_embeddings=True)
    (root / "hf/special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    model = transformers.AutoModelForCausalLM.from_pretrained(root / "hf")
    tuned = transformers.AutoTokenizer.from_pretrained(root / "hf")
    tuned.add_tokens([f"<tool{number}>" for number in range(chat.ROWS - len(tuned) + 1)])
    tuned.add_special_tokens({"eos_token": "<|end|>"})
    tuned.chat_template = TUNED_TEMPLATE
    model.resize_token_embeddings(len(tuned), mean_resizing=False)
    settings = {"task_type": "CAUSAL_LM", "modules_to_save": ["embed_tokens", "lm_head"]} | settings
    trained = train(model, root / "adapter", **settings)
    tuned.save_pretrained(root / "adapter")
    return trained, tuned


@pytest.mark.parametrize("format_", ["native", "onnx"])
def test_a_folder_has_the_fine_tunes_tokenizer_and_configuration(tmp_path, format_):
    trained, tuned = chat_fine_tune(tmp_path)
    built = merged(tmp_path, {"format": format_}, kind={"name": "transformers", "cache": False})
    assert not built.warnings()
    shipped = transformers.AutoTokenizer.from_pretrained(built.path)
    assert (shipped.chat_template, shipped.eos_token) == (TUNED_TEMPLATE, "<|end|>")
    assert shipped.get_vocab() == tuned.get_vocab()
    config = read(built.path / "config.json")
    assert (config["vocab_size"], config["eos_token_id"]) == (chat.ROWS + 2, chat.ROWS + 1)
    assert config["tie_word_embeddings"] is False
    assert read(built.path / "generation_config.json")["eos_token_id"] == [chat.ROWS + 1, 2]
    assert not {"adapter", "special_tokens_map.json"} & {file.name for file in built.path.iterdir()}

    inputs = tuned("hello<tool0><|end|>", return_tensors="pt")
    if format_ == "native":
        logits = transformers.AutoModelForCausalLM.from_pretrained(built.path)(**inputs).logits
    else:
        feeds = {name: each.numpy() for name, each in inputs.items()}
        session = onnxruntime.InferenceSession(built.path / "model.onnx")
        feeds["position_ids"] = torch.arange(inputs.input_ids.shape[1])[None].numpy()
        logits = torch.tensor(
            session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})[0]
        )
    torch.testing.assert_close(logits, trained(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_init_gives_a_chat_fine_tune_a_gguf_file_with_its_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp, "program_files", lambda *names: {})
    trained, _ = chat_fine_tune(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["init", "adapter"]) == 0
    recipe = yaml.safe_load((tmp_path / "recipes/adapter.yaml").read_text())
    built = Staged(tmp_path, recipe, "gguf")
    built.check()
    file = gguf.GGUFReader(built.path)
    fields = {key.removeprefix("tokenizer."): each.contents() for key, each in file.fields.items()}
    assert fields["chat_template"] == TUNED_TEMPLATE
    assert fields["ggml.tokens"][fields["ggml.eos_token_id"]] == "<|end|>"
    assert fields["ggml.eot_token_id"] == 2
    (head,) = (each for each in file.tensors if each.name == "output.weight")
    assert torch.equal(torch.tensor(head.data), trained.get_output_embeddings().weight.half())


@pytest.mark.parametrize(("folder", "artifacts"), [("hf", ["stripped"]), ("adapter", ["stripped", "gguf"])])
def test_init_proposes_what_suits_a_large_bfloat16_model(tmp_path, monkeypatch, folder, artifacts):
    monkeypatch.setattr(llama_cpp, "program_files", lambda *names: {})
    monkeypatch.setattr("weightsmith.scaffold.kinds.overflows_float16", pytest.fail)
    chat_fine_tune(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", dtype=torch.bfloat16)
    base.save_pretrained(tmp_path / "hf")
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/config.yaml").write_text("project: {max_memory: 500MB}")
    monkeypatch.chdir(tmp_path)
    assert main(["init", folder]) == 0
    text = (tmp_path / f"recipes/{folder}.yaml").read_text()
    assert "# onnx is left out: the export would take about 50" in text and "float16" not in text
    recipe = yaml.safe_load(text)
    assert list(recipe["artifacts"]) == artifacts
    for name in artifacts:
        Staged(tmp_path, recipe, name).check()


def test_a_tokenizer_that_was_saved_one_level_up_is_the_fine_tunes(tmp_path, monkeypatch):
    chat_fine_tune(tmp_path)
    (tmp_path / "adapter/checkpoint-9").mkdir()
    for file in (tmp_path / "adapter").glob("adapter_*"):
        file.rename(tmp_path / "adapter/checkpoint-9" / file.name)
    monkeypatch.chdir(tmp_path)
    assert main(["init", "adapter/checkpoint-9"]) == 0
    built = Staged(tmp_path, yaml.safe_load((tmp_path / "recipes/checkpoint-9.yaml").read_text()), "half")
    assert transformers.AutoTokenizer.from_pretrained(built.path).eos_token == "<|end|>"


@pytest.mark.parametrize("is_pefts", [True, False])
def test_only_pefts_readme_shows_that_the_tokenizer_above_is_the_adapters(tmp_path, monkeypatch, is_pefts):
    chat_fine_tune(tmp_path)
    (tmp_path / "adapter/chat").mkdir()
    for file in (tmp_path / "adapter").glob("adapter_*"):
        file.rename(tmp_path / "adapter/chat" / file.name)
    if not is_pefts:
        (tmp_path / "adapter/README.md").write_text("# Another model")
    monkeypatch.chdir(tmp_path)
    assert main(["init", "adapter/chat"]) == 0
    kind = yaml.safe_load((tmp_path / "recipes/chat.yaml").read_text())["kind"]
    assert kind == ({"name": "transformers", "files": ["adapter"]} if is_pefts else "transformers")


def test_tokens_without_embeddings_are_refused(tmp_path):
    chat_fine_tune(tmp_path)
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items() if ".lora_" in name}, file)
    with pytest.raises(WeightsmithError, match=r"has 1026 tokens.*save_embedding_layers"):
        merged(tmp_path)


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens"]}, {"target_modules": ["embed_tokens"]}]
)
def test_a_tie_that_training_kept_stays(tmp_path, settings):
    model = save(tmp_path / "hf", "LlamaForCausalLM")
    trained = train(model, tmp_path / "adapter", ensure_weight_tying=True, **settings)
    built = merged(tmp_path)
    built.check()
    assert "lm_head.weight" not in load_file(built.path / "model.safetensors")
    torch.testing.assert_close(type(model).from_pretrained(built.path)(IDS).logits, trained(IDS).logits)


def test_a_new_head_on_a_bare_base_has_its_labels_and_the_usual_names(tmp_path):
    save(tmp_path / "hf", "GPT2Model")
    labels = {0: "bad", 1: "fair", 2: "good"}
    model = transformers.GPT2ForSequenceClassification.from_pretrained(tmp_path / "hf", id2label=labels)
    train(model, tmp_path / "adapter", task_type="SEQ_CLS")
    model.config.save_pretrained(tmp_path / "adapter")
    built = merged(tmp_path)
    built.check()
    assert transformers.AutoConfig.from_pretrained(built.path).id2label == labels
    names = type(model)(model.config).state_dict().keys()
    assert load_file(built.path / "model.safetensors").keys() == names


@pytest.mark.parametrize("class_name", ["ViTForImageClassification", "MixtralForCausalLM"])
def test_an_adapter_with_the_names_of_transformers_4(tmp_path, class_name):
    is_vit = "ViT" in class_name
    save(tmp_path / "hf", class_name, **({} if is_vit else TEXT | {"num_key_value_heads": 1}))
    stored = load_file(tmp_path / "hf/model.safetensors")
    targets = ["query"] if is_vit else ["w1", "w2", "w3"]
    pairs, wanted = {}, dict(stored)
    for name, weight in stored.items():
        if name.endswith(tuple(f".{target}.weight" for target in targets)):
            down, up = torch.randn(2, weight.shape[1]) / 9, torch.randn(weight.shape[0], 2) / 9
            module = "base_model.model." + name.removesuffix(".weight")
            pairs |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            wanted[name] = weight + 4 * up @ down
    assert pairs
    peft.LoraConfig(r=2, target_modules=targets).save_pretrained(tmp_path / "adapter")
    save_file(pairs, tmp_path / "adapter/adapter_model.safetensors")
    built = merged(tmp_path)
    built.check()
    torch.testing.assert_close(load_file(built.path / "model.safetensors"), wanted)


def test_an_adapter_of_the_bare_model_goes_into_one_with_a_head(tmp_path):
    model = save(tmp_path / "hf", "BertForMaskedLM")
    train(model.bert, tmp_path / "adapter", target_modules=["query"], modules_to_save=["embeddings"])
    built = merged(tmp_path, kind={"name": "transformers", "task": "fill-mask"})
    built.check()
    torch.testing.assert_close(type(model).from_pretrained(built.path)(IDS).logits, model(IDS).logits)


SEGFORMER = {
    "num_encoder_blocks": 1,
    "depths": [1],
    "sr_ratios": [1],
    "hidden_sizes": [8],
    "patch_sizes": [16],
    "strides": [16],
    "num_attention_heads": [1],
    "mlp_ratios": [1],
    "decoder_hidden_size": 8,
}


@pytest.mark.parametrize(
    ("base", "saved", "trained_as", "changes", "head"),
    [
        ("LlamaForCausalLM", {}, "LlamaModel", {}, []),
        ("BertForPreTraining", {}, "BertForMultipleChoice", {}, ["classifier"]),
        (
            "SegformerForImageClassification",
            SEGFORMER,
            "SegformerForSemanticSegmentation",
            {"num_labels": 4},
            ["decode_head"],
        ),
        ("Wav2Vec2ForCTC", {}, "Wav2Vec2ForCTC", {"vocab_size": 12}, ["lm_head"]),
        (
            "BertForSequenceClassification",
            {"problem_type": "single_label_classification"},
            "BertForSequenceClassification",
            {"num_labels": 1, "problem_type": "regression"},
            ["classifier"],
        ),
    ],
    ids=["bare", "choice", "segmentation", "ctc", "regression"],
)
def test_the_class_that_the_adapter_names_is_built(tmp_path, base, saved, trained_as, changes, head):
    save(tmp_path / "hf", base, **saved)
    model_class = getattr(transformers, trained_as)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "hf")
    config.update(changes)
    model = model_class.from_pretrained(tmp_path / "hf", config=config, ignore_mismatched_sizes=True)
    layer = next(name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    trained = train(model, tmp_path / "adapter", target_modules=[layer], modules_to_save=head)
    built = merged(tmp_path, {"format": "native", "check": {"samples": 2}})
    built.check()
    assert read(built.path / "config.json")["architectures"] == [trained_as]
    wanted = trained.merge_and_unload().state_dict()
    torch.testing.assert_close(model_class.from_pretrained(built.path).state_dict(), wanted)


def add_adapter(model, folder, head):
    """transformers' own way, which records neither the task nor the class."""
    layer = next(name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    model.add_adapter(peft.LoraConfig(r=2, target_modules=[layer], modules_to_save=[head]))
    model.save_pretrained(folder)


@pytest.mark.parametrize("base", ["BertForMaskedLM", "BertForSequenceClassification"])
def test_a_head_that_fits_several_tasks_is_not_guessed(tmp_path, base):
    save(tmp_path / "hf", base)
    model = transformers.BertForTokenClassification.from_pretrained(
        tmp_path / "hf", num_labels=5, ignore_mismatched_sizes=True
    )
    add_adapter(model, tmp_path / "adapter", "classifier")
    with pytest.raises(WeightsmithError, match=r"text-classification.* token-classification.*task: TASK"):
        merged(tmp_path)
    built = merged(tmp_path, kind={"name": "transformers", "task": "token-classification"})
    built.check()
    torch.testing.assert_close(type(model).from_pretrained(built.path)(IDS).logits, model(IDS).logits)
    # Asked for by name, a model without the head leaves it out.
    shutil.rmtree(built.folder)
    merged(tmp_path, kind={"name": "transformers", "task": "feature-extraction"}).check()


def test_a_head_that_fits_one_task_names_it_and_one_that_fits_none_is_refused(tmp_path):
    save(tmp_path / "hf", "ViTModel")
    add_adapter(
        transformers.ViTForImageClassification.from_pretrained(tmp_path / "hf"),
        tmp_path / "adapter",
        "classifier",
    )
    assert read(merged(tmp_path).path / "config.json")["architectures"] == ["ViTForImageClassification"]
    add_adapter(
        transformers.ViTForMaskedImageModeling.from_pretrained(tmp_path / "hf"),
        tmp_path / "adapter",
        "decoder",
    )
    with pytest.raises(WeightsmithError, match=r"decoder\.0\.\w+.*ViTModel has no place.*architectures"):
        merged(tmp_path)


def test_a_named_adapter_has_the_tokenizer_of_its_trainers_checkpoint(tmp_path):
    chat_fine_tune(tmp_path)
    (tmp_path / "adapter/chat").mkdir()
    (tmp_path / "adapter/trainer_state.json").write_text("{}")
    for file in (tmp_path / "adapter").glob("adapter_*"):
        file.rename(tmp_path / "adapter/chat" / file.name)
    built = merged(tmp_path, lora="adapter/chat")
    assert transformers.AutoTokenizer.from_pretrained(built.path).eos_token == "<|end|>"


def test_several_adapters_and_a_mask_are_checked_too(tmp_path):
    model = save(tmp_path / "hf", "LlamaForCausalLM", tokenizer())
    train(model, tmp_path / "first", target_modules=["q_proj"], use_dora=True)
    train(
        type(model).from_pretrained(tmp_path / "hf"),
        tmp_path / "second",
        target_modules=["q_proj", "lm_head"],
    )
    torch.save({"model.layers.0.self_attn.q_proj.weight": torch.eye(16)}, tmp_path / "mask.pt")
    lora = [{"path": "first"}, {"path": "second", "scale": 0.5}]
    assert not merged(tmp_path, lora=lora, mask={"path": "mask.pt"}).warnings()


def test_a_16_bit_base_is_rounded_once_and_held_to_that_precision(tmp_path):
    save(tmp_path / "hf", "LlamaForCausalLM", tokenizer()).bfloat16().save_pretrained(tmp_path / "hf")
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "hf", dtype=torch.float32)
    trained = train(model, tmp_path / "adapter", target_modules="all-linear")
    kept = merged(tmp_path)
    assert 1e-4 < kept.check()["outputs"]["error"] < 2e-2
    assert {each.dtype for each in load_file(kept.path / "model.safetensors").values()} == {torch.bfloat16}
    shutil.rmtree(kept.folder)
    half = load_file(merged(tmp_path, {"format": "native", "dtype": "float16"}).path / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(half[name], trained.merge_and_unload().state_dict()[name].half())


@pytest.mark.slow
def test_the_files_beside_an_adapter_are_followed(project):
    chat_fine_tune(project.root)
    artifacts = {"half": {"format": "native", "dtype": "float16", "check": {"samples": 2}}}
    project.recipe(
        "chat", {"source": {"path": "hf", "lora": "adapter"}, "kind": "transformers", "artifacts": artifacts}
    )
    assert project.doit().outcomes == {"chat:half": "built"}
    shutil.move(project / "adapter", project / "moved")
    moved = project.doit("chat.source.lora=moved")
    assert moved.outcomes == {}, moved.output
    project.write("moved/chat_template.jinja", "other")
    assert "chat_template.jinja changed" in project.doit("chat.source.lora=moved").output
    assert (project / "artifacts/chat/half/chat_template.jinja").read_text() == "other"
