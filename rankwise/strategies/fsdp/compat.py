"""The private names of torch that FSDP uses, and undoing ``fully_shard``, which torch has no way to do."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import nn

from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed

if TYPE_CHECKING:  # only then, so that BORROWED can say what is missing if torch moves them
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup as FSDPParamGroup
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState as FSDPState

_HOME = "torch.distributed.fsdp._fully_shard"
BORROWED = Borrowed(
    "torch",
    TESTED_TORCH,
    {
        "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
        f"{_HOME}._fsdp_state:FSDPState": """_lazy_init _state_ctx all_states _pre_forward _post_forward _pre_backward
            _root_post_backward_final_callback _training_state _modules _fsdp_param_groups|_fsdp_param_group""",
        f"{_HOME}._fsdp_param_group:FSDPParamGroup": """fsdp_params is_unsharded unshard wait_for_unshard reshard
            pre_forward post_forward post_backward _to_sharded _to_unsharded _training_state comm_ctx
            device_handle""",
        f"{_HOME}._fsdp_param_group:FSDPCommContext": "all_gather_copy_in_stream all_gather_stream",
        f"{_HOME}._fsdp_param:FSDPParam": "sharded_param unsharded_param _unsharded_param _module_info",
        "torch.distributed._composable_state": "_module_state_mapping",
        "torch.distributed.fsdp.wrap:ModuleWrapPolicy": "_run_policy",
        "torch.distributed.tensor:DTensor": """_local_tensor _base _version _backward_hooks
            _post_accumulate_grad_hooks _op_dispatcher""",
        "torch.distributed.tensor._dispatch:OpDispatcher": "_custom_op_handlers",
        "torch.distributed.tensor.parallel.loss": "customized_loss_ops",
        "torch.distributed._functional_collectives": "AsyncCollectiveTensor",
        "torch._C:_functions.NllLossBackward0": "_saved_self _raw_saved_self",
        "torch.nn:Parameter": "_is_param",
        "torch.nn:Module": "_parameters _apply _load_state_dict_post_hooks",
        "torch.autograd": "_engine_run_backward",
        "torch._C:_FunctionBase": "_sequence_nr",
        "torch._C": "_current_graph_task_id _swap_tensor_impl",
        "torch._C._autograd": "_get_sequence_nr",
    },
)


_WRAPPED_METHODS = ("forward", "generate")  # torch.compile, for one, leaves its own on the instance


class ModuleChanges:
    """The classes, attributes and hooks that a model gained during ``recording``. Later ones are the user's."""

    def __init__(self) -> None:
        self._changes: dict[nn.Module, _Change] = {}

    @contextmanager
    def recording(self, root: nn.Module) -> Iterator[None]:
        changes = {module: _Change(module) for module in root.modules()}
        yield
        for change in changes.values():
            change.finish()
        self._changes = changes

    @contextmanager
    def suspended(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        changes = {module: self._changes.pop(module) for module in modules if module in self._changes}
        redo = [change.undo() for change in changes.values()]
        try:
            yield
        finally:
            for each in redo:
                each()
            self._changes |= changes

    def undo(self) -> None:
        from torch.distributed._composable_state import _module_state_mapping

        for module, change in self._changes.items():
            change.undo()
            _module_state_mapping.pop(module, None)  # or the module could never be sharded again


class _Change:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._class = module, type(module)
        self._methods = {name: vars(module)[name] for name in _WRAPPED_METHODS if name in vars(module)}
        hooks = [table for name, table in vars(module).items() if "hooks" in name and isinstance(table, dict)]
        self._keys = [(table, set(table)) for table in (vars(module), *hooks)]

    def finish(self) -> None:
        self._keys = [(table, table.keys() - before) for table, before in self._keys]

    def undo(self) -> Callable[[], None]:
        """Returns a function that makes the change again."""
        module, kind = self._module, type(self._module)
        methods = {name: vars(module)[name] for name in self._methods}
        before = [(table, dict(table), added) for table, added in self._keys if added]
        for table, _, added in before:
            for key in added:
                table.pop(key, None)
        module.__class__ = self._class  # as fully_shard changed it
        vars(module).update(self._methods)

        def redo() -> None:
            for table, old, added in before:  # hooks run in their order
                entries = {key: value for key, value in old.items() if key in added or key in table} | table
                table.clear()
                table.update(entries)
            module.__class__ = kind
            vars(module).update(methods)

        return redo
