"""The private names of torch that tracing uses."""

from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed

BORROWED = Borrowed(
    "torch",
    TESTED_TORCH,
    {
        "torch:Tensor": "_version",
        "torch:ops.aten": "_grouped_mm",
        "torch._C": "_current_graph_task_id",
        "torch.autograd.graph:Node": "_input_metadata",
        "torch._ops:OpOverload": "_schema is_view",
        "torch._subclasses.fake_tensor": "DataDependentOutputException DynamicOutputShapeException",
        "torch._subclasses.fake_tensor:FakeTensor": "fake_device",
        "torch._subclasses.fake_tensor:FakeTensorMode": "fake_tensor_converter",
        "torch._subclasses.meta_utils:MetaConverter": "tensor_memo",
        "torch.distributed._tools": "fake_collectives",
        "torch.nn:Module": "_call_impl",
        "torch.nn.modules.batchnorm": "_BatchNorm",
        "torch.testing._internal.distributed.fake_pg": "FakeStore",
        "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
        "torch.utils._pytree": "tree_map_only",
    },
)
