"""A restart finds the newest whole checkpoint, whatever happened before."""

import os
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from rankwise import CheckpointError, Preempted
from rankwise.checkpoints import directory, files, single
from tests.checkpoints.problem import Module, assert_state_after, loader, make_optimizer, reference
from tests.checkpoints.runs import FORMATS, connect, contents, flip_a_bit, message_of, trainer
from tests.checkpoints.sequences import run_sequences

both_formats = pytest.mark.parametrize("checkpoint_format", FORMATS)


def test_seeded_sequences_of_faults_resume_from_the_newest_finished_save():
    seen = run_sequences(40)
    assert min(seen[each] for each in ("kills", "full disks", "preemptions", "damaged files", "Trainer")) > 0, seen


def requeued(times):
    os.environ.update(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=str(times))


class Events(pl.Callback):
    def __init__(self, **at_step):
        self.at_step = at_step

    def on_train_start(self, trainer, _):
        Path("started").write_text(str(trainer.global_step))

    def on_train_batch_end(self, trainer, *_):
        self.at_step.get(f"step{trainer.global_step}", lambda _: None)(trainer)


def terminate(_):
    signal.raise_signal(signal.SIGTERM)


def fit(*placement, steps=6, callbacks=(), **flags):
    """Saves every second step. Returns the step that it started from."""
    callbacks = [*(callbacks or [Events()]), ModelCheckpoint("run", "{step}", every_n_train_steps=2, save_top_k=-1)]
    fitter = trainer(*placement, max_steps=steps, callbacks=callbacks, enable_checkpointing=True, **flags)
    fitter.fit(Module(), loader(fitter.world_size))
    return int(Path("started").read_text())


def damage(path):
    flip_a_bit(path, contents(path)["optimizer_states"][0]["state"][0]["exp_avg"])


@both_formats
def test_damaged_checkpoints_are_told_and_passed_over(checkpoint_format):
    requeued(0)
    fit("auto", 1, checkpoint_format)
    damage("run/step=6.ckpt")
    os.truncate(next(Path("run/step=4.ckpt").rglob("*.distcp"), "run/step=4.ckpt"), 500)
    requeued(1)
    with pytest.warns(UserWarning, match="resumes from its newest whole checkpoint") as caught:
        assert fit("auto", 1, checkpoint_format, steps=3) == 2
    told = " ".join(str(each.message) for each in caught)
    assert "step=6.ckpt': it is damaged" in told
    assert "truncated" in told

    requeued(2)
    assert fit("fsdp", 2, checkpoint_format, steps=8) == 2
    assert_state_after(contents("run/step=8.ckpt"), 8)


def test_a_job_whose_only_checkpoint_is_damaged_does_not_start_afresh():
    requeued(0)
    fit(steps=2, plugins=[AsyncCheckpointIO()])
    damage("run/step=2.ckpt")
    requeued(1)
    with pytest.raises(CheckpointError, match=r"(?s)step=2.ckpt.*exp_avg.*no whole checkpoint"):
        fit(plugins=[AsyncCheckpointIO()])


@pytest.mark.parametrize("unreadable", ["step=4.ckpt", "step=2.ckpt"])  # the list's order need not be the contents'
def test_storage_that_fails_for_a_moment_does_not_rewind_the_run(unreadable):
    requeued(0)
    fit(steps=4)
    requeued(1)
    read = files.Location.open

    def failing(location, mode):
        if location.name == unreadable:
            raise TimeoutError("no answer")
        return read(location, mode)

    with mock.patch.object(files.Location, "open", failing), pytest.raises(CheckpointError, match="no answer"):
        fit()


@both_formats
def test_a_lost_second_preemption_save_does_not_rewind_to_the_first(checkpoint_format):
    requeued(0)
    with pytest.raises(Preempted):
        fit("auto", 1, checkpoint_format, callbacks=[Events(step1=terminate)])
    (first,) = Path().glob("preempted-*")
    (shutil.copytree if first.is_dir() else shutil.copy)(first, "first")
    requeued(1)
    with mock.patch("time.time", return_value=1e9), pytest.raises(Preempted):  # this node's clock is years behind
        fit("auto", 1, checkpoint_format, callbacks=[Events(step5=terminate)])
    files.Location.of(first).remove()
    os.rename("first", first)  # as a kill during the second save leaves it
    requeued(2)
    assert fit("auto", 1, checkpoint_format) == 4


def fail_in_background(strategy, save, rank):
    write = directory.write_part

    def write_or_fail(*args):
        if strategy.rank == rank:
            raise OSError("gone")
        write(*args)

    with mock.patch.object(directory, "write_part", write_or_fail):
        save()
        if strategy.rank == rank:
            strategy.saves.under_way._written.exception()


def train_after_a_failed_save(strategy):
    model, optimizer = strategy.setup(Module, make_optimizer)

    def step():
        strategy.backward(model(*next(iter(loader()))))
        strategy.step(optimizer)

    def fail():
        fail_in_background(strategy, lambda: strategy.save("failed.ckpt", model=model), rank=1)

    fail()
    messages = [message_of(step), message_of(step)]
    fail()
    messages.append(message_of(lambda: strategy.save("next.ckpt", model=model)))
    fail()
    signal.raise_signal(signal.SIGTERM)
    messages.append(message_of(step))
    strategy.save("preempted.ckpt", model=model, messages=strategy.gather_objects(messages))


def test_a_failed_background_save_is_raised_at_the_next_step_and_cancels_no_later_save():
    with pytest.raises(Preempted):
        connect("ddp", 2, "sharded").launch(train_after_a_failed_save)
    assert sorted(os.listdir()) == ["next.ckpt", "preempted.ckpt"]
    failure = "Could not save the checkpoint 'failed.ckpt' on rank 1: OSError: gone"
    assert contents("preempted.ckpt")["messages"] == [[failure, "no error", failure, "no error"]] * 2


def fail_to_save(trainer):
    fail_in_background(trainer.strategy.core, lambda: trainer.save_checkpoint("failed.ckpt"), rank=0)


def test_a_trainer_raises_a_failed_background_save_at_the_next_step():
    fitter = trainer(checkpoint_format="sharded", max_steps=8, callbacks=[Events(step2=fail_to_save)])
    with pytest.raises(CheckpointError, match=r"failed.ckpt.*gone"):
        fitter.fit(Module(), loader())
    assert fitter.global_step == 2


def test_a_save_that_fails_as_the_job_is_preempted_does_not_cancel_the_last(caplog):
    is_stopping, write, outcomes = threading.Event(), directory.write_part, [OSError("gone")]

    def write_late(*args):
        if outcomes:
            is_stopping.wait(60)
            raise outcomes.pop()
        write(*args)

    def stop(trainer):
        terminate(trainer)
        is_stopping.set()

    events = Events(step1=lambda trainer: trainer.save_checkpoint("failed.ckpt"), step3=stop)
    with mock.patch.object(directory, "write_part", write_late), pytest.raises(Preempted):
        trainer(checkpoint_format="sharded", max_steps=8, callbacks=[events]).fit(Module(), loader())
    assert_state_after(contents(next(Path().glob("preempted-*"))), 3)
    assert "gone" in caplog.text


def save_folds(strategy, folds):
    for fold, steps in folds.items():
        model, _ = strategy.setup(Module)
        for step in steps:
            strategy.save(f"fold{fold}-{step}.ckpt", model=model, step=(fold, step))


def resume(path):
    return connect().launch(lambda strategy: strategy.resume(path, model=strategy.setup(Module)[0]))


def test_a_plain_loop_falls_back_only_on_the_same_models_checkpoints():
    requeued(0)
    connect().launch(save_folds, {1: (1, 2, 3), 2: (1,)})
    for name in ("fold1-3.ckpt", "fold2-1.ckpt"):
        flip_a_bit(name, reference(0)["state_dict"]["net.last.weight"])
    assert resume("fold2-1.ckpt") is None  # the first attempt takes it for another job's
    requeued(1)
    with pytest.warns(UserWarning, match=r"fold1-3.ckpt.*damaged.*resumes from .*fold1-2.ckpt"):
        assert resume("fold1-3.ckpt") == {"step": (1, 2)}
    assert resume("fold1-1.ckpt") == {"step": (1, 1)}
    assert resume("fold2-2.ckpt") is None
    with pytest.raises(CheckpointError, match="no whole checkpoint"):
        resume("fold2-1.ckpt")


def test_a_plain_loop_does_not_rewind_when_its_last_save_to_that_path_was_lost():
    def save_three(strategy):
        model, _ = strategy.setup(Module)
        strategy.save("last.ckpt", model=model, step=3)
        strategy.save("50.ckpt", model=model, step=50)
        with mock.patch.object(single, "write"):
            strategy.save("last.ckpt", model=model, step=51)

    requeued(0)
    connect().launch(save_three)
    requeued(1)
    assert resume("last.ckpt") == {"step": 50}
