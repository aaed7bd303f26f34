"""Contrastive learning with in-batch negatives, under ddp2.

Two towers learn to match two noisy views of the same item. Every other item of the batch is a negative, so the loss
needs the whole batch in one place. Under ddp2 each device embeds some of the node's rows, and ``training_step_end``
gets them all. The result is that of one process with the same batch.

    python examples/contrastive.py --devices 2

On several nodes, start it on each with MASTER_ADDR, MASTER_PORT and NODE_RANK set, and pass --nodes.
"""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import rankwise

FEATURES = 32


def paired_views(items):
    """Two different random projections of each item, with noise."""
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(items, 8, generator=generator)
    views = latent @ torch.randn(2, 8, FEATURES, generator=generator)
    return views + 0.3 * torch.randn(views.shape, generator=generator)


def tower():
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.GELU(), nn.Linear(64, 16))


class Matcher(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.left, self.right = tower(), tower()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def training_step(self, batch):
        """Runs on this device's rows."""
        return {"left": functional.normalize(self.left(batch[0])), "right": functional.normalize(self.right(batch[1]))}

    validation_step = training_step

    def similarities(self, embedded):
        return embedded["left"] @ embedded["right"].T * self.log_scale.exp()

    def training_step_end(self, embedded):
        """Runs on the rows of the whole node, with gradients flowing back to each device."""
        logits = self.similarities(embedded)
        partners = torch.arange(len(logits), device=self.device)
        loss = (functional.cross_entropy(logits, partners) + functional.cross_entropy(logits.T, partners)) / 2
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step_end(self, embedded):
        logits = self.similarities(embedded)
        found = logits.argmax(1) == torch.arange(len(logits), device=self.device)
        self.log("recall", found.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", default="auto", help="devices on each node")
    parser.add_argument("--nodes", type=int, help="by default, what the cluster says")
    parser.add_argument("--batch-size", type=int, default=64, help="rows a node, whatever its number of devices")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    pl.seed_everything(0)
    views = paired_views(1280)
    training = DataLoader(TensorDataset(*views[:, :1024]), arguments.batch_size, shuffle=True)
    validation = DataLoader(TensorDataset(*views[:, 1024:]), arguments.batch_size)
    trainer = rankwise.Trainer(
        strategy="ddp2",
        devices=arguments.devices,
        num_nodes=arguments.nodes,
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Matcher(), training, validation)
    trainer.print(f"Recall among {arguments.batch_size} candidates: {trainer.callback_metrics['recall']:.3f}")


if __name__ == "__main__":
    main()
