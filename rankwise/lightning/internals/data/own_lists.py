"""Lists in which a module or a callback collects its steps' results, and which would count a filler's rows again."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from rankwise.data.feed import Feed
from rankwise.lightning.internals.stock_types import Trainer

_MOST_ENTRIES = 256  # a dict or a list of lists that is longer holds data


@contextmanager
def evaluating(trainer: Trainer, feed: Feed, *, filler: bool) -> Iterator[None]:
    """Around everything that is done with one evaluation batch."""
    with feed.evaluating(filler=filler), _watched(trainer, feed) if filler else nullcontext():
        yield


@contextmanager
def _watched(trainer: Trainer, feed: Feed) -> Iterator[None]:
    """Code that asks whether its batch is a filler is taken to deal with it."""
    before = {name: len(found) for name, found in _lists_of(trainer)}
    feed.was_asked_about_filler = False
    yield
    if feed.was_asked_about_filler:
        return
    for name, found in _lists_of(trainer):
        if len(found) <= (length := before.get(name, 0)):
            continue
        # Not by default: an all_gather of the list, or of its concatenation, needs it equally long on all ranks.
        if feed.context.options.exact_lists:
            del found[length:]
        elif name not in feed.context.warned:
            feed.context.warned.add(name)
            warnings.warn(  # not on rank zero alone, which seldom gets a filler
                f"{name} grew during a filler batch, which repeats rows to keep rank {feed.context.rank} in step, so "
                "whatever is computed from that list counts them twice. Append to it only `if not "
                "trainer.strategy.is_filler`. For a library's code, pass exact_lists=True to the Trainer or to "
                "register(), which takes such entries back and so leaves the ranks' lists unequally long.",
                stacklevel=1,
            )


def _lists_of(trainer: Trainer) -> Iterator[tuple[str, list[object]]]:
    kinds: list[str] = []
    for owner in (trainer.lightning_module, *trainer.callbacks):
        kind = type(owner).__name__
        label = f"{kind} number {kinds.count(kind) + 1}" if kind in kinds else kind
        kinds.append(kind)
        for name, value in vars(owner).items():
            yield from _lists_in(f"{label}.{name}", value, depth=2)


def _lists_in(name: str, value: object, depth: int) -> Iterator[tuple[str, list[object]]]:
    if isinstance(value, list):
        yield name, value
    if depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_ENTRIES:
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _lists_in(f"{name}[{key!r}]", member, depth - 1)
