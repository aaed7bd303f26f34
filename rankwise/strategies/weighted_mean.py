"""The mean over all items of one optimizer step, whose total is known only after its last backward pass."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rankwise.data.counts import Count, bad_count_error


class WeightedMean:
    """The gradients so far, averaged over the ranks, are the sum over all items divided by ``divisor``.

    The divisor stays near the final total, so that gradients keep the size that float16 and its loss scale are set
    for. The arithmetic has no branch on a count, since that may be on the GPU.
    """

    def __init__(self, scale_gradients: Callable[[Tensor], None]) -> None:
        self._scale_gradients = scale_gradients
        self.total: Count = 0.0
        self.divisor: Count = 0.0
        self.passes = 0
        self._on_host: tuple[Tensor, torch.cuda.Event] | None = None

    @property
    def is_exact(self) -> bool:
        """The divisor is the total."""
        return _known_equal(self.divisor, self.total)

    def add(self, count: Count) -> None:
        """Count the items that all ranks together bring to a backward pass."""
        self.total = self.total + count
        self.passes += 1
        if isinstance(self.total, Tensor):
            copy, copied = self.total.to("cpu", non_blocking=True), torch.cuda.Event()
            copied.record()
            self._on_host = copy, copied

    def divide_by(self, divisor: Count) -> None:
        """Change the divisor, and the gradients with it."""
        if not (_known_equal(self.divisor, divisor) or _known_equal(self.divisor, 0.0)):
            factor = self.divisor / _or_one(divisor)
            if not isinstance(factor, Tensor):
                factor = torch.tensor(factor, dtype=torch.float64, device="cpu")
            self._scale_gradients(factor)
        self.divisor = divisor

    def start_with(self, divisor: Count) -> None:
        """Take this divisor if nothing has been counted before, which needs no change to the gradients."""
        if isinstance(self.divisor, Tensor):
            self.divisor = self.divisor + (self.divisor == 0) * divisor
        elif not self.divisor:
            self.divisor = divisor

    def weight_of(self, count: Count) -> Count:
        return count / _or_one(self.divisor)

    def read_total(self) -> float:
        """The copy was queued before the latest backward pass, so the GPU has all of that to do while we wait."""
        if not isinstance(self.total, Tensor):
            return self.total
        assert self._on_host is not None
        copy, copied = self._on_host
        copied.synchronize()
        if math.isnan(total := float(copy)):
            raise bad_count_error("negative or not finite on some rank in this step")
        return total


def power_of_two_near(count: Count, least: Count) -> Count:
    """Scaling by one rounds nothing, so the result does not depend on ``least``, which no checkpoint holds."""
    if isinstance(count, Tensor):
        return count.clamp(min=least).log2().round().exp2()
    if isinstance(least, Tensor):
        return power_of_two_near(least, count)
    return 2.0 ** round(math.log2(max(count, least)))


def _known_equal(first: Count, second: Count) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    return math.isclose(first, second, rel_tol=1e-12)


def _or_one(count: Count) -> Count:
    return count + (count == 0)
