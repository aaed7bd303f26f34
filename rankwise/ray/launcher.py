"""``launcher="ray"``: one actor a rank. This file imports Ray only once it is used."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from rankwise.clusters.ray import is_train_worker
from rankwise.errors import ConfigurationError
from rankwise.launchers.remote import RemoteLauncher
from rankwise.launchers.remote_job import RankReport, RemoteJob
from rankwise.plan import Plan
from rankwise.ray import compat

_RESOURCES = {"cpu": {"CPU": 1.0}, "cuda": {"CPU": 1.0, "GPU": 1.0}}


class RayLauncher(RemoteLauncher):
    """Ranks as actors on a Ray cluster.

    Args:
        resources_per_rank: What each rank reserves, as in ``{"CPU": 8}``. It goes over the default of one CPU and, with
            ``accelerator="cuda"``, one GPU.
    """

    def __init__(self, resources_per_rank: Mapping[str, float] | None = None) -> None:
        self._resources = dict(resources_per_rank or {})
        for name, amount in self._resources.items():
            if isinstance(amount, bool) or not isinstance(amount, int | float) or not amount >= 0:
                raise ConfigurationError(
                    f"resources_per_rank asks for {amount!r} of {name!r}. Pass amounts from 0 up, as in {{'CPU': 8}}."
                )

    @property
    def pickler(self) -> ModuleType:
        return import_module("ray.cloudpickle")

    def devices_per_node(self) -> Mapping[str, int]:
        _connect()
        from rankwise.ray.nodes import most_gpus

        return {"cuda": most_gpus(), "cpu": 1}

    def check(self, plan: Plan) -> None:
        _require_ray()
        if (plan.options.min_nodes or 0) > plan.num_nodes and plan.remote:
            raise ConfigurationError(
                f"min_nodes={plan.options.min_nodes} is above num_nodes={plan.num_nodes}, the most that the job uses. "
                "Lower the first, or raise the second."
            )
        resources = self._resources_for(plan)
        if not resources or (plan.accelerator == "cuda" and not 0 < resources.get("GPU", 0) <= 1):
            raise ConfigurationError(
                f"Each rank would reserve {resources} for accelerator={plan.accelerator!r}, which is not one device. "
                "Register a RayLauncher whose resources_per_rank names it, as in {'GPU': 1}."
            )
        if plan.remote and is_train_worker(os.environ):
            raise ConfigurationError(
                "launcher='ray' starts a job, but this process is a worker of Ray Train, so each worker would start "
                "one. Drop launcher=: the Trainer then uses Ray Train's workers as its ranks."
            )

    def restarts_allowed(self, plan: Plan) -> int:
        """With ``min_nodes`` alone, one for each node that the job can spare."""
        return plan.options.max_restarts or plan.num_nodes - (plan.options.min_nodes or plan.num_nodes)

    def run_attempt(self, plan: Plan, job: RemoteJob) -> Sequence[RankReport]:
        _connect()
        from rankwise.ray.attempt import Attempt

        with Attempt(plan, job, self._resources_for(plan)) as attempt:
            return attempt.run(may_restart=job.attempt < self.restarts_allowed(plan))

    def _resources_for(self, plan: Plan) -> dict[str, float]:
        wanted = _RESOURCES.get(plan.accelerator, {}) | self._resources
        return {name: amount for name, amount in wanted.items() if amount}


def _require_ray() -> None:
    if find_spec("ray") is None:
        raise ConfigurationError("launcher='ray' needs Ray, and it is not installed. Run: pip install 'rankwise[ray]'")


def _connect() -> None:
    """As Ray's own libraries do: use the script's connection, or else what ``ray.init()`` finds or starts."""
    _require_ray()
    import ray
    from ray.util.client import ray as client

    compat.RAY.require()
    if not ray.is_initialized():
        ray.init()
    if client.is_connected():
        raise ConfigurationError(
            "launcher='ray' cannot watch the cluster's nodes through Ray Client (a ray:// address). Run the script on "
            "a node of the cluster, submit it with `ray job submit`, or create the Trainer inside a Ray task."
        )
