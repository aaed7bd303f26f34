"""Lightning's callbacks, loggers and tools on two ranks, against stock Lightning on one device."""

import csv
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks, profilers
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rankwise
from rankwise import ConfigurationError
from rankwise.strategies import Needs
from tests.flags import QUIET
from tests.lightning.projects import (
    Model,
    assert_same_weights,
    loader,
    on_two_ranks,
    stock_trainer,
    trained_by_stock,
    two_ranks,
)

ENGINES = pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_3", "fsdp"])


class ReadsGradients(Model):
    def __init__(self, norm=False):
        super().__init__(norm)
        self.example_input_array = torch.zeros(2, 5)
        self.backbone[0].bias.requires_grad_(False)

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))
        self.head.weight.grad[0].zero_()


class Data(pl.LightningDataModule):
    def __init__(self, folder):
        super().__init__()
        self.notes = Path(folder, "prepared.txt")

    def prepare_data(self):
        with self.notes.open("a") as notes:
            notes.write("once")

    def setup(self, stage):
        assert self.notes.read_text() == "once"

    def train_dataloader(self):
        return loader(self.trainer.world_size)

    def val_dataloader(self):
        return loader(self.trainer.world_size, rows=13, seed=1)


class Summary(callbacks.ModelSummary):
    def summarize(self, table, total, trainable, size, *args, **kwargs):
        columns = dict(table)
        self.seen = [columns["Params"], columns["Out sizes"], total, trainable, size]

    def state_dict(self):
        return {"seen": getattr(self, "seen", None)}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def fit_with_everything(make_trainer, folder):
    folder.mkdir()
    summary, stopping = Summary(max_depth=-1), callbacks.EarlyStopping("val_loss", min_delta=10, patience=2)
    timer, best = (
        callbacks.Timer({"hours": 1}),
        callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True),
    )
    more = [callbacks.LearningRateMonitor("step"), callbacks.GradientAccumulationScheduler({1: 3, 2: 2})]
    trainer = make_trainer(
        max_epochs=9,
        callbacks=[summary, stopping, timer, best, callbacks.TQDMProgressBar(), *more],
        logger=[CSVLogger(folder, "csv"), TensorBoardLogger(folder, "board")],
        log_every_n_steps=1,
        gradient_clip_val=0.5,
        profiler="simple",
        enable_checkpointing=True,
        enable_progress_bar=True,
    )
    model = ReadsGradients(norm=True)
    trainer.fit(model, Data(folder))
    assert 0 < timer.time_elapsed("train") < 3600
    with (folder / "csv/version_0/metrics.csv").open() as file:
        rows = [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]
    board = EventAccumulator(str(folder / "board/version_0")).Reload()
    exact = {
        "summary": summary.seen,
        "stopped": (stopping.stopped_epoch, trainer.global_step),
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*.ckpt")),
        "best": Path(best.best_model_path).name,
        "runs": sorted(str(path.relative_to(folder)) for path in folder.glob("*/version_*")),
    }
    close = {
        "csv": rows,
        "board": {tag: [(each.step, each.value) for each in board.Scalars(tag)] for tag in board.Tags()["scalars"]},
        "best": (best.best_model_score, torch.load(best.best_model_path)["state_dict"]),
        "weights": model.state_dict(),
    }
    return exact, close


@ENGINES
def test_callbacks_and_loggers_see_and_write_what_they_do_on_one_device(strategy, tmp_path):
    expected, expected_numbers = fit_with_everything(stock_trainer, tmp_path / "stock")
    actual, numbers = fit_with_everything(
        lambda **flags: two_ranks(strategy, sync_batchnorm=True, **flags), tmp_path / "ours"
    )
    assert expected["stopped"] == (2, 8)
    assert "grad_2.0_norm/head.weight" in expected_numbers["board"]
    assert actual == expected
    torch.testing.assert_close(numbers, expected_numbers, rtol=0, atol=1e-5)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "ddp_sharded"])
def test_gradients_are_whole_in_the_hook_where_only_they_are_partitioned(strategy):
    model = ReadsGradients()
    two_ranks(strategy, max_epochs=1, gradient_clip_val=0.5).fit(model, loader(2))
    assert_same_weights(model, trained_by_stock(ReadsGradients(), max_epochs=1, gradient_clip_val=0.5))


class ClipsByItself(Model):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.2)
        self.clip_gradients(optimizer, 0.1, "norm")


class ClipsInTheHook(Model):
    def on_before_optimizer_step(self, optimizer):
        self.clip_gradients(optimizer, 0.1, "norm")


@pytest.mark.parametrize("make", [ClipsByItself, ClipsInTheHook])
@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "ddp_sharded", "fsdp"])
def test_clipping_in_the_modules_own_hooks_uses_the_whole_norm(strategy, make):
    model = make()
    two_ranks(strategy, max_epochs=1).fit(model, loader(2))
    assert_same_weights(model, trained_by_stock(make(), max_epochs=1))


class ClipsAfterBackward(Model):
    def on_after_backward(self):
        if self.trainer.fit_loop.epoch_loop.batch_idx % 2:
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_1", "deepspeed_stage_2", "ddp_sharded"])
def test_gradients_are_whole_after_the_last_backward_of_a_step(strategy):
    model, flags = ClipsAfterBackward(), {"max_epochs": 1, "accumulate_grad_batches": 2}
    two_ranks(strategy, **flags).fit(model, loader(2))
    assert_same_weights(model, trained_by_stock(ClipsAfterBackward(), **flags))


class DropsAStep(Model):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 1:
            self.zero_grad()


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3", "ddp_sharded", "fsdp"])
def test_gradients_that_a_hook_drops_leave_the_weights_alone(strategy):
    model = DropsAStep()
    two_ranks(strategy, max_epochs=1).fit(model, loader(2))
    assert_same_weights(model, trained_by_stock(DropsAStep(), max_epochs=1))


@pytest.mark.parametrize("strategy", ["ddp", "ddp_sharded", "fsdp"])
def test_training_goes_on_after_a_dropped_step_under_loss_scaling(strategy):
    precision = rankwise.Precision("scaled", scale_loss=True)  # in float32, so that the weights can be compared
    model = DropsAStep()
    two_ranks(strategy, max_epochs=1, precision=precision).fit(model, loader(2))
    assert_same_weights(model, trained_by_stock(DropsAStep(), max_epochs=1))


# After its extra BatchNorm epoch Lightning steps once more on stale gradients, which DeepSpeed does not keep.
@pytest.mark.parametrize(("strategy", "norm"), [("ddp", True), ("deepspeed_stage_3", False), ("fsdp", True)])
def test_stochastic_weight_averaging(strategy, norm):
    def flags():
        return {"max_epochs": 3, "callbacks": [callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1)]}

    model = Model(norm)
    two_ranks(strategy, sync_batchnorm=True, **flags()).fit(model, loader(2))
    assert_same_weights(model, trained_by_stock(Model(norm), **flags()))


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="new in Lightning 2.6")
@ENGINES
def test_a_moving_average_is_validated_saved_and_resumed(strategy):
    def flags(folder):
        average = callbacks.WeightAveraging()
        every_epoch = callbacks.ModelCheckpoint(folder, filename="{epoch}", save_top_k=-1)
        return {"max_epochs": 2, "callbacks": [average, every_epoch], "enable_checkpointing": True}

    expected, stock = Model(), stock_trainer(**flags("stock"))
    stock.fit(expected, loader(), loader(seed=1))
    model, trainer = Model(), two_ranks(strategy, **flags("ours"))
    trainer.fit(model, loader(2), loader(2, seed=1), ckpt_path="stock/epoch=0.ckpt")
    assert_same_weights(model, expected)
    torch.testing.assert_close(trainer.callback_metrics["val_loss"], stock.callback_metrics["val_loss"])
    for key in ("state_dict", "current_model_state"):
        assert_same_weights(*(torch.load(f"{folder}/epoch=1.ckpt")[key] for folder in ("ours", "stock")))


class Unscheduled(Model):
    def configure_optimizers(self):
        return super().configure_optimizers()[0]


@ENGINES
def test_a_backbone_unfrozen_later_trains(strategy):
    model = Unscheduled()
    two_ranks(strategy, max_epochs=3, callbacks=[callbacks.BackboneFinetuning(1)]).fit(model, loader(2))
    expected = trained_by_stock(Unscheduled(), max_epochs=3, callbacks=[callbacks.BackboneFinetuning(1)])
    assert not torch.equal(expected.backbone[0].weight, Model().backbone[0].weight)
    assert_same_weights(model, expected)


class FixedParameters(rankwise.Strategy):
    needs = Needs(unfreezing=False)


class BuiltLate(Model):
    def configure_model(self):
        pass


@pytest.mark.parametrize(
    ("strategy", "model", "callback"),
    [
        (FixedParameters(), Model, callbacks.BackboneFinetuning(1)),
        ("fsdp", Model, callbacks.ModelPruning("l1_unstructured")),
        ("fsdp", BuiltLate, callbacks.StochasticWeightAveraging(0.1)),
    ],
)
def test_what_an_engine_cannot_support_is_refused_by_name_before_any_rank_starts(strategy, model, callback):
    with pytest.raises(ConfigurationError, match=f"{type(callback).__name__} cannot run under strategy="):
        two_ranks(strategy, callbacks=[callback], max_epochs=1).fit(model(), loader(2))


class BringsPruning(Model):
    def configure_callbacks(self):
        return callbacks.ModelPruning("l1_unstructured")


def test_a_callback_that_the_module_brings_is_refused_too():
    with pytest.raises(ConfigurationError, match="ModelPruning cannot run under strategy='fsdp'"):
        two_ranks("fsdp", max_epochs=1).fit(BringsPruning(), loader(2))


class SameOnEveryRank(Model):
    """The finder steers by rank zero's loss, so that is made the whole batch's."""

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss - loss.detach() + self.trainer.strategy.reduce(loss.detach().clone())


def find_rate_and_fit(trainer):
    model, data = SameOnEveryRank(), loader(trainer.world_size)
    finder = Tuner(trainer).lr_find(model, data, min_lr=1e-3, max_lr=0.5, num_training=16)
    assert_same_weights(model, Model(), tolerance=0)
    trainer.fit(model, data)
    assert not list(Path().glob(".lr_find*"))
    return finder.results, model.lr, model.state_dict()


def find_rate_in_a_script(strategy):
    return find_rate_and_fit(rankwise.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=4, **QUIET))


@ENGINES
def test_the_tuner_finds_the_rate_that_one_device_finds(strategy):
    expected = find_rate_and_fit(stock_trainer(max_epochs=4))
    assert expected[1] != Model().lr
    for found in on_two_ranks(find_rate_in_a_script, strategy):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_the_tuners_result_comes_back_from_spawned_ranks():
    expected = find_rate_and_fit(stock_trainer(max_epochs=4))
    torch.testing.assert_close(find_rate_and_fit(two_ranks(max_epochs=4)), expected, rtol=0, atol=1e-5)


class ChoosesBatchSize(Model):
    batch_size = 2

    def train_dataloader(self):
        return torch.utils.data.DataLoader(loader().dataset, batch_size=self.batch_size)

    val_dataloader = train_dataloader


def test_the_batch_size_finder_works_on_one_device_and_says_that_it_cannot_on_two():
    found = []
    for trainer in (stock_trainer(max_epochs=1), rankwise.Trainer(accelerator="cpu", max_epochs=1, **QUIET)):
        model = ChoosesBatchSize()
        size = Tuner(trainer).scale_batch_size(model, max_trials=3)
        trainer.fit(model)
        found.append((size, trainer.global_step, model.state_dict()))
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=0)
    with pytest.raises(ValueError, match="Tuning the batch size is currently not supported"):
        Tuner(two_ranks()).scale_batch_size(ChoosesBatchSize())


def fast_dev_run(strategy, profiler):
    model, rich = Model(), [callbacks.RichModelSummary()]
    if pl.__version__ != "2.5.0":  # its bar fails with today's rich, on one device too
        rich.append(callbacks.RichProgressBar())
    flags = {"fast_dev_run": 2, "callbacks": rich, "profiler": profiler(".", "time")}
    rankwise.Trainer(strategy=strategy, accelerator="cpu", devices=2, **flags).fit(model, loader(2), loader(2))
    return model.state_dict()


@pytest.mark.parametrize(
    ("strategy", "profiler"),
    [
        ("ddp", profilers.PyTorchProfiler),
        ("deepspeed_stage_3", profilers.AdvancedProfiler),
        ("fsdp", profilers.SimpleProfiler),
    ],
)
def test_fast_dev_run_with_the_rich_bar_and_a_profiler(strategy, profiler, tmp_path):
    for weights in on_two_ranks(fast_dev_run, strategy, profiler):
        assert_same_weights(weights, trained_by_stock(fast_dev_run=2))
    reports = sorted(tmp_path.glob("fit-time-*.txt"))
    assert [path.name for path in reports] == ["fit-time-0.txt", "fit-time-1.txt"]
    assert "Profiler Report" in reports[0].read_text()


def fit_compiled(strategy):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = Model()
    trainer = rankwise.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **QUIET)
    trainer.fit(torch.compile(model, backend=backend), loader(2))
    trainer.save_checkpoint("compiled.ckpt")
    return len(graphs), model.state_dict()


@ENGINES
def test_a_compiled_module_trains_through_its_graphs(strategy):
    expected = trained_by_stock(max_epochs=1)
    for graphs, weights in on_two_ranks(fit_compiled, strategy):
        assert graphs > 0
        assert_same_weights(weights, expected)
    assert_same_weights(torch.load("compiled.ckpt")["state_dict"], expected)
