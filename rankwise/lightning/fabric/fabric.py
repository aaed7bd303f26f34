"""``rankwise.Fabric``."""

import lightning.fabric

from rankwise.lightning.fabric.drop_in import DropInFabric


class Fabric(DropInFabric, lightning.fabric.Fabric):
    """Lightning's Fabric, resolved by rankwise.

    It takes Lightning's flags, ``cluster``, ``sync_batchnorm`` and the fields of ``rankwise.options.Options``.
    """
