"""A fit resumed from any moment at which a checkpoint can be saved, against the unbroken fit."""

import json
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import rankwise
from tests.data.rows import Buckets, Rows, StatefulStream, Stream, flags, flat, seed, steps
from tests.flags import QUIET

PERSISTENT = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}


class NoisyStateful(StatefulStream):
    """Draws from the generator that dropout uses."""

    def __iter__(self):
        return (row + 20 * int(torch.randint(3, ())) for row in super().__iter__())


def combined(mode):
    return lambda size, _: CombinedLoader(
        [DataLoader(Rows(8), size, shuffle=True), DataLoader(Rows(20), size, shuffle=True)], mode
    )


def own_rows(trainer):
    return range(trainer.global_rank, 20, trainer.world_size)


LOADERS = {
    "shuffled": lambda size, _: DataLoader(Rows(20), size, shuffle=True),
    "long": lambda size, _: DataLoader(Rows(60), size, shuffle=True),
    "workers": lambda size, _: DataLoader(Rows(20), size, shuffle=True, **PERSISTENT),
    "buckets": lambda size, _: DataLoader(Rows(9), batch_sampler=Buckets(9)),
    "stateful": lambda size, _: StatefulDataLoader(Rows(20), size, shuffle=True),
    "stream": lambda size, trainer: DataLoader(Stream(own_rows(trainer)), size),
    "stateful stream": lambda size, trainer: StatefulDataLoader(StatefulStream(own_rows(trainer)), size),
    "noisy stream": lambda size, trainer: StatefulDataLoader(NoisyStateful(own_rows(trainer)), size),
    "cycled": combined("max_size_cycle"),
    "max_size": combined("max_size"),
}


class Model(pl.LightningModule):
    """Writes down what it sees and does, a file a rank."""

    def __init__(self, record, loader="shuffled", size=4, dropout=0.5):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 15), nn.Tanh(), nn.Dropout(dropout), nn.Linear(15, 1))
        self.record, self.loader, self.size = record, loader, size

    def note(self, *event):
        with Path(f"{self.record}.{self.global_rank}").open("a") as file:
            print(json.dumps(event), file=file)

    def train_dataloader(self):
        return LOADERS[self.loader](self.size, self.trainer)

    def val_dataloader(self):
        return DataLoader(Rows(5), 2, **(PERSISTENT if self.loader == "workers" else {}))

    def loss(self, rows):
        return (self.net(rows[:, None] / 20) - (rows[:, None] % 3)).square().mean()

    def training_step(self, batch, index):
        rows = torch.cat([part for part in batch if part is not None]) if isinstance(batch, list) else batch
        self.note("train", self.current_epoch, index, self.global_step, rows.tolist())
        self.log("row", rows.float().mean(), on_step=False, on_epoch=True, sync_dist=True, batch_size=len(rows))
        return self.loss(rows)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch) + self.global_step, sync_dist=True)  # rises, so the plateau is always met

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.note("validate", self.global_step)

    def on_train_epoch_end(self):
        if self.trainer.global_step != self.trainer.max_steps:
            self.note("epoch", self.current_epoch, round(float(self.trainer.callback_metrics["row"]), 3))

    def configure_optimizers(self):
        _ = self.trainer.estimated_stepping_batches  # iterates the loader early
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss"},
        ]


class SaveEverywhere(pl.callbacks.Checkpoint):
    """Saves at each hook of the second epoch, under a name that says how many events came before."""

    def save(self, trainer, module, hook):
        if trainer.current_epoch == 1 and not trainer.sanity_checking:
            trainer.save_checkpoint(f"{len(events(module.record, trainer.global_rank)):03}-{hook}.ckpt")

    def on_train_batch_start(self, trainer, module, *_):
        self.save(trainer, module, "batch_start")

    def on_train_batch_end(self, trainer, module, *_):
        self.save(trainer, module, "batch_end")

    def on_validation_end(self, trainer, module):
        self.save(trainer, module, "validation_end")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, module, "epoch_end")


def events(record, rank=0):
    path = Path(f"{record}.{rank}")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def fit(record, devices=1, resume=None, strategy="ddp", model=None, **options):
    seed(99 if resume else 0)
    module = Model(str(Path(record).absolute()), **({"size": 4 // devices} | (model or {})))
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in options.get("callbacks", []))
    options["enable_checkpointing"] = saves
    trainer = rankwise.Trainer(**flags(devices, strategy), **(QUIET | {"max_epochs": 3} | options))
    trainer.fit(module, ckpt_path=resume)
    return trainer, torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def checkpoints():
    return sorted(path.name for path in Path().glob("*.ckpt"))


def assert_resumes_alike(paths, weights, devices=1, rewinds=False, **options):
    for path in paths:
        _, resumed = fit(path + ".run", devices, path, **options)
        for rank in range(devices):
            unbroken, found = events("unbroken", rank), events(path + ".run", rank)
            done = int(path[:3])
            if rewinds:
                assert done - 3 <= len(unbroken) - len(found) <= done, path
                done = len(unbroken) - len(found)
            assert found == unbroken[done:], path
        assert torch.equal(resumed, weights), path


@pytest.mark.parametrize("loader", [name for name in LOADERS if name != "long"])
def test_one_device_resumes_bit_equal_from_every_hook(loader):
    options = {"model": {"loader": loader}}
    _, weights = fit("unbroken", callbacks=[SaveEverywhere()], **options)
    assert len(checkpoints()) == 12
    assert_resumes_alike(checkpoints()[::3] if loader == "workers" else checkpoints(), weights, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 2},
        {"limit_train_batches": 3},
        {"reload_dataloaders_every_n_epochs": 1},
        {"max_steps": 14},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_trainers_flags_do_not_disturb_it(options):
    _, weights = fit("unbroken", callbacks=[SaveEverywhere()], **options)
    assert_resumes_alike(checkpoints(), weights, **options)


def test_a_save_between_optimizer_steps_goes_back_to_the_last_one():
    options = {"accumulate_grad_batches": 2, "val_check_interval": 3}
    _, weights = fit("unbroken", callbacks=[SaveEverywhere()], **options)
    assert_resumes_alike(checkpoints(), weights, rewinds=True, **options)


@pytest.mark.parametrize("loader", ["shuffled", "noisy stream"])
def test_two_ranks_resume_bit_equal(loader):
    options = {"model": {"loader": loader}, "devices": 2}
    _, weights = fit("unbroken", callbacks=[SaveEverywhere()], **options)
    paths = checkpoints()
    assert_resumes_alike([paths[3], paths[-3], paths[-1]] if loader == "shuffled" else [paths[3]], weights, **options)


class StopAt(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 7


@pytest.mark.parametrize(
    ("devices", "stop"),
    [(1, {"max_steps": 7}), (1, {"max_steps": 5}), (1, {"callbacks": [StopAt()]}), (2, {"max_steps": 7})],
    ids=["max_steps", "max_steps at an epoch's end", "should_stop", "spawned"],
)
def test_a_save_after_a_fit_that_stopped_early_goes_on_in_the_same_epoch(devices, stop):
    _, weights = fit("unbroken", devices)
    fit("first", devices, **stop)[0].save_checkpoint("stopped.ckpt")
    _, resumed = fit("second", devices, "stopped.ckpt")

    def trained(record):
        return [event for event in events(record) if event[0] == "train"]

    assert trained("first") + trained("second") == trained("unbroken")
    assert torch.equal(resumed, weights)


class Crash(pl.Callback):
    def on_before_backward(self, trainer, *_):
        if trainer.global_step == 7:
            raise KeyError("mid-step")


def test_a_save_after_an_exception_on_one_device_repeats_only_the_unfinished_step():
    _, weights = fit("unbroken")
    seed(0)
    module, trainer = Model("first"), rankwise.Trainer(**flags(1), **QUIET, max_epochs=3, callbacks=[Crash()])
    with pytest.raises(KeyError, match="mid-step"):
        trainer.fit(module)
    trainer.save_checkpoint("crashed.ckpt")
    assert torch.equal(fit("second", resume="crashed.ckpt")[1], weights)
    assert events("second") == events("unbroken")[len(events("first")) - 1 :]  # the epoch's logged mean too


def test_a_resumed_fit_can_be_resumed():
    _, weights = fit("unbroken", model={"loader": "cycled"})
    path = None
    for stop in (2, 3, 6, 9, -1):
        trainer, resumed = fit(f"to{stop}", resume=path, model={"loader": "cycled"}, max_steps=stop)
        trainer.save_checkpoint(path := f"{stop}.ckpt")
    assert torch.equal(resumed, weights)


def test_model_checkpoints_own_file_after_max_steps_does_too():
    _, weights = fit("unbroken")
    checkpointer = pl.callbacks.ModelCheckpoint(".")
    fit("first", max_steps=7, callbacks=[checkpointer])
    assert torch.equal(fit("second", resume=checkpointer.best_model_path)[1], weights)


def trained_steps(record, devices):
    return steps([[event[-1] for event in events(record, rank) if event[0] == "train"] for rank in range(devices)])


def test_a_ring_of_engines_and_world_sizes_ends_where_one_process_does():
    def model(devices):
        return {"loader": "long", "size": 12 // devices, "dropout": 0.0}

    _, weights = fit("unbroken", model=model(1))
    seen, path = [], None
    for strategy, devices, stop in (("ddp", 2, 2), ("fsdp", 3, 7), ("deepspeed_stage_3", 2, 11), ("ddp", 1, -1)):
        record = f"{strategy}{devices}"
        checkpointer = pl.callbacks.ModelCheckpoint(record, every_n_train_steps=max(stop, 1))
        options = {"max_steps": stop, "callbacks": [checkpointer]}
        _, resumed = fit(record, devices, path, strategy, model(devices), **options)
        seen, path = seen + trained_steps(record, devices), checkpointer.best_model_path
    assert seen == trained_steps("unbroken", 1)
    torch.testing.assert_close(resumed, weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("devices", "size"), [(1, 7), (1, 50), (3, 1)])
def test_another_global_batch_neither_repeats_nor_misses_a_row(devices, size):
    fit("first", model={"loader": "long", "size": 6}, max_steps=3)[0].save_checkpoint("stopped.ckpt")
    fit("second", devices, "stopped.ckpt", model={"loader": "long", "size": size}, max_epochs=1)
    assert sorted(flat(trained_steps("first", 1) + trained_steps("second", devices))) == list(range(60))
    assert [event[0] for event in events("second")[-2:]] == ["validate", "epoch"]
    assert events("second")[-1][-1] == pytest.approx(29.5)


@pytest.mark.parametrize("loader", ["shuffled", "workers", "stateful", "noisy stream", "cycled"])
def test_one_device_sees_the_rows_and_draws_of_stock_lightning(loader):
    _, weights = fit("ours", model={"loader": loader})
    seed(0)
    module = Model("stock", loader)
    pl.Trainer(accelerator="cpu", max_epochs=3, **QUIET).fit(module)
    assert events("ours") == events("stock")
    assert torch.equal(weights, nn.utils.parameters_to_vector(module.parameters()))


def test_a_stock_checkpoint_resumes_as_it_does_in_stock_lightning():
    seed(0)
    checkpointer = pl.callbacks.ModelCheckpoint(".", every_n_train_steps=7)
    stock = {"accelerator": "cpu", "max_epochs": 3} | QUIET
    pl.Trainer(**stock | {"callbacks": [checkpointer], "enable_checkpointing": True, "max_steps": 7}).fit(
        Model("first", "stateful")
    )
    fit("ours", resume=checkpointer.best_model_path, model={"loader": "stateful"})
    seed(99)
    pl.Trainer(**stock).fit(Model("stock", "stateful"), ckpt_path=checkpointer.best_model_path)
    assert events("ours") == events("stock") != []
