"""The private names of torch that DDP uses."""

from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed

BORROWED = Borrowed(
    "torch",
    TESTED_TORCH,
    {
        "torch.nn.parallel:DistributedDataParallel": """reducer static_graph find_unused_parameters modules_buffers
            require_backward_grad_sync require_forward_param_sync _assign_modules_buffers
            _comm_hooks _sync_buffers _remove_autograd_hooks _static_graph_delay_allreduce_enqueued""",
        "torch:Tensor": "_is_zerotensor _version",
        "torch.autograd:Variable": "_execution_engine",
        "torch.distributed:Reducer": """prepare_for_forward prepare_for_backward _rebuild_buckets _delay_all_reduce
            _check_reducer_finalized""",
    },
)
