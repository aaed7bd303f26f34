"""A small regression, and a loop that is written as Fabric's users write theirs."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.tasks import network

ROWS = TensorDataset(*torch.randn(24, 8, generator=torch.Generator().manual_seed(0)).split([5, 3], dim=1))


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9)


def loader(ranks=1, *, shuffle=False):
    return DataLoader(ROWS, 6 // ranks, shuffle=shuffle, generator=torch.Generator().manual_seed(1))


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def train(model, optimizer, batches, backward=torch.Tensor.backward):
    for batch in batches:
        optimizer.zero_grad()
        backward(loss_of(model, batch))
        optimizer.step()
    return model.state_dict()


def plain(batches=None):
    model = network()
    return train(model, sgd(model.parameters()), loader() if batches is None else batches)


def set_up(fabric, seed=0):
    model = network(seed)
    return fabric.setup(model, sgd(model.parameters()))
