"""Real jobs on a real SLURM."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from rankwise.clusters.hostlist import expand_hosts
from tests.clusters.job import (
    EVERY_ROW,
    TWO_RANKS,
    assert_bit_equal,
    elsewhere,
    fit,
    noted,
    trained_rows,
    wait_until,
    weights,
)
from tests.clusters.test_hostlist import FORMS
from tests.processes import ROOT

pytestmark = pytest.mark.slurm


def assert_one_training_on_two_ranks():
    assert (len(noted("rows")), trained_rows()) == (2, EVERY_ROW)
    elsewhere(fit, **TWO_RANKS)
    assert_bit_equal(weights(), weights("unbroken"))


def test_sbatch_without_srun_starts_the_ranks(cluster):
    status, output = cluster.batch("--ntasks-per-node=2", command=cluster.training_line(devices=2))
    assert status == 0, output
    assert_one_training_on_two_ranks()


def test_sbatch_on_two_nodes_without_srun_says_so(cluster):
    status, output = cluster.batch("--nodes=2", command=cluster.training_line(num_nodes=2))
    assert status != 0
    assert "`srun python train.py`" in output


def test_one_task_with_two_devices_trains_on_all_the_data(cluster):
    cluster.run("srun", "--ntasks=1", *cluster.training(devices=2))
    assert_one_training_on_two_ranks()


def test_two_tasks_with_no_flags_are_one_training_also_if_named_interactive(cluster):
    cluster.run("salloc", "--job-name=interactive", "--nodes=2", "srun", *cluster.training())
    assert_one_training_on_two_ranks()


def test_a_pty_shell_runs_alone_and_its_steps_do_not(cluster):
    report = "import rankwise; plan = rankwise.connect().plan; print('ranks:', plan.world_size, plan.launcher)"
    python = shlex.join([sys.executable, "-c", report])
    shell = f'[ "$SLURM_PROCID" != 0 ] || {{ {python}; srun --overlap {python}; }}'
    output = cluster.run("script", "-qec", shlex.join(["srun", "--pty", "-n2", "bash", "-c", shell]), os.devnull).stdout
    assert (output.count("ranks: 1 in_process"), output.count("ranks: 2 external")) == (1, 2), output


def test_doctor_on_unequal_nodes(cluster):
    command = ["srun", "--nodes=2", "--ntasks=3", "--mpi=pmi2", sys.executable, "-m", "rankwise", "doctor"]
    output = cluster.run(*command).stdout
    assert "3 ranks on 2 nodes" in output
    assert "slurm" in output


def test_one_task_a_node_starts_each_nodes_ranks(cluster):
    output = cluster.run("srun", "--nodes=2", sys.executable, "-m", "rankwise", "doctor", "--devices=2").stdout
    assert "4 ranks on 2 nodes" in output


def test_signal_requeue_resume_is_bit_equal_and_a_new_job_starts_afresh(cluster):
    line = cluster.training_line(event={"what": "wait", "call": 3, "rank": 1}, workers=1)
    job = cluster.submit("--nodes=2", "--open-mode=append", f"--wrap=srun {line}")
    wait_until(Path("waiting").exists)
    cluster.run("scancel", "--signal=USR1", job)  # reaches every process, the loaders' workers too
    assert cluster.wait(job) == 0, cluster.output(job)
    assert cluster.output(job).count(f"Requeueing SLURM job {job}.") == 1
    assert "resumes from its own checkpoint" in cluster.output(job)
    assert trained_rows() == EVERY_ROW
    elsewhere(fit, workers=1, **TWO_RANKS)
    assert_bit_equal(weights(), weights("unbroken"))

    status, output = cluster.batch(command=f"srun {line}")
    assert status == 0, output
    assert trained_rows() == sorted(EVERY_ROW * 2)


@pytest.mark.parametrize("launcher", ["subprocess", "spawn"])
def test_sigterm_to_every_process_of_a_batch_script_saves(cluster, launcher):
    line = cluster.training_line(event={"what": "wait", "call": 3}, workers=1, devices=2, launcher=launcher)
    job = cluster.submit(f"--wrap=exec {line}")
    wait_until(Path("waiting").exists)
    cluster.run("scancel", "--full", "--signal=TERM", job)
    assert cluster.wait(job) == 143, cluster.output(job)
    assert "Traceback" not in cluster.output(job)
    assert [torch.load(path)["global_step"] for path in Path().glob("preempted-*")] == [3]


def test_a_stopped_rank_ends_the_job_and_is_named(cluster):
    stopping = cluster.training(event={"what": "SIGSTOP", "rank": 1}, timeout=8)
    ended = cluster.run("srun", "--nodes=2", *stopping, check=False)
    assert Path("SIGSTOP-3-1-on_train_batch_start.happened").exists(), ended.stdout
    assert ended.returncode != 0
    assert "rank 1" in ended.stdout


def test_the_example_requeues_an_array_task_and_resumes(cluster):
    example = ROOT / "examples" / "requeue.sbatch"
    (Path("examples")).symlink_to(example.parent)
    job = cluster.submit("--nodes=1", "--array=5", "--output=slurm-%A.out", example, "--epochs=1000000")
    wait_until(lambda: "epoch 1:" in cluster.output(job))
    cluster.run("scancel", "--signal=USR1", job)
    wait_until(lambda: "epoch" in cluster.output(job).partition("Restored all states")[2].partition("\n")[2])
    before, after = cluster.output(job).split("Restored all states")
    assert f"Requeueing SLURM job {job}_5." in before
    epochs = [int(epoch) for epoch in re.findall(r"^epoch (\d+):", before + after, re.MULTILINE)]
    assert epochs == list(range(len(epochs)))


@pytest.mark.parametrize("text", FORMS)
def test_host_lists_expand_as_scontrol_does(cluster, text):
    assert expand_hosts("LIST", text) == cluster.run("scontrol", "show", "hostnames", text).stdout.split()
