"""A restarted job goes on from its own newest checkpoint, and no other job does."""

import shutil
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import rankwise
from rankwise.checkpoints import lineage
from rankwise.clusters import Layout, Topology
from rankwise.health.preemption import Preempted
from tests.clusters.job import (
    BATCH,
    EVERY_ROW,
    ROWS,
    TWO_RANKS,
    Event,
    Model,
    assert_bit_equal,
    elsewhere,
    fit,
    make_trainer,
    note,
    noted,
    rows,
    trained_rows,
    weights,
)
from tests.health.scheduler import Scheduler


@pytest.fixture
def scheduler(tmp_path, monkeypatch):
    scheduler = Scheduler(tmp_path, monkeypatch)
    scheduler.start(job=41)
    return scheduler


def preempted(*args, **kwargs):
    with pytest.raises(Preempted):
        fit(*args, **kwargs)


def rows_trained_by(*args, **kwargs):
    before = len(trained_rows())
    fit(*args, **kwargs)
    return len(trained_rows()) - before


@pytest.mark.parametrize(
    ("event", "flags"),
    [
        ({"call": 7, "rank": 1}, TWO_RANKS),
        ({"call": 3, "rank": 1}, TWO_RANKS | {"strategy": "deepspeed_stage_3"}),
        ({"call": 4}, {"accumulate_grad_batches": 3}),
        ({"call": 10}, {"validate": True}),
        ({"call": 10}, {"max_epochs": None, "max_steps": 20}),
        ({"call": 20}, {}),
        ({"call": 2, "hook": "on_validation_batch_start"}, {"validate": True, "val_check_interval": 4}),
        ({"call": 1, "hook": "on_validation_epoch_end"}, {"validate": True}),
        ({"call": 1, "hook": "on_fit_start"}, {}),
    ],
    ids=[
        "ddp",
        "zero3",
        "accumulating",
        "epoch end",
        "max_steps",
        "last step",
        "validation",
        "validation end",
        "set-up",
    ],
)
def test_a_requeued_job_is_bit_equal_to_an_unbroken_one(scheduler, event, flags):
    elsewhere(fit, **flags)
    preempted(Event("SIGUSR1", **event), **flags)
    scheduler.start(job=41, requeues=1)
    fit(seed=1, **flags)
    assert (trained_rows(), scheduler.calls) == (EVERY_ROW, ["requeue 41"])
    assert_bit_equal(weights(), weights("unbroken"))


def test_a_validation_that_is_due_is_left_to_the_resumed_run(scheduler):
    flags = {"validate": True, "val_check_interval": 4}
    elsewhere(fit, **flags)
    preempted(Event("SIGUSR1", 4), **flags)
    assert noted("evaluated") == []
    scheduler.start(job=41, requeues=1)
    fit(**flags)
    assert noted("evaluated") == noted("evaluated", "unbroken")
    assert_bit_equal(weights(), weights("unbroken"))


def test_twice_requeued_with_another_world_size(scheduler):
    preempted(Event("SIGUSR1", 2), **TWO_RANKS)
    scheduler.start(job=41, requeues=1)
    preempted(Event("SIGUSR1", 4))
    scheduler.start(job=41, requeues=2)
    fit(**TWO_RANKS)
    assert trained_rows() == EVERY_ROW
    assert len(list(Path().glob("preempted-*"))) == 1


@pytest.mark.parametrize(("job", "requeues"), [(41, 0), (42, 0), (42, 1)], ids=["same allocation", "new", "requeued"])
def test_an_unrelated_run_starts_afresh(scheduler, job, requeues):
    preempted(Event("SIGTERM"))
    shutil.copy(next(Path().glob("preempted-*")), "hpc_ckpt_1.ckpt")  # which stock Lightning would pick up
    scheduler.start(job, requeues, SLURM_NTASKS=1)
    assert rows_trained_by() == len(EVERY_ROW)


def test_another_command_of_the_same_job_starts_afresh(scheduler, monkeypatch):
    preempted(Event("SIGTERM"))
    scheduler.start(job=41, requeues=1)
    monkeypatch.setattr("sys.argv", ["train.py", "--lr=2"])
    assert rows_trained_by() == len(EVERY_ROW)


class Crash(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 7:
            raise MemoryError


def test_after_a_crash_the_newest_full_checkpoint_beats_ckpt_path(scheduler):
    elsewhere(fit, max_steps=1).save_checkpoint("start.ckpt")
    only_weights = pl.callbacks.ModelCheckpoint("light", every_n_train_steps=1, save_weights_only=True)
    with pytest.raises(MemoryError):
        fit(Crash(), only_weights, save_every=3, ckpt_path="start.ckpt")
    scheduler.start(job=41, requeues=1)
    assert rows_trained_by(ckpt_path="start.ckpt") == len(EVERY_ROW) - 6 * BATCH


def test_a_checkpoint_that_another_job_has_replaced_is_passed_over(scheduler):
    with pytest.raises(MemoryError):
        fit(Crash(), pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=3, save_top_k=-1))
    scheduler.start(job=42)
    elsewhere(fit).save_checkpoint("saved/epoch=0-step=6.ckpt")
    scheduler.start(job=41, requeues=1)
    with pytest.warns(UserWarning, match="another has replaced it"):
        assert rows_trained_by() == len(EVERY_ROW) - 3 * BATCH


def test_each_fit_of_a_script_resumes_its_own(scheduler):
    fit(max_epochs=1)
    preempted(Event("SIGUSR1", 3))
    scheduler.start(job=41, requeues=1)
    assert rows_trained_by(max_epochs=1) == ROWS  # it had saved nothing
    assert rows_trained_by() == len(EVERY_ROW) - 3 * BATCH


class Trial(Model):
    def __init__(self, search, name="trial"):
        super().__init__()
        self.save_hyperparameters()


def test_resuming_with_other_hyperparameters_names_them(scheduler, recwarn):
    def run_trial(rate, *callbacks):
        make_trainer(*callbacks).fit(Trial({"rate": rate, "depth": 2}), DataLoader(rows(), BATCH, shuffle=True))
        return [str(warning.message) for warning in recwarn if "hyperparameters" in str(warning.message)]

    with pytest.raises(Preempted):
        run_trial(0.1, Event("SIGUSR1"))
    scheduler.start(job=41, requeues=1)
    assert run_trial(0.1) == []
    scheduler.start(job=41, requeues=2)
    (message,) = run_trial(0.3)
    assert "(search.rate was 0.1 and is 0.3)" in message


def test_a_fit_that_stopped_early_stays_stopped(scheduler):
    preempted(Event("stop", 3), Event("SIGUSR1", 3))
    scheduler.start(job=41, requeues=1)
    assert rows_trained_by() == 0


def test_a_folder_that_cannot_be_written_is_a_warning(scheduler):
    Path(".rankwise").touch()
    with pytest.warns(UserWarning, match="may not find its checkpoints"):
        assert rows_trained_by() == len(EVERY_ROW)


def test_under_torchrun_a_new_process_of_the_same_agent_descends():
    def under(agent, **fields):
        return Layout(topology=Topology(), agent=agent, **fields)

    own = lineage.origin(under("a", job_id="slurm-1"))
    earlier = own | {"process": "gone", "agents": ["a", "b"]}
    assert lineage.descends(under("a"), earlier)
    assert lineage.descends(under("b"), earlier)
    assert lineage.descends(under("c", job_id="slurm-1", requeues=1), earlier)
    assert not lineage.descends(under("a", job_id="slurm-1"), own)
    assert not lineage.descends(under("c", job_id="slurm-1", attempt=1), earlier)


def plain_loop(strategy, signal_at=None):
    torch.manual_seed(0)
    model, optimizer = strategy.setup(lambda: Model().layers, lambda model: torch.optim.AdamW(model.parameters()))
    loader = strategy.shard(DataLoader(rows(), BATCH, shuffle=True))
    step = (strategy.resume("last.ckpt", model=model, optimizer=optimizer) or {"step": 0})["step"]
    while step < 10 and not strategy.should_stop:
        for ids, inputs, targets in loader:
            if (step, strategy.rank) == signal_at:
                signal.raise_signal(signal.SIGUSR1)
            strategy.backward((model(inputs) - targets).square().mean())
            strategy.step(optimizer)
            note("rows", strategy.rank, *ids.tolist())
            step += 1
            if strategy.should_stop:
                break
    strategy.save("last.ckpt", model=model, optimizer=optimizer, step=step)


def launch_plain_loop(**arguments):
    rankwise.connect(accelerator="cpu", timeout=60, **TWO_RANKS).launch(plain_loop, **arguments)
    return torch.load("last.ckpt")["state_dict"]


def test_a_plain_loop_saves_is_requeued_and_resumes_only_its_own(scheduler):
    unbroken = elsewhere(launch_plain_loop)
    scheduler.answer("echo *.ckpt >seen")
    with pytest.raises(Preempted):
        launch_plain_loop(signal_at=(2, 1))
    assert (scheduler.calls, Path("seen").read_text()) == (["requeue 41"], "last.ckpt\n")
    assert [len(of_rank) for of_rank in noted("rows")] == [3 * BATCH] * 2

    scheduler.start(job=41, requeues=1)
    assert_bit_equal(launch_plain_loop(), unbroken)
    assert trained_rows() == EVERY_ROW

    scheduler.start(job=42, requeues=1)
    launch_plain_loop()
    assert trained_rows() == sorted(EVERY_ROW * 2)
