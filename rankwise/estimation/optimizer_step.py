"""The memory of an optimizer: its state, and what its step needs for a moment."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.optim import Adam, AdamW, Optimizer

from rankwise.containers import tensors_in
from rankwise.estimation.recording import Recorder, Trace
from rankwise.estimation.weightless import Weightless
from rankwise.strategies.gradients import parameters_of


def trace_optimizers(trace: Trace, optimizers: Sequence[Optimizer], mode: Weightless) -> Trace:
    """Apart from the loop, so that their state is known even where the forward pass cannot be traced."""
    state = scratch = 0
    is_fusable = True
    for optimizer in optimizers:
        for each in parameters_of(optimizer):
            each.grad = mode.like(each) if each.requires_grad else None
        for group in optimizer.param_groups:
            is_default = group.get("foreach", False) is None and not group.get("fused")
            is_fusable &= is_default and type(optimizer) in (Adam, AdamW)
            if is_default and mode.for_gpu:  # as torch chooses there
                group["foreach"] = True
        mode.recorder = recorder = Recorder()
        try:
            optimizer.step()
        finally:
            mode.recorder = None
        kept = tensors_in(list(optimizer.state.values()))
        state += sum(each.nbytes for each in kept if each.layout is torch.strided)
        scratch = max(scratch, max(recorder.timeline.activations, default=0) - recorder.total)
    return replace(trace, state=state, scratch=scratch, is_fusable=is_fusable)
