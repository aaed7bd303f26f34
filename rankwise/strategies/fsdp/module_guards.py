"""The ordinary ways to save, load and copy a module, which would meet its shards."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rankwise.errors import ConfigurationError
from rankwise.strategies.fsdp.shards import spread_like
from rankwise.strategies.fsdp.tensor_guards import WHOLE_WEIGHTS
from rankwise.strategies.stand_ins import StandIn, stand_in


class ModuleGuards:
    """They never gather: such calls are often made on rank zero alone, where that would hang.

    A state dict holds stand-ins, which can be filtered, put in a checkpoint, and loaded into another sharded module.
    """

    def __init__(self, root: nn.Module) -> None:
        self._lifted = False
        for prefix, module in root.named_modules():
            own = {name: each for name, each in module._parameters.items() if isinstance(each, DTensor)}
            if own:
                module.register_state_dict_post_hook(partial(self._after_saving, own))
                module.register_load_state_dict_pre_hook(partial(self._before_loading, own))
            if any(isinstance(each, DTensor) for each in module.parameters()):
                refuse = partial(_refuse_copy, prefix or type(root).__name__)
                vars(module).update(__deepcopy__=refuse, __reduce_ex__=refuse)

    def lifted(self) -> AbstractContextManager[object]:
        """For callers that run on every rank, and know a shard when they see one."""
        return patch.object(self, "_lifted", True)

    def _after_saving(
        self, shards: dict[str, DTensor], module: nn.Module, weights: dict[str, Any], prefix: str, _: object
    ) -> None:
        for name, shard in () if self._lifted else shards.items():
            if isinstance(weights.get(prefix + name), DTensor):
                problem = (
                    f"state_dict(), which save_pretrained calls too, has no values for {prefix}{name}: under FSDP this "
                    "rank holds only a shard of it."
                )
                weights[prefix + name] = stand_in(shard, shard.shape, problem)

    def _before_loading(
        self, shards: dict[str, DTensor], module: nn.Module, weights: dict[str, Any], prefix: str, *_: object
    ) -> None:
        for name, shard in shards.items():
            value = weights.get(prefix + name)
            if not isinstance(value, Tensor) or value.shape != shard.shape or isinstance(value, DTensor):
                continue  # torch reports what does not fit, and loads a shard
            if isinstance(value, StandIn):
                weights[prefix + name] = value.parameter.detach()
            elif self._lifted:  # the module's own hooks have renamed it
                weights[prefix + name] = spread_like(shard, value)
            else:
                raise ConfigurationError(
                    f"load_state_dict() cannot set {prefix}{name}, because FSDP has sharded it. Call it inside "
                    f"{WHOLE_WEIGHTS}, or where you build the model, such as in configure_model."
                )


def _refuse_copy(name: str, _: object) -> NoReturn:
    raise ConfigurationError(
        f"copy.deepcopy and pickle cannot take {name}, because FSDP has sharded it. Make a teacher or a moving average "
        "where you build the model, in __init__ or configure_model, and it is sharded too. For a whole copy, make it "
        f"inside {WHOLE_WEIGHTS}. Leave modules out of save_hyperparameters() with ignore=[...]."
    )
