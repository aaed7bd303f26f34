"""The stand-in is as strict as it claims. On a real GPU, the same tests show that those are CUDA's rules."""

import gc
import multiprocessing
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import rankwise
from tests.gpu.measuring import host_synchronisations

pytestmark = [pytest.mark.gpu, pytest.mark.short]


def ones(device="cuda"):
    return torch.ones(4, device=device)


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=pytest.mark.cards(2))])
@pytest.mark.parametrize("mix", [torch.add, torch.dot, lambda *both: torch.cat(both)], ids=["add", "dot", "cat"])
def test_tensors_on_two_devices_do_not_mix(mix, other):
    with pytest.raises(RuntimeError, match="same device"):
        mix(ones("cuda:0"), ones(other))


def test_cpu_scalars_and_indices_do_mix():
    result = (ones() * torch.tensor(3.0))[torch.tensor([0, 2])]

    assert result.is_cuda
    assert result.tolist() == [3, 3]


def test_numpy_takes_no_device_tensor():
    with pytest.raises(TypeError, match="cuda"):
        ones().numpy()


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        pytest.param(lambda values: values.sum().item(), True, id="item"),
        pytest.param(lambda values: bool(values[0]), True, id="bool"),
        pytest.param(lambda values: values.cpu(), True, id="copy to the host"),
        pytest.param(lambda values: torch.tensor([1.0], device="cuda"), True, id="copy to the device"),
        pytest.param(lambda values: values.nonzero(), True, id="nonzero"),
        pytest.param(lambda values: values[values > 0], True, id="mask"),
        pytest.param(lambda values: torch.cuda.synchronize(), True, id="synchronize"),
        pytest.param(lambda values: (2 * values).sum(), False, id="arithmetic"),
        pytest.param(lambda values: ones("cpu").pin_memory().cuda(non_blocking=True), False, id="pinned copy"),
    ],
)
def test_host_synchronisations_are_counted_where_they_happen(action, waits):
    values = ones()

    with host_synchronisations() as places:
        action(values)

    assert {place.rpartition(":")[0] for place in places} == ({__file__} if waits else set())


def test_live_and_peak_bytes_are_counted():
    gc.collect()  # or what earlier tests left could be freed between two readings
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()

    block = torch.empty(4096, dtype=torch.uint8, device="cuda")
    held = torch.cuda.memory_allocated() - before
    block.untyped_storage().resize_(0)

    assert (held, torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before) == (4096, 0, 4096)


@pytest.mark.stand_in
def test_freed_storage_cannot_be_read():
    values = ones()
    values.untyped_storage().resize_(0)

    with pytest.raises(RuntimeError, match="illegal memory access"):
        values.sum()


def refuse_to_open():
    with pytest.raises(RuntimeError, match="re-initialize CUDA in forked subprocess"):
        torch.cuda.current_device()


def test_a_fork_cannot_use_the_devices_that_its_parent_opened():
    ones()
    child = multiprocessing.get_context("fork").Process(target=refuse_to_open)

    child.start()
    child.join()

    assert child.exitcode == 0


def reduce_over_nccl(strategy):
    group, values = dist.new_group(backend="nccl"), ones(strategy.device)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(ones("cpu"), group=group)
    dist.all_reduce(values, group=group)
    return values.tolist(), strategy.gather_objects(str(values.device))


@pytest.mark.cards(2)
def test_nccl_carries_device_tensors_only():
    strategy = rankwise.connect(strategy="ddp_spawn", accelerator="cuda", devices=2)

    assert strategy.launch(reduce_over_nccl) == ([2] * 4, ["cuda:0", "cuda:1"])


@pytest.mark.stand_in
def test_a_new_process_sees_the_visible_devices_only():
    third, sixth = (str(torch.cuda.get_device_properties(index).uuid) for index in (2, 5))
    program = """
import torch
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index).uuid)
torch.ones(1, device="cuda:2")
"""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": f"5,GPU-{third},9,0"}

    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=False)

    assert done.stdout.split() == [sixth, third]
    assert "invalid device ordinal" in done.stderr
