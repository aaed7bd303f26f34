"""The private names of torch that every strategy uses."""

from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed

BORROWED = Borrowed(
    "torch",
    TESTED_TORCH,
    {
        "torch": "_foreach_mul_ _foreach_norm",
        "torch._C": "_is_fwd_grad_enabled _storage_Use_Count",
        "torch:Tensor": "_is_zerotensor",
        "torch:UntypedStorage": "_cdata",
        "torch.distributed.checkpoint.filesystem": "_StorageInfo",
        "torch.nn:Module": "_apply _parameters",
        "torch.nn.modules.batchnorm": "_BatchNorm _NormBase",
    },
)
