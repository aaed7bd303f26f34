"""Signals: who hears them, and what happens next."""

import csv
import logging
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import rankwise
from rankwise.data.workers import shield_workers
from rankwise.errors import RankFailedError
from rankwise.health.preemption import Preempted, catching
from rankwise.options import Options
from tests.clusters.job import BATCH, TWO_RANKS, Event, Model, fit, make_trainer, noted, rows, signal_from_outside
from tests.health.scheduler import Scheduler


@pytest.fixture
def scheduler(tmp_path, monkeypatch):
    scheduler = Scheduler(tmp_path, monkeypatch)
    scheduler.start(job=41)
    return scheduler


def saved_step():
    (path,) = Path().glob("preempted-*.ckpt")
    return torch.load(path)["global_step"]


@pytest.mark.parametrize(("name", "rank", "calls"), [("SIGUSR1", 1, ["requeue 41"]), ("SIGTERM", 0, [])])
def test_a_signal_to_one_rank_and_its_workers_saves_once_and_ends_all(scheduler, name, rank, calls):
    with pytest.raises(Preempted) as ending:
        fit(Event(name, 2, rank, to_workers=True), workers=1, **TWO_RANKS)
    assert ending.value.code == 128 + signal.Signals[name]
    assert (saved_step(), scheduler.calls) == (2, calls)
    assert [len(of_rank) for of_rank in noted("rows")] == [2 * BATCH] * 2


def test_the_checkpoint_is_whole_before_the_requeue(scheduler):
    scheduler.answer("echo preempted-*.ckpt >seen")
    with pytest.raises(Preempted):
        fit(Event("SIGUSR1"), checkpoint_format="sharded", **TWO_RANKS)
    assert Path(Path("seen").read_text().strip()).is_dir()


def test_accumulation_is_finished_first_and_loggers_are_flushed():
    class Logging(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.log("value", 1.0)

    logger = pl.loggers.CSVLogger("logs", flush_logs_every_n_steps=1000)
    logger.finalize = lambda status: None  # which would flush too, on any kind of exit
    with pytest.raises(Preempted):
        fit(Event("SIGTERM", 4), Logging(), accumulate_grad_batches=3, logger=logger, log_every_n_steps=1)
    assert (saved_step(), len(noted("rows")[0])) == (2, 6 * BATCH)
    assert len(list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))) == 2


def test_an_array_task_requeues_only_itself_on_the_chosen_signal(scheduler):
    scheduler.start(job=7, SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=3)
    with pytest.raises(Preempted) as ending:
        fit(Event("SIGUSR2"), requeue_signal="SIGUSR2")
    assert (scheduler.calls, ending.value.code) == (["requeue 7_3"], 128 + signal.SIGUSR2)


@pytest.mark.parametrize(
    ("script", "cause"), [(None, "scontrol is not on PATH"), ("echo denied >&2; exit 3", "status 3: denied")]
)
def test_a_missing_or_failing_scontrol_is_reported_and_the_checkpoint_stays(scheduler, caplog, script, cause):
    scheduler.scontrol.unlink()
    if script:
        scheduler.answer(script)
    with pytest.raises(Preempted), caplog.at_level(logging.ERROR):
        fit(Event("SIGUSR1"))
    assert f"SLURM job 41 was not requeued: {'scontrol ended with ' if script else ''}{cause}" in caplog.text
    assert saved_step() == 3


def test_a_dead_peer_overrides_the_save(scheduler):
    with pytest.raises(RankFailedError):
        fit(Event("SIGUSR1", rank=0), Event("SIGKILL", rank=1), **TWO_RANKS)
    assert (list(Path().glob("preempted*")), scheduler.calls) == ([], [])


def test_the_tuners_trial_weights_are_not_saved():
    finder = pl.callbacks.LearningRateFinder(num_training_steps=6, update_attr=False, early_stop_threshold=None)
    with pytest.raises(Preempted):
        fit(finder, Event("SIGTERM", 1, hook="setup"))
    assert (saved_step(), len(noted("rows")[0])) == (1, 7 * BATCH)


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_evaluation_stops_at_the_next_batch(scheduler, call):
    hook = f"on_{call.replace('validate', 'validation')}_batch_start"
    trainer = make_trainer(Event("SIGUSR1", 2, rank=1, hook=hook), **TWO_RANKS)
    with pytest.raises(Preempted):
        getattr(trainer, call)(Model(), DataLoader(rows(), BATCH))
    assert [len(of_rank) for of_rank in noted("evaluated")] == [2 * BATCH] * 2
    assert (list(Path().glob("preempted*")), scheduler.calls) == ([], ["requeue 41"])


class Uneven(IterableDataset):
    def __iter__(self):
        rank = int(os.environ["RANK"])
        return (rows()[row] for row in range(rank, [1, 9][rank]))


def test_a_rank_whose_stream_has_ended_stops_with_the_others():
    trainer = make_trainer(Event("SIGTERM", 4, rank=1, hook="on_test_batch_start"), **TWO_RANKS)
    with pytest.raises(Preempted):
        trainer.test(Model(), DataLoader(Uneven()))
    assert noted("evaluated")[1] == [1, 2, 3, 4]


def test_the_users_handler_still_runs_and_is_put_back():
    heard = []

    def handler(number, frame):
        heard.append(number)

    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(Preempted):
            fit(Event("SIGTERM"))
        assert (heard, signal.getsignal(signal.SIGTERM)) == ([signal.SIGTERM], handler)
        assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, before)


def test_without_a_requeue_signal_sigusr1_is_left_alone():
    strategy = rankwise.connect(accelerator="cpu", requeue_signal=None)
    assert strategy.launch(lambda _: signal.getsignal(signal.SIGUSR1)) is signal.SIG_DFL


def test_the_users_own_processes_can_still_be_terminated():
    def work(strategy):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), time.sleep(15)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        return child.exitcode

    assert rankwise.connect(accelerator="cpu").launch(work) == -signal.SIGTERM


def test_a_rank_in_a_thread_hears_what_the_main_thread_catches():
    strategy, seen = rankwise.connect(accelerator="cpu"), []

    def work(strategy):
        strategy.context.control.poll()
        seen.append(strategy.should_stop)

    def rank():
        with pytest.raises(Preempted):
            strategy.launch(work)
        seen.append("preempted")

    with catching(strategy.plan.options):
        signal.raise_signal(signal.SIGTERM)
        thread = threading.Thread(target=rank)
        thread.start()
        thread.join()
    assert seen == [True, "preempted"]


def test_sigterm_after_the_last_step_is_not_swallowed():
    with pytest.raises(Preempted):
        rankwise.connect(accelerator="cpu").launch(lambda _: signal.raise_signal(signal.SIGTERM))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_outlast_others_signals_and_still_obey_their_loader(method):
    before = set(multiprocessing.active_children())
    loader = DataLoader(range(20), num_workers=1, multiprocessing_context=method)
    shield_workers(loader, Options())
    batches = iter(loader)
    (worker,) = set(multiprocessing.active_children()) - before
    for expected in range(19):  # the first signals arrive while the worker is still starting
        signal_from_outside(signal.SIGTERM if expected % 2 else signal.SIGUSR1, worker.pid)
        assert next(batches) == expected
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0
