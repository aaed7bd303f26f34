"""How a loader is to be read, agreed among the ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, SequentialSampler

from rankwise.context import RankContext
from rankwise.data.indexed import IndexedReader
from rankwise.data.inspection import Source, is_map_style, is_split_already, length_of
from rankwise.data.purpose import Purpose, global_rows
from rankwise.data.reader import Reader
from rankwise.data.streams import StreamReader
from rankwise.data.substitutes import follows_its_sampler
from rankwise.errors import ConfigurationError
from rankwise.rank_zero import rank_zero_info


class _Facts(NamedTuple):
    indexed: bool
    split_already: bool
    rows: int | None = None
    batch_size: int | None = None
    drop_last: bool = False
    read_ahead: int | None = None
    """Where the order is shared piece by piece, which ranks must then ask for at the same steps."""


def choose_reader(context: RankContext, loader: Iterable[Any], purpose: Purpose) -> Reader:
    """Collective."""
    options = context.options
    if rows := global_rows(context, purpose):
        _check_rebatchable(context, loader, rows)
    if not is_map_style(loader):
        splits = options.shard_streams and options.use_distributed_sampler and not is_split_already(loader)
        return (StreamReader if splits else Reader)(context, loader, purpose)
    if context.world_size == 1 and purpose is not Purpose.TRAIN:
        return Reader(context, loader, purpose)
    # The probe may take a batch from a subclass that keeps one iterator for good, so spare those that stay unsplit.
    may_split = context.world_size > 1 and options.use_distributed_sampler and not is_split_already(loader)
    facts = context.world.gather_objects(_facts_of(loader, probe=may_split))
    split_already = any(fact.split_already for fact in facts)
    if not all(fact.indexed for fact in facts):
        if options.use_distributed_sampler and not split_already:
            if options.shard_streams:
                return StreamReader(context, loader, purpose)
            context.warn_once(
                f"{type(loader).__name__}.__iter__ does not take its batches from the loader's batch sampler, so each "
                "rank reads all of it. Pass shard_streams=True to deal its batches out to the ranks, or split it "
                "yourself, and pass use_distributed_sampler=False to say so."
            )
        return Reader(context, loader, purpose)
    same_rows = len({fact.rows for fact in facts}) == 1
    shared = not split_already and same_rows and (options.use_distributed_sampler or context.world_size == 1)
    if shared:
        _check_alike(facts)
        _warn_if_unshuffled(context, loader, purpose)
    elif options.use_distributed_sampler and not split_already:
        rank_zero_info("The ranks' %s differ in length, so each reads all of its own.", type(loader.dataset).__name__)
    reader = IndexedReader(context, loader, purpose, shared=shared)
    reader.common_rows = shared or (split_already and same_rows)
    return reader


def _check_rebatchable(context: RankContext, loader: Iterable[Any], rows: int) -> None:
    """On one rank too, so that a script which runs there runs on any number."""
    obstacle = _obstacle_to_rebatching(context, loader)
    if obstacle is None and is_map_style(loader):
        lengths = context.world.gather_objects(length_of(loader.dataset))
        if len(set(lengths)) > 1:
            obstacle = f"the ranks' datasets have {lengths} rows. Give every rank the whole dataset"
    if obstacle is not None:
        raise ConfigurationError(
            f"global_batch_size={rows} has to make the batches itself, from the rows of the training loader, but "
            f"{obstacle}, or drop global_batch_size."
        )


def _obstacle_to_rebatching(context: RankContext, loader: Iterable[Any]) -> str | None:
    plain = "Pass a DataLoader with batch_size="
    if not context.options.use_distributed_sampler:
        return "use_distributed_sampler=False leaves loaders alone. Drop that"
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} gives finished batches. {plain}"
    if is_split_already(loader):
        return "its sampler splits the data by rank already. Drop the DistributedSampler"
    if not is_map_style(loader):
        if loader.batch_size is None:
            return f"with batch_size=None its stream gives finished batches. {plain}"
        advice = "its dataset is a stream, which is left alone. Give all ranks the same one, with shard_streams=True"
        return None if context.options.shard_streams else advice
    if Source.of(loader).size is None:
        return f"its own batch sampler, or batch_size=None, decides them. {plain} and, for the order, sampler="
    if not getattr(loader, "in_order", True):
        return "with in_order=False the batches of two steps may swap. Drop that"
    if not follows_its_sampler(loader):
        return f"{type(loader).__name__}.__iter__ does not take them from the batch sampler. {plain}"
    return None


def _facts_of(loader: DataLoader[Any], *, probe: bool) -> _Facts:
    if probe and not follows_its_sampler(loader):
        return _Facts(indexed=False, split_already=is_split_already(loader))
    source = Source.of(loader)
    return _Facts(
        indexed=True,
        split_already=is_split_already(loader),
        rows=length_of(loader.dataset),
        batch_size=source.size,
        drop_last=source.drop_last,
        read_ahead=None if hasattr(source.sampler, "__len__") else loader.num_workers * (loader.prefetch_factor or 0),
    )


def _check_alike(facts: list[_Facts]) -> None:
    for field, name in (
        ("batch_size", "batch_size"),
        ("drop_last", "drop_last"),
        ("read_ahead", "num_workers * prefetch_factor"),
    ):
        values = [getattr(fact, field) for fact in facts]
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ConfigurationError(
                    f"A loader has {name}={values[0]} on rank 0 and {value} on rank {rank}, so it cannot be split "
                    "evenly. Build it alike on all ranks, or split it yourself with use_distributed_sampler=False."
                )


def _warn_if_unshuffled(context: RankContext, loader: DataLoader[Any], purpose: Purpose) -> None:
    in_order = type(Source.of(loader).sampler) is SequentialSampler
    if in_order and purpose is Purpose.TRAIN and context.world_size > 1:
        context.warn_once(
            "The training loader has shuffle=False, and is read in order, as on one device. "
            "Stock Lightning shuffles it on several devices: pass shuffle=True if you relied on that."
        )
