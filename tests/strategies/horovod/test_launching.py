"""The ways into a Horovod job, as whole programs."""

import json
import sys
from pathlib import Path

import pytest
import torch

import rankwise
from rankwise.clusters.base import Topology
from rankwise.connector import Flags, Machine, resolve
from rankwise.strategies.horovod.joining import rank_variables
from tests.loopback import on_loopback
from tests.processes import run, write_script

pytestmark = pytest.mark.horovod

TRAINING = """
    import json, sys
    import torch
    import rankwise

    def train(strategy):
        import horovod.torch as hvd

        model, optimizer = strategy.setup(lambda: torch.nn.Linear(1, 1), lambda m: torch.optim.SGD(m.parameters(), 1))
        start = model.weight.item()
        strategy.backward(model(torch.tensor([strategy.rank + 1.0])).sum())
        strategy.step(optimizer)
        count = torch.ones(1)
        if strategy.world_size > 1:
            torch.distributed.all_reduce(count)
        return strategy.gather_objects({
            "plan": [strategy.plan.strategy, strategy.plan.cluster, strategy.plan.launcher],
            "node": [strategy.node_rank, strategy.topology.num_nodes],
            "horovod": [hvd.rank(), hvd.size()] if hvd.is_initialized() else None,
            "ranks": count.item(),
            "step": round(start - model.weight.item(), 4),
        })

    def report(**flags):
        strategy = rankwise.connect(accelerator="cpu", timeout=60, **flags)
        ranks = strategy.launch(train)
        if strategy.rank == 0:
            with open("reports.jsonl", "a") as file:
                print(json.dumps(ranks), file=file)
"""


def script(main):
    return write_script(TRAINING + main)


def reports():
    return [json.loads(line) for line in Path("reports.jsonl").read_text().splitlines()]


def expected(plan, nodes):
    size = len(nodes)
    return [
        {"plan": plan, "node": [node, max(nodes) + 1], "horovod": [rank, size], "ranks": size, "step": (size + 1) / 2}
        for rank, node in enumerate(nodes)
    ]


def horovodrun(*arguments):
    return run(*on_loopback(sys.executable, "-m", "horovod.runner.launch", "--gloo", *arguments))


def test_horovodrun_chooses_horovod_also_on_unequal_nodes():
    # Two names for this machine count as two nodes. Horovod gives the last rank the cross rank 0 of 1.
    horovodrun("-np", 3, "-H", "localhost:1,127.0.0.1:2", sys.executable, script("\n    report(); report()"))

    assert reports() == 2 * [expected(["horovod", "horovodrun", "external"], [0, 1, 1])]


def test_another_strategy_runs_under_horovodrun():
    horovodrun("-np", 2, sys.executable, script("\n    report(strategy='ddp')"))

    assert reports() == [[rank | {"horovod": None} for rank in expected(["ddp", "horovodrun", "external"], [0, 0])]]


def test_a_plain_script_starts_its_own_ranks():
    main = """
    import os
    before = {name for name in os.environ if name.startswith("HOROVOD_")}
    rankwise.connect(strategy="horovod", accelerator="cpu", devices=1).launch(rankwise.Strategy.barrier)
    assert {name for name in os.environ if name.startswith("HOROVOD_")} == before
    report(strategy="horovod", devices=2)
    report(strategy="horovod", devices=2)
    """
    run(sys.executable, script(main))

    assert reports() == 2 * [expected(["horovod", "local", "subprocess"], [0, 0])]


def test_joins_a_running_worker_and_leaves_it_running():
    main = """
    def worker():
        import horovod.torch as hvd

        hvd.init()
        report()
        return hvd.allreduce(torch.ones(1), name="afterwards", op=hvd.Sum).item()

    if __name__ == "__main__":
        import horovod

        assert horovod.run(worker, num_proc=2, use_gloo=True) == [2, 2]
    """
    run(*on_loopback(sys.executable, script(main)))

    assert reports() == [expected(["horovod", "horovodrun", "external"], [0, 0])]


def test_an_early_init_without_a_launcher_is_refused():
    import horovod.torch as hvd

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"GLOO_IFACE": "lo", "CONTROLLER": "gloo", "CPU_OPERATIONS": "gloo"}.items():
            patch.setenv(f"HOROVOD_{name}", value)
        hvd.init()
    try:
        with pytest.raises(rankwise.ConfigurationError, match=r"rank 0 of 2, but hvd.init\(\) .* rank 0 of 1"):
            rankwise.connect(strategy="horovod", accelerator="cpu", devices=2, launcher="fork")
    finally:
        hvd.shutdown()


def test_a_horovod_built_for_another_torch_is_refused(monkeypatch):

    monkeypatch.setattr(torch, "__version__", "2.99.0")

    with pytest.raises(rankwise.ConfigurationError, match=r"this is torch 2\.99\.0\. Run: python -m rankwise"):
        rankwise.connect(strategy="horovod", accelerator="cpu", devices=2, launcher="spawn")


def test_a_horovod_built_for_cpus_is_refused_for_gpus():
    machine = Machine(devices={"cuda": 2})

    with pytest.raises(rankwise.ConfigurationError, match="runs on GPUs, but the installed Horovod was built for CPUs"):
        resolve(Flags(strategy="horovod", accelerator="cuda"), {}, machine)


def test_the_mpi_controller_is_refused_for_ranks_that_mpi_did_not_start(monkeypatch):
    monkeypatch.setenv("HOROVOD_CONTROLLER", "MPI")

    with pytest.raises(rankwise.ConfigurationError, match="HOROVOD_CONTROLLER=mpi is set, so the ranks can meet only"):
        rankwise.connect(strategy="horovod", accelerator="cpu", devices=2, launcher="spawn")


def test_our_variables_are_those_that_horovodrun_would_set():
    from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
    from horovod.runner.gloo_run import create_slot_env_vars

    for slot in get_host_assignments(parse_hosts("node0:1,node1:3,node2:2"), 6):
        topology = Topology(
            rank=slot.rank,
            world_size=6,
            local_rank=slot.local_rank,
            local_size=slot.local_size,
            node_rank=int(slot.hostname[-1]),
            num_nodes=3,
        )
        assert rank_variables(topology, [1, 3, 2]) == create_slot_env_vars(slot)
