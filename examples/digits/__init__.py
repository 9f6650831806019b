"""A small convolutional classifier for 8×8 handwritten digits."""

from pathlib import Path

import numpy as np
import torch
from torch import nn


class DigitsNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 2 * width, 3, padding=1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(2 * width, 4 * width, 3, padding=1),
            nn.BatchNorm2d(4 * width),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        )
        self.classifier = nn.Linear(16 * width, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(image).flatten(1))


def accuracy(predict) -> float:
    """The share of held-out digits that `predict` gets right."""
    with np.load(Path(__file__).with_name("heldout.npz")) as heldout:
        logits = predict(torch.from_numpy(heldout["image"]))
        return float((logits.argmax(1).numpy() == heldout["label"]).mean())
