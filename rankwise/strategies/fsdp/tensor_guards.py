"""Errors for what torch would let code do with a shard in silence, or would refuse without naming a way out.

torch's classes are patched while any model is sharded, because its dispatch and fast kernels take no subclass of them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import Any, SupportsIndex, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed import DistError
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from rankwise.collectives import Collective
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.strategies.fsdp.shards import local, whole
from rankwise.strategies.optimizer_kinds import has_known_step

T = TypeVar("T")

WHOLE_WEIGHTS = "`with strategy.whole_weights():` (in Lightning, `trainer.strategy`), entered on every rank"
_TO_NUMBERS = ("item", "__float__", "__int__", "__bool__")
_MIXED_TENSORS = "mixed torch.Tensor and DTensor"
_data: Any = Tensor.data


@dataclass
class Guarded:
    name: str
    aliases: list[Tensor] = field(default_factory=list)
    """What ``.data`` gave out: editing those leaves no trace on the parameter itself."""


# Process-wide, as the patches are: models come and go in any order.
_tensors: dict[int, Guarded] = {}
_groups: list[Collective] = []  # one for each sharded model
_patches = ExitStack()


@contextmanager
def guarded(tensors: Mapping[Tensor, Guarded], group: Collective) -> Iterator[None]:
    if not _groups:
        _install()
    _groups.append(group)
    _tensors.update({id(tensor): entry for tensor, entry in tensors.items()})
    try:
        yield
    finally:
        for tensor in tensors:
            del _tensors[id(tensor)]
        _groups.remove(group)
        if not _groups:
            _patches.close()


def implicit_replication() -> AbstractContextManager[None]:
    from torch.distributed.tensor import experimental  # late: it takes a second, and most jobs never need it

    return experimental.implicit_replication()


def with_mixed_tensors_explained(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        if "must have the same mesh" in str(error):
            raise ConfigurationError(
                "Parameters that tensor_parallel splits were combined with ones that it does not, as torch's "
                "clip_grad_norm_ does. Clip with strategy.step(optimizer, clip_norm=...), gradient_clip_val or "
                f"self.clip_gradients. To read weights, do so inside {WHOLE_WEIGHTS}."
            ) from error
        if _MIXED_TENSORS not in str(error):
            raise
        if "nll_loss" in str(error):
            raise ConfigurationError(
                "The logits are split over the tensor-parallel ranks. Compute their cross-entropy inside `with "
                "torch.distributed.tensor.parallel.loss_parallel():`, or from logits.full_tensor()."
            ) from error
        raise ConfigurationError(
            "A sharded parameter was used outside the forward of the block that holds it, where a rank has only its "
            f"slice. To read, average or edit weights, do so inside {WHOLE_WEIGHTS}. To compute a loss with it, call "
            "the block itself, leave it out of FSDP(auto_wrap_policy=...), or keep it whole with "
            "FSDP(ignored_modules=[...]). Under tensor_parallel or sequence_parallel, a split activation that meets an "
            "ordinary tensor fails so too: call its full_tensor(). The traceback above shows the place."
        ) from error


@contextmanager
def optimizer_errors_explained(optimizer: Optimizer) -> Iterator[None]:
    """Around an update. A ``DTensor`` either does what a whole tensor would, or raises."""
    try:
        yield
    except RuntimeError as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)][1:]
        is_about_shards = any(each == __name__ or each.startswith("torch.distributed.tensor.") for each in modules)
        is_about_shards |= _MIXED_TENSORS in str(error)
        if not is_about_shards or isinstance(error, torch.OutOfMemoryError | DistError) or has_known_step(optimizer):
            raise
        raise ConfigurationError(
            f"FSDP gives each rank a slice of every parameter, and {type(optimizer).__name__} does something that "
            "needs them whole: the traceback above shows what. Use another optimizer, or strategy='ddp'."
        ) from error


def _install() -> None:
    for owner, name, value in (
        (DTensor, "data", property(_read_data, _assign_data)),
        (nn.Parameter, "data", property(_read_data, _assign_data)),
        (DTensor, "__reduce_ex__", _pickle_unless_sharded),
        *((DTensor, name, _of_all_ranks(getattr(Tensor, name))) for name in _TO_NUMBERS),
        *((DTensor, name, _drawn_whole(getattr(Tensor, name))) for name in ("normal_", "uniform_")),
        (torch.autograd, "_engine_run_backward", _refusing_shards(vars(torch.autograd)["_engine_run_backward"])),
    ):
        _patches.enter_context(patch.object(owner, name, value))


def _read_data(parameter: Tensor) -> Tensor:
    alias: Tensor = _data.__get__(parameter)
    if (entry := _tensors.get(id(parameter))) and not alias.is_inference():  # those count no edits
        entry.aliases.append(alias)
    return alias


def _assign_data(parameter: Tensor, value: Tensor) -> None:
    """Copying the value in would be wrong too: code that swaps weights expects the old tensor to survive."""
    entry = _tensors.get(id(parameter))
    # `p.data -= x` assigns too, but the tensor that it has just changed in place.
    if entry and not local(value).detach().is_set_to(local(parameter).detach()):
        raise ConfigurationError(
            f"{entry.name}.data = ... would have no effect, because FSDP has sharded the parameter. Change it in "
            f"place, as in `p.data.lerp_(other.data, 0.01)`, or assign it inside {WHOLE_WEIGHTS}."
        )
    _data.__set__(parameter, value)


def _pickle_unless_sharded(tensor: DTensor, protocol: SupportsIndex) -> Any:
    if local(tensor).shape != tensor.shape:
        entry = _tensors.get(id(tensor))
        raise ConfigurationError(
            f"{entry.name if entry else f'A tensor of shape {tuple(tensor.shape)}'} is being saved, but under FSDP "
            f"this rank has only a shard of it. Take weights from the model inside {WHOLE_WEIGHTS}. Save optimizers "
            "with trainer.save_checkpoint() or strategy.save()."
        )
    return Tensor.__reduce_ex__(tensor, protocol)  # type: ignore[no-untyped-call]


def _of_all_ranks(convert: Callable[[Tensor], object]) -> Callable[[DTensor], object]:
    """torch gives this rank's part of a sum or a norm as if it were the whole."""

    def convert_whole(tensor: DTensor) -> object:
        if all(each.is_replicate() for each in tensor.placements):
            return convert(local(tensor))
        with operation("reading a number that was computed from sharded weights", sealed=True):
            _groups[-1].barrier()  # so that a read on one rank alone pairs up with none of FSDP's own
        return convert(whole(tensor))

    return convert_whole


def _drawn_whole(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For ``nn.init``. torch fills each shard by itself: not as one process would, and on the CPU all alike."""

    def draw_whole(tensor: DTensor, *args: object, **kwargs: object) -> Tensor:
        values = draw(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)
        part = distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)
        return tensor.copy_(part.to(tensor.device))

    return draw_whole


def _refusing_shards(stock: Callable[..., object]) -> Callable[..., object]:
    def run_backward(*args: Any, **kwargs: Any) -> object:
        for each in args[4] if len(args) > 4 else ():
            if isinstance(each, DTensor) and (entry := _tensors.get(id(each))):
                raise ConfigurationError(
                    f"autograd.grad or backward(inputs=...) asks for the gradient of {entry.name}, which FSDP has "
                    "sharded: the forward pass used a gathered copy. Keep its module whole with "
                    "FSDP(ignored_modules=[...]), or use strategy='ddp_sharded'."
                )
        return stock(*args, **kwargs)

    return run_backward
