"""Averaging gradients over Horovod while backward still runs.

Horovod's ``DistributedOptimizer`` is of no use here: it reduces before an optimizer's closure has run, replaces the
user's optimizer, gives unused parameters a zero gradient and misses those that are unfrozen later.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from rankwise.collectives import Collective
from rankwise.collectives.horovod import wait_for
from rankwise.errors import RankwiseError
from rankwise.strategies.gradients import highest_on_any_rank
from rankwise.strategies.horovod import library


class Averaging:
    """One round of averaging. Horovod pairs tensors by name, so the ranks may send them in any order."""

    def __init__(self, group: Collective, parameters: Sequence[Tensor], *, compress: bool) -> None:
        self._group = group
        self._parameters = parameters
        self._compress = compress
        self._sent: dict[int, _Transfer] = {}
        self._dense: set[int] = set()

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around backward: send each gradient as soon as it is ready."""
        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._send_once, index)))
            yield

    def finish(self) -> None:
        """Send what is left, and give each parameter its average. A gradient that no rank has stays None."""
        try:
            self._finish()
        except library.load().HorovodInternalError as error:
            raise RankwiseError(
                "Horovod could not average the gradients: another rank has ended, or the ranks' models differ. "
                f"It says: {error}"
            ) from error

    def _finish(self) -> None:
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is not None:
                self._send_once(index, parameter)
        sent, remainder, dense = self._survey()
        for index in sent:
            self._send_once(index, self._parameters[index])
        # Reentrant checkpointing can add to a gradient again after its first part has left.
        remainders = {index: self._send(index, "remainder") for index in remainder}
        for index, transfer in self._sent.items():
            gradient = transfer.wait()
            if index in remainders:
                gradient.add_(remainders[index].wait())
            self._parameters[index].grad = gradient if index in dense else gradient.to_sparse(1)

    def _survey(self) -> list[set[int]]:
        """The parameters for which any rank has sent a gradient, has a remainder, and has a dense gradient."""
        rows = [(i in self._sent, each.grad is not None, i in self._dense) for i, each in enumerate(self._parameters)]
        found = highest_on_any_rank(self._group, (flag for row in rows for flag in row))
        return [{index for index, flag in enumerate(found[column::3]) if flag} for column in range(3)]

    def _send_once(self, index: int, parameter: Tensor) -> None:
        if index not in self._sent:
            if parameter.grad is not None and not parameter.grad.is_sparse:
                self._dense.add(index)
            self._sent[index] = self._send(index, "gradient")

    def _send(self, index: int, part: str) -> _Transfer:
        parameter = self._parameters[index]
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.detach().to_dense()
        parameter.grad = None  # so that autograd cannot write to a tensor in flight
        return _Transfer(gradient, f"rankwise.{part}.{index}", compress=self._compress)


class _Transfer:
    """One gradient on its way. Horovod takes only contiguous real tensors, and no bfloat16."""

    def __init__(self, gradient: Tensor, name: str, *, compress: bool) -> None:
        self._hvd = hvd = library.load()
        self._gradient = gradient
        self._real = wire = torch.view_as_real(gradient) if gradient.is_complex() else gradient
        op = hvd.Average
        if compress or wire.dtype is torch.float16:
            wire, op = (wire / hvd.size()).half(), hvd.Sum  # dividing first keeps the sum in range
        elif wire.dtype is torch.bfloat16:
            wire = wire.float()
        self._wire = wire.contiguous()
        self._handle = hvd.allreduce_async_(self._wire, name=name, op=op)

    def wait(self) -> Tensor:
        wait_for(self._hvd, self._handle)
        if self._wire is not self._real:
            self._real.copy_(self._wire)
        return self._gradient
