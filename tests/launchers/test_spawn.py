import atexit
import contextlib
import gc
import gzip
import io
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import rankwise
from rankwise.checkpoints.failures import MissingCheckpointError
from rankwise.health.preemption import Preempted
from rankwise.launchers import fd_transfer
from tests.launchers.survivors import assert_all_end, eventually, noted_pids

BOTH = pytest.mark.parametrize("launcher", ["spawn", "fork"])


def launch(function, *args, launcher="spawn", devices=2, **options):
    return rankwise.connect(strategy="ddp", devices=devices, launcher=launcher, timeout=60, **options).launch(
        function, *args
    )


def settings(strategy):
    with pytest.raises(FutureWarning):
        warnings.warn("chosen by the caller", FutureWarning, stacklevel=1)
    found = {
        "variable": os.environ.get("A_LATE_VARIABLE"),
        "folder": os.getcwd(),
        "level": logging.getLogger("some.library").getEffectiveLevel(),
        "matmul": torch.get_float32_matmul_precision(),
        "dtype": torch.get_default_dtype(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "draws": (random.random(), torch.rand(1).item()),
    }
    return found if strategy is None else strategy.gather_objects(found)


@BOTH
@pytest.mark.filterwarnings("error:chosen by the caller")
def test_ranks_take_over_the_callers_settings_as_they_are_now(launcher, monkeypatch, caplog, request):
    launch(say, launcher=launcher)  # so that the server is older than the settings
    monkeypatch.setenv("A_LATE_VARIABLE", "set")
    os.mkdir("later")
    os.chdir("later")
    caplog.set_level(logging.DEBUG, "some")
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    request.addfinalizer(
        lambda: (torch.set_float32_matmul_precision("highest"), torch.set_default_dtype(torch.float32))
    )
    assert launch(settings, launcher=launcher) == [settings(None)] * 2


def say(strategy):
    print(f"out {strategy.rank}\n", end="")
    print(f"err é {strategy.rank}\n", end="", file=sys.stderr)


@BOTH
def test_output_goes_to_the_callers_current_streams(launcher):
    with (
        open("out.txt", "w") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        launch(say, launcher=launcher)
    assert sorted(Path("out.txt").read_text().splitlines()) == ["out 0", "out 1"]
    assert "err é 0" in err.getvalue() and "err é 1" in err.getvalue()


_left_open = []


def leave_things_open(strategy):
    Path(f"{os.getpid()}.pid").touch()
    loader = DataLoader(range(6), batch_size=3, num_workers=2, persistent_workers=True)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2], [3, 4, 5]]
    for worker in multiprocessing.active_children():
        Path(f"{worker.pid}.pid").touch()
    plain, packed = open(f"plain{strategy.rank}", "w"), gzip.open(f"packed{strategy.rank}", "wt")  # noqa: SIM115
    plain.write("text")
    packed.write("text")
    _left_open.extend([loader, plain, packed])
    atexit.register(Path(f"handler{strategy.rank}").touch)
    threading.Timer(0.2, Path(f"thread{strategy.rank}").touch).start()


@BOTH
def test_ranks_end_as_tidily_as_an_interpreter(launcher, request):
    callers_handler = atexit.register(Path("caller's handler").resolve().touch)
    request.addfinalizer(lambda: atexit.unregister(callers_handler))
    with open("shared", "w") as shared:
        shared.write("once")
        launch(leave_things_open, launcher=launcher)
    for rank in range(2):
        assert Path(f"plain{rank}").read_text() == "text"
        assert gzip.decompress(Path(f"packed{rank}").read_bytes()) == b"text"
        assert Path(f"handler{rank}").exists() and Path(f"thread{rank}").exists()
    assert Path("shared").read_text() == "once"
    assert not Path("caller's handler").exists()
    assert len(noted_pids()) == 6
    assert not any(map(psutil.pid_exists, noted_pids()))


def add_rank(strategy, weights):
    weights += strategy.rank + 1
    strategy.barrier()
    return weights


def test_ranks_work_on_copies():
    weights = torch.zeros(2)
    assert launch(add_rank, weights).tolist() == [1, 1]
    assert weights.tolist() == [0, 0]


def huge(strategy):
    result = torch.empty(2**31 + 8, dtype=torch.uint8)
    result[-1] = 7
    return result


@pytest.mark.skipif(psutil.virtual_memory().available < 6 * 2**30, reason="needs 6 GiB of free memory")
def test_a_result_of_over_two_gigabytes_comes_back():
    result = launch(huge, devices=1)
    assert (len(result), result[-1]) == (2**31 + 8, 7)


def fail_with(strategy, error):
    if strategy.rank == 1:
        raise error
    strategy.barrier()


@pytest.mark.parametrize("kind", [rankwise.ConfigurationError, rankwise.CheckpointError, MissingCheckpointError])
def test_our_own_errors_keep_their_type_and_carry_the_ranks_traceback(kind):
    with pytest.raises(kind) as raised:
        launch(fail_with, kind("as it was"))
    assert type(raised.value) is kind and str(raised.value) == "as it was"
    assert raised.value.__cause__.rank == 1
    assert "in fail_with" in str(raised.value.__cause__)


def test_an_exit_with_a_status_is_a_failure():
    with pytest.raises(rankwise.RankFailedError, match="rank 1 raised SystemExit: 3"):
        launch(fail_with, SystemExit(3))


def return_a_lambda(strategy):
    return lambda: None


def test_what_cannot_travel_is_named():
    with pytest.raises(rankwise.ConfigurationError, match=r"pickling failed.*top level"):
        launch(lambda strategy: None)
    with pytest.raises(rankwise.ConfigurationError, match="result goes back to the caller"):
        launch(return_a_lambda)


def multiply(strategy):
    torch.set_num_threads(2)
    return (torch.ones(2**22) * 2).sum().item()


@pytest.mark.timeout(60)
def test_a_fork_can_use_openmp_after_its_parent_has(request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    assert multiply(None) == launch(multiply, launcher="fork") == multiply(None) == 2**23


def test_a_fork_does_not_free_its_parents_group():
    """Freeing it joins threads that the fork lacks, which hangs whenever a new thread has taken over their stack."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parents = launch(lambda strategy: weakref.ref(strategy.collective), launcher="subprocess", devices=1)
    finally:
        torch.distributed.destroy_process_group()
    gc.collect()

    assert launch(lambda strategy: strategy.reduce(int(parents() is not None), "sum"), launcher="fork") == 2


def signal_caller_and_train(strategy, caller, number):
    Path(f"{os.getpid()}.pid").touch()
    strategy.barrier()
    if strategy.rank == 0:
        os.kill(caller, number)
    try:
        while not strategy.context.control.poll():
            time.sleep(0.01)
    finally:
        Path(f"left{strategy.rank}").touch()


@BOTH
@pytest.mark.parametrize(("number", "error"), [(signal.SIGTERM, Preempted), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_to_the_caller_reaches_its_ranks(launcher, number, error):
    before = signal.getsignal(number)
    with pytest.raises(error):
        launch(signal_caller_and_train, os.getpid(), number, launcher=launcher)
    assert Path("left0").exists() and Path("left1").exists()
    assert signal.getsignal(number) is before
    assert_all_end(noted_pids())


def server_pid(strategy):
    return os.getppid()


def test_one_server_serves_every_launch_and_ignores_the_jobs_signals():
    server = launch(server_pid)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.kill(server, number)
    assert launch(server_pid) == server != os.getpid()
    eventually(lambda: not psutil.Process(server).children())


@BOTH
def test_launches_leak_no_descriptors(launcher):
    launch(say, launcher=launcher)
    before = psutil.Process().num_fds()
    launch(say, launcher=launcher)
    with pytest.raises(rankwise.RankFailedError):
        launch(fail_with, ValueError(), launcher=launcher)
    assert psutil.Process().num_fds() <= before


def test_readers_of_one_parcel_do_not_disturb_each_other():
    with fd_transfer.scratch_file() as file:
        fd_transfer.pack({"weights": torch.arange(5)}, file.fileno())
        position = file.tell()
        assert fd_transfer.unpack(file.fileno())["weights"].tolist() == [0, 1, 2, 3, 4]
        assert file.tell() == position
