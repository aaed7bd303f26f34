"""Handing back whole tensors that are the same on every rank. The ranks of a host map one file for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from torch import Tensor

from rankwise.checkpoints.scratch import Scratch, is_worth_a_file, map_file
from rankwise.collectives import Collective
from rankwise.collectives.segment import host_identity
from rankwise.containers import copy_to_cpu


@contextmanager
def weights_on_cpu(collective: Collective, *, leaving: int = 0) -> Iterator[Callable[[Tensor], Tensor]]:
    """Collective, as is the function that it gives, which copies a tensor that is the same on every rank."""
    with Scratch(leaving=leaving) as scratch:
        if collective.size == 1:  # its group may have ended
            yield scratch.copy
            return
        hosts = collective.gather_objects(host_identity())
        writer = collective.rank if hosts[collective.rank] is None else hosts.index(hosts[collective.rank])

        def keep(whole: Tensor) -> Tensor:
            if not is_worth_a_file(whole):
                return copy_to_cpu(whole)
            copy = None
            with scratch.nameless_file(whole) if writer == collective.rank else nullcontext() as own:
                if (path := collective.gather_objects(own)[writer]) is not None:
                    with suppress(RuntimeError):  # a hardened /proc hides other processes' files
                        copy = map_file(path, whole)
                collective.barrier()  # the file must stay open until all have mapped it
            return scratch.copy_in_memory(whole) if copy is None else copy

        yield keep
        scratch.bytes_in_memory = collective.reduce(scratch.bytes_in_memory, "max")
