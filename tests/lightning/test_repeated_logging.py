"""A repeated ``self.log`` goes round Lightning's checks, and must still do what Lightning's does."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader

import rankwise
from tests.flags import QUIET
from tests.tasks import Line


class Repeating(Line):
    def __init__(self):
        super().__init__(width=1)
        self.seen = []

    def training_step(self, rows, index):
        value = rows.sum() + self.current_epoch
        self.log("step", value)
        self.log("half", value.bfloat16())
        self.log("both", value, on_epoch=True, batch_size=index + 1)
        self.log("shaped", value.reshape(1) if index % 2 else value, on_step=False, on_epoch=True, reduce_fx="max")
        self.log_dict({"mixed": float(value) if index == 2 else value}, on_epoch=True)
        value.neg_()  # what was logged must not follow
        return self.weight * value

    def validation_step(self, rows, index, dataloader_idx):
        self.log("val", rows.sum() * (dataloader_idx + 1) + self.global_step)

    def note(self, *_):
        self.seen.append({name: (value.dtype, value.tolist()) for name, value in self.trainer.callback_metrics.items()})

    on_train_batch_end = on_train_epoch_end = note


def fit(make, module):
    loader = DataLoader(torch.arange(9.0), batch_size=2)
    make(accelerator="cpu", devices=1, max_epochs=2, val_check_interval=3, **QUIET).fit(module, loader, [loader] * 2)
    return module.seen


def test_callbacks_see_what_stock_lightning_shows_them():
    assert fit(rankwise.Trainer, Repeating()) == fit(pl.Trainer, Repeating())


@pytest.mark.parametrize(
    ("value", "options", "error", "words"),
    [
        (torch.ones(()), {"reduce_fx": "sum"}, MisconfigurationException, "with different arguments"),
        (torch.ones(2), {}, ValueError, "must have a single element"),
    ],
)
def test_a_later_call_is_still_checked(value, options, error, words):
    class Changing(Repeating):
        def on_train_batch_start(self, rows, index):
            self.log("changing", value if index == 3 else torch.ones(()), **options if index == 3 else {})

    with pytest.raises(error, match=words):
        fit(rankwise.Trainer, Changing())


def test_an_override_of_log_sees_every_call():
    class Doubling(Repeating):
        def log(self, name, value, **options):
            super().log(name, 2 * value, **options)

    assert fit(rankwise.Trainer, Doubling()) == fit(pl.Trainer, Doubling())
