"""Whole programs under the launcher that runs the script again. Each costs seconds, so each covers several things."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.launchers.survivors import assert_all_end, eventually, noted_pids
from tests.processes import ROOT, run, run_script, write_script


def test_a_module_with_flags_that_changes_folder_and_arguments_then_starts_a_program():
    Path("pkg").mkdir()
    Path("data").mkdir()
    source = """
        import os, sys
        os.chdir("data")
        sys.argv[1] += "!"
        import json, subprocess, time
        import rankwise

        PROGRAM = "import rankwise; print(rankwise.connect(devices=1).launch(lambda s: (s.rank, s.world_size)))"

        def work(strategy):
            program = ""
            if strategy.rank == 1:
                program = subprocess.run([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True).stdout
            return strategy.gather_objects([os.getcwd(), sys.argv[1:], sys._xoptions, __package__, program.strip()])

        strategy = rankwise.connect(strategy="ddp", devices=2)
        seen = strategy.launch(work)
        if strategy.rank == 1:
            time.sleep(1)
            json.dump(seen, open("seen.json", "w"))
    """
    write_script(source, "pkg/train.py")
    run(sys.executable, "-X", "marker", "-um", "pkg.train", "a b; $HOME")
    common = [str(Path("data").resolve()), ["a b; $HOME!"], {"marker": True}, "pkg"]
    assert json.loads(Path("data/seen.json").read_text()) == [[*common, ""], [*common, "(0, 1)"]]


def test_code_from_a_shell_that_changes_folder_and_whose_sibling_fails_after_the_launch():
    source = """
        import os
        os.chdir("data")
        import rankwise
        strategy = rankwise.connect(strategy="ddp", devices=2)
        total = strategy.launch(lambda strategy: strategy.reduce(1, "sum"))
        if strategy.rank == 1:
            raise SystemExit(3)
        unflushed = open("total", "w")
        unflushed.write(str(total))
    """
    Path("data").mkdir()
    shell = ["bash", "-c", '"$0" -c "$1"; exit $?', sys.executable, textwrap.dedent(source)]
    finished = run(*shell, env={"_": "bash"}, check=False)
    assert finished.returncode == 1
    assert finished.stdout.endswith("The job ended because rank 1 exited with status 3.\n")
    assert Path("data/total").read_text() == "2"


def test_a_spawned_job_then_caught_errors_then_a_destroyed_group():
    source = """
        import pytest, torch.distributed as dist
        import rankwise

        def spawned(strategy):
            open("spawned", "a").write(str(strategy.rank))
            return strategy.reduce(1, "sum")

        def fail(strategy, ranks):
            if strategy.rank in ranks:
                raise MemoryError("too large a batch")
            strategy.barrier()

        def connect():
            return rankwise.connect(strategy="ddp", devices=2)

        if __name__ == "__main__":
            earlier = rankwise.connect(strategy="ddp_fork", devices=3).launch(spawned)
            assert connect().launch(lambda strategy: strategy.gather_objects(earlier)) == [3, 3]
            with pytest.raises(MemoryError):
                connect().launch(fail, (0, 1))
            assert connect().launch(lambda strategy: strategy.reduce(1, "sum")) == 2
            dist.destroy_process_group()
            assert connect().launch(lambda strategy: strategy.gather_objects(dist.get_rank())) == [0, 1]

            try:
                connect().launch(fail, (1,))
            except rankwise.RankFailedError as error:
                assert error.rank == 1 and "too large a batch" in str(error)
            with pytest.raises(rankwise.RankFailedError, match="cannot launch again"):
                connect().launch(spawned)
            open("alone", "w").write(str(rankwise.connect(devices=1).launch(lambda strategy: strategy.world_size)))
    """
    run_script(source)
    assert sorted(Path("spawned").read_text()) == ["0", "1", "2"]
    assert Path("alone").read_text() == "1"


def test_a_sibling_that_never_reaches_the_launch_ends_the_job():
    source = """
        import os
        if os.environ.get("RANK") != "1":
            import rankwise
            rankwise.connect(strategy="ddp", devices=2).launch(print)
    """
    finished = run_script(source, check=False)
    assert finished.returncode == 1
    assert finished.stdout.endswith("rank 1 exited with status 0. That was before it reached the launch.\n")


HYDRA_SCRIPT = """
    import json, os
    import hydra
    from hydra.core.hydra_config import HydraConfig
    import rankwise

    @hydra.main(version_base=None, config_path=".")
    def main(config):
        own = [HydraConfig.get().runtime.output_dir, os.getcwd(), config.rate, config.name]
        strategy = rankwise.connect(strategy="ddp", devices=2)
        for _ in range(2):
            seen = strategy.launch(lambda strategy: strategy.gather_objects(own))
        if strategy.is_rank_zero:
            json.dump(seen, open("seen.json", "w"))

    main()
"""


@pytest.mark.parametrize(
    ("program", "arguments", "rates"),
    [
        (["train.py"], ["rate=2"], [2]),
        (["train.py"], ["-m", "rate=2,3"], [2, 3]),
        (["-m", "rankwise", "run", "train.py"], ["rate=2"], [2]),
        (["-m", "rankwise", "run", "-m", "train"], ["-m", "rate=2,3"], [2, 3]),
    ],
    ids=["run", "multirun", "rankwise run", "rankwise run -m, multirun"],
)
def test_hydra_gives_every_rank_the_same_folder_and_overrides(program, arguments, rates):
    Path("it's here").mkdir()
    os.chdir("it's here")
    Path("config.yaml").write_text("rate: 1\n")
    write_script(HYDRA_SCRIPT)
    run(sys.executable, *program, "-cn", "config", *arguments, "+name='a, b'", "hydra.job.chdir=true")
    folders = sorted(log.parent.resolve() for log in Path().rglob("train.log"))
    assert len(folders) == len(rates)
    for folder, rate in zip(folders, rates, strict=True):
        assert json.loads((folder / "seen.json").read_text()) == [[str(folder), str(folder), rate, "a, b"]] * 2


@pytest.fixture
def start():
    """Starts a script in a session of its own, as a terminal would."""
    processes = []

    def start_script(source, *arguments):
        with open("output", "w") as output:
            process = psutil.Popen(
                [sys.executable, write_script(source), *arguments],
                env=os.environ | {"PYTHONPATH": str(ROOT)},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        processes.append(process)
        return process

    yield start_script
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def has_a_running_python(process):
    with suppress(psutil.Error):  # imports start short programs of their own
        return any(child.exe() == process.exe() and sum(child.cpu_times()[:2]) > 0 for child in process.children())


WAITING_SCRIPT = """
    import os, sys, time
    if os.environ.get("RANK") == "1" and "importing" in sys.argv:
        while time.process_time() < 0.1:
            pass
        time.sleep(600)
    import signal, torch
    import rankwise
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def wait_for_ever(strategy):
        open(f"{os.getpid()}.pid", "w")
        torch.distributed.recv(torch.zeros(1), src=1 - strategy.rank)

    if __name__ == "__main__":
        rankwise.connect(strategy="ddp", devices=2, launcher=sys.argv[1]).launch(wait_for_ever)
"""


@pytest.mark.parametrize(
    ("launcher", "moment"), [("subprocess", "importing"), ("spawn", "importing"), ("spawn", "working")]
)
def test_no_process_outlives_a_launcher_that_is_killed(launcher, moment, start):
    process = start(WAITING_SCRIPT, launcher, moment)
    eventually(lambda: has_a_running_python(process) if moment == "importing" else len(noted_pids()) == 2)
    eventually(lambda: process.status() == psutil.STATUS_SLEEPING)
    descendants = process.children(recursive=True)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):  # a short program that an import started
            descendant.suspend()  # so that none can end by itself
    process.kill()
    assert_all_end([descendant.pid for descendant in descendants])


@pytest.mark.parametrize("launcher", ["subprocess", "fork"])
def test_ctrl_c_ends_ranks_that_are_all_inside_collectives(launcher, start):
    process = start(WAITING_SCRIPT, launcher)
    eventually(lambda: len(noted_pids()) == 2)
    eventually(lambda: all(psutil.Process(pid).status() == psutil.STATUS_SLEEPING for pid in noted_pids()))
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(15) != 0
    assert_all_end(noted_pids())
    assert "nterrupt" in Path("output").read_text().splitlines()[-1]


def test_a_leader_that_holds_the_gil_is_ended_by_its_sibling():
    source = """
        import ctypes
        import rankwise
        from tests.health.faulty import impatiently

        def work(strategy):
            impatiently(strategy, strategy.barrier if strategy.rank else lambda: ctypes.PyDLL(None).sleep(600))

        rankwise.connect(strategy="ddp", devices=2).launch(work)
    """
    finished = run_script(source, check=False)
    assert finished.returncode == -signal.SIGKILL
    assert "timed out: rank 1 waited 2 s for rank 0" in finished.stdout.splitlines()[-1]


def test_python_does_not_shut_down_under_a_gloo_thread_that_is_still_busy():
    source = """
        import hashlib, os, threading
        import torch, torch.distributed as dist
        import rankwise

        def linger(future):  # on gloo's thread, which leaves the GIL and needs it again, as it does to free a tensor
            begun.set()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 300_000)
            os.write(1, b"The thread got to its end.")

        begun = threading.Event()
        strategy = rankwise.connect(strategy="ddp", devices=2)
        strategy.launch(rankwise.Strategy.barrier)
        if strategy.rank == 0:
            dist.recv(torch.ones(1), 1)
            dist.all_reduce(torch.ones(1))
        else:
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(linger)
            dist.send(torch.ones(1), 0)
            begun.wait()
    """
    assert "The thread got to its end." in run_script(source).stdout
