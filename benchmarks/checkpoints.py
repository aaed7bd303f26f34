"""What a checkpoint costs: the pause in training, and each rank's peak memory (Linux).

python benchmarks/checkpoints.py pause
python benchmarks/checkpoints.py memory --millions 10 100 --strategies fsdp ddp
"""

import argparse
import ctypes
import gc
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn

import rankwise
from rankwise.checkpoints import storage, wait_for_saves

WIDTH = 1024
ONE_STEP = {
    "accelerator": "cpu",
    "max_steps": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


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


def time_saves(job, millions, rounds, folder):
    """Three Trainers take one step on the same model, then save in turn, from inside the last one's fit."""
    model, data = Model(millions), torch.utils.data.DataLoader(torch.randn(64, WIDTH), batch_size=2)
    flags = ONE_STEP | {"strategy": "ddp", "devices": job.world_size}
    trainers = {"Lightning": pl.Trainer(**flags), "single": rankwise.Trainer(**flags)}
    times = {name: [] for name in (*trainers, "sharded")}

    class TimeSaves(pl.Callback):
        def on_train_batch_end(self, *_):
            for _ in range(rounds):
                for name, trainer in trainers.items():
                    path = Path(folder, f"{name}.ckpt")
                    job.barrier()
                    start = time.perf_counter()
                    trainer.save_checkpoint(path, weights_only=False)
                    pause = time.perf_counter() - start
                    wait_for_saves(trainers["sharded"].strategy)
                    times[name].append(job.reduce((pause, time.perf_counter() - start), "max"))
                    if job.is_rank_zero:
                        storage.remove(path)  # so that its unwritten pages do not slow the next

    trainers["sharded"] = rankwise.Trainer(**flags, checkpoint_format="sharded", callbacks=[TimeSaves()])
    for trainer in trainers.values():
        trainer.fit(model, data)
    return times


def report_pause(arguments, folder):
    job = rankwise.connect(accelerator="cpu", devices=arguments.devices, launcher="spawn")
    for millions in arguments.millions or [100]:
        times = job.launch(time_saves, millions, arguments.rounds, folder)
        stock = statistics.median(pause for pause, _ in times["Lightning"])
        print(f"\n{millions:g} M parameters\n| save | pause, s | range | x Lightning | until written, s |")
        print("|---|---|---|---|---|")
        for name, rounds in times.items():
            pauses, totals = zip(*rounds, strict=True)
            pause = statistics.median(pauses)
            spread = f"{min(pauses):.2f} to {max(pauses):.2f}"
            print(f"| {name} | {pause:.2f} | {spread} | {pause / stock:.2f} | {statistics.median(totals):.2f} |")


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
    return strategy.gather_objects((held, saving, loading))


def report_memory(arguments, folder):
    print("| parameters | strategy | format | held, MB | saving adds | loading adds |\n|---|---|---|---|---|---|")
    for millions in arguments.millions or [10, 100]:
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
                cells = (" / ".join(f"{value:.0f}" for value in column) for column in zip(*ranks, strict=True))
                print(f"| {millions:g} M | {name} | {kind} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["pause", "memory"])
    parser.add_argument("--millions", type=float, nargs="+", help="model sizes, in millions of parameters")
    parser.add_argument("--strategies", nargs="+", default=["fsdp", "ddp"], help="for memory")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="for pause")
    parser.add_argument("--folder", help="the storage to measure; by default the temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        (report_pause if arguments.what == "pause" else report_memory)(arguments, folder)


if __name__ == "__main__":
    main()
