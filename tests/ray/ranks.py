"""Plain functions for ranks. They import no Lightning, so their workers start sooner."""

import os
import signal
from pathlib import Path

import torch

from tests.ray import problem


def train(strategy, pause_at=None):
    """Resumes from, and saves to, a relative path. Returns the weights."""
    model, optimizer = strategy.setup(problem.Net, problem.make_optimizer)
    items = {"model": model, "optimizer": optimizer, "scheduler": problem.make_scheduler(optimizer)}
    loader = strategy.shard(problem.train_loader(problem.GLOBAL_BATCH // strategy.world_size))
    step = (strategy.resume("last.ckpt", **items) or {"step": 0})["step"]
    while step < problem.STEPS and not strategy.should_stop:
        for batch in loader:
            if strategy.rank == 0:
                problem.note("steps", step, strategy.world_size)
            if step == pause_at and not Path("go").exists():
                problem.note(f"paused-{strategy.rank}", os.getpid())
                problem.wait_for(Path("go").exists)
            strategy.backward(problem.loss_of(model, batch))
            strategy.step(optimizer)
            items["scheduler"].step()
            step += 1
            if step % 3 == 0 or strategy.should_stop:
                strategy.save("last.ckpt", **items, step=step)
            if strategy.should_stop:
                break
    return model.state_dict()


def raise_on_last_rank(strategy):
    problem.note("started", os.getpid())
    strategy.barrier()
    if strategy.rank == strategy.world_size - 1:
        raise ZeroDivisionError("a bad batch")
    strategy.barrier()


def die_on_last_rank(strategy):
    problem.note("started", os.getpid())
    strategy.barrier()
    if strategy.rank == strategy.world_size - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    strategy.barrier()


def own_gpu(strategy):
    import ray

    card = str(torch.cuda.get_device_properties(torch.ones(1, device="cuda").device).uuid)
    return strategy.gather_objects((str(ray.get_gpu_ids()[0]), card, strategy.device.index, strategy.local_rank))
