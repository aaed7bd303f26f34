"""The FSDP strategy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from rankwise.checkpoints import storage
from rankwise.checkpoints.state import TrainingState
from rankwise.containers import map_tensors
from rankwise.context import TENSOR_PARALLEL
from rankwise.diagnostics.activity import waiting
from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.rank_zero import rank_zero_warn
from rankwise.strategies import replicas
from rankwise.strategies.engine import MakeOptimizers
from rankwise.strategies.fsdp import compat, meta, policies, vocabulary_loss
from rankwise.strategies.fsdp.backward_passes import BackwardPasses
from rankwise.strategies.fsdp.model import ShardedModel
from rankwise.strategies.fsdp.parameters import EditsInPasses
from rankwise.strategies.fsdp.routes import Routes
from rankwise.strategies.fsdp.side_outputs import SideOutputs
from rankwise.strategies.fsdp.split_gradients import FirstGradients
from rankwise.strategies.fsdp.state import LiveState, ShardedGradients, ShardedState, gather_moments
from rankwise.strategies.fsdp.tensor_guards import (
    guarded,
    implicit_replication,
    optimizer_errors_explained,
    with_mixed_tensors_explained,
)
from rankwise.strategies.fsdp.tensor_parallel import LayerPlan, SplitLayers, Splitting
from rankwise.strategies.fsdp.unused import UnusedParameters, refuse_sparse_gradients
from rankwise.strategies.mapped_building import weights_in_files
from rankwise.strategies.mesh import MeshStrategy
from rankwise.strategies.needs import Needs
from rankwise.strategies.placement import share_timeout
from rankwise.strategies.random_streams import drawn_by_replica
from rankwise.strategies.refusals import refuse_if_it_needs_whole_gradients

T = TypeVar("T")


class FSDP(MeshStrategy):
    """Each rank holds a slice of every parameter, gradient and optimizer moment, and gathers a block to compute it.

    Args:
        auto_wrap_policy: The submodules that are gathered on their own: a set of classes, a function from a module to
            a boolean, or a policy from ``torch.distributed.fsdp.wrap``. By default, the model's large repeated blocks.
        activation_checkpointing_policy: The submodules whose activations are recomputed in backward, in the same
            forms. True means the repeated blocks.
        cpu_offload: Keep the shards, and run the optimizer, on the CPU.
        hybrid: Shard within each node, and replicate across nodes.
        shard_size: Shard over groups of this many consecutive ranks, and replicate across the groups.
        reshard_after_forward: Free a block after forward. False saves a gather a step, and holds the whole model.
        param_dtype: Gather parameters in the dtype that a mixed precision computes in, which halves that traffic.
        reduce_dtype: The dtype in which gradients are reduced. By default, the weights' own.
        ignored_modules: Modules, or classes of them, whose parameters stay whole on every rank.
        meta_init: Build the model without its weights, and initialise them block by block.
        param_init_fn: Initialises one module's own meta tensors, in place of its ``reset_parameters``.
        find_unused_parameters: Allow ranks to use different parameters of a block, and compare the blocks that they
            call. That costs a small exchange on the host for each block.
        tensor_parallel: Split layers over this many neighbouring ranks, and shard over the rest.
        plan: torch's parallel styles, by module name. By default, a Hugging Face model's own plan.
        sequence_parallel: Split the activations between those layers too, along the sequence.
        loss_parallel: Compute a Hugging Face language model's loss without gathering its logits.
        **options: The options of every strategy.
    """

    needs = Needs(
        distributed_type="fsdp",
        partitions_state=True,
        fuses_shards=True,
        forward_communicates=True,
        inference_mode=False,
    )

    def __init__(
        self,
        *,
        auto_wrap_policy: object = None,
        activation_checkpointing_policy: object = None,
        cpu_offload: bool = False,
        hybrid: bool = False,
        shard_size: int | None = None,
        reshard_after_forward: bool = True,
        param_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
        ignored_modules: Iterable[nn.Module | type[nn.Module]] = (),
        meta_init: bool = False,
        param_init_fn: Callable[[nn.Module], object] | None = None,
        find_unused_parameters: bool = True,
        tensor_parallel: int | None = None,
        plan: LayerPlan | None = None,
        sequence_parallel: bool = False,
        loss_parallel: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(tensor_parallel=1 if tensor_parallel is None else tensor_parallel, **options)
        self.splitting = Splitting(
            tensor_parallel=tensor_parallel, plan=plan, sequence_parallel=sequence_parallel, loss_parallel=loss_parallel
        )
        self.auto_wrap_policy = auto_wrap_policy
        self.activation_checkpointing_policy = activation_checkpointing_policy
        self.cpu_offload, self.hybrid, self.shard_size = cpu_offload, hybrid, shard_size
        self.reshard_after_forward = reshard_after_forward
        self.param_dtype, self.reduce_dtype = param_dtype, reduce_dtype
        self.ignored_modules = [ignored_modules] if isinstance(ignored_modules, type) else list(ignored_modules)
        self.meta_init, self.param_init_fn = meta_init, param_init_fn
        self.find_unused_parameters = find_unused_parameters
        self._check_arguments()

    def _check_arguments(self) -> None:
        def require(name: str, usable: bool, wanted: str) -> None:
            if not usable:
                raise ConfigurationError(f"FSDP({name}={getattr(self, name)!r}) cannot be used. Pass {wanted}.")

        for name in ("cpu_offload", "hybrid", "reshard_after_forward", "meta_init", "find_unused_parameters"):
            require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("param_dtype", "reduce_dtype"):
            dtype = getattr(self, name)
            usable = dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)
            require(name, usable, "a floating-point dtype, such as torch.bfloat16")
        size = self.shard_size
        require("shard_size", size is None or (type(size) is int and size > 0), "a number of ranks, 1 or more")
        require("param_init_fn", self.param_init_fn is None or callable(self.param_init_fn), "a function of a module")
        kinds = [each if isinstance(each, type) else type(each) for each in self.ignored_modules]
        require("ignored_modules", all(issubclass(kind, nn.Module) for kind in kinds), "modules or their classes")
        if self.auto_wrap_policy is not None:
            policies.check_policy("auto_wrap_policy", self.auto_wrap_policy)
        if not isinstance(self.activation_checkpointing_policy, bool | None):
            policies.check_policy("activation_checkpointing_policy", self.activation_checkpointing_policy)

    def check(self, plan: Plan) -> None:
        super().check(plan)
        ranks = plan.world_size // self.tensor_parallel
        if self.shard_size is not None and ranks % self.shard_size:
            raise ConfigurationError(
                f"FSDP(shard_size={self.shard_size}) does not divide the job's {ranks} ranks into equal groups"
                f"{', counting each tensor-parallel group once' * (ranks < plan.world_size)}. Pass a number that does."
            )
        computed_in = plan.parts.precision.compute_dtype
        if self.param_dtype not in (None, computed_in):
            raise ConfigurationError(
                f"FSDP(param_dtype={self.param_dtype}) contradicts precision={plan.precision!r}, which computes in "
                f"{computed_in}. Drop param_dtype, or choose the mixed precision of that dtype."
            )

    def notes(self) -> dict[str, str]:
        size, ranks = self._group_size, self.world_size // self.tensor_parallel
        copies = f", in {ranks // size} copies" if size < ranks else ""
        offloaded = ", offloaded to the CPU" if self.cpu_offload else ""
        return super().notes() | {"shards": f"{size} of each parameter{copies}{offloaded}"}

    @property
    def _group_size(self) -> int:
        ranks = self.topology.local_size if self.hybrid else self.world_size
        return self.shard_size or max(ranks // self.tensor_parallel, 1)

    def launch(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return super().launch(partial(with_mixed_tensors_explained, function), *args, **kwargs)

    # Taking the model, and giving it back.

    @contextmanager
    def building(self) -> Iterator[None]:
        with (
            weights_in_files(new_ones_too=not self.meta_init and self.world_size > 1),
            meta.parameters_on_meta(self.param_init_fn) if self.meta_init else nullcontext(),
        ):
            yield

    def prepare(self, module: nn.Module, make_optimizers: MakeOptimizers) -> None:
        compat.BORROWED.require()
        _refuse_unshardable(module)
        with weights_in_files():
            self.precision.convert_module(module)
        # A manual step updates weights between its forward passes, so there each submodule call is a pass of its own.
        self._manual = self.workload.training and self.workload.manual
        whole = policies.kept_whole(module, self.ignored_modules, own_parameters=self._manual)
        mesh, split_layers = self._mesh_for(module, whole)
        self._model = model = ShardedModel(
            module,
            self.collective,
            units=set(self._units(module)),
            recomputed=self._recomputed(module),
            replicated=whole,
            materialise=meta.Materialiser(module, self.param_init_fn, self.device),
            unit_options=self._unit_options(mesh),
            reshard_root=self._manual,
            split_layers=split_layers,
        )
        self._guards = ExitStack()
        self._watch(module, model)
        try:
            self.optimizers = make_optimizers()
            for optimizer in self.optimizers:
                self._check_optimizer(optimizer)
        except ConfigurationError:
            self.optimizers = []
            self.release(failed=False)  # every rank refuses alike, so they can still gather the weights
            raise
        self.wrapper, self.gradients = module, ShardedGradients(self.collective)
        self.state = LiveState(module, self.optimizers, model, self.device)
        for optimizer in self.optimizers:
            model.adopt(optimizer, self.state)

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        refuse_if_it_needs_whole_gradients(optimizer, self.plan.strategy)

    def _watch(self, module: nn.Module, model: ShardedModel) -> None:
        """Attach what makes FSDP follow one process where it would not. The later ones wrap the earlier."""
        passes, several_ranks = model.passes, self.world_size > 1
        for group in passes.groups if several_ranks else ():  # these gather and reduce
            vars(group).update(pre_forward=waiting(group.pre_forward), post_backward=waiting(group.post_backward))
        refuse_sparse_gradients(passes.groups, model.names)
        self._unused = UnusedParameters(passes.groups if self.find_unused_parameters and several_ranks else [])
        self._first_gradients = FirstGradients(self.context, model.names if self.uses_mesh else {})
        self._backward_passes = BackwardPasses(passes)
        self._side_outputs = SideOutputs(passes.units if self.workload.training else {})
        edits = EditsInPasses(passes.groups, model.names, self.collective)
        self._guards.enter_context(guarded(edits.guarded, self.collective))
        passes.on_open.append(edits.begin_pass)
        passes.on_close.append(edits.keep)
        if several_ranks and passes.units:
            names = {layer: name for name, layer in module.named_modules()}
            routes = Routes(
                {group: names.get(state._modules[0], "the model") for group, state in passes.states.items()},
                self.collective,
                always=self.find_unused_parameters,
                one_node=self.topology.num_nodes == 1,
                keeps_units=not self.reshard_after_forward,
            )
            passes.on_open.append(routes.begin_pass)
            passes.on_close.append(routes.end_pass)
            model.around_generate = routes.generating

    def _units(self, module: nn.Module) -> list[nn.Module]:
        if self.auto_wrap_policy is None:
            return policies.self_contained(policies.repeated_blocks(module, policies.SMALLEST_DEFAULT_UNIT), module)
        picked = policies.select(self.auto_wrap_policy, module)
        units = policies.self_contained(picked, module)
        if tied := [name for name, layer in module.named_modules() if layer in picked and layer not in units]:
            rank_zero_warn(
                f"auto_wrap_policy picks {', '.join(tied)}, whose parameters are tied to other modules'. "
                "They are sharded and gathered with the module that holds them all."
            )
        if self.auto_wrap_policy and not picked:
            rank_zero_warn(f"auto_wrap_policy={self.auto_wrap_policy} picks no submodule: the model is gathered whole.")
        return units

    def _recomputed(self, module: nn.Module) -> list[nn.Module]:
        policy = self.activation_checkpointing_policy
        if not (policy and self.workload.training):
            return []
        picked = policies.repeated_blocks(module) if policy is True else policies.select(policy, module)
        if not picked:
            rank_zero_warn(f"activation_checkpointing_policy={policy} picks no submodule: nothing is recomputed.")
        return picked

    def _mesh_for(self, module: nn.Module, whole: Sequence[Tensor]) -> tuple[DeviceMesh, SplitLayers | None]:
        """The ranks to shard over, and what is split over the others."""
        if len(sizes := set(self.gather_objects(self._group_size))) > 1:
            raise ConfigurationError(
                f"strategy={self.plan.strategy!r} shards within each node, but the nodes have {sorted(sizes)} ranks. "
                "Give all the same number, or pass FSDP(shard_size=...)."
            )
        if self.uses_mesh and self._group_size == self.data_replica[1]:
            mesh = self.mesh
        else:
            mesh = _mesh(dist.group.WORLD, self.device.type, self._group_size, self.tensor_parallel)
        share_timeout(self.collective, mesh.get_all_groups())
        if not self.uses_mesh:
            return mesh, None
        is_further = bool(self.models.held)
        return mesh[(mesh.mesh_dim_names or ())[:-1]], SplitLayers(
            module, self.splitting, mesh[TENSOR_PARALLEL], self.device, kept_whole=whole, is_further=is_further
        )

    def _unit_options(self, mesh: DeviceMesh) -> dict[str, Any]:
        reduce_dtype = self.reduce_dtype or (self.param_dtype and (self.precision.dtype or torch.float32))
        options: dict[str, Any] = {
            "mesh": mesh,
            "reshard_after_forward": self.reshard_after_forward,
            "mp_policy": MixedPrecisionPolicy(param_dtype=self.param_dtype, reduce_dtype=reduce_dtype),
        }
        if self.cpu_offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.device.type == "cuda")
        return options

    def release(self, *, failed: bool) -> None:
        self._guards.close()
        if not failed or self.world_size == 1:
            self._model.restore(self.optimizers)
            if storage.is_sharded(self.context):
                self.state = ShardedState(self.module, self.optimizers)
            else:
                state = TrainingState(self.module, self.optimizers)
                gather_moments(state, self.collective)
                self.state = state
        del self._guards, self._model, self._unused, self._backward_passes, self._side_outputs, self._first_gradients

    # The step.

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.precision.computing(self.device), drawn_by_replica(self.context) if self.uses_mesh else nullcontext():
            if self._manual and torch.is_grad_enabled():
                return function(*args, **kwargs)
            return self._model.passes.run(function, *args, **kwargs)

    def finish_step(self, outputs: object, step_end: Callable[[Any], Any] | None) -> Any:
        outputs = super().finish_step(outputs, step_end)
        return map_tensors(vocabulary_loss.joined, outputs) if self.uses_mesh else outputs

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        if self._model.passes.is_open:
            raise ConfigurationError(
                f"backward was called from inside the model's forward, which strategy={self.plan.strategy!r} cannot "
                "resume afterwards. Return the loss, and call backward outside."
            )
        if isinstance(loss := vocabulary_loss.joined(loss), DTensor):
            raise ConfigurationError(
                "The loss was computed from sharded parameters outside the forward of their blocks, as a penalty over "
                "model.parameters() is. Use the optimizer's weight_decay, compute the penalty in each block's forward, "
                "keep those modules whole with FSDP(ignored_modules=[...]), or use strategy='ddp_sharded'."
            )
        scaled = self.scale_loss(loss)
        self._model.passes.expect_backward(scaled)
        self._side_outputs.hook(scaled)
        try:
            with vocabulary_loss.backward_of(scaled) if self.uses_mesh else nullcontext():
                differentiate(scaled)  # reduces when accumulating too: to wait, each rank would hold the whole gradient
        except RuntimeError as error:
            if not any(symptom in str(error) for symptom in ("storage of size 0", "data is not allocated")):
                raise
            raise ConfigurationError(
                "Backward needs the weights of an FSDP unit that is not gathered, because a tensor left the unit by "
                "another way than its output. Return that tensor from the block's forward, or pass "
                "FSDP(reshard_after_forward=False)."
            ) from error
        self._end_held_backward()
        if self.syncing:
            self.reduce_gradients(self._model.replicated)

    def backward_leaves(self) -> Iterable[Tensor]:
        gathered = (each.unsharded_param for group in self._model.passes.groups for each in group.fsdp_params)
        return [*gathered, *self._model.replicated]

    def _end_held_backward(self) -> None:
        if self._backward_passes.is_holding:
            self._backward_passes.is_holding = False
            self._model.passes.end_backward()

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        self._end_held_backward()
        self._unused.settle(self.collective)
        self._first_gradients.compare()
        replicas.average_gradients(self.collective, self._model.replicated)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        with ExitStack() as update:

            def closure_then_update() -> Any:
                loss = closure()
                self._side_outputs.forget()
                self._model.passes.reshard()  # a forward pass with no backward left copies, which are about to go stale
                if self._model.replicated:  # foreach and fused kernels get sharded and whole tensors in one list
                    update.enter_context(implicit_replication())
                update.enter_context(optimizer_errors_explained(optimizer))
                return loss

            return super().optimizer_step(optimizer, closure_then_update, **kwargs)


@lru_cache(maxsize=1)
def _mesh(world: dist.ProcessGroup, device_type: str, shard_size: int, tensor_parallel: int) -> DeviceMesh:
    """Cached, because each mesh opens process groups that nothing closes."""
    if tensor_parallel > 1:
        sizes = (world.size() // shard_size // tensor_parallel, shard_size, tensor_parallel)
        return init_device_mesh(device_type, sizes, mesh_dim_names=("replicate", "shard", TENSOR_PARALLEL))
    if shard_size == world.size():
        return DeviceMesh.from_group(world, device_type, mesh_dim_names=("shard",))
    shape = (world.size() // shard_size, shard_size)
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))


def _refuse_unshardable(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ConfigurationError(
                f"FSDP cannot shard {name}, a lazy parameter that has no shape yet. Run one batch through the model "
                "when you build it."
            )
        if isinstance(parameter, DTensor):
            raise ConfigurationError(
                f"{name} is sharded already, by your own call of fully_shard or by a run that failed. Build the model "
                "again, and choose its blocks with FSDP(auto_wrap_policy=...), or use the strategy ModelParallel."
            )
