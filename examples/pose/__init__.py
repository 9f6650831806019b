"""A small top-down pose network: a person's crop in, a heatmap per joint out, at a quarter of its size."""

import torch
from torch import nn


class Backbone(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 3, stride=2, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.stages = nn.Sequential(_block(width, 2 * width, 2), _block(2 * width, 4 * width, 2))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.stages(self.pool(self.bn1(self.conv1(image)).relu()))


class PoseNet(nn.Module):
    def __init__(self, width: int = 8, joints: int = 17) -> None:
        super().__init__()
        self.preact = Backbone(width)
        self.shuffle = nn.PixelShuffle(2)
        self.duc = nn.Sequential(_block(width, 4 * width, 1), nn.PixelShuffle(2))
        self.conv_out = nn.Conv2d(width, joints, 3, padding=1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.conv_out(self.duc(self.shuffle(self.preact(image))))


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )
