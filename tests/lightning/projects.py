"""A small Lightning project, in both namespaces, for comparing our Trainer with Lightning's own."""

import lightning.pytorch as pl
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankwise
from tests.flags import ON_CPU, QUIET, TWO_RANKS

GLOBAL_BATCH = 8


def loader(world_size=1, rows=32, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    data = TensorDataset(torch.randn(rows, 5, generator=generator), torch.randn(rows, 3, generator=generator))
    return DataLoader(data, batch_size=GLOBAL_BATCH // world_size, **options)


class Regression:
    def __init__(self, norm=False, dropout=0.0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.backbone = nn.Sequential(nn.Linear(5, 7), *[nn.BatchNorm1d(7)] * norm, nn.Tanh(), nn.Dropout(dropout))
            self.head = nn.Linear(7, 3)
        self.lr = 0.1

    def forward(self, inputs):
        return self.head(self.backbone(inputs))

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.lr, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.7)]


class Model(Regression, pl.LightningModule):
    pass


class OldNamespaceModel(Regression, pytorch_lightning.LightningModule):
    pass


def stock_trainer(**flags):
    return pl.Trainer(**ON_CPU | {"devices": 1} | flags)


def two_ranks(strategy="ddp", **flags):
    return rankwise.Trainer(strategy=strategy, **TWO_RANKS | QUIET | flags)


def on_two_ranks(function, *args):
    """What ``function`` returns on each of two ranks, which like a script's make their own Trainers."""
    return rankwise.connect(**TWO_RANKS).launch(_gather, function, args)


def _gather(strategy, function, args):
    return strategy.gather_objects(function(*args))


def assert_same_weights(actual, expected, tolerance=1e-5):
    weights = [each if isinstance(each, dict) else each.state_dict() for each in (actual, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def trained_by_stock(model=None, **flags):
    model = model or Model()
    stock_trainer(**flags).fit(model, loader())
    return model
