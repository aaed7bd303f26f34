"""How ranks start and end."""

from rankwise.launchers.base import InProcess, Launcher, Work
from rankwise.launchers.script import Script
from rankwise.launchers.spawn import Fork, Spawn

LAUNCHERS: dict[str, type[Launcher]] = {
    "in_process": InProcess,
    "external": InProcess,
    "subprocess": Script,
    "spawn": Spawn,
    "fork": Fork,
}

__all__ = ["LAUNCHERS", "Launcher", "Work"]
