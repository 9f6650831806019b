"""A model that a real Hydra run has made, built from the run's own config."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

MODEL = """
import hydra, torch

class Module(torch.nn.Module):
    def __init__(self, net, optimizer, features, blocks):
        super().__init__()
        self.net, self.optimizer, self.center = net, optimizer, features.center
        self.blocks = torch.nn.Sequential(*blocks)

    def forward(self, x):
        return self.blocks(self.net(x - x.mean(1, keepdim=True) if self.center else x))

class Lazy(torch.nn.Sequential):
    def __init__(self, layer):
        super().__init__(hydra.utils.instantiate(layer, out_features=layer.in_features))
"""
CONFIG = """
paths: {out: '${hydra:runtime.output_dir}', data: '${oc.env:HOME}/data'}
name: run-${now:%H-%M}
data: {center: true, sizes: [4, 3], slope: 1e-1}
model:
  _target_: net.Module
  net: {_target_: torch.nn.Linear, _args_: '${data.sizes}'}
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 1e-3}
  features: {center: '${data.center}'}
  blocks:
    - {_target_: torch.nn.LeakyReLU, negative_slope: '${data.slope}'}
    - _target_: net.Lazy
      _recursive_: false
      layer: {_target_: torch.nn.Linear, in_features: '${data.sizes[1]}'}
"""
TRAIN = """
import hydra, numpy, torch

@hydra.main(".", "train", version_base="1.3")
def main(config):
    torch.manual_seed(0)
    model, x = hydra.utils.instantiate(config.model), torch.randn(5, 4) + 1
    torch.save({"state_dict": model.state_dict(), "config": config}, f"{config.paths.out}/last.pt")
    numpy.savez("answer", x=x, y=model(x).detach())

main()
"""
RECIPE = """
source: {path: run/last.pt}
model: ${file:run/.hydra/config.yaml,model}
inputs: {x: {shape: [batch, '${file:run/.hydra/config.yaml,data.sizes.0}']}}
artifacts:
  onnx: {format: onnx, exporter: torchscript}
  resume:
    format: torch
    envelope: {weights: model, optimizer: '${file:run/.hydra/config.yaml,model.optimizer}'}
"""


@pytest.mark.slow
def test_the_runs_config_gives_the_runs_model(project):
    for name, text in {"net.py": MODEL, "train.yaml": CONFIG, "train.py": TRAIN}.items():
        project.write(name, text)
    project.recipe("r", RECIPE)
    command = [sys.executable, "train.py", "hydra.run.dir=run", "data.center=false"]
    subprocess.run(command, cwd=project.root, check=True)
    project.doit()

    answer = np.load(project / "answer.npz")
    session = onnxruntime.InferenceSession(project / "artifacts/r/onnx.onnx")
    np.testing.assert_allclose(session.run(None, {"x": answer["x"]})[0], answer["y"], atol=1e-6)

    saved = project / "run/.hydra/config.yaml"
    saved.write_text(saved.read_text().replace("center: false", "center: true"))
    assert "model.features.center: false → true" in project.weightsmith("status", ok=None).output
