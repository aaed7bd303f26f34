"""The strategy for a model that calls ``parallelize_module`` and ``fully_shard`` itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from rankwise.checkpoints.checksums import checksums
from rankwise.containers import map_tensors
from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.rank_zero import rank_zero_warn
from rankwise.strategies import replicas
from rankwise.strategies.engine import MakeOptimizers
from rankwise.strategies.fsdp import compat, vocabulary_loss
from rankwise.strategies.fsdp.meta import own_tensors
from rankwise.strategies.fsdp.root import groups_of
from rankwise.strategies.fsdp.shards import fill, is_split_among, local
from rankwise.strategies.fsdp.split_gradients import FirstGradients
from rankwise.strategies.fsdp.state import ShardedGradients, ShardedState
from rankwise.strategies.fsdp.tensor_guards import implicit_replication
from rankwise.strategies.fsdp.unused import UnusedParameters
from rankwise.strategies.gradients import used_on_any_rank
from rankwise.strategies.mesh import MeshStrategy, checked_size
from rankwise.strategies.needs import Needs
from rankwise.strategies.refusals import refuse_if_it_needs_whole_gradients


class ModelParallel(MeshStrategy):
    """Opens ``mesh``, and takes the model as ``make_model`` or ``configure_model`` has spread it over that.

    Args:
        data_parallel: How many replicas there are. By default, as many as ``tensor_parallel`` leaves.
        tensor_parallel: How many ranks split each layer. If neither is given, the devices of a node.
        **options: The options of every strategy.
    """

    needs = Needs(
        distributed_type="model_parallel",
        partitions_state=True,
        forward_communicates=True,
        inference_mode=False,
    )
    stays_split = True

    def __init__(self, *, data_parallel: int | None = None, tensor_parallel: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._sizes = {
            name: checked_size(type(self), name, size)
            for name, size in (("data_parallel", data_parallel), ("tensor_parallel", tensor_parallel))
            if size is not None
        }

    def _replica_size(self, plan: Plan) -> int:
        rest = plan.world_size // self._sizes.get("data_parallel", plan.num_nodes)
        return self._sizes.get("tensor_parallel", max(rest, 1))

    def check(self, plan: Plan) -> None:
        size, count = self._replica_size(plan), self._sizes.get("data_parallel")
        if count is not None and count * size != plan.world_size:
            raise ConfigurationError(
                f"A mesh of {count} data-parallel by {size} tensor-parallel ranks does not match the job's "
                f"{plan.world_size} ranks. Pass sizes whose product is that, or change the number of devices."
            )
        super().check(plan)

    def prepare(self, module: nn.Module, make_optimizers: MakeOptimizers) -> None:
        compat.BORROWED.require()
        _reshard(module)
        _materialise(module, self.device)
        self.precision.convert_module(module)
        module._apply(lambda tensor: tensor if isinstance(tensor, DTensor) else tensor.to(self.device))
        states = (each._get_fsdp_state() for each in module.modules() if isinstance(each, FSDPModule))
        self._groups = list(dict.fromkeys(group for state in states for group in groups_of(state)))
        names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
        self._refuse_other_splits(names)
        self._make_copies_agree([*names, *module.buffers()])
        self._first_gradients = FirstGradients(self.context, names)
        self.wrapper, self.gradients = module, ShardedGradients(self.collective)
        self.optimizers = make_optimizers()
        for optimizer in self.optimizers:
            self._check_optimizer(optimizer)
        self.state = _UsersState(module, self.optimizers)
        self._unused = UnusedParameters(self._groups if self.context.data_parallel.size > 1 else [])

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        refuse_if_it_needs_whole_gradients(optimizer, self.plan.strategy)

    def _refuse_other_splits(self, names: Mapping[Tensor, str]) -> None:
        context = self.context
        managed = {
            getattr(each._module_info.module, each._module_info.param_name)
            for group in self._groups
            for each in group.fsdp_params
        }
        for parameter, name in names.items():
            if parameter not in managed and self._spans_replicas(parameter):
                raise ConfigurationError(
                    f"{name} is a DTensor over the data-parallel ranks, which read different rows, and fully_shard "
                    "does not reduce its gradient. Split layers over mesh['tensor_parallel'] only."
                )
        by_hand = [name for each, name in names.items() if getattr(each, "tensor_model_parallel", False)]
        if context.replica.size > 1 and not any(isinstance(each, DTensor) for each in names):
            ranks = self.gather_objects(checksums(names))
            pairs = zip(names.values(), *ranks[: context.replica.size], strict=True)
            by_hand = by_hand or [name for name, *sums in pairs if len(set(sums)) > 1]
        if by_hand and context.replica.size > 1:
            raise ConfigurationError(
                f"{replicas.listed(by_hand)} differ among the tensor-parallel ranks, and are no DTensors, so nothing "
                "says how the parts make a whole. Split them with parallelize_module, or write a strategy for your "
                "layers on rankwise.strategies.MeshStrategy."
            )

    def _spans_replicas(self, tensor: Tensor) -> bool:
        ranks = tensor.device_mesh.mesh.flatten().tolist() if isinstance(tensor, DTensor) else []
        return len(set(ranks).intersection(self.context.data_parallel_ranks)) > 1

    def _make_copies_agree(self, tensors: Sequence[Tensor]) -> None:
        context = self.context
        for group, ranks in (
            (context.replica, context.replica_ranks),
            (context.data_parallel, context.data_parallel_ranks),
        ):
            replicas.broadcast_tensors(group, [local(each) for each in tensors if not is_split_among(each, ranks)])

    def release(self, *, failed: bool) -> None:
        for group in self._groups:
            vars(group).pop("post_backward", None)
        if not failed:
            _reshard(self.module)
        del self._groups, self._unused, self._first_gradients

    def finish_step(self, outputs: object, step_end: Callable[[Any], Any] | None) -> Any:
        return map_tensors(vocabulary_loss.joined, super().finish_step(outputs, step_end))

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        with vocabulary_loss.backward_of(loss):
            super().run_backward(vocabulary_loss.joined(loss), differentiate)

    def backward_leaves(self) -> Iterable[Tensor]:
        gathered = (getattr(each, "_unsharded_param", None) for group in self._groups for each in group.fsdp_params)
        return [*super().backward_leaves(), *(each for each in gathered if each is not None)]

    @torch.no_grad()
    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        self._unused.settle(self.collective)
        split = [each for each in parameters if isinstance(each, DTensor) and not self._spans_replicas(each)]
        for each in split:  # a norm under SequenceParallel has only its own positions' part
            if isinstance(each.grad, DTensor) and each.grad.placements != each.placements:
                each.grad = each.grad.redistribute(placements=each.placements)
        self._first_gradients.compare()
        group, parts = self.context.data_parallel, []
        for parameter in used_on_any_rank(group, split) if group.size > 1 and split else ():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            parts.append(part := local(parameter).detach())
            part.grad = local(parameter.grad)
        replicas.average_gradients(group, parts)
        # Over all ranks, so that kernels which round differently cannot make the copies drift apart.
        replicas.average_gradients(self.collective, [each for each in parameters if not isinstance(each, DTensor)])

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        with ExitStack() as update:

            def closure_then_update() -> Any:
                loss = closure()
                _reshard(self.module)
                update.enter_context(implicit_replication())  # foreach kernels get split and whole tensors in one list
                return loss

            return super().optimizer_step(optimizer, closure_then_update, **kwargs)


class _UsersState(ShardedState):
    def before_whole_weights(self) -> None:
        _reshard(self.module)

    @contextmanager
    def ordinary_modules(self, module: nn.Module) -> Iterator[None]:
        with ExitStack() as shown:
            for layer in module.modules():
                has_parts = any(isinstance(each, DTensor) for each in layer.parameters(recurse=False))
                if has_parts:  # after a load, fully_shard would take the whole copy for its shard
                    shown.enter_context(patch.dict(layer._load_state_dict_post_hooks, clear=True))
                if has_parts or isinstance(layer, FSDPModule):
                    shown.enter_context(layer.register_forward_pre_hook(_refuse_call, prepend=True))
            yield


def _refuse_call(layer: nn.Module, _: object) -> NoReturn:
    raise ConfigurationError(
        f"A {type(layer).__name__} was called inside whole_weights(), but the model's own parallelize_module or "
        "fully_shard has made it compute on parts. Call it outside that block, on every rank."
    )


def _reshard(module: nn.Module) -> None:
    """A forward pass with no backward leaves gathered copies in the outermost units."""
    for each in module.modules():
        if isinstance(each, FSDPModule):
            each.reshard()


@torch.no_grad()
def _materialise(root: nn.Module, device: torch.device) -> None:
    """Initialise each meta layer whole, and keep this rank's part. On the parts, all ranks might draw equal values."""
    empty = {
        layer: names
        for layer in root.modules()
        if (names := [name for name, each in own_tensors(layer).items() if each.is_meta])
    }
    if not empty:
        return
    root._apply(lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor)
    for layer, names in empty.items():
        if (reset := getattr(layer, "reset_parameters", None)) is None:
            continue
        parts = dict(layer.named_parameters(recurse=False))
        whole = {name: nn.Parameter(torch.zeros(p.shape, dtype=p.dtype), False) for name, p in parts.items()}
        with patch.dict(layer._parameters, whole) if whole else nullcontext():
            reset()
        for name in parts.keys() & names:
            fill(parts[name], whole[name])
    if unset := sorted({type(layer).__name__ for layer in empty if not hasattr(layer, "reset_parameters")}):
        rank_zero_warn(
            f"{', '.join(unset)} had tensors on the meta device, and no reset_parameters() method. Those are zeros "
            "until a checkpoint or your own code gives them values."
        )
