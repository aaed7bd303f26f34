"""What a strategy declares, and what it is told about the work."""

from collections.abc import Callable
from dataclasses import dataclass

from rankwise import builtin


@dataclass(frozen=True, kw_only=True)
class Package:
    """A distribution that an engine needs. The connector checks it without importing it."""

    name: str
    minimum: str
    install: str
    """The command that installs it."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """A strategy's requirements and abilities. The connector and the bridge know no more about it than this."""

    distributed_type: str = "custom"
    accelerators: tuple[str, ...] = ("cuda", "cpu")
    """The built-in accelerators that it runs on, in the order in which ``accelerator="auto"`` tries them."""
    plugin_accelerators: bool = True
    """Whether it also runs on accelerators that others register."""
    precisions: tuple[str, ...] | None = None
    """The precisions that it implements. None means all."""
    launchers: tuple[str, ...] = (*builtin.LAUNCHERS, "*")
    """How it can start ranks, its default first. "*" stands for every launcher that others register."""
    packages: tuple[Package, ...] = ()
    several_devices: bool = True
    several_nodes: bool = True
    manual_optimization: bool = True
    several_optimizers: bool = True
    several_models: bool | None = None
    """Whether a plain loop may hold several models at once. None means yes, unless a plugin overrides ``release``."""
    unfreezing: bool = True
    """Whether parameters may be unfrozen, and added to the optimizer, after set-up, as fine-tuning callbacks do."""
    partitions_state: bool = False
    """Weights or optimizer state are spread over the ranks, so only ``strategy.state`` can read and write them."""
    fuses_shards: bool = False
    """Though the state is partitioned, default Adam and AdamW may update it with torch's fused kernel."""
    forward_communicates: bool = False
    """Forward gathers parameters, so all ranks must run equally many forwards, in evaluation too."""
    inference_mode: bool = True
    """Whether evaluation may run under ``torch.inference_mode``. If not, it runs under ``no_grad``."""


def _unknown() -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What the loop is about to do. None means that the loop does not say: a plain loop decides step by step."""

    training: bool = True
    manual: bool = False
    """The user's step calls backward and the optimizer itself, from inside forward."""
    accumulation: int | None = None
    clip_norm: float | None = None
    clip_value: float | None = None
    batch_size: Callable[[], int | None] = _unknown
    """One rank's batch size. A function, because asking may build the loader."""
    total_steps: Callable[[], int | None] = _unknown

    @property
    def user_calls_backward(self) -> bool:
        """In a plain loop, or under manual optimization."""
        return self.training and (self.manual or self.accumulation is None)
