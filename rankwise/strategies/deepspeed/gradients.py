"""The gradients of one step, from the first backward pass until the optimizer has used them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress

import torch
from torch import Tensor

from rankwise.collectives import Collective
from rankwise.strategies.deepspeed.arrivals import Arrivals, is_in_leaf
from rankwise.strategies.deepspeed.partitions import Partitions
from rankwise.strategies.gradients import Gradients, Pieces, highest_on_any_rank
from rankwise.strategies.parameter_classes import gradient_property, restore_classes


class ZeroGradients(Gradients):
    """Adds to DeepSpeed's partitioned gradients what plain torch has.

    A parameter that got no gradient has none, where DeepSpeed has zeros. ``parameter.grad`` can be read and changed
    between backward and step. Changes and clipping are noted here, and applied when the step hands us each part:
    DeepSpeed's buffers may be in several places, or on disk.
    """

    edits_while_accumulating = False
    are_on_parameters = False

    def __init__(self, partitions: Partitions, arrivals: Arrivals, collective: Collective, stage: int) -> None:
        super().__init__(collective)
        self._partitions, self._arrivals, self._collective, self._stage = partitions, arrivals, collective, stage
        self.reduces_every_backward = stage > 1
        self._engine, self._zero = partitions.engine, partitions.zero
        self._index = {parameter: index for index, parameter in enumerate(partitions.parts)}
        self._in_leaves = list(filter(is_in_leaf, self._index))
        arrivals.watch_reductions(self._zero)
        self._gather_on_read = gradient_property(self.read, self.write)
        self.clear()

    def clear(self) -> None:
        self.pending = False
        """A backward pass has run since the last step."""
        self._finished = False
        self._used: set[Tensor] = set()
        self._carried: dict[Tensor, Tensor] = {}
        """This rank's parts of what was finished before a further backward pass."""
        self._whole: dict[Tensor, Tensor | None] = {}
        self._edits: list[tuple[set[Tensor], Callable[[list[Tensor]], object]]] = []

    def close(self) -> None:
        self.expose(False)
        self._arrivals.close()

    # Backward.

    def backward(self, loss: Tensor, differentiate: Callable[[Tensor], None], *, last: bool) -> None:
        """``engine.backward``, around the caller's own way to differentiate."""
        engine = self._engine
        self.expose(False)
        if self._finished:
            loss = self._reopen(loss)
        last = last and self._stage > 1  # stage 1 reduces once, in finish()
        engine.set_gradient_accumulation_boundary(last)
        self._zero.clear_backward_seen_flag()
        engine._running_engine_backward = True
        try:
            engine._backward_prologue()
            with self._arrivals.recording() as arrived:
                differentiate(loss if self._zero.loss_scale == 1 else loss.float() * self._zero.loss_scale)
            engine._backward_epilogue()
        finally:
            engine._running_engine_backward = False
        if leaves := self._in_leaves:
            arrived.update(compress(leaves, highest_on_any_rank(self._collective, (p in arrived for p in leaves))))
        self._used.update(arrived)
        self.pending, self._finished = True, last
        self.expose(True)

    def finish(self) -> None:
        if self._finished:
            return
        self.expose(False)
        if self._stage == 1:
            used = highest_on_any_rank(self._collective, (each in self._used for each in self._index))
            self._used = set(compress(self._index, used))
            self.pending = self.pending or bool(self._used)
            for parameter in self._used:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        if self.pending:
            self._partitions.finish()
            self._finished = True
            self.expose(True)

    def _reopen(self, loss: Tensor) -> Tensor:
        """DeepSpeed cannot add to finished gradients in every mode, so keep those aside and let it start afresh."""
        parameters = list(filter(self.has, self._index))
        carried = dict(zip(parameters, self._own_parts(parameters, copy=True), strict=True))
        self._partitions.discard()
        self.clear()
        self._carried, self._used = carried, set(carried)
        if self._zero.dynamic_loss_scale and carried:  # so that DeepSpeed still skips a step that has overflowed
            finite = torch.stack([part.isfinite().all() for part in carried.values()]).all()
            return loss * torch.where(finite, 1.0, torch.inf).to(loss.device)
        return loss

    # Reading and changing.

    def expose(self, exposed: bool) -> None:
        restore_classes(self._index)
        self._gather_on_read.apply(self._index if exposed else ())

    def read(self, parameter: Tensor) -> Tensor | None:
        """The whole gradient, averaged and unscaled. Changes to it count. The first read of each is collective."""
        if parameter not in self._index:
            return None
        self.finish()
        if parameter in self._used and parameter not in self._whole:
            part = self._partitions.parts[parameter]
            self._whole[parameter] = part.assemble(self._own_parts([parameter])[0].float(), self._collective)
        return self._whole.get(parameter)

    def write(self, parameter: Tensor, whole: Tensor | None) -> None:
        if parameter in self._index:
            self.finish()
            self._whole[parameter] = whole

    def pieces(self, parameters: Sequence[Tensor]) -> list[Pieces]:
        self.finish()
        parts = self._own_parts([each for each in parameters if self.has(each)]) if self.pending else []
        return [Pieces([part for part in parts if part.numel()])]

    def edit(self, parameters: Sequence[Tensor], change: Callable[[list[Tensor]], object]) -> None:
        self.finish()
        if self.pending:
            self._edits.append((set(parameters), change))
        if wholes := [whole for each in parameters if (whole := self._whole.get(each)) is not None]:
            change(wholes)

    def exist(self, parameters: Iterable[Tensor]) -> bool:
        return any(map(self.has, parameters))

    def has(self, parameter: Tensor) -> bool:
        return self._whole[parameter] is not None if parameter in self._whole else parameter in self._used

    def _own_parts(self, parameters: list[Tensor], *, copy: bool = False) -> list[Tensor]:
        parts, scale = self._partitions.gradients(parameters), self._zero.loss_scale
        if copy or scale != 1 or self._carried or self._whole or self._edits:
            parts = [part.float() / scale for part in parts]
            self.complete(parameters, parts)
        return parts

    def complete(self, parameters: list[Tensor], parts: list[Tensor]) -> None:
        """Turn DeepSpeed's unscaled ``parts`` into the step's gradients, in place."""
        for parameter, part in zip(parameters, parts, strict=True):
            if parameter in self._carried:
                part.add_(self._carried[parameter])
        for edited, change in self._edits:
            if chosen := [part for parameter, part in zip(parameters, parts, strict=True) if parameter in edited]:
                change(chosen)
        for parameter, part in zip(parameters, parts, strict=True):
            if (whole := self._whole.get(parameter)) is not None:
                part.copy_(self._partitions.parts[parameter].of_whole(whole))
