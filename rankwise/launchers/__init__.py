"""How ranks start and end."""

from rankwise.collectives.rendezvous import Rendezvous
from rankwise.launchers.base import Launcher, launcher_named

__all__ = ["Launcher", "Rendezvous", "launcher_named"]
