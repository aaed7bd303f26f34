"""What a loader is read for, which decides how its last step is dealt."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from rankwise.data.dealing import Deal, Tail

if TYPE_CHECKING:
    from rankwise.strategies.engine import Engine


class Purpose(enum.Enum):
    TRAIN = enum.auto()
    EVALUATE = enum.auto()
    PREDICT = enum.auto()


def deal_for(strategy: Engine, purpose: Purpose, size: int | None, drop_last: bool, *, split: bool = True) -> Deal:
    index, parts = strategy.data_replica if split else (0, 1)
    if purpose is Purpose.PREDICT:
        tail = Tail.WHOLE
    elif purpose is Purpose.TRAIN or not strategy.plan.options.exact_eval:
        tail = Tail.DROP if drop_last else Tail.PAD
    else:
        tail = Tail.WHOLE_DROP if drop_last else Tail.EXACT
    return Deal(index=index, count=parts, size=size or 1, tail=tail)
