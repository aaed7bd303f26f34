"""The one gradient interface, under every engine that runs on torch.distributed."""

from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

import rankwise
from rankwise.strategies import DDP, FSDP, DeepSpeed, FairScale, Strategy
from tests.strategies.sharded_training import Block, Net, OneProcess, assert_same, batch, on_ranks, seeded, sgd


def scale(strategy, parameters, factor):
    if isinstance(strategy, OneProcess):
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad *= factor
    else:
        strategy.gradients.scale(parameters, factor)


def norm(strategy, parameters):
    if isinstance(strategy, OneProcess):
        return nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
    return strategy.gradients.norm(parameters).float()


def scaling_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    parameters, norms = list(model.parameters()), []
    for step in range(3):
        with strategy.accumulate():
            strategy.backward(model(*batch(strategy, step)))
        strategy.backward(model(*batch(strategy, step + 3)))
        scale(strategy, parameters, torch.tensor(0.3))
        if step == 1:  # what follows is not scaled by the earlier factor
            strategy.backward(model(*batch(strategy, 7)))
            scale(strategy, list(model.gate.parameters()), torch.tensor(5.0, dtype=torch.float64))
        norms.append(norm(strategy, parameters))
        strategy.step(optimizer, clip_norm=0.2 if step == 2 else None)
    return model.state_dict(), norms


def under_each_engine(outer):
    engines = {"default": Strategy(), "ddp": DDP(), "fsdp": FSDP(auto_wrap_policy={Block})}
    if find_spec("fairscale"):
        engines["fairscale"] = FairScale()
    if find_spec("deepspeed"):
        engines |= {f"zero {stage}": DeepSpeed(stage=stage) for stage in range(4)}
        engines["zero offload"] = DeepSpeed(stage=2, offload_optimizer=True)
    connect = partial(rankwise.connect, accelerator="cpu", devices=outer.world_size)
    return {name: connect(strategy=engine).launch(scaling_loop) for name, engine in engines.items()}


def test_scale_and_norm_give_the_result_of_one_process():
    expected = scaling_loop(OneProcess())
    for found in on_ranks("ddp", under_each_engine):
        assert_same(found, dict.fromkeys(found, expected))
