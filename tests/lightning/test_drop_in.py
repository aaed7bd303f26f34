"""Code that runs on stock Lightning, beside it."""

import copy
import csv
import os
import pickle
import signal
from itertools import cycle

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import SpikeDetection, ThroughputMonitor
from lightning.pytorch.callbacks.throughput_monitor import _plugin_to_compute_dtype
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch.utils.data import DataLoader, DistributedSampler

import rankwise
from tests.flags import QUIET
from tests.health.jobs import in_processes, like_torchrun
from tests.lightning.projects import Model, loader

ON_CPU = {"accelerator": "cpu", **QUIET}
TWO_RANKS = {"devices": 2, "launcher": "spawn", "timeout": 60, **ON_CPU}


def parts(trainer):
    strategy = trainer.strategy
    environment = getattr(strategy, "cluster_environment", None)
    return strategy, trainer.accelerator, trainer.precision_plugin, strategy.launcher, environment


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "bf16-mixed"])
@pytest.mark.parametrize("flags", [{"devices": 1}, {"devices": 2, "strategy": "ddp"}])
def test_every_public_member_exists_and_the_precision_plugin_has_lightnings_class(flags, precision):
    stock, ours = (kind(precision=precision, **flags, **ON_CPU) for kind in (pl.Trainer, rankwise.Trainer))

    for theirs, part in zip(parts(stock), parts(ours), strict=True):
        assert [name for name in dir(theirs) if not name.startswith("_") and not hasattr(part, name)] == []
    for plugin in (ours.precision_plugin, pickle.loads(pickle.dumps(ours)).precision_plugin):
        assert isinstance(plugin, type(stock.precision_plugin))
        assert _plugin_to_compute_dtype(plugin) is _plugin_to_compute_dtype(stock.precision_plugin)


def test_the_throughput_monitor_counts_what_it_does_in_lightning():
    def samples(kind):
        monitor = ThroughputMonitor(batch_size_fn=lambda batch: len(batch[0]), window_size=2)
        logger = pl.loggers.CSVLogger("logs")
        flags = ON_CPU | {"logger": logger, "callbacks": monitor, "log_every_n_steps": 1}
        kind(max_steps=3, limit_val_batches=0, **flags).fit(Model(), loader())
        with open(f"{logger.log_dir}/metrics.csv") as file:
            return [row["train/samples"] for row in csv.DictReader(file) if row["train/samples"]]

    assert samples(rankwise.Trainer) == samples(pl.Trainer) == ["8", "16", "24"]


def test_a_callback_whose_state_needs_a_first_batch_does_not_fail_a_spawn():
    trainer = rankwise.Trainer(max_steps=3, callbacks=SpikeDetection(warmup=100), **TWO_RANKS)

    with pytest.warns(UserWarning, match="does not get the ranks' state of SpikeDetection"):
        trainer.fit(Model(), loader(2))

    assert (trainer.state.finished, trainer.global_step) == (True, 3)


@pytest.mark.parametrize(("precision", "dtype"), [("64-true", torch.float64), ("bf16-true", torch.bfloat16)])
def test_complex_tensors_stay_complex(precision, dtype):
    model = Model()
    model.register_buffer("phase", torch.tensor(1 + 2j))
    model.spectrum = torch.nn.Parameter(torch.tensor(3 + 4j))

    rankwise.Trainer(precision=precision, max_steps=1, **ON_CPU).fit(model, loader())

    assert (model.phase.item(), model.spectrum.item()) == (1 + 2j, 3 + 4j)
    assert model.dtype is model.head.weight.dtype is dtype


@pytest.mark.parametrize("flags", [{"devices": 0}, {"precision": "17"}, {"strategy": "nope"}])
def test_a_refusal_is_lightnings_error_and_ours(flags):
    with pytest.raises(rankwise.ConfigurationError) as refusal:
        rankwise.Trainer(**flags, **ON_CPU)

    assert isinstance(refusal.value, MisconfigurationException) and isinstance(refusal.value, ValueError)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


def test_so_is_a_preemption():
    terminate = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: os.kill(os.getpid(), signal.SIGTERM))

    with pytest.raises(SIGTERMException) as ending:
        rankwise.Trainer(max_steps=4, callbacks=terminate, **ON_CPU).fit(Model(), loader())

    assert isinstance(ending.value, rankwise.Preempted)
    assert ending.value.code == 143


def test_a_trainer_of_several_nodes_looks_for_them_when_it_is_called():
    trainer = pickle.loads(pickle.dumps(rankwise.Trainer(strategy="ddp", num_nodes=2, devices=2, **ON_CPU)))
    assert (trainer.num_nodes, trainer.num_devices, trainer.world_size) == (2, 2, 4)

    with pytest.raises(rankwise.ConfigurationError, match="num_nodes=2, but no scheduler was found"):
        trainer.fit(Model(), loader())


def fit_once_submitted(trainer):
    trainer.fit(Model(), loader(2))
    return trainer.global_rank, trainer.strategy.plan.cluster, trainer.lightning_module.head.bias.tolist()


def test_and_then_takes_its_place_from_the_job():
    flags = {"max_epochs": 1, **ON_CPU}
    trainer = rankwise.Trainer(strategy="ddp", num_nodes=2, devices=1, timeout=60, **flags)
    pl.Trainer(**flags).fit(alone := Model(), loader())

    results = in_processes(like_torchrun(2, per_node=1), fit_once_submitted, trainer)

    assert results == [(rank, "torchelastic", pytest.approx(alone.head.bias.tolist())) for rank in range(2)]


class Pairs:
    """Raises when it is asked for one batch more than its length."""

    def __len__(self):
        return 3

    def __iter__(self):
        return (a + b for a, b in zip(torch.ones(3, 2, 32), cycle(torch.rand(2, 2, 32)), strict=True))


def test_a_loader_is_never_read_past_its_length():
    trainer = rankwise.Trainer(max_epochs=2, **TWO_RANKS)

    trainer.fit(BoringModel(), Pairs(), Pairs())

    assert trainer.global_step == 6


class LooksAtItsSampler(BoringModel):
    def on_train_epoch_start(self):
        sampler = self.trainer.train_dataloader.sampler
        sampler.set_epoch(5)
        assert isinstance(sampler, DistributedSampler)
        assert (sampler.num_replicas, sampler.rank, sampler.epoch) == (2, self.global_rank, 5)
        assert len(sampler) == 8
        assert sorted(self.all_gather(torch.tensor(list(sampler))).unique().tolist()) == list(range(15))


def test_a_split_loaders_sampler_behaves_as_a_distributed_sampler():
    trainer = rankwise.Trainer(max_epochs=1, limit_val_batches=0, **TWO_RANKS)

    trainer.fit(LooksAtItsSampler(), DataLoader(torch.ones(15, 32), batch_size=2))

    assert trainer.global_step == 4


class Copies(pl.Callback):
    def on_fit_start(self, trainer, module):
        for copied in (copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))):
            assert (copied.global_rank, copied.world_size) == (trainer.global_rank, trainer.world_size)
            assert torch.equal(copied.lightning_module.head.bias, module.head.bias)
            assert "run" not in vars(copied.fit_loop)


@pytest.mark.parametrize("flags", [ON_CPU, TWO_RANKS], ids=["one device", "two ranks"])
def test_the_trainer_can_be_copied_and_pickled_during_a_fit(flags):
    trainer = rankwise.Trainer(max_steps=2, callbacks=Copies(), **flags)

    trainer.fit(Model(), loader())

    assert trainer.global_step == 2


class Collates(pl.LightningDataModule):
    def collate(self, rows):
        copy.deepcopy(self)  # and the Trainer with it, as a worker that is spawned gets it
        pickle.dumps(self)
        return torch.stack(rows)

    def train_dataloader(self):
        return DataLoader(torch.ones(4, 32), 2, collate_fn=self.collate, num_workers=1)


@pytest.mark.parametrize("flags", [ON_CPU, TWO_RANKS], ids=["one device", "two ranks"])
def test_also_while_a_loader_starts_its_workers(flags):
    trainer = rankwise.Trainer(max_epochs=2, limit_val_batches=0, **flags)

    trainer.fit(BoringModel(), Collates())

    assert trainer.current_epoch == 2
