"""TPUs and XLA's CPU devices, through torch-xla."""

from rankwise.strategies.xla.parallel import XLA
from rankwise.strategies.xla.single import SingleXLA

__all__ = ["XLA", "SingleXLA"]
