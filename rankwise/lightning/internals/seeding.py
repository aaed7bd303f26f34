"""``seed_everything`` on several ranks."""

import zlib

from rankwise.collectives import Collective
from rankwise.data import randomness
from rankwise.lightning.internals.namespace import Namespace


def reseed_if_apart(world: Collective, namespace: Namespace) -> None:
    """Collective. Lightning seeds its ranks again before each call, and a ``random_split`` in ``setup`` may rely on it.

    It does not on one device, so ranks that still agree go on from where they are, and draw one process's order.
    """
    if len(set(world.gather_objects(zlib.crc32(randomness.encode(randomness.capture()).encode())))) > 1:
        namespace.fabric("utilities.seed").reset_seed()
