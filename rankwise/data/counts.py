"""How many items a mean is over: the user's word for it, and what a batch's labels suggest."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from rankwise.errors import ConfigurationError

Count = float | Tensor
"""A tensor only where it is on a GPU, and reading it would make the host wait."""
IGNORED_LABEL = -100


def checked_count(mean_over: object) -> Count:
    """A count on a GPU cannot be refused here. A bad one becomes NaN, for ``bad_count_error`` later."""
    value = mean_over
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ConfigurationError(
                f"mean_over is a {value.dtype} tensor of shape {tuple(value.shape)}, not one count. "
                "Pass the number of items that the value is a mean of, as in mask.sum()."
            )
        if value.is_cuda:
            count = value.detach().reshape(()).double()
            return count.masked_fill(~count.isfinite() | (count < 0), math.nan)
        value = value.detach().reshape(()).tolist()
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise bad_count_error(repr(mean_over))
    return float(value)


def bad_count_error(shown: str) -> ConfigurationError:
    return ConfigurationError(
        f"mean_over is {shown}, which is no count. Pass the number of items that the value is a mean of: "
        "a number, or a tensor with one, from 0 up."
    )


class Labels(NamedTuple):
    kept: float
    """How many labels a row has on average, not counting -100."""
    ignored: float

    @classmethod
    def of(cls, labels: Tensor | None) -> "Labels":
        if labels is None:
            return cls(-1, 0)
        ignored = (labels == IGNORED_LABEL).sum().tolist()
        assert isinstance(ignored, int)
        return cls((labels.numel() - ignored) / len(labels), ignored)


def labels_in(batch: object) -> Tensor | None:
    """A batch's ``labels``, or the last of a pair or triple of tensors, if it holds integers and is on the host."""
    if isinstance(batch, Mapping):
        found = batch.get("labels")
    elif isinstance(batch, list | tuple) and len(batch) > 1:
        found = getattr(batch, "labels", batch[-1])
    else:
        found = getattr(batch, "labels", None)
    if type(found) is not Tensor or not found.is_cpu or found.is_nested or found.layout is not torch.strided:
        return None
    return found if found.dtype in (torch.int64, torch.int32) and found.dim() and found.numel() else None


def rows_in(batch: object) -> int:
    """A guess, for the timings: the length of the batch's first tensor, array or list of plain values."""
    if isinstance(batch, Mapping):
        return rows_in(next(iter(batch.values()), None))
    if isinstance(batch, list | tuple):
        return len(batch) if not batch or isinstance(batch[0], str | bytes | int | float) else rows_in(batch[0])
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.dim() else 1
    shape = getattr(batch, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape and isinstance(shape[0], int) else 1
