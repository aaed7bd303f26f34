"""A Trainer inside Ray Train's TorchTrainer, and in Ray Tune."""

import json
import os
import signal
import time
from dataclasses import astuple
from pathlib import Path

import lightning
import pytest
import torch

import rankwise
from tests.ray import problem, task
from tests.ray.problem import noted, wait_for

pytestmark = pytest.mark.ray


def torch_trainer(function, folder, workers=2, *, failures=0, storage=None, gpu=False, **options):
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"  # Ray takes one report each time
    storage = storage or {"storage_path": str(folder)}
    return TorchTrainer(
        function,
        train_loop_config={"folder": folder},
        scaling_config=ScalingConfig(num_workers=workers, use_gpu=gpu, **options.pop("scaling", {})),
        run_config=RunConfig(failure_config=FailureConfig(max_failures=failures, preemption_grace_s=120), **storage),
        **options,
    )


def found(folder, **facts):
    if torch.distributed.get_rank() == 0:
        problem.note(folder / "found", json.dumps(facts))


def all_found():
    return {name: fact for line in Path("found").read_text().splitlines() for name, fact in json.loads(line).items()}


def fit(module, callback, **flags):
    trainer = task.trainer(callbacks=[callback], **flags)
    trainer.fit(module, val_dataloaders=problem.eval_loader())
    return trainer


def with_rays_classes(name, **flags):
    """A script as Ray's guide writes it."""
    import ray.train.lightning as stock

    strategy = getattr(stock, name)(**flags)
    plugins, callbacks = [stock.RayLightningEnvironment()], [stock.RayTrainReportCallback(checkpoint_frequency=3)]
    trainer = task.trainer(strategy=strategy, devices="auto", accelerator="auto", plugins=plugins, callbacks=callbacks)
    stock.prepare_trainer(trainer).fit(module := task.Task())
    return trainer.strategy.plan.distributed_type, problem.distance(module.net.state_dict())


class OnShards(task.Task):
    def training_step(self, batch):
        return super().training_step((batch["x"], batch["y"]))

    def validation_step(self, batch):
        super().validation_step((batch["x"], batch["y"]))
        self.log("rows", float(len(batch["x"])), reduce_fx="sum", sync_dist=True, batch_size=1)


def as_dataset(rows):
    import ray.data

    return ray.data.from_items([{"x": x.numpy(), "y": y.numpy()} for x, y in problem.rows(rows)], override_num_blocks=5)


class Reported(task.Task):
    def pause(self):
        import ray.train

        ray.train.get_all_reported_checkpoints()  # returns once Ray's controller has them all
        super().pause()


def restarted_then_everything_else(config):
    import ray.train

    folder = config["folder"]
    callback = rankwise.ray.ReportCallback(every_n_train_steps=4)
    trainer = fit(module := Reported(folder, pause_at=9), callback, strategy="fsdp", checkpoint_format="sharded")
    places = trainer.strategy.core.gather_objects(astuple(trainer.strategy.core.topology))
    found(folder, resumed=problem.distance(module.net.state_dict()), places=places)

    fit(module := task.Task(), rankwise.ray.ReportCallback())
    found(folder, second_fit=problem.distance(module.net.state_dict()))
    found(folder, ddp=with_rays_classes("RayDDPStrategy"))
    found(folder, fsdp=with_rays_classes("RayFSDPStrategy", state_dict_type="sharded"))

    train, val = (ray.train.get_dataset_shard(name).iter_torch_batches(batch_size=4) for name in ("train", "val"))
    trainer = task.trainer(strategy="fsdp", max_epochs=2, num_sanity_val_steps=1, global_batch_size=None)
    trainer.fit(module := OnShards(), train, val)
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    found(folder, logged=logged, val_loss=problem.eval_loss(module.net), steps=trainer.global_step)


def test_a_restarted_worker_group_resumes_and_rays_own_classes_and_shards_work(cluster, once_paused, tmp_path):
    once_paused(3, lambda pids: os.kill(pids[1], signal.SIGKILL))
    datasets = {"train": as_dataset(problem.TRAIN_ROWS), "val": as_dataset(problem.EVAL_ROWS)}
    data = {"datasets": datasets, "dataset_config": rankwise.ray.DataConfig(keep_all_rows=["val"])}

    result = torch_trainer(restarted_then_everything_else, tmp_path, 3, failures=1, **data).fit()

    facts, exact = all_found(), pytest.approx(0, abs=1e-6)
    assert [step for step, _ in noted("steps")] == [*range(10), *range(8, 15)]
    assert (facts["resumed"], facts["second_fit"]) == (exact, exact)
    assert sorted((size, nodes) for _, _, _, size, _, nodes in facts["places"]) == [(1, 2), (2, 2), (2, 2)]
    assert (facts["ddp"], facts["fsdp"]) == (["ddp", exact], ["fsdp", exact])
    assert facts["logged"] == {"val_loss": pytest.approx(facts["val_loss"], abs=1e-6), "rows": problem.EVAL_ROWS}
    assert facts["steps"] == 10
    reported = [(metrics["step"], Path(each.path, "checkpoint.ckpt")) for each, metrics in result.best_checkpoints]
    sharded, single = ([step for step, path in reported if is_kind(path)] for is_kind in (Path.is_dir, Path.is_file))
    assert (sharded, single) == ([4, 5, 8, 10, 12, 15, 15], [5, 10, 15, 15])
    _, last_epoch = result.best_checkpoints[5]
    assert last_epoch["val_loss"] == pytest.approx(problem.eval_loss(problem.one_process()), abs=1e-6)


class Slow(task.Task):
    def pause(self):
        """Ray's notice takes a few seconds to arrive, and is heard only between steps."""
        import ray.train

        super().pause()
        wait_for(ray.train.get_preemption_info)

    def on_train_batch_end(self, *_):
        import ray.train

        if ray.train.get_preemption_info() and self.trainer.strategy.broadcast(ray.train.get_checkpoint() is not None):
            ray.train.get_all_reported_checkpoints()
            problem.note(self.folder / "saved", self.global_step)
            time.sleep(600)  # until the node goes


def preempted(config):
    import pytorch_lightning  # noqa: F401

    callback = rankwise.ray.ReportCallback(every_n_epochs=None)
    fit(module := Slow(config["folder"], pause_at=0), callback, checkpoint_format="sharded")
    found(config["folder"], resumed=problem.distance(module.net.state_dict()))
    found(config["folder"], deepspeed=with_rays_classes("RayDeepSpeedStrategy", stage=3))


@pytest.mark.optional
def test_a_preemption_is_taken_from_ray_with_storage_that_is_not_local(cluster, once_paused, tmp_path):
    from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

    def preempt(pids):
        cluster.drain_second()
        (tmp_path / "go").touch()
        wait_for((tmp_path / "saved").exists)
        cluster.kill_second()

    os.environ["RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S"] = "0.2"
    once_paused(2, preempt)
    storage = {"storage_path": "bucket", "storage_filesystem": SubTreeFileSystem(str(tmp_path), LocalFileSystem())}
    torch_trainer(preempted, tmp_path, storage=storage, scaling={"placement_strategy": "SPREAD"}).fit()

    assert [step for step, _ in noted("steps")] == list(range(15))
    exact = pytest.approx(0, abs=1e-6)
    assert all_found() == {"resumed": exact, "deepspeed": ["deepspeed", exact]}


def trial(config):
    import ray.tune

    with pytest.raises(rankwise.ConfigurationError, match="a Ray task, actor or trial has none"):
        task.trainer(devices=2)

    class Meeting(lightning.Callback):
        def on_train_start(self, trainer, module):
            problem.note(config["folder"] / "running", os.getpid())
            wait_for(lambda: len(noted(config["folder"] / "running")) == 4)

    fit(module := task.Task(), Meeting(), launcher="ray", devices=2)
    ray.tune.report({"distance": problem.distance(module.net.state_dict())})


@pytest.mark.optional
def test_concurrent_trials_of_two_ranks_share_the_nodes(cluster, tmp_path):
    from ray import tune

    room = tune.PlacementGroupFactory([{"memory": 1000}, {"CPU": 1}, {"CPU": 1}], strategy="SPREAD")
    results = tune.Tuner(
        tune.with_resources(trial, room),
        param_space={"folder": tmp_path},
        tune_config=tune.TuneConfig(num_samples=2),
        run_config=tune.RunConfig(storage_path=str(tmp_path)),
    ).fit()

    assert [result.metrics["distance"] for result in results] == pytest.approx([0, 0], abs=1e-6)
