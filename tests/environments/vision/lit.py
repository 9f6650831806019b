"""LightningModules, in the ways that people write them."""

import lightning
import torch
from torch import nn


class Plain(lightning.LightningModule):
    def __init__(self, width=3, slope=0.01, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.LeakyReLU(slope), nn.Linear(width, 2))

    def forward(self, x):
        return self.net(x)


class Configured(lightning.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Linear(4, cfg.width)

    def forward(self, x):
        return self.net(x)


class Whole(lightning.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters(cfg)
        self.net = nn.Linear(4, cfg["width"])

    def forward(self, x):
        return self.net(x)


class Hooked(lightning.LightningModule):
    def __init__(self, activation):
        super().__init__()
        self.save_hyperparameters()
        self.activation, self.scale = activation, 1.0

    def configure_model(self):
        if not hasattr(self, "net"):
            self.net = nn.Linear(4, 2)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = torch.tensor(self.scale)

    def on_load_checkpoint(self, checkpoint):
        self.scale = float(checkpoint["scale"])

    def forward(self, x):
        return self.activation(self.net(x)) * self.scale


class Tied(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x))
