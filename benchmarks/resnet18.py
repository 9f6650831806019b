"""A cold doit build of ResNet-18's five kinds of artifact, against plain scripts that check nothing.

python -m benchmarks.resnet18 [--exporter torchscript] [--size 224] [--rounds 3] [--untrained]
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import yaml

from benchmarks.measure import REPOSITORY, Contender, forget_builds, new_project, print_race, program, race
from examples.resnet import ResNet

OPSET = 18

LOAD = """
import sys, torch
weights = torch.load("last.ckpt")["model"]
"""

MODEL = """
from examples.resnet import ResNet
model = ResNet(18).eval()
model.load_state_dict(weights)
image = torch.randn(1, 3, int(sys.argv[1]), int(sys.argv[1]))
"""

SCRIPTS = {
    "strip": """
torch.save(weights, "plain/stripped.pt")
""",
    "halve": """
torch.save({k: v.half() if v.is_floating_point() else v for k, v in weights.items()}, "plain/half.pt")
""",
    "sparsify": """
magnitudes = torch.cat([v.abs().flatten() for v in weights.values() if v.ndim > 1])
threshold = magnitudes.kthvalue(int(float(sys.argv[3]) * len(magnitudes))).values
sparse = {k: (v * (v.abs() > threshold)).to_sparse() if v.ndim > 1 else v for k, v in weights.items()}
torch.save(sparse, "plain/sparse.pt")
""",
    "export": MODEL
    + f"""
dynamo = sys.argv[2] == "dynamo"
axes = dict(dynamic_shapes=({{0: "batch"}},)) if dynamo else dict(dynamic_axes={{"image": {{0: "batch"}}}})
torch.onnx.export(
    model, (image,), "plain/model.onnx", dynamo=dynamo, opset_version={OPSET}, input_names=["image"], **axes
)
""",
    "dump": MODEL
    + """
for name, tensor in weights.items():
    tensor.float().numpy().tofile(f"plain/{name}.bin")
for name, module in model.named_modules():
    module.register_forward_hook(lambda _, x, y, name=name: y.numpy().tofile(f"plain/debug-{name}.bin"))
    if isinstance(module, torch.nn.BatchNorm2d):
        mode, tensors = "ab", [module.bias, module.weight, module.running_mean, module.running_var]
    elif isinstance(module, (torch.nn.Conv2d, torch.nn.Linear)):
        mode, tensors, path = "wb", module.parameters(), f"plain/layer-{name}.bin"
    else:
        continue
    with open(path, mode) as file:
        for tensor in tensors:
            tensor.detach().numpy().tofile(file)
with torch.no_grad():
    model(image)
""",
}


def pretrained(url: str) -> dict[str, torch.Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    repository, _, rest = url.removeprefix("hf://").partition("@")
    revision, _, file = rest.partition("/")
    return load_file(hf_hub_download(repository, file, revision=revision))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exporter", default="torchscript", choices=["torchscript", "dynamo"])
    parser.add_argument("--size", type=int, default=224, help="the side of the image")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--untrained", action="store_true", help="seeded weights, and no download")
    options = parser.parse_args()
    recipe = yaml.safe_load((REPOSITORY / "recipes/resnet18.yaml").read_text())
    torch.manual_seed(0)
    weights = ResNet(18).state_dict() if options.untrained else pretrained(recipe["source"]["path"])
    recipe["source"] = {"path": "last.ckpt"}
    recipe["inputs"]["image"]["shape"][2:] = [options.size, options.size]
    recipe["artifacts"]["onnx"] = {"exporter": options.exporter, "opset": OPSET}
    # The outputs are compared all the same. The recipe's own bound is for its weights and size.
    recipe["artifacts"]["sparse"]["check"] = {"tolerance": 1}
    arguments = [str(options.size), options.exporter, str(recipe["artifacts"]["sparse"]["prune"]["sparsity"])]
    with tempfile.TemporaryDirectory() as folder:
        root = new_project(Path(folder))
        (root / "examples").mkdir()
        shutil.copy(REPOSITORY / "examples/resnet.py", root / "examples")
        (root / "recipes/resnet18.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        torch.save({"model": weights, "epoch": 0}, root / "last.ckpt")
        for name, script in SCRIPTS.items():
            (root / f"{name}.py").write_text(LOAD + script)

        (root / "all.py").write_text(LOAD + "".join(SCRIPTS.values()))

        def empty_plain() -> None:
            shutil.rmtree(root / "plain", ignore_errors=True)
            (root / "plain").mkdir()

        baseline = "five plain scripts"
        scripts = [[sys.executable, f"{name}.py", *arguments] for name in SCRIPTS]
        contenders = {
            baseline: Contender(scripts, root, empty_plain),
            "one script for all five": Contender([[sys.executable, "all.py", *arguments]], root, empty_plain),
            "doit, cold, checks included": Contender(
                [[program("doit"), "resnet18"]], root, lambda: forget_builds(root)
            ),
        }
        times = race(contenders, options.rounds)
    print_race(f"ResNet-18's artifacts, {options.exporter} at opset {OPSET}", times, baseline)


if __name__ == "__main__":
    main()
