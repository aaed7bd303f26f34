"""What ``rankwise doctor`` tries on every rank. Each trial has an answer that is known beforehand."""

import socket
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rankwise.strategies import Strategy

Result = dict[str, Any]
_REDUCED_BYTES = 16 * 2**20
_ROUNDS = 3
_FEATURES = 8
_ROWS_A_RANK = 4
# A small loss cannot overflow under float16's first loss scale, which would skip the step.
_LOSS_FACTOR = 0.01
_LEARNING_RATE = 10.0


def run_trials(strategy: Strategy) -> list[Result]:
    results = []
    for trial in (_rendezvous, _all_reduce, _training_step):
        everyone = strategy.gather_objects(trial(strategy))
        failed = [rank for rank, result in enumerate(everyone) if not result["ok"]]
        results.append(everyone[failed[0] if failed else 0] | {"failed_ranks": failed})
    return results


def _rendezvous(strategy: Strategy) -> Result:
    own = {"rank": strategy.rank, "host": socket.gethostname(), "device": str(strategy.device)}
    ranks = strategy.gather_objects(own)
    hosts = list(dict.fromkeys(str(each["host"]) for each in ranks))
    named = ", ".join(hosts[:4]) + (f" and {len(hosts) - 4} more" if len(hosts) > 4 else "")
    return {
        "name": "rendezvous",
        "ok": [each["rank"] for each in ranks] == list(range(strategy.world_size)),
        "detail": f"{len(ranks)} of {strategy.world_size} ranks met, on {named}",
        "ranks": ranks,
    }


def _all_reduce(strategy: Strategy) -> Result:
    size = strategy.world_size
    expected, seconds, right = size * (size + 1) / 2, [], True
    for _ in range(_ROUNDS):
        tensor = torch.full((_REDUCED_BYTES // 4,), strategy.rank + 1.0, dtype=torch.float32, device=strategy.device)
        strategy.barrier()
        start = time.perf_counter()
        strategy.collective.reduce_(tensor, "sum")
        tensor[0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
        right &= bool(torch.isclose(tensor, torch.full_like(tensor, expected)).all())
    bandwidth = _REDUCED_BYTES / min(seconds) / 1e9 if size > 1 else None
    detail = f"{_REDUCED_BYTES >> 20} MiB at {bandwidth:.2f} GB/s" if bandwidth else "one rank, so nothing travelled"
    return {
        "name": "all-reduce",
        "ok": right,
        "detail": detail if right else f"the sum is not {expected:g}",
        "gigabytes_per_second": bandwidth,
    }


def _make_model() -> nn.Module:
    model = nn.Linear(_FEATURES, _FEATURES, bias=False)
    nn.init.zeros_(model.weight)
    return model


def _training_step(strategy: Strategy) -> Result:
    rows = _ROWS_A_RANK * strategy.world_size
    inputs, targets = torch.randn(2, rows, _FEATURES, generator=torch.Generator().manual_seed(0))
    model, optimizer = strategy.setup(_make_model, lambda net: torch.optim.SGD(net.parameters(), _LEARNING_RATE))
    loader = DataLoader(TensorDataset(inputs, targets), batch_size=rows // strategy.data_replica[1])
    for own_inputs, own_targets in strategy.shard(loader):
        strategy.backward(_LOSS_FACTOR * (model(own_inputs) - own_targets).square().mean())
        strategy.step(optimizer)
    found = model.state_dict()["weight"].cpu().float()
    expected = _LEARNING_RATE * _LOSS_FACTOR * 2 * targets.T @ inputs / targets.numel()  # one SGD step from zero
    error = float((found - expected).norm() / expected.norm())
    exact = strategy.plan.precision in ("32-true", "64-true") and strategy.device.type == "cpu"  # others round products
    return {
        "name": "training step",
        "ok": error < (1e-5 if exact else 5e-2),
        "detail": f"the update differs from one process's by {error:.1e} of its size",
    }
