"""What quantizing gains, and what `weightsmith tune` finds. It downloads the pretrained models once.

python -m benchmarks.tuning [resnet18] [sst2] [sst2-hard] [--samples 512] [--minutes 10]
                            [--seed 0] [--keep DIR]
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import yaml

from benchmarks.measure import REPOSITORY, new_project, program
from benchmarks.reviews import reviews

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The share of reviews that both praise and blame, and the word between the two. Rounding changes the answer
# on such reviews, most of all without a "but" that says which half counts.
DIVIDED = {"sst2": (0.2, "but"), "sst2-hard": (1.0, "and")}
AGREEMENT = 0.99


def weightsmith(root: Path, *arguments: str) -> Any:
    command = [program("weightsmith"), *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)


def resnet18(root: Path) -> None:
    """Latency doesn't depend on the pixels, so noise calibrates it."""
    recipe = yaml.safe_load((REPOSITORY / "recipes/resnet18.yaml").read_text())
    recipe = {key: recipe[key] for key in ("source", "model", "inputs", "outputs")}
    recipe["inputs"]["image"]["range"] = [-2, 2]
    int8 = {"format": "onnx", "from": "fp32", "quantize": "static", "check": {"tolerance": 0.5}}
    recipe["artifacts"] = {"fp32": {"format": "onnx"}, "int8": int8, "signed": int8 | {"activations": "int8"}}
    (root / "examples").mkdir(exist_ok=True)
    shutil.copy(REPOSITORY / "examples/resnet.py", root / "examples")
    (root / "recipes/resnet18.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    timings = weightsmith(root, "bench", "resnet18")
    for each in timings:
        ratio = timings[0]["median_ms"] / each["median_ms"]
        print(f"{each['task']:16} {each['median_ms']:6.1f} ms ±{each['noise']:.0%}  {ratio:.2f}× float32")


def text_model(root: Path, name: str, samples: int, minutes: float, seed: int) -> None:
    texts = reviews(3 * samples, *DIVIDED[name], seed)
    (root / "reviews.txt").write_text("\n".join(texts[:samples]))
    variant = {"format": "onnx", "from": "fp32", "quantize": "dynamic"}
    recipe = {
        "source": {"path": f"hf://{SST2}"},
        "kind": "transformers",
        "samples": {"text": "reviews.txt"},
        "artifacts": {
            "fp32": {"format": "onnx"},
            "int8": variant | {"check": {"top1": 0, "samples": 8}},
            "tuned": variant | {"check": {"top1": AGREEMENT}},
        },
    }
    (root / f"recipes/{name}.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    start, used = time.monotonic(), sum(os.times()[2:4])
    found = weightsmith(root, "tune", f"{name}:tuned", "--for", "size", f"--minutes={minutes}")
    took, used = time.monotonic() - start, sum(os.times()[2:4]) - used
    print(f"{name}: {len(found['candidates'])} candidates in {took:.0f} s, {used:.0f} s of CPU time")
    print("  best:", *found["best"]["overrides"])
    subprocess.run([program("doit"), name, *found["best"]["overrides"]], cwd=root, check=True)
    files = {each: root / f"artifacts/{name}/{each}/model.onnx" for each in ("int8", "tuned")}
    whole = (root / f"artifacts/{name}/fp32/model.onnx").stat().st_size
    for each, agreement in agreements(SST2, files, texts[samples:]).items():
        size = files[each].stat().st_size
        print(f"  {each:6} {size / 1e6:6.1f} MB  {whole / size:.2f}× smaller  {agreement:.2%} on new reviews")


def agreements(repository: str, files: dict[str, Path], texts: list[str]) -> dict[str, float]:
    """With transformers and onnxruntime alone, on texts that neither the search nor the check has seen."""
    import torch
    import transformers

    torch.set_num_threads(1)
    alone = onnxruntime.SessionOptions()
    alone.intra_op_num_threads = 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    architecture = transformers.AutoConfig.from_pretrained(repository).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(repository).eval()
    batches = [tokenizer(text, return_tensors="pt") for text in texts]
    with torch.no_grad():
        expected = np.concatenate([model(**batch).logits.argmax(-1).ravel() for batch in batches])
    found = {}
    for name, file in files.items():
        session = onnxruntime.InferenceSession(file, alone)
        feeds = ({port.name: batch[port.name].numpy() for port in session.get_inputs()} for batch in batches)
        actual = np.concatenate([session.run(None, feed)[0].argmax(-1).ravel() for feed in feeds])
        found[name] = float(np.mean(actual == expected))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["resnet18", *DIVIDED])
    parser.add_argument(
        "--samples", type=int, default=512, help="for the search and its confirmation together"
    )
    parser.add_argument("--minutes", type=float, default=10, help="for each search")
    parser.add_argument("--seed", type=int, default=0, help="for drawing the reviews")
    parser.add_argument("--keep", type=Path, help="make the project in this folder, and leave it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = new_project((options.keep or Path(folder)).resolve())
        for part in options.parts:
            if part == "resnet18":
                resnet18(root)
            else:
                text_model(root, part, options.samples, options.minutes, options.seed)


if __name__ == "__main__":
    main()
