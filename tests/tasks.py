"""Rows and models for tests that need something to train, and do not depend on what it is."""

import lightning.pytorch as pl
import torch
from torch import nn

ROWS = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))


def network(seed=0, outputs=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, outputs))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class Task(pl.LightningModule):
    """Trains on what ``forward`` returns."""

    def training_step(self, rows):
        return self(rows)

    def configure_optimizers(self):
        return sgd(self)


class Line(Task):
    """One parameter, for tests that follow the weights step by step."""

    def __init__(self, width=2):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.1, 0.9, width))

    def forward(self, rows):
        return (rows @ self.weight - 1).square().mean()


class OneLayer(Task):
    """Its weights are drawn without a seed. Its loss is linear, so rows of any size leave them finite."""

    def __init__(self, inputs=1, outputs=1):
        super().__init__()
        self.layer = nn.Linear(inputs, outputs)

    def forward(self, rows):
        return self.layer(rows.float().reshape(len(rows), -1)).mean()


class Regression(Task):
    """Two layers over ``ROWS``, with an evaluation."""

    def __init__(self):
        super().__init__()
        self.first, _, self.second = network(outputs=1)

    def forward(self, rows):
        return self.second(torch.tanh(self.first(rows)))

    def training_step(self, rows):
        return (self(rows) - 1).square().mean()

    def validation_step(self, rows):
        self.log("val", self.training_step(rows), sync_dist=True)

    test_step = validation_step
