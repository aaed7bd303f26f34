"""The private names of torch's DataLoader that its workers use."""

from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed

BORROWED = Borrowed(
    "torch",
    TESTED_TORCH,
    {
        "torch.utils.data._utils.signal_handling": "_set_worker_signal_handlers",
        "torch.utils.data._utils.worker": "_worker_info",
    },
)
