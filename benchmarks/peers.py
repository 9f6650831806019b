"""DistilBERT for SST-2 to float32 ONNX and dynamic int8, beside a plain script, Optimum and Olive.

    python -m benchmarks.peers [--optimum BIN_FOLDER] [--olive BIN_FOLDER] [--rounds 3]

Each folder belongs to a virtual environment of its own, with optimum-onnx or with olive-ai.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import huggingface_hub

from benchmarks.measure import Contender, forget_builds, new_project, peak_megabytes, program, race
from benchmarks.tuning import SST2
from weightsmith.telemetry import turn_off_telemetry

RECIPE = """
source: {path: model}
kind: transformers
artifacts:
  onnx: {format: onnx}
  int8: {format: onnx, from: onnx, quantize: dynamic, check: {tolerance: 0.1}}
"""
PLAIN = """
import os, torch, transformers
from onnxruntime.quantization import quantize_dynamic
model = transformers.AutoModelForSequenceClassification.from_pretrained("model")
inputs = transformers.AutoTokenizer.from_pretrained("model")(["a", "b c"], padding=True, return_tensors="pt")
names = ["input_ids", "attention_mask"]
os.mkdir("peer")
torch.onnx.export(
    model, tuple(inputs[name] for name in names), "peer/model.onnx", dynamo=False, opset_version=18,
    input_names=names, dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
)
quantize_dynamic("peer/model.onnx", "peer/int8.onnx")
"""
# Optimum's fastest way: one process, which doesn't validate the export.
OPTIMUM = """
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer
main_export("model", "peer/onnx", task="text-classification", do_validation=False)
ORTQuantizer.from_pretrained("peer/onnx").quantize(AutoQuantizationConfig.avx2(is_static=False), "peer/int8")
"""
OLIVE = {
    "input_model": {"type": "HfModel", "model_path": "model", "task": "text-classification"},
    "passes": {"export": {"type": "OnnxConversion"}, "int8": {"type": "OnnxDynamicQuantization"}},
    "cache_dir": "peer/cache",
    "output_dir": "peer/int8",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimum", type=Path)
    parser.add_argument("--olive", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    turn_off_telemetry()
    with tempfile.TemporaryDirectory() as folder:
        root = new_project(Path(folder))
        wanted = ["config.json", "tokenizer_config.json", "vocab.txt", "model.safetensors"]
        for name in wanted:
            (root / "model").mkdir(exist_ok=True)
            shutil.copy(huggingface_hub.hf_hub_download(SST2, name), root / "model")
        # Without CI, Olive reports home before it reads its own variable for that.
        os.environ.update(CI="1", OLIVE_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
        (root / "recipes/sst2.yaml").write_text(RECIPE)
        (root / "olive.json").write_text(json.dumps(OLIVE))

        def start_cold() -> None:
            forget_builds(root)
            shutil.rmtree(root / "peer", ignore_errors=True)

        commands = {"Weightsmith": [[program("doit")]], "plain script": [[sys.executable, "-c", PLAIN]]}
        if options.optimum:
            optimum = options.optimum.absolute() / "optimum-cli"
            commands["Optimum's API"] = [[optimum.with_name("python"), "-c", OPTIMUM]]
            commands["optimum-cli"] = [
                [optimum, "export", "onnx", "--model", "model", "--task", "text-classification", "peer/onnx"],
                [
                    optimum,
                    "onnxruntime",
                    "quantize",
                    "--onnx_model",
                    "peer/onnx",
                    "--avx2",
                    "-o",
                    "peer/int8",
                ],
            ]
        if options.olive:
            commands["Olive"] = [[options.olive.absolute() / "olive", "run", "--config", "olive.json"]]
        contenders = {name: Contender(each, root, start_cold) for name, each in commands.items()}
        for name, wall in race(contenders, options.rounds).items():
            print(f"{name:14} {wall:5.1f} s {peak_megabytes(contenders[name]):6.0f} MB")


if __name__ == "__main__":
    main()
