"""Small models for the formats that run in torch."""

import torch
from torch import Tensor, nn


class Speaker(nn.Module):
    """Its `forward` can't be scripted or exported, as is common beside an `infer`."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 4), nn.Linear(4, 16)
        self.head.weight = self.embed.weight
        self.front = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False))
        self.lstm, self.gru = nn.LSTM(4, 3), nn.GRU(4, 2, 2, batch_first=True, bidirectional=True)
        self.training_only = nn.Linear(100, 100)

    def forward(self, *arguments, **options):
        raise NotImplementedError

    def infer(self, ids: Tensor, extra: dict[str, Tensor], gain: float = 1.0, lift: float | None = None):
        hidden = self.gru(self.embed(ids))[0] + extra["bias"][:, None]
        if lift is not None:
            hidden = hidden + lift
        return {"logits": self.head(hidden) * gain, "hidden": hidden}

    def stream(self, x: Tensor, state: tuple[Tensor, Tensor]):
        return self.lstm(x, state)

    def attend(self, x: Tensor, mask: Tensor, past: Tensor):
        present = torch.cat([past, self.front[0](x)], 1)
        return (present * mask[..., None]).sum(1), present

    def branch(self, x: Tensor):
        y = self.front(x)
        if x.abs().max() > 8:
            return -y
        return y

    def loop(self, x: Tensor):
        total = torch.zeros(4)
        for index in range(x.size(0)):
            total = self.front[0](total + x[index])
        return total

    def mixed(self, x: Tensor):
        """It makes float32 tensors of its own."""
        y = self.front(x + torch.arange(4.0)) @ torch.eye(4)
        return self.lstm(y[None])[0][0]

    def noisy(self, x: Tensor):
        return self.front(x + torch.randn_like(x))

    def single(self, x: Tensor):
        return x if x.size(0) == 1 else self.front(x)

    def even(self, x: Tensor):
        return self.front(x) if x.size(0) % 2 == 0 else x


def loud():
    model = Speaker()
    with torch.no_grad():
        model.front[0].weight[0, 0] = 1e5
        model.front[1].weight[0] = 1e-4
    return model


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.shorten = nn.Conv1d(4, 8, 4, 2, 1)
        self.attend = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.attend(self.shorten(x).transpose(1, 2))
