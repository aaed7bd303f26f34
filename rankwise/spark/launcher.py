"""``launcher="spark"``. Ranks build it too, so it imports pyspark only when the driver uses it."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import TypeVar, cast

from rankwise.collectives.rendezvous import Rendezvous
from rankwise.launchers.remote import RemoteLauncher
from rankwise.launchers.remote_job import RankReport, RemoteJob
from rankwise.plan import Plan
from rankwise.spark import require_spark

T = TypeVar("T")


class SparkLauncher(RemoteLauncher):
    """One task of a barrier stage for each rank, in the active Spark session."""

    @property
    def pickler(self) -> ModuleType:
        return import_module("pyspark.cloudpickle")

    def launch(self, plan: Plan, work: Callable[[Rendezvous], T]) -> T:
        require_spark("launcher='spark'")
        return cast(T, super().launch(plan, work))

    def devices_per_node(self) -> Mapping[str, int]:
        require_spark("launcher='spark'")
        from rankwise.spark import slots

        return {"cpu": 1, "cuda": slots.gpu_ranks_per_executor(slots.active_context())}

    def run_attempt(self, plan: Plan, job: RemoteJob) -> Sequence[RankReport]:
        from rankwise.spark import slots
        from rankwise.spark.attempt import Attempt

        context = slots.active_context()
        slots.await_slots(context, plan, after_loss=job.attempt > 0)
        return Attempt(context, plan, job).run()
