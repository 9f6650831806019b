"""A cold doit build of a ResNet's tkDNN files, against plain scripts that check and sync nothing.

python -m benchmarks.tkdnn [--depth 101] [--size 224] [--rounds 3]
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import REPOSITORY, Contender, forget_builds, new_project, print_race, program, race
from examples.resnet import STAGES, ResNet

RECIPE = """
source: {{path: resnet.pt}}
model: {{_target_: resnet.ResNet, depth: {depth}}}
inputs:
  image: {{shape: [1, 3, {size}, {size}]}}
artifacts:
  tkdnn: {{format: tkdnn}}
"""

PLAIN = """
import os, struct, sys
import torch
from resnet import ResNet

depth, size = map(int, sys.argv[1:3])

def pack(file, tensor):
    values = tensor.detach().numpy().flatten()
    file.write(struct.pack(f"{len(values)}f", *values))

def tofile(file, tensor):
    tensor.detach().numpy().tofile(file)

write_weights, write_activations = (globals()[name] for name in sys.argv[3:5])

def dump(name, tensor):
    with open(f"plain/debug/{name.replace('.', '-')}.bin", "wb") as file:
        write_activations(file, tensor)

os.makedirs("plain/layers")
os.makedirs("plain/debug")
model = ResNet(depth).eval()
model.load_state_dict(torch.load("resnet.pt"))
for name, module in model.named_modules():
    module.register_forward_hook(lambda _, inputs, output, name=name: dump(name or "output", output))
image = torch.randn(1, 3, size, size)
dump("input", image)
with torch.no_grad():
    model(image)
for name, module in model.named_modules():
    if isinstance(module, torch.nn.BatchNorm2d):
        mode, tensors = "ab", [module.bias, module.weight, module.running_mean, module.running_var]
    elif isinstance(module, (torch.nn.Conv2d, torch.nn.Linear)):
        mode, tensors, path = "wb", module.parameters(), f"plain/layers/{name.replace('.', '-')}.bin"
    else:
        continue
    with open(path, mode) as file:
        for tensor in tensors:
            write_weights(file, tensor)
"""


def layer_files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (folder / "layers").iterdir()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=101, choices=list(STAGES))
    parser.add_argument("--size", type=int, default=224, help="the side of the image")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = new_project(Path(folder))
        shutil.copy(REPOSITORY / "examples/resnet.py", root)
        (root / "recipes/resnet.yaml").write_text(RECIPE.format(depth=options.depth, size=options.size))
        (root / "plain_export.py").write_text(PLAIN)
        torch.manual_seed(0)
        torch.save(ResNet(options.depth).state_dict(), root / "resnet.pt")

        def plain(weights: str, activations: str) -> Contender:
            command = [sys.executable, "plain_export.py", str(options.depth), str(options.size)]
            clear = lambda: shutil.rmtree(root / "plain", ignore_errors=True)  # noqa: E731
            return Contender([[*command, weights, activations]], root, clear)

        baseline = "plain script, struct.pack"
        contenders = {
            baseline: plain("pack", "pack"),
            "plain script, struct.pack for weights only": plain("pack", "tofile"),
            "plain script, ndarray.tofile (the floor)": plain("tofile", "tofile"),
            "doit, cold, checks included": Contender([[program("doit")]], root, lambda: forget_builds(root)),
        }
        times = race(contenders, options.rounds)
        if layer_files(root / "plain") != layer_files(root / "artifacts/resnet/tkdnn"):
            sys.exit("the plain script and doit wrote different layers")
    print_race(f"ResNet-{options.depth} at {options.size} x {options.size} to tkDNN", times, baseline)


if __name__ == "__main__":
    main()
