"""From all ranks' timings to the ranks that are slow, and to advice. Pure, and linear in the number of ranks.

Each finding has a floor in seconds beside its share. A tiny model spends much of its time on anything at all.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from rankwise.diagnostics.wording import name_ranks

_NOTABLE_SHARE = 0.2
_NOTABLE_STEP_SECONDS = 0.005
_NOTABLE_SECONDS = 0.25
_SLOW_SAVE_SECONDS = 0.2
_SLOW_EXCHANGE_SECONDS = 0.05
_LASTING_SECONDS = 30.0
_LASTING_WINDOWS = 3
_SLOWER, _FAR_SLOWER = 1.15, 1.4


class RankTimes(NamedTuple):
    """What a rank tells the others. Numbers only, so that it travels as one short vector."""

    steps: float = 0
    samples: float = 0
    peak_memory: float = 0
    # Since the end of the first step.
    timed_samples: float = 0
    saves: float = 0
    compute: float = 0
    data: float = 0
    waiting: float = 0
    saving: float = 0
    # Seconds a step, since the ranks last compared their times.
    step_work: float = 0
    """Data and compute, in an ordinary step."""
    step_data: float = 0
    step_without_core: float = 0
    """Ready to run, while other processes had the processor."""

    @property
    def seconds(self) -> float:
        return self.compute + self.data + self.waiting + self.saving

    def share(self, seconds: float) -> float:
        return seconds / self.seconds if self.seconds else 0.0

    def a_step(self, seconds: float) -> float:
        return seconds / max(1, self.steps - 1)


@dataclass(frozen=True, kw_only=True)
class Lag:
    """How a rank has been behind the median rank, in every window of steps since it was last level."""

    work: float = 0
    usual_work: float = 0
    by_loader: bool = False
    seconds: float = 0
    windows: int = 0
    far_windows: int = 0

    @property
    def is_persistent(self) -> bool:
        is_long = self.windows >= _LASTING_WINDOWS and self.seconds >= _LASTING_SECONDS
        return is_long or self.far_windows >= _LASTING_WINDOWS


def lags(ranks: Sequence[RankTimes], earlier: Mapping[int, Lag], seconds: float) -> dict[int, Lag]:
    """The ranks that were behind in the latest window, which lasted ``seconds``."""
    usual, usual_data = median_low(each.step_work for each in ranks), median_low(each.step_data for each in ranks)

    def exceeds(work: float, factor: float) -> bool:
        return work >= max(factor * usual, usual + _NOTABLE_STEP_SECONDS)

    found = {}
    for rank, own in enumerate(ranks):
        if usual and exceeds(own.step_work, _SLOWER):
            before = earlier.get(rank, Lag())
            # A busy machine favours one rank for seconds at a time, so that takes the longer proof.
            is_far = exceeds(own.step_work - own.step_without_core, _FAR_SLOWER)
            found[rank] = Lag(
                work=own.step_work,
                usual_work=usual,
                by_loader=own.step_data - usual_data > (own.step_work - usual) / 2,
                seconds=before.seconds + seconds,
                windows=before.windows + 1,
                far_windows=before.far_windows + 1 if is_far else 0,
            )
    return found


def name_slow(slow: Mapping[int, Lag], hosts: Sequence[str]) -> str:
    worst = max(slow.values(), key=lambda lag: lag.work)
    names = sorted({hosts[rank] for rank in slow})
    where = ", ".join(names[:4]) + (" and other hosts" if len(names) > 4 else "")
    return (
        f"{name_ranks(slow)} on {where} {'is' if len(slow) == 1 else 'are'} persistently slower than the rest, who "
        f"wait: {1e3 * worst.work:,.0f} ms a step against {1e3 * worst.usual_work:,.0f} ms. "
        + ("Most of the difference is in the loader." if worst.by_loader else "Check the machine, and the work on it.")
    )


def advice(ranks: Mapping[int, RankTimes], slow: Mapping[int, Lag], checkpoint_format: str) -> str | None:
    """The one change that is likely to save the most time, if any stands out."""
    return max(_findings(ranks, slow, checkpoint_format), default=(0.0, None))[1]


def _findings(
    ranks: Mapping[int, RankTimes], slow: Mapping[int, Lag], checkpoint_format: str
) -> Iterator[tuple[float, str]]:
    """Each with the share of the time that it costs."""

    def is_notable(own: RankTimes, seconds: float) -> bool:
        return seconds >= _NOTABLE_SECONDS and own.share(seconds) >= _NOTABLE_SHARE

    rank, own = max(ranks.items(), key=lambda item: item[1].share(item[1].data))
    holds_up = rank in slow and slow[rank].by_loader
    if holds_up or (is_notable(own, own.data) and own.a_step(own.data) >= _NOTABLE_STEP_SECONDS):
        share = own.share(own.data)
        yield share, f"rank {rank} waits for its loader {share:.0%} of the time; raise num_workers"

    for rank, lag in slow.items():
        if not lag.by_loader:
            ratio = lag.work / lag.usual_work
            text = f"rank {rank} takes {ratio:.1f} times as long over a step as the others"
            yield 1 - 1 / ratio, f"{text}; even out the work, or replace its machine"

    own = max(ranks.values(), key=lambda each: each.saving)
    if is_notable(own, own.saving) and (each_save := own.saving / max(1, own.saves)) >= _SLOW_SAVE_SECONDS:
        share = own.share(own.saving)
        also = ", or pass checkpoint_format='sharded'" if checkpoint_format == "single" else ""
        text = f"saving checkpoints takes {share:.0%} of the time, {each_save:.1f} s each"
        yield share, f"{text}; save less often or to a faster disk{also}"

    # What even the last rank to arrive waits is the exchange itself.
    own = min(ranks.values(), key=lambda each: each.waiting)
    is_lasting = len(ranks) > 1 and own.seconds >= _LASTING_SECONDS
    if is_lasting and is_notable(own, own.waiting) and own.a_step(own.waiting) >= _SLOW_EXCHANGE_SECONDS:
        share = own.share(own.waiting)
        text = f"every rank waits for the others at least {share:.0%} of the time"
        yield share, f"{text}; take larger steps, give the ranks batches of like length, or check the network"
