"""Small training checkpoints whose content follows from a few numbers."""

import numpy as np
import torch

MODEL_CODE = """
import torch
from layers import activation

class Net(torch.nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.body = torch.nn.Linear(4, width)
        self.head = torch.nn.Linear(width, 3)

    def forward(self, x):
        return self.head(activation(self.body(x)))
"""
LAYERS_CODE = "def activation(x):\n    return x.relu() * 1.0\n"
MODEL_KEYS = {
    "model": {"_target_": "net.Net"},
    "inputs": {"x": {"shape": ["batch", 4]}},
    "dims": {"batch": 2},
}


def state_dict(body=0, head=0):
    """The weights of MODEL_CODE's Net. Each layer's values follow from its own number."""
    state = {}
    for layer, seed, shape in (("body", body, (6, 4)), ("head", head + 100, (3, 6))):
        draw = np.random.RandomState(seed)
        state[f"{layer}.weight"] = torch.from_numpy(draw.normal(size=shape).astype(np.float32))
        state[f"{layer}.bias"] = torch.from_numpy(draw.normal(size=shape[0]).astype(np.float32))
    return state


def save_checkpoint(path, body=0, head=0, optimizer=0, prefix=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = {prefix + name: tensor for name, tensor in state_dict(body, head).items()}
    moments = {
        "state": {0: {"exp_avg": torch.full((6, 4), float(optimizer))}},
        "param_groups": [{"params": [0]}],
    }
    torch.save({"epoch": 3, "state_dict": weights, "optimizer": moments}, path)
    return path


def messages(conversion):
    """What `convert` has to say about its source and its result."""
    return [finding.message for finding in conversion.findings]
