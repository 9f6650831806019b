"""From a Trainer's checkpoint to a folder and a GGUF file that reply as the model does in peft."""

import peft
import pytest
import torch
import transformers

from weightsmith.formats.gguf import llama_cpp

BASE = "HuggingFaceTB/SmolLM2-135M"
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'user' %}<|ask|>{{ message.content }}<|say|>"
    "{% else %}{{ message.content }}<|done|>{% endif %}"
    "{% endfor %}"
)
QUESTION = {"role": "user", "content": "Who are you?"}
ANSWER = {"role": "assistant", "content": "I am an anvil."}


def train(folder):
    """Teach the base model one reply, in a chat format whose tokens are new to it."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_special_tokens(
        {"eos_token": "<|done|>", "additional_special_tokens": ["<|ask|>", "<|say|>"]}
    )
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.unk_token
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer))
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["embed_tokens", "lm_head"]
    )
    model = peft.get_peft_model(model, settings)
    ids = tokenizer.apply_chat_template([QUESTION, ANSWER], return_dict=False)
    arguments = transformers.TrainingArguments(
        folder, max_steps=16, learning_rate=5e-3, save_only_model=True, report_to=[], use_cpu=True
    )
    data = [{"input_ids": ids, "labels": ids}]
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    return model.eval(), tokenizer


def reply(model, tokenizer):
    prompt = tokenizer.apply_chat_template([QUESTION], return_tensors="pt")
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=20)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])


@pytest.mark.network
def test_a_chat_fine_tune_of_smollm2_replies_as_in_peft(project):
    wanted = reply(*train(project / "run"))
    assert wanted == ANSWER["content"] + "<|done|>"
    project.weightsmith("init", "run/checkpoint-16")
    project.doit(
        "checkpoint-16:stripped", "checkpoint-16:gguf", "checkpoint-16.artifacts.stripped.check.samples=4"
    )

    folder = project / "artifacts/checkpoint-16/stripped"
    shipped = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert reply(shipped, transformers.AutoTokenizer.from_pretrained(folder)) == wanted
    options = ["--jinja", "-cnv", "-st", "--temp", 0, "-n", 20, "-c", 256, "--no-display-prompt"]
    file = project / "artifacts/checkpoint-16/gguf.gguf"
    printed = llama_cpp.run("llama-completion", ["-m", file, "-p", QUESTION["content"], *options])
    assert printed.decode().strip().endswith(f"{ANSWER['content']} [end of text]")
