"""The private names of torch that FSDP uses, and undoing ``fully_shard``, which torch has no way to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed

_HOME = "torch.distributed.fsdp._fully_shard"
BORROWED = Borrowed(
    "torch",
    TESTED_TORCH,
    {
        "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
        f"{_HOME}._fsdp_state:FSDPState": """_lazy_init _state_ctx all_states _pre_forward _post_forward _pre_backward
            _root_post_backward_final_callback _fsdp_param_groups|_fsdp_param_group""",
        f"{_HOME}._fsdp_param_group:FSDPParamGroup": """fsdp_params is_unsharded unshard wait_for_unshard reshard
            post_backward _to_sharded""",
        f"{_HOME}._fsdp_param:FSDPParam": "sharded_param unsharded_param",
        "torch.distributed._composable_state": "_module_state_mapping",
        "torch.distributed.fsdp.wrap:ModuleWrapPolicy": "_run_policy",
        "torch.distributed.tensor:DTensor": "_local_tensor _base",
        "torch._C": "_current_graph_task_id _swap_tensor_impl",
    },
)


class ModuleChanges:
    """The classes, attributes and hooks that a model gained during ``recording``. Later ones are the user's."""

    def __init__(self) -> None:
        self._classes: dict[nn.Module, type[nn.Module]] = {}
        self._entries: list[tuple[dict[Any, Any], set[Any]]] = []

    @contextmanager
    def recording(self, root: nn.Module) -> Iterator[None]:
        classes = {module: type(module) for module in root.modules()}
        tables = [vars(module) for module in classes]
        tables += [
            table
            for module in classes
            for name, table in vars(module).items()
            if "hooks" in name and isinstance(table, dict)
        ]
        before = [set(table) for table in tables]
        yield
        self._classes = {module: kind for module, kind in classes.items() if type(module) is not kind}
        self._entries = [(table, table.keys() - keys) for table, keys in zip(tables, before, strict=True)]

    def undo(self) -> None:
        from torch.distributed._composable_state import _module_state_mapping

        for module, kind in self._classes.items():
            module.__class__ = kind  # as fully_shard changed it
            _module_state_mapping.pop(module, None)  # or the module could never be sharded again
        for table, added in self._entries:
            for key in added:
                table.pop(key, None)
