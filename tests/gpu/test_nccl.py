"""Where NCCL differs from gloo: no CPU tensors, and a card for each rank."""

import os

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.collectives.torch_group import TorchCollective
from tests.health.jobs import free_port, in_processes, like_torchrun

pytestmark = pytest.mark.gpu


def over_a_users_group(strategy):
    group = TorchCollective(strategy.device, dist.new_group([0, 1]))
    group.barrier()
    large, on_device = torch.full((1000,), float(strategy.rank)), torch.tensor(4.0, device=strategy.device)
    group.broadcast_(sent := large.clone(), 1)
    tensors = [group.reduce(large), group.all_gather(large), sent, group.reduce(on_device, "sum")]
    found = [(each.sum().item(), each.device.type) for each in tensors]
    return found, group.reduce(strategy.rank), group.gather_objects(f"rank {strategy.rank}")


@pytest.mark.cards(2)
@pytest.mark.short
def test_a_group_that_carries_no_cpu_tensors_serves_every_collective():
    found = rankwise.connect(strategy="ddp_spawn", accelerator="cuda", devices=2).launch(over_a_users_group)
    assert found == ([(500, "cpu"), (1000, "cpu"), (1000, "cpu"), (8, "cuda")], 0.5, ["rank 0", "rank 1"])


def card_and_count(strategy):
    card = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[strategy.device.index]
    return int(card), strategy.reduce(torch.ones((), device=strategy.device), "sum").item()


def join_twice(backend=None):
    flags = {"strategy": "ddp", "accelerator": "cuda", "process_group_backend": backend, "timeout": 60}
    first, second = (rankwise.connect(**flags).launch(card_and_count) for _ in range(2))
    assert first == second
    return first


@pytest.mark.cards(2)
def test_ranks_may_share_a_card_over_gloo_alone_whatever_index_it_has():
    def ranks():
        return [
            env | {"CUDA_VISIBLE_DEVICES": seen} for env, seen in zip(like_torchrun(2), ["1,0", "0,1"], strict=True)
        ]

    for error in in_processes(ranks(), join_twice):
        assert isinstance(error, rankwise.ConfigurationError)
        assert "rank 0 and rank 1 would share one GPU" in str(error)
    assert in_processes(ranks(), join_twice, "gloo") == [(1, 2)] * 2


@pytest.mark.cards(4)
def test_tasks_that_alternate_between_sockets_each_get_a_card():
    step = {"JOB_ID": 1, "STEP_ID": 0, "STEP_NODELIST": "localhost", "STEP_NUM_NODES": 1, "NODEID": 0}
    step |= {"STEP_TASKS_PER_NODE": 4, "STEP_NUM_TASKS": 4, "TRES_BIND": "gres/gpu:closest"}
    port = str(free_port())
    tasks = [
        {f"SLURM_{name}": str(value) for name, value in (step | {"PROCID": task, "LOCALID": task}).items()}
        | {"CUDA_VISIBLE_DEVICES": ("0,1", "2,3")[task % 2], "MASTER_PORT": port}
        for task in range(4)
    ]
    assert sorted(in_processes(tasks, join_twice)) == [(card, 4) for card in range(4)]


def test_a_card_that_only_emulates_bfloat16_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(rankwise.ConfigurationError, match=r"needs bfloat16.*Use precision='16-mixed'"):
        rankwise.connect(accelerator="cuda", devices=1, precision="bf16-mixed").launch(id)
