"""One parameter is three tensors under FSDP: the user's original, its shard, and the copy that is gathered."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from rankwise.checkpoints.checksums import checksums
from rankwise.collectives import Collective
from rankwise.containers import map_tensors
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.strategies.fsdp import compat
from rankwise.strategies.fsdp.shards import fill, whole
from rankwise.strategies.fsdp.tensor_guards import WHOLE_WEIGHTS, Guarded
from rankwise.strategies.parameter_classes import ClassSwap
from rankwise.strategies.redirect import intercept

_MARK_OF_A_PARAMETER = "_is_param"  # torch sets it on a DTensor


def share_extras(original: Tensor, shard: Tensor, gathered: Tensor) -> None:
    """Give all three the same attributes and gradient hooks, whichever of them gets one later."""
    vars(original).update(vars(shard))
    hooks = OrderedDict() if original._backward_hooks is None else original._backward_hooks
    for tensor in (shard, gathered):
        tensor.__dict__, tensor._backward_hooks = vars(original), hooks
    if original._post_accumulate_grad_hooks:
        gathered._post_accumulate_grad_hooks = original._post_accumulate_grad_hooks


def take_back_extras(original: Tensor, shard: Tensor) -> None:
    original.__dict__ = users_attributes(shard)
    if shard._backward_hooks:
        original._backward_hooks = shard._backward_hooks


def users_attributes(parameter: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(parameter).items() if name != _MARK_OF_A_PARAMETER}


def redirect_originals(places: Mapping[Tensor, tuple[nn.Module, str]]) -> None:
    """The originals are empty now. Lists that still hold them reach whatever stands in their place in the model."""

    def current(tensor: Tensor) -> Any:
        return getattr(*places[tensor]) if tensor in places else tensor

    def call(_: type, function: Callable[..., Any], __: object, args: object = (), kwargs: object = None) -> Any:
        return function(*map_tensors(current, args), **map_tensors(current, kwargs or {}))

    ClassSwap(
        __torch_function__=classmethod(call),
        __deepcopy__=lambda tensor, memo: copy.deepcopy(current(tensor), memo),
        __reduce_ex__=lambda tensor, protocol: current(tensor).__reduce_ex__(protocol),
        data=property(lambda tensor: current(tensor).data, lambda tensor, new: setattr(current(tensor), "data", new)),
    ).apply(places)


class EditsInPasses:
    """Makes in-place edits during a pass count. Those of a gathered copy go to the shard before the copy is freed."""

    def __init__(
        self, groups: Sequence[compat.FSDPParamGroup], names: Mapping[Tensor, str], collective: Collective
    ) -> None:
        self._collective = collective
        self._versions: dict[compat.FSDPParamGroup, list[int]] = {}
        self._shard_versions: dict[Tensor, int] = {}
        self.guarded: dict[Tensor, Guarded] = {}
        for group in groups:
            for each in group.fsdp_params:
                self.guarded[each.sharded_param] = Guarded(names[each.sharded_param])
                self.guarded[each.unsharded_param] = Guarded(names[each.sharded_param])
                self._shard_versions[each.sharded_param] = each.sharded_param._version
            intercept(group, "pre_forward", partial(self._before_unit, group))
            intercept(group, "_to_unsharded", partial(self._after_gathering, group))
            intercept(group, "_to_sharded", partial(self._before_freeing, group))

    def begin_pass(self) -> None:
        for shard in self._shard_versions:
            self._shard_versions[shard] = shard._version
            self.guarded[shard].aliases.clear()

    def _was_edited(self, tensor: Tensor, version: int) -> bool:
        return tensor._version != version or any(alias._version for alias in self.guarded[tensor].aliases)

    def _before_unit(self, group: compat.FSDPParamGroup, stock: Callable[..., Any], *args: Any) -> Any:
        """FSDP gathers on streams of its own, which wait for the device's other work only when a pass begins."""
        shards = (each.sharded_param for each in group.fsdp_params)
        if any(self._was_edited(shard, self._shard_versions[shard]) for shard in shards):
            for stream in (group.comm_ctx.all_gather_copy_in_stream, group.comm_ctx.all_gather_stream):
                stream.wait_stream(group.device_handle.current_stream())
        return stock(*args)

    def keep(self) -> None:
        for group in list(self._versions):
            self._keep(group)
            self._note_versions(group)

    def _note_versions(self, group: compat.FSDPParamGroup) -> None:
        self._versions[group] = [each.unsharded_param._version for each in group.fsdp_params]

    def _after_gathering(self, group: compat.FSDPParamGroup, stock: Callable[[], None]) -> None:
        stock()
        self._note_versions(group)

    def _before_freeing(self, group: compat.FSDPParamGroup, stock: Callable[[], None]) -> None:
        if group in self._versions:
            self._keep(group)
        stock()

    def _keep(self, group: compat.FSDPParamGroup) -> None:
        edited = {}
        for each, version in zip(group.fsdp_params, self._versions.pop(group), strict=True):
            entry = self.guarded[gathered := each.unsharded_param]
            if self._was_edited(gathered, version):
                if gathered.dtype != each.sharded_param.dtype:
                    raise _lost_edit(entry.name, f"FSDP(param_dtype={gathered.dtype}) shows only a rounded copy there")
                edited[entry.name] = whole(gathered)  # tensor parallelism leaves it in parts
                fill(each.sharded_param, edited[entry.name])
            entry.aliases.clear()
        if edited:
            with operation("an edit of sharded weights", sealed=True):
                own = dict(zip(edited, checksums(edited.values()), strict=True))
                ranks = [own] if self._collective.is_known_equal(own) else self._collective.gather_objects(own)
            for name in sorted(set().union(*ranks)):
                if len({each.get(name) for each in ranks}) > 1:
                    raise _lost_edit(name, "the ranks gave it different values, of which each keeps only a slice")


def _lost_edit(name: str, cause: str) -> ConfigurationError:
    return ConfigurationError(
        f"{name} was edited in place during a step, but {cause}. Make the edit inside {WHOLE_WEIGHTS}."
    )
