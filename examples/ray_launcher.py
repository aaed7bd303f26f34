"""Train on a Ray cluster from a script, and go on if a node is lost.

python examples/ray_launcher.py --strategy fsdp --num-nodes 2 --devices 2 --folder /mnt/shared/spirals

It uses the cluster that RAY_ADDRESS names or that runs on this machine, and otherwise starts one here.
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankwise


def spirals(rows: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(3, (rows,), generator=generator)
    radius = torch.rand(rows, generator=generator)
    angle = 2 * torch.pi * arm / 3 + 4 * radius + 0.15 * torch.randn(rows, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))

    # The ranks call these two, so the data never passes through the driver.
    def train_dataloader(self) -> DataLoader:
        return DataLoader(spirals(1920, seed=0), batch_size=48, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(spirals(501, seed=1), batch_size=128)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--num-nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1, help="ranks on each node")
    parser.add_argument("--folder", default="spirals", help="for checkpoints; every node must see it")
    options = parser.parse_args()

    lightning.seed_everything(0)
    trainer = rankwise.Trainer(
        launcher="ray",
        strategy=options.strategy,
        num_nodes=options.num_nodes,
        devices=options.devices,
        min_nodes=1,
        max_restarts=3,
        global_batch_size=48,  # the result is then the same with any number of nodes
        max_epochs=5,
        default_root_dir=options.folder,
        callbacks=[ModelCheckpoint(options.folder, every_n_train_steps=20)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier())
    print(f"validation accuracy {trainer.callback_metrics['accuracy']:.3f}")
    print(f"saved in {trainer.checkpoint_callback.best_model_path}")


if __name__ == "__main__":
    main()
