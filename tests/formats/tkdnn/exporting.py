"""A module that a test has made, as a staged tkdnn artifact."""

import copy
import json

import numpy as np
import torch
from torch import nn

from tests.staging import Staged

RANGES = {"weight": (0.5, 1.2), "bias": (-0.5, 0.5), "running_mean": (-0.5, 0.5), "running_var": (0.5, 2)}

_next_model = None


def next_model():
    return copy.deepcopy(_next_model)


class Net(nn.Module):
    """`Net(lambda self, x: self.conv(x), conv=nn.Conv2d(...))`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def trained(model):
    """Fresh BatchNorms do nothing, and would hide a mix-up of their four vectors."""
    generator = torch.Generator().manual_seed(1)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for name, (low, high) in RANGES.items():
                if (tensor := getattr(module, name)) is not None:
                    tensor.data.uniform_(low, high, generator=generator)
    return model.eval()


class Export(Staged):
    def __init__(self, root, model, shape=(2, 3, 8, 8), recipe=None, **options):
        global _next_model
        self.model = _next_model = trained(model)
        keys = {
            "source": "model",
            "model": {"_target_": f"{__name__}.next_model"},
            "inputs": {"image": {"shape": list(shape)}},
            "artifacts": {"tkdnn": {"format": "tkdnn", **options}},
        }
        super().__init__(root, keys | (recipe or {}))
        self.index = json.loads((self.path / "index.json").read_text())
        example = next(iter(self.materials.model().example().inputs.values()))
        # What was traced: only the first sample, if the model allows that.
        self.input = example[: self.index["inputs"][0]["shape"][0]]
        self.layers = [step for step in self.index["steps"] if step["kind"] == "layer"]

    def floats(self, file):
        return torch.from_numpy(np.fromfile(self.path / file, "<f4"))

    def files(self, folder):
        return sorted(path.name for path in (self.path / folder).iterdir())


def joined(*tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
