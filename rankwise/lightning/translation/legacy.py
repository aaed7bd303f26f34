"""Lightning 1.x's Trainer flags, in today's spelling."""

from __future__ import annotations

import os
from typing import Any

from rankwise.clusters.detection import detect_cluster
from rankwise.connector.flags import parse_devices
from rankwise.errors import ConfigurationError, suggest
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.translation.choices import Choices, shown
from rankwise.lightning.translation.plugins import as_list
from rankwise.registry import ACCELERATORS, STRATEGIES
from rankwise.strategies import Strategy

FLAGS = (
    "amp_backend",
    "amp_level",
    "auto_select_gpus",
    "checkpoint_callback",
    "distributed_backend",
    "gpus",
    "num_processes",
    "progress_bar_refresh_rate",
    "reload_dataloaders_every_epoch",
    "replace_sampler_ddp",
    "resume_from_checkpoint",
    "terminate_on_nan",
    "tpu_cores",
)
_APEX_LEVELS = {"O0": "32-true", "O1": "16-mixed", "O2": "16-mixed", "O3": "16-true"}
_UNUSED_PARAMETERS = (
    "Lightning 1.x's DDP found unused parameters by default, and strategy={0!r} does not. "
    "If some parameters get no gradient in a step, pass strategy='{0}_find_unused_parameters_true'."
)
_CHANGED_MEANINGS = {
    "horovod": "Lightning 1.x multiplied the learning rate by the number of Horovod ranks, and strategy={0!r} does "
    "not. To keep that, pass strategy=rankwise.strategies.Horovod(scale_lr=True).",
    **dict.fromkeys(("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook"), _UNUSED_PARAMETERS),
}


def changed_meaning(strategy: str) -> str | None:
    """What a script written for 1.x should know about the strategy of this name."""
    return _CHANGED_MEANINGS[strategy].format(strategy) if strategy in _CHANGED_MEANINGS else None


class Modernised:
    """A Trainer's keywords without the old spellings, and one warning for each that was used."""

    def __init__(self, namespace: Namespace, keywords: dict[str, Any]) -> None:
        self._namespace = namespace
        self._old = {name: value for name, value in keywords.items() if name in FLAGS}
        self._choices = Choices({name: value for name, value in keywords.items() if name not in FLAGS})
        self.warnings: list[str] = []
        self._strategy()
        self._devices()
        self._precision()
        self._checkpoint_callback()
        self._progress_bar()
        self._renamed()
        self.keywords = self._choices.values
        self.resume_from = self._old.get("resume_from_checkpoint")

    def _spelling(self, name: str) -> str:
        return f"{name}={shown(self._old[name])}"

    def _warn(self, old: str, advice: str) -> None:
        self.warnings.append(f"Trainer({old}) is Lightning 1.x's spelling. {advice}.")

    def _translate(self, old: str, **modern: Any) -> None:
        for name, value in modern.items():
            self._choices.claim(name, value, old)
        written = ", ".join(f"{name}={shown(value)}" for name, value in modern.items())
        self._warn(old, f"Write Trainer({written})")

    def _takes_effect(self, name: str) -> bool:
        """False for a flag that is absent, or None, which in 1.x meant the same."""
        if name in self._old and self._old[name] is None:
            self._warn(self._spelling(name), "Drop it")
        return self._old.get(name) is not None

    def _boolean(self, name: str) -> bool:
        value = self._old[name]
        if value not in (True, False):
            raise ConfigurationError(f"{self._spelling(name)} is not a boolean. Pass True or False.")
        return bool(value)

    def _is_strategy(self, value: object) -> bool:
        if not isinstance(value, str):
            return isinstance(value, Strategy | self._namespace.module("strategies").Strategy)
        name = value.strip().lower()
        known = name == "ddp_cpu" or name in STRATEGIES or name in self._namespace.module("strategies").StrategyRegistry
        return known and name not in ACCELERATORS

    def _strategy(self) -> None:
        keywords = self._choices.values
        named = []
        if _is(keywords.get("strategy"), "ddp_cpu"):
            named.append(("strategy", keywords.pop("strategy")))
        if self._takes_effect("distributed_backend"):
            named.append(("distributed_backend", self._old["distributed_backend"]))
        if self._is_strategy(keywords.get("accelerator")):
            named.append(("accelerator", keywords.pop("accelerator")))
        plugins = as_list(keywords.get("plugins"))
        refinements = [plugin for plugin in plugins if isinstance(plugin, str) or self._is_strategy(plugin)]
        if "plugins" in keywords:
            keywords["plugins"] = [plugin for plugin in plugins if not any(plugin is each for each in refinements)]
        for plugin in refinements:
            if not self._is_strategy(plugin):
                raise ConfigurationError(
                    f"plugins={plugin!r} is not a strategy's name. {suggest(plugin, STRATEGIES.names())}"
                )
        for flag, value in named + [("plugins", plugin) for plugin in refinements]:
            modern: dict[str, Any] = {"strategy": value}
            if _is(value, "ddp_cpu"):
                modern = {"accelerator": "cpu", "strategy": "ddp_spawn"}
            if refinements and flag != "plugins" and _is(modern["strategy"], "ddp", "ddp_spawn"):
                # As in accelerator="ddp", plugins="ddp_sharded": the flag only said how ranks start.
                modern |= {"launcher": "spawn"} if _is(modern["strategy"], "ddp_spawn") else {}
                modern["strategy"] = refinements[0]
            self._translate(f"{flag}={shown(value)}", **modern)

    def _devices(self) -> None:
        counts = {name: self._old[name] for name in ("gpus", "tpu_cores", "num_processes") if self._takes_effect(name)}
        asked = [name for name in ("gpus", "tpu_cores") if name in counts and not _is_none_at_all(counts[name])]
        for name, count in counts.items():
            old, accelerator = self._spelling(name), {"gpus": "gpu", "tpu_cores": "tpu", "num_processes": "cpu"}[name]
            if name in asked or (name == "num_processes" and not (asked and count == 1)):
                try:
                    single = parse_devices(count).count == 1
                except ConfigurationError as error:
                    raise ConfigurationError(f"{old} stands for devices=, and {error}") from None
                # 1.x counted the devices of each Horovod process, where devices= counts a node's.
                per_process = single and _is(self._choices.get("strategy"), "horovod") and _ranks_run_already()
                self._translate(old, accelerator=accelerator, **({} if per_process else {"devices": count}))
            elif name == "gpus" and not asked and not _is(self._choices.get("accelerator"), "tpu", "xla"):
                self._translate(old, accelerator="cpu")
            else:
                self._warn(old, "Drop it")
        if self._takes_effect("auto_select_gpus"):
            self._select_free_gpus()

    def _select_free_gpus(self) -> None:
        old = self._spelling("auto_select_gpus")
        if not self._boolean("auto_select_gpus"):
            self._warn(old, "Drop it")
            return
        self._warn(old, f"Write Trainer(devices={self._namespace.name}.accelerators.find_usable_cuda_devices(N))")
        accelerator, devices = self._choices.get("accelerator"), self._choices.get("devices")
        if devices is None or not (accelerator is None or _is(accelerator, "gpu", "cuda")):
            return
        choice, accelerators = parse_devices(devices), self._namespace.module("accelerators")
        if choice.indices is None and (choice.count or 1) <= accelerators.CUDAAccelerator.auto_device_count():
            self._choices.values["devices"] = accelerators.find_usable_cuda_devices(choice.count or -1)

    def _precision(self) -> None:
        backend = str(self._old["amp_backend"]).lower() if self._takes_effect("amp_backend") else None
        if backend is not None:
            if backend not in ("native", "apex"):
                raise ConfigurationError(f"{self._spelling('amp_backend')} is not known. Drop it, and set precision=.")
            self._warn(
                self._spelling("amp_backend"), "Drop it: Trainer(precision='16-mixed') uses torch's own autocast"
            )
        if not self._takes_effect("amp_level"):
            return
        old, level = self._spelling("amp_level"), str(self._old["amp_level"]).upper()
        if level not in _APEX_LEVELS:
            raise ConfigurationError(
                f"{old} is not an Apex level. Choose from {', '.join(_APEX_LEVELS)}, with the letter O."
            )
        if backend == "native":
            self._warn(old, "Drop it: with amp_backend='native' it had no effect, and precision= decides")
            return
        precision = str(self._choices.get("precision"))
        if precision == "16" or (precision, level) == ("32", "O0"):  # 16 only turned Apex on, and the level decided
            del self._choices.values["precision"]
        self._translate(old, precision=_APEX_LEVELS[level])

    def _add_callback(self, callback: object) -> None:
        callbacks = as_list(self._choices.get("callbacks"))
        self._choices.values["callbacks"] = callbacks if callback in callbacks else [*callbacks, callback]

    def _checkpoint_callback(self) -> None:
        if not self._takes_effect("checkpoint_callback"):
            return
        old, value = self._spelling("checkpoint_callback"), self._old["checkpoint_callback"]
        if isinstance(value, self._namespace.module("callbacks").Callback):
            self._choices.claim("enable_checkpointing", True, old)
            self._add_callback(value)
            self._warn(old, f"Write Trainer(callbacks=[{shown(value)}])")
        else:
            self._translate(old, enable_checkpointing=self._boolean("checkpoint_callback"))

    def _progress_bar(self) -> None:
        if not self._takes_effect("progress_bar_refresh_rate"):
            return
        old, rate = self._spelling("progress_bar_refresh_rate"), self._old["progress_bar_refresh_rate"]
        if type(rate) is not int or rate < 0:
            raise ConfigurationError(f"{old} is not a number of batches. Pass a whole number, or 0 for no bar.")
        callbacks = self._namespace.module("callbacks")
        bars = [bar for bar in as_list(self._choices.get("callbacks")) if isinstance(bar, callbacks.ProgressBar)]
        if any(getattr(bar, "refresh_rate", None) != rate for bar in bars):
            raise ConfigurationError(
                f"{old} asks for a progress bar of its own, but callbacks= holds {shown(bars[0])} with another "
                "refresh rate. Keep one of them."
            )
        if rate == 0 and not bars:
            self._translate(old, enable_progress_bar=False)
            return
        self._choices.claim("enable_progress_bar", True, old)
        if not bars:
            self._add_callback(callbacks.TQDMProgressBar(refresh_rate=rate))
        self._warn(old, f"Write Trainer(callbacks=[TQDMProgressBar(refresh_rate={rate})])")

    def _renamed(self) -> None:
        if self._takes_effect(name := "replace_sampler_ddp"):
            self._translate(self._spelling(name), use_distributed_sampler=self._boolean(name))
        if self._takes_effect(name := "reload_dataloaders_every_epoch"):
            self._translate(self._spelling(name), reload_dataloaders_every_n_epochs=int(self._boolean(name)))
        if self._takes_effect(name := "terminate_on_nan"):
            self._translate(self._spelling(name), detect_anomaly=self._boolean(name))
        if (name := "resume_from_checkpoint") in self._old:
            self._warn(self._spelling(name), f"Write trainer.fit(model, ckpt_path={self._old[name]!r})")


def _is(value: object, *names: str) -> bool:
    return isinstance(value, str) and value.strip().lower() in names


def _is_none_at_all(count: object) -> bool:
    return str(count).strip() in ("0", "", "[]", "()")


def _ranks_run_already() -> bool:
    return detect_cluster(os.environ)[0].name != "local"
