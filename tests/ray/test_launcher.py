"""``launcher="ray"`` on a real cluster of two nodes."""

import os
import signal
import sys
from dataclasses import astuple

import psutil
import pytest
import torch
from lightning.pytorch.tuner import Tuner

import rankwise
from rankwise.ray import RayLauncher
from rankwise.registry import LAUNCHERS
from tests.processes import ROOT, run
from tests.ray import problem, ranks, task
from tests.ray.problem import noted, wait_for

pytestmark = pytest.mark.ray
ON_BOTH_NODES = {"launcher": "ray", "num_nodes": 2, "devices": 1}


def have_ended(pids):
    return not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids)


def test_a_trainer_goes_on_without_a_killed_node_and_matches_one_process(cluster, once_paused, tmp_path):
    once_paused(2, lambda pids: (cluster.kill_second(), wait_for(lambda: have_ended(pids[1:]))))
    module = task.Task(tmp_path, pause_at=8)
    trainer = task.trainer(strategy="fsdp", **ON_BOTH_NODES, min_nodes=1, **task.saving_every(3, tmp_path))

    trainer.fit(module, val_dataloaders=problem.eval_loader())

    assert noted("steps") == [(step, 2) for step in range(9)] + [(step, 1) for step in range(6, 15)]
    assert problem.distance(module.net.state_dict()) < 1e-5
    assert trainer.global_step == problem.STEPS
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(problem.eval_loss(module), abs=1e-6)
    assert trainer.checkpoint_callback.best_model_path.endswith("step=15.ckpt")


def test_an_exception_comes_with_its_rank_and_traceback_and_is_not_retried(cluster):
    with pytest.raises(rankwise.RankFailedError, match="rank 1 raised ZeroDivisionError: a bad batch") as raised:
        rankwise.connect(**ON_BOTH_NODES, max_restarts=2).launch(ranks.raise_on_last_rank)

    assert raised.value.rank == 1
    assert "in raise_on_last_rank" in str(raised.value)
    assert len(noted("started")) == 2
    wait_for(lambda: have_ended(pid for (pid,) in noted("started")) and cluster.is_idle())


def test_ctrl_c_leaves_no_worker_behind(cluster, once_paused):
    found = []

    def interrupt(pids):
        found.extend(pids)
        os.kill(os.getpid(), signal.SIGINT)
        wait_for(lambda: have_ended(pids))  # while they still wait, and so would never end by themselves

    once_paused(1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        rankwise.connect(launcher="ray", max_restarts=1).launch(ranks.train, pause_at=0)

    wait_for(lambda: have_ended(found) and cluster.is_idle())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_nodes": 3}, r"num_nodes=3 and devices=1 need 3 nodes with 1 CPU. Of the Ray cluster's 2, 2 are that"),
        ({"devices": 3}, r"need 1 node with 3 CPU\. .* 0 are that large .*\d of 2 CPU free"),
        ({"accelerator": "cuda"}, r"with 1 CPU and 1 GPU\. .* no GPU"),
        ({"num_nodes": 4, "min_nodes": 3}, r"min_nodes=3 and devices=1 need 3 nodes"),
        ({"num_nodes": 2, "min_nodes": 3}, r"min_nodes=3 is above num_nodes=2"),
        ({"launcher": "with_licence"}, r"with 1 CPU and 1 licence\. .* no licence"),
    ],
)
def test_a_request_that_the_cluster_cannot_meet_says_what_is_missing(cluster, flags, message, request):
    rankwise.register_launcher("with_licence", RayLauncher, resources_per_rank={"licence": 1})
    request.addfinalizer(lambda: LAUNCHERS.unregister("with_licence"))

    with pytest.raises(rankwise.ConfigurationError, match=message):
        rankwise.connect(**{"launcher": "ray"} | flags).launch(ranks.train)


def test_a_busy_cluster_is_reported_and_then_given_up(cluster, caplog):
    import ray

    busy = ray.util.placement_group([{"CPU": 2}])
    assert busy.wait(60)
    with pytest.raises(rankwise.ConfigurationError, match=r"2 are that large and 1 free .*0 of 2 CPU free.* for 2 s"):
        rankwise.connect(**ON_BOTH_NODES, timeout=2, report_after=0.2).launch(ranks.train)
    ray.util.remove_placement_group(busy)

    assert "waiting for Ray. num_nodes=2 and devices=1 need 2 nodes with 1 CPU" in caplog.text
    wait_for(cluster.is_idle)


def every_engine(strategy, names):
    """A Trainer that is made inside a rank uses the same ranks."""
    distances = {}
    for name in names:
        task.trainer(strategy=name).fit(module := task.Task())
        distances[name] = problem.distance(module.net.state_dict())
    return distances, strategy.gather_objects(astuple(strategy.topology))


def test_the_engines_match_one_process_on_two_nodes_of_two_ranks(cluster):
    names = ["ddp", "fsdp", "hsdp", "deepspeed_stage_3"]

    distances, places = rankwise.connect(launcher="ray", num_nodes=2, devices=2).launch(every_engine, names)

    assert distances == pytest.approx(dict.fromkeys(names, 0), abs=1e-6)
    assert places == [(rank, 4, rank % 2, 2, rank // 2, 2) for rank in range(4)]


def test_horovod_matches_one_process(cluster):
    pytest.importorskip("horovod", reason="pass --horovod to scripts/test-ray")

    assert problem.distance(rankwise.connect(strategy="horovod", **ON_BOTH_NODES).launch(ranks.train)) < 1e-6


@pytest.mark.optional
def test_every_call_of_a_trainer_brings_its_result_back(cluster):
    class InNotebook(task.Task):
        """The workers cannot import this class."""

    module, expected = InNotebook(), problem.one_process()
    trainer = task.trainer(strategy="deepspeed_stage_3", **ON_BOTH_NODES)

    trainer.fit(module)
    (validated,) = trainer.validate(module, problem.eval_loader())
    (tested,) = trainer.test(module, problem.eval_loader())
    predicted = trainer.predict(module, problem.eval_loader())

    assert problem.distance(module.net.state_dict()) < 1e-6
    assert [validated["val_loss"], tested["test_loss"]] == pytest.approx([problem.eval_loss(expected)] * 2, abs=1e-6)
    torch.testing.assert_close(torch.cat(predicted), expected(problem.rows(problem.EVAL_ROWS)[:][0]))


@pytest.mark.optional
def test_the_learning_rate_finder_agrees_with_one_process(cluster):
    modules = [task.Task(), task.Task()]
    found = [
        Tuner(task.trainer(**flags)).lr_find(module, num_training=15, max_lr=0.5)
        for module, flags in zip(modules, [ON_BOTH_NODES, {"devices": 1}], strict=True)
    ]

    assert found[0].results["lr"] == pytest.approx(found[1].results["lr"])
    assert modules[0].lr == found[0].suggestion() != 0.1


@pytest.mark.optional
def test_a_lost_worker_is_restarted_only_as_often_as_allowed(cluster):
    with pytest.raises(rankwise.RankFailedError, match=r"Ray lost rank 1\. It has used up its 1 restart\."):
        rankwise.connect(**ON_BOTH_NODES, max_restarts=1).launch(ranks.die_on_last_rank)

    assert len(noted("started")) == 4


@pytest.mark.optional
def test_a_plain_loop_resumes_when_rank_zero_is_killed(cluster, once_paused):
    once_paused(2, lambda pids: os.kill(pids[0], signal.SIGKILL))

    weights = rankwise.connect(**ON_BOTH_NODES, max_restarts=1).launch(ranks.train, pause_at=8)

    assert [step for step, _ in noted("steps")] == [*range(9), *range(6, 15)]
    assert problem.distance(weights) < 1e-6


@pytest.mark.optional
def test_a_drained_node_costs_no_step(cluster, once_paused, monkeypatch):
    from rankwise.ray import nodes

    asked, ask = [], nodes.draining_nodes
    monkeypatch.setattr(nodes, "draining_nodes", lambda: asked.append(found := ask()) or found)
    once_paused(2, lambda pids: (cluster.drain_second(), wait_for(lambda: any(asked))))

    weights = rankwise.connect(**ON_BOTH_NODES, min_nodes=1).launch(ranks.train, pause_at=1)
    cluster.kill_second()

    steps, sizes = zip(*noted("steps"), strict=True)
    assert (steps, sizes[0], sizes[-1]) == (tuple(range(15)), 2, 1)
    assert problem.distance(weights) < 1e-6


@pytest.mark.optional
def test_sigterm_to_the_driver_saves_and_is_not_retried(cluster, once_paused, tmp_path):
    once_paused(2, lambda pids: os.kill(os.getpid(), signal.SIGTERM))

    with pytest.raises(rankwise.Preempted):
        trainer = task.trainer(**ON_BOTH_NODES, max_restarts=1, max_epochs=10**6)
        trainer.fit(task.Task(tmp_path, pause_at=1))

    (saved,) = tmp_path.glob("preempted-*.ckpt")
    assert torch.load(saved)["global_step"] == len(noted("steps"))


@pytest.mark.optional
def test_the_example_learns(cluster):
    import ray

    address = ray.get_runtime_context().gcs_address
    output = run(sys.executable, ROOT / "examples/ray_launcher.py", "--num-nodes", 2, env={"RAY_ADDRESS": address})

    assert float(output.stdout.rpartition("validation accuracy")[2].split()[0]) > 0.9
