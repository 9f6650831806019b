"""Peak memory of one `doit` that makes half, ONNX, float16 and int8 artifacts of a model.

python -m benchmarks.model_memory [MODEL ...] [--int4] [--keep DIR]

The models have random weights. linear-120 needs 12 GB of disk.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import normal
from benchmarks.measure import Contender, forget_builds, new_project, peak_megabytes, program
from weightsmith.checkpoints.writers.torch import write_torch
from weightsmith.tensors.weights import Weights

WIDTH = 2048
MODEL = f"""
import torch

class Residual(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear({WIDTH}, {WIDTH}) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh() / len(self.layers)
        return x
"""
# With three axes the exporter transposes each weight, as it does for a transformer.
RECIPE = """
source: {{path: last.pt}}
model: {{_target_: net.Residual, layers: {layers}}}
inputs: {{x: {{shape: [batch, 4, {width}]}}}}
"""
# Random weights quantize badly, and only the memory is of interest here.
ARTIFACTS = """
artifacts:
  half: {{format: {weights}, dtype: float16}}
  onnx: {{format: onnx}}
  onnx16: {{format: onnx, from: onnx, dtype: float16}}
  int8: {{format: onnx, from: onnx, quantize: dynamic, check: {{tolerance: 0.9}}}}
"""
INT4 = "  int4: {format: onnx, from: onnx, quantize: int4, check: {tolerance: 0.9}}\n"


def write_linear(layers: int, root: Path) -> float:
    """Returns the megabytes of weights."""
    shapes = {"weight": (WIDTH, WIDTH), "bias": (WIDTH,)}
    weights = Weights(
        {f"layers.{n}.{name}": normal(shape, n) for n in range(layers) for name, shape in shapes.items()}
    )
    write_torch(root / "last.pt", weights)
    (root / "net.py").write_text(MODEL)
    recipe = RECIPE.format(layers=layers, width=WIDTH) + ARTIFACTS.format(weights="torch")
    (root / "recipes/net.yaml").write_text(recipe)
    return weights.nbytes / 1e6


def write_transformers(architecture: str, root: Path, **config: Any) -> float:
    import transformers

    transformers.set_seed(0)
    transformers.utils.logging.disable_progress_bar()
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**config))
    model.save_pretrained(root / "model")
    recipe = "source: {path: model}\nkind: transformers" + ARTIFACTS.format(weights="native")
    (root / "recipes/net.yaml").write_text(recipe)
    return float(sum(each.nbytes for each in model.parameters()) / 1e6)


MODELS: dict[str, Callable[[Path], float]] = {
    "linear-12": partial(write_linear, 12),
    "linear-120": partial(write_linear, 120),
    "gpt2": partial(write_transformers, "GPT2LMHeadModel"),
    # Its tied embedding is 72% of its weights.
    "gpt2-2": partial(write_transformers, "GPT2LMHeadModel", n_layer=2),
    # The shape of SmolLM2-135M.
    "llama": partial(
        write_transformers,
        "LlamaForCausalLM",
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    # The shape of Qwen2-0.5B, with 4 of its 24 layers.
    "qwen": partial(
        write_transformers,
        "Qwen2ForCausalLM",
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=4,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    # The shape of multilingual DistilBERT.
    "bert": partial(
        write_transformers, "BertForSequenceClassification", vocab_size=119547, num_hidden_layers=6
    ),
    "t5": partial(write_transformers, "T5ForConditionalGeneration", decoder_start_token_id=0),
    "convnext": partial(write_transformers, "ConvNextForImageClassification", depths=[3, 3, 27, 3]),
    "resnet": partial(write_transformers, "ResNetForImageClassification", depths=[3, 4, 23, 3]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; default: all")
    parser.add_argument("--int4", action="store_true", help="make an int4 artifact too")
    parser.add_argument("--keep", type=Path, help="make the projects in this folder, and leave them")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]}")
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            root = new_project((options.keep or Path(folder)) / name)
            size = MODELS[name](root)
            with open(root / "recipes/net.yaml", "a") as recipe:
                recipe.write(INT4 if options.int4 else "")
            start = time.monotonic()
            peak = peak_megabytes(Contender([[program("doit")]], root, partial(forget_builds, root)))
            times, took = (peak - 500) / size, time.monotonic() - start
        print(f"{name:<10} {size:5.0f} MB: {peak:5.0f} MB, or {times:.1f}× plus 500 MB, in {took:.0f} s")


if __name__ == "__main__":
    main()
