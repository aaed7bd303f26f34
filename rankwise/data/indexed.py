"""Map-style loaders, whose sampler we can reach."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import DataLoader

from rankwise.data import randomness
from rankwise.data.dealing import Deal
from rankwise.data.inspection import Source, has_own_iter, is_stateful, length_of, overlaid, samplers_in
from rankwise.data.lockstep import Mark, Marked
from rankwise.data.order import Order, unseen
from rankwise.data.purpose import Purpose, deal_for
from rankwise.data.reader import Position, Reader
from rankwise.data.substitutes import Dealer, indices_of, split_copy

if TYPE_CHECKING:
    from rankwise.strategies.engine import Engine


class _Place(NamedTuple):
    order: Order
    start: int
    """The unit at which this loader's iterator began."""
    used: int


class IndexedReader(Reader):
    """With ``shared``, ranks take parts of rank zero's order. Without, each follows its own sampler."""

    def __init__(self, strategy: Engine, loader: DataLoader[Any], purpose: Purpose, *, shared: bool) -> None:
        super().__init__(strategy, loader, purpose)
        self._shared = shared
        self.kind = "shared" if shared else "own"
        if shared and strategy.world_size > 1:
            split = split_copy(loader, strategy, purpose)
            self._loader = lambda: split
        source = Source.of(loader)
        self._attribute, self._outer, self._rows = source.attribute, source.outer, length_of(loader.dataset)
        self._dealer = Dealer(getattr(self.loader, source.attribute))
        self._dealt: deque[tuple[_Place, Any, bool]] = deque()
        self.common_rows = shared
        """Whether an index means the same row on every rank."""

    @property
    def _source(self) -> Source:
        return Source.behind(self._attribute, self._outer)

    def _deal(self, *, split: bool) -> Deal:
        return deal_for(self._strategy, self.purpose, self._source.size, self._source.drop_last, split=split)

    def _order(self) -> Order:
        collective = self._strategy.collective if self._shared else None
        return Order(self._source, self._memory, collective, resumable=self.purpose is Purpose.TRAIN)

    def agree_on_length(self) -> None:
        if not self._shared:
            super().agree_on_length()
        elif self._strategy.world_size > 1:
            self._lengths = [self._strategy.broadcast(length_of(self.loader))]

    def _in_step(self, batches: Marked) -> Marked:
        if self._shared or self._strategy.world_size == 1:
            return batches
        source = self._source
        counts_right = source.size is not None and type(source.sampler).__module__.startswith("torch.")
        if counts_right and not has_own_iter(self.loader) and self._lengths and None not in self._lengths:
            if len(set(self._lengths)) == 1:
                return self._compare(batches)
            if self.purpose is Purpose.TRAIN:
                return islice(self._compare(batches), max(0, len(self) - (self.mark.steps if self.mark else 0)))
        return super()._in_step(batches)

    def _start(self) -> Iterator[Any]:
        def start() -> tuple[Order, int]:
            order = self._order()
            if not self._source.starts_late:
                order.open()
            return order, 0

        return self._read(start, self._deal(split=self._shared), resumed_at=None)

    def _read(self, start: Callable[[], tuple[Order, int]], deal: Deal, *, resumed_at: int | None) -> Iterator[Any]:
        source, dealer, loader, first = self._source, self._dealer, self.loader, self.mark
        dealt: deque[tuple[_Place, Any, bool]] = deque()

        def indices(order: Order, begin: int) -> Iterator[Any]:
            used = begin
            for hand in deal.hands(order.take):
                used += hand.used
                chosen = indices_of(source, hand)
                if used > (resumed_at or 0) or self.mark is not first:  # else the loader is skipping ahead
                    dealt.append((_Place(order, begin, used), chosen, hand.filler))
                yield chosen

        def dealing(action: Callable[[], Any]) -> Any:
            dealer.deal = lambda: indices(*start())
            try:
                with overlaid(loader, {source.attribute: dealer}):
                    return action()
            finally:
                dealer.deal = None

        def batches(iterator: Iterator[Any]) -> Iterator[Any]:
            own_iter = has_own_iter(loader)  # which may turn to the sampler at any time
            end = object()
            while (batch := dealing(lambda: next(iterator, end)) if own_iter else next(iterator, end)) is not end:
                self._dealt = dealt
                yield batch

        # An iterator that the loader keeps may stem from a look at it outside the loop.
        if getattr(loader, "_initial_iter_for_state_dict", False):
            vars(loader).update(_initial_iter_for_state_dict=False, _iterator=None)
        if hasattr(getattr(loader, "_iterator", None), "_index_sampler"):
            loader._iterator._index_sampler = dealer
        overlay = {}
        if self.purpose is not Purpose.TRAIN and deal.count > 1 and not getattr(loader, "in_order", True):
            self._strategy.feed.warn_once(
                "in_order=False is set aside for evaluation on several ranks, which must reach the last rows together."
            )
            overlay["in_order"] = True
        return batches(dealing(lambda: self._iterate(overlay, resumed=resumed_at is not None)))

    def _annotate(self, batch: Any, mark: Mark) -> Any:
        if self._dealt:
            mark.place, mark.indices, mark.filler = self._dealt.popleft()
        return batch

    # Position.

    @property
    def layout(self) -> list[int]:
        return [self._strategy.data_replica[1], self._source.size or 1]

    def _describe(self, mark: Mark) -> dict[str, Any]:
        place = mark.place
        if not isinstance(place, _Place):  # a subclass that never asked its sampler
            return super()._describe(mark)
        if self._shared and self._strategy.rank != 0:
            return {}
        return {
            "order": place.order.state(place.used),
            "start": place.start,
            "rows": self._rows if self.loader is None else length_of(self.loader.dataset),
            "common": self.common_rows,
            "batched": self._source.size is None,
        }

    def _seek_into_pass(self, positions: list[Position], own: Position | None) -> int:
        lead = positions[0] if self._shared else own
        if "order" not in positions[0]["pass"]:
            unsplit = self._strategy.world_size == 1 or not self._shared
            return super()._seek_into_pass(positions, own) if unsplit else self._start_over(positions[0])
        if positions[0]["pass"]["rows"] != length_of(self.loader.dataset) and self._shared:
            self._strategy.feed.warn_once(
                f"The dataset had {positions[0]['pass']['rows']} rows when the checkpoint was saved mid-epoch and has "
                f"{length_of(self.loader.dataset)} now, so the epoch's data starts over."
            )
            return 0
        before = self._memory.capture()
        replayable = lead is not None and self._means_the_same(lead)
        steps = self._replay(lead, own) if lead is not None and self._everywhere(replayable) else None
        if steps is None:
            steps = self._leave_out_seen(positions)
        is_heir = own is not None or (self._shared and self._strategy.rank == 0)
        self._memory.restore(randomness.decode((own or positions[0])["memory"]) if is_heir else before)
        return self._start_over(positions[0]) if steps is None else steps

    def _means_the_same(self, saved: Position) -> bool:
        """Whether the saved count of units is one of our sampler's units."""
        alike = saved["kind"] == self.kind or saved["layout"][0] == self.layout[0] == 1
        return bool(alike and saved["pass"]["batched"] == (self._source.size is None))

    def _everywhere(self, true_here: bool) -> bool:
        return all(self._strategy.gather_objects(true_here))

    def _replay(self, lead: Position, own: Position | None) -> int | None:
        saved, loader = lead["pass"], self.loader
        unchanged = own is not None and own["layout"] == self.layout
        sampler_has_state = any(is_stateful(sampler) for sampler in samplers_in(self._source.outer))
        keeps_state = own is not None and own["state"] is not None and is_stateful(loader) and not sampler_has_state
        # Such a loader finds its own way to the saved batch, from wherever its iterator began.
        skips_itself = keeps_state and type(loader).__iter__ is not DataLoader.__iter__
        used = saved["order"]["used"]
        begin = saved["start"] if skips_itself and unchanged else used
        order = self._order()
        if not self._everywhere(order.replay(saved["order"], begin)):
            return None
        if own is not None and keeps_state and (unchanged or not skips_itself):
            loader.load_state_dict(own["state"])
        deal = self._deal(split=self._shared)
        steps = saved["steps"]
        if not unchanged:
            units = length_of(self._source.sampler) if length_of(self) is not None else None
            steps = used // deal.stride if units is None else deal.steps(units) - deal.steps(max(0, units - used))
            steps = self._strategy.broadcast(steps)
        first = Mark(steps=steps, place=_Place(order, begin, used), state=own["state"] if own and unchanged else None)
        self._continue(first, deal, own["pass"]["ahead"] if own and unchanged else ())
        return int(steps)

    def _leave_out_seen(self, positions: list[Position]) -> int | None:
        """Where the order cannot be drawn again: a new one, without the rows that are done."""
        saved = [position["pass"] for position in positions if "order" in (position["pass"] or {})]
        own = self._own(positions)
        together = self.common_rows and saved[0]["common"]
        if not together:
            saved = [own["pass"]] if own is not None and own["kind"] == "own" and not self._shared else []
        known = bool(saved) and all(entry["order"]["seen"] is not None for entry in saved)
        if not self._everywhere(known and length_of(self._source.sampler) is not None):
            return None
        seen = sorted({text for entry in saved for text in entry["order"]["seen"]})
        order = self._order()
        units: Sequence[Any] = order.everything()
        regrouped = together and not self._shared
        if regrouped:
            parts = dict(self._strategy.gather_objects((self._strategy.data_replica[0], list(units))))
            units = [unit for step in zip_longest(*parts.values()) for unit in step if unit is not None]
        left = unseen(units, seen, distinct=regrouped)
        if self._source.size is not None and not regrouped and saved[0]["order"]["origin"] and len(saved) == 1:
            left = left[: max(0, len(units) - saved[0]["order"]["used"])]  # a sampler may draw with replacement
        order.replace(left, seen)
        deal = self._deal(split=together)
        steps = min(self._strategy.gather_objects(deal.steps(len(left))))
        done = max(0, (length_of(self) or 0) - steps)
        self._continue(Mark(steps=done, place=_Place(order, 0, 0)), deal, ())
        return done

    def _continue(self, first: Mark, deal: Deal, ahead: Any) -> None:
        def start() -> tuple[Order, int]:
            return (self._order(), 0) if self.mark is not first else first.place[:2]

        self.mark, first.resumed = first, True
        self._prepared = lambda: self._marked(self._read(start, deal, resumed_at=first.place.used), first, ahead)
