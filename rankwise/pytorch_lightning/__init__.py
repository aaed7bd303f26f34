"""``rankwise.Trainer`` for projects that ``import pytorch_lightning``."""

import pytorch_lightning as pl

from rankwise.lightning.drop_in import DropIn, drop_in

__all__ = ["Trainer"]


@drop_in
class Trainer(DropIn, pl.Trainer):
    """pytorch_lightning's Trainer, resolved by rankwise.

    It takes Lightning's flags, ``cluster`` and the fields of ``rankwise.options.Options``.
    """
