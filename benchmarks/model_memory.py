"""Peak memory of one `doit` that makes half, ONNX, float16 and int8 artifacts of a model.

python -m benchmarks.model_memory [--layers 12 120] [--gpt2-layers 2 12] [--keep DIR]

Each layer has 16.8 MB of weights. 120 layers need 12 GB of disk.
"""

import argparse
import tempfile
import time
from pathlib import Path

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
artifacts:
  half: {{format: torch, dtype: float16}}
  onnx: {{format: onnx}}
  onnx16: {{format: onnx, from: onnx, dtype: float16}}
  int8: {{format: onnx, from: onnx, quantize: dynamic, check: {{tolerance: 0.1}}}}
"""


def write_project(root: Path, layers: int) -> float:
    """Returns the megabytes of weights."""
    shapes = {"weight": (WIDTH, WIDTH), "bias": (WIDTH,)}
    weights = Weights(
        {f"layers.{n}.{name}": normal(shape, n) for n in range(layers) for name, shape in shapes.items()}
    )
    write_torch(new_project(root) / "last.pt", weights)
    (root / "net.py").write_text(MODEL)
    (root / "recipes/net.yaml").write_text(RECIPE.format(layers=layers, width=WIDTH))
    return weights.nbytes / 1e6


def write_gpt2(root: Path, layers: int) -> float:
    """Its tied embedding of 154 MB is most of a model with few layers."""
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers))
    model.save_pretrained(new_project(root) / "gpt2")
    artifacts = RECIPE[RECIPE.index("artifacts:") :].format().replace("torch", "native")
    (root / "recipes/net.yaml").write_text(f"source: {{path: gpt2}}\nkind: transformers\n{artifacts}")
    return sum(each.nbytes for each in model.parameters()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="*", default=[12, 120])
    parser.add_argument("--gpt2-layers", type=int, nargs="*", default=[2, 12])
    parser.add_argument("--keep", type=Path, help="make the project in this folder, and leave it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = options.keep or Path(folder)
        models = [(write_project, n) for n in options.layers] + [(write_gpt2, n) for n in options.gpt2_layers]
        for write, layers in models:
            size, start = write(root, layers), time.monotonic()
            peak = peak_megabytes(Contender([[program("doit")]], root, lambda: forget_builds(root)))
            times, took = (peak - 500) / size, time.monotonic() - start
            print(f"{size:6.0f} MB of weights: {peak:6.0f} MB, or {times:.1f}× plus 500 MB, in {took:.0f} s")


if __name__ == "__main__":
    main()
