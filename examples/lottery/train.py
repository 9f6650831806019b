"""Finds winning tickets on scikit-learn's digits, in two ways. Run: python -m examples.lottery.train"""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from examples.digits import accuracy
from examples.digits.train import split
from examples.lottery import Darknet

HERE = Path(__file__).parent
EPOCHS = 12
# Each round of magnitude pruning keeps this share, and three leave a tenth.
KEPT_PER_ROUND = 0.1 ** (1 / 3)
INITIAL_VALUE = -0.1
FINAL_TEMPERATURE = 200
PENALTY = 2e-5


class HardConv2d(nn.Conv2d):
    """Masks its weight in the forward pass only, so the saved weights are dense."""

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self.register_buffer("mask", torch.ones_like(self.weight), persistent=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self._conv_forward(features, self.weight * self.mask, self.bias)


class SoftConv2d(nn.Conv2d):
    """Continuous sparsification: a learnt sigmoid gate, which hardens as the temperature rises."""

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self.mask_weight = nn.Parameter(torch.full_like(self.weight, INITIAL_VALUE))
        self.register_buffer("init_weight", self.weight.detach().clone())
        self.temperature: float | None = 1.0

    def gate(self) -> torch.Tensor:
        if self.temperature is None:
            return (self.mask_weight > 0).float()
        return torch.sigmoid(self.temperature * self.mask_weight)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        scale = 1 / torch.sigmoid(torch.tensor(INITIAL_VALUE))
        return self._conv_forward(features, self.weight * self.gate() * scale, self.bias)


def fit(model: nn.Module, penalty: Callable[[float], torch.Tensor | float] = lambda progress: 0.0) -> None:
    images, labels = (torch.from_numpy(array) for array in split()[:2])
    optimizer = torch.optim.Adam(model.train().parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(64):
            loss = penalty(epoch / (EPOCHS - 1))
            loss = loss + nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()


def scored(model: nn.Module) -> dict:
    with torch.no_grad():
        score = accuracy(model.eval())
    print(f"held-out accuracy: {score:.2%}")
    return {"epoch": EPOCHS, "accuracy": score, "model": model.state_dict()}


def magnitude_ticket() -> None:
    """Train, prune the smallest weights, rewind the rest, and again."""
    model = Darknet(convolution=HardConv2d)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, HardConv2d)}
    initial = copy.deepcopy(model.state_dict())
    fit(model)
    for _ in range(3):
        alive = torch.cat([layer.weight.detach()[layer.mask > 0].abs() for layer in layers.values()])
        threshold = alive.quantile(1 - KEPT_PER_ROUND)
        for layer in layers.values():
            layer.mask *= layer.weight.abs() > threshold
        model.load_state_dict(initial)
        fit(model)
    masks = {f"{name}.weight".replace(".", "-"): layer.mask for name, layer in layers.items()}
    checkpoint = scored(model)
    torch.save(checkpoint, HERE / "ticket.pt")
    torch.save(masks, HERE / "mask.pt")
    torch.save(
        checkpoint | {"mask": {name: mask.bool() for name, mask in masks.items()}}, HERE / "embedded.pt"
    )


def soft_ticket() -> None:
    """Learn the gates with the weights, then rewind and train under the hardened gates."""
    model = Darknet(convolution=SoftConv2d)
    layers = [layer for layer in model.modules() if isinstance(layer, SoftConv2d)]

    def open_gates(progress: float) -> torch.Tensor:
        for layer in layers:
            layer.temperature = FINAL_TEMPERATURE**progress
        return PENALTY * sum(layer.gate().sum() for layer in layers)

    fit(model, open_gates)
    for layer in layers:
        layer.temperature = None
        layer.weight.data.copy_(layer.init_weight)
    fit(model)
    torch.save(scored(model), HERE / "soft.pt")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    magnitude_ticket()
    soft_ticket()


if __name__ == "__main__":
    main()
