"""Replacing the script's flags, wherever it gives them, by those of the check."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import rankwise.connector
import rankwise.lightning.connector
from rankwise.connector import Flags, Machine
from rankwise.connector.flags import is_auto
from rankwise.connector.resolution import named_strategy
from rankwise.errors import ConfigurationError
from rankwise.lightning.registration import register
from rankwise.lightning.translation.choices import shown
from rankwise.plan import Plan
from rankwise.precision import Precision
from rankwise.registry import PRECISIONS
from rankwise.strategies import Strategy
from rankwise.verify.patching import Call, around
from rankwise.verify.request import Outcome, Request
from rankwise.verify.trace import Trace

# They concern hardware and schedulers that the check does not use.
_SET_ASIDE = ("launcher", "process_group_backend", "gpu_memory_limit", "memory_limit", "max_restarts", "min_nodes")
_WIDE_PRECISIONS = ("32-true", "64-true")

Choose = Callable[[Flags, Mapping[str, str], Machine], tuple[Strategy, Plan]]


def take_over(flags: Mapping[str, Any], choose: Call, fail: Callable[[str], NoReturn], **options: str) -> None:
    """Have ``choose`` make every plan of the script, its Trainer's too. ``flags`` are those that replace its own."""

    def refuse_foreign(is_foreign: Callable[..., bool], namespace: object, strategy: object) -> bool:
        if is_foreign(namespace, strategy):
            fail(f"The script's strategy={shown(strategy)} is not one of rankwise's. Name one with --strategy.")
        return False

    register(**options, **{name: value for name, value in flags.items() if name in ("strategy", "precision")})
    around(rankwise.connector, "choose", choose)
    around(rankwise.lightning.connector, "is_foreign", refuse_foreign)


@dataclass(frozen=True, kw_only=True)
class Planner:
    request: Request
    trace: Trace
    launcher: str | None = None
    """Set where the script starts the ranks itself. Otherwise they have all been started, as by torchrun."""
    is_reference: bool = False
    keeps_strategy: bool = False
    """The one process needs the strategy too, because its settings define part of the training."""

    def install(self) -> None:
        take_over(self.request.flags, self._choose, self._give_up, accelerator="cpu")

    def _give_up(self, message: str) -> NoReturn:
        self.trace.end(Outcome(kind="undecided", message=message))

    def _choose(self, choose: Choose, flags: Flags, env: Mapping[str, str], machine: Machine) -> tuple[Strategy, Plan]:
        try:
            strategy, plan = choose(self._replaced(flags), env, replace(machine, interactive=False))
        except ConfigurationError as error:
            self.trace.end(Outcome(kind="failed", message=f"ConfigurationError: {error}"))
        self.trace.write("plan", (plan.strategy, plan.precision))
        return strategy, plan

    def _replaced(self, flags: Flags) -> Flags:
        request, options = self.request, dict(self.request.flags)
        strategy = options.pop("strategy", flags.strategy)
        precision = options.pop("precision", None) or self._wide(flags.precision)
        sync_batchnorm = options.pop("sync_batchnorm", flags.sync_batchnorm)
        if is_auto(strategy) or (request.world_size > 1 and not named_strategy(strategy)[1].needs.several_devices):
            strategy = "ddp"
        _, made = named_strategy(strategy)
        if made.needs.distributed_type == "auto_fit":
            self._give_up("auto_fit chooses by the devices' memory. Name the strategy to check with --strategy.")
        scripts = {**made.given_options, **flags.options}
        asked = (scripts | options).get("launcher") or made.needs.launchers[0]
        can_fork = request.num_nodes == 1 and "fork" in made.needs.launchers
        if asked != "subprocess" and can_fork and not (self.launcher or self.is_reference):
            self.trace.end(Outcome(kind="relaunch"))
        options = {name: value for name, value in (scripts | options).items() if name not in _SET_ASIDE}
        if self.is_reference and not self.keeps_strategy:
            strategy = Strategy()  # no wrapper, but a process group, so code that gathers by itself runs too
        elif made.given_options:
            self.trace.write("strategy", strategy if isinstance(strategy, str) else type(strategy).__name__)
            strategy = copy.copy(made)
            strategy.given_options = {}
        return Flags(
            strategy=strategy,
            accelerator="cpu",
            devices=1 if self.is_reference else request.devices,
            num_nodes=1 if self.is_reference else request.num_nodes,
            precision=precision,
            sync_batchnorm=sync_batchnorm,
            cluster="local" if self.launcher or self.is_reference else "torchelastic",
            options=options | ({"launcher": self.launcher} if self.launcher else {}),
        )

    def _wide(self, precision: int | str | Precision | None) -> int | str | Precision | None:
        name = (precision if isinstance(precision, Precision) else PRECISIONS.create(str(precision or 32))).name
        if name in _WIDE_PRECISIONS:
            return precision
        self.trace.note(
            "precision",
            f"32-true replaced the script's {name}, whose rounding hides errors. --precision overrides that.",
        )
        return "32-true"
