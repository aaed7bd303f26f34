"""Changes that user code makes to weights, which DeepSpeed would overwrite from its shards and master copies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rankwise.checkpoints.checksums import checksums
from rankwise.collectives import Collective
from rankwise.errors import ConfigurationError
from rankwise.strategies.deepspeed.building import Sharded, is_sharded, is_whole
from rankwise.strategies.deepspeed.gathering import Gathering
from rankwise.strategies.deepspeed.partitions import Partitions
from rankwise.strategies.deepspeed.weights import Weights, held_part, unrounded
from rankwise.strategies.gradients import highest_on_any_rank
from rankwise.strategies.redirect import intercept
from rankwise.strategies.stand_ins import USE_WHOLE_WEIGHTS

_CHUNK = 2**24
_STEPS_BETWEEN_CHECKS = 100


class Edits:
    """An edit through ``.data`` leaves no mark on the parameter, so this goes by the values."""

    def __init__(
        self, names: dict[Tensor, str], weights: Weights, partitions: Partitions | None, collective: Collective
    ) -> None:
        self._names, self._weights, self._partitions, self._collective = names, weights, partitions, collective
        trained = {} if partitions is None else partitions.parts
        self._versions = {each: each._version for each in names if each in trained or is_sharded(each)}
        self._views = {each: each.data for each in trained if not is_sharded(each)}
        """Where stages 1 and 2 expect the values: in their flat buffer."""
        self._checksums: dict[int, int] = {}
        self._frozen_history: dict[Tensor, list[int]] = {}
        self._steps = 0
        for parameter in filter(is_sharded, names):
            intercept(parameter, "partition", partial(self._free, parameter))
        self.after_step()

    def _free(
        self,
        own: Sharded,
        free: Callable[..., None],
        param_list: list[Sharded] | None = None,
        has_been_updated: bool = False,
        **options: Any,
    ) -> None:
        """Stage 3 is about to drop whole parameters, so write this rank's part back to the shards."""
        for parameter in [own] if param_list is None else param_list:
            keep = has_been_updated or (is_whole(parameter) and self._may_have_changed(parameter))
            free([parameter], has_been_updated=keep, **options)

    def _may_have_changed(self, parameter: Sharded) -> bool:
        if parameter._version != self._versions.get(parameter):
            return True
        if self._weights.gathers_lossily or parameter.ds_tensor.final_location == "nvme":
            return False
        # To find out would cost more than the copy, as long as that stays on the device.
        return bool(parameter.ds_persist or parameter.ds_tensor.device == parameter.device)

    @torch.no_grad()
    def before_step(self, gathering: Gathering | None) -> None:
        """Collective: carry the edits over to the master copies."""
        partitions = self._partitions
        assert partitions is not None
        written = self._weights.take_written()
        edited = self._edited_anywhere(written)
        if gathering is not None:
            gathering.free_all()
        self._versions = {each: each._version for each in self._versions}
        for parameter, view in self._views.items():
            if parameter.data_ptr() != view.data_ptr():  # as `scale.data = scale.clamp(0, 1)` leaves it
                self._put_back(parameter, view)
        for parameter in edited:
            if parameter in partitions.parts and partitions.computing(partitions.parts[parameter].block) is None:
                self._weights.write(parameter, self._weights.current(parameter))
        for block in range(len(partitions.blocks)):
            values = self._separate_values(block)
            if values is not None and (block not in self._checksums or [self._checksums[block]] != checksums([values])):
                with partitions.opened(block, write=True) as master:
                    for new, old in zip(values[: len(master)].split(_CHUNK), master.split(_CHUNK), strict=True):
                        old.copy_(unrounded(new.to(old.device), old))
        self._refuse_rounded_averages(written)

    def after_step(self) -> None:
        """On a GPU, merging always is quicker than waiting for a checksum. In the host's memory it is not."""
        for block, master in enumerate(self._partitions.blocks if self._partitions else ()):
            if master.is_cpu and (values := self._separate_values(block)) is not None:
                (self._checksums[block],) = checksums([values])

    def _separate_values(self, block: int) -> Tensor | None:
        assert self._partitions is not None
        values = self._partitions.computing(block)
        return None if values is None or values.data_ptr() == self._partitions.blocks[block].data_ptr() else values

    def _put_back(self, parameter: Tensor, view: Tensor) -> None:
        if parameter.shape != view.shape:
            raise ConfigurationError(
                f"{self._names[parameter]} was resized from {tuple(view.shape)} to {tuple(parameter.shape)}, but "
                "DeepSpeed has partitioned it. Resize it before training starts."
            )
        parameter.data = view.copy_(parameter.data)

    def _edited_anywhere(self, written: set[Tensor]) -> list[Tensor]:
        """Each rank keeps only its own part of an edit, so one that others lack would be partly undone."""
        flags = [each._version != version for each, version in self._versions.items()]
        found = highest_on_any_rank(self._collective, [*flags, *(not flag for flag in flags)])
        for parameter, on_some, not_on_all in zip(self._versions, found, found[len(flags) :], strict=False):
            if on_some and not_on_all and self._differs_by_rank(parameter, written):
                raise ConfigurationError(
                    f"{self._names[parameter]} was changed on some ranks only, and under ZeRO each rank updates its "
                    f"own part of it, which would undo the rest of the change. {USE_WHOLE_WEIGHTS}"
                )
        return list(compress(self._versions, found))

    def _differs_by_rank(self, parameter: Tensor, written: set[Tensor]) -> bool:
        """The rank that edited it may have broadcast it since."""
        summary = checksums([parameter])[0] if is_whole(parameter) else parameter in written
        return len(set(self._collective.gather_objects(summary))) > 1

    def _refuse_rounded_averages(self, written: set[Tensor]) -> None:
        """A frozen weight has no master copy. Now and then, see whether one changes in two steps running."""
        phase, self._steps = self._steps % _STEPS_BETWEEN_CHECKS, self._steps + 1
        if phase > 2:
            return
        held = {each: part for each in self._weights.rounded_frozen if (part := held_part(each)) is not None}
        for parameter, checksum in zip(held, checksums(held.values()), strict=True):
            earlier = [] if not phase or parameter in written else self._frozen_history.get(parameter, [])
            self._frozen_history[parameter] = [*earlier, checksum]
        if phase == 2 and held:
            moving = highest_on_any_rank(self._collective, (len(set(self._frozen_history[each])) > 2 for each in held))
            for parameter in compress(held, moving):
                raise ConfigurationError(
                    f"{self._names[parameter]} is not trained but changes at every step, as a moving average does. "
                    f"DeepSpeed holds it in {parameter.dtype}, which rounds small changes away. {USE_WHOLE_WEIGHTS} "
                    "There it is float32. Or keep float32 weights, with the config's torch_autocast block."
                )
