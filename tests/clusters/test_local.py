import re

import pytest

from rankwise.clusters import Cluster, Layout, Topology
from rankwise.errors import ConfigurationError
from rankwise.registry import CLUSTERS
from tests.clusters.plans import place, plan_for

BY_HAND = {"MASTER_ADDR": "head", "MASTER_PORT": 1234, "NODE_RANK": 2}


def test_one_machine_stays_on_loopback_with_any_free_port():
    plan = plan_for({"MASTER_ADDR": "head"}, devices=2)
    assert (plan.cluster, plan.launcher, place(plan)) == ("local", "subprocess", (0, 2, 0, 2, 0, 1))
    assert (plan.layout.address, plan.layout.port, plan.layout.job_id) == ("127.0.0.1", None, None)


def test_several_nodes_by_hand():
    plan = plan_for(BY_HAND, devices=2, num_nodes=3)
    assert (plan.cluster, plan.launcher, place(plan)) == ("local", "subprocess", (4, 6, 0, 2, 2, 3))
    assert (plan.layout.address, plan.layout.port) == ("head", 1234)


@pytest.mark.parametrize(
    ("changes", "num_nodes", "message"),
    [
        ({"MASTER_ADDR": None, "NODE_RANK": None}, 3, "MASTER_ADDR, NODE_RANK not set"),
        ({"MASTER_PORT": "http"}, 3, "MASTER_PORT='http'"),
        ({"NODE_RANK": "-1"}, 3, "NODE_RANK='-1'"),
        ({}, 2, "NODE_RANK=2 contradicts num_nodes=2"),
        ({}, None, "NODE_RANK=2 contradicts num_nodes=1"),
    ],
)
def test_what_is_missing_or_wrong_is_named(changes, num_nodes, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        plan_for(BY_HAND | changes, num_nodes=num_nodes)


class Queue(Cluster):
    name = "queue"

    def detect(self, env):
        return "QUEUE_SLOT is set" if "QUEUE_SLOT" in env else None

    def layout(self, env, request):
        slot = int(env["QUEUE_SLOT"])
        return Layout(topology=Topology(rank=slot, world_size=2, node_rank=slot, num_nodes=2), external=True, port=1)


def test_a_users_cluster_serves_as_an_instance_or_detects_itself():
    env = {"QUEUE_SLOT": 1, "SLURM_JOB_ID": 1}
    assert place(plan_for(env, cluster=Queue())) == (1, 2, 0, 1, 1, 2)
    CLUSTERS.register("queue", Queue)
    try:
        assert (plan_for(env).cluster, plan_for({}).cluster) == ("queue", "local")
    finally:
        CLUSTERS.unregister("queue")
