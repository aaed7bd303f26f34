"""What this machine has. The one impure input of resolving, so tests and tools can pass another."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata

from rankwise.accelerators import Accelerator
from rankwise.accelerators.cpu import usable_cores
from rankwise.connector.threads import threads_were_changed


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The devices, cores and packages that ``resolve`` plans for. ``Machine.detect()`` describes this one."""

    devices: Mapping[str, int] | None = None
    """Device counts by accelerator name. None asks each accelerator, and only when it is considered."""
    cores: int = 1
    threads_are_set: bool = False
    """The program has called ``torch.set_num_threads`` itself."""
    interactive: bool = False
    """There is no script that other ranks could run: a notebook, a REPL or code on standard input."""
    version_of: Callable[[str], str | None] = installed_version

    @classmethod
    def detect(cls) -> Machine:
        return cls(cores=usable_cores(), threads_are_set=threads_were_changed(), interactive=_is_interactive())

    def count(self, accelerator: Accelerator) -> int:
        if self.devices is None:
            return accelerator.count()
        return self.devices.get(accelerator.name, int(accelerator.name == "cpu"))


def _is_interactive() -> bool:
    shell = sys.modules.get("IPython")
    in_ipython = shell is not None and shell.get_ipython() is not None
    return in_ipython or hasattr(sys, "ps1") or bool(sys.flags.interactive) or sys.argv[:1] in ([], [""], ["-"])
