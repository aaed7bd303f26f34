"""ZeRO's gathers and reductions through shared memory, where all ranks compute on the CPUs of one host."""

from collections.abc import Callable
from importlib import import_module

from rankwise.collectives import Collective
from rankwise.collectives.shared_shards import SharedAllGather, SharedReduceScatter, shared_memory_of


def use_shared_memory(world: Collective) -> Callable[[], None]:
    """Returns what undoes it. DeepSpeed has one back end for the process, and models come and go in any order."""
    backend = import_module("deepspeed.comm.comm").cdb
    if (shared := shared_memory_of(world)) is None:
        return lambda: None
    users = vars(backend).setdefault("rankwise_users", [])
    if not users:
        backend.all_gather_function = SharedAllGather(shared, backend.all_gather_function)
        backend.reduce_scatter_function = SharedReduceScatter(shared, backend.reduce_scatter_function)
    users.append(world)

    def undo() -> None:
        users.remove(world)
        if not users:
            backend.all_gather_function = backend.all_gather_function.stock
            backend.reduce_scatter_function = backend.reduce_scatter_function.stock

    return undo
