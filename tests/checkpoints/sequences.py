"""Seeded sequences of saves, kills, full disks, preemptions, damage and restarts, through the real code in one process.

    python -m tests.checkpoints.sequences 1000 [FIRST_SEED]

Every attempt must resume from the newest save that finished, and the last must end with the unbroken run's weights.
Which saves finished is read from storage with torch alone.
"""

import gc
import io
import logging
import os
import pickle
import random
import re
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, lru_cache
from unittest import mock

import fsspec
import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors import callback_connector
from torch.utils.data import DataLoader

import rankwise
from rankwise.checkpoints import wait_for_saves
from rankwise.health import preemption
from tests.checkpoints.faulty_storage import Faults, ObjectStore
from tests.flags import SILENT
from tests.tasks import Line

STEPS = 6
ROWS = torch.sin(torch.arange(32.0) ** 1.5).view(8, 4)


@cache
def unbroken():
    """The weights after each step, in plain PyTorch."""
    model = Line(4)
    optimizer, weights = model.configure_optimizers(), [model.weight.detach().clone()]
    for rows in (ROWS.split(2) * 2)[:STEPS]:
        model(rows).backward()
        optimizer.step()
        optimizer.zero_grad()
        weights.append(model.weight.detach().clone())
    return weights


@lru_cache(maxsize=32)
def unpickled(content):
    return torch.load(io.BytesIO(content), weights_only=False)


@dataclass
class Attempt:
    job: "Job"
    checkpoint_format: str
    faults: Faults
    signal_at: int | None
    started_at: int | None = None
    confirmed: int = 0
    """The last step of which the program was told that it is saved."""
    weight: torch.Tensor | None = None

    def after_step(self, step):
        if step == self.signal_at:
            signal.raise_signal(signal.SIGTERM)

    def confirm(self, step):
        if not self.faults.killed:
            self.confirmed = step

    def run(self):
        flags = {"accelerator": "cpu", "devices": 1, "checkpoint_format": self.checkpoint_format}
        if self.job.loop == "plain":
            rankwise.connect(**flags).launch(self._plain_loop)
            return
        saver = ModelCheckpoint(self.job.folder, every_n_train_steps=self.job.every, **NAMING[self.job.naming])
        trainer = rankwise.Trainer(
            max_steps=STEPS, default_root_dir=self.job.folder, callbacks=[Events(self), saver], **SILENT, **flags
        )
        trainer.fit(model := Line(4), DataLoader(ROWS, 2))
        self.started_at = STEPS if self.started_at is None else self.started_at
        self.weight = model.weight.detach()

    def _plain_loop(self, strategy):
        job = self.job
        model, optimizer = strategy.setup(lambda: Line(4), Line.configure_optimizers)
        items, batches = {"model": model, "optimizer": optimizer}, strategy.shard(DataLoader(ROWS, 2))
        numbered = [name for name in job.names() if re.fullmatch(r"\d\.ckpt", name)]
        resumed = strategy.resume(f"{job.folder}/{max(numbered, default='last.ckpt')}", **items)
        step = self.started_at = resumed["global_step"] if resumed else 0
        while step < STEPS:
            for rows in batches:
                strategy.backward(model(rows))
                self.after_step(step := step + 1)
                strategy.step(optimizer)
                if step % job.every == 0 or strategy.should_stop:
                    name = "last" if job.naming == "one name" else step
                    strategy.save(f"{job.folder}/{name}.ckpt", global_step=step, **items)
                    if self.checkpoint_format == "single" or job.waits:
                        wait_for_saves(strategy)
                        self.confirm(step)
                if strategy.should_stop:
                    return
                if step == STEPS:
                    break
        self.weight = model.module.weight.detach()


NAMING = {
    "one name": {"filename": "only", "enable_version_counter": False},
    "keep all": {"save_top_k": -1},
    "keep one": {},
    "keep one and last": {"save_last": True},
}


class Events(pl.Callback):
    def __init__(self, attempt):
        self.attempt = attempt

    def on_train_start(self, trainer, _):
        self.attempt.started_at = trainer.global_step

    def on_train_batch_end(self, trainer, *_):
        if self.attempt.job.waits:
            wait_for_saves(trainer.strategy)
        self.attempt.after_step(trainer.global_step)


@dataclass
class Job:
    folder: str
    loop: str
    naming: str
    every: int
    waits: bool
    history: list = field(default_factory=list)

    def __post_init__(self):
        self.fs, self.path = fsspec.url_to_fs(self.folder)

    def names(self):
        listed = self.fs.ls(self.path, detail=False) if self.fs.exists(self.path) else []
        return [name.rpartition("/")[2] for name in listed if not name.rpartition("/")[2].startswith(".")]

    def whole(self):
        """The step of each checkpoint in storage that has the right weights, and the file that holds those."""
        found = []
        for path in (f"{self.path}/{name}" for name in self.names()):
            if self.fs.isfile(path):
                checkpoint = unpickled(self.fs.cat_file(path))
                step, weight, file = checkpoint["global_step"], checkpoint["state_dict"]["weight"], path
            elif self.fs.exists(f"{path}/.metadata"):
                index = pickle.loads(self.fs.cat_file(f"{path}/.metadata")).storage_data
                parts = {
                    place.fqn: self.fs.cat_file(file := f"{path}/{at.relative_path}", at.offset, at.offset + at.length)
                    for place, at in index.items()
                }
                outline, weight = (unpickled(parts[key]) for key in ("checkpoint", "state_dict.weight"))
                step = unpickled(outline.numpy().tobytes())["global_step"]
            else:
                continue
            if torch.equal(weight, unbroken()[step]):
                found.append((step, file))
        return sorted(found)

    def damage(self, step, file):
        content = bytearray(self.fs.cat_file(file))
        content[content.index(unbroken()[step].numpy().tobytes())] ^= 1
        self.fs.pipe_file(file, bytes(content))


def run_sequence(seed):
    """Raises AssertionError unless the invariants hold. Returns what happened, in counts."""
    dice = random.Random(seed)
    loop = "Trainer" if seed % 8 == 0 else "plain"  # a Trainer takes several times as long to start
    naming = dice.choice(list(NAMING) if loop == "Trainer" else ["one name", "keep all"])
    place = dice.choice(["local folder", "object store"])
    formats = dice.choice([["single"], ["sharded"], ["sharded"], ["single", "sharded"]])
    with tempfile.TemporaryDirectory() as local, mock.patch.object(ObjectStore, "objects", {}):
        folder = f"{local if place == 'local folder' else 'objects://bucket'}/run [a,b]*"
        job = Job(folder, loop, naming, every=dice.choice([1, 2, 3]), waits=dice.random() < 0.5)
        seen = Counter([loop, place])
        try:
            _run_attempts(job, dice, formats, seen)
        except BaseException as error:
            raise AssertionError(f"seed {seed}: {job}") from error
    return seen


def _run_attempts(job, dice, formats, seen):
    whole, faulty = [], dice.randint(1, 4)
    for number in range(faulty + 1):
        checkpoint_format = dice.choice(formats)
        if job.folder.startswith("objects") and len(formats) > 1:  # there a directory cannot replace a file
            checkpoint_format = "single" if number else "sharded"
        changes = (12 if checkpoint_format == "single" else 35) * dice.randint(1, 4)
        first_full = dice.randrange(changes)
        plan = {
            "kill": dice.randrange(changes) if dice.random() < 0.7 else None,
            "full": range(first_full, first_full + dice.choice([0, 0, 0, 1, 3, 1000])),
            "signal": dice.choice([None, dice.randint(1, STEPS - 1)]),
        }
        if number == faulty:
            plan = {"kill": None, "full": (), "signal": None}
        job.history.append((checkpoint_format, plan))
        newest = whole[-1][0] if whole else 0
        attempt = Attempt(job, checkpoint_format, Faults(plan["kill"], plan["full"]), plan["signal"])
        ending = _ending_of(attempt, number)
        seen.update([ending, "attempts"])
        assert attempt.started_at in (newest, *([None] if ending == "kills" else [])), (attempt.started_at, whole)
        whole = job.whole()
        kept = max(newest, attempt.confirmed, attempt.signal_at if ending == "preemptions" else 0)
        assert (whole[-1][0] if whole else 0) >= kept, (whole, kept)
        if ending == "ends":
            assert torch.equal(attempt.weight, unbroken()[STEPS])
            return
        if len(whole) > 1 and dice.random() < 0.4:
            job.damage(*whole.pop())
            job.history.append("damage")
            seen["damaged files"] += 1
    raise AssertionError(f"the attempt without faults counted among the {ending}")


def _ending_of(attempt, number):
    environment = {"SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": str(number)}
    try:
        with mock.patch.dict(os.environ, environment), attempt.faults.injected(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            attempt.run()
        ending = "ends"
    except rankwise.Preempted:
        ending = "preemptions"
    except Exception as error:
        is_full = isinstance(error, rankwise.CheckpointError) and "No space left" in str(error)
        if not (attempt.faults.killed or (attempt.faults.was_full and is_full)):
            raise
        ending = "full disks"
    finally:
        preemption._unheard.clear()  # a real restart is a new process
    return "kills" if attempt.faults.killed else ending


def run_sequences(count, first=0):
    logging.disable(logging.ERROR)
    try:
        # Lightning's search of the installed packages would take longer than the rest of a fit.
        with mock.patch.object(callback_connector, "_load_external_callbacks", return_value=[]):
            return sum(map(run_sequence, range(first, first + count)), Counter())
    finally:
        logging.disable(logging.NOTSET)


if __name__ == "__main__":
    gc.freeze()  # or each collection walks through all of torch
    counts = run_sequences(*map(int, sys.argv[1:]))
    print(f"{sys.argv[1]} sequences hold:", ", ".join(f"{name} {count}" for name, count in sorted(counts.items())))
    print(f"That took {time.process_time():.0f} s of CPU time.")
