"""A whole training script, for launch time and memory: ``script.py LIBRARY LAYERS FLAGS_AS_JSON OUT``.

It imports only the library under test.
"""

import json
import resource
import sys
import time
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader


class Task(lightning.LightningModule):
    def __init__(self, layers: int, out: str) -> None:
        super().__init__()
        self.layers, self.out = layers, out
        self.model: torch.nn.Module | None = None

    def configure_model(self) -> None:
        if self.model is None:
            self.model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(self.layers)))

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        if index == 0:
            self.first_step = time.time()
        return self.model(batch).square().mean()

    def test_step(self, batch: torch.Tensor) -> None:
        self.log("loss", self.model(batch).square().mean(), sync_dist=True)

    def on_train_end(self) -> None:
        peak = self.all_gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss).max().item()
        if self.global_rank == 0:
            Path(self.out).write_text(json.dumps({"first_step": self.first_step, "peak_mib": peak / 1024}))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main(library: str, layers: str, flags: str, out: str) -> None:
    if library == "rankwise":
        from rankwise import Trainer
    else:
        from lightning import Trainer
    options = json.loads(flags)
    trainer, is_spawned = Trainer(accelerator="cpu", **options), options["strategy"] == "ddp_spawn"
    task, loader = Task(int(layers), out), DataLoader(torch.randn(256, 1024), 16)
    if is_spawned:
        task.configure_model()  # stock Lightning brings back only the weights that the caller has
    trainer.fit(task, loader)
    if is_spawned:
        trainer.test(task, loader)


if __name__ == "__main__":
    main(*sys.argv[1:])
