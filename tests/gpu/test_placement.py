"""What stock Lightning builds on the rank's device, or moves there, is there; and what it frees, we free."""

import gc
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

import rankwise
from tests.flags import QUIET
from tests.lightning.test_remote_ranks import check_remote_fit

pytestmark = pytest.mark.gpu
WIDTH = 64
ON_ONE = {"accelerator": "cuda", "devices": 1, "num_sanity_val_steps": 1, **QUIET}
REPLICATED = ["auto", "ddp"]
PARTITIONED = [
    "fsdp",
    "fsdp_cpu_offload",
    pytest.param("ddp_sharded", marks=pytest.mark.engine("fairscale")),
    pytest.param("deepspeed_stage_2", marks=pytest.mark.engine("deepspeed")),
    pytest.param("deepspeed_stage_3", marks=pytest.mark.engine("deepspeed")),
]
HOOKS = (
    *("setup", "on_fit_start", "on_train_start", "on_train_batch_start", "on_before_backward", "on_after_backward"),
    *("on_train_batch_end", "on_validation_start", "on_save_checkpoint", "on_train_end", "on_fit_end"),
)


def rows():
    return DataLoader(torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0)), batch_size=2)


class WithSharedState(torch.optim.SGD):
    """Keeps state that belongs to no parameter, in two shapes."""

    def step(self, closure=None):
        loss = super().step(closure)
        weight = self.param_groups[0]["params"][0].detach()
        self.state.setdefault("shared", {"sum": torch.zeros_like(weight)})["sum"] += weight
        self.state.setdefault("history", [torch.zeros_like(weight)])[0] += weight
        return loss


class Task(pl.LightningModule):
    def __init__(self, optimizer=torch.optim.AdamW, fails=False):
        super().__init__()
        self.optimizer, self.fails, self.lr, self.seen = optimizer, fails, 0.01, {}

    def note(self, where, *devices):
        self.seen.setdefault(where, set()).update(map(str, devices))

    def configure_model(self):
        if not hasattr(self, "layer"):
            self.layer, self.inner = nn.Linear(WIDTH, WIDTH), pl.LightningModule()
            self.metric = torchmetrics.MeanMetric()
            self.note("new tensors", torch.ones(1).device)

    def configure_optimizers(self):
        self.note("configure_optimizers", self.device, self.inner.device)
        return self.optimizer(self.parameters(), lr=self.lr)

    def training_step(self, batch):
        if self.fails and self.global_step:
            raise ZeroDivisionError
        loss = self.layer(batch).square().mean()
        self.metric.update(loss.detach())
        self.log_dict({"loss": loss, "number": 1.0, "metric": self.metric}, on_epoch=True, sync_dist=True)
        self.note("training_step", self.device, self.inner.device, batch.device, self.metric.mean_value.device)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean(), sync_dist=True)
        self.note("validation_step", self.device, batch.device)

    def on_train_epoch_end(self):
        self.note("logged", *(value.device for value in self.trainer.callback_metrics.values()))


def watching_hooks():
    def watcher(hook):
        return lambda trainer, module, *args, **kwargs: module.note(hook, module.device)

    return pl.callbacks.LambdaCallback(**{hook: watcher(hook) for hook in HOOKS})


def devices_seen(kind, **flags):
    task = Task()
    saves = pl.callbacks.ModelCheckpoint()
    trainer = kind(max_epochs=1, callbacks=[watching_hooks(), saves], **ON_ONE | {"enable_checkpointing": True} | flags)
    trainer.fit(task, rows(), rows())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(task, rows(), rows())
    with trainer.init_module():
        task.note("init_module", torch.ones(1).device)
    return task.seen


@pytest.mark.parametrize("strategy", REPLICATED + PARTITIONED)
def test_each_hook_of_two_fits_sees_the_devices_that_it_does_in_stock_lightning(strategy):
    expected, seen = devices_seen(pl.Trainer), devices_seen(rankwise.Trainer, strategy=strategy)
    assert expected["new tensors"] == expected["init_module"] == expected["training_step"] == {"cuda:0"}
    if strategy.startswith("fsdp"):  # a model that needs sharding does not fit the device
        expected |= {"new tensors": {"cpu"}, "init_module": {"cpu"}}
    elif strategy == "deepspeed_stage_3":  # which shards each layer as configure_model makes it
        expected |= {"init_module": {"cpu"}}
    assert seen == expected


@pytest.mark.parametrize("strategy", REPLICATED)
def test_optimizer_state_of_any_shape_is_on_the_device_after_a_resume_and_after_the_tuner(strategy):
    def trained(kind, **flags):
        torch.manual_seed(0)
        first = kind(max_epochs=1, **ON_ONE | flags)
        first.fit(Task(WithSharedState), rows())
        first.save_checkpoint("first.ckpt")
        resumed, task = kind(max_epochs=2, **ON_ONE | flags), Task(WithSharedState)
        resumed.fit(task, rows(), ckpt_path="first.ckpt")
        state = resumed.optimizers[0].state
        tuned = kind(max_epochs=1, **ON_ONE | flags)
        Tuner(tuned).lr_find(task, rows(), num_training=3, update_attr=False)
        tuned.fit(task, rows())
        return state["shared"], state["history"], task.layer.weight

    torch.testing.assert_close(trained(rankwise.Trainer, strategy=strategy), trained(pl.Trainer))


def bytes_left(kind, fails, **flags):
    before = torch.cuda.memory_allocated()
    trainer, task = kind(max_epochs=1, **ON_ONE | flags), Task(fails=fails)
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        trainer.fit(task, rows())  # a validation at the end would drop the gradients
    gc.collect()
    return torch.cuda.memory_allocated() - before


@pytest.fixture
def quick_collections():
    gc.freeze()  # which also keeps what earlier tests left from being freed in the middle of a measurement
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("quick_collections")
@pytest.mark.parametrize("strategy", REPLICATED + PARTITIONED)
def test_a_fit_that_has_ended_or_failed_holds_no_more_device_memory_than_stock_lightnings(strategy):
    for fails in (False, True):
        # Single numbers, such as a loss or a count of steps, take a block each. One weight is far larger.
        limit = bytes_left(pl.Trainer, fails) + WIDTH**2 * 2
        assert bytes_left(rankwise.Trainer, fails, strategy=strategy) < limit, f"{fails=}"


class InSubgroups(Task):
    def setup(self, stage):
        self.both, self.first = dist.new_group([0, 1]), dist.new_group([0])

    def training_step(self, batch):
        rank, strategy = float(self.global_rank), self.trainer.strategy
        self.log("both", rank, on_epoch=True, sync_dist=True, sync_dist_group=self.both)
        self.log("first", rank + 5, sync_dist=True, sync_dist_group=self.first)
        results = {
            "summed": strategy.reduce(torch.tensor(rank + 1, device=self.device), self.both, "sum"),
            "summed_from_cpu": strategy.reduce(torch.tensor(rank + 1), self.both, "sum"),
            "gathered": self.all_gather(rank + 2, self.both).prod(),
            "outside": strategy.reduce(torch.tensor(rank, device=self.device), self.first, "sum"),
        }
        self.log_dict(results, sync_dist=True, reduce_fx="max")
        return self.layer(batch).sum()


@pytest.mark.cards(2)
def test_a_users_group_reduces_and_gathers_and_the_caller_builds_off_the_device():
    trainer = rankwise.Trainer(strategy="ddp", launcher="spawn", max_steps=1, timeout=60, **ON_ONE | {"devices": 2})
    with trainer.init_module():
        assert torch.ones(1).is_cpu
    trainer.fit(InSubgroups(), rows())
    expected = {"both": 0.5, "both_step": 0.5, "both_epoch": 0.5, "first": 5.0, "outside": 1.0}
    expected |= {"summed": 3.0, "summed_from_cpu": 3.0, "gathered": 6.0}
    assert {name: value.item() for name, value in trainer.callback_metrics.items()} == expected


def test_a_rank_on_another_machine_sends_back_nothing_on_its_device():
    check_remote_fit("cuda")
