"""Names for strategies, accelerators, precisions, clusters and launchers. A name is a class plus preset arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar, overload

from rankwise import builtin
from rankwise.errors import ConfigurationError, suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Factory = TypeVar("Factory", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    """What a name stands for. ``target`` is a factory, or ``"module:attribute"`` to import when asked for."""

    name: str
    target: str | Callable[..., Any]
    description: str = ""
    presets: Mapping[str, Any] = field(default_factory=dict)


class Registry:
    """The names of one kind of part. Names ignore letter case."""

    def __init__(self, kind: str, group: str, base: str, builtins: builtin.Table) -> None:
        self.kind = kind
        self.group = group
        self._base = base
        self._entries = {name: Entry(name, *row) for name, row in builtins.items()}

    @overload
    def register(
        self, name: str, /, *, description: str | None = ..., override: bool = ..., **presets: Any
    ) -> Callable[[Factory], Factory]: ...

    @overload
    def register(
        self, name: str, factory: Factory, /, *, description: str | None = ..., override: bool = ..., **presets: Any
    ) -> Factory: ...

    def register(
        self,
        name: str,
        factory: Callable[..., Any] | None = None,
        /,
        *,
        description: str | None = None,
        override: bool = False,
        **presets: Any,
    ) -> Any:
        """Give ``factory(**presets)`` a name. Without ``factory``, returns a class decorator."""
        if not isinstance(name, str) or name.strip().lower() in ("", "auto"):
            raise ConfigurationError(
                f"{name!r} cannot name a {self.kind}. Pass a non-empty string other than 'auto' first, "
                f'as in @register_{self.kind}("my_name").'
            )
        key = name.strip().lower()

        def add(target: Factory) -> Factory:
            if not callable(target):
                raise ConfigurationError(f"The {self.kind} {name!r} was given {target!r}. Pass its class instead.")
            if key in self._entries and not override:
                raise ConfigurationError(
                    f"The {self.kind} name {key!r} is already registered. "
                    "Choose another name, or pass override=True to replace it."
                )
            summary = (target.__doc__ or "").strip().partition("\n")[0]
            self._entries[key] = Entry(key, target, summary if description is None else description, presets)
            return target

        return add if factory is None else add(factory)

    def unregister(self, name: str) -> None:
        del self._entries[self.entry(name).name]

    def names(self, *, plugins: bool = True) -> list[str]:
        """Every name. Loads no plugin."""
        return sorted({*self._entries, *(self._plugins if plugins else ())})

    def __contains__(self, name: str) -> bool:
        key = name.strip().lower()
        return key in self._entries or key in self._plugins

    def entry(self, name: str) -> Entry:
        key = name.strip().lower()
        if key not in self:
            raise ConfigurationError(f"{self.kind}={name!r} is not a known name. {suggest(key, self.names())}")
        if key not in self._entries:
            self._load_plugin(key)
        return self._entries[key]

    def create(self, name: str, **arguments: Any) -> Any:
        """A new instance of the named part. ``arguments`` go over its presets."""
        entry = self.entry(name)
        factory = resolve_name(entry.target) if isinstance(entry.target, str) else entry.target
        try:
            part = factory(**{**entry.presets, **arguments})
        except TypeError as error:
            raise ConfigurationError(
                f"The {self.kind} {entry.name!r} could not be built: {error}. Check the arguments that it was "
                "registered with."
            ) from error
        base = resolve_name(self._base)
        if not isinstance(part, base):
            raise ConfigurationError(
                f"The {self.kind} {entry.name!r} gave a {type(part).__name__}. Register a subclass of "
                f"rankwise.{base.__name__}."
            )
        return part

    @cached_property
    def _plugins(self) -> dict[str, list[EntryPoint]]:
        from importlib.metadata import entry_points

        found: dict[str, list[EntryPoint]] = {}
        for point in entry_points(group=self.group):
            found.setdefault(point.name.lower(), []).append(point)
        return found

    def _load_plugin(self, key: str) -> None:
        points = self._plugins[key]
        if len(targets := sorted({point.value for point in points})) > 1:
            raise ConfigurationError(
                f"Several installed plugins claim the {self.kind} name {key!r}: {', '.join(targets)}. "
                "Uninstall all but one."
            )
        try:
            target = points[0].load()
        except (Exception, SystemExit) as error:
            package = points[0].dist.name if points[0].dist else "its package"
            raise ConfigurationError(
                f"The {self.kind} plugin {key!r} ({points[0].value}) failed to load: "
                f"{type(error).__name__}: {error}. Repair or reinstall {package}."
            ) from error
        if key not in self._entries:  # importing it may have run a decorator, which knows the presets
            self.register(key, target)


STRATEGIES = Registry("strategy", "rankwise.strategies", "rankwise.strategies:Strategy", builtin.STRATEGIES)
ACCELERATORS = Registry(
    "accelerator", "rankwise.accelerators", "rankwise.accelerators:Accelerator", builtin.ACCELERATORS
)
PRECISIONS = Registry("precision", "rankwise.precisions", "rankwise.precision:Precision", builtin.PRECISIONS)
CLUSTERS = Registry("cluster", "rankwise.clusters", "rankwise.clusters:Cluster", builtin.CLUSTERS)
LAUNCHERS = Registry("launcher", "rankwise.launchers", "rankwise.launchers:Launcher", builtin.LAUNCHERS)

register_strategy = STRATEGIES.register
"""``register_strategy(name, factory=None, /, *, description=None, override=False, **presets)``

Make ``strategy=name`` mean ``factory(**presets)``. Without ``factory``, it is a class decorator. ``description`` is
what ``rankwise list`` shows, and ``override`` allows a name that is taken.
"""
register_accelerator = ACCELERATORS.register
"""Give an ``Accelerator`` a name for ``accelerator=``. The arguments are those of ``register_strategy``."""
register_precision = PRECISIONS.register
"""Give a ``Precision`` a name for ``precision=``. The arguments are those of ``register_strategy``."""
register_cluster = CLUSTERS.register
"""Give a ``Cluster`` a name for ``cluster=``, and have it detected. Its arguments are as for ``register_strategy``."""
register_launcher = LAUNCHERS.register
"""Give a ``Launcher`` a name for ``launcher=``. The arguments are those of ``register_strategy``."""
