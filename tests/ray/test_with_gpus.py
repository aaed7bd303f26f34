"""Ray's GPUs, on the stand-in. The driver has none."""

import uuid

import pytest
import torch

import rankwise
from tests.ray import problem, ranks, task
from tests.ray.test_train import all_found, found, torch_trainer

pytestmark = [pytest.mark.ray, pytest.mark.optional]


def card(gpu):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"stand-in {gpu}"))


def own_gpu_then_train(strategy):
    return ranks.own_gpu(strategy), ranks.train(strategy)


def test_each_rank_uses_the_gpu_that_ray_assigned(gpu_cluster):
    import ray

    other_job = ray.util.placement_group([{"GPU": 1, "node:__internal_head__": 0.01}])
    assert other_job.wait(60) and not torch.cuda.is_available()

    gpus, weights = rankwise.connect(launcher="ray", num_nodes=2, devices=2).launch(own_gpu_then_train)
    ray.util.remove_placement_group(other_job)

    assert [gpu for gpu, *_ in gpus] in (["3", "7", "4", "5"], ["2", "7", "4", "5"], ["2", "3", "4", "5"])
    assert [(used, index) for _, used, index, _ in gpus] == [(card(gpu), local) for gpu, _, _, local in gpus]
    assert problem.distance(weights) < 1e-6


def test_a_trainer_on_gpus_brings_its_weights_to_a_driver_without_one(gpu_cluster):
    trainer = task.trainer(strategy="deepspeed_stage_3", launcher="ray", num_nodes=2, devices=1)

    trainer.fit(module := task.Task(), val_dataloaders=problem.eval_loader())

    assert trainer.strategy.plan.accelerator == "cuda"
    assert problem.distance(module.net.state_dict()) < 1e-6


def in_worker(config):
    strategy = rankwise.connect()
    found(config["folder"], accelerator=strategy.plan.accelerator)
    if strategy.plan.accelerator == "cuda":
        found(config["folder"], gpus=strategy.launch(ranks.own_gpu))


def test_ray_trains_workers_use_their_own_gpu_or_none(gpu_cluster, tmp_path):
    torch_trainer(in_worker, tmp_path, gpu=True).fit()
    gpus = all_found()["gpus"]
    torch_trainer(in_worker, tmp_path, 1).fit()

    assert [used for _, used, *_ in gpus] == [card(gpu) for gpu, *_ in gpus]
    assert all_found()["accelerator"] == "cpu"
