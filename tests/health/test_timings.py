"""Planted causes are sleeps, far longer than what a busy machine adds, and no test bounds a time from above."""

import json
import socket
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import rankwise
from rankwise.checkpoints import single
from rankwise.diagnostics.stopwatch import COMPUTE, DATA, PHASES, SAVING, WAITING, Stopwatch
from rankwise.health import bottlenecks
from rankwise.health.bottlenecks import RankTimes
from tests.flags import QUIET, TWO_RANKS

STEPS, BATCH = 13, 4
NAMED = f"rank 1 on {socket.gethostname()} is persistently slower"


class Rows(Dataset):
    def __init__(self, ranks=2, pause=0.0):
        self.length, self.pause = STEPS * BATCH * ranks, pause

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.pause:  # even sleep(0) gives up the core, which a busy machine is slow to return
            time.sleep(self.pause / BATCH)
        return torch.full((4,), index / self.length)


class Task(pl.LightningModule):
    def __init__(self, cause=None):
        super().__init__()
        self.network, self.cause = nn.Linear(4, 4), cause

    def pause(self, cause):
        return 0.12 * (self.cause == cause and self.global_rank == 1)

    def train_dataloader(self):
        return DataLoader(Rows(self.trainer.world_size, self.pause("loader")), BATCH, shuffle=True)

    def on_fit_start(self):
        if self.cause == "disk":  # in a spawned rank, which ends with the fit
            write = single.write
            single.write = lambda *args: (time.sleep(0.7), write(*args))

    def training_step(self, batch, index):
        time.sleep(0.03 * (self.cause is None) + self.pause("rank"))
        return self.network(batch).square().mean()

    def test_step(self, batch, index):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(cause, **flags):
    trainer = rankwise.Trainer(**QUIET | TWO_RANKS | {"max_epochs": 1, "enable_progress_bar": True} | flags)
    trainer.fit(Task(cause))
    return trainer


def test_a_healthy_fit_is_summed_up_and_accused_of_nothing(capfd):
    logger = pl.loggers.CSVLogger("logs")
    trainer = fit(None, logger=logger, callbacks=[rankwise.TimingsMonitor()], timeline=Path("out/timeline.json"))
    timings, printed = trainer.strategy.timings(), capfd.readouterr().err

    assert (timings["steps"], timings["samples"]) == (STEPS, 2 * STEPS * BATCH)
    rates = [BATCH * (STEPS - 1) / each["seconds"] for each in timings["ranks"]]
    assert timings["samples_per_second"] == pytest.approx(sum(rates))
    assert (timings["slow_ranks"], timings["advice"]) == ([], None)
    assert [(each["rank"], each["host"]) for each in timings["ranks"]] == [(r, socket.gethostname()) for r in (0, 1)]
    for each in timings["ranks"]:
        assert sum(each[phase] for phase in PHASES) == pytest.approx(1)
        assert each["compute"] * each["seconds"] >= 0.03 * (STEPS - 1)
        assert each["peak_memory"] > 2**25
    assert printed.count(f"Timings of {STEPS} steps") == printed.count("Nothing stands out") == 1
    assert "slower" not in printed
    header, *rows = Path(logger.log_dir, "metrics.csv").read_text().splitlines()
    assert {f"timings/{name}" for name in (*PHASES, "samples_per_second", "peak_memory")} < set(header.split(","))
    assert rows

    trainer.test(trainer.lightning_module, DataLoader(Rows(), 64), verbose=False)  # leaves both records alone
    assert trainer.strategy.timings() == timings
    events = json.loads(Path("out/timeline.json").read_text())["traceEvents"]
    names = {each["args"]["name"]: each["pid"] for each in events if each["name"] == "process_name"}
    assert list(names) == [f"rank {rank} on {socket.gethostname()}" for rank in (0, 1)]
    for process in names.values():
        spans = [each for each in events if each["pid"] == process and each["ph"] == "X"]
        steps = [each for each in spans if each["name"] == "step"]
        assert [each["args"]["step"] for each in steps] == list(range(1, STEPS + 1))
        assert all(each["dur"] >= 30_000 for each in steps)
        assert {each["name"] for each in spans} == {"step", "data", "waiting"}


def test_a_slow_loader_is_named(capfd):
    timings = fit("loader").strategy.timings()
    printed = capfd.readouterr().err

    share = timings["ranks"][1]["data"]
    assert share * timings["ranks"][1]["seconds"] >= 0.12 * (STEPS - 1)
    assert f"To go faster: rank 1 waits for its loader {share:.0%} of the time; raise num_workers." in printed
    assert timings["ranks"][0]["waiting"] > timings["ranks"][0]["data"]


def test_a_slow_rank_is_named_once_even_without_the_summary(capfd):
    timings = fit("rank", enable_progress_bar=False, max_epochs=2).strategy.timings()
    printed = capfd.readouterr().err

    assert printed.count("persistently") == printed.count(NAMED) == 1
    assert "Timings" not in printed
    assert timings["slow_ranks"] == [1]
    assert timings["advice"].startswith("rank 1 takes")


def test_a_slow_disk_is_named_and_not_blamed_on_the_rank_that_writes():
    saving = pl.callbacks.ModelCheckpoint(every_n_train_steps=6)
    timings = fit("disk", enable_checkpointing=True, callbacks=[saving]).strategy.timings()

    assert timings["advice"].startswith("saving checkpoints takes")
    assert timings["slow_ranks"] == []
    assert all(each["saving"] * each["seconds"] >= 1.4 for each in timings["ranks"])


def loop_with_a_slow_rank(strategy, in_backward):
    model, optimizer = strategy.setup(lambda: nn.Linear(4, 4), lambda model: torch.optim.SGD(model.parameters(), 0.01))
    while not (timings := strategy.timings())["slow_ranks"] and timings["steps"] < 5 * STEPS:
        for batch in strategy.shard(DataLoader(Rows(), BATCH, shuffle=True)):
            output = model(batch)
            if strategy.rank and in_backward:  # so that rank 0 waits inside the engine's own reduction
                output.register_hook(lambda _: time.sleep(0.12))
            elif strategy.rank:
                time.sleep(0.12)
            strategy.backward(output.square().mean())
            strategy.step(optimizer)
    return strategy.timings() if strategy.is_rank_zero else None  # so it must not communicate


@pytest.mark.parametrize(
    "name",
    [
        "ddp",
        "fsdp",
        "deepspeed_stage_3",
        *(pytest.param(name, marks=pytest.mark.optional) for name in ("ddp_sharded", "deepspeed_stage_2", "ddp2")),
    ],
)
def test_a_plain_loop_names_a_slow_rank_during_the_run(name, capfd):
    strategy = rankwise.connect(strategy=name, **TWO_RANKS, shared_memory=name != "ddp")
    timings = strategy.launch(loop_with_a_slow_rank, in_backward=name in ("ddp", "fsdp"))

    assert capfd.readouterr().err.count(NAMED) == 1
    readers = 1 if name == "ddp2" else 2  # its two ranks share one batch
    assert timings["samples"] == readers * timings["steps"] * BATCH
    assert timings["slow_ranks"] == strategy.timings()["slow_ranks"] == [1]
    assert timings["ranks"][0]["waiting"] > timings["ranks"][1]["waiting"]


def own_steps_on_a_stream(strategy):
    assert strategy.timings()["steps"] == 0
    model, optimizer = strategy.setup(lambda: nn.Linear(4, 4), lambda model: torch.optim.SGD(model.parameters(), 0.01))
    for batch in strategy.shard([{"x": torch.ones(rows, 4)} for rows in (5, 5, 2)]):
        strategy.backward(model(batch["x"]).sum())
        optimizer.step()
    for _ in strategy.shard([torch.ones(7, 4)], train=False):
        pass
    return strategy.timings()


def test_one_device_counts_a_loops_own_steps_and_only_training_rows():
    timings = rankwise.connect(accelerator="cpu", devices=1).launch(own_steps_on_a_stream)
    assert (timings["steps"], timings["samples"], timings["waiting"]) == (3, 12, 0)


def test_mistakes_are_refused_before_training():
    with pytest.raises(rankwise.ConfigurationError, match="timeline=True is not a path"):
        rankwise.connect(timeline=True)
    with pytest.raises(rankwise.ConfigurationError, match="cannot be written: that is a directory"):
        rankwise.connect(accelerator="cpu", timeline=".").launch(print)
    with pytest.raises(rankwise.ConfigurationError, match="has no logger"):
        rankwise.Trainer(**QUIET, accelerator="cpu", callbacks=[rankwise.TimingsMonitor()]).fit(Task())
    with pytest.raises(rankwise.ConfigurationError, match="one of Lightning's own strategies"):
        pl.Trainer(**QUIET, accelerator="cpu", callbacks=[rankwise.TimingsMonitor()]).fit(Task())


@pytest.mark.parametrize("is_busy", [False, True])
def test_nested_phases_count_once_and_a_wait_beside_a_busy_device_is_free(is_busy, monkeypatch):
    monkeypatch.setattr("rankwise.diagnostics.stopwatch.perf_counter", iter(range(100)).__next__)
    watch = Stopwatch()
    watch.device_is_busy = lambda: is_busy
    for outer in (DATA, SAVING):
        watch.enter(outer)
        watch.enter(WAITING)
        watch.leave()
        watch.leave()
    expected = {COMPUTE: 5, DATA: 0, WAITING: 0} if is_busy else {COMPUTE: 2, DATA: 2, WAITING: 1}
    assert dict(enumerate(watch.seconds)) == expected | {SAVING: 1}


def slow_after(*windows, seconds=0.25, without_core=0.0):
    """Each window is the ranks' milliseconds a step."""
    lags = {}
    for window in windows:
        ranks = [RankTimes(step_work=each / 1e3, step_without_core=without_core) for each in window]
        lags = bottlenecks.lags(ranks, lags, seconds)
    return [rank for rank, lag in lags.items() if lag.is_persistent]


def test_only_a_lag_that_lasts_and_matters_makes_a_rank_slow():
    assert slow_after(*[(100, 100, 200, 210)] * 3) == [2, 3]
    assert slow_after((100, 200), (100, 200), (100, 100), (100, 200)) == []
    assert slow_after((100, 200), (200, 100), (100, 200)) == []
    assert slow_after(*[(3, 1)] * 9, seconds=10) == []  # rank zero draws a progress bar
    assert slow_after(*[(100, 110)] * 9, seconds=10) == []
    for lag, without_core in ((120, 0), (200, 0.1)):
        assert slow_after(*[(100, lag)] * 9, without_core=without_core) == []
        assert slow_after(*[(100, lag)] * 3, without_core=without_core, seconds=10) == [1]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"compute": 0.5, "data": 0.4, "waiting": 0.4}, None),
        ({"compute": 1, "saving": 1, "saves": 20}, None),
        ({"compute": 90, "data": 10}, None),
        ({"compute": 59, "data": 41}, "rank 0 waits for its loader 41% of the time; raise num_workers"),
        ({"compute": 30, "data": 30, "saving": 40, "saves": 4}, "saving checkpoints takes 40% of the time, 10.0 s"),
        ({"compute": 50, "waiting": 50}, "every rank waits for the others at least 50%"),
    ],
)
def test_the_advice_is_for_the_largest_loss_that_is_large_in_seconds_too(times, expected):
    advice = bottlenecks.advice(dict.fromkeys(range(2), RankTimes(steps=101, **times)), {}, "single")
    assert advice is None if expected is None else advice.startswith(expected)
