"""Averaging checkpoints and merging an adapter: time against the plain scripts, and peak memory.

Run: python -m benchmarks.sources [--scale 0.1] [--only average lora flat]
The full size needs about 4 GB of disk, and `flat` about 35 GB.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.checkpoints import GPT2_PARAMETERS, normal, training_checkpoint
from benchmarks.measure import (
    Contender,
    forget_builds,
    new_project,
    peak_megabytes,
    print_race,
    program,
    race,
)
from weightsmith.checkpoints.writers.safetensors import write_safetensors
from weightsmith.text import format_size

EPOCHS = 5
RANK = 16
WIDTH, VOCABULARY = 1024, 12_000
PROJECTIONS = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (2816, WIDTH),
    "mlp.up_proj": (2816, WIDTH),
    "mlp.down_proj": (WIDTH, 2816),
}
PLAIN_AVERAGE = f"""
import torch
total = torch.load("epoch_0.pt")["model"]
for epoch in range(1, {EPOCHS}):
    for name, value in torch.load(f"epoch_{{epoch}}.pt")["model"].items():
        total[name] += value
torch.save({{name: value / {EPOCHS} for name, value in total.items()}}, "out/average.pt")
"""
PLAIN_MERGE = """
from peft import PeftModel
from transformers import AutoModelForCausalLM
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter")
model.merge_and_unload().save_pretrained("out")
"""


def contenders(root: Path, plain: dict[str, str], arguments: list[str], recipe: str) -> dict[str, Contender]:
    (root / "recipes" / "model.yaml").write_text(recipe)

    def start_cold() -> None:
        forget_builds(root)
        shutil.rmtree(root / "out", ignore_errors=True)
        (root / "out").mkdir()

    commands = {name: [sys.executable, "-c", script] for name, script in plain.items()}
    commands["weightsmith convert"] = [program("weightsmith"), "convert", *arguments]
    commands["doit, cold"] = [program("doit")]
    return {name: Contender([command], root, start_cold) for name, command in commands.items()}


def average(root: Path, scale: float) -> tuple[str, dict[str, Contender]]:
    for epoch in range(EPOCHS):
        last = training_checkpoint(
            root / f"epoch_{epoch}.pt", round(GPT2_PARAMETERS * scale), optimizer=False
        )
    recipe = "source: {average: ['epoch_*.pt']}\nartifacts:\n  average: {format: torch}\n"
    plain = {"torch.load, add, torch.save": PLAIN_AVERAGE}
    title = f"Averaging {EPOCHS} checkpoints of {format_size(last.stat().st_size)}"
    return title, contenders(root, plain, ["epoch_*.pt", "out/average.pt"], recipe)


def lora(root: Path, scale: float) -> tuple[str, dict[str, Contender]]:
    """A Llama in float32, with an adapter on every projection."""
    layers, vocabulary = max(round(8 * scale), 1), round(VOCABULARY * scale)
    base = {f"{name}.weight": (vocabulary, WIDTH) for name in ("model.embed_tokens", "lm_head")}
    base["model.norm.weight"], adapter = (WIDTH,), {}
    for layer in (f"model.layers.{index}" for index in range(layers)):
        base |= {f"{layer}.{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
        for name, (outputs, inputs) in PROJECTIONS.items():
            base[f"{layer}.{name}.weight"] = outputs, inputs
            adapter[f"base_model.model.{layer}.{name}.lora_A.weight"] = RANK, inputs
            adapter[f"base_model.model.{layer}.{name}.lora_B.weight"] = outputs, RANK
    model = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": 2816,
        "num_attention_heads": 16,
    }
    model |= {"num_hidden_layers": layers, "vocab_size": vocabulary, "tie_word_embeddings": False}
    targets = [name.partition(".")[2] for name in PROJECTIONS]
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 32, "target_modules": targets}
    for folder, prefix, config, shapes in (
        ("base", "", model, base),
        ("adapter", "adapter_", settings, adapter),
    ):
        (root / folder).mkdir()
        (root / folder / f"{prefix}config.json").write_text(json.dumps(config))
        tensors = {name: normal(shape, seed) for seed, (name, shape) in enumerate(shapes.items())}
        write_safetensors(root / folder / f"{prefix}model.safetensors", tensors, {"format": "pt"})
    recipe = "source: {path: base, lora: adapter}\nartifacts:\n  model: {format: safetensors}\n"
    plain = {"merge_and_unload, save_pretrained": PLAIN_MERGE}
    title = (
        f"Merging an adapter into a model of {format_size((root / 'base/model.safetensors').stat().st_size)}"
    )
    return title, contenders(root, plain, ["base", "out/model.safetensors", "source.lora=adapter"], recipe)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=["average", "lora", "flat"])
    arguments = parser.parse_args()
    chosen = arguments.only or ["average", "lora", "flat"]
    runs = [(make, 1) for make in (average, lora) if make.__name__ in chosen]
    runs += [(make, 10) for make in (average, lora) if "flat" in chosen]
    for make, times in runs:
        with tempfile.TemporaryDirectory() as folder:
            title, measured = make(new_project(Path(folder)), arguments.scale * times)
            baseline = next(iter(measured))
            if times == 1:
                print_race(f"{title}; target: 3x", race(measured, arguments.rounds), baseline)
            else:
                # The plain script needs more memory than a small machine has.
                del measured[baseline]
                print(f"\n{title}")
            print("  Peak memory; target: under 150 MB")
            for name, contender in measured.items():
                print(f"    {name:<42} {peak_megabytes(contender):8.0f} MB")


if __name__ == "__main__":
    main()
