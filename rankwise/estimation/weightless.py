"""Running code whose weights have shapes and no memory."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from rankwise.estimation.recording import Recorder
from rankwise.verify.evidence import is_library

aten = torch.ops.aten
_CPU = torch.device("cpu")
_LARGEST_REAL_BYTES = 8 * 2**20
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Untraceable(Exception):
    """What the step does next depends on values that only real weights would give."""


class Weightless(TorchDispatchMode):
    """Parameters, and all that is computed from them, are torch's fake tensors. Everything else stays real.

    So loaders, masks and token counts work as they do in training, and code may branch on them.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder: Recorder | None = None
        self.for_gpu = False
        self.notes: dict[str, None] = {}
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._parameters = WeakIdKeyDictionary()
        self._stale = WeakIdKeyDictionary()
        """The storages of real tensors into which fake ones were written."""

    def note(self, text: str) -> None:
        self.notes[text] = None

    def like(self, tensor: Tensor) -> Tensor:
        """A new fake tensor, with a storage of its own."""
        shape = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(self._fake, shape, _CPU)

    def parameter_for(self, real: nn.Parameter) -> nn.Parameter:
        """Always the same one, so that ties hold."""
        if real not in self._parameters:
            self._parameters[real] = fake = nn.Parameter(self.like(real), real.requires_grad)
            vars(fake).update(vars(real))
        parameter: nn.Parameter = self._parameters[real]
        return parameter

    def read(self, tensor: Tensor) -> Tensor:
        """Real values in place of a fake tensor's, if they can only end in a log."""
        self._allow_reading([tensor], decides_shape=False)
        return _placeholder(tensor)

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device if isinstance(args[0], FakeTensor) else func(*args)
        kwargs = kwargs or {}
        inputs = _tensors_in(args, kwargs)
        if any(isinstance(each, FakeTensor) or (not func.is_view and self._is_stale(each)) for each in inputs):
            result = self._run_unknown(func, args, kwargs, inputs)
        else:
            result = self._run_known(func, args, kwargs, inputs)
        if self.recorder is not None:
            self.recorder.note(func, inputs, _tensors_in([result]))
        # Module.to swaps fake parameters in place, and refuses those to which this holds a weak reference.
        self._fake.fake_tensor_converter.meta_converter.tensor_memo.clear()
        return result

    def _is_stale(self, tensor: Tensor) -> bool:
        return bool(self._stale) and tensor.layout is torch.strided and tensor.untyped_storage() in self._stale

    def _run_known(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """For real, unless the result is a large part of a model or of a step."""
        allocates = func.namespace == "aten" and not (func.is_view or func._schema.is_mutable)
        is_meta = kwargs.get("device") == torch.device("meta") or any(each.is_meta for each in inputs)
        is_watched = self.recorder is not None or (not inputs and _is_building())
        if allocates and is_watched and not is_meta and _READS_VALUES.isdisjoint(func.tags):
            with suppress(RuntimeError):
                result = self._run_fake(func, args, kwargs, inputs)
                if sum(each.nbytes for each in _tensors_in([result])) > _LARGEST_REAL_BYTES:
                    return result
        return func(*args, **kwargs)

    def _run_unknown(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if func in (aten.isnan.default, aten.isinf.default):  # the step that is traced is a healthy one
            return torch.zeros((), dtype=torch.bool).expand(args[0].shape)
        if func is aten.index.Tensor:
            args = (args[0], [index for each in args[1] for index in self._as_indices(each)])
        if func is aten._grouped_mm.default and args[0].dtype is not torch.bfloat16:  # the fake kernel's only dtype
            return self._run_fake(func, [args[0].bfloat16(), args[1].bfloat16(), *args[2:]], kwargs, inputs).to(args[0])
        if real := [each for each in _written(func, args, kwargs) if not isinstance(each, FakeTensor)]:
            self._stale.update({each.untyped_storage(): True for each in real})
            return real[0] if len(func._schema.returns) == 1 else tuple(real) if func._schema.returns else None
        try:
            return self._run_fake(func, args, kwargs, inputs)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            unknown = [each for each in inputs if isinstance(each, FakeTensor) or self._is_stale(each)]
            self._allow_reading(unknown, decides_shape=isinstance(error, DynamicOutputShapeException))
        args, kwargs = tree_map_only(FakeTensor, _placeholder, (args, kwargs))
        return func(*args, **kwargs)

    def _run_fake(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        def faked(tensor: Tensor) -> Tensor:
            return tensor if isinstance(tensor, FakeTensor) or tensor.layout is not torch.strided else self.like(tensor)

        if not all(isinstance(each, FakeTensor) for each in inputs):
            args, kwargs = tree_map_only(Tensor, faked, (args, kwargs))
        with self._fake:
            return func(*args, **kwargs)

    def _as_indices(self, index: Tensor | None) -> Sequence[Tensor | None]:
        """A mask that comes from the batch picks a known number of rows."""
        if index is None or isinstance(index, FakeTensor) or index.dtype is not torch.bool or self._is_stale(index):
            return [index]
        return index.nonzero(as_tuple=True)

    def _allow_reading(self, tensors: list[Tensor], *, decides_shape: bool) -> None:
        if self.recorder is None or self.recorder.is_after_backward:
            return
        frames = list(_callers())
        if any(frame.f_globals.get("__name__", "").startswith("torchmetrics.") for frame in frames):
            return
        if decides_shape:
            raise Untraceable("the shape of a tensor depends on the values of the weights")
        in_forward = any(frame.f_code is nn.Module._call_impl.__code__ for frame in frames)
        if in_forward or any(each.dtype is torch.bool for each in tensors):
            raise Untraceable("the step reads a value that depends on the weights, and may decide by it")
        reader = next(frame for frame in frames if not _is_plumbing(frame))
        if not is_library(reader.f_code.co_filename):
            self.note(
                f"{reader.f_code.co_filename}:{reader.f_lineno} reads a number that depends on the weights, and got 1. "
                "The figures hold if the step does not decide by it."
            )


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _is_plumbing(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(("torch.", "rankwise.estimation.")))


def _is_building() -> bool:
    constructors = (frame for frame in _callers() if frame.f_code.co_name == "__init__")
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in constructors)


def _placeholder(tensor: Tensor) -> Tensor:
    return torch.tensor(tensor.dtype is not torch.bool, dtype=tensor.dtype).expand(tensor.shape)


def _tensors_in(args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:  # by hand, since this runs twice for each operation
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _written(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    formals = enumerate(func._schema.arguments)
    places = [(place, each.name) for place, each in formals if each.alias_info and each.alias_info.is_write]
    return _tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in places])
