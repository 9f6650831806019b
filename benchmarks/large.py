"""Checked builds of Llamas that don't fit the memory budget: time and peak memory.

    python -m benchmarks.large [half] [fp8] [gguf] [--rounds 3]

half   A 1.2B bfloat16 model to a float16 folder in 3 GB, against transformers' unchecked load and save.
fp8    A 7B model to an fp8 folder in 4 GB.
gguf   The same to GGUF Q8_0. Run it under `scripts/environment llama_cpp --`.

The 7B model and one artifact take 23 GB of disk.
"""

import argparse
import contextlib
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.llama import write_llama
from benchmarks.measure import (
    Contender,
    forget_builds,
    new_project,
    peak_megabytes,
    print_race,
    program,
    race,
)

# Random weights quantize badly, and only time and memory are of interest here.
RECIPE = """
source: {path: llama}
kind: transformers
artifacts:
  half: {format: native, dtype: float16}
  fp8: {format: native, quantize: fp8, check: {tolerance: 0.9}}
  gguf: {format: gguf, quantize: q8_0, check: {tolerance: 0.9}}
"""
UNCHECKED = """
import torch, transformers
transformers.AutoModelForCausalLM.from_pretrained("llama", dtype=torch.float16).save_pretrained("half")
"""
# The fastest plain way: it never makes the model.
CAST_FILES = """
import pathlib, shutil, safetensors.torch as files
shutil.copytree("llama", "half", ignore=shutil.ignore_patterns("*.safetensors"))
for path in pathlib.Path("llama").glob("*.safetensors"):
    tensors = {name: tensor.half() for name, tensor in files.load_file(path).items()}
    files.save_file(tensors, f"half/{path.name}", {"format": "pt"})
"""
BASELINE = "from_pretrained and save_pretrained"


def new_llama(root: Path, size: str) -> Path:
    new_project(root)
    (root / "recipes/llama.yaml").write_text(RECIPE)
    write_llama(root / "llama", size)
    return root


def halve(root: Path, rounds: int) -> None:
    def start_cold() -> None:
        forget_builds(root)
        shutil.rmtree(root / "half", ignore_errors=True)

    commands = {
        BASELINE: [sys.executable, "-c", UNCHECKED],
        "a cast of the safetensors files": [sys.executable, "-c", CAST_FILES],
        "doit, cold, checked": [program("doit"), "llama:half", "project.max_memory=3GB"],
    }
    contenders = {name: Contender([command], root, start_cold) for name, command in commands.items()}
    times = race(contenders, rounds)
    print_race("A 1.2B bfloat16 Llama to a float16 folder", times, BASELINE)
    print(f"  That is {times['doit, cold, checked'] / times[BASELINE]:.1f} times its time; target: 6")
    print("\nPeak memory, summed over processes; target: 2,500 MB")
    for name, contender in contenders.items():
        print(f"  {name:<44} {peak_megabytes(contender):8.0f} MB")


def build_once(root: Path, artifact: str) -> None:
    """llama.cpp maps the whole file, which the system can drop at any time, so that is not counted."""
    forget_builds(root)
    start, peak = time.monotonic(), 0
    process = psutil.Popen([program("doit"), f"llama:{artifact}", "project.max_memory=4GB"], cwd=root)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(map(_resident, [process, *process.children(recursive=True)])))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{artifact} failed")
    print(
        f"A 7B Llama to {artifact}: {time.monotonic() - start:.0f} s, {peak / 1e6:.0f} MB; target: 4,000 MB"
    )
    forget_builds(root)


def _resident(process: psutil.Process) -> int:
    memory = process.memory_info()
    mapped = getattr(memory, "shared", 0) if process.name().startswith("llama-") else 0
    return memory.rss - mapped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["half", "fp8", "gguf"], metavar="PART")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if "half" in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            halve(new_llama(Path(folder), "1.2B"), options.rounds)
    if large := [part for part in options.parts if part != "half"]:
        with tempfile.TemporaryDirectory() as folder:
            root = new_llama(Path(folder), "7B")
            for artifact in large:
                build_once(root, artifact)


if __name__ == "__main__":
    main()
