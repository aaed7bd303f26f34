"""Lightning's optimization features on two ranks, against stock Lightning in one process."""

import copy
import os

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import rankwise
from tests.flags import ON_CPU, SILENT
from tests.tasks import ROWS, Regression, sgd


class TwoOptimizers(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows):
        for optimizer, target in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward((self(rows) - target).square().mean())
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        return torch.zeros(())

    def validation_step(self, rows):
        pass

    def configure_optimizers(self):
        return [sgd(self.first), sgd(self.second)]


class ManualClosure(TwoOptimizers):
    def training_step(self, rows):
        def closure():
            self.optimizers().zero_grad()
            with self.trainer.strategy.block_backward_sync() if self.trainer.world_size > 1 else torch.enable_grad():
                self.manual_backward(self(rows).abs().mean())
            self.manual_backward(Regression.training_step(self, rows))
            nn.utils.clip_grad_norm_(self.parameters(), 0.5)  # torch's own: the gradients must be averaged by now

        self.optimizers().step(closure=closure)

    configure_optimizers = Regression.configure_optimizers


class OnPlateau(Regression):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val"}


class SecondOrder(Regression):
    def __init__(self):
        super().__init__()
        self.double()

    def forward(self, rows):
        return super().forward(rows.double())

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, line_search_fn="strong_wolfe")


class OwnBackward(Regression):
    def backward(self, loss):
        (0.5 * loss).backward()

    def on_before_optimizer_step(self, optimizer):
        self.second.bias.grad.square_()


def ours(**flags):
    return rankwise.Trainer(**{"strategy": "ddp_spawn", "devices": 2, "max_epochs": 3, "timeout": 60} | ON_CPU | flags)


def loaders(ranks):
    return DataLoader(ROWS, 6 // ranks), DataLoader(ROWS[:7], 2)


@pytest.mark.parametrize("make", [TwoOptimizers, ManualClosure, OnPlateau, SecondOrder, OwnBackward])
def test_two_ranks_train_like_stock_lightning_in_one_process(make):
    expected, model = make(), make()
    pl.Trainer(devices=1, max_epochs=3, **ON_CPU).fit(expected, *loaders(1))

    ours().fit(model, *loaders(2))

    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


class Gathers(Regression):
    def training_step(self, rows):
        outputs = self(rows)
        if self.trainer.world_size > 1:
            outputs = self.all_gather(outputs, sync_grads=True)
        return (outputs.std() - 1).square() + outputs.mean()


def test_gradients_flow_through_all_gather():
    expected, model = Gathers(), Gathers()
    pl.Trainer(devices=1, max_epochs=3, **ON_CPU).fit(expected, loaders(1)[0])

    ours().fit(model, loaders(2)[0])

    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_after_a_spawn_or_fork_the_parent_has_what_one_process_would(strategy):
    expected, model = Regression(), Regression()
    saver = ModelCheckpoint("stock", monitor="val")
    stock = pl.Trainer(accelerator="cpu", devices=1, max_epochs=3, callbacks=saver, **SILENT)
    stock.fit(expected, *loaders(1))
    trainer = ours(strategy=strategy, callbacks=ModelCheckpoint("ours", monitor="val"), enable_checkpointing=True)

    trainer.fit(model, *loaders(2))

    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)
    torch.testing.assert_close(trainer.callback_metrics, stock.callback_metrics)
    assert (trainer.global_step, trainer.current_epoch, trainer.state.finished) == (12, 3, True)
    best, stock_best = (each.checkpoint_callback.best_model_path for each in (trainer, stock))
    assert best == os.path.abspath(os.path.join("ours", os.path.basename(stock_best)))
    results, stock_results = (each.test(dataloaders=loaders(1)[1], ckpt_path="best") for each in (trainer, stock))
    assert results == [pytest.approx(stock_results[0], abs=1e-6)]


class BuiltInSetup(Regression):
    def setup(self, stage):
        if not hasattr(self, "third"):
            self.third = nn.Linear(1, 1)

    def forward(self, rows):
        return self.third(super().forward(rows))


def test_layers_built_in_the_ranks_come_back_to_the_parent():
    model, trainer = BuiltInSetup(), ours()
    before = copy.deepcopy(model.first.weight)

    trainer.fit(model, *loaders(2))

    assert not torch.equal(model.first.weight, before)
    assert model.training_step(ROWS[:7]).item() == pytest.approx(trainer.callback_metrics["val"].item(), abs=1e-6)


def test_the_loss_scale_is_saved_where_stock_lightning_keeps_it_and_restored():
    small = rankwise.Precision("16-mixed", autocast="float16", scale_loss=True, scaler_options={"init_scale": 64.0})
    first = ours(precision=small, max_epochs=1, enable_checkpointing=True)
    first.fit(Regression(), *loaders(2))
    path = first.checkpoint_callback.best_model_path

    resumed = ours(precision="16-mixed", max_epochs=2, enable_checkpointing=True)
    resumed.fit(Regression(), *loaders(2), ckpt_path=path)

    assert torch.load(path)["MixedPrecision"]["scale"] == resumed.scaler.get_scale() == 64.0
