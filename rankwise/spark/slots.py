"""What the Spark application has for ranks to run on. Left to itself, Spark waits ten minutes for missing slots."""

import os
import re
import time

import torch
from pyspark import SparkContext

from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.rank_zero import log
from rankwise.spark import gpus

_START_SECONDS = 30.0
"""How long executors get to register, where some may still be starting."""


def active_context() -> SparkContext:
    context = SparkContext._active_spark_context
    if context is None:
        raise ConfigurationError(
            "launcher='spark' runs the ranks in the active Spark session, and this process has none. Call "
            "SparkSession.builder.getOrCreate() first, in the driver. A Spark Connect session cannot run them."
        )
    return context


def is_local(context: SparkContext) -> bool:
    """The driver is the only executor."""
    return bool(context.master == "local" or context.master.startswith("local["))


def drivers_gpus(context: SparkContext) -> list[str]:
    """The GPUs for ranks in local mode, where Spark assigns none to tasks: those of the driver, or else all."""
    visible = os.environ[gpus.VARIABLE].split(",") if gpus.VARIABLE in os.environ else None
    if "gpu" in context.resources:
        return [gpus.visible_name(address, visible) for address in context.resources["gpu"].addresses]
    return [visible[index] if visible else str(index) for index in range(torch.cuda.device_count())]


def gpu_ranks_per_executor(context: SparkContext) -> int:
    if is_local(context):
        return len(drivers_gpus(context))
    each, whole = (float(context.getConf().get(f"spark.{of}.resource.gpu.amount", "0")) for of in ("task", "executor"))
    return int(whole // max(1, each)) if each else 0


def await_slots(context: SparkContext, plan: Plan, *, after_loss: bool = False) -> None:
    """Return once every rank can run at the same time, or say what is missing."""
    ranks, scala = plan.world_size, context._jsc.sc()
    if is_local(context) and plan.accelerator == "cuda" and (found := len(drivers_gpus(context))) < ranks:
        raise ConfigurationError(
            f"This job has {ranks} ranks, but Spark runs in local mode, where it has the driver's {found} GPUs. "
            "Ask for fewer ranks, or pass accelerator='cpu'."
        )
    if not is_local(context) and context.getConf().get("spark.dynamicAllocation.enabled", "").lower() == "true":
        raise ConfigurationError(
            "spark.dynamicAllocation.enabled is true, and Spark runs no barrier stage then, which the ranks need. "
            "Start the application with it false, and with spark.executor.instances set."
        )
    patience = plan.options.timeout if after_loss else min(_START_SECONDS, plan.options.timeout)
    start, next_notice = time.monotonic(), 5.0
    while True:
        is_complete = not after_loss and _all_have_registered(context)  # first, or the last could come in between
        slots = scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())
        if slots >= ranks:
            return
        waited = time.monotonic() - start
        shortage = f"{ranks} ranks need a task slot each, and Spark ({context.master}) has {slots}"
        if is_complete or waited > patience:
            raise ConfigurationError(
                f"This job's {shortage}{'' if is_complete else f' after {patience:g} s'}. Ask for fewer "
                "(num_workers=, or devices= times num_nodes=), or add executors or cores. A slot takes "
                "spark.task.cpus cores and spark.task.resource.gpu.amount GPUs."
            )
        if waited > next_notice:
            log.warning("rankwise: %s. Waiting up to %g s for executors.", shortage, patience)
            next_notice = max(2 * waited, plan.options.report_after)
        time.sleep(0.1)


def _all_have_registered(context: SparkContext) -> bool:
    if is_local(context):
        return True
    local_cluster = re.match(r"local-cluster\[\s*(\d+)", context.master)
    expected = local_cluster[1] if local_cluster else context.getConf().get("spark.executor.instances")
    return expected is not None and context._jsc.sc().getExecutorIds().size() >= int(expected)
