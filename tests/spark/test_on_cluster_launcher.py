"""``launcher="spark"`` and TorchDistributor, on two real executors."""

import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from pyspark.ml.torch.distributor import TorchDistributor
from torch.utils.data import DataLoader, StackDataset

import rankwise
from rankwise import ConfigurationError, RankFailedError
from rankwise.spark import Estimator
from tests.spark import problem
from tests.spark.problem import QUIET, Regression, alone, assert_same_weights, in_order

pytestmark = pytest.mark.spark
DATA = problem.columns(24)


def loader(batch_size=4):
    return DataLoader(StackDataset(**DATA), batch_size)


def connect(**options):
    return rankwise.connect(launcher="spark", devices=2, **options)


def own_executor():
    return next(each for each in psutil.Process().parents() if each.name() == "java")


def note_process(strategy, folder):
    (folder / f"pid{strategy.rank}").write_text(str(os.getpid()))
    strategy.barrier()


def assert_ranks_are_gone(folder):
    pids = [int(file.read_text()) for file in folder.glob("pid*")]
    assert (
        len(pids) == 2 and not psutil.wait_procs([psutil.Process(pid) for pid in filter(psutil.pid_exists, pids)], 5)[1]
    )


def test_a_trainer_fits_validates_and_predicts(spark):
    module, expected = Regression(), alone(DATA, in_order(range(24), 8, 2))
    trainer = rankwise.Trainer(launcher="spark", num_nodes=2, max_epochs=2, logger=False, **QUIET)
    trainer.fit(module, loader())

    assert_same_weights(module.network, expected)
    assert trainer.global_step == 6 and Path(trainer.checkpoint_callback.best_model_path).is_file()
    [metrics] = trainer.validate(module, loader(5), verbose=False)
    assert metrics["val_loss"] == pytest.approx(problem.loss_of(expected, DATA).item(), abs=1e-5)
    torch.testing.assert_close(torch.cat(trainer.predict(module, DataLoader(DATA["x"], 5))), expected(DATA["x"]))


def test_a_plain_loop_matches_one_process_and_prints_on_the_driver(spark, capsys):
    def train(strategy):
        model, optimizer = strategy.setup(problem.make_network, problem.make_optimizer)
        for batch in strategy.shard(loader()):
            strategy.backward(problem.loss_of(model, batch))
            strategy.step(optimizer)
        print(f"rank {strategy.rank} of {strategy.world_size} ✓")
        return model.state_dict(), strategy.gather_objects(own_executor().pid)

    weights, executors = connect(strategy="fsdp").launch(train)

    assert_same_weights(dict(weights), alone(DATA, in_order(range(24), 8, 1)))
    assert len(set(executors)) == 2
    assert {"rank 0 of 2 ✓", "rank 1 of 2 ✓"} <= set(capsys.readouterr().out.splitlines())


def test_too_few_slots_are_refused(spark):
    with pytest.raises(ConfigurationError, match=r"4 ranks need a task slot each, and Spark \(.*\) has 2\. Ask"):
        connect(num_nodes=2).launch(print)


def test_an_exception_reaches_the_driver_and_is_not_retried(spark, tmp_path):
    def fail(strategy):
        note_process(strategy, tmp_path)
        with open(tmp_path / "starts", "a") as starts:
            starts.write("x")
        strategy.barrier()
        if strategy.rank == 1:
            raise ValueError("a bad row")
        strategy.barrier()

    with pytest.raises(RankFailedError, match=r"(?s)in fail\n.*rank 1 raised ValueError: a bad row") as caught:
        connect(max_restarts=2).launch(fail)

    assert caught.value.rank == 1 and (tmp_path / "starts").read_text() == "xx"
    assert_ranks_are_gone(tmp_path)


def test_a_killed_rank_is_named_and_restarts_run_out(spark):
    def die(strategy):
        if strategy.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        strategy.barrier()

    with pytest.raises(RankFailedError, match=r"rank 1 was killed by SIGKILL.*used up its 1 restart"):
        connect(max_restarts=1).launch(die)


def test_ctrl_c_leaves_no_rank_behind(spark, tmp_path):
    def sleep(strategy):
        note_process(strategy, tmp_path)
        (tmp_path / "started").touch()
        time.sleep(600)

    def interrupt():
        while not (tmp_path / "started").exists():
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        connect().launch(sleep)

    assert_ranks_are_gone(tmp_path)
    assert not spark.sparkContext.statusTracker().getActiveJobsIds()


@pytest.mark.optional
def test_a_trainer_inside_torch_distributor_finds_its_ranks(spark):
    def train():
        module = Regression()
        trainer = rankwise.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **QUIET)
        trainer.fit(module, DataLoader(StackDataset(**problem.columns(24)), 4))
        return trainer.world_size, module.network

    ranks, network = TorchDistributor(num_processes=2, local_mode=False, use_gpu=False).run(train)

    assert ranks == 2
    assert_same_weights(network, alone(DATA, in_order(range(24), 8, 2)))


class LosesItsExecutor(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        killed = Path(self.notes) / "killed"
        if self.global_step == 7 and self.global_rank == 1 and not killed.exists():
            executor = own_executor()
            assert any("CoarseGrainedExecutorBackend" in part for part in executor.cmdline())
            killed.write_text(str(executor.pid))
            executor.kill()
            time.sleep(600)


def test_training_goes_on_from_its_checkpoint_after_an_executor_is_killed(spark, tmp_path, caplog):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def fit(module, **flags):
        flags |= QUIET | {"max_epochs": 3, "global_batch_size": 9, "callbacks": ModelCheckpoint(every_n_train_steps=2)}
        columns = {"feature_cols": ["x"], "label_cols": ["y", "id"]}
        estimator = Estimator(model=module, **columns, num_workers=2, store="store", trainer_args=flags)
        return estimator.fit(problem.frame(spark, 35))

    unbroken = fit(Regression())
    broken = fit(LosesItsExecutor(tmp_path), max_restarts=1)

    assert "restart 1 of 1, because rank 1 was lost with its Spark executor" in caplog.text
    steps = [note["step"] for note in problem.read_notes(tmp_path) if note["rank"] == 1]
    assert steps == [*range(7), *range(6, 12)]  # only the step since the checkpoint is repeated
    assert_same_weights(broken.get_module().network, unbroken.get_module().network)
    assert broken.history == unbroken.history
