"""Real SIGKILLs at random moments, under each engine, for both loops and both formats.

    python -m tests.checkpoints.kills [KILLS_EACH [ENGINE ...]]

Two ranks save after every step. One is killed, then the other, and the job is started again as SLURM would. Every
attempt must start from the newest whole checkpoint in the folder, and the last must end with one plain process's state.
"""

import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import lightning.pytorch as pl
import psutil
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.checkpoints.problem import Module, assert_state_after, loader, make_optimizer, make_scheduler
from tests.checkpoints.runs import FORMATS, connect, contents, trainer

ENGINES = ("ddp", "fsdp", "deepspeed_stage_3", "ddp_sharded")
_PATIENCE_SECONDS = 120


def report_start(rank, step):
    Path(f"rank{rank}.new").write_text(f"{os.getpid()} {step}")
    os.replace(f"rank{rank}.new", f"rank{rank}.start")


class ReportsItsStart(pl.Callback):
    def on_train_start(self, trainer, _):
        report_start(trainer.global_rank, trainer.global_step)


def plain_loop(strategy, steps):
    model, optimizer = strategy.setup(Module, make_optimizer)
    items = {"model": model, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}
    batches = strategy.shard(loader(2))
    step = (strategy.resume("run/last.ckpt", **items) or {"global_step": 0})["global_step"]
    report_start(strategy.rank, step)
    while step < steps:
        for batch in itertools.islice(batches, steps - step):
            strategy.backward(model(*batch))
            strategy.step(optimizer)
            items["scheduler"].step()
            strategy.save("run/last.ckpt", global_step=(step := step + 1), **items)


def attempt(engine, loop, checkpoint_format, requeues, steps):
    os.setsid()
    os.environ.update(SLURM_JOB_ID="1", SLURM_RESTART_COUNT=str(requeues))
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(log, stream)
    if loop == "plain":
        connect(engine, 2, checkpoint_format, launcher="fork").launch(plain_loop, steps)
    else:
        callbacks = [ReportsItsStart(), ModelCheckpoint("run", every_n_train_steps=1)]
        flags = {"max_steps": steps, "callbacks": callbacks, "enable_checkpointing": True, "launcher": "fork"}
        trainer(engine, 2, checkpoint_format, **flags).fit(Module(), loader(2))


def newest():
    """Whatever has a checkpoint's name must load."""
    saved = [contents(path) for path in Path().glob("run/*.ckpt")]
    return max(saved, key=lambda each: each["global_step"], default={"global_step": 0})


def run_attempt(arguments, dice=None):
    """Returns the step that it started from."""
    for file in Path().glob("rank*.start"):
        file.unlink()
    (job := get_context("fork").Process(target=attempt, args=arguments)).start()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        while len(starts := sorted(Path().glob("rank*.start"))) < 2:
            assert time.monotonic() < deadline and job.is_alive(), Path("log").read_text()
            time.sleep(0.005)
        pids, steps = zip(*(map(int, file.read_text().split()) for file in starts), strict=True)
        if dice is None:
            job.join(_PATIENCE_SECONDS)
            assert job.exitcode == 0, Path("log").read_text()
        else:
            ranks = [psutil.Process(pid) for pid in pids]
            seen = set(Path().glob("run/.rankwise-*"))
            for _ in range(dice.choice([2, 3])):  # so that a save has finished, however slow the machine is
                while (present := set(Path().glob("run/.rankwise-*"))) <= seen:
                    assert time.monotonic() < deadline and job.is_alive(), Path("log").read_text()
                    time.sleep(0.001)
                seen |= present
            time.sleep(dice.uniform(0, dice.choice([0.002, 0.02, 0.1])))
            dice.choice(ranks).kill()
            time.sleep(dice.choice([0, 0.05]))  # the other may still finish a save
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.join()
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            while (rank := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                rank.kill()
                time.sleep(0.005)
    assert steps[0] == steps[1]
    return steps[0]


def run_job(engine, loop, checkpoint_format, kills):
    dice, starts, interrupted = random.Random(f"{engine} {loop} {checkpoint_format}"), [], 0
    for requeues in range(kills + 1):
        expected, is_last = newest()["global_step"], requeues == kills
        steps = expected + 2 if is_last else 10**6
        starts.append(run_attempt((engine, loop, checkpoint_format, requeues, steps), None if is_last else dice))
        assert starts[-1] == expected, (starts, expected, Path("log").read_text())
        interrupted += any(Path().rglob(".rankwise-*"))
    assert_state_after(newest(), steps)
    assert not list(Path().rglob(".rankwise-*")), "a killed save's files are still there"
    print(f"{engine} {loop} {checkpoint_format}: started at {starts}, {interrupted} of {kills} kills inside a save")


def main(kills=2, *engines):
    torch.set_num_threads(1)  # so that forking is safe
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    import rankwise.checkpoints.background  # noqa: F401  (the forks then need not)

    for engine, loop, checkpoint_format in itertools.product(engines or ENGINES, ("Trainer", "plain"), FORMATS):
        if engine.startswith("deepspeed"):
            import tests.warm_deepspeed  # noqa: F401
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            run_job(engine, loop, checkpoint_format, int(kills))
            sys.stdout.flush()
            os.chdir("/")


if __name__ == "__main__":
    main(*sys.argv[1:])
