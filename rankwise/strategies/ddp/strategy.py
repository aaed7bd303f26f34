"""The DDP strategy."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.nn.parallel import DistributedDataParallel

from rankwise.checkpoints.state import TrainingState
from rankwise.collectives.node_hook import NodeAverager
from rankwise.collectives.shared_memory import SharedMemory
from rankwise.collectives.shared_memory_hook import BucketAverager
from rankwise.collectives.shared_shards import shared_memory_of
from rankwise.collectives.torch_group import TorchCollective
from rankwise.errors import ConfigurationError
from rankwise.strategies import replicas
from rankwise.strategies.base import Strategy
from rankwise.strategies.ddp import backward
from rankwise.strategies.ddp.compat import BORROWED
from rankwise.strategies.ddp.in_place import InPlaceAverager
from rankwise.strategies.engine import MakeOptimizers
from rankwise.strategies.gradients import highest_on_any_rank, parameters_of
from rankwise.strategies.needs import Needs
from rankwise.strategies.refusals import unused_parameters_error

_SET_BY_THE_PLAN = {"self", "module", "device_ids", "output_device", "process_group", "device_mesh"}
_WRAPPER_OPTIONS = set(inspect.signature(DistributedDataParallel.__init__).parameters) - _SET_BY_THE_PLAN
_BUCKET_OPTIONS = {"bucket_cap_mb", "bucket_cap_mb_list"}
_BUFFER_OPTIONS = {"broadcast_buffers", "forward_sync_buffers", "init_sync"}


class DDP(Strategy):
    """A replica on each rank, whose gradients are averaged in buckets while backward runs.

    Args:
        find_unused_parameters: Allow parameters that get no gradient in a step, for a graph traversal each step.
            By default they are allowed only with several optimizers.
        comm_hook: A DDP communication hook, such as ``fp16_compress_hook``.
        comm_state: The hook's state.
        comm_wrapper: A function that wraps the hook, such as ``fp16_compress_wrapper``.
        **options: ``DistributedDataParallel``'s own arguments, and the options of every strategy.
    """

    needs = Needs(distributed_type="ddp")

    def __init__(
        self,
        *,
        find_unused_parameters: bool | None = None,
        comm_hook: Callable[..., Any] | None = None,
        comm_state: object = None,
        comm_wrapper: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        for name in _SET_BY_THE_PLAN & options.keys():
            raise ConfigurationError(f"DDP({name}=...) is decided by the plan. Drop it, and choose with devices=.")
        if comm_hook is None and (comm_state is not None or comm_wrapper is not None):
            raise ConfigurationError("DDP got a comm_state or comm_wrapper, but no comm_hook for it. Pass one.")
        self.find_unused_parameters = find_unused_parameters
        self.comm_hook, self.comm_state, self.comm_wrapper = comm_hook, comm_state, comm_wrapper
        self.wrapper_options = {name: options.pop(name) for name in _WRAPPER_OPTIONS & options.keys()}
        super().__init__(**options)

    def prepare(self, module: nn.Module, make_optimizers: MakeOptimizers) -> None:
        BORROWED.require()
        self.precision.convert_module(module)
        module.to(self.device)
        self.optimizers = make_optimizers()  # first: their number decides on unused parameters; they may freeze some
        self.wrapper = self.wrap(module)
        self.state = TrainingState(module, self.optimizers)

    def wrap(self, module: nn.Module) -> nn.Module:
        self._outside_reducer: list[Tensor] = [each for each in module.parameters() if not each.requires_grad]
        if not (self.workload.training and any(parameter.requires_grad for parameter in module.parameters())):
            return super().wrap(module)
        own = set(module.parameters())
        strangers = [tensor for each in self.optimizers for tensor in parameters_of(each) if tensor not in own]
        replicas.broadcast_tensors(self.collective, strangers)
        self._outside_reducer += strangers
        find_unused = len(self.optimizers) > 1 if self.find_unused_parameters is None else self.find_unused_parameters
        options = {"gradient_as_bucket_view": True, "find_unused_parameters": find_unused, **self.wrapper_options}
        has_chosen = self.comm_hook is not None or bool(_BUCKET_OPTIONS & options.keys())
        if self.device.type == "cpu" and self.topology.num_nodes > 1 and not has_chosen:
            options["bucket_cap_mb"] = _bucket_mib(module)
        wrapper = DistributedDataParallel(module, **options)
        # Backward, not forward, arms the reducer: a step may hold several of either, or call submodules directly.
        wrapper.require_backward_grad_sync = False
        wrapper.require_forward_param_sync = False
        wrapper._static_graph_delay_allreduce_enqueued = True
        self._graph_is_recorded = False
        self._averages_late: bool | None = False if wrapper.static_graph else None
        """Whether gradients are averaged after backward, without the reducer. None until the first backward."""
        named = replicas.without_ignored(module, module.named_parameters())
        self._reduced: dict[Tensor, tuple[str, torch.Size]] = {
            each: (name, each.shape) for name, each in named if each.requires_grad
        }
        self._in_place = InPlaceAverager(self._reduced)
        self._needs_no_buckets = (
            self._shared_memory is not None
            and not backward.sparse_tables(module)
            and self.spares_buckets([each.nbytes for each in self._reduced])
        )
        self._hooks: ExitStack = backward.unshare_sparse_gradients(module)
        self._averager: BucketAverager | NodeAverager | None = None
        self._averager_is_hooked = False
        if self.comm_hook is not None:
            hook = self.comm_wrapper(self.comm_hook) if self.comm_wrapper else self.comm_hook
            wrapper.register_comm_hook(self.comm_state, hook)
        elif not options.get("skip_all_reduce_unused_params"):  # may skip the last bucket
            self._averager = self._open_averager()
        return wrapper

    def _open_averager(self) -> BucketAverager | NodeAverager | None:
        world, options = self.collective, self.plan.options
        if self._shared_memory:
            return BucketAverager(self._shared_memory)
        is_gloo = self.device.type == "cpu" and options.process_group_backend in (None, "gloo")
        if not (
            options.shared_memory and is_gloo and self.topology.num_nodes > 1 and isinstance(world, TorchCollective)
        ):
            return None
        if averager := NodeAverager.open(world, self.node_rank, options.timeout):
            self._hooks.callback(averager.close)
        return averager

    def _hook_averager(self, wrapper: DistributedDataParallel) -> None:
        """As late as possible, since the reducer takes one hook, and users register theirs on the wrapper."""
        if self._averager is not None and not (self._averager_is_hooked or wrapper._comm_hooks):
            wrapper.register_comm_hook(self._averager, type(self._averager).hook)
            wrapper._comm_hooks.clear()  # it cannot be copied with the wrapper
            self._averager_is_hooked = True

    def spares_buckets(self, gradient_bytes: Sequence[int]) -> bool:
        """Whether gradients of these sizes, where shared memory carries them, are averaged without the reducer.

        Nothing overlaps with backward there, so buckets only add a copy. That pays for small tensors alone.
        """
        has_chosen = self.comm_hook is not None or bool(self.wrapper_options.keys() - _BUFFER_OPTIONS)
        return not has_chosen and sum(gradient_bytes) >= len(gradient_bytes) * replicas.WORTH_A_CALL_BYTES

    @property
    def replicas_agree(self) -> bool:
        return super().replicas_agree and not isinstance(self.comm_state, PostLocalSGDState)

    def adopt_parameters(self, parameters: Sequence[Tensor]) -> None:
        super().adopt_parameters(parameters)
        self._outside_reducer += parameters

    @property
    def _shared_memory(self) -> SharedMemory | None:
        return shared_memory_of(self.collective)

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return super().forward(function, *args, **kwargs)
        with self.precision.computing(self.device):
            return function(*args, **kwargs)

    @property
    def backward_communicates(self) -> bool:
        return super().backward_communicates or getattr(self.wrapper, "static_graph", False)

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        wrapper = self.wrapper
        # A static graph counts gradient hooks, and miscounts after a backward that it did not reduce.
        if not (isinstance(wrapper, DistributedDataParallel) and (self.syncing or wrapper.static_graph)):
            super().run_backward(loss, differentiate)
            return
        if wrapper._comm_hooks:  # only the reducer calls a user's hook
            self._averages_late = False
        if self._averages_late is None and not any(highest_on_any_rank(self.collective, [backward.is_reentrant(loss)])):
            self._averages_late = False
        if self._averages_late is not False:
            self._reduce_after_backward(wrapper, loss, differentiate)
        elif self._needs_no_buckets and not wrapper._comm_hooks:
            self._reduce_in_place(wrapper, loss, differentiate)
        else:
            self._reduce_during_backward(wrapper, loss, differentiate)
        # DDP ignores for good what was frozen when it was built, and what only an optimizer holds.
        replicas.average_gradients(self.collective, self._outside_reducer)

    def _reduce_during_backward(
        self, wrapper: DistributedDataParallel, loss: Tensor, differentiate: Callable[[Tensor], None]
    ) -> None:
        self._hook_averager(wrapper)
        reducer: Any = wrapper.reducer
        reducer._rebuild_buckets()
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([loss] if wrapper.find_unused_parameters and not wrapper.static_graph else [])
        waits_unseen = self.device.type == "cpu" and (bool(wrapper._comm_hooks) or self._shared_memory is None)
        try:
            with backward.timing_final_wait(loss) if waits_unseen else nullcontext():
                differentiate(self.scale_loss(loss))
        except RuntimeError as error:
            if isinstance(self._averager, NodeAverager) and self._averager.error is not None:
                raise self._averager.error from None
            if refusal := backward.explained(error, self.module, self._reduced):
                raise refusal from error
            raise
        if wrapper.static_graph and not self._graph_is_recorded:
            reducer._delay_all_reduce()
            self._graph_is_recorded = True
        try:
            reducer._check_reducer_finalized()
        except RuntimeError as error:
            raise backward.changed(self.module, self._reduced) or self._unused_parameters_error(loss) from error
        # DDP regroups its buckets once. Left to the next forward, the old and new would sit beside Adam's state.
        reducer._rebuild_buckets()

    def _reduce_in_place(
        self, wrapper: DistributedDataParallel, loss: Tensor, differentiate: Callable[[Tensor], None]
    ) -> None:
        versions = self._in_place.versions()
        differentiate(self.scale_loss(loss))
        # Refused as the reducer would, so that a script which runs here runs on GPUs too.
        missing = set() if wrapper.find_unused_parameters else self._in_place.unchanged_since(versions)
        if missing and missing - backward.leaves_of(loss):
            raise backward.changed(self.module, self._reduced) or self._unused_parameters_error(loss)
        self._in_place.average(self.collective)

    def _reduce_after_backward(
        self, wrapper: DistributedDataParallel, loss: Tensor, differentiate: Callable[[Tensor], None]
    ) -> None:
        """Reentrant checkpointing hides parameters from the search for unused ones, and may give one two gradients."""
        trainable = [each for each in self._reduced if each.requires_grad]
        with backward.counting_gradients(trainable if self._averages_late is None else ()) as counts:
            differentiate(self.scale_loss(loss))
        if self._averages_late is None:
            needs_it = wrapper.find_unused_parameters or max(counts.values(), default=0) > 1
            self._averages_late = any(highest_on_any_rank(self.collective, [needs_it]))
        self._in_place.average(self.collective)

    def _unused_parameters_error(self, loss: Tensor) -> ConfigurationError:
        accounted = backward.leaves_of(loss) | set(self._outside_reducer)
        unused = {p for p in self.module.parameters() if p not in accounted or (p.requires_grad and p.grad is None)}
        fix = "use strategy='ddp_find_unused_parameters_true' or DDP(find_unused_parameters=True)"
        advice = f"DDP waits for all of them. If that is intended, {fix}."
        return unused_parameters_error(self.module, unused, self.rank, advice)

    def sync_buffers(self) -> None:
        wrapper = self.wrapper
        if isinstance(wrapper, DistributedDataParallel):
            # Not will_sync_module_buffers(): it knows only the buffers that the model began with.
            option = "forward_sync_buffers" if hasattr(wrapper, "forward_sync_buffers") else "broadcast_buffers"
            if getattr(wrapper, option):
                self.shared_buffers.copy_with(partial(self._broadcast_buffers, wrapper))

    def _broadcast_buffers(self, wrapper: DistributedDataParallel, buffers: list[Tensor]) -> None:
        wrapper._assign_modules_buffers()
        if self._shared_memory or len(buffers) != len(wrapper.modules_buffers):
            replicas.broadcast_tensors(self.replica_group, buffers)
        else:
            wrapper._sync_buffers()

    def release(self, *, failed: bool) -> None:
        self._outside_reducer = []
        if isinstance(self.wrapper, DistributedDataParallel):
            self.wrapper._remove_autograd_hooks()  # a second fit's reducer must be the only one
            self._hooks.close()
            self._reduced, self._averager, self._in_place = {}, None, InPlaceAverager(())
            for parameter in self.module.parameters():
                if parameter.grad is not None:  # a view keeps its bucket on the device even after module.cpu()
                    parameter.grad = parameter.grad.data


def _bucket_mib(module: nn.Module) -> int:
    """The link idles until a bucket is full, and torch's default of 25 MiB holds the whole of a small model."""
    total = sum(each.nbytes for each in module.parameters() if each.requires_grad and not nn.parameter.is_lazy(each))
    return min(max(total // 2**20 // 16, 1), 25)
