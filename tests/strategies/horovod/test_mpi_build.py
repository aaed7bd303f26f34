"""A Horovod that was built with MPI, and a real Open MPI: make test-horovod ARGS=--mpi."""

import os
import sys
from pathlib import Path

import pytest

from tests.loopback import on_loopback
from tests.processes import run
from tests.strategies.horovod.test_launching import expected, reports, script

pytestmark = pytest.mark.horovod

# The second host is this machine under another name.
SSH = """#!/bin/sh
while true; do
    case $1 in -o) shift 2 ;; -* | 127.0.0.2) shift ;; *) break ;; esac
done
exec unshare --uts sh -c 'hostname second; eval "$*"' sh "$@"
"""
CONTROLLER = """
    import horovod.torch as hvd
    print(f"over MPI: {hvd.mpi_enabled()}")
"""


@pytest.fixture(autouse=True)
def built_with_mpi():
    import horovod.torch as hvd

    if not hvd.mpi_built():
        pytest.skip("this Horovod has no MPI: make test-horovod ARGS=--mpi")
    os.environ.update(OMPI_MCA_oob_tcp_if_include="lo", OMPI_MCA_mpi_yield_when_idle="1")


def horovodrun(*arguments, **options):
    return run(*on_loopback(sys.executable, "-m", "horovod.runner.launch", *arguments), **options)


@pytest.mark.parametrize("env", [{}, {"HOROVOD_CONTROLLER": "mpi"}], ids=["gloo", "mpi"])
def test_one_rank_runs_twice(env):
    main = "\n    report(strategy='horovod', devices=1)" * 2

    run(*on_loopback(sys.executable, script(main)), env=env)

    assert reports() == 2 * [expected(["horovod", "local", "in_process"], [0])]


def test_plain_horovodrun_chooses_horovod_on_two_unequal_hosts():
    ssh = Path("bin/ssh")
    ssh.parent.mkdir()
    ssh.write_text(SSH)
    ssh.chmod(0o700)
    options = ["-np", 3, "-H", "localhost:1,127.0.0.2:2", "--network-interfaces", "lo", "--disable-cache"]
    env = {"PATH": f"{ssh.parent.resolve()}{os.pathsep}{os.environ['PATH']}"}

    finished = horovodrun(*options, sys.executable, script("\n    report(); report()" + CONTROLLER), env=env)

    assert reports() == 2 * [expected(["horovod", "horovodrun", "external"], [0, 1, 1])]
    assert finished.stdout.count("over MPI: True") == 3


def test_another_strategy_runs_under_plain_horovodrun():
    horovodrun("-np", 2, sys.executable, script("\n    report(strategy='ddp')"))

    assert reports() == [[rank | {"horovod": None} for rank in expected(["ddp", "horovodrun", "external"], [0, 0])]]


@pytest.mark.parametrize("env", [{}, {"HOROVOD_CONTROLLER": "mpi"}], ids=["gloo", "mpi"])
def test_mpirun_uses_the_controller_that_is_asked_for(env):
    main = script("\n    report(strategy='horovod')" + CONTROLLER)

    finished = run(
        *on_loopback(
            "mpirun", "--allow-run-as-root", "-H", "localhost:2", "-np", 2, "--bind-to", "none", sys.executable, main
        ),
        env=env,
    )

    assert reports() == [expected(["horovod", "mpi", "external"], [0, 0])]
    assert finished.stdout.count(f"over MPI: {bool(env)}") == 2


def test_a_failing_rank_ends_the_job_with_its_error():
    main = """
    def fail_on_rank_one(strategy):
        if strategy.rank == 1:
            raise ValueError("a bad batch")
        train(strategy)

    rankwise.connect(accelerator="cpu", timeout=600).launch(fail_on_rank_one)
    """
    finished = horovodrun("-np", 2, sys.executable, script(main), check=False)

    assert finished.returncode != 0
    assert "ValueError: a bad batch" in finished.stdout
