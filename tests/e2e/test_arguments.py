"""A model whose arguments are in a config file and in its checkpoint."""

import json
from argparse import Namespace

import numpy as np
import onnxruntime
import pytest
import torch

MODEL = """
import torch

def make(width, scale, slope):
    return torch.nn.Sequential(
        torch.nn.Linear(width, width, bias=False), torch.nn.LeakyReLU(slope), torch.nn.Hardtanh(-scale, scale)
    )
"""
RECIPE = """
source: {path: last.pt}
model:
  _target_: net.make
  _kwargs_: ${file:config.json,model}
  slope: {_checkpoint_: args/slope}
inputs:
  x: {shape: [batch, '${file:config.json,model.width}']}
artifacts:
  onnx: {format: onnx, exporter: torchscript}
"""


def write_project(project, scale=9, slope=0.5, lr=0.1):
    project.write("net.py", MODEL)
    project.recipe("r", RECIPE)
    project.write("config.json", json.dumps({"lr": lr, "model": {"width": 2, "scale": scale, "slope": lr}}))
    torch.save(
        {"model": {"0.weight": torch.eye(2)}, "args": Namespace(slope=slope, lr=lr)}, project / "last.pt"
    )


def answer(project):
    session = onnxruntime.InferenceSession(project / "artifacts/r/onnx.onnx")
    return session.run(None, {"x": np.array([[-4, 100]], np.float32)})[0].tolist()


@pytest.mark.slow
def test_the_values_used_decide_the_artifact_and_nothing_else_does(project):
    write_project(project)
    project.doit()
    assert answer(project) == [[-2, 9]]

    write_project(project, lr=0.2)
    assert project.doit().outcomes == {}

    write_project(project, scale=7)
    assert "model.scale: 9 → 7" in project.weightsmith("status", ok=None).output
    write_project(project, slope=0.25)
    assert "model.slope: 0.5 → 0.25" in project.doit("release", "release.version=1").output
    assert answer(project) == [[-1, 9]]

    (project / "config.json").unlink()
    project.weightsmith("reproduce", "releases/1")
