"""What is particular to XLA: graphs, replicas as threads, and the way back to the host."""

import logging
import time
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import AUROC, CalibrationError, MeanMetric

import rankwise
from rankwise.containers import tensors_in
from rankwise.errors import RankFailedError
from rankwise.rank_zero import rank_zero_only
from rankwise.strategies import XLA
from tests.processes import run_script

pytestmark = pytest.mark.xla
assert_close = torch.testing.assert_close
both_layouts = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])
QUIET = {"logger": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def launch(function, *args, threads, devices=2, **flags):
    strategy = rankwise.connect(strategy=XLA(threads=threads, timeout=60), accelerator="xla", devices=devices, **flags)
    return strategy.launch(_on_every_rank, function, *args)


def _on_every_rank(strategy, function, *args):
    return strategy.gather_objects(function(strategy, *args))


def rows(count):
    return torch.randn(count, 4, dtype=torch.float32, generator=torch.Generator().manual_seed(0))


def loader(count, batch_size=2):
    return DataLoader(TensorDataset(rows(count)), batch_size)


def counted(name):
    from torch_xla.core import xla_model
    from torch_xla.debug import metrics

    xla_model.wait_device_ops()
    return metrics.metric_data(name)[0]


class Tied(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.mean = MeanMetric()

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh())

    def training_step(self, batch):
        loss = (self(batch[0]) - batch[0]).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.mean.update(batch[0][:, 0])
        self.log("by_torchmetrics", self.mean)
        self.log("by_log", batch[0][:, 0].mean(), sync_dist=True)

    def predict_step(self, batch):
        return batch[0] * 2

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-2)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class CountGraphs(lightning.Callback):
    """XLA counts for the process, so every rank stands still while the counters are read."""

    def __init__(self):
        self.counts = []

    def on_train_batch_end(self, trainer, *_):
        trainer.strategy.barrier()
        self.counts.append((counted("CompileTime"), counted("ExecuteTime")))
        trainer.strategy.barrier()

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


@pytest.mark.parametrize(
    ("strategy", "devices", "graphs_a_step"),
    [
        pytest.param("single_xla", 1, 1, id="single"),
        pytest.param(XLA(threads=True), 2, 2, id="threads: one for each of two devices"),
        pytest.param("tpu_spawn", 2, 2, id="processes: cut where gradients pass through the host"),
    ],
)
def test_a_step_is_one_graph_and_nothing_compiles_after_warm_up(strategy, devices, graphs_a_step):
    counter = CountGraphs()
    flags = {"strategy": strategy, "accelerator": "xla", "devices": devices, "launcher": "spawn", "timeout": 60}
    trainer = rankwise.Trainer(
        **flags, **QUIET, max_epochs=1, limit_val_batches=0, gradient_clip_val=0.1, callbacks=counter
    )

    trainer.fit(Tied(), loader(16 * devices))

    compiled, executed = zip(*counter.counts[2:], strict=True)
    assert len(set(compiled)) == 1
    assert [count - executed[0] for count in executed] == [step * graphs_a_step for step in range(6)]


def one_process(module, batches):
    (optimizer,), (schedule,) = module.configure_optimizers()
    for (x,) in batches:
        (module(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule["scheduler"].step()
    return module


@both_layouts
def test_the_caller_gets_weights_metrics_predictions_and_a_cpu_checkpoint(threads):
    module, best = Tied(), lightning.pytorch.callbacks.ModelCheckpoint(".", monitor="by_log")
    strategy = XLA(threads=threads, timeout=60)
    trainer = rankwise.Trainer(
        strategy=strategy, accelerator="xla", devices=2, sync_batchnorm=True, max_epochs=1, callbacks=best, **QUIET
    )

    trainer.fit(module, loader(16, 4), loader(9))

    expected = one_process(Tied(), loader(16, 8)).state_dict()
    assert_close(module.state_dict(), expected, atol=1e-5, rtol=0)
    assert module.last.weight is module.first.weight
    for name in ("by_torchmetrics", "by_log"):
        assert_close(trainer.callback_metrics[name], rows(9)[:, 0].mean())
    assert b"xla:" not in Path(best.best_model_path).read_bytes()
    saved = torch.load(best.best_model_path, weights_only=True)
    assert {tensor.device.type for tensor in tensors_in(saved)} == {"cpu"}
    assert_close(saved["state_dict"], expected, atol=1e-5, rtol=0)
    assert_close(torch.cat(trainer.predict(module, loader(5))), rows(5) * 2)


def _identity(strategy):
    import torch_xla.runtime as xr

    own = torch.tensor([strategy.rank + 1.0]).to(strategy.device)
    gathered = [torch.zeros_like(own) for _ in range(strategy.world_size)]
    dist.all_gather(gathered, own)
    dist.all_reduce(own)
    objects = [strategy.rank]
    dist.broadcast_object_list(objects, src=2)
    dist.barrier()
    return {
        "ranks": (strategy.rank, xr.global_ordinal(), dist.get_rank(), strategy.device.index),
        "speaks": rank_zero_only(lambda: True, default=False)(),
        "torch.distributed": (own.item(), torch.cat(gathered).tolist(), objects),
    }


@both_layouts
def test_each_replica_has_its_own_rank_device_and_default_group(threads):
    assert launch(_identity, threads=threads, devices=3) == [
        {"ranks": (rank,) * 4, "speaks": rank == 0, "torch.distributed": (6, [1, 2, 3], [2])} for rank in range(3)
    ]


def _counted_on_the_host(strategy):
    from torch_xla.debug import metrics

    return {name for name in metrics.counter_names() if name.startswith("aten::")}


def _use_common_host_operations(strategy):
    scores, labels = rows(4)[0].sigmoid().to(strategy.device), torch.tensor([0, 1, 1, 0]).to(strategy.device)
    for metric in (AUROC(task="binary"), CalibrationError(task="binary")):
        metric.to(strategy.device)(scores, labels).item()
    torch.equal(scores[labels > 0], scores[1:3])
    scores.median()
    return _counted_on_the_host(strategy)


def test_common_host_operations_have_their_counters_before_threads_can_race_to_create_them(monkeypatch):
    """The race crashes one start in a thousand, so this checks that there is nothing left to race for."""
    common, _ = launch(_use_common_host_operations, threads=False)
    assert "aten::_local_scalar_dense" in common
    assert launch(_counted_on_the_host, threads=True) == [set(), set()]

    monkeypatch.setattr("torch_xla.debug.metrics.clear_counters", lambda: None)  # a counter at zero is not listed
    assert launch(_counted_on_the_host, threads=True, launcher="fork") == [common, common]


class ListHostOperations(lightning.Callback):
    def __init__(self, path):
        self.path = path

    def teardown(self, trainer, module, stage):
        if trainer.is_global_zero:
            self.path.write_text(" ".join(_counted_on_the_host(trainer.strategy)))


def test_a_fit_of_our_own_leaves_only_item_to_the_host(tmp_path):
    """Any other operation would need its counter created first, or threads could race for it."""
    listing, best = tmp_path / "listing", lightning.pytorch.callbacks.ModelCheckpoint(".", monitor="by_log")
    trainer = rankwise.Trainer(
        strategy=XLA(threads=True, timeout=60),
        accelerator="xla",
        devices=2,
        sync_batchnorm=True,
        gradient_clip_val=0.1,
        accumulate_grad_batches=2,
        max_epochs=2,
        callbacks=[best, ListHostOperations(listing)],
        **QUIET,
    )

    trainer.fit(Tied(), loader(16, 4), loader(9))

    assert listing.read_text() == "aten::_local_scalar_dense"


def linear():
    module = nn.Linear(4, 4, bias=False)
    module.weight.data = rows(4).to(module.weight.dtype)
    return module


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.1)


def contrast(own, everyone):
    return (own @ everyone.T).logsumexp(1).mean()


def _in_batch_negatives(strategy):
    import torch_xla

    model, optimizer = strategy.setup(linear, sgd)

    def step(x):
        own = model.module(x)
        return contrast(own, strategy.all_gather(own, sync_grads=True).flatten(0, 1))

    if strategy.rank == 1:
        time.sleep(1)
    strategy.backward(strategy.forward(step, rows(6).chunk(3)[strategy.rank].to(strategy.device)))
    program = torch_xla._XLAC._get_xla_tensors_hlo([model.weight.grad])
    strategy.step(optimizer)
    return model.state_dict(), program.count(" all-reduce(")


@both_layouts
def test_collectives_inside_a_step_are_xlas_own_among_threads_and_carry_gradients(threads):
    module = linear()
    contrast(module(rows(6)), module(rows(6))).backward()
    sgd(module).step()

    for weights, all_reduces in launch(_in_batch_negatives, threads=threads, devices=3):
        assert_close(weights, module.state_dict())
        assert all_reduces == (3 if threads else 0)  # the gather, its gradient, and the weights' gradient


def _scaled_step(strategy):
    model, optimizer = strategy.setup(linear, sgd)
    (batch,) = strategy.shard(loader(4))
    strategy.backward(model(batch[0]).square().mean())
    strategy.gradients.scale([model.weight], torch.tensor(0.3))
    norm = strategy.gradients.norm([model.weight])
    strategy.step(optimizer, clip_value=0.1)
    return model.state_dict(), norm, _counted_on_the_host(strategy)


def test_gradients_are_scaled_and_clipped_on_the_device():
    module = linear()
    (0.3 * module(rows(4)).square().mean()).backward()
    expected_norm = module.weight.grad.norm()
    nn.utils.clip_grad_value_(module.parameters(), 0.1)
    sgd(module).step()

    for weights, norm, on_the_host in launch(_scaled_step, threads=True):
        assert_close((weights, norm), (module.state_dict(), expected_norm))
        assert not on_the_host


def _one_step(strategy):
    model, optimizer = strategy.setup(linear, sgd)
    (batch,) = strategy.shard(loader(4))
    outputs = model(batch[0])
    strategy.backward(outputs.float().square().mean())
    strategy.step(optimizer)
    return outputs.dtype, model.state_dict()


@pytest.mark.parametrize(
    ("precision", "threads", "weight_dtype"),
    [("bf16-mixed", True, torch.float32), ("bf16-mixed", False, torch.float32), ("bf16-true", False, torch.bfloat16)],
)
def test_bf16(precision, threads, weight_dtype):
    module = linear()
    module(rows(4)).square().mean().backward()
    sgd(module).step()

    for dtype, weights in launch(_one_step, threads=threads, precision=precision):
        assert (dtype, weights["weight"].dtype) == (torch.bfloat16, weight_dtype)
        assert_close(weights["weight"].float(), module.weight.detach(), atol=2e-2, rtol=0)


class WithDropout(Tied):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x))


def test_a_run_with_dropout_resumes_bit_for_bit():
    def fit(**options):
        module, every = (
            WithDropout(),
            lightning.pytorch.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1),
        )
        flags = {"accelerator": "xla", "devices": 2, "timeout": 60, "limit_val_batches": 0}
        rankwise.Trainer(**flags, **QUIET, max_epochs=1, callbacks=every).fit(module, loader(16), **options)
        return module.state_dict()

    assert_close(fit(), fit(ckpt_path="step=2.ckpt"), atol=0, rtol=0)


def _rank_one_raises(strategy):
    if strategy.rank == 1:
        raise ValueError("a bad batch")
    return _one_step(strategy)


@both_layouts
def test_a_failing_replica_ends_the_job_with_its_traceback(threads):
    with pytest.raises(RankFailedError, match="ValueError: a bad batch") as caught:
        launch(_rank_one_raises, threads=threads)

    assert caught.value.rank == 1


def _growing_batches(strategy):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("rankwise").addHandler(handler)
    model, optimizer = strategy.setup(linear, sgd)
    for size in (2, 2, 3):
        strategy.backward(model(rows(size).to(strategy.device)).sum())
        strategy.step(optimizer)
    strategy.detach()
    return lines


def test_debug_names_the_steps_that_compiled():
    *steps, summary = rankwise.connect(strategy="xla_debug", accelerator="xla", devices=1).launch(_growing_batches)

    assert steps == [f"XLA: step {step} compiled 1 new graph(s)" for step in (1, 3)]
    assert summary.startswith("XLA: 3 optimizer steps, 2 compilations")


def test_one_device_in_the_callers_process_also_after_a_cpu_backward():
    source = """
        import torch, rankwise
        from tests.strategies.xla.test_training import QUIET, Tied, loader, one_process

        expected = list(one_process(Tied(), loader(8, 4)).parameters())
        module = Tied()
        trainer = rankwise.Trainer(accelerator="xla", max_epochs=1, **QUIET)
        assert (trainer.strategy.plan.strategy, trainer.strategy.plan.launcher) == ("single_xla", "in_process")
        trainer.fit(module, loader(8, 4), loader(3))
        torch.testing.assert_close(list(module.parameters()), expected, atol=1e-5, rtol=0)
        trainer.save_checkpoint("last.ckpt")
        assert b"xla:" not in open("last.ckpt", "rb").read()
        assert len(torch.load("last.ckpt")["optimizer_states"][0]["state"]) == 5
        trainer.validate(module, loader(3), ckpt_path="last.ckpt")
        print("trained")
    """
    assert "trained" in run_script(source).stdout
