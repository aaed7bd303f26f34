"""A strategy that plays rank 0 of a job alone, until it has seen one step of the user's loop."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankwise.checkpoints.state import TrainingState
from rankwise.clusters import Layout
from rankwise.collectives import Collective
from rankwise.connector import Flags, Machine, resolve
from rankwise.containers import tensors_in
from rankwise.errors import ConfigurationError
from rankwise.estimation import obstacles
from rankwise.estimation.job import Job, Variation
from rankwise.estimation.loss_terms import terms_of
from rankwise.estimation.optimizer_step import trace_optimizers
from rankwise.estimation.recording import Recorder, Trace, Weight
from rankwise.estimation.weightless import Untraceable, Weightless
from rankwise.plan import Plan
from rankwise.strategies import FSDP, Strategy
from rankwise.strategies.engine import MakeOptimizers
from rankwise.strategies.fsdp import policies
from rankwise.strategies.fsdp.model import _recomputed
from rankwise.verify.evidence import is_library

T = TypeVar("T")


class _Seen(BaseException):
    """Ends the user's loop."""


class _Echo(Collective):
    """Every other rank says what this one says."""

    def _barrier(self) -> None:
        """They are all here."""

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        if op == "sum":
            tensor.mul_(self.size)

    def _all_gather(self, tensor: Tensor) -> Tensor:
        return torch.stack([tensor] * self.size)

    def _broadcast(self, tensor: Tensor, src: int) -> None:
        """The source holds the same."""

    def broadcast(self, value: T, src: int = 0) -> T:
        return value

    def gather_objects(self, value: T) -> list[T]:
        return [value] * self.size


class Rehearsal(Strategy):
    def __init__(self, job: Job, mode: Weightless, variation: Variation) -> None:
        super().__init__()
        self.job, self.mode = job, mode
        self._variation = variation
        self._seen = _Observations()

    def own_plan(self) -> Plan:
        job, variation = self.job, self._variation
        flags = Flags(strategy=Strategy(), accelerator="cpu", devices=1, cluster="local", precision=job.precision)
        options = replace(job.options, check_replicas=False)
        if variation.micro_batch_size:
            sizes = variation.micro_batch_size, variation.global_batch_size
            options = replace(options, micro_batch_size=sizes[0], global_batch_size=sizes[1])
        devices, layout = tuple(range(job.topology.local_size)), Layout(topology=job.topology)
        return replace(resolve(flags, {}, Machine()), layout=layout, devices=devices, options=options)

    def play(self, work: Callable[[Strategy], T]) -> T:
        self.mode.for_gpu = self.job.on_gpu
        self.collective = _Echo(0, self.world_size, self.device)
        self.context = self.context.joined(self.data_replica, splits_batch=False)
        self.feed.rebind(self.context)
        self.joined = True
        return work(self)

    def trace(self, work: Callable[[Strategy], object]) -> Trace:
        """What fails before there is a model is raised. What fails in the step is part of the answer."""
        seen, failure = self._seen, None
        seen.is_tracing = True
        try:
            self.play(work)
        except _Seen:
            pass
        except Exception as error:
            if not seen.weights:
                raise
            failure = _described(error)
        seen.recorder = recorder = self.mode.recorder or seen.recorder or Recorder()
        self.mode.recorder, timeline = None, recorder.timeline if recorder.timeline.gradients else None
        trace = Trace(
            weights=list(seen.weights.values()),
            buffers=sum(each.nbytes for module in seen.modules for each in module.buffers()),
            trains=bool(failure or timeline or seen.optimizers),
        )
        if not trace.trains:
            return trace
        if failure is None and timeline is None:
            failure = "the loop ended without a backward pass"
        trace = self._with_loop(replace(trace, timeline=None if failure else timeline, untraced=failure))
        try:
            trace = trace_optimizers(trace, seen.optimizers, self.mode)
        except Exception as error:
            trace = replace(trace, untraced=failure or f"the optimizer's step fails: {_described(error)}")
        return replace(trace, notes=list(self.mode.notes))

    @property
    def _loader(self) -> object:
        return getattr(self._seen.trainer, "train_dataloader", self._seen.loader)

    def _with_loop(self, trace: Trace) -> Trace:
        seen, workload, options, loader = self._seen, self.workload, self.plan.options, self._loader
        size = getattr(loader, "batch_size", None)
        step_rows = options.global_batch_size or (size and size * self.world_size * (workload.accumulation or 1))
        updated = {each for each, version in seen.versions.items() if each._version != version}
        against_splitting = obstacles.to_splitting(seen.modules, updated) or seen.objection
        if size is None:
            against_splitting = "the batches do not come from one DataLoader with a batch_size"
        elif seen.accumulates and not options.global_batch_size:
            against_splitting = against_splitting or obstacles.in_accumulation(seen.trainer, loader, step_rows)
        return replace(
            trace,
            batch=seen.batch,
            accumulates=seen.accumulates,
            keeps_gradients=not workload.user_calls_backward,
            rows=seen.rows or size,
            step_rows=step_rows,
            is_plain_loop=seen.trainer is None,
            against_recomputing=obstacles.to_recomputing(seen.modules, updated),
            against_splitting=against_splitting,
            terms=seen.terms,
        )

    # Taking models.

    def _make_scaler(self) -> None:
        """It would read the gradients."""

    def building(self) -> AbstractContextManager[Any]:
        """Overridden, since the bridge takes the default to mean that no engine has anything to do here."""
        return nullcontext()

    def device_as_default(self, *, building: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def prepare(self, module: nn.Module, make_optimizers: MakeOptimizers) -> None:
        seen, variation = self._seen, self._variation
        seen.trainer = self.loop
        self._drop_weights(module)
        self.precision.convert_module(module)
        for each in module.parameters() if variation.narrowed else ():
            each.data = each.data.to(self.precision.compute_dtype) if each.is_floating_point() else each.data
        self.wrapper, self.optimizers = module, make_optimizers()
        self.state = TrainingState(module, self.optimizers)
        if not seen.is_tracing:
            return
        sharder = variation.sharder or FSDP(activation_checkpointing_policy=variation.recomputed)
        sharder.workload = self.workload
        for block in sharder._recomputed(module):
            vars(block)["forward"] = partial(_recomputed, block.forward)
        units = enumerate(sharder._units(module), len(seen.weights) + 1)
        homes: dict[Tensor, int | None] = {each: number for number, unit in units for each in unit.parameters()}
        homes |= dict.fromkeys(policies.kept_whole(module, sharder.ignored_modules, own_parameters=False))
        for each in module.parameters():
            is_trained = each.requires_grad and self.workload.training
            seen.weights[each] = Weight(each.numel(), each.element_size(), is_trained, homes.get(each, 0))
        seen.modules.append(module)
        seen.optimizers += self.optimizers
        for optimizer in self.optimizers:
            optimizer.register_step_pre_hook(self._before_own_step)
        if any(isinstance(each, nn.RNNBase) for each in module.modules()):
            self.mode.note("Recurrent layers were traced step by step. The workspace of their fused kernels differs.")
        if not self.workload.training and self.workload.accumulation is not None:  # a Trainer that only evaluates
            self._end()

    def _drop_weights(self, module: nn.Module) -> None:
        """Of a model that was built before the trace began, or on the meta device."""
        for owner in module.modules():
            for name, each in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                if type(each) not in (nn.Parameter, FakeTensor):
                    raise ConfigurationError(
                        f"{type(owner).__name__}.{name} is a {type(each).__name__}, which cannot be traced. If the "
                        "layer is lazy, run one batch through the model when you build it."
                    )
                if not isinstance(each, FakeTensor):
                    setattr(owner, name, self.mode.parameter_for(each))
            for name, buffer in list(owner.named_buffers(recurse=False)):
                if not buffer.is_cpu:
                    setattr(owner, name, self.mode.like(buffer))

    # The step.

    def shard(self, loader: Iterable[Any], *, train: bool = True) -> Iterable[Any]:
        if train:
            self._seen.loader = loader
        return super().shard(loader, train=train)

    def resume(self, *args: Any, **kwargs: Any) -> None:
        """A first step needs the memory of any other."""

    def take_share(self, batch: object) -> Any:
        seen, recorder = self._seen, self.mode.recorder
        if recorder is not None and recorder.is_after_backward:
            seen.accumulates |= not seen.stepped
            if self.feed.micro_batch is not None and seen.accumulates and seen.schedule != self._schedule():
                seen.objection = "the loop steps its scheduler without asking `if not strategy.is_accumulating`"
            self._end()
        if torch.is_grad_enabled():
            seen.batch = sum(each.nbytes for each in tensors_in(batch) if each.layout is torch.strided)
        return batch

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        seen = self._seen
        if self.mode.recorder is None and seen.optimizers and torch.is_grad_enabled():
            self._begin()
        with self.precision.computing(self.device):
            return function(*args, **kwargs)

    def _begin(self) -> None:
        seen, micro_batch = self._seen, self.feed.micro_batch
        seen.versions = {each: each._version for module in seen.modules for each in module.buffers()}
        if micro_batch is not None:
            seen.rows, seen.schedule = micro_batch.rows, self._schedule()
        recorder = Recorder(list(seen.weights))
        for index, each in enumerate(seen.weights):
            if each.requires_grad:
                each.register_post_accumulate_grad_hook(partial(recorder.note_gradient, index))
        self.mode.recorder = recorder

    def _schedule(self) -> list[object]:
        """The learning rates, and how far a plain loop's schedulers have come, of which no optimizer knows."""
        if self.loop is not None:
            return []
        schedulers = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
        rates = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
        return [*rates, sum(getattr(each, "last_epoch", 0) for each in schedulers)]

    def share_of_count(self, loss: Tensor) -> float:
        self._seen.has_counts = True  # only mean_over is asked about
        return super().share_of_count(loss)

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        seen, is_automatic = self._seen, not self.workload.user_calls_backward
        if not seen.has_counts:
            seen.objection = obstacles.in_labels(self.feed.labels)
            divisor = getattr(seen.trainer, "accumulate_grad_batches", 1)
            rows = seen.rows or getattr(self._loader, "batch_size", None) or 0
            seen.terms += terms_of(loss, divisor / (float(self.stepper._loss_weight) or 1), rows)
        differentiate(loss)
        seen.accumulates |= not self.syncing
        if is_automatic and seen.accumulates:
            self._end()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        loss = closure()
        self._seen.stepped.add(optimizer)
        if self._seen.stepped.issuperset(self._seen.optimizers):
            self._end()
        return loss

    def _before_own_step(self, *_: object) -> None:
        if self._seen.recorder is None:
            self._seen.objection = "the loop calls optimizer.step() itself. Call strategy.step(optimizer)"
            self._end()

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """What that takes depends on the engine."""

    def clip_gradients(self, optimizer: Optimizer, *, norm: float | None, value: float | None) -> None:
        """Clipping works in place."""

    def sync_buffers(self) -> None:
        """There is one copy."""

    def _end(self) -> NoReturn:
        self._seen.recorder = recorder = self.mode.recorder or self._seen.recorder or Recorder()
        if self.mode.recorder is not None:
            recorder.timeline.carried, self.mode.recorder = recorder.total, None
        raise _Seen


class _Observations:
    """Apart from the strategy, whose own attributes follow the model that is in use."""

    def __init__(self) -> None:
        self.is_tracing = self.accumulates = self.has_counts = False
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self.stepped: set[Optimizer] = set()
        self.weights: dict[Tensor, Weight] = {}
        self.versions: dict[Tensor, int] = {}
        self.recorder: Recorder | None = None
        """Set once the loop has been ended."""
        self.trainer: object = None
        self.loader: object = None
        self.batch = 0
        self.rows: int | None = None
        self.schedule: list[object] = []
        self.terms: list[float] = []
        self.objection: str | None = None
        """Why smaller batches would change the result."""


def _described(error: Exception) -> str:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not is_library(each.filename)]
    summary = str(error).strip().partition("\n")[0]
    text = summary if isinstance(error, Untraceable | ConfigurationError) else f"{type(error).__name__}: {summary}"
    return text.rstrip(".") + (f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else "")
