"""What we take over from Lightning on one trainer, for one call, inside the rank. Each part gets what it needs here."""

from dataclasses import dataclass

from rankwise.checkpoints.storage import is_sharded
from rankwise.lightning.internals import hints
from rankwise.lightning.internals.callbacks import adapting, monitors, replicas, tuner
from rankwise.lightning.internals.checkpoints import ray_train, saving
from rankwise.lightning.internals.checkpoints.resume import Resume
from rankwise.lightning.internals.checkpoints.saving import Files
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
from rankwise.strategies.loss_weights import AnyRank


@dataclass(frozen=True)
class Adjustments:
    """The parts that the bridge calls, where Lightning calls its strategy."""

    loaders: Loaders | None = None
    before_backward: AnyRank | None = None


def adjust(
    trainer: Trainer, namespace: Namespace, core: Strategy, files: Files, loss: losses.ReturnedLoss, patches: Patches
) -> Adjustments:
    context, feed = core.context, core.feed
    hints.silence_false_ones(context, patches)
    if is_sharded(context):
        saving.keep_state_spread(trainer, files)
    if not core.needs.inference_mode:
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            patches.set(loop, "inference_mode", False)
    if core.uses_mesh:
        patches.set(trainer.lightning_module, "_device_mesh", core.mesh)
    if core.provides_optimizer:
        optimizers.make_optional(trainer.lightning_module, namespace, patches)
    before_backward = exchanges.install(trainer, namespace, feed, patches)
    loaders = Loaders(trainer, namespace, feed, patches)
    if trainer.state.fn == "fit":
        losses.install(trainer, loss, patches)
        if context.options.global_batch_size:
            GlobalBatch(trainer, namespace, feed, patches)
        loaders.before_first_pass = Resume(trainer, namespace, feed, patches).hold
    if context.world_size > 1:
        reseed_if_apart(context.world, namespace)
        Prediction(trainer, namespace, feed, patches)
    if trainer.state.fn == "fit":
        patches.set(core, "loop", trainer)
        if context.world_size > 1:
            replicas.install(trainer, core, patches)
            monitors.install(trainer, patches)
    saving.install(trainer, namespace, core, files, patches)
    signals.install(trainer, namespace, core, files, trainer.strategy.teardown, patches)
    if trainer.state.fn == "fit":
        timings.install(trainer, core.timer, context.device, patches)
    if core.plan.cluster == "ray":
        ray_train.install(trainer, context, patches)
    adapting.install(trainer, namespace, core, files, patches)
    if tuner.is_tuning(trainer) and not core.make_launcher().caller_is_rank:
        tuner.end_in_rank(trainer, namespace, patches)
    return Adjustments(loaders, before_backward)
