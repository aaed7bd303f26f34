"""A stop that one rank asks for, or that depends on its clock, is the same on all ranks."""

import time
from datetime import timedelta

import lightning.pytorch as pl
import pytest
from packaging.version import Version

from tests.clusters.job import TWO_RANKS, Event, fit, note, noted


class FinalStep(pl.Callback):
    def on_train_end(self, trainer, module):
        note("final", trainer.global_rank, trainer.global_step)


@pytest.mark.parametrize(
    ("hook", "call", "step"),
    [
        ("on_fit_start", 1, None),
        ("on_train_start", 1, 0),
        ("on_train_batch_end", 3, 3),
        ("on_validation_end", 2, 4),
        ("on_train_epoch_end", 1, 5),
        ("on_train_epoch_start", 2, 5),
    ],
)
def test_should_stop_on_one_rank_ends_all_where_one_process_would(hook, call, step):
    stop = Event("stop", call, rank=1, hook=hook)
    trainer = fit(stop, FinalStep(), validate=True, val_check_interval=2, **TWO_RANKS)
    assert trainer.global_step == (step or 0)
    assert noted("final") == ([] if step is None else [[step], [step]])


def test_min_steps_still_holds():
    fit(Event("stop", 1, rank=1), FinalStep(), min_steps=7, **TWO_RANKS)
    assert noted("final") == [[7], [7]]


class Worsening(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("own", float(trainer.global_step * (1 if trainer.global_rank else -1)))


@pytest.mark.filterwarnings("ignore:.*sync_dist")
def test_early_stopping_on_one_ranks_metric_ends_all():
    early = pl.callbacks.EarlyStopping("own", patience=2, check_on_train_epoch_end=False)
    fit(early, Worsening(), FinalStep(), validate=True, val_check_interval=1, **TWO_RANKS)
    assert noted("final") == [[3], [3]]


class Overtime(pl.Callback):
    """Winds rank zero's timer past its limit, and counts the transport's calls in each step."""

    def on_train_start(self, trainer, module):
        self.calls = 0
        collective = trainer.strategy.core.collective
        for name in ("_barrier", "_all_reduce", "_all_gather", "_broadcast"):
            setattr(collective, name, self.counted(getattr(collective, name)))
        collective.shared.reduce_numbers = self.counted(collective.shared.reduce_numbers)

    def counted(self, primitive):
        def call(*args, **options):
            self.calls += getattr(args[0], "numel", int)() < 20 if args else 1  # gradients are larger
            return primitive(*args, **options)

        return call

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        note("calls", trainer.global_rank, self.calls)
        if (trainer.global_step, trainer.global_rank) == (3, 0):
            for timer in trainer.callbacks:
                if isinstance(timer, pl.callbacks.Timer):
                    timer.load_state_dict({"time_elapsed": {"train": 7200}})


def test_max_time_ends_all_ranks_and_adds_no_collective():
    fit(Overtime(), FinalStep(), max_time=timedelta(hours=1), **TWO_RANKS)
    assert noted("final") == [[4], [4]]
    calls = noted("calls")[0]
    assert calls[3] - calls[2] == 2  # one for control, one for metrics


class FastClock(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.global_step, trainer.global_rank) == (2, 1):
            trainer._last_val_time = time.monotonic() - 7200

    def on_validation_start(self, trainer, module):
        note("validated", trainer.global_rank, trainer.global_step)


@pytest.mark.skipif(Version(pl.__version__) < Version("2.6"), reason="Lightning validates by the clock since 2.6")
def test_validation_by_the_clock_runs_on_all_ranks_or_none():
    fit(FastClock(), validate=True, val_check_interval=timedelta(hours=1), **TWO_RANKS)
    assert noted("validated") == [[3], [3]]
