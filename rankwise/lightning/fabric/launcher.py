"""Fabric's two ways to launch: around a function, and for the rest of the script."""

from __future__ import annotations

import atexit
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from rankwise.errors import ConfigurationError, RankwiseError
from rankwise.health.hub import say
from rankwise.health.preemption import Preempted, preemptible
from rankwise.launchers.base import InProcess
from rankwise.launchers.script import Script, set_exit_status
from rankwise.lightning.exceptions import as_lightnings_too
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_types import Accelerator
from rankwise.lightning.translation.accelerators import set_up_device
from rankwise.lightning.translation.clusters import EnvironmentCluster
from rankwise.plan import Plan
from rankwise.strategies import Strategy

T = TypeVar("T")

# Process-wide, as these launches are. They would keep the models of every trial of a sweep.
_open_until_exit: list[tuple[weakref.ref[FabricLauncher], Strategy]] = []


class FabricLauncher:
    """``fabric.strategy.launcher``."""

    def __init__(
        self, core: Strategy, namespace: Namespace, accelerator: Accelerator, late_plan: Callable[[], Plan] | None
    ) -> None:
        self._core, self._namespace, self._accelerator = core, namespace, accelerator
        self.is_implicit = not core.needs.several_devices or core.plan.distributed_type == "dp"
        """Whether the script may leave out ``launch()``."""
        self.late_plan = late_plan
        """For a Fabric of several nodes that was built outside its job."""
        self._is_running = False
        self._until_the_end: ExitStack | None = None
        self._timing: ExitStack | None = None
        self._catches_signals = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_running": False, "_until_the_end": None, "_timing": None, "_catches_signals": False}

    @property
    def is_interactive_compatible(self) -> bool:
        return self._core.plan.launcher not in ("subprocess", "spawn")

    @property
    def can_join(self) -> bool:
        """Whether this process is a rank, or can become one."""
        return self._is_running or isinstance(self._core.make_launcher(), InProcess | Script)

    def launch(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        core, call = self._core, partial(function, *args, **kwargs)
        self._prepare()
        if not (core.needs.several_devices or self._is_running) and self.can_join:
            core.launch(self._arrive)
        if self._until_the_end is not None:
            return call()
        if self._is_running:
            with self._ending(), core.timer.recording(core.context):
                return call()
        seed = {name: os.environ[name] for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS") if name in os.environ}
        with as_lightnings_too(self._namespace, spawning=not self.can_join):
            result: T = core.launch(self._run, call, seed)
        return result

    def _prepare(self) -> None:
        if self.late_plan is not None:
            with as_lightnings_too(self._namespace):
                self._core._start_over(self.late_plan())
            self.late_plan = None
        self._core.catches_signals = False

    def _run(self, core: Strategy, call: Callable[[], T], seed: dict[str, str]) -> T:
        if core.plan.remote:  # such a rank inherits nothing from the caller's process
            os.environ.update(seed)
            self._namespace.fabric("utilities.seed").reset_seed()
        self._arrive(core)
        try:
            with self._ending():
                return call()
        finally:
            self._is_running = False

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            with ExitStack() as self._until_the_end:
                yield
        finally:
            self._until_the_end, self._catches_signals = None, False

    def join(self) -> None:
        """Make this process a rank until it ends."""
        core = self._core
        if self._is_running:
            return
        self._prepare()
        if core.plan.distributed_type == "auto_fit":
            with as_lightnings_too(self._namespace):
                raise ConfigurationError(
                    "strategy='auto_fit' traces a step before it starts the ranks, so launch() needs the function "
                    "that they are to run. Call fabric.launch(train), or name a strategy, such as 'ddp' or 'fsdp'."
                )
        if not self.can_join:
            raise TypeError(
                f"launcher={core.plan.launcher!r} starts new processes, so launch() needs the function that they are "
                "to run. Call fabric.launch(train), or use strategy='ddp' in a script."
            )
        if not core.needs.several_devices:
            core.launch(self._arrive)
            # Only a timeline has to wait for the exit. Without one, this Fabric can be collected like any object.
            self._timing = self._close_at_exit(ExitStack()) if core.plan.options.timeline else ExitStack()
            self._timing.enter_context(core.timer.recording(core.context))
            return
        _release_models_of_dropped_fabrics()
        launch = ExitStack()
        with as_lightnings_too(self._namespace):
            launch.enter_context(core._launching())
        self._close_at_exit(launch)  # only now, so that it comes before the watchdog's own handler
        _open_until_exit.append((weakref.ref(self), core))
        self._arrive(core)

    def _close_at_exit(self, launch: ExitStack) -> ExitStack:
        self._until_the_end = launch
        atexit.register(_end, launch, self._core, getattr(sys, "last_value", None))
        return launch

    def _arrive(self, core: Strategy) -> None:
        if core.world_size > 1:
            self._namespace.share_rank(core.rank, joined=True)
        set_up_device(self._namespace, self._accelerator, core.plan.parts.accelerator, core.device)
        if isinstance(cluster := core.plan.parts.cluster, EnvironmentCluster):
            cluster.environment.set_global_rank(core.rank)
            cluster.environment.set_world_size(core.world_size)
        self._is_running = True

    def catch_signals(self) -> None:
        """Only once the script asks whether to stop: one that never does must still end on SIGTERM."""
        if self._catches_signals:
            return
        self.join()
        launch = self._until_the_end or self._close_at_exit(ExitStack())
        launch.enter_context(preemptible(self._core.context.control, self._core.plan))
        self._catches_signals = True


def _release_models_of_dropped_fabrics() -> None:
    if _open_until_exit:
        gc.collect()
    for launcher, core in _open_until_exit:
        if launcher() is None:
            core.detach(failed=True)  # which does not communicate


def _end(launch: ExitStack, core: Strategy, earlier_error: BaseException | None) -> None:
    """The script has ended: leave the launch as if the script had been its function."""
    error = getattr(sys, "last_value", None)
    try:
        if error is not None and error is not earlier_error:
            launch.__exit__(type(error), error, error.__traceback__)
            return
        with suppress(Exception):  # the script may have destroyed the process group
            core.detach(failed=True)  # nobody will read gathered weights, and a rank may have called sys.exit alone
        launch.close()
    except Preempted as preempted:
        set_exit_status(int(preempted.code or 0))
    except RankwiseError as failure:
        say(str(failure))
        set_exit_status(1)
