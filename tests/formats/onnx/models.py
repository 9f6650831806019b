"""Small models that each do one thing which exporters get wrong, and a way to stage them."""

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from tests.staging import Staged

IMAGE = {"image": {"shape": ["batch", 3, 8, 8]}}
VECTOR = {"x": {"shape": ["batch", 4]}}
TOKENS = {"ids": {"shape": ["batch", "length"], "dtype": "int64", "range": [0, 64]}}


def recipe(model, inputs, artifacts, arguments=None, **keys):
    return {
        "source": "model",
        "model": {"_target_": f"{__name__}.{model.__name__}", **(arguments or {})},
        "inputs": inputs,
        "artifacts": {name: {"format": "onnx", **options} for name, options in artifacts.items()},
        **keys,
    }


def stage(root, model, inputs, options=None, base=None, **keys):
    """One artifact with `options`; with `base`, it is made from an artifact with those."""
    artifacts = {"it": options or {}}
    if base is not None:
        artifacts = {"base": base, "it": {"from": "base", **artifacts["it"]}}
    return Staged(root, recipe(model, inputs, artifacts, **keys), "it")


def built(*arguments, **keys):
    staged = stage(*arguments, **keys)
    staged.results = staged.check()
    return staged


def session(staged):
    return onnxruntime.InferenceSession(staged.path)


def ports(values):
    return {value.name: value.shape for value in values}


def arrays(staged):
    return {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(staged.path).graph.initializer}


def spoil(staged, change):
    model = onnx.load(staged.path)
    change(model)
    onnx.save(model, staged.path)


def scale_initializer(name, factor):
    def change(model):
        tensor = next(each for each in model.graph.initializer if each.name == name)
        array = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array * np.array(factor, array.dtype), name))

    return change


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 16, 3)
        )
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Linear(16, 5)
        self.unused = nn.Linear(2, 2)
        nn.init.uniform_(self.body[1].running_var, 0.5, 2)

    def forward(self, image):
        return self.head(self.dropout(self.body(image).mean((2, 3))))


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 4)

    def forward(self, x=None, ignored=None, ids=None):
        hidden = self.embed(ids) + x[:, None]
        return {"hidden": hidden, "none": None, "best": hidden.argmax(-1), "again": hidden, "same": x}


class BakesBatch(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x) / len(x)


class BranchesOnBatch(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] == 1 else x * 3


class BranchesOnValues(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x) if x[0, 0] > 0 else -x


class ThroughNumPy(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x) + torch.from_numpy(np.tanh(x.numpy()))


class ConvSoftmax(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.softmax = nn.Softmax(dim=1)

    def forward(self, image):
        return self.softmax(self.conv(image))


class WrongWhenTraced(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x) + (1 if torch.jit.is_tracing() else 0)


class OnlyDynamo(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return torch.sinh(super().forward(x))


class Conditional(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, lambda y: torch.maximum(y, y.cos()), (super().forward(x),))


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)


def scripted():
    return torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))


def partly_scripted():
    # Sizes that no other test uses: torch compiles a class once for each.
    return nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(4, 7), nn.ReLU())), nn.Linear(7, 4))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def weight_normed():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 1)), nn.Conv2d(4, 4, 1))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 32)
        self.mix = nn.Linear(32, 32)
        self.head = nn.Linear(32, 64, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.mix(self.embed(ids)))


class CachesGrid(nn.Module):
    grid = None

    def forward(self, x):
        if self.grid is None or self.grid.shape[0] != x.shape[0]:
            self.grid = torch.arange(x.shape[0])[:, None]
        return x.add_(self.grid)


class Huge(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.divisor = nn.Parameter(torch.tensor([1e5, 1.0, 2.0, 3.0]))

    def forward(self, x):
        return self.first(x) / self.divisor


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        scores = super().forward(x).double().float()
        return scores.masked_fill(x < x.amax(1, keepdim=True) - 1, torch.finfo(torch.float32).min).softmax(1)


class Positions(nn.Module):
    def forward(self, x):
        return x + torch.arange(x.shape[0]).float().sin()[:, None]


class DoublePositions(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x) + (x.double() * 0.1).sin().float()


class BakesAspect(nn.Module):
    def forward(self, image):
        return image * (int(image.shape[2]) / int(image.shape[3]))


class Accumulates(nn.Module):
    def forward(self, x):
        return x.cumsum(0)


class Attends(nn.Module):
    """Causal, as a language model is."""

    def forward(self, x, mask):
        earlier = torch.ones(4, 4).tril().bool()
        scores = (x[:, :, None] * x[:, None]).masked_fill(~(earlier & mask.bool()[:, None]), -torch.inf)
        return scores.softmax(-1) @ x[:, :, None]


def linear(dtype):
    return nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)).to(
        getattr(torch, dtype)
    )


def random_images():
    return torch.randn(4, 3, 8, 8) + torch.tensor(np.random.rand())


def total(predict):
    return predict(torch.linspace(0, 1, 28).reshape(7, 4)).sum()


class Finds(nn.Module):
    def forward(self, x):
        return x[x > 0]


class Squeezes(nn.Module):
    def forward(self, x):
        return (x * 2).squeeze()
