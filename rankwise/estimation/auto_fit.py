"""``strategy="auto_fit"``."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from rankwise.accelerators.cpu import usable_memory
from rankwise.clusters import Topology
from rankwise.errors import ConfigurationError
from rankwise.estimation.forking import ForkedTracer, turn_into
from rankwise.estimation.job import Job, Variation, readable
from rankwise.estimation.ladder import Choice, Ladder
from rankwise.plan import Plan
from rankwise.strategies import Needs, Strategy

T = TypeVar("T")


class AutoFit(Strategy):
    """Traces the first launch that trains, and becomes the cheapest strategy that fits. Until then it is replicas."""

    needs = Needs(distributed_type="auto_fit", plugin_accelerators=False)

    def check(self, plan: Plan) -> None:
        is_hidden = plan.remote or (plan.accelerator == "cuda" and plan.launcher == "fork")
        if is_hidden and plan.options.memory_limit is None:
            raise ConfigurationError(
                f"strategy='auto_fit' cannot ask the devices for their memory before launcher={plan.launcher!r} has "
                "started the ranks. Give one device's, as in memory_limit='80GiB'."
            )

    def notes(self) -> dict[str, str]:
        return {"memory": "replicas, until a launch that trains has been traced"}

    def building(self) -> AbstractContextManager[Any]:
        """Overridden, so that the bridge leaves this to whichever engine is chosen."""
        return nullcontext()

    def device_as_default(self, *, building: bool) -> AbstractContextManager[object]:
        return nullcontext()  # the model may not fit there

    def launch(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        outcome: Choice | ConfigurationError | None = None
        if self.rank == 0:
            try:
                outcome = self._choose(lambda strategy: function(strategy, *args, **kwargs))
            except ConfigurationError as error:
                if not (self.plan.layout.external or self.joined or self.plan.num_nodes > 1):  # nobody waits yet
                    raise
                outcome = error
        plan = self.plan
        if self.world_size > 1 and not plan.remote and (plan.num_nodes > 1 or self.make_launcher().caller_is_rank):
            # Each rank runs the script, and might draw another first batch. So rank 0 decides for all.
            was_announced, self._announced = self._announced, True
            outcome = super().launch(Strategy.broadcast, outcome)
            self._announced = was_announced
        if isinstance(outcome, ConfigurationError):
            raise outcome
        if outcome is None:
            return super().launch(function, *args, **kwargs)
        engine = outcome.create()
        engine.given_options = {name: value for name, value in self.given_options.items() if name != "memory_limit"}
        turn_into(self, engine, _plan_for(outcome, engine, plan))
        return self.launch(function, *args, **kwargs)

    def _choose(self, work: Callable[[Strategy], object]) -> Choice | None:
        """None where nothing trains, and the weights fit."""
        job = self._job()
        tracer = cache(ForkedTracer(self, work, job).__call__)
        if (trace := tracer(Variation())).trains:
            return Ladder(tracer, job).climb()
        weights = sum(each.bytes for each in trace.weights)
        if job.limit is None or weights <= job.limit:
            return None
        return Choice(strategy="fsdp", reasons=[f"the weights alone take {readable(weights)}; nothing else was traced"])

    def _job(self) -> Job:
        plan, topology = self.plan, self.topology
        on_gpu, host = plan.accelerator == "cuda", usable_memory() // topology.local_size
        memory = plan.options.memory_limit
        if memory is None and on_gpu:
            accelerator: Any = plan.parts.accelerator
            memory = int(accelerator.memory(plan.devices[0]) * (plan.options.gpu_memory_limit or 1))
        return Job(
            topology=Topology(world_size=topology.world_size, local_size=topology.local_size, num_nodes=plan.num_nodes),
            on_gpu=on_gpu,
            precision=self.precision,
            memory=int(memory or host),
            host_memory=None if plan.remote else host,
            options=plan.options,
        )


def _plan_for(choice: Choice, engine: Strategy, plan: Plan) -> Plan:
    options = plan.options
    if choice.micro_batch_size:
        options = replace(options, micro_batch_size=choice.micro_batch_size, global_batch_size=choice.global_batch_size)
    return replace(
        plan,
        strategy=choice.strategy,
        distributed_type=engine.needs.distributed_type,
        options=options,
        reasons={**plan.reasons, "strategy": f"auto_fit chose {choice}", "memory": "\n".join(choice.reasons)},
    )
