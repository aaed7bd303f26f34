"""A plain PyTorch loop that runs unchanged under every strategy, and resumes where it stopped.

python examples/plain_loop.py --strategy fsdp --devices 2
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankwise

GLOBAL_BATCH = 48


def spirals(rows: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(3, (rows,), generator=generator)
    radius = torch.rand(rows, generator=generator)
    angle = 2 * torch.pi * arm / 3 + 4 * radius + 0.15 * torch.randn(rows, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))


def accuracy(strategy: rankwise.Strategy, model: nn.Module, loader: DataLoader) -> float:
    right = seen = 0
    with torch.no_grad():
        for points, arm in strategy.shard(loader, train=False):
            guess = model(points).argmax(dim=1)
            if not strategy.is_filler:
                right, seen = right + (guess == arm).sum().item(), seen + len(arm)
    return strategy.reduce(right, "sum") / strategy.reduce(seen, "sum")


def train(strategy: rankwise.Strategy, epochs: int, checkpoint: Path) -> None:
    torch.manual_seed(0)
    model, optimizer = strategy.setup(make_model, lambda model: torch.optim.AdamW(model.parameters(), lr=0.01))
    batch_size = GLOBAL_BATCH // strategy.data_replica[1]
    batches = strategy.shard(DataLoader(spirals(960, seed=1), batch_size, shuffle=True))
    held_out = DataLoader(spirals(301, seed=2), batch_size)
    done = strategy.load(checkpoint, model=model, optimizer=optimizer)["epochs_done"] if checkpoint.exists() else 0

    for epoch in range(done, epochs):
        for points, arm in batches:
            strategy.backward(nn.functional.cross_entropy(model(points), arm))
            strategy.step(optimizer, clip_norm=1.0)
            if strategy.should_stop:  # SIGTERM, or SLURM's notice: the next run goes on from this batch
                strategy.save(checkpoint, model=model, optimizer=optimizer, epochs_done=epoch)
                return
        rankwise.rank_zero_info("epoch %d: held-out accuracy %.3f", epoch + 1, accuracy(strategy, model, held_out))
        strategy.save(checkpoint, model=model, optimizer=optimizer, epochs_done=epoch + 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/plain_loop.ckpt"))
    args = parser.parse_args()
    rankwise.connect(strategy=args.strategy, devices=args.devices).launch(train, args.epochs, args.checkpoint)
