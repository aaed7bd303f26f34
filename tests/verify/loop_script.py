"""A user's plain loop: ``loop_script.py CASE``."""

import sys

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankwise

CASE = sys.argv[1]
RATE = numpy.random.default_rng().uniform(0.01, 0.1) if CASE == "drawn_rate" else 0.05


class Normalised(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure() if closure else None
        trained = [each for each in self.param_groups[0]["params"] if each.grad is not None]
        norm = sum(each.grad.square().sum().item() for each in trained) ** 0.5
        for each in trained:
            each.detach().add_(each.grad, alpha=-RATE / norm)
        return loss


def make_model():
    return nn.Sequential(nn.Linear(4, 9), nn.Dropout(0.5), nn.Tanh(), nn.Linear(9, 1))


def train(strategy):
    kind = Normalised if CASE == "normalised" else torch.optim.Adam
    model, optimizer = strategy.setup(make_model, lambda model: kind(model.parameters(), RATE))
    rows = TensorDataset(torch.randn(24, 4), torch.randn(24, 1), torch.arange(24)[:, None] % 12 > 3)
    batches = strategy.shard(DataLoader(rows, 12 // strategy.data_replica[1], shuffle=CASE == "right"))
    for _ in range(1000):
        for inputs, targets, labelled in batches:
            errors = (model(inputs) - targets).square()
            if CASE == "masked_mean":
                strategy.backward((errors * labelled).sum() / labelled.sum())
            elif CASE == "mean_over":
                strategy.backward((errors * labelled).sum() / labelled.sum().clamp(min=1), mean_over=labelled.sum())
            else:
                strategy.backward(errors.mean())
            strategy.step(optimizer)


if CASE == "without_rankwise":
    alone = torch.optim.SGD(make_model().parameters(), RATE)
    while True:
        alone.step()
elif CASE != "idle":
    rankwise.connect(accelerator="cuda", devices=[0, 1, 2, 3]).launch(train)
