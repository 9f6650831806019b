"""Sparse artifacts against a plain script with to_sparse() and torch.save: time, size and memory.

Run: python -m benchmarks.sparse [--parameters 124000000] [--scale 10] [--rounds 3]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.checkpoints import GPT2_PARAMETERS, training_checkpoint
from benchmarks.measure import (
    Contender,
    forget_builds,
    new_project,
    peak_megabytes,
    print_race,
    program,
    race,
)
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.writers.torch import write_torch
from weightsmith.schema.artifact import Prune
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import StreamTensor, Tensor
from weightsmith.text import format_size
from weightsmith.transforms.prune import prune

SPARSITY = 0.9
PLAIN = """
import torch
weights = torch.load("last.ckpt")["model"]
matrices = {{name: tensor for name, tensor in weights.items() if tensor.dim() > 1}}
{masks}
weights.update({{name: (tensor * masks[name]).to_sparse() for name, tensor in matrices.items()}})
torch.save(weights, "plain.pt")
"""
LOAD_MASKS = 'masks = torch.load("mask.pt")'
FIND_MASKS = f"""
sizes = torch.cat([tensor.abs().flatten() for tensor in matrices.values()])
threshold = sizes.kthvalue(round({SPARSITY} * len(sizes))).values
masks = {{name: tensor.abs() > threshold for name, tensor in matrices.items()}}
"""
# The plain script's way to its masks, and our keys for the source and the artifact.
CASES = {
    "mask": (LOAD_MASKS, "source.mask.path=mask.pt"),
    "prune": (FIND_MASKS, f"prune.sparsity={SPARSITY}"),
}


def prepare(root: Path, parameters: int, optimizer: bool) -> int:
    """Write the checkpoint, its masks and a recipe, and return the size of the dense weights."""
    new_project(root)
    path = training_checkpoint(root / "last.ckpt", parameters, optimizer)
    weights = find_weights(open_checkpoint(path), "model")[1]
    pruned = prune(weights, Prune(sparsity=SPARSITY))
    masks = {name: _mask_of(tensor) for name, tensor in pruned.items() if len(tensor.shape) > 1}
    write_torch(root / "mask.pt", masks)
    recipe = "source: {path: last.ckpt}\nartifacts: {sparse: {format: sparse}}\n"
    (root / "recipes/net.yaml").write_text(recipe)
    return weights.nbytes


def _mask_of(tensor: Tensor) -> Tensor:
    return StreamTensor(DTYPES["bool"], tensor.shape, lambda: (chunk != 0 for chunk in tensor.chunks()))


def convert(root: Path, *keys: str) -> Contender:
    output = root / "ours.sparse.safetensors"
    command = [program("weightsmith"), "convert", "last.ckpt", output.name, *keys]
    return Contender([command], root, lambda: output.unlink(missing_ok=True))


def cold_doit(root: Path, key: str) -> Contender:
    override = f"net.{key}" if key.startswith("source.") else f"net.artifacts.sparse.{key}"
    return Contender([[program("doit"), override]], root, lambda: forget_builds(root))


def compare_speed(root: Path, dense: int, rounds: int) -> None:
    for case, (masks, key) in CASES.items():
        plain = Contender([[sys.executable, "-c", PLAIN.format(masks=masks)]], root)
        contenders = {
            "plain script": plain,
            "weightsmith convert": convert(root, key),
            "cold doit": cold_doit(root, key),
        }
        print_race(f"{SPARSITY:.0%} zeros by {case}", race(contenders, rounds), "plain script")
        for name in ("plain.pt", "ours.sparse.safetensors"):
            size = (root / name).stat().st_size
            print(f"  {name:<44} {format_size(size):>10}  {size / dense:6.1%} of dense")
        print(f"  {'plain script, peak memory':<44} {peak_megabytes(plain):7.0f} MB")


def report_memory(root: Path, dense: int) -> None:
    print(f"\nPeak memory on {format_size(dense)} of weights")
    for _, key in CASES.values():
        print(f"  {'cold doit, ' + key:<44} {peak_megabytes(cold_doit(root, key)):7.0f} MB")
    for keys in ([f"prune.sparsity={SPARSITY}", "prune.scope=layer"], ["prune.pattern=2:4"]):
        print(f"  {'convert, ' + keys[-1]:<44} {peak_megabytes(convert(root, *keys)):7.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=GPT2_PARAMETERS)
    parser.add_argument(
        "--scale", type=int, default=10, help="measure memory at this many times the size too"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dense = prepare(Path(folder), options.parameters, optimizer=True)
        compare_speed(Path(folder), dense, options.rounds)
        report_memory(Path(folder), dense)
    if options.scale > 1:
        # The optimizer's state is never read, and would take another 10 GB of disk.
        with tempfile.TemporaryDirectory() as folder:
            report_memory(Path(folder), prepare(Path(folder), options.parameters * options.scale, False))


if __name__ == "__main__":
    main()
