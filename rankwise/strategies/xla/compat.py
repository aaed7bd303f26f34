"""The private names that the XLA strategies use."""

from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed

_RUNTIME = {
    "torch_xla:_XLAC": "_xla_runtime_is_initialized _xla_set_default_device _xla_spmd_all_reduce",
    "torch_xla._internal.pjrt": "initialize_multiprocess initialize_singleprocess",
}
_GROUPS = {
    "torch.distributed.distributed_c10d": "_world",
    "torch:_C._distributed_c10d": "_set_thread_isolation_mode",
    "torch.distributed:ProcessGroup": "_allgather_base _reduce_scatter_base _set_group_name",
    "torch.testing._internal.distributed.multi_threaded_pg": "ThreadLocalWorld",
}
TORCH_XLA = Borrowed("torch_xla", ("2.9", "2.9"), _RUNTIME)
TORCH = Borrowed("torch", TESTED_TORCH, _GROUPS)
