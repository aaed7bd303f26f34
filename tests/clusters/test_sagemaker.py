import json

import pytest
import torch

import rankwise
from rankwise import ConfigurationError
from tests.clusters.plans import place, plan_for

HOSTS = [f"algo-{number}" for number in range(1, 12)]
JOB = {"SM_HOSTS": json.dumps(HOSTS), "SM_CURRENT_HOST": "algo-10", "SM_IS_HETERO": "false"}


def test_each_host_starts_a_rank_for_each_of_its_gpus():
    plan = plan_for(JOB, gpus=4)

    assert (plan.cluster, plan.launcher, place(plan)) == ("sagemaker", "subprocess", (36, 44, 0, 4, 9, 11))
    assert (plan.layout.address, plan.layout.port) == ("algo-1", 7777)
    assert plan_for(JOB | {"MASTER_PORT": 29400}).layout.port == 29400


def test_one_host_stays_on_loopback_with_a_free_port():
    layout = plan_for({"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-1"}, devices=2).layout

    assert (layout.address, layout.port, layout.topology.world_size) == ("127.0.0.1", None, 2)


def test_an_instance_group_trains_by_itself():
    plan = plan_for(JOB | {"SM_IS_HETERO": "true", "SM_CURRENT_INSTANCE_GROUP_HOSTS": '["algo-9","algo-10"]'})

    assert (place(plan), plan.layout.address) == ((1, 2, 0, 1, 1, 2), "algo-9")


def test_torchrun_inside_the_job_is_nearer():
    torchrun = {
        "RANK": 1,
        "LOCAL_RANK": 1,
        "WORLD_SIZE": 2,
        "LOCAL_WORLD_SIZE": 2,
        "MASTER_ADDR": "a",
        "MASTER_PORT": 1,
    }

    assert plan_for(JOB | torchrun).cluster == "torchelastic"


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"SM_HOSTS": "algo-1,algo-2"}, {}, "SM_HOSTS='algo-1,algo-2' is not a JSON list"),
        ({"SM_HOSTS": '["algo-10","algo-10"]'}, {}, "distinct host names"),
        ({"SM_CURRENT_HOST": "algo-12"}, {}, "SM_CURRENT_HOST='algo-12' is not among SM_HOSTS"),
        ({}, {"num_nodes": 2}, "num_nodes=2, but this SageMaker job has 11"),
        (
            {},
            {"options": {"process_group_backend": "smddp"}},
            "needs SageMaker's data parallel library.*'smdistributed'",
        ),
    ],
)
def test_what_cannot_work_is_refused(changes, flags, message):
    with pytest.raises(ConfigurationError, match=message):
        plan_for(JOB | changes, **flags)


def test_smddp_is_imported_in_spawned_ranks_too(tmp_path, monkeypatch):
    """The library runs only on AWS's GPUs. This one registers gloo under its name."""
    (package := tmp_path / "smdistributed/dataparallel/torch").mkdir(parents=True)
    (package / "torch_smddp.py").write_text(
        "import torch.distributed as dist\n"
        "dist.Backend.register_backend('smddp', lambda *given: dist.ProcessGroupGloo(*given), devices=['cpu'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    assert rankwise.connect(launcher="spawn").launch(connect_with_smddp) == ("smddp", 2.0)


def connect_with_smddp(strategy):
    """In a process of its own, since a back end stays registered."""
    flags = {"accelerator": "cpu", "devices": 2, "launcher": "spawn", "process_group_backend": "smddp"}
    return rankwise.connect(**flags).launch(sum_over_default_group)


def sum_over_default_group(strategy):
    torch.distributed.all_reduce(total := torch.ones(1))
    return torch.distributed.get_backend(), total.item()
