"""What we take over from Lightning on one trainer, for one call, inside the rank. Each part gets what it needs here."""

from rankwise.lightning.internals.callbacks import adapting, monitors, replicas, tuner
from rankwise.lightning.internals.checkpoints import ray_train, saving
from rankwise.lightning.internals.checkpoints.resume import Resume
from rankwise.lightning.internals.data.loaders import Loaders
from rankwise.lightning.internals.data.prediction import Prediction
from rankwise.lightning.internals.metrics import exchanges, timings
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.optimization import losses, optimizers
from rankwise.lightning.internals.optimization.global_batch import GlobalBatch
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.preemption import signals
from rankwise.lightning.internals.seeding import reseed_if_apart
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.strategies import Strategy


def adjust(trainer: Trainer, namespace: Namespace, core: Strategy, files: saving.Files, patches: Patches) -> None:
    context, feed = core.context, core.feed
    if not core.needs.inference_mode:
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            patches.set(loop, "inference_mode", False)
    if core.uses_mesh:
        patches.set(trainer.lightning_module, "_device_mesh", core.mesh)
    if core.provides_optimizer:
        optimizers.make_optional(trainer.lightning_module, namespace, patches)
    exchanges.install(trainer, namespace, feed, patches)
    loaders = Loaders(trainer, namespace, feed, patches)
    patches.set(trainer.strategy, "loaders", loaders)
    if trainer.state.fn == "fit":
        losses.install(trainer, patches)
        if context.options.global_batch_size:
            GlobalBatch(trainer, namespace, feed, patches)
        loaders.before_first_pass = Resume(trainer, namespace, feed, patches).hold
    if context.world_size > 1:
        reseed_if_apart(context.world, namespace)
        Prediction(trainer, namespace, feed, patches)
    if trainer.state.fn == "fit":
        replicas.install(trainer, core, patches)
        if context.world_size > 1:
            monitors.install(trainer, patches)
    saving.install(trainer, namespace, context, core.saves, files, patches)
    signals.install(trainer, namespace, context, core, core.saves, files, patches)
    if trainer.state.fn == "fit":
        timings.install(trainer, core, patches)
    if core.plan.cluster == "ray":
        ray_train.install(trainer, context, patches)
    adapting.install(trainer, namespace, core, patches)
    if tuner.is_tuning(trainer) and not core.make_launcher().caller_is_rank:
        tuner.end_in_rank(trainer, namespace, patches)
