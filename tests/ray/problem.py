"""A small regression, and the answer that one plain PyTorch process gives."""

import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

GLOBAL_BATCH, EPOCHS, STEPS = 12, 3, 15
TRAIN_ROWS, EVAL_ROWS = 60, 23


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        self.first, self.tied, self.head = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1)
        self.tied.weight = self.first.weight

    def forward(self, inputs):
        return self.head(self.tied(self.first(self.frozen(inputs)).tanh()).tanh()).squeeze(1)


class ByEpoch(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return TRAIN_ROWS

    def __iter__(self):
        return iter(order(self.epoch).tolist())


def order(epoch):
    return torch.randperm(TRAIN_ROWS, generator=torch.Generator().manual_seed(epoch))


def rows(count):
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, inputs.sum(1).sin())


def train_loader(batch_size):
    return DataLoader(rows(TRAIN_ROWS), batch_size, sampler=ByEpoch())


def eval_loader():
    return DataLoader(rows(EVAL_ROWS), 4)


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def make_optimizer(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1, momentum=0.9)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.7)


def one_process():
    model = Net()
    scheduler = make_scheduler(optimizer := make_optimizer(model))
    for epoch in range(EPOCHS):
        for indices in order(epoch).split(GLOBAL_BATCH):
            loss_of(model, rows(TRAIN_ROWS)[indices]).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model


def distance(weights):
    """From one process's weights."""
    return max((weights[name].cpu() - value).abs().max().item() for name, value in one_process().state_dict().items())


def eval_loss(model):
    with torch.no_grad():
        return loss_of(model, rows(EVAL_ROWS)[:]).item()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def note(path, *words):
    with Path(path).open("a") as file:
        print(*words, file=file)


def noted(path):
    return [tuple(map(int, line.split())) for line in Path(path).read_text().splitlines()]
