"""Lists of the private names that rankwise uses in other libraries, so that an upgrade fails early and by name."""

import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType

from packaging.version import Version

from rankwise.errors import ConfigurationError

TESTED_TORCH = ("2.9", "2.14")


@dataclass(frozen=True, eq=False)
class Borrowed:
    package: str
    tested: tuple[str, str]
    """The oldest and the newest release. "2.14" covers 2.14.1."""
    names: Mapping[str, str]
    """By "module" or "module:Class", its attributes and those that its source assigns. "new|old" accepts either."""

    def missing(self) -> list[str]:
        wanted = [(owner, name) for owner, names in self.names.items() for name in names.split()]
        return [f"{owner}.{name}" for owner, name in wanted if not any(_has(owner, each) for each in name.split("|"))]

    def require(self) -> None:
        """Call before the names are used. On a tested release it only compares versions."""
        found, (oldest, newest) = import_module(self.package).__version__, self.tested
        limit = Version(newest).release
        if Version(found).release[: len(limit)] > limit and (gone := self.missing()):
            releases = newest if oldest == newest else f"{oldest} to {newest}"
            raise ConfigurationError(
                f"{self.package} {found} no longer has {', '.join(gone)}, which rankwise uses. rankwise is tested "
                f"with {self.package} {releases}: install such a release, or a newer rankwise."
            )


def _has(path: str, name: str) -> bool:
    try:
        owner = resolve_name(path)
    except (ImportError, AttributeError):
        return False
    kinds = getattr(owner, "__mro__", [owner])
    return hasattr(owner, name) or any(name in _assigned_in(inspect.getmodule(kind)) for kind in kinds)


@cache
def _assigned_in(module: ModuleType) -> set[str]:
    """Attributes of instances cannot be seen on their class."""
    if not getattr(module, "__file__", "").endswith(".py"):
        return set()
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    fields = {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    return fields | {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
