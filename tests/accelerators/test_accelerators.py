"""The CUDA tests fake the driver's entry points, since the hardware is absent; tests/gpu runs the real one."""

import os

import pytest
import torch

import rankwise
from rankwise.accelerators.cpu import usable_cores
from rankwise.connector import Flags, Machine, resolve


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("250000 100000", 3), ("5000 100000", 1), (None, 8)])
def test_usable_cores_follow_affinity_and_a_containers_quota(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    if quota:
        (tmp_path / "cpu.max").write_text(quota + "\n")

    assert usable_cores(tmp_path / "cpu.max") == cores


def threads_of_all(strategy):
    return strategy.gather_objects(torch.get_num_threads())


def test_ranks_take_their_share_of_the_cores(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    plan = resolve(Flags(strategy="ddp_spawn", devices=2), {}, Machine(devices={}, cores=6))

    assert rankwise.strategies.DDP().bind(plan).launch(threads_of_all) == [3, 3]


@pytest.fixture
def driver(monkeypatch):
    calls = []
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: calls.append((index, os.environ["CUDA_DEVICE_ORDER"])))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *args: calls.append(args))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "an old card")
    return calls


def launch_on_gpu(function, **flags):
    plan = resolve(Flags(devices=[2], **flags), {}, Machine(devices={"cuda": 4}))
    return rankwise.strategies.SingleDevice().bind(plan).launch(function)


def test_a_gpu_is_pinned_in_bus_order_and_limited_before_the_work_starts(driver):
    seen = launch_on_gpu(lambda strategy: (strategy.device, list(driver)), options={"gpu_memory_limit": 0.5})

    assert seen == (torch.device("cuda", 2), [(2, "PCI_BUS_ID"), (0.5, 2)])


def test_bfloat16_on_a_card_without_it_is_refused(driver):
    with pytest.raises(rankwise.ConfigurationError, match=r"an old card lacks.*16-mixed"):
        launch_on_gpu(pytest.fail, precision="bf16-mixed")
