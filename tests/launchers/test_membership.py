import os

import pytest

from rankwise.clusters import Layout, Topology
from rankwise.clusters.membership import Membership, forget_other_jobs, own_environment
from rankwise.connector import Flags, Machine, resolve

LAYOUT = Layout(topology=Topology(rank=1, world_size=2, local_rank=1, local_size=2), port=1234, external=True)
OUTER = {
    "torchelastic": {"TORCHELASTIC_RUN_ID": "a", "GROUP_RANK": "0"},
    "slurm": {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"},
    "mpi": {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"},
    "horovodrun": {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"},
    "local": {},
}


def inherited_from_a_rank(cluster, monkeypatch):
    env = OUTER[cluster] | {"HOME": "/home"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", os.getppid)
        return env | Membership(cluster, LAYOUT).variables(env)


def test_a_rank_reads_its_own_membership():
    membership = Membership("local", LAYOUT)
    assert Membership.read(membership.variables({})) == membership


@pytest.mark.parametrize("cluster", OUTER)
def test_a_program_that_a_rank_starts_plans_a_job_of_its_own(cluster, monkeypatch):
    env = inherited_from_a_rank(cluster, monkeypatch)
    plan = resolve(Flags(devices=3), env, Machine(devices={}))
    assert (plan.cluster, plan.launcher, plan.layout.topology.rank, plan.layout.port) == (
        "local",
        "subprocess",
        0,
        None,
    )
    forget_other_jobs(env)
    assert env == {"HOME": "/home"}


def test_a_torchrun_that_a_rank_starts_is_followed(monkeypatch):
    env = inherited_from_a_rank("local", monkeypatch) | {"TORCHELASTIC_RUN_ID": "new", "MASTER_PORT": "99"}
    plan = resolve(Flags(), env, Machine(devices={}))
    assert (plan.cluster, plan.layout.topology.rank, plan.layout.port) == ("torchelastic", 1, 99)


def test_a_sibling_plans_an_earlier_spawn_as_its_leader_did(monkeypatch):
    before = {"MASTER_PORT": "77"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", os.getppid)
        env = before | Membership("local", LAYOUT, pending=True).variables(before)
    assert own_environment(env, starts_ranks=True) == before
    assert own_environment(env) == env
