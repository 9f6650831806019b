"""Small models that every runtime can take, but for `Odd`."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
        self.head = nn.Linear(32, 64)

    def embed(self, image):
        return self.features(image).mean((2, 3))

    def forward(self, image):
        return self.head(self.embed(image))


class Stream(nn.Module):
    """Integer and nested inputs, a constant, and state."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 5)
        self.lstm = nn.LSTM(5, 6, batch_first=True)

    def forward(self, ids, state, gain):
        steps, state = self.lstm(self.words(ids), state)
        return steps * gain, state


class Branching(Classifier):
    def forward(self, image):
        logits = super().forward(image)
        return logits if image.mean() < 2 else -logits


class Special(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


class Odd(Classifier):
    def __init__(self):
        super().__init__()
        self.last = Special()

    def forward(self, image):
        return self.last(super().forward(image))
