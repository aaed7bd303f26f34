import re

import pytest

from rankwise.errors import ConfigurationError
from tests.clusters.plans import place, plan_for, recorded

TORCHRUN = {name: value for name, value in recorded("srun_torchrun.proc1.rank3").items() if "SLURM" not in name}


def test_torchrun_needs_no_flags_and_accepts_true_ones():
    plan = plan_for(TORCHRUN)
    assert (plan.cluster, plan.launcher, place(plan)) == ("torchelastic", "external", (3, 4, 1, 2, 1, 2))
    assert (plan.layout.port, plan.layout.store_is_served, plan.layout.job_id) == (39095, True, None)
    assert plan_for(TORCHRUN, devices=2, num_nodes=2).layout == plan.layout


@pytest.mark.parametrize("flags", [{"devices": 2}, {"num_nodes": 3}])
def test_a_launcher_that_sets_only_the_usual_variables(flags):
    env = {"RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 6, "MASTER_ADDR": "head", "MASTER_PORT": 1234}
    plan = plan_for(env, **flags)
    assert (place(plan), plan.layout.store_is_served, plan.layout.agent) == ((5, 6, 1, 2, 2, 3), False, None)


def test_an_agent_is_known_by_its_log_folder_and_not_by_the_run_id():
    def agent(error_file):
        return plan_for(TORCHRUN | {"TORCHELASTIC_ERROR_FILE": error_file}).layout.agent

    first = agent("/tmp/torchelastic_k2/none_x1/attempt_0/1/error.json")
    assert first == agent("/tmp/torchelastic_k2/none_x1/attempt_3/0/error.json") is not None
    assert first != agent("/tmp/torchelastic_k2/none_y2/attempt_0/1/error.json")
    assert agent("") is agent("/var/log/error.json") is None


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, {"devices": 4}, "devices=4, but torchrun started 2 processes on this node"),
        ({}, {"num_nodes": 3}, "launch with --nnodes 3"),
        ({"RANK": 4}, {}, "RANK=4 contradicts WORLD_SIZE=4"),
        ({"LOCAL_RANK": 2}, {}, "LOCAL_RANK=2 contradicts LOCAL_WORLD_SIZE=2"),
        ({"LOCAL_WORLD_SIZE": 5}, {}, "LOCAL_WORLD_SIZE=5 contradicts WORLD_SIZE=4"),
        ({"GROUP_RANK": 2}, {}, "GROUP_RANK=2 contradicts GROUP_WORLD_SIZE=2"),
        ({"WORLD_SIZE": "4.0"}, {}, "WORLD_SIZE='4.0'"),
        ({"RANK": None}, {}, "RANK is not set"),
        ({"MASTER_PORT": None}, {}, "MASTER_PORT=None"),
    ],
)
def test_contradictions_are_shown(changes, flags, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        plan_for(TORCHRUN | changes, **flags)
