"""Running one of the Trainer's calls on every rank."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar, cast

from rankwise.launchers.script import sibling_processes
from rankwise.lightning.checkpoints import Checkpoints
from rankwise.lightning.environment import ClusterView
from rankwise.lightning.exceptions import as_lightnings_too
from rankwise.lightning.internals import log_folders, outcome
from rankwise.lightning.internals.adjustments import adjust
from rankwise.lightning.internals.callbacks import adapting
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.optimization.losses import ReturnedLoss
from rankwise.lightning.internals.optimization.optimizers import workload_of
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_classes import CountsAsStock, stock_launcher
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.lightning.translation.accelerators import set_up_device
from rankwise.lightning.translation.clusters import EnvironmentCluster
from rankwise.plan import Plan
from rankwise.strategies import Strategy

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class TrainerLauncher(CountsAsStock):
    """Lightning hands every fit, validate, test and predict to this, on one device too."""

    core: Strategy
    namespace: Namespace
    checkpoints: Checkpoints
    returned_loss: ReturnedLoss
    cluster_environment: ClusterView
    late_plan: Callable[[], Plan] | None
    """For a Trainer of several nodes that was built outside its job."""
    torch_flags: dict[str, bool | None] = field(default_factory=dict)
    """The Trainer's ``deterministic`` and ``benchmark``, which Lightning sets only in the process that builds it."""
    _predicts: bool = False

    def _stock_class(self) -> type:
        # Lightning takes its spawning launcher to mean that no predictions can come back.
        if self._predicts or not self.core.needs.several_devices:
            return cast(type, stock_launcher(self.namespace, "any"))
        return cast(type, stock_launcher(self.namespace, "spawning" if self._spawns else "script"))

    @property
    def _spawns(self) -> bool:
        return not self.core.make_launcher().caller_is_rank

    @property
    def num_nodes(self) -> int:
        return self.core.plan.num_nodes

    @property
    def num_processes(self) -> int:
        return len(self.core.plan.devices)

    @property
    def is_interactive_compatible(self) -> bool:
        return self.core.plan.launcher not in ("subprocess", "spawn", "external")

    @property
    def procs(self) -> list[subprocess.Popen[bytes]]:
        """The ranks that run this script again. Spawned ones exist only while their caller waits in ``launch``."""
        return sibling_processes()

    def kill(self, signum: int) -> None:
        if signum == signal.SIGKILL and isinstance(sys.exc_info()[1], KeyboardInterrupt):
            return  # Lightning's answer to Ctrl+C. Our ranks have heard of it, and end after their own clean-up.
        for process in self.procs:
            process.send_signal(signum)

    def get_extra_results(self, trainer: Trainer) -> dict[str, object]:
        return dict(stock_launcher(self.namespace, "spawning").get_extra_results(self, trainer))

    def update_main_process_results(self, trainer: Trainer, extra: dict[str, object]) -> None:
        stock_launcher(self.namespace, "spawning").update_main_process_results(self, trainer, extra)

    def launch(self, function: Callable[..., T], *args: object, trainer: Trainer | None = None, **kwargs: object) -> T:
        call = partial(function, *args, **kwargs)
        with as_lightnings_too(self.namespace, spawning=self._spawns):
            if self.late_plan is not None:
                self.core._start_over(self.late_plan())
                self.late_plan = None
            if trainer is None or trainer.state.status != "running":  # libraries start the ranks with a call of theirs
                return cast(T, self.core.launch(self._run_function, call))
            return self._launch(call, trainer)

    def _run_function(self, core: Strategy, call: Callable[[], T]) -> T:
        if core.world_size > 1:
            self.namespace.share_rank(core.rank, joined=True)
        return call()

    def _launch(self, call: Callable[[], T], trainer: Trainer) -> T:
        core = self.core
        core.check_workload(workload_of(trainer, trainer.lightning_module))
        adapting.check(trainer, self.namespace, core)
        if not self._spawns:
            return cast(T, core.launch(self._run, trainer, call))
        if core.plan.remote:
            seed = {name: os.environ[name] for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS") if name in os.environ}
            call = partial(self._with_callers_settings, seed, call)
        else:  # this disk is the ranks' too
            log_folders.versions(trainer, self.namespace)
        try:
            report = core.launch(self._run_and_report, trainer, call)
            assert report is not None  # a launch returns the result of the node's first rank, which reports
            report.apply_to(trainer, self.namespace)
        finally:
            log_folders.go_on_from_ranks(trainer, self.namespace)
        self.checkpoints.from_ranks = report.training_state or self.checkpoints.from_ranks
        if report.loss_scale is not None and core.scaler is not None:
            core.scaler.load_state_dict(report.loss_scale)
        core.feed.after_fit = report.data_position
        return cast(T, report.result)

    def _run(self, core: Strategy, trainer: Trainer, call: Callable[[], T]) -> T:
        if core.world_size > 1:
            self.namespace.share_rank(core.rank, joined=True)
        with Patches() as patches, self.checkpoints.during_call():
            adjustments = adjust(trainer, self.namespace, core, self.checkpoints, self.returned_loss, patches)
            patches.set(trainer.strategy, "adjustments", adjustments)
            set_up_device(self.namespace, trainer.accelerator, core.plan.parts.accelerator, core.device)
            if isinstance(cluster := core.plan.parts.cluster, EnvironmentCluster):
                cluster.environment.set_global_rank(core.rank)
                cluster.environment.set_world_size(core.world_size)
                patches.callback(cluster.environment.teardown)
            try:
                return call()
            except self.namespace.tuner_exit:
                trainer.strategy.teardown()  # the Tuner ends a run by raising, which is no failure
                raise

    def _with_callers_settings(self, seed: dict[str, str], call: Callable[[], T]) -> T:
        """A rank on another machine inherits nothing from the caller's process."""
        os.environ.update(seed)
        self.namespace.fabric("utilities.seed").reset_seed()
        self.namespace.set_torch_flags(**self.torch_flags)
        return call()

    def _run_and_report(self, core: Strategy, trainer: Trainer, call: Callable[[], object]) -> outcome.Outcome | None:
        shapes, self._predicts = outcome.shapes_of(trainer.lightning_module), trainer.predicting
        if core.plan.remote:
            log_folders.go_on_from_caller(trainer, self.namespace)
        try:
            result = self._run(core, trainer, call)
        except BaseException as error:
            outcome.interrupt(trainer, self.namespace, error)
            raise
        state = core.released_state(trainer.lightning_module)
        report = outcome.Outcome.collect(
            trainer, self.namespace, result, shapes, state, trainer.strategy.optimizer_state
        )
        if report is not None and core.plan.remote:
            report = report.on_cpu()
        loss_scale = None if core.scaler is None else core.scaler.state_dict()
        return report and replace(report, loss_scale=loss_scale, data_position=core.feed.after_fit)
