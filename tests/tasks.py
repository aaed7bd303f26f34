"""Modules for tests that need something to train, and do not depend on what it is."""

import lightning.pytorch as pl
import torch
from torch import nn


class Line(pl.LightningModule):
    """One parameter, for tests that follow the weights step by step."""

    def __init__(self, width=2):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.1, 0.9, width))

    def forward(self, rows):
        return (rows @ self.weight - 1).square().mean()

    def training_step(self, rows):
        return self(rows)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Regression(pl.LightningModule):
    """Two layers over rows of five numbers, with an evaluation."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(5, 7), nn.Linear(7, 1)

    def forward(self, rows):
        return self.second(torch.tanh(self.first(rows)))

    def training_step(self, rows):
        return (self(rows) - 1).square().mean()

    def validation_step(self, rows):
        self.log("val", self.training_step(rows), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
