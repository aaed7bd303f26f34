import re

import pytest

from rankwise.errors import ConfigurationError
from tests.clusters.plans import place, plan_for, recorded


def open_mpi(rank, size, local_rank, local_size, **more):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()} | more


def mpich(rank, size, local_rank, local_size, **more):
    return {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": local_rank, "MPI_LOCALNRANKS": local_size} | more


def pmi(rank, size, local_rank, local_size, **more):
    return {"PMI_RANK": rank, "PMI_SIZE": size, "PMI_LOCAL_RANK": local_rank, "PMI_LOCAL_SIZE": local_size} | more


every_launcher = pytest.mark.parametrize("launcher", [open_mpi, mpich, pmi])


@every_launcher
def test_one_node_needs_no_flags(launcher):
    plan = plan_for(launcher(2, 3, 2, 3))
    assert (plan.cluster, plan.strategy, plan.launcher, place(plan)) == ("mpi", "ddp", "external", (2, 3, 2, 3, 0, 1))
    assert plan.layout.address == "127.0.0.1"
    assert plan.layout.port == plan_for(launcher(0, 3, 0, 3)).layout.port is not None


@every_launcher
def test_several_nodes_need_an_address(launcher):
    with pytest.raises(ConfigurationError, match="2 nodes, but MASTER_ADDR is not set"):
        plan_for(launcher(3, 4, 1, 2))
    plan = plan_for(launcher(3, 4, 1, 2, MASTER_ADDR="head", MASTER_PORT=1234))
    assert (place(plan), plan.layout.address, plan.layout.port) == ((3, 4, 1, 2, 1, 2), "head", 1234)


@every_launcher
def test_one_process_a_node_starts_the_local_ranks(launcher):
    plan = plan_for(launcher(1, 2, 0, 1, MASTER_ADDR="head"), devices=3)
    assert (plan.launcher, place(plan)) == ("subprocess", (3, 6, 0, 3, 1, 2))


def test_two_runs_get_different_ports():
    first, second = (plan_for(open_mpi(0, 2, 0, 2, PMIX_NAMESPACE=job)).layout.port for job in (3155755009, 3156017153))
    assert first != second


@pytest.mark.parametrize("launcher", [open_mpi, mpich])
def test_mpirun_inside_an_allocation_wins_and_finds_rank_zero(launcher):
    beside_mpirun = plan_for(recorded("sbatch_N2_tpn2_nosrun") | launcher(0, 6, 0, 3))
    through_srun = plan_for(recorded("sbatch_N2_tpn2_srun.proc2") | launcher(5, 6, 2, 3))
    assert (through_srun.cluster, place(through_srun)) == ("mpi", (5, 6, 2, 3, 1, 2))
    assert through_srun.layout.address == beside_mpirun.layout.address == "node1"
    assert through_srun.layout.port == beside_mpirun.layout.port
    assert through_srun.layout.job_id == "slurm-2"


def test_the_pmi_variables_of_srun_are_not_mpirun():
    plan = plan_for(recorded("sbatch_N2_ntasks3_srun.proc2", PMI_RANK=2, PMI_SIZE=3, PMI_JOBID="4.0", PMIX_RANK=2))
    assert (plan.cluster, place(plan)) == ("slurm", (2, 3, 0, 1, 1, 2))


def test_unequal_nodes_need_the_node_rank():
    env = open_mpi(3, 5, 0, 2, MASTER_ADDR="head")
    with pytest.raises(ConfigurationError, match=r"equal blocks.*--npernode N, or set NODE_RANK"):
        plan_for(env)
    assert place(plan_for(env | {"NODE_RANK": 1}, num_nodes=2)) == (3, 5, 0, 2, 1, 2)


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        (open_mpi(0, 2, 0, 2), {"devices": 4}, "devices=4, but mpirun started 2 processes on this node"),
        (mpich(0, 2, 0, 2), {"devices": 4}, "launch with -ppn 4"),
        (open_mpi(0, 2, 0, 2), {"num_nodes": 2}, "num_nodes=2, but mpirun started processes on 1"),
        (open_mpi("one", 2, 0, 2), {}, "OMPI_COMM_WORLD_RANK='one'"),
        (open_mpi(2, 2, 0, 2), {}, "OMPI_COMM_WORLD_RANK=2 contradicts OMPI_COMM_WORLD_SIZE=2"),
        (mpich(0, 2, 2, 2), {}, "MPI_LOCALRANKID=2 contradicts MPI_LOCALNRANKS=2"),
        (mpich(0, 2, 0, 3), {}, "MPI_LOCALNRANKS=3 contradicts PMI_SIZE=2"),
        ({"PMI_RANK": 1, "PMI_SIZE": 2}, {}, "MPI_LOCALRANKID is not set"),
    ],
)
def test_contradictions_are_shown(env, flags, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        plan_for(env, **flags)
