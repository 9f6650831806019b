"""A small classifier for 8×8 digits, laid out and named as Darknet's ports to torch are."""

from collections import OrderedDict

import torch
from torch import nn

# Filters, kernel size and stride.
BLOCKS = ((16, 3, 1), (32, 3, 2), (16, 1, 1), (32, 3, 1), (48, 3, 2))
# Blocks that add an earlier block's output to their own.
SHORTCUTS = {3: 1}


class Darknet(nn.Module):
    """`convolution` makes every convolution but the head's; training swaps in a masked one."""

    def __init__(self, classes: int = 10, convolution: type[nn.Conv2d] = nn.Conv2d) -> None:
        super().__init__()
        self.module_list = nn.ModuleList()
        channels = 1
        for filters, size, stride in BLOCKS:
            layers = OrderedDict(
                Conv2d=convolution(channels, filters, size, stride, size // 2, bias=False),
                BatchNorm2d=nn.BatchNorm2d(filters),
                activation=nn.LeakyReLU(0.1, inplace=True),
            )
            self.module_list.append(nn.Sequential(layers))
            channels = filters
        self.module_list.append(nn.Sequential(OrderedDict(Conv2d=nn.Conv2d(channels, classes, 1))))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features, outputs = image, []
        for index, block in enumerate(self.module_list):
            features = block(features)
            if index in SHORTCUTS:
                features = features + outputs[SHORTCUTS[index]]
            outputs.append(features)
        return features.mean((2, 3))
