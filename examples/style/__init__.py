"""A small network with INSwapper's interface: it restyles an image by a 512-number embedding."""

import torch
from torch import nn


class StyledBlock(nn.Module):
    """Adaptive instance normalisation: the embedding sets each channel's scale and shift."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, padding_mode="reflect")
        self.style = nn.Linear(512, 2 * width)

    def forward(self, features: torch.Tensor, embedding: torch.Tensor) -> torch.Tensor:
        scale, shift = self.style(embedding)[:, :, None, None].chunk(2, dim=1)
        centred = self.conv(features)
        centred = centred - centred.mean((2, 3), keepdim=True)
        normalised = centred * torch.rsqrt(centred.square().mean((2, 3), keepdim=True) + 1e-5)
        return features + (normalised * (1 + scale) + shift).relu()


class StyleNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, width, 3, stride=2, padding=1), nn.LeakyReLU(0.2))
        self.blocks = nn.ModuleList(StyledBlock(width) for _ in range(2))
        self.up = nn.Sequential(
            nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(width, 3, 3, padding=1)
        )

    def forward(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        features = self.down(target)
        for block in self.blocks:
            features = block(features, source)
        return (self.up(features).tanh() + 1) / 2
