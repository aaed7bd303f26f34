"""Running one of the Trainer's calls on every rank."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rankwise.launchers.script import sibling_processes
from rankwise.lightning.checkpoints import Checkpoints
from rankwise.lightning.environment import ClusterView
from rankwise.lightning.exceptions import as_lightnings_too
from rankwise.lightning.internals import outcome
from rankwise.lightning.internals.adjustments import adjust
from rankwise.lightning.internals.callbacks import adapting
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.optimization.optimizers import workload_of
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.lightning.translation.accelerators import set_up_device
from rankwise.lightning.translation.clusters import EnvironmentCluster
from rankwise.plan import Plan
from rankwise.strategies import Strategy


@dataclass(eq=False, repr=False)
class TrainerLauncher:
    """Lightning hands every fit, validate, test and predict to this, on one device too."""

    core: Strategy
    namespace: Namespace
    checkpoints: Checkpoints
    torch_flags: dict[str, Any] = field(default_factory=dict)
    """The Trainer's ``deterministic`` and ``benchmark``, which Lightning sets only in the process that builds it."""
    late_plan: Callable[[], Plan] | None = None
    """For a Trainer of several nodes that was built outside its job."""

    @property
    def num_nodes(self) -> int:
        return self.core.plan.num_nodes

    @property
    def num_processes(self) -> int:
        return len(self.core.plan.devices)

    @property
    def cluster_environment(self) -> ClusterView:
        return ClusterView(self.core)

    @property
    def is_interactive_compatible(self) -> bool:
        return self.core.plan.launcher not in ("subprocess", "spawn")

    @property
    def procs(self) -> list[subprocess.Popen[bytes]]:
        """The ranks that run this script again. Spawned ones exist only while their caller waits in ``launch``."""
        return sibling_processes()

    def kill(self, signum: int) -> None:
        for process in self.procs:
            process.send_signal(signum)

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        with as_lightnings_too(self.namespace):
            return self._launch(partial(function, *args, **kwargs), trainer)

    def _launch(self, call: Callable[[], Any], trainer: Trainer) -> Any:
        core = self.core
        if self.late_plan is not None:
            core._start_over(self.late_plan())
            self.late_plan = None
        core.check_workload(workload_of(trainer, trainer.lightning_module))
        adapting.check(trainer, self.namespace, core)
        if core.make_launcher().caller_is_rank:
            return core.launch(self._run, trainer, call)
        if core.plan.remote:
            seed = {name: os.environ[name] for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS") if name in os.environ}
            call = partial(self._with_callers_settings, seed, call)
        else:  # this disk is the ranks' too
            outcome.number_log_folders(trainer, self.namespace)
        report = core.launch(self._run_and_report, trainer, call)
        assert report is not None  # a launch returns the result of the node's first rank, which reports
        report.apply_to(trainer, self.namespace)
        self.checkpoints.from_ranks = report.training_state or self.checkpoints.from_ranks
        if report.loss_scale is not None and core.scaler is not None:
            core.scaler.load_state_dict(report.loss_scale)
        core.feed.after_fit = report.data_position
        return report.result

    def _run(self, core: Strategy, trainer: Trainer, call: Callable[[], Any]) -> Any:
        if core.world_size > 1:
            self.namespace.share_rank(core.rank, joined=True)
        with Patches() as patches, self.checkpoints.during_call():
            adjust(trainer, self.namespace, core, self.checkpoints, patches)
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

    def _with_callers_settings(self, seed: dict[str, str], call: Callable[[], Any]) -> Any:
        """A rank on another machine inherits nothing from the caller's process."""
        os.environ.update(seed)
        self.namespace.fabric("utilities.seed").reset_seed()
        self.namespace.set_torch_flags(**self.torch_flags)
        return call()

    def _run_and_report(self, core: Strategy, trainer: Trainer, call: Callable[[], Any]) -> outcome.Outcome | None:
        shapes = outcome.shapes_of(trainer.lightning_module)
        try:
            result = self._run(core, trainer, call)
        except BaseException as error:
            outcome.interrupt(trainer, self.namespace, error)
            raise
        report = outcome.Outcome.collect(trainer, self.namespace, result, shapes)
        if report is not None and core.plan.remote:
            report = report.on_cpu()
        loss_scale = None if core.scaler is None else core.scaler.state_dict()
        return report and replace(report, loss_scale=loss_scale, data_position=core.feed.after_fit)
