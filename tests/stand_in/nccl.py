"""The stand-in's "nccl": gloo, registered for "cuda" alone, so that a CPU tensor meets torch's own error.

gloo's CPU build takes no CUDA tensor, so each group has a twin that carries the same memory as CPU tensors.
"""

import os
import warnings
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_map

COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "barrier", "send", "recv_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "gather_", "scatter_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_"),
)
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
new_stock_group = c10d._new_process_group_helper
kernels = torch.library.Library("c10d", "IMPL")
twins = {}


def new_group(size, rank, members, backend, *args, **kwargs):
    is_nccl = str(backend) == "nccl"
    interface = os.environ.get("NCCL_SOCKET_IFNAME") if is_nccl else None
    with mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": interface} if interface else {}):
        carrier = "cuda:gloo" if is_nccl else backend
        group, store = new_stock_group(size, rank, members, carrier, *args, **kwargs | {"device_id": None})
    if isinstance(group, dist.ProcessGroup) and CUDA in group._device_types:
        twin = twins[group.group_name] = dist.ProcessGroup(store, rank, size)
        twin._set_default_backend(twin.BackendType.GLOO)
        twin._register_backend(CPU, twin.BackendType.GLOO, group._get_backend(CUDA))
        if is_nccl:
            c10d._world.pg_map[group] = c10d.Backend("nccl"), store
            c10d._world.pg_backend_config[group] = "cuda:nccl"
    return group, store


def for_twin(value):
    if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
        return twins[dist.ProcessGroup.unbox(value).group_name].boxed()
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cuda:
        raise ValueError("Tensors must be CUDA and dense")
    return torch.ops.stand_in.on_host(value.detach())


def through_twin(collective, *args):
    result = collective(*tree_map(for_twin, args))
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    done = torch.futures.Future()
    done.set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def install():
    c10d._new_process_group_helper = new_group
    dist.is_nccl_available = c10d.is_nccl_available = lambda: True
    c10d.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {})  # torch then looks for instances of it
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP has no timer for CUDA in a CPU build
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16  # 2.28.0
    torch._C._nccl_version_suffix = lambda: b""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        for name in COLLECTIVES:
            kernels.impl(name, partial(through_twin, getattr(torch.ops.c10d, name).default), "CUDA")
