"""The private names of torch.distributed that the collectives and the watchdog use."""

from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed

BORROWED = Borrowed(
    "torch",
    TESTED_TORCH,
    {
        "torch:Tensor": "_is_zerotensor",
        "torch._C": "_current_graph_task_id",
        "torch._C._distributed_c10d": "_dump_fr_trace_json",
        "torch.distributed:ProcessGroup": "_get_sequence_number_for_group",
        "torch.distributed.distributed_c10d": "_get_default_store _world",
        "torch.distributed.distributed_c10d:_World": "pg_map",
    },
)
