"""Which buffers can be copied from rank zero after a step, and what is lost by that."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from rankwise.checkpoints.checksums import checksums, has_plain_values
from rankwise.collectives import Collective
from rankwise.strategies.gradients import highest_on_any_rank
from rankwise.strategies.replicas import listed, without_ignored


class SharedBuffers:
    """A buffer may be replaced, grown or added on some ranks only, as a cache is. Unequal sizes cannot be copied.

    Values are compared after the first step, and when a buffer first changes. Other steps never wait for the device.
    """

    def __init__(self, module: nn.Module, group: Collective, warn: Callable[[str], None]) -> None:
        self._module, self._group, self._warn = module, group, warn
        self._layouts: dict[str, tuple[object, ...]] | None = None
        self._shared: list[str] = []
        self._unchanged: dict[str, tuple[int, int]] = {}
        self._has_changed: set[str] = set()
        self._any_rank_has_buffers = True

    def look_again(self) -> None:
        """Collective. A model without buffers pays nothing in a step, so one that gains some is noticed only here."""
        self._any_rank_has_buffers = True

    def copy_with(self, broadcast: Callable[[list[Tensor]], None]) -> None:
        """Collective: call ``broadcast`` with the buffers that all ranks have in one shape."""
        if self._group.size == 1 or not self._any_rank_has_buffers:
            return
        named = without_ignored(self._module, self._module.named_buffers())
        buffers = {name: each for name, each in named if has_plain_values(each)}
        layouts: dict[str, tuple[object, ...]] = {
            name: (tuple(each.shape), each.dtype, each.device.type, each.is_inference())
            for name, each in buffers.items()
        }
        changed = {name for name, seen in self._unchanged.items() if name in buffers and _stamp(buffers[name]) != seen}
        is_news = layouts != self._layouts or bool(changed)
        has_news, self._any_rank_has_buffers = map(bool, highest_on_any_rank(self._group, [is_news, bool(buffers)]))
        if has_news:
            self._survey(buffers, layouts, changed)
        if self._shared:
            broadcast([buffers[name] for name in self._shared])
        self._unchanged = {name: _stamp(buffers[name]) for name in self._shared if name not in self._has_changed}

    def _survey(self, buffers: dict[str, Tensor], layouts: dict[str, tuple[object, ...]], changed: set[str]) -> None:
        known, self._layouts = self._layouts or {}, layouts
        ranks = self._group.gather_objects((layouts, changed | (layouts.keys() - known.keys()), changed))
        alike = [name for name, layout in ranks[0][0].items() if all(each[0].get(name) == layout for each in ranks)]
        self._shared = [name for name in alike if not buffers[name].is_inference()]  # those cannot be written to
        for name in buffers:
            if name not in alike and name.rpartition(".")[2] not in self._owner(name)._non_persistent_buffers_set:
                self._warn(
                    f"The buffer {name} has different shapes on the ranks, so each keeps its own, and checkpoints hold "
                    "rank 0's. If it is a cache, register it with persistent=False."
                )
        norms = {name for name in self._shared if isinstance(self._owner(name), _NormBase)}  # see sync_batchnorm
        self._has_changed |= norms.union(*(each[2] for each in ranks))
        if due := [name for name in self._shared if name not in norms and any(name in each[1] for each in ranks)]:
            self._compare_values(due, checksums(buffers[name] for name in due))

    def _compare_values(self, names: list[str], own: list[int]) -> None:
        ranks = self._group.gather_objects(own)
        if differing := [name for name, *sums in zip(names, *ranks, strict=True) if len(set(sums)) > 1]:
            self._has_changed.update(differing)
            self._warn(
                f"The ranks computed different values for the buffer {listed(differing)}, and rank 0's replace the "
                "others after each step. A statistic kept there counts only rank 0's rows. To count all, pass each "
                "update through strategy.reduce(update, 'sum'), or self.all_gather in a LightningModule."
            )

    def _owner(self, name: str) -> nn.Module:
        return self._module.get_submodule(name.rpartition(".")[0])


def _stamp(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), 0 if buffer.is_inference() else buffer._version
