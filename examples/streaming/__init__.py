"""A detector that hears whether a tone is on, a few frames at a time. One frame is too noisy to tell."""

import torch
from torch import Tensor, nn

BANDS = 8
WIDTH = 16


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(BANDS, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, frames: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Each frame's probability, and the state to go on from."""
        hidden, state = self.lstm(frames, state)
        return self.head(hidden).squeeze(-1).sigmoid(), state


def recordings(count: int, length: int) -> tuple[Tensor, Tensor]:
    """Synthetic spectra, and whether the tone is on in each frame. It switches about every 20 frames."""
    switches = torch.rand(count, length) < 0.05
    is_on = ((switches.cumsum(1) + torch.randint(2, (count, 1))) % 2).float()
    frames = torch.randn(count, length, BANDS)
    frames[..., 2:4] += is_on[..., None]
    return frames, is_on


def samples() -> Tensor:
    return recordings(16, 32)[0]
