"""Lists and totals in which a module or a callback collects its steps' results, and which would count a filler."""

import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Number

import torch
from torch import Tensor

from rankwise.data.feed import Feed
from rankwise.lightning.internals.stock_types import Trainer

_MOST_ENTRIES = 256  # a dict, a list of lists or a tensor that is longer holds data


@contextmanager
def evaluating(trainer: Trainer, feed: Feed, *, filler: bool) -> Iterator[None]:
    """Around everything that is done with one evaluation batch."""
    with feed.evaluating(filler=filler), _watched(trainer, feed) if filler else nullcontext():
        yield


@contextmanager
def _watched(trainer: Trainer, feed: Feed) -> Iterator[None]:
    """Code that asks whether its batch is a filler is taken to deal with it."""
    lengths, totals = {name: len(found) for name, found in _lists_of(trainer)}, _totals_of(trainer)
    feed.was_asked_about_filler = False
    yield
    if feed.was_asked_about_filler:
        return
    for name, found in _lists_of(trainer):
        length = lengths.get(name, 0)
        # Not by default: an all_gather of the list, or of its concatenation, needs it equally long on all ranks.
        while feed.context.options.exact_lists and len(found) > length:
            found.pop()
        if len(found) > length:
            _warn_once(
                feed,
                name,
                "grew",
                "so whatever is computed from that list counts them twice. Append to it only `if not "
                "trainer.strategy.is_filler`. For a library's code, pass exact_lists=True to the Trainer or to "
                "register(), which takes such entries back and so leaves the ranks' lists unequally long.",
            )
    for name, total in _totals_of(trainer).items():
        if totals.get(name, total) != total:  # never taken back, since it may count steps that all ranks must share
            _warn_once(
                feed,
                name,
                "changed",
                "so if it is a running total, it counts them twice. Add to it only `if not "
                "trainer.strategy.is_filler`, or use a torchmetrics metric.",
            )


def _warn_once(feed: Feed, name: str, verb: str, advice: str) -> None:
    context = feed.context
    if name not in context.warned:
        context.warned.add(name)
        warnings.warn(  # not on rank zero alone, which seldom gets a filler
            f"{name} {verb} during a filler batch, which repeats rows to keep rank {context.rank} in step, {advice}",
            stacklevel=1,
        )


def _lists_of(trainer: Trainer) -> Iterator[tuple[str, list[object] | deque[object]]]:
    kinds: list[str] = []
    for owner in (trainer.lightning_module, *trainer.callbacks):
        kind = type(owner).__name__
        label = f"{kind} number {kinds.count(kind) + 1}" if kind in kinds else kind
        kinds.append(kind)
        for name, value in vars(owner).items():
            for path, found in _values_in(f"{label}.{name}", value, depth=2):
                if isinstance(found, list | deque):
                    yield path, found


def _totals_of(trainer: Trainer) -> dict[str, str]:
    """The module's numbers as text, so that NaN equals itself. Those of callbacks are mostly clocks and counters."""
    module, totals = trainer.lightning_module, {}
    for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
        for path, found in _values_in(f"{type(module).__name__}.{name}", value, depth=int(_is_own_dict(name, value))):
            if type(found) is Tensor and found.numel() <= _MOST_ENTRIES and _is_readable(found):
                totals[path] = str(found.tolist())
            elif isinstance(found, Number) and not isinstance(found, bool):
                totals[path] = str(found)
    return totals


def _is_own_dict(name: str, value: object) -> bool:
    return isinstance(value, dict) and name not in ("_parameters", "_buffers")


def _is_readable(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _values_in(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    yield name, value
    if depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_ENTRIES:
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _values_in(f"{name}[{key!r}]", member, depth - 1)
