"""Errors channel by channel. Beside boxes in pixels, the scores could be anything without moving the sum."""

import math
from dataclasses import dataclass

import torch

# Channels belong to one scale as long as no step between their sizes is larger than this.
_SCALE_STEP = 10.0
# With fewer values, a channel's norm is too noisy to use.
_FEWEST_VALUES = 3


@dataclass(frozen=True)
class ChannelError:
    axis: int
    first: int
    last: int
    error: float

    @property
    def where(self) -> str:
        span = f"channel {self.first}" if self.first == self.last else f"channels {self.first} to {self.last}"
        return f" in {span} of axis {self.axis}"


class Channels:
    """Running sums along one axis of an output."""

    def __init__(self, axis: int, size: int) -> None:
        self._axis = axis
        self._count = 0
        self._errors, self._norms, self._largest = torch.zeros(3, size, dtype=torch.float64)

    def add(self, squared_error: torch.Tensor, squared_norm: torch.Tensor) -> None:
        errors, norms = (
            each.reshape(math.prod(each.shape[: self._axis]), len(self._errors), -1)
            for each in (squared_error, squared_norm)
        )
        self._count += errors.numel() // len(self._errors)
        self._errors += errors.sum((0, 2))
        self._norms += norms.sum((0, 2))
        self._largest = torch.maximum(self._largest, errors.amax((0, 2)))

    def worst(self, negligible: float) -> tuple[ChannelError | None, ChannelError | None]:
        """The worst channel, and the worst group of channels that are small beside others.

        Differences that never reach `negligible` don't count: a channel near zero is mostly rounding.
        """
        errors = self._errors * (self._largest.sqrt() > negligible)
        if not errors.any():
            return None, None
        groups = self._scales()
        floors = torch.empty_like(self._norms)
        for group in groups:
            # A channel may be near zero by chance, so its error is relative to the typical norm of its group.
            floors[group] = self._norms[group].mean()
        ratios = errors / torch.maximum(self._norms, floors).clamp(min=negligible**2 or 1e-300)
        index = int(ratios.argmax())
        small = [
            ChannelError(
                self._axis,
                int(group.min()),
                int(group.max()),
                math.sqrt(
                    float(errors[group].sum()) / (float(self._norms[group].sum()) or negligible**2 or 1)
                ),
            )
            for group in groups[:-1]
        ]
        channel = ChannelError(self._axis, index, index, math.sqrt(float(ratios[index])))
        return channel, max(small, key=lambda each: each.error, default=None)

    def _scales(self) -> list[torch.Tensor]:
        """The channels in groups of like size, the smallest first."""
        norms, order = self._norms.sort(stable=True)
        if self._count < _FEWEST_VALUES:
            return [order]
        steps = (norms[1:] > norms[:-1] * _SCALE_STEP**2).nonzero().flatten() + 1
        return list(order.tensor_split(steps.tolist()))
