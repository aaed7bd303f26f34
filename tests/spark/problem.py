"""A small regression, and what one plain PyTorch process makes of it."""

import json
import os
from pathlib import Path

import lightning
import torch
from torch import nn

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def columns(rows):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(rows, 3, generator=generator)
    return {"id": torch.arange(rows), "x": x, "y": x @ torch.tensor([1.0, -2.0, 0.5]) + 0.3}


def frame(spark, rows):
    """Partitions of very unequal size, two of them empty, in the order of ``id``."""
    data = list(zip(*(values.tolist() for values in columns(rows).values()), strict=True))
    parts = [[], data[:1], data[1:-2], [], data[-2:]]
    records = spark.sparkContext.parallelize(parts, len(parts)).flatMap(list)
    return spark.createDataFrame(records, "id long, x array<double>, y double")


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def make_optimizer(network, rate=0.05):
    return torch.optim.SGD(network.parameters(), lr=rate, momentum=0.9)


def loss_of(network, batch):
    return nn.functional.mse_loss(network(batch["x"]).squeeze(1), batch["y"])


def take(data, rows):
    return {name: values[rows] for name, values in data.items()}


def alone(data, batches):
    """The network after one step on each list of rows."""
    network = make_network()
    optimizer = make_optimizer(network)
    for rows in batches:
        optimizer.zero_grad()
        loss_of(network, take(data, rows)).backward()
        optimizer.step()
    return network


def in_order(rows, batch_size, epochs):
    return list(torch.as_tensor(rows).split(batch_size)) * epochs


def assert_same_weights(network, expected):
    weights = network if isinstance(network, dict) else network.state_dict()
    torch.testing.assert_close(weights, expected.state_dict(), atol=1e-5, rtol=0)


class Regression(lightning.LightningModule):
    """With ``notes``, each rank lists there the rows that it trains on."""

    def __init__(self, notes=None, rate=0.05):
        super().__init__()
        self.network, self.notes, self.rate = make_network(), notes, rate

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        if self.notes and not self.trainer.strategy.is_filler:
            note = {"epoch": self.current_epoch, "step": self.global_step, "rank": self.global_rank}
            with open(Path(self.notes) / f"{os.getpid()}.jsonl", "a") as file:
                print(json.dumps(note | {"rows": batch["id"].tolist()}), file=file)
        return loss_of(self.network, batch)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.network, batch), sync_dist=True)

    def configure_optimizers(self):
        return make_optimizer(self.network, self.rate)


def read_notes(folder):
    notes = [json.loads(line) for file in Path(folder).glob("*.jsonl") for line in file.read_text().splitlines()]
    return sorted(notes, key=lambda note: (note["step"], note["rank"]))
