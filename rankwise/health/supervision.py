"""What runs beside a rank while it works."""

from collections.abc import Iterator
from contextlib import contextmanager

from rankwise.collectives.rendezvous import Seat
from rankwise.options import Options


@contextmanager
def supervised(seat: Seat, options: Options) -> Iterator[None]:
    """Entered on every rank before it joins the others, and left when its work has returned or raised."""
    yield
