"""How far saving, loading and handing the model back raise each rank's peak memory (Linux).

python benchmarks/checkpoints.py --millions 10 100 --strategies fsdp deepspeed_stage_3 ddp
"""

import argparse
import ctypes
import gc
import os
import re
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn

import rankwise
from rankwise.checkpoints import wait_for_saves

WIDTH = 1024


class Model(pl.LightningModule):
    def __init__(self, millions):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(round(millions * 1e6 / WIDTH**2))))

    def forward(self, batch):
        return self.layers(batch).square().mean()

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def peak_of(action):
    """The resident memory before ``action``, and the most that it added."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # freed memory that the allocator keeps would hide the growth
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's high-water mark
    before = resident_megabytes("VmRSS")
    action()
    return before, resident_megabytes("VmHWM") - before


def measure_memory(strategy, millions, path):
    model, optimizer = strategy.setup(lambda: Model(millions), Model.configure_optimizers)
    strategy.backward(model(torch.randn(2, WIDTH)))
    strategy.step(optimizer)

    def save(**items):
        strategy.save(path, **items)
        wait_for_saves(strategy)

    save()  # pays for the imports
    held, saving = peak_of(lambda: save(model=model, optimizer=optimizer))
    _, loading = peak_of(lambda: strategy.load(path, model=model, optimizer=optimizer))
    _, ending = peak_of(strategy.detach)
    return strategy.gather_objects((held, saving, loading, ending))


def report_memory(arguments, folder):
    print("| parameters | strategy | format | held, MB | saving adds | loading adds | the end adds |")
    print("|---|---|---|---|---|---|---|")
    for millions in arguments.millions:
        for name in arguments.strategies:
            for kind in ("single", "sharded"):
                job = rankwise.connect(
                    strategy=name,
                    accelerator="cpu",
                    devices=arguments.devices,
                    launcher="spawn",
                    checkpoint_format=kind,
                )
                ranks = job.launch(measure_memory, millions, os.path.join(folder, "memory.ckpt"))
                cells = (" / ".join(str(round(value)) for value in column) for column in zip(*ranks, strict=True))
                print(f"| {millions:g} M | {name} | {kind} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=float, nargs="+", default=[10, 100], help="millions of parameters")
    parser.add_argument("--strategies", nargs="+", default=["fsdp", "deepspeed_stage_3", "ddp"])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--folder", help="the storage to measure; by default the temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        report_memory(arguments, folder)


if __name__ == "__main__":
    main()
