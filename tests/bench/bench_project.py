"""A project whose model has one layer that int8 spoils."""

import numpy as np

MODEL = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(12))
        self.head = nn.Linear(64, 8)
        # This block ignores a feature that is huge in its input, and that takes all of int8's range.
        self.blocks[7].weight.data[:, 0] = 0
        self.register_buffer("spike", torch.eye(64)[0] * 3000)

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = x + block(x + self.spike if index == 7 else x).tanh()
        return self.head(x)

    def features(self, x):
        return self.blocks[0](x)


class Outliers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(12))
        # In this block, huge weights for features that are zero take all of int4's range.
        self.blocks[7].weight.data[:, ::8] = 2
        self.register_buffer("mask", (torch.arange(64) % 8 > 0).float())

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = x + block(x * self.mask).tanh() * (1 if index == 7 else 0.02)
        return x
"""


def fill(project, artifacts, **keys):
    project.write("net.py", MODEL)
    np.save(project / "x.npy", np.random.default_rng(0).normal(size=(256, 64)).astype(np.float32))
    inputs = {"x": {"shape": ["batch", 64], "data": "x.npy"}}
    shared = {"source": "model", "model": {"_target_": "net.Net"}, "inputs": inputs, "dims": {"batch": 32}}
    project.recipe("net", shared | keys | {"artifacts": artifacts})
    return project
