"""``rankwise.Trainer``."""

import lightning.pytorch as pl

from rankwise.lightning.drop_in import DropIn, drop_in


@drop_in
class Trainer(DropIn, pl.Trainer):
    """Lightning's Trainer, resolved by rankwise.

    It takes Lightning's flags, ``cluster`` and the fields of ``rankwise.options.Options``.
    """
