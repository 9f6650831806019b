"""Writing SmolLM2-135M as a float16 GGUF file, without its check: time against the disk, and peak memory.

Run: python -m benchmarks.gguf_file [--model FOLDER]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Contender, peak_megabytes, print_race, race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START = """
import os, sys
from pathlib import Path
from weightsmith.formats.gguf import tokenizer
from weightsmith.formats.gguf import writer
from weightsmith.formats.materials import JobContext
from weightsmith.pipeline.artifact import Artifact
from weightsmith.pipeline.write import write_artifact
from weightsmith.models.kinds.base import KindSource
from weightsmith.models.kinds.registry import kind_of
from weightsmith.recipes.recipe import read_recipe
from weightsmith.transforms.source import load_source
folder, root = Path(sys.argv[1]), Path.cwd()
artifacts = {"out": {"format": "gguf", "dtype": "float16"}}
recipe = {"source": {"path": str(folder)}, "kind": "transformers", "artifacts": artifacts}
job = read_recipe("lm", recipe, "lm.yaml", root).jobs["out"]
"""
WRITE = """
source = load_source(job.spec.source, Path)
kind = kind_of(job.spec, KindSource(root, {file.name: file for file in folder.iterdir()}, lambda: source))
write_artifact(Artifact(job, JobContext(root, lambda: source, lambda: folder, lambda: kind)), root)
with open("out.gguf", "rb+") as output:
    os.fsync(output.fileno())
assert "torch" not in sys.modules
"""
COPY = """
block = memoryview(bytearray(1 << 20))
with open(folder / "model.safetensors", "rb", buffering=0) as source, open("out.gguf", "wb", 0) as output:
    while length := source.readinto(block):
        output.write(block[:length])
    os.fsync(output.fileno())
"""
STARTING, FLOOR, OURS = "start-up alone", "start-up, read, write, fsync", "format gguf"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=Path, help=f"a folder with a 16-bit model.safetensors; default: {MODEL}"
    )
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if (model := arguments.model) is None:
        from huggingface_hub import snapshot_download

        model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        contenders = {
            name: Contender(
                [[sys.executable, "-c", START + code, model.resolve()]],
                root,
                lambda: (root / "out.gguf").unlink(missing_ok=True),
            )
            for name, code in ((STARTING, ""), (FLOOR, COPY), (OURS, WRITE))
        }
        times = race(contenders, arguments.rounds)
        print_race("Writing a float16 GGUF file", times, FLOOR)
        print(f"  It takes {times[OURS] / times[FLOOR]:.2f} times the floor with start-up; target: 2")
        alone = (times[OURS] - times[STARTING]) / (times[FLOOR] - times[STARTING])
        print(f"  Without start-up on either side: {alone:.2f} times")
        print(f"  Peak memory: {peak_megabytes(contenders[OURS]):.0f} MB; target: under 200")


if __name__ == "__main__":
    main()
