"""What a loader is read for, which decides how its last step is split."""

from __future__ import annotations

import enum

from rankwise.context import RankContext
from rankwise.data.splitting import BatchSplit, GlobalBatchSplit, Tail


class Purpose(enum.Enum):
    TRAIN = enum.auto()
    EVALUATE = enum.auto()
    PREDICT = enum.auto()


def global_rows(context: RankContext, purpose: Purpose) -> int | None:
    """The rows of one step, where the loader's batch size does not decide them."""
    return context.options.global_batch_size if purpose is Purpose.TRAIN else None


def batch_split_for(
    context: RankContext, purpose: Purpose, size: int | None, drop_last: bool, *, split: bool = True
) -> BatchSplit:
    index, parts = context.data_replica if split else (0, 1)
    if purpose is Purpose.PREDICT:
        tail = Tail.WHOLE
    elif purpose is Purpose.TRAIN or not context.options.exact_eval:
        tail = Tail.DROP if drop_last else Tail.PAD
    else:
        tail = Tail.WHOLE_DROP if drop_last else Tail.EXACT
    if rows := global_rows(context, purpose):
        size = min(size or 1, context.options.micro_batch_size or size or 1)
        return GlobalBatchSplit(index=index, count=parts, size=size, tail=tail, rows=rows)
    return BatchSplit(index=index, count=parts, size=size or 1, tail=tail)
