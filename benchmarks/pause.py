"""How long training stands still for a save of 100 M parameters on two ranks: ``pause.py ROUNDS OUT``."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from torch.utils.data import DataLoader

import rankwise
from benchmarks.checkpoints import WIDTH, Model
from benchmarks.contenders import QUIET
from benchmarks.running import Samples
from rankwise.checkpoints import storage, wait_for_saves

_SHARDED = "rankwise, sharded"


def time_saves(job: rankwise.Strategy, rounds: int) -> Samples:
    """Three Trainers take one step on the same model, then save in turn, from inside the last one's fit."""
    model, data = Model(100), DataLoader(torch.randn(64, WIDTH), batch_size=2)
    flags = QUIET | {"strategy": "ddp", "accelerator": "cpu", "devices": job.world_size, "max_steps": 1}
    trainers = {"Lightning": lightning.Trainer(**flags), "rankwise, single": rankwise.Trainer(**flags)}
    samples: Samples = {column: {name: [] for name in (*trainers, _SHARDED)} for column in ("pause", "until written")}
    path = Path("timed.ckpt")

    class TimeSaves(lightning.Callback):
        def on_train_batch_end(self, *_: Any) -> None:
            for _round in range(rounds):
                for name, trainer in trainers.items():
                    job.barrier()
                    start = time.perf_counter()
                    trainer.save_checkpoint(path, weights_only=False)
                    pause = time.perf_counter() - start
                    wait_for_saves(trainers[_SHARDED].strategy)
                    slowest = job.reduce((pause, time.perf_counter() - start), "max")
                    for column, seconds in zip(samples.values(), slowest, strict=True):
                        column[name].append(seconds)
                    if job.is_rank_zero:
                        storage.remove(path)  # so that its unwritten pages do not slow the next

    trainers[_SHARDED] = rankwise.Trainer(**flags, checkpoint_format="sharded", callbacks=[TimeSaves()])
    for trainer in trainers.values():
        trainer.fit(model, data)
    return samples


if __name__ == "__main__":
    job = rankwise.connect(accelerator="cpu", devices=2, launcher="spawn")
    Path(sys.argv[2]).write_text(json.dumps(job.launch(time_saves, int(sys.argv[1]))))
