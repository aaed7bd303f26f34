"""The optimizer and the scheduler that a config describes, and which optimizers ZeRO can run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from rankwise.errors import ConfigurationError, suggest
from rankwise.rank_zero import rank_zero_warn
from rankwise.strategies.deepspeed.config_keys import check_arguments
from rankwise.strategies.deepspeed.settings import AUTO, Settings
from rankwise.strategies.optimizer_kinds import (
    ELEMENTWISE,
    ReductionsRefused,
    has_known_step,
    refuse_if_it_needs_all_weights,
)

_DEEPSPEEDS_OWN = ("DeepSpeedCPUAdagrad", "DeepSpeedCPUAdam", "DeepSpeedCPULion", "FusedAdam", "FusedLion")
_NOT_ELEMENTWISE = {"adafactor", "fusedlamb", "lamb", "lars", "muon", "shampoo", "sparseadam"}
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_ADAMS = {torch.optim.Adam, torch.optim.AdamW}
_DEEPSPEED_SCHEDULERS = ("LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR")


def check_blocks(settings: Settings) -> None:
    """Try the config's optimizer on a dummy, so that a mistake shows before any process starts."""
    if settings.get("optimizer") is not None:
        kind = _described(settings)[0]
        own = ("adam_w_mode", "torch_adam", "bias_correction") if issubclass(kind, torch.optim.Adam) else ()
        check_arguments(settings, "optimizer.params", kind, own)
        _build(settings, [torch.zeros(1, device="cpu")])
    if settings.get("scheduler") is not None:
        name = settings.get("scheduler.type")
        known = [*_DEEPSPEED_SCHEDULERS, *(name for name in lr_scheduler.__all__ if name != "LRScheduler")]
        known.remove("ReduceLROnPlateau")  # it needs a metric
        if name not in known:
            raise ConfigurationError(f"{settings.source} has scheduler.type={name!r}. {suggest(str(name), known)}")


def check_scheduler_arguments(settings: Settings) -> None:
    """Imports DeepSpeed."""
    if settings.get("scheduler") is not None:
        check_arguments(settings, "scheduler.params", _scheduler_class(settings))


def _scheduler_class(settings: Settings) -> Any:
    from deepspeed.runtime import lr_schedules

    name = settings.get("scheduler.type")
    return getattr(lr_schedules if name in _DEEPSPEED_SCHEDULERS else lr_scheduler, name)


def choose_optimizer(settings: Settings, given: list[Optimizer], parameters: Iterable[Tensor]) -> list[Optimizer]:
    """The user's optimizer, which must agree with the config's, or else the config's."""
    if settings.get("optimizer") is None:
        return given
    kind, options = _described(settings)
    if not given:
        for name, value in settings.get("optimizer.params", {}).items():
            if value == AUTO:
                raise ConfigurationError(
                    f'{settings.source} has optimizer.params.{name}="auto", and the code makes no optimizer to take '
                    "it from. Give a number, or return the optimizer from configure_optimizers."
                )
        return [_build(settings, [parameter for parameter in parameters if parameter.requires_grad])]
    (optimizer,) = given
    stated = {name: value for name, value in options.items() if settings.get(f"optimizer.params.{name}") is not None}
    found = {name: optimizer.defaults.get(name) for name in stated}
    # Without weight decay, Adam and AdamW are one algorithm.
    is_undecayed = not any(group.get("weight_decay") for group in optimizer.param_groups)
    is_same = type(optimizer) is kind or (is_undecayed and {type(optimizer), kind} == _ADAMS)
    if not is_same or found != stated:
        raise ConfigurationError(
            f"{settings.source} defines the optimizer {kind.__name__} with {stated}, but the code makes "
            f"{type(optimizer).__name__} with {found}. Define it in one place."
        )
    return given


def _described(settings: Settings) -> tuple[Any, dict[str, Any]]:
    """torch's class and arguments for the config's optimizer. DeepSpeed's own kernels would need a compiler."""
    name = str(settings.get("optimizer.type"))
    kind = {known.lower(): known for known in ELEMENTWISE}.get(name.lower())
    if kind is None:
        raise ConfigurationError(
            f"{settings.source} has optimizer.type={name!r}, which cannot be built from a config. "
            f"{suggest(name, ELEMENTWISE)} Make any other in configure_optimizers."
        )
    options = {key: value for key, value in settings.get("optimizer.params", {}).items() if value != AUTO}
    if kind in ("Adam", "AdamW"):
        # As in DeepSpeed, "Adam" decouples weight decay, and has none by default unless it is torch's.
        kind = "AdamW" if options.pop("adam_w_mode", True) else kind
        if not options.pop("torch_adam", False):
            options.setdefault("weight_decay", 0.0)
        if options.get("bias_correction") is True:
            del options["bias_correction"]
    if isinstance(options.get("betas"), list):
        options["betas"] = tuple(float(beta) if type(beta) is int else beta for beta in options["betas"])
    return getattr(torch.optim, kind), options


def _build(settings: Settings, parameters: list[Tensor]) -> Optimizer:
    kind, options = _described(settings)
    try:
        optimizer: Optimizer = kind(parameters, **options)
    except (TypeError, ValueError, IndexError) as error:
        raise ConfigurationError(
            f"{settings.source} has optimizer.params={options}, which torch.optim.{kind.__name__} refuses: {error}. "
            "Correct them."
        ) from None
    return optimizer


def build_schedulers(settings: Settings, optimizer: Optimizer, total_steps: Callable[[], int | None]) -> list[Any]:
    if settings.get("scheduler") is None:
        return []
    name, options = settings.get("scheduler.type"), dict(settings.get("scheduler.params", {}))
    fillers: dict[str, Callable[[], Any]] = {
        "warmup_min_lr": lambda: 0.0,
        "warmup_max_lr": lambda: [group["lr"] for group in optimizer.param_groups],
        **dict.fromkeys(("total_num_steps", "total_steps", "T_max"), total_steps),
    }
    for key in [key for key, value in options.items() if value == AUTO]:
        options[key] = fillers[key]() if key in fillers else None
        if options[key] is None:
            raise ConfigurationError(
                f'{settings.source} has scheduler.params.{key}="auto", and this loop has no value for it. '
                "Give a number."
            )
    try:
        return [_scheduler_class(settings)(optimizer, **options)]
    except (TypeError, ValueError) as error:
        raise ConfigurationError(
            f"{settings.source} has scheduler.params={options}, which {name} refuses: {error}. Correct them."
        ) from None


def check_shardable(settings: Settings, optimizer: Optimizer) -> None:
    """Each rank updates flat slices, which is right only for an optimizer that treats every element alike."""
    name = type(optimizer).__name__
    lineage = {kind.__name__ for kind in type(optimizer).__mro__}
    cause = _cause(settings)
    refuse_if_it_needs_all_weights(optimizer, cause)
    if {each.lower() for each in lineage} & _NOT_ELEMENTWISE or hasattr(optimizer, "consolidate_state_dict"):
        raise ConfigurationError(
            f"{cause}, and {name} needs them whole. Use an elementwise optimizer such as AdamW, or strategy='ddp'."
        )
    if not has_known_step(optimizer, ELEMENTWISE + _DEEPSPEEDS_OWN):
        allowed = settings.get("zero_allow_untested_optimizer")
        doubt = f"{cause}. That is right for {name} only if it uses no shapes and no norms of whole tensors."
        if allowed is False:
            raise ConfigurationError(f"{doubt} If so, pass zero_allow_untested_optimizer=True.")
        if allowed is None:
            rank_zero_warn(f"{doubt} If so, pass zero_allow_untested_optimizer=True to silence this.")


def can_step_in_parts(optimizer: Optimizer) -> bool:
    """Each sub-group is a call of ``step``. A user's hook would notice that, and so might another class."""
    hooks = (hook for name in _STEP_HOOKS for hook in vars(optimizer).get(name, {}).values())
    return has_known_step(optimizer) and all(getattr(hook, "__module__", "").startswith("rankwise.") for hook in hooks)


def step_guard(settings: Settings, optimizer: Optimizer) -> AbstractContextManager[object]:
    """Around a step: the refusal of an unknown optimizer that turns out not to be elementwise."""
    if has_known_step(optimizer, ELEMENTWISE + _DEEPSPEEDS_OWN) or settings.get("zero_allow_untested_optimizer"):
        return nullcontext()
    advice = "Use strategy='ddp' or, if that number does not steer the update, zero_allow_untested_optimizer=True."
    return ReductionsRefused(optimizer, _cause(settings), advice)


def _cause(settings: Settings) -> str:
    return f"ZeRO stage {settings.stage} gives the optimizer flat slices of the weights"
