"""Builds pretrained models from their names alone, and hands each result to its real consumers.

scripts/zoo [WORD...] [--keep DIR]

Each model gets `weightsmith init hf://NAME` and `doit`. The table goes to standard output as Markdown.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml

import tests.environments.vision.conftest  # noqa: F401
from benchmarks.measure import program
from tests.environments.consumers.asking import ask, difference

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "embeddings",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "text classification",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "text classification",
    "dslim/bert-base-NER": "token classification",
    "distilbert/distilbert-base-cased-distilled-squad": "question answering",
    "distilbert/distilbert-base-uncased": "masked language",
    "distilbert/distilgpt2": "causal language",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "causal language",
    "google-t5/t5-small": "seq2seq",
    "openai/whisper-tiny": "speech seq2seq",
    "facebook/wav2vec2-base-960h": "CTC",
    "google/vit-base-patch16-224": "image classification",
    "microsoft/resnet-50": "image classification",
    "facebook/dinov2-small": "image embeddings",
    "facebook/detr-resnet-50": "detection",
    "timm/resnet18.a1_in1k": "image classification",
    "timm/resnet50.a1_in1k": "image classification",
}
FOR_THE_WEB = ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2")
BUNDLE = {"format": "bundle", "files": {"onnx/model.onnx": "onnx/model.onnx", ".": "onnx/*.json"}}
# The largest relative error that counts as the same answer.
TOLERANCES = {"half": 1e-2, "onnx": 1e-3, "web": 1e-3}


@dataclass
class Row:
    name: str
    seconds: float
    # By artifact: what its consumer is asked, and then the words for the table.
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)
    cells: dict[str, str] = field(default_factory=dict)


def build(name: str, root: Path) -> Row:
    root.mkdir(parents=True, exist_ok=True)
    if not (root / "dodo.py").exists():
        subprocess.run(
            [program("weightsmith"), "init", f"hf://{name}"], cwd=root, stdout=sys.stderr, check=True
        )
    (file,) = (root / "recipes").glob("*.yaml")
    if name in FOR_THE_WEB:
        recipe = yaml.safe_load(file.read_text())
        recipe["artifacts"]["web"] = BUNDLE
        file.write_text(yaml.safe_dump(recipe, sort_keys=False))
    start = time.monotonic()
    subprocess.run([program("doit"), "--continue"], cwd=root, stdout=sys.stderr)
    row, built = Row(name, time.monotonic() - start), root / "artifacts" / file.stem
    if name.startswith("timm/"):
        source = huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "*.safetensors"])
        jobs = {
            "source": {"library": "timm", "folder": source},
            "half": {"library": "timm", "folder": built / "half"},
            "onnx": {"library": "onnxruntime", "folder": source, "file": built / "onnx.onnx"},
        }
    else:
        jobs = {
            "source": {"library": "transformers", "folder": name},
            "half": {"library": "transformers", "folder": built / "half", "dtype": "torch.float16"},
            "onnx": {"library": "Optimum", "folder": built / "onnx"},
        }
        jobs |= (
            {"web": {"library": "transformers.js", "folder": built / "web"}} if name in FOR_THE_WEB else {}
        )
    for artifact, job in jobs.items():
        if artifact == "source" or (built / f"{artifact}.manifest.json").exists():
            row.jobs[artifact] = job | {"task": MODELS[name]}
        else:
            row.cells[artifact] = "**failed** to build"
    return row


def verdict(found: dict[str, Any], expected: dict[str, Any], tolerance: float) -> str:
    if failure := str(found.get("failure", expected.get("failure", ""))):
        return f"**failed**: {failure.strip().splitlines()[0][:120]}"
    error, has_same_tokens = difference(found, expected)
    words = [f"{error:.0e}"] if found.keys() != {"tokens"} else []
    words += ["same tokens" if has_same_tokens else "other tokens"] if "tokens" in found else []
    return ("" if error <= tolerance and has_same_tokens else "**failed**: ") + ", ".join(words)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the models whose names hold one of these")
    parser.add_argument("--keep", type=Path, help="make the projects in this folder, and leave them")
    options = parser.parse_args()
    names = [name for name in MODELS if not options.words or any(word in name for word in options.words)]
    with tempfile.TemporaryDirectory() as folder:
        top = Path(os.path.abspath(options.keep or folder))
        rows = [build(name, top / name.partition("/")[2]) for name in names]
        answers = iter(ask([job for row in rows for job in row.jobs.values()]))
    print("| Model | Task | `doit` | half | ONNX | transformers.js |\n|---|---|--:|---|---|---|")
    for row in rows:
        found = {artifact: next(answers) for artifact in row.jobs}
        expected = found.pop("source")
        row.cells |= {name: verdict(each, expected, TOLERANCES[name]) for name, each in found.items()}
        cells = [
            row.name,
            MODELS[row.name],
            f"{row.seconds:.0f} s",
            *(row.cells.get(n, "") for n in TOLERANCES),
        ]
        print(f"| {' | '.join(cells)} |")
    return any("**failed**" in cell for row in rows for cell in row.cells.values())


if __name__ == "__main__":
    sys.exit(main())
