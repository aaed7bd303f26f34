"""Code that runs on stock Lightning, beside it."""

import copy
import csv
import os
import pickle
import re
import signal
import warnings
from functools import partial
from importlib import import_module
from itertools import cycle

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import SpikeDetection, ThroughputMonitor
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import environments
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

import rankwise
import rankwise.pytorch_lightning
from tests.flags import ON_CPU, QUIET, TWO_RANKS
from tests.health.jobs import in_processes, like_torchrun
from tests.lightning.projects import Model, assert_same_weights, loader, on_two_ranks, stock_trainer

ON_TWO = TWO_RANKS | QUIET
NAMESPACES = [(pl, rankwise.Trainer), (pytorch_lightning, rankwise.pytorch_lightning.Trainer)]
OTHER_ENGINES = [
    pytest.param(name, marks=pytest.mark.optional) for name in ("deepspeed_stage_2", "deepspeed_stage_3", "ddp_sharded")
]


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
    trainer = rankwise.Trainer(max_steps=3, callbacks=SpikeDetection(warmup=100), **ON_TWO)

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


def test_a_preemption_is_lightnings_error_and_ours():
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
    flags = {"max_epochs": 1, "precision": "64-true", **ON_CPU}  # float32 would round by nearly the tolerance
    trainer = rankwise.Trainer(strategy="ddp", num_nodes=2, devices=1, timeout=60, **flags)
    pl.Trainer(**flags).fit(alone := Model(), loader())

    results = in_processes(like_torchrun(2, per_node=1), fit_once_submitted, trainer)

    assert results == [(rank, "torchelastic", pytest.approx(alone.head.bias.tolist())) for rank in range(2)]


class Collates(pl.LightningDataModule):
    def collate(self, rows):
        copy.deepcopy(self)  # and the Trainer with it, as a worker that is spawned gets it
        pickle.dumps(self)
        return torch.stack(rows)

    def train_dataloader(self):
        return DataLoader(torch.ones(4, 32), 2, collate_fn=self.collate, num_workers=1)


@pytest.mark.parametrize("flags", [ON_CPU, ON_TWO, ON_TWO | {"strategy": "fsdp"}], ids=["one device", "ddp", "fsdp"])
def test_the_trainer_can_be_copied_while_a_loader_starts_its_workers(flags):
    trainer = rankwise.Trainer(max_epochs=2, limit_val_batches=0, **flags)

    trainer.fit(BoringModel(), Collates())

    assert trainer.current_epoch == 2


class Copies(pl.Callback):
    def __init__(self, with_model):
        self.with_model = with_model

    def copy(self, trainer, module, *_):
        for copied in (copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))):
            assert (copied.global_rank, copied.world_size) == (trainer.global_rank, trainer.world_size)
            assert copied.global_step == trainer.global_step
            assert "run" not in vars(copied.fit_loop)
            if self.with_model:
                assert torch.equal(copied.lightning_module.head.bias, module.head.bias)
            else:
                assert copied.lightning_module is None

    on_fit_start = on_train_batch_start = on_after_backward = on_before_optimizer_step = on_validation_batch_end = copy
    on_train_epoch_end = on_train_end = on_test_batch_end = on_predict_batch_end = copy


def run_with_copies(strategy, devices):
    copies, model = Copies(with_model=strategy in ("auto", "ddp")), Model()
    flags = {"max_epochs": 1, "num_sanity_val_steps": 0, "callbacks": copies}
    trainer, data = rankwise.Trainer(strategy=strategy, devices=devices, **flags, **ON_CPU), loader(devices, rows=16)
    trainer.fit(model, data, loader(rows=4))
    trainer.test(model, loader(rows=4), verbose=False)
    trainer.predict(model, loader(rows=4))
    assert copies.log == model.log
    return model.state_dict()


@pytest.mark.parametrize("strategy", ["auto", "ddp", "fsdp", *OTHER_ENGINES])
def test_the_trainer_can_be_copied_and_pickled_in_any_hook(strategy):
    stock_trainer(max_epochs=1).fit(expected := Model(), loader(rows=16))

    found = [run_with_copies(strategy, 1)] if strategy == "auto" else on_two_ranks(run_with_copies, strategy, 2)

    for weights in found:
        assert_same_weights(weights, expected)


class Pairs:
    """Raises when it is asked for one entry more than its length."""

    def __init__(self, *shape):
        self.shape = shape

    def __len__(self):
        return 3

    def __iter__(self):
        return (a + b for a, b in zip(torch.ones(3, *self.shape), cycle(torch.rand(2, *self.shape)), strict=True))


class PairsLoader(Pairs, DataLoader):
    def __init__(self, **options):
        DataLoader.__init__(self, **{"dataset": torch.ones(6, 32), "batch_size": 2} | options)
        self.shape = (2, 32)


class PairsStream(Pairs, IterableDataset):
    pass


def steps_on_strict_loaders(kind, devices, options):
    steps = []
    for make in (partial(Pairs, 2, 32), PairsLoader, lambda: DataLoader(PairsStream(2, 32), batch_size=None)):
        if make is not PairsLoader or not options:
            trainer = kind(devices=devices, max_epochs=2, **options, **ON_CPU)
            trainer.fit(BoringModel(), make(), make())
            trainer.predict(BoringModel(), [make(), make()])
            steps.append(trainer.global_step)
    return steps


def test_a_loader_is_never_read_past_its_length():
    expected = steps_on_strict_loaders(pl.Trainer, 1, {})

    assert steps_on_strict_loaders(rankwise.Trainer, 1, {}) == expected == [6, 6, 6]
    assert on_two_ranks(steps_on_strict_loaders, rankwise.Trainer, 2, {}) == [expected] * 2
    assert on_two_ranks(steps_on_strict_loaders, rankwise.Trainer, 2, {"shard_streams": True}) == [[4, 4]] * 2


class LooksAtItsSampler(BoringModel):
    def on_train_epoch_start(self):
        shown = self.trainer.train_dataloader
        sampler = getattr(shown.batch_sampler, "sampler", shown.sampler)
        torch.manual_seed(self.global_rank)
        before, orders = torch.get_rng_state(), []
        for epoch in (4, 5, 5):
            sampler.set_epoch(epoch)
            orders.append(list(sampler))
        self.seen = {
            "class": isinstance(sampler, DistributedSampler),
            "attributes": {name: getattr(sampler, name) for name in vars(DistributedSampler([], 2, 0))},
            "lengths": (len(sampler), len(orders[0])),
            "follows the epoch": (orders[0] != orders[1], orders[1] == orders[2]),
            "rows": self.all_gather(torch.tensor(orders[2])).unique().tolist(),
            "draws nothing": torch.equal(before, torch.get_rng_state()),
        }


def samplers_seen(kind):
    rows, seen = list(range(15)), []
    batches = BatchSampler(RandomSampler(rows), 2, drop_last=False)
    for options in (
        {"batch_size": 2, "shuffle": True},
        {"batch_size": None, "shuffle": True},
        {"batch_sampler": batches},
    ):
        trainer, model = kind(devices=2, max_steps=1, limit_val_batches=0, **ON_CPU), LooksAtItsSampler()
        trainer.fit(model, DataLoader(rows, collate_fn=lambda _: torch.ones(2, 32), **options))
        seen.append(model.seen)
    return seen


def samplers_of_both():
    return samplers_seen(rankwise.Trainer), samplers_seen(pl.Trainer)  # which finds the ranks running


def test_a_split_loaders_sampler_behaves_as_lightnings_distributed_sampler():
    for ours, stock in on_two_ranks(samplers_of_both):
        for found, expected in zip(ours, stock, strict=True):
            assert found == expected, (found, expected)


class StartsNothing(environments.LightningEnvironment):
    creates_processes_externally = False


@pytest.mark.parametrize("plugins", [None, StartsNothing()])
def test_only_local_rank_zero_may_start_the_others(plugins, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.utilities.rank_zero_only.rank", 0)  # so that it is put back
    monkeypatch.setattr("subprocess.Popen", None)
    os.environ["LOCAL_RANK"] = "1"
    trainer = rankwise.Trainer(strategy="ddp", devices=2, plugins=plugins, **ON_CPU)

    with pytest.raises(RuntimeError, match="it is local rank 1, and only local rank 0 may"):
        trainer.fit(Model(), loader())


def refused_flags(lib):
    plugins, strategies = lib.plugins, lib.strategies
    clusters = import_module(f"{lib.__name__}.plugins.environments")
    bitsandbytes = object.__new__(plugins.BitsandbytesPrecision)  # its constructor needs the package
    return [
        *({"devices": devices} for devices in (0, "0", [], [0], "0,1", -2, 1.5, "two")),
        *({"num_nodes": count} for count in (0, -1, "2", 1.5)),
        *({"strategy": name} for name in ("nope", "", 3)),
        *({"precision": name} for name in ("17", 8, "fp16")),
        *({"accelerator": name} for name in ("nope", "mps", 3)),
        {"plugins": [object()]},
        {"plugins": [plugins.TorchCheckpointIO(), plugins.TorchCheckpointIO()]},
        {"plugins": [plugins.Precision(), plugins.DoublePrecision()]},
        {"plugins": [clusters.LightningEnvironment(), clusters.SLURMEnvironment()]},
        {"plugins": plugins.DoublePrecision(), "precision": "64-true"},
        {"plugins": bitsandbytes},
        {"plugins": plugins.Precision(), "strategy": strategies.DDPStrategy(precision_plugin=plugins.Precision())},
        {"accelerator": "cuda", "strategy": strategies.DDPStrategy(parallel_devices=[torch.device("cpu")])},
        {"strategy": strategies.DDPStrategy(start_method="nope")},
    ]


@pytest.mark.parametrize(("lib", "ours"), NAMESPACES)
def test_what_lightnings_constructor_refuses_ours_does_with_an_error_of_both(lib, ours):
    missed = []
    for theirs, flags in zip(refused_flags(lib), refused_flags(lib), strict=True):
        with pytest.raises(Exception) as expected:
            lib.Trainer(**ON_CPU | theirs)
        with pytest.raises(rankwise.ConfigurationError) as refusal:
            ours(**ON_CPU | flags)
        assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
        missed += [] if isinstance(refusal.value, expected.type) else [(flags, expected.value)]
    assert missed == []


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="Lightning 2.5 unpickles everything")
def test_a_checkpoint_error_is_also_what_torch_or_the_file_system_raised(tmp_path):
    trainer = rankwise.Trainer(max_steps=1, **ON_CPU)
    trainer.fit(Model(), loader())
    trainer.save_checkpoint("plain.ckpt")
    torch.save(torch.load("plain.ckpt") | {"folder": tmp_path}, "with_object.ckpt")

    with pytest.raises(pickle.UnpicklingError) as untrusted:
        trainer.validate(Model(), loader(), ckpt_path="with_object.ckpt")
    with pytest.raises(OSError) as unwritable:
        trainer.save_checkpoint("plain.ckpt/inside.ckpt")

    assert isinstance(untrusted.value, rankwise.CheckpointError)
    assert isinstance(unwritable.value, rankwise.CheckpointError)


def test_a_failure_after_a_spawn_is_torchs_error_and_ours():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="shapes cannot be multiplied") as failure:
        rankwise.Trainer(max_steps=1, **ON_TWO).fit(BoringModel(), DataLoader(torch.ones(4, 3)))

    assert isinstance(failure.value, rankwise.RankFailedError)
    assert failure.value.error_index == failure.value.rank


def test_a_trainer_of_several_nodes_can_be_built_in_a_smaller_allocation():
    os.environ.update(SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="1")
    trainer = rankwise.Trainer(num_nodes=2, devices=2, **ON_CPU)

    with pytest.raises(rankwise.ConfigurationError, match="num_nodes=2, but this job has 1 node"):
        trainer.fit(Model(), loader())


def process_state():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    return dict(os.environ), handlers, torch.get_default_dtype(), torch.distributed.is_initialized()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", *OTHER_ENGINES])
def test_a_fit_leaves_the_process_as_it_was_and_complex_buffers_complex(strategy):
    del os.environ["GLOO_SOCKET_IFNAME"]
    before = process_state()
    for flags in (ON_CPU | {"devices": 1}, ON_TWO):
        model = Model()
        model.head.register_buffer("phase", torch.tensor([1 + 2j]))

        rankwise.Trainer(strategy=strategy, precision="bf16-true", max_steps=1, **flags).fit(model, loader(2))

        assert process_state() == before
        assert model.head.phase.item() == 1 + 2j


def test_lightnings_hints_that_are_false_here_are_not_given(tmp_path):
    (tmp_path / "srun").touch(mode=0o755)
    os.environ["PATH"] += f"{os.pathsep}{tmp_path}"

    def hints(kind, **flags):
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            result.warning_cache.clear()
            kind(max_epochs=1, **flags, **ON_CPU).fit(Model(), loader(), loader())
            warnings.warn("The `srun` command is available on your system but is not used, says a user", stacklevel=1)
        return [str(each.message) for each in given if re.search("srun|sync_dist", str(each.message))]

    assert len(hints(pl.Trainer)) > 1
    assert len(hints(rankwise.Trainer, strategy="ddp", devices=1)) == 1
