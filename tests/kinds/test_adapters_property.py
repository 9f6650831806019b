"""Architectures and peft settings at random. The oracle is the model that was trained, with its adapter on.

`WEIGHTSMITH_TEST_SEEDS=1000 pytest tests/kinds/test_adapters_property.py` tries more of them.
"""

import os
import random
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.kinds.tiny import CONFIGS, SIZES, TEXT, WORDS, save
from tests.staging import Staged
from weightsmith.errors import WeightsmithError

pytestmark = pytest.mark.filterwarnings("ignore")
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "num_local_experts": 12}
VISION = CONFIGS["ViT"]
LLAVA = {"text_config": DECODER | {"model_type": "llama"}, "vision_config": VISION, "image_token_index": 3}
# The base's class, its configuration, and the classes that it may be trained as besides.
ARCHITECTURES = [
    ("LlamaForCausalLM", {}, ["LlamaForSequenceClassification"]),
    ("LlamaForCausalLM", {"tie_word_embeddings": False}, ["LlamaForTokenClassification"]),
    ("Gemma2ForCausalLM", DECODER, []),
    ("GPT2LMHeadModel", {}, ["GPT2ForSequenceClassification"]),
    ("GPT2Model", {}, ["GPT2LMHeadModel", "GPT2ForSequenceClassification"]),
    ("GPTNeoXForCausalLM", TEXT, []),
    ("BertForPreTraining", {}, ["BertForSequenceClassification", "BertForQuestionAnswering"]),
    ("BertForMaskedLM", {}, []),
    ("NomicBertModel", TEXT, []),
    ("BartForConditionalGeneration", {}, []),
    ("T5ForConditionalGeneration", {}, []),
    ("ViTForImageClassification", {}, ["ViTForImageClassification"]),
    ("Dinov2Model", VISION | {"use_swiglu_ffn": True}, ["Dinov2ForImageClassification"]),
    ("LlavaForConditionalGeneration", LLAVA, []),
    ("MixtralForCausalLM", EXPERTS, []),
    (
        "Qwen3MoeForCausalLM",
        DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        [],
    ),
    ("GptOssForCausalLM", EXPERTS | {"intermediate_size": SIZES["hidden_size"]}, []),
]
HEADS = {
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
}


def with_old_names(file):
    """As bert-base-uncased calls its norms."""
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): each.clone()
        for name, each in load_file(file).items()
    }
    save_file(tensors, file, {"format": "pt"})


def draw_settings(draw, model, grown):
    """peft's settings for a model. `grown` are the rows that were added to its vocabulary."""
    modules = dict(model.named_modules())
    kind = type(model).__name__
    task = next((task for head, task in HEADS.items() if kind.endswith(head)), None)
    heads = [name for name in ("classifier", "score", "qa_outputs") if name in modules]
    layers = [name for name, each in modules.items() if type(each) in (torch.nn.Linear, Conv1D)]
    layers = [name for name in layers if name not in heads]
    settings = {"task_type": task, "r": draw.choice([1, 2, 4]), "lora_alpha": draw.choice([1, 3, 16])}
    settings["use_rslora"] = draw.random() < 0.3
    settings["target_modules"] = draw.sample(layers, draw.randint(1, len(layers)))
    settings["rank_pattern"] = {draw.choice(layers): 3}
    settings["alpha_pattern"] = {draw.choice(layers).rpartition(".")[2]: 5}
    settings["modules_to_save"] = [] if task else heads
    norms = [name for name, each in modules.items() if "Norm" in type(each).__name__]
    settings["modules_to_save"] += draw.sample(norms, draw.choice([0, 0, 2]))
    stacks = {
        name.rpartition(".")[2]
        for name, each in model.named_parameters()
        if "experts" in name and each.dim() == 3
    }
    if stacks:
        settings["target_parameters"] = draw.sample(sorted(stacks), draw.randint(1, len(stacks)))
    else:
        settings |= draw.choice([{}, {}, {"use_dora": True}, {"bias": "all"}, {"bias": "lora_only"}])

    if model.main_input_name == "input_ids":
        embedding = next(name for name, each in modules.items() if each is model.get_input_embeddings())
        head = [name for name, each in modules.items() if each is model.get_output_embeddings()]
        way = draw.choice(["nothing", "nothing", "lora", "copy", "copy both", "tokens"])
        if way in ("copy", "copy both"):
            copied = [embedding, *head] if way == "copy both" else [embedding]
            settings["modules_to_save"] += copied
            settings["target_modules"] = sorted(set(settings["target_modules"]) - set(copied)) or layers[:1]
        elif way == "lora":
            settings["target_modules"].append(embedding)
        elif way == "tokens":
            settings["trainable_token_indices"] = [5, *grown]
            settings["target_modules"] = sorted(set(settings["target_modules"]) - set(head)) or layers[:1]
    return settings


def refusals(base, settings, grown):
    """The messages that are right for such an adapter."""
    yield "^$"
    if "T5" in base:
        # Untied, it no longer scales its output.
        yield "which the base ties"
    if "use_dora" in settings:
        yield "is stored as a part of"
    if grown and "lm_head" in settings["target_modules"]:
        # peft then saves the head, and leaves out the embeddings.
        yield "lacks the new rows"


def inputs_of(model):
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 16, 16, generator=generator)}
    rows = model.config.get_text_config().vocab_size
    inputs = {"input_ids": torch.tensor([[5, 9, rows - 1, 30, 7, rows - 2, 2]])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if "Llava" in type(model).__name__:
        inputs["input_ids"][0, 1:5] = 3
        inputs["pixel_values"] = torch.randn(1, 3, 16, 16, generator=generator)
    return inputs


@pytest.mark.parametrize("seed", range(int(os.environ.get("WEIGHTSMITH_TEST_SEEDS", 3 * len(ARCHITECTURES)))))
def test_the_merged_folder_answers_as_the_trained_model(tmp_path, seed):
    draw = random.Random(seed)
    base, changes, others = ARCHITECTURES[seed % len(ARCHITECTURES)]
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16])
    save(tmp_path / "base", base, seed=seed, **changes).to(dtype).save_pretrained(tmp_path / "base")
    if base.startswith("Bert"):
        with_old_names(tmp_path / "base/model.safetensors")
    name = draw.choice(others if base == "BertForPreTraining" else [base, *others])
    labels = {"num_labels": draw.choice([1, 2, 5])} if name.endswith("Classification") else {}
    model = getattr(transformers, name).from_pretrained(
        tmp_path / "base", dtype=torch.float32, ignore_mismatched_sizes=True, **labels
    )
    grown = []
    if model.main_input_name == "input_ids" and draw.random() < 0.4:
        grown = [WORDS, WORDS + 1]
        model.resize_token_embeddings(WORDS + 2, mean_resizing=False)
    settings = draw_settings(draw, model, grown)
    inputs = inputs_of(model)
    trained = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for parameter in trained.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        wanted = trained(**inputs)[0]
    trained.save_pretrained(tmp_path / "adapter", save_embedding_layers=bool(grown) or "auto")

    recipe = {"source": {"path": "base", "lora": "adapter"}, "kind": "transformers"}
    try:
        built = Staged(tmp_path, recipe | {"artifacts": {"out": {"format": "native", "dtype": "float32"}}})
    except WeightsmithError as error:
        assert re.search("|".join(refusals(base, settings, grown)), str(error)), str(error)
        return
    built.check()
    merged, report = getattr(transformers, name).from_pretrained(built.path, output_loading_info=True)
    assert merged.config.architectures == [name] and not report["missing_keys"]
    torch.testing.assert_close(merged(**inputs)[0], wanted, atol=2e-4, rtol=2e-3)
