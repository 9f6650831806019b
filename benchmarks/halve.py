"""Halving a training checkpoint: time against plain scripts, peak memory, and how time grows.

Run: python -m benchmarks.halve [--scale 0.1] [--only speed memory many linearity]
The full size needs about 20 GB of disk.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.checkpoints import GPT2_PARAMETERS, flat_checkpoint, training_checkpoint
from benchmarks.measure import (
    Contender,
    forget_builds,
    new_project,
    peak_megabytes,
    print_race,
    program,
    race,
)
from weightsmith.text import format_size

SOURCE = "last.ckpt"
RECIPE = f"source: {{path: {SOURCE}}}\nartifacts:\n  half: {{format: torch, dtype: float16}}\n"
PLAIN = f"""
import torch
state = torch.load("{SOURCE}", map_location="cpu", mmap=MMAP)["model"]
torch.save({{name: value.half() for name, value in state.items()}}, "half.pt")
"""
# The weights are the first third of the file, and the output is half as large as they are.
FLOOR = f"""
import os
block = memoryview(bytearray(1 << 20))
with open("{SOURCE}", "rb", buffering=0) as source, open("half.pt", "wb", buffering=0) as output:
    for _ in range(os.path.getsize("{SOURCE}") // 3 >> 20):
        output.write(block[: source.readinto(block) // 2])
    os.fsync(output.fileno())
"""
BASELINE = "torch.load, half, torch.save"


def contenders(root: Path) -> dict[str, Contender]:
    def start_cold() -> None:
        forget_builds(root)
        (root / "half.pt").unlink(missing_ok=True)

    commands = {
        BASELINE: [sys.executable, "-c", PLAIN.replace("MMAP", "False")],
        "the same with mmap=True": [sys.executable, "-c", PLAIN.replace("MMAP", "True")],
        "the floor: read, write, fsync": [sys.executable, "-c", FLOOR],
        "weightsmith convert": [program("weightsmith"), "convert", SOURCE, "half.pt", "dtype=float16"],
        "doit, cold": [program("doit")],
    }
    return {name: Contender([command], root, start_cold) for name, command in commands.items()}


def ours(root: Path) -> dict[str, Contender]:
    return {name: contenders(root)[name] for name in ("weightsmith convert", "doit, cold")}


def source_size(root: Path) -> str:
    return format_size((root / SOURCE).stat().st_size)


def speed(root: Path, scale: float, rounds: int) -> None:
    training_checkpoint(root / SOURCE, round(GPT2_PARAMETERS * scale))
    title = f"Halving a {source_size(root)} training checkpoint"
    print_race(title, race(contenders(root), rounds), BASELINE)


def memory(root: Path, scale: float, rounds: int) -> None:
    def show(what: str, measured: dict[str, Contender]) -> None:
        print(f"  {what} ({source_size(root)})")
        for name, contender in measured.items():
            print(f"    {name:<42} {max(peak_megabytes(contender) for _ in range(min(rounds, 2))):8.0f} MB")

    print("\nPeak memory, summed over processes; target: under 150 MB")
    training_checkpoint(root / SOURCE, round(GPT2_PARAMETERS * scale))
    show("the training checkpoint", contenders(root))
    training_checkpoint(root / SOURCE, round(10 * GPT2_PARAMETERS * scale))
    show("ten times that", ours(root))
    flat_checkpoint(root / SOURCE, 1, round(2**30 * scale))
    show("a single tensor", ours(root))


def many(root: Path, scale: float, rounds: int) -> None:
    import torch

    count = round(100_000 * scale)
    torch.save({"model": {f"layers.{n}.weight": torch.randn(64) for n in range(count)}}, root / SOURCE)
    measured = {BASELINE: contenders(root)[BASELINE]} | ours(root)
    print_race(f"Halving {count:,} tensors of 64 elements", race(measured, min(rounds, 3)), BASELINE)
    for name, contender in measured.items():
        print(f"  {name:<44} {peak_megabytes(contender):8.0f} MB")


def linearity(root: Path, scale: float, rounds: int) -> None:
    def show(unit: str, sizes: list[tuple[int, int]]) -> None:
        print(f"\nTime against {unit}; in linear time, each step costs the same for each unit added")
        before: tuple[float, dict[str, float]] | None = None
        for tensors, elements in sizes:
            flat_checkpoint(root / SOURCE, tensors, elements)
            units = tensors / 1000 if unit == "tensors" else tensors * elements * 4 / 1e9
            times = race(ours(root), min(rounds, 3))
            for name, value in times.items():
                step = f"{(value - before[1][name]) / (units - before[0]):8.3f} s" if before else ""
                per = f" per {'1,000 tensors' if unit == 'tensors' else 'GB'}" if before else ""
                print(
                    f"  {tensors:>7,} tensors, {source_size(root):>7}  {name:<20} {value:8.3f} s{step}{per}"
                )
            before = units, times

    show("bytes", [(100, round(elements * scale)) for elements in (1_250_000, 3_750_000, 12_500_000)])
    show("tensors", [(round(tensors * scale), 64) for tensors in (1000, 10_000, 30_000, 100_000)])


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, many, linearity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = new_project(Path(folder))
        (root / "recipes" / "gpt2.yaml").write_text(RECIPE)
        for name in arguments.only:
            parts[name](root, arguments.scale, arguments.rounds)


if __name__ == "__main__":
    main()
