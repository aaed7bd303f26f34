"""Plans for environments that a real SLURM gave."""

import os
import pty
import re
import subprocess

import pytest

from rankwise.clusters.membership import Membership
from rankwise.clusters.slurm import requeue_id
from rankwise.errors import ConfigurationError
from tests.clusters.plans import RECORDED, place, plan_for, recorded

ALONE = (0, 1, 0, 1, 0, 1)
TWO_BY_TWO = [(0, 4, 0, 2, 0, 2), (1, 4, 1, 2, 0, 2), (2, 4, 0, 2, 1, 2), (3, 4, 1, 2, 1, 2)]


def processes(job, places):
    return {f"{job}.proc{rank}": where for rank, where in enumerate(places)}


STEPS = {
    **processes("salloc_srun", TWO_BY_TWO),
    **processes("sbatch_N2_tpn2_srun", TWO_BY_TWO),
    **processes("srun_direct_N2_tpn2", TWO_BY_TWO),
    **processes("sbatch_N2_ntasks3_srun", [(0, 3, 0, 2, 0, 2), (1, 3, 1, 2, 0, 2), (2, 3, 0, 1, 1, 2)]),
    **processes("sbatch_ntasks4_srun", [(rank, 4, rank, 4, 0, 1) for rank in range(4)]),
    **processes("sbatch_tpn2_srun", [(0, 2, 0, 2, 0, 1), (1, 2, 1, 2, 0, 1)]),
}
TORCHRUN = {f"srun_torchrun.proc{rank // 2}.rank{rank}": where for rank, where in enumerate(TWO_BY_TWO)}
ONE_PROCESS = [
    "array_srun.proc0.task0",
    "array_srun.proc0.task1",
    "requeued_srun.proc0",
    "sbatch_N2_tpn2_srun_N1n1.proc0",
    "sbatch_ntasks4_nosrun",
    "sbatch_plain_nosrun",
    "sbatch_plain_srun.proc0",
    "sbatch_tpn2_nosrun",
    "srun_pty_bash.proc0",
    "srun_pty_bash_named_tpn2.proc0",
    "srun_pty_binbash.proc0",
    "srun_pty_sh.proc0",
]
SEVERAL_NODES_WITHOUT_SRUN = ["salloc_shell", "sbatch_N2_tpn2_nosrun"]
ONE_TASK_A_NODE = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_PROCID": 1}


def test_every_recording_has_an_expectation():
    expected = {*STEPS, *TORCHRUN, *ONE_PROCESS, *SEVERAL_NODES_WITHOUT_SRUN}
    assert expected == {path.stem for path in RECORDED.iterdir()}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_needs_no_flags(name):
    plan = plan_for(recorded(name))
    assert (plan.cluster, plan.strategy, plan.launcher, place(plan)) == ("slurm", "ddp", "external", STEPS[name])
    assert plan.layout.address == ("node1" if plan.num_nodes > 1 else "127.0.0.1")
    assert plan.layout.port == plan_for(recorded(f"{name[:-1]}0")).layout.port is not None


@pytest.mark.parametrize("name", TORCHRUN)
def test_torchrun_inside_srun_wins(name):
    plan = plan_for(recorded(name))
    assert (plan.cluster, plan.launcher, place(plan)) == ("torchelastic", "external", TORCHRUN[name])
    assert (plan.layout.port, plan.layout.job_id) == (39095, "slurm-8")


@pytest.mark.parametrize("name", ONE_PROCESS)
def test_one_process_runs_alone_or_starts_the_ranks_that_it_asks_for(name):
    alone, several = plan_for(recorded(name)), plan_for(recorded(name), devices=3)
    assert (alone.cluster, alone.strategy, place(alone)) == ("slurm", "single_device", ALONE)
    assert (several.launcher, place(several), several.layout.port) == ("subprocess", (0, 3, 0, 3, 0, 1), None)
    assert plan_for(recorded(name), gpus=4).devices == (0, 1, 2, 3)
    with pytest.raises(ConfigurationError, match=r"num_nodes=2, but .*NUM_NODES=1.*--nodes=2"):
        plan_for(recorded(name), num_nodes=2)


@pytest.mark.parametrize("name", SEVERAL_NODES_WITHOUT_SRUN)
@pytest.mark.parametrize("flags", [{}, {"devices": 2, "num_nodes": 2}])
def test_several_nodes_need_srun(name, flags):
    with pytest.raises(ConfigurationError, match=r"SLURM_JOB_NUM_NODES=2.*`srun python train\.py`"):
        plan_for(recorded(name), **flags)


def test_the_interactive_step_of_salloc_is_a_shell():
    env = recorded("sbatch_tpn2_srun.proc0", SLURM_STEP_ID=4294967290)
    assert plan_for(env, devices=2).launcher == "subprocess"


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="reads the task's standard input from /proc")
def test_a_step_started_from_a_pty_shell_is_a_step():
    def ranks_if_the_task_reads(stdin):
        with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
            try:
                return plan_for(recorded("srun_pty_bash_named_tpn2.proc0", SLURM_TASK_PID=task.pid)).world_size
            finally:
                task.kill()

    outer, inner = pty.openpty()
    with open(outer, "rb"), open(inner, "rb") as terminal:
        assert (ranks_if_the_task_reads(terminal), ranks_if_the_task_reads(subprocess.PIPE)) == (1, 2)


def test_one_task_a_node_starts_the_local_ranks():
    env = recorded("sbatch_N2_tpn2_srun.proc2", **ONE_TASK_A_NODE)
    several, one = plan_for(env, devices=4, num_nodes=2), plan_for(env)
    assert (several.launcher, place(several), several.layout.address) == ("subprocess", (4, 8, 0, 4, 1, 2), "node1")
    assert (one.launcher, place(one)) == ("external", (1, 2, 0, 1, 1, 2))
    assert several.layout.port == one.layout.port is not None


def test_a_rank_that_we_started_keeps_its_place_and_its_job():
    env = recorded("requeued_srun.proc0")
    first = plan_for(env, devices=2).layout
    again = plan_for(env | Membership("slurm", first).variables(), devices=2)
    assert (again.cluster, again.layout) == ("slurm", first)
    assert (first.job_id, first.requeues) == ("slurm-18", 1)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        (
            "salloc_srun.proc3",
            {"devices": 4},
            "devices=4, but srun started 2 tasks a node (SLURM_STEP_TASKS_PER_NODE=2(x2))",
        ),
        ("salloc_srun.proc3", {"devices": 1}, "--ntasks-per-node=1"),
        ("salloc_srun.proc3", {"num_nodes": 3}, "num_nodes=3, but srun started tasks on 2"),
        ("salloc_srun.proc3", {"strategy": "single_device"}, "this job has"),
        # Both nodes refuse, also the one whose own count fits.
        ("sbatch_N2_ntasks3_srun.proc0", {"devices": 2}, "1 to 2 tasks a node"),
        ("sbatch_N2_ntasks3_srun.proc2", {"devices": 2}, "1 to 2 tasks a node"),
    ],
)
def test_flags_that_contradict_the_step_are_refused(name, flags, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        plan_for(recorded(name), **flags)


def test_flags_that_agree_with_the_step_change_nothing():
    env = recorded("salloc_srun.proc3")
    assert plan_for(env, devices=2, num_nodes=2).layout == plan_for(env).layout


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SLURM_PROCID", "4"),
        ("SLURM_PROCID", "-1"),
        ("SLURM_LOCALID", "2"),
        ("SLURM_NODEID", "2"),
        ("SLURM_JOB_ID", "9; true"),
        ("SLURM_STEP_ID", "first"),
        ("SLURM_STEP_NUM_TASKS", "5"),
        ("SLURM_STEP_NUM_NODES", "3"),
        ("SLURM_STEP_NODELIST", "node[1-"),
        ("SLURM_STEP_NODELIST", "node[1-3]"),
        ("SLURM_STEP_TASKS_PER_NODE", "2(x"),
        ("SLURM_STEP_TASKS_PER_NODE", "4"),
        ("SLURM_RESTART_COUNT", "once"),
        ("MASTER_PORT", "70000"),
    ],
)
def test_a_bad_variable_is_named_with_its_value(name, value):
    with pytest.raises(ConfigurationError, match=f"{name}='?{re.escape(value)}"):
        plan_for(recorded("salloc_srun.proc3", **{name: value}))


def test_a_missing_variable_is_named():
    with pytest.raises(ConfigurationError, match="SLURM_STEP_NODELIST is not set"):
        plan_for(recorded("salloc_srun.proc3", SLURM_STEP_NODELIST=None))
    with pytest.raises(ConfigurationError, match="SLURM_JOB_ID is not set"):
        plan_for({}, cluster="slurm")


def test_rank_zero_must_be_where_the_others_look():
    env = recorded("salloc_srun.proc2", SLURM_PROCID=0)
    with pytest.raises(ConfigurationError, match="Set MASTER_ADDR=node2"):
        plan_for(env)
    assert plan_for(env | {"MASTER_ADDR": "node2"}).layout.address == "node2"


def test_the_users_address_and_port_win():
    layout = plan_for(recorded("salloc_srun.proc3", MASTER_ADDR="node1-ib", MASTER_PORT=1234)).layout
    assert (layout.address, layout.port) == ("node1-ib", 1234)


def test_ports_differ_between_neighbouring_jobs_and_steps():
    ports = [
        plan_for(recorded("salloc_srun.proc0", SLURM_JOB_ID=job, SLURM_STEP_ID=step)).layout.port
        for job in range(9_999_980, 10_000_020)
        for step in range(8)
    ]
    assert len(set(ports)) == len(ports)
    assert 1024 < min(ports) <= max(ports) < 32768


def test_array_tasks_are_jobs_of_their_own():
    tasks = [recorded(f"array_srun.proc0.task{task}") for task in (0, 1)]
    assert [requeue_id(env) for env in tasks] == ["7_0", "7_1"]
    two_tasks = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2}
    first, second = (plan_for(env | two_tasks).layout for env in tasks)
    assert first.job_id != second.job_id
    assert first.port != second.port


def test_a_step_on_4096_nodes():
    env = recorded(
        "salloc_srun.proc3",
        SLURM_STEP_NODELIST="rack[01-64]n[01-64]",
        SLURM_STEP_NUM_NODES=4096,
        SLURM_STEP_NUM_TASKS=32768,
        SLURM_STEP_TASKS_PER_NODE="8(x4096)",
        SLURM_NODEID=4095,
        SLURM_PROCID=32761,
    )
    plan = plan_for(env)
    assert (place(plan), plan.layout.address) == ((32761, 32768, 1, 8, 4095, 4096), "rack01n01")


@pytest.mark.parametrize(
    "evidence",
    [
        {"SLURM_GPUS_PER_TASK": "1"},
        {"SLURM_GPU_BIND": "single:1"},
        {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1"},
        {"SLURM_GPUS_ON_NODE": "4"},
    ],
)
def test_gpus_bound_to_tasks_or_visible_to_all(evidence):
    env = recorded("sbatch_ntasks4_srun.proc2", **evidence)
    assert plan_for(env, gpus=1).devices == (0, 0, 0, 0)
    assert plan_for(env, gpus=4).devices == (0, 1, 2, 3)


@pytest.mark.parametrize("evidence", [{}, {"SLURM_GPUS_ON_NODE": "1"}, {"SLURM_GPU_BIND": "none"}])
def test_four_tasks_do_not_share_one_gpu(evidence):
    with pytest.raises(ConfigurationError, match="4 ranks on this node, but this process sees 1 cuda"):
        plan_for(recorded("sbatch_ntasks4_srun.proc2", **evidence), gpus=1)


def test_tasks_that_see_the_gpus_of_their_socket_spread_over_them():
    step = {
        "JOB_ID": 1,
        "STEP_ID": 0,
        "STEP_NODELIST": "a",
        "STEP_NUM_NODES": 1,
        "NODEID": 0,
        "PROCID": 0,
        "LOCALID": 0,
    }
    step |= {"STEP_TASKS_PER_NODE": 4, "STEP_NUM_TASKS": 4, "GPU_BIND": "verbose,closest"}
    assert plan_for({f"SLURM_{name}": value for name, value in step.items()}, gpus=2).devices == (0, 1, 0, 1)
