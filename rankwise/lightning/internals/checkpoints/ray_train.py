"""A Trainer inside a worker of Ray Train, with our callback or with Ray's own Lightning classes."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from rankwise.checkpoints import storage
from rankwise.checkpoints.files import PathLike
from rankwise.context import RankContext
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_classes import RAYS_CLASSES, ray_class_of
from rankwise.lightning.internals.stock_types import LightningModule, Trainer
from rankwise.lightning.ray_reporting import Reporter, report
from rankwise.rank_zero import rank_zero_info


def pass_prepare_trainer(strategy: type, environment: type) -> None:
    """It only checks the classes of the strategy and of its environment, so make ours virtual subclasses."""
    stock = import_module(RAYS_CLASSES)
    stock.RayDDPStrategy.register(strategy)
    stock.RayLightningEnvironment.register(environment)


def install(trainer: Trainer, context: RankContext, patches: Patches) -> None:
    if trainer.state.fn != "fit":
        return
    has_looked = False

    def resume_start(
        stock: Callable[..., None], checkpoint_path: PathLike | None = None, *args: Any, **kwargs: Any
    ) -> None:
        nonlocal has_looked
        is_start, has_looked = not has_looked, True  # the Tuner's callbacks load again later
        reporter: Any = next((each for each in trainer.callbacks if isinstance(each, Reporter)), None)
        if is_start and reporter is not None:
            own = context.world.broadcast(reporter.checkpoint_to_resume())
            if own is not None and own != str(checkpoint_path):
                instead = f", in place of ckpt_path={checkpoint_path}" if checkpoint_path else ""
                rank_zero_info("Ray Train has restarted this run, which resumes from %s%s.", own, instead)
                checkpoint_path = own
        stock(checkpoint_path, *args, **kwargs)

    patches.around(trainer._checkpoint_connector, "resume_start", resume_start)
    for callback in trainer.callbacks:
        if storage.is_sharded(context) and ray_class_of(callback) == "RayTrainReportCallback":
            patches.set(callback, "on_train_epoch_end", partial(_report_sharded, callback))


def _report_sharded(callback: Any, trainer: Trainer, module: LightningModule) -> None:
    """Ray's callback gives each rank a folder of its own, in which the parts of a checkpoint would never meet."""
    if (trainer.current_epoch + 1) % callback.checkpoint_frequency == 0:
        report(trainer, validation=callback.validation)
