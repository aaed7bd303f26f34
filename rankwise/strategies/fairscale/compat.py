"""The private names of FairScale that we use."""

from rankwise.diagnostics.borrowed import Borrowed

BORROWED = Borrowed(
    "fairscale",
    ("0.4.13", "0.4.13"),
    {
        "fairscale.optim:OSS": "_param_to_rank",
        "fairscale.nn.data_parallel:ShardedDataParallel": """_trainable_params _grad_hooks _grad_accs _clear_counters
            _grad_to_be_reduced _flush_reduce_calls""",
    },
)
