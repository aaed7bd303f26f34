"""A model whose weights and activations both matter, for both loops."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH, TOKENS, ROWS, BATCH_SIZE = 256, 96, 16, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).sin().tanh().sin().square().sigmoid())


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, WIDTH), *(Block() for _ in range(4)), nn.Linear(WIDTH, 1))


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1.0)


def make_loader(batch_size=BATCH_SIZE, rows=ROWS):
    generator = torch.Generator().manual_seed(1)
    tensors = (torch.randn(rows, TOKENS, width, generator=generator) for width in (3, 1))
    return DataLoader(TensorDataset(*tensors), batch_size)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def in_one_process(step_rows):
    model = make_model()
    optimizer = make_optimizer(model)
    for batch in make_loader(step_rows):
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def loop(strategy):
    model, optimizer = strategy.setup(make_model, make_optimizer)
    for batch in strategy.shard(make_loader()):
        strategy.backward(loss_of(model, batch))
        strategy.step(optimizer)
    return model.state_dict()


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        loss = loss_of(self.model, batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("validation", loss_of(self.model, batch))

    def configure_optimizers(self):
        return make_optimizer(self)
