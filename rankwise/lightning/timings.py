"""Sending the timings to a Trainer's loggers."""

from typing import Any, cast

from rankwise.errors import ConfigurationError
from rankwise.strategies import Strategy


class LogsTimings:
    """The hooks of ``TimingsMonitor``, which each of Lightning's packages has its own of. They never communicate."""

    _logged: dict[str, float] | None = None

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        if not isinstance(getattr(trainer.strategy, "core", None), Strategy):
            raise ConfigurationError(
                "TimingsMonitor logs what rankwise measures, and this Trainer has one of Lightning's own strategies. "
                "Use rankwise.Trainer, or call rankwise.lightning.register() first."
            )
        if stage == "fit" and not trainer.loggers:
            raise ConfigurationError(
                "TimingsMonitor has no logger to send to. Give the Trainer one, or read trainer.strategy.timings()."
            )

    def on_train_batch_end(self, trainer: Any, *args: object, **kwargs: object) -> None:
        self._log(trainer)

    def on_fit_end(self, trainer: Any, pl_module: object) -> None:
        self._log(trainer)

    def _log(self, trainer: Any) -> None:
        run = cast(Strategy, trainer.strategy.core).timer.run
        if run is not None and run.latest_window and run.latest_window is not self._logged:
            self._logged = run.latest_window
            metrics = {f"timings/{name}": float(value) for name, value in run.latest_window.items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)
