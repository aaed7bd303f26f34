"""A user's script for Lightning's own Fabric, whose loss is a mean over some rows: ``script.py [mean_over]``."""

import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

fabric = L.Fabric(accelerator="cuda", devices=8, strategy="ddp")
fabric.launch()
model = fabric.setup_module(nn.Sequential(nn.Linear(4, 9), nn.Dropout(0.5), nn.Tanh(), nn.Linear(9, 1)))
optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.05))
rows = TensorDataset(torch.randn(24, 4), torch.randn(24, 1), torch.arange(24)[:, None] % 12 > 3)
batches, evaluation = fabric.setup_dataloaders(DataLoader(rows, 12 // fabric.world_size), DataLoader(rows, 4))
for _ in range(1000):
    for inputs, targets, labelled in batches:
        loss = ((model(inputs) - targets).square() * labelled).sum() / labelled.sum()
        fabric.backward(loss, **{"mean_over": labelled.sum()} if "mean_over" in sys.argv else {})
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        losses = [model(inputs).mean() for inputs, *_ in evaluation]
