"""Writing a Llama as an fp8 folder, without running it: time and peak memory against llm-compressor.

Run: scripts/environment llm_compressor -- python -m benchmarks.quantize [--size 1.2B]
The default size needs about 8 GB of disk.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.llama import SIZES, write_llama
from benchmarks.measure import (
    Contender,
    forget_builds,
    new_project,
    peak_megabytes,
    print_race,
    program,
    race,
)

RECIPE = """
source: {path: llama}
kind: transformers
artifacts:
  fp8: {format: native, quantize: fp8, check: {run: false}}
"""
# It has no model to ask which matrices are Linear layers.
THEIRS = """
from llmcompressor import model_free_ptq
model_free_ptq("llama", "fp8", scheme="FP8_DYNAMIC", ignore=["model.embed_tokens", "lm_head"], device="cpu")
"""
BASELINE = "llm-compressor's model_free_ptq"


def contenders(root: Path) -> dict[str, Contender]:
    def start_cold() -> None:
        forget_builds(root)
        shutil.rmtree(root / "fp8", ignore_errors=True)

    commands = {BASELINE: [sys.executable, "-c", THEIRS], "doit, cold, read back": [program("doit")]}
    return {name: Contender([command], root, start_cold) for name, command in commands.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1.2B")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = new_project(Path(folder))
        (root / "recipes" / "llama.yaml").write_text(RECIPE)
        write_llama(root / "llama", arguments.size)
        measured = contenders(root)
        title = f"A {arguments.size} bfloat16 Llama to fp8; target: 2x"
        print_race(title, race(measured, arguments.rounds), BASELINE)
        print("\nPeak memory, summed over processes; target: under 200 MB")
        for name, contender in measured.items():
            print(f"  {name:<44} {peak_megabytes(contender):8.0f} MB")


if __name__ == "__main__":
    main()
