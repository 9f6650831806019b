"""Small models, each with one habit of real ones."""

import numpy as np
import torch
from torch import nn

from tests.staging import Staged

X = {"x": {"shape": ["batch", 8]}}


def staged(root, model, options=None, arguments=None, **keys):
    recipe = {
        "source": "model",
        "model": {
            "_target_": f"{model.__module__}.{model.__name__}" if callable(model) else f"{__name__}.{model}",
            **(arguments or {}),
        },
        "inputs": X,
        "artifacts": {"it": {"format": "torch", **(options or {})}},
    }
    return Staged(root, recipe | keys)


def with_data(root, samples, shape=("batch", 8), **keys):
    np.save(root / "x.npy", np.asarray(samples, np.float32))
    return {"inputs": {"x": {"shape": list(shape), "data": "x.npy", **keys}}}


def noise(*shape):
    return np.random.RandomState(0).randn(*shape)


def edit_weights(artifact, change):
    state = torch.load(artifact.path)
    change(state)
    torch.save(state, artifact.path)
    # The file's own read-back would catch this first, and these tests are about running it.
    artifact.format.check = lambda *_: {}
    return artifact


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)


class CachesOnEval(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4))

    def train(self, mode=True):
        self.cached = self.table.detach() * 3
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + self.cached


class MergesOnEval(Plain):
    def __init__(self):
        super().__init__()
        self.delta = nn.Parameter(torch.randn(4, 8))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)


class Scaled(Plain):
    scale = 1.0

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, scale):
        self.scale = scale

    def forward(self, x):
        return super().forward(x) * self.scale


class Buffered(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.arange(4))
        self.register_buffer("gate", torch.ones(4, dtype=torch.bool))
        self.register_buffer("frequency", torch.arange(1.0, 5))
        self.register_buffer("steps", torch.tensor(7))

    def forward(self, x):
        return super().forward(x)[:, self.order] * self.gate * self.frequency


_SHARED = []


def cached_factory():
    _SHARED[:] = _SHARED or [Plain()]
    return _SHARED[0]


class BoxesBesideScores(nn.Module):
    def __init__(self, axis=-1):
        super().__init__()
        self.box, self.cls, self.axis = nn.Linear(8, 4), nn.Linear(8, 6), axis

    def forward(self, x):
        return torch.cat([self.box(x).sigmoid() * 640, self.cls(x).sigmoid()], -1).transpose(-1, self.axis)


class Detector(nn.Module):
    def __init__(self, threshold=0.0):
        super().__init__()
        self.score, self.box, self.threshold = nn.Linear(8, 3), nn.Linear(8, 4), threshold

    def forward(self, x):
        scores, labels = self.score(x).max(-1)
        keep = scores > self.threshold
        order = scores[keep].argsort(descending=True)
        return self.box(x)[keep][order] * 100, scores[keep][order], labels[keep][order]


def mean_score(predict):
    return predict(torch.randn(200, 8))[1].mean()


class Tokens(nn.Linear):
    def __init__(self):
        super().__init__(8, 20)

    def forward(self, x):
        return super().forward(x).argmax(-1) + 50_000


class Picture(Plain):
    def forward(self, x):
        return (super().forward(x).sigmoid() * 255).to(torch.uint8)


class Habits(Plain):
    """`call` chooses one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("running", torch.zeros(4))
        self.grid = None
        self.calls, self.seen = 0, []
        self.register_buffer("frames", torch.tensor(0), persistent=False)

    def counts(self, x):
        self.calls += 1
        return self(x)

    def warms_up(self, x):
        self.calls += 1
        return self(x if self.calls <= 20 else -x)

    def has_key_frames(self, x):
        self.frames += 1
        return self(x) * torch.where(self.frames % 10 == 0, 2, 1)

    def fills_a_window(self, x):
        self.seen.append(x)
        return self(x if len(self.seen) < 8 else x + 1)

    def shifts(self, x, shift):
        return self(x + shift)

    def rare_branch(self, x):
        if x[0, 0] == 0.123:
            x = -x
        return self(x)

    def harmless_branch(self, x):
        if (x > 50).any():
            x = x * 1
        return self(x)

    def guards(self, x):
        assert x.shape[0] > 0
        if x.isnan().any():
            raise ValueError("NaN")
        if x.shape[1] == 8:
            x = x / float(x.shape[1])
        return self(x)

    def saturates(self, x):
        return (self(x) - 100).relu()

    def ignores_inputs(self, x):
        return self.bias.expand(len(x), 4)

    def passes_through(self, x):
        return x.to(self.weight.dtype) * 2

    def accumulates(self, x):
        self.running += self(x).mean(0)
        return self(x) + self.running

    def remembers(self, x):
        y = self(x)
        self.grid = y.mean() if self.grid is None else self.grid + 1
        return y + self.grid

    def caches_a_grid(self, x):
        if self.grid is None:
            self.grid = torch.arange(4)
        return self(x) + self.grid

    def with_a_cache(self, x):
        return {"logits": self(x), "cache": Cache(x)}


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 4, batch_first=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def packed(self, x, lengths, total_length=False):
        y, _ = self.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))
        total = x.size(1) if total_length else None
        return nn.utils.rnn.pad_packed_sequence(y, batch_first=True, total_length=total)[0]

    def pooled(self, x, lengths, masked=False):
        padding = torch.arange(x.shape[1]) >= lengths[:, None]
        y = self.encoder(x, src_key_padding_mask=padding)
        return (y * ~padding[..., None] if masked else y).mean(1)


class Cache:
    def __init__(self, keys):
        self.layers = [{"keys": keys * 2}]


class Brightness(nn.Module):
    """Class k lies at brightness k."""

    def __init__(self):
        super().__init__()
        classes = torch.arange(8.0)
        self.fc = nn.Linear(8, 8)
        self.fc.weight.data, self.fc.bias.data = classes[:, None].repeat(1, 8) / 8, -classes * classes / 2

    def forward(self, x):
        return self.fc(x)

    def of_images(self, x):
        return self.fc(x.mean((1, 2)) * 7)
