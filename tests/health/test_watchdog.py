import ctypes
import os
import re
import signal
import socket
import sys
import threading
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.health.diagnosis import Limits
from rankwise.health.hub import Hub
from rankwise.health.probe import Status
from rankwise.health.wire import Wire
from tests.health import faulty
from tests.health.jobs import in_processes, like_torchrun
from tests.launchers.survivors import assert_all_end, eventually, noted_pids
from tests.tasks import Line


def launch(function, *args, strategy="ddp", devices=2, **options):
    options = {"timeout": 60, "report_after": 1} | options
    return rankwise.connect(strategy=strategy, devices=devices, launcher="spawn", **options).launch(function, *args)


def set_up(strategy):
    return strategy.setup(lambda: torch.nn.Linear(8, 8), lambda net: torch.optim.SGD(net.parameters(), 0.1))


def wait_until_reported(strategy, waiting_in):
    model, _ = set_up(strategy)
    strategy.barrier()
    with open("report", "a") as sys.stderr:
        if strategy.rank == 1:
            eventually(lambda: "in wait_until_reported" in Path("report").read_text())
        if waiting_in == "a call of the user's":
            dist.all_reduce(torch.ones(1))
        elif waiting_in == "a handle":
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        else:
            model(torch.ones(8))
        strategy.barrier()
    sys.stderr = sys.__stderr__
    return "went on"


@pytest.mark.parametrize(
    ("strategy", "waiting_in", "line"),
    [
        ("ddp", "a call of the user's", r"in torch\.distributed\.all_reduce at .*dist\.all_reduce"),
        ("ddp", "a handle", r"at .*async_op=True"),
        ("fsdp", "forward", r".*model\(torch\.ones"),
    ],
)
def test_a_slow_rank_is_only_reported(strategy, waiting_in, line):
    assert launch(wait_until_reported, waiting_in, strategy=strategy, devices=3) == "went on"
    report = Path("report").read_text()
    assert re.search(r"waited \d+ s for rank 1", report)
    assert re.search(rf"rank [02]: waits {line}", report)
    assert "Stack of rank 1" in report


def all_pause(strategy):
    faulty.impatiently(strategy, lambda: time.sleep(3), report_after=2)


def one_works_on_alone(strategy):
    faulty.impatiently(strategy, lambda: time.sleep(3 * strategy.rank), report_after=2)


@pytest.mark.parametrize("function", [all_pause, one_works_on_alone])
def test_a_long_pause_in_which_nobody_waits_is_no_fault(function, capfd):
    launch(function, report_after=60)
    assert "waited" not in capfd.readouterr().err


def barrier_against_gradients(strategy, whose):
    model, optimizer = set_up(strategy)
    if strategy.rank == 0:
        (strategy if whose == "ours" else dist).barrier()
    faulty.train_step(strategy, model, optimizer)


@pytest.mark.parametrize("shared_memory", [True, False], ids=["shared_memory", "gloo"])
@pytest.mark.parametrize("whose", ["ours", "torch's"])
def test_a_barrier_against_a_gradient_reduction_names_both_lines(whose, shared_memory):
    with pytest.raises(rankwise.RankFailedError, match="entered different collectives") as raised:
        launch(barrier_against_gradients, whose, shared_memory=shared_memory)
    assert re.search(r"rank 0: \S*barrier at \S+ in barrier_against_gradients", str(raised.value))
    assert re.search(r"rank 1: gradient reduction at \S+ in train_step: strategy\.backward", str(raised.value))


class SavesAlone(Line):
    def training_step(self, batch, index):
        if index == 1 and self.trainer.is_global_zero:
            self.trainer.save_checkpoint("alone.ckpt")
        return self(batch)


def read_a_null_pointer():
    ctypes.string_at(0)


def crash_in_a_thread(strategy):
    if strategy.rank == 1:
        threading.Thread(target=read_a_null_pointer).start()
    strategy.barrier()
    time.sleep(60)


def test_a_crash_shows_the_stack_of_the_thread_that_crashed(capfd):
    with pytest.raises(rankwise.RankFailedError, match="rank 1 was killed by SIGSEGV"):
        launch(crash_in_a_thread)
    assert "in read_a_null_pointer" in capfd.readouterr().err


def test_a_checkpoint_saved_by_one_rank_names_the_line():
    trainer = rankwise.Trainer(strategy="ddp_spawn", devices=2, max_epochs=1, logger=False, timeout=60, report_after=1)
    with pytest.raises(rankwise.RankwiseError, match="entered different collectives") as raised:
        trainer.fit(SavesAlone(), torch.utils.data.DataLoader(torch.ones(8, 2)))
    assert re.search(r'rank 0: .*self\.trainer\.save_checkpoint\("alone\.ckpt"\)', str(raised.value))
    assert re.search(r"rank 1: .*trainer\.fit\(SavesAlone", str(raised.value))


class Downloads(lightning.LightningModule):
    def __init__(self, download):
        super().__init__()
        self.download = download

    def prepare_data(self):
        self.download()

    def test_step(self, batch):
        pass


def prepare(strategy, download):
    Path(f"{os.getpid()}.pid").touch()
    trainer = rankwise.Trainer(strategy="ddp", devices=2, logger=False, timeout=3, report_after=0.5)
    strategy.barrier()
    with open("report", "a") as sys.stderr:
        trainer.test(Downloads(download), torch.utils.data.DataLoader(torch.ones(2, 1)), verbose=False)
    sys.stderr = sys.__stderr__


def outlast_the_timeout():
    eventually(lambda: re.search(r"waited ([4-9]|\d\d+) s", Path("report").read_text()))


def test_prepare_data_may_outlast_the_timeout_as_in_lightning():
    launch(prepare, outlast_the_timeout)
    report = Path("report").read_text()
    assert "rank 1: waits in the barrier after prepare_data" in report
    assert "sets this no limit" in report


def test_a_rank_that_is_stopped_in_prepare_data_ends_the_job():
    with pytest.raises(rankwise.RankFailedError, match="timed out: rank 1 waited 3 s for rank 0"):
        launch(prepare, stop_for_good)
    assert_all_end(noted_pids())


def save_on_exception(strategy):
    try:
        if strategy.rank == 1:
            raise ValueError("bad batch")
    except ValueError:
        strategy.save("rescue.ckpt", step=1)
    strategy.barrier()


def test_a_rescue_that_needs_all_ranks_does_not_bury_the_first_cause():
    with pytest.raises(rankwise.RankwiseError) as raised:
        launch(save_on_exception)
    assert "while handling ValueError('bad batch')" in str(raised.value).rpartition("The job ended because")[2]


def return_early(strategy, culprit):
    if strategy.rank != culprit:
        strategy.reduce(1)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_returns_while_another_waits_is_named(culprit):
    expected = rf"rank {culprit} had finished while rank {1 - culprit} waited in reduce at .*strategy\.reduce\(1\)"
    with pytest.raises(rankwise.RankFailedError, match=expected):
        launch(return_early, culprit)


def outwait_gloo(strategy):
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=1.9))
    faulty.impatiently(strategy, faulty.nap if strategy.rank == 1 else lambda: dist.barrier(group))


def test_the_transports_own_timeout_gives_the_same_report():
    with pytest.raises(rankwise.RankFailedError, match=r"(?s)in nap.*timed out: rank 0 waited 2 s for rank 1"):
        launch(outwait_gloo)


def run_rank(function, args, options):
    return rankwise.connect(strategy="ddp", **{"timeout": 60} | options).launch(function, *args)


def stop_one(strategy, culprit):
    Path(f"{os.getpid()}.pid").touch()
    faulty.impatiently(strategy, strategy.barrier if strategy.rank != culprit else stop_for_good)


def stop_for_good():
    os.kill(os.getpid(), signal.SIGSTOP)
    faulty.nap()


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_stopped_rank_ends_though_it_is_alone_on_its_node(culprit):
    for error in in_processes(like_torchrun(3, per_node=1), run_rank, stop_one, [culprit], {}):
        assert re.search(rf"timed out: .* waited 2 s for rank {culprit}", str(error))
    assert_all_end(noted_pids())


def test_a_rendezvous_that_does_not_fill_names_the_missing_ranks_and_the_address():
    environments = like_torchrun(4, [0, 2])
    address = f"127.0.0.1:{environments[0]['MASTER_PORT']}"
    error = in_processes(environments, run_rank, print, [], {"timeout": 4})[0]
    assert f"for rank 1 and rank 3 to join at {address}" in str(error)


def test_a_rank_that_cannot_find_rank_zero_says_where_it_looked(capfd):
    environments = like_torchrun(2, [1])
    address = f"127.0.0.1:{environments[0]['MASTER_PORT']}"
    (error,) = in_processes(environments, run_rank, print, [], {"timeout": 2, "report_after": 0.5})
    assert "rank 0" in str(error) and "timed out" in str(error) and address in str(error)
    assert f"rank 0: missing, and has not joined; awaited at {address}" in capfd.readouterr().err


@pytest.fixture
def hub_for():
    wires = []

    def start(world_size):
        limits = Limits(timeout=600, report_after=600, world_size=world_size)
        hub = Hub(socket.create_server(("127.0.0.1", 0), backlog=world_size), limits, "here")
        ranks = [Wire(socket.create_connection(("127.0.0.1", hub.port))) for _ in range(world_size)]
        for rank, wire in enumerate(ranks):
            wire.socket.settimeout(30)
            wire.send({"token": hub.token, "rank": rank})
        wires.append(ranks)
        return hub, ranks

    yield start
    for ranks in wires:
        ranks[0].send({"bye": True})
        for wire in ranks:
            wire.socket.close()


def bytes_received_in_a_failing_job(ranks):
    for _ in range(3):
        for wire in ranks:
            wire.send({"status": asdict(Status(blocked=1, stack="a stack"))})
    streams = [wire.socket.makefile("rb") for wire in ranks]
    total = sum(len(stream.readline()) for stream in streams for _ in range(3))
    ranks[-1].socket.shutdown(socket.SHUT_RDWR)
    verdicts = [stream.readline() for stream in streams[:-1]]
    assert all(f"rank {len(ranks) - 1} ended".encode() in verdict for verdict in verdicts)
    return total + sum(map(len, verdicts))


def test_traffic_grows_no_faster_than_the_number_of_ranks(hub_for):
    few, many = (bytes_received_in_a_failing_job(hub_for(size)[1]) / size for size in (16, 256))
    assert many < 1.15 * few


def test_a_shorter_timeout_is_not_held_against_a_wait_of_the_launch_before(hub_for):
    hub, ranks = hub_for(2)
    ranks[1].send({"status": asdict(Status())})
    ranks[0].send({"status": asdict(Status(blocked=100, still=100, operation="rendezvous"))})
    assert ranks[0].receive() == ranks[1].receive() == [{}]

    hub.limits = Limits(timeout=60, report_after=5, world_size=2)
    for _ in range(8):  # long enough for the hub to review the job
        time.sleep(0.2)
        ranks[1].send({"status": asdict(Status())})
        assert ranks[1].receive() == [{}]

    ranks[0].send({"status": asdict(Status(blocked=70, still=70, operation="barrier"))})
    assert "rank 0 waited" in ranks[1].receive()[0]["cause"]["summary"]


@pytest.mark.parametrize("noise", [b"GET / HTTP/1.0\n", b'{"token": "wrong", "rank": 0}\n', b"[1]\n", b"\xff\n"])
def test_a_stray_connection_is_dropped_and_harms_nothing(hub_for, noise):
    hub, ranks = hub_for(2)
    with socket.create_connection(("127.0.0.1", hub.port), timeout=30) as stray:
        stray.sendall(noise)
        assert stray.recv(1) == b""
    ranks[1].send({"status": asdict(Status())})
    assert ranks[1].receive() == [{}]
