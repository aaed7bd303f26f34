"""What ``rankwise.Trainer`` adds to Lightning's, for either namespace. It only translates flags."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from rankwise.checkpoints.files import PathLike
from rankwise.connector.flags import is_auto
from rankwise.errors import ConfigurationError, suggest
from rankwise.lightning.bridge import Bridge
from rankwise.lightning.exceptions import as_lightnings_too
from rankwise.lightning.internals.callbacks import tuner
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.lightning.registration import registered
from rankwise.lightning.signature import OWN_KEYWORDS, Keywords, extended_signature
from rankwise.lightning.translation import legacy
from rankwise.rank_zero import rank_zero_deprecation, rank_zero_warn

T = TypeVar("T", bound=type)


class UnknownFlagError(ConfigurationError, TypeError):
    """A TypeError too, for callers who try a keyword to learn Lightning's version."""


class DropIn(Keywords):
    """The first base of each namespace's Trainer."""

    _resume_from: PathLike | None = None

    @property
    def num_gpus(self) -> int:
        """The GPUs that this node trains on, as in Lightning 1.x."""
        trainer = cast(Trainer, self)
        return trainer.num_devices if trainer.strategy.root_device.type in ("cuda", "mps") else 0

    @property
    def training_type_plugin(self) -> object:
        """Lightning 1.x's name for ``strategy``."""
        return cast(Trainer, self).strategy


def drop_in(trainer_class: T) -> T:
    """Give a subclass of ``DropIn`` and of a Lightning Trainer the methods whose signatures are that Lightning's."""
    stock = trainer_class.__bases__[-1]
    namespace = Namespace.of(stock)
    methods = {name: _entry_point(trainer_class, namespace, name) for name in ("fit", "validate", "test", "predict")}
    for name, method in (methods | {"__init__": _constructor(trainer_class, namespace)}).items():
        method.__qualname__ = f"{trainer_class.__qualname__}.{name}"
        setattr(trainer_class, name, method)
    return trainer_class


def _constructor(trainer_class: Any, namespace: Namespace) -> Callable[..., None]:
    stock_init = trainer_class.__bases__[-1].__init__
    signature = extended_signature(stock_init)
    known = [name for name in signature.parameters if name not in ("self", "lightning_1_flags")]

    def __init__(self: Any, **keywords: Any) -> None:
        with as_lightnings_too(namespace):
            modernised = legacy.Modernised(namespace, keywords)
        flags = modernised.keywords
        given = {name: flags.pop(name) for name in OWN_KEYWORDS if name in flags}
        options = {name: value for name, value in given.items() if not _is_unset(name, value)}
        next_init = super(trainer_class, self).__init__
        if next_init.__func__ is stock_init:  # a library's Trainer in between may have keywords of its own
            _refuse_unknown(flags, known)
        for warning in modernised.warnings:
            rank_zero_deprecation(warning, stacklevel=2)
        with registered(namespace, options):
            next_init(**flags)
        self._resume_from = modernised.resume_from
        from_1_x = modernised.warnings and isinstance(self.strategy, Bridge)
        if from_1_x and (change := legacy.changed_meaning(self.strategy.plan.strategy)):
            rank_zero_warn(change, stacklevel=2)

    __init__.__doc__ = stock_init.__doc__
    vars(__init__)["__signature__"] = signature
    return __init__


def _is_unset(name: str, value: object) -> bool:
    return value is None if OWN_KEYWORDS[name] is None else is_auto(value)


def _refuse_unknown(flags: dict[str, object], known: list[str]) -> None:
    for name in flags:
        if name not in known:
            closest = suggest(name, [*known, *legacy.FLAGS]).partition("Choose from")[0]
            raise UnknownFlagError(
                f"Trainer() got an unexpected keyword argument {name!r}. {closest}"
                "If it is a flag of Lightning 1.x, Lightning's upgrade guide names its successor."
            )


def _entry_point(trainer_class: type, namespace: Namespace, name: str) -> Callable[..., Any]:
    stock_method = getattr(trainer_class.__bases__[-1], name)

    @wraps(stock_method)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if hasattr(argument, "prepare_data"):  # a module or a data module
                with as_lightnings_too(namespace):
                    namespace.refuse_other(argument)
        run = getattr(super(trainer_class, self), name)
        if name != "fit" or self._resume_from is None:
            return run(*args, **kwargs)
        call = inspect.signature(stock_method).bind(self, *args, **kwargs)
        if str(call.arguments.get("ckpt_path") or self._resume_from) != str(self._resume_from):
            raise ConfigurationError(
                f"fit(ckpt_path={call.arguments['ckpt_path']!r}) was called, but the Trainer has "
                f"resume_from_checkpoint={self._resume_from!r}. Keep one of them."
            )
        call.arguments["ckpt_path"] = self._resume_from
        result = run(*call.args[1:], **call.kwargs)
        if not tuner.is_tuning(self):
            self._resume_from = None  # as in 1.x, a second fit goes on from the first
        return result

    return method
