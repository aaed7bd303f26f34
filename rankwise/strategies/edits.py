"""What ``whole_weights`` adds to the state's own part: an edit reaches every rank."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from rankwise.checkpoints.checksums import checksums, has_plain_values
from rankwise.collectives import Collective


@contextmanager
def edits_shared(group: Collective, module: nn.Module) -> Iterator[None]:
    """Collective. Where ranks that agreed on a tensor no longer do, all take the values of the first that changed it.

    So weights may be loaded on one rank, or drawn at random on each.
    """
    if group.size == 1:
        yield
        return
    before = _checksums(_tensors(module))
    yield
    tensors = _tensors(module)
    ranks = group.gather_objects((before, _checksums(tensors)))
    for name, old in ranks[0][0].items():
        if any(earlier.get(name) != old for earlier, _ in ranks):  # the ranks are meant to differ
            continue
        new = [later.get(name) for _, later in ranks]
        if len(set(new)) > 1 and all(each is not None and each[0] == old[0] for each in new):
            values = tensors[name].detach().to(group.device, copy=True)
            group.broadcast_(values, next(rank for rank, each in enumerate(new) if each != old))
            tensors[name].detach().copy_(values)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: each for name, each in (*module.named_parameters(), *module.named_buffers()) if has_plain_values(each)
    }


def _checksums(tensors: dict[str, Tensor]) -> dict[str, tuple[str, int]]:
    found = zip(tensors.items(), checksums(tensors.values()), strict=True)
    return {name: (f"{each.shape} {each.dtype}", checksum) for (name, each), checksum in found}
