import pytest

from rankwise.clusters.base import Topology
from rankwise.connector import Flags, Machine, resolve
from rankwise.errors import ConfigurationError

MACHINE = Machine(devices={}, version_of=lambda name: "0.28.1")
# The second of two ranks on the second of two hosts.
ENV = {
    "HOROVOD_RANK": "3",
    "HOROVOD_SIZE": "4",
    "HOROVOD_LOCAL_RANK": "1",
    "HOROVOD_LOCAL_SIZE": "2",
    "HOROVOD_CROSS_RANK": "1",
    "HOROVOD_CROSS_SIZE": "2",
    "HOROVOD_GLOO_RENDEZVOUS_ADDR": "driver",
    "HOROVOD_GLOO_RENDEZVOUS_PORT": "41234",
}


def plan(env=(), machine=MACHINE, **flags):
    return resolve(Flags(**flags), ENV | dict(env), machine)


def test_needs_no_flags():
    found = plan()

    assert (found.strategy, found.cluster, found.launcher) == ("horovod", "horovodrun", "external")
    assert found.layout.topology == Topology(rank=3, world_size=4, local_rank=1, local_size=2, node_rank=1, num_nodes=2)


@pytest.mark.parametrize(
    "outer",
    [
        {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"},
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"},
    ],
)
def test_outranks_what_started_horovodrun(outer):
    assert (plan(outer).cluster, plan(outer).world_size) == ("horovodrun", 4)


def test_other_strategies_get_an_address_and_a_port_of_the_job():
    layout = plan(strategy="ddp").layout

    assert layout.address == "driver"
    assert layout.port not in (41234, plan({"HOROVOD_GLOO_RENDEZVOUS_PORT": "41235"}, strategy="ddp").layout.port)
    chosen = plan({"MASTER_ADDR": "first", "MASTER_PORT": "29500"}, strategy="ddp").layout
    assert (chosen.address, chosen.port) == ("first", 29500)


def test_a_rank_without_peers_on_other_nodes_accepts_the_true_node_count():
    env = {"HOROVOD_RANK": "3", "HOROVOD_CROSS_RANK": "0", "HOROVOD_CROSS_SIZE": "1"}  # of hosts with 1, 1 and 2 slots

    assert plan(env, num_nodes=3).world_size == 4


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ({}, {"devices": 1}, "devices=1, but horovodrun started 2 processes on this node"),
        ({"HOROVOD_LOCAL_RANK": "0"}, {"num_nodes": 3}, "num_nodes=3, but horovodrun started processes on 2"),
        ({"HOROVOD_RANK": "three"}, {}, "HOROVOD_RANK='three' is not a whole number"),
        ({"HOROVOD_RANK": "4"}, {}, "HOROVOD_RANK=4 contradicts HOROVOD_SIZE=4"),
        ({"HOROVOD_LOCAL_SIZE": "5"}, {}, "HOROVOD_LOCAL_SIZE=5 is above HOROVOD_SIZE=4"),
        ({"HOROVOD_SIZE": ""}, {}, "HOROVOD_SIZE is not set"),
        ({"HOROVOD_ELASTIC": "1"}, {}, "HOROVOD_ELASTIC=1"),
    ],
)
def test_contradictions_are_named(env, flags, message):
    with pytest.raises(ConfigurationError, match=message):
        plan(env, **flags)


def test_a_missing_horovod_names_the_build_command():
    with pytest.raises(ConfigurationError, match=r"Run: python -m rankwise\.strategies\.horovod\.build"):
        plan(machine=Machine(devices={}, version_of=lambda name: None))


# The last of three ranks that horovodrun started through Open MPI, on hosts with one slot and two.
OVER_MPI = {
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_SIZE": "3",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "OMPI_MCA_orte_num_nodes": "2",
    "OMPI_MCA_orte_hnp_uri": "12345.0;tcp://10.0.0.1,172.17.0.1:41234",
    "OMPI_MCA_orte_tag_output": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib",
}


def test_is_known_by_the_options_that_it_gives_to_open_mpi(monkeypatch):
    monkeypatch.setattr("rankwise.clusters.horovodrun.find_spec", lambda name: True)

    found = resolve(Flags(num_nodes=2), OVER_MPI, MACHINE)

    assert (found.strategy, found.cluster, found.layout.address) == ("horovod", "horovodrun", "10.0.0.1")
    assert found.layout.topology == Topology(rank=2, world_size=3, local_rank=1, local_size=2, node_rank=1, num_nodes=2)


@pytest.mark.parametrize(("installed", "env"), [(None, {}), (True, {"OMPI_MCA_orte_tag_output": "0"})])
def test_any_other_mpirun_is_not_horovodrun(installed, env, monkeypatch):
    monkeypatch.setattr("rankwise.clusters.horovodrun.find_spec", lambda name: installed)
    one_node = {"OMPI_COMM_WORLD_LOCAL_RANK": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}

    found = resolve(Flags(), OVER_MPI | one_node | env, MACHINE)

    assert (found.strategy, found.cluster) == ("ddp", "mpi")


def test_can_be_named_under_mpich():
    env = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}

    assert resolve(Flags(cluster="horovodrun"), env, MACHINE).layout.topology == plan().layout.topology
