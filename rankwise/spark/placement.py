"""From where Spark has put the tasks to who is which rank."""

from collections.abc import Sequence
from dataclasses import replace

from rankwise.errors import ConfigurationError
from rankwise.launchers.remote_job import RemoteJob
from rankwise.plan import Plan
from rankwise.rank_zero import rank_zero_warn
from rankwise.spark.channel import Hello
from rankwise.spark.rank import Assignment


def in_rank_order(task: Hello) -> tuple[str, int]:
    """A host's ranks are consecutive."""
    return task.host, task.partition


def assign(plan: Plan, job: RemoteJob, tasks: Sequence[Hello]) -> list[Assignment]:
    """``tasks`` are in rank order."""
    on_gpus = plan.accelerator == "cuda"
    if on_gpus:
        _check_gpus(plan, tasks)
    layouts = job.layouts([task.host for task in tasks], tasks[0].host)
    return [
        Assignment(
            replace(layout, cores=task.cores, devices_are_bound=on_gpus),
            task.executor,
            task.gpus[0] if on_gpus else None,
        )
        for task, layout in zip(tasks, layouts, strict=True)
    ]


def _check_gpus(plan: Plan, tasks: Sequence[Hello]) -> None:
    owners: dict[tuple[str, str], int] = {}
    for rank, task in enumerate(tasks):
        if not task.gpus:
            raise ConfigurationError(
                f"The job runs on GPUs, but Spark gave none to rank {rank}, on the executor at {task.executor}, and "
                "all ranks must have the same device type. Set spark.task.resource.gpu.amount=1, or pass "
                "accelerator='cpu'."
            )
        owner = owners.setdefault((task.executor, task.gpus[0]), rank)
        if owner != rank and plan.options.process_group_backend != "gloo":
            raise ConfigurationError(
                f"Spark gave ranks {owner} and {rank} the same GPU, {task.gpus[0]!r} of the executor at "
                f"{task.executor}, which NCCL cannot serve. Set spark.task.resource.gpu.amount=1, or pass "
                "process_group_backend='gloo'."
            )
    if (most := max(len(task.gpus) for task in tasks)) > 1:
        rank_zero_warn(
            f"Spark gives each task {most} GPUs, and a rank uses one. Set spark.task.resource.gpu.amount=1, and ask "
            "for more ranks."
        )
