"""Each callback, logger, profiler and plugin that Lightning ships, beside stock Lightning. Many share one fit."""

import csv
import json
import tempfile
import warnings
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.tuner import Tuner

import rankwise
import rankwise.pytorch_lightning
from tests.flags import QUIET
from tests.lightning.projects import Regression, loader, on_two_ranks, two_ranks

NEW = "lightning.pytorch"
OLD = "pytorch_lightning"
IS_2_5 = pl.__version__.startswith("2.5.")


class Steady(Regression):
    """The finder and the spike detector read each rank's own loss, so that is made the whole batch's."""

    spike_at = None
    batch_size = 2

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * (1000 if batch_idx == self.spike_at else 1)
        return loss - loss.detach() + self.trainer.strategy.reduce(loss.detach().clone())

    def configure_optimizers(self):
        return super().configure_optimizers()[0]

    def train_dataloader(self):
        return loader(self.trainer.world_size)

    def val_dataloader(self):
        return loader(self.trainer.world_size, rows=13, seed=1)

    test_dataloader = predict_dataloader = val_dataloader


class Writes:
    def __init__(self):
        super().__init__("epoch")

    def write_on_epoch_end(self, trainer, module, predictions, indices):
        rows = [row for batch in indices[0] for row in batch]
        path = Path(trainer.default_root_dir, f"{trainer.global_rank}.rows")
        torch.save(dict(zip(rows, torch.cat(predictions), strict=True)), path)


class Model(Steady, pl.LightningModule):
    pass


class OldModel(Steady, pytorch_lightning.LightningModule):
    pass


class Writer(Writes, pl.callbacks.BasePredictionWriter):
    pass


class OldWriter(Writes, pytorch_lightning.callbacks.BasePredictionWriter):
    pass


def environments(lib):
    return import_module(f"{lib.__name__}.plugins.environments")


def rows_in(batch):
    """Lightning 2.5.0 counts every batch at the size of the latest, and raises where a short one lowers the sum."""
    return 1 if IS_2_5 else len(batch[0])


def halfway(average, present, count):
    return (average + present) / 2


def leave_a_mark(trainer, module):
    Path(trainer.default_root_dir, "lambda.mark").touch()


# Each group gives a Trainer's flags.


def watching(lib, folder):
    c, plugins = lib.callbacks, lib.plugins
    callbacks = [
        *(c.ModelCheckpoint(folder, monitor="val_loss", save_last=True), c.OnExceptionCheckpoint(folder)),
        *(c.EarlyStopping("val_loss", min_delta=10, patience=1), c.Timer({"hours": 1}), c.LearningRateMonitor("step")),
        *(c.DeviceStatsMonitor(), c.ThroughputMonitor(rows_in, window_size=2), c.SpikeDetection(rtol=100)),
        *(c.TQDMProgressBar(), c.ModelSummary(), c.GradientAccumulationScheduler({1: 2})),
        *(c.LambdaCallback(on_fit_end=leave_a_mark), Writer() if lib is pl else OldWriter()),
    ]
    return {
        "callbacks": callbacks,
        "logger": [lib.loggers.CSVLogger(folder, "csv"), lib.loggers.TensorBoardLogger(folder, "board")],
        "profiler": lib.profilers.SimpleProfiler(folder, "profile"),
        "plugins": [
            plugins.TorchCheckpointIO() if IS_2_5 else plugins.AsyncCheckpointIO(),  # no spawn can pickle 2.5.0's
            plugins.DoublePrecision(),
            environments(lib).LightningEnvironment(),
        ],
        "enable_checkpointing": True,
        "enable_progress_bar": True,
        "log_every_n_steps": 1,
        "max_epochs": 5,
    }


def fine_tuning(lib, folder):
    c, plugins = lib.callbacks, lib.plugins
    # Lightning 2.5 has no moving average, and its bar fails with today's rich.
    newer = [c.EMAWeightAveraging(decay=0.5), c.RichProgressBar()] if hasattr(c, "EMAWeightAveraging") else []
    for average in newer[:1]:
        average._kwargs["avg_fn"] = halfway  # its own is a closure, which no spawn can pickle, Lightning's included
    return {
        "callbacks": [c.BackboneFinetuning(1), c.RichModelSummary(), *newer],
        "profiler": lib.profilers.AdvancedProfiler(folder, "profile"),
        "plugins": [plugins.TorchCheckpointIO(), plugins.TorchSyncBatchNorm(), environments(lib).SLURMEnvironment()],
        "enable_progress_bar": True,
    }


def averaging(lib, folder):
    # The profiler's default schedule is a closure too.
    return {
        "callbacks": [lib.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1)],
        "profiler": lib.profilers.PyTorchProfiler(folder, "profile", export_to_chrome=False, schedule=None),
        "plugins": [lib.plugins.MixedPrecision("bf16-mixed", "cpu")],
        "limit_train_batches": 2,
    }


def pruning(lib, folder):
    return {
        "callbacks": [lib.callbacks.ModelPruning("l1_unstructured", amount=0.2)],
        "profiler": lib.profilers.PassThroughProfiler(),
        "plugins": [lib.plugins.FSDPPrecision("32-true")],
    }


def finding_a_rate(lib, folder):
    finder = lib.callbacks.LearningRateFinder(1e-3, 0.5, num_training_steps=14)
    return {"callbacks": [finder], "plugins": [lib.plugins.DeepSpeedPrecision("32-true")], "max_epochs": 4}


def finding_a_batch_size(lib, folder):
    finder = lib.callbacks.BatchSizeFinder(max_trials=2, steps_per_trial=1)
    return {"callbacks": [finder], "plugins": [lib.plugins.HalfPrecision("bf16-true")]}


def spiking(lib, folder):
    return {
        "callbacks": [lib.callbacks.SpikeDetection(), lib.callbacks.OnExceptionCheckpoint(folder)],
        "enable_checkpointing": True,
    }


GROUPS = (watching, fine_tuning, averaging, pruning, finding_a_rate, finding_a_batch_size, spiking)
NOT_RUN_HERE = {
    "test_service_loggers.py runs them offline": {"WandbLogger", "MLFlowLogger", "CometLogger"},
    "it has no offline mode": {"LitLogger"},
    "its service has closed": {"NeptuneLogger"},
    "it needs FastAPI, and only its refusal is tested": {"ServableModuleValidator"},
    "it is a base for the user's module": {"ServableModule"},
    "they need a GPU and their library": {"BitsandbytesPrecision", "TransformerEnginePrecision"},
    "they need torch-xla": {"XLAProfiler", "XLAPrecision", "XLACheckpointIO", "XLAEnvironment"},
    "they need their launcher, or its variables": {
        "KubeflowEnvironment",
        "LSFEnvironment",
        "MPIEnvironment",
        "TorchElasticEnvironment",
    },
    "test_ecosystem.py runs its two methods": {"Tuner"},
}


def test_nothing_that_lightning_ships_is_left_out(tmp_path):
    packages = [
        import_module(f"{NEW}.{name}")
        for name in ("callbacks", "loggers", "profilers", "plugins", "plugins.environments", "tuner", "serve")
    ]
    shipped = {name for package in packages for name in getattr(package, "__all__", vars(package)) if name[0].isupper()}
    values = [value for group in GROUPS for value in group(pl, tmp_path).values()]
    used = [each for value in values for each in (value if isinstance(value, list) else [value])]
    covered = {kind.__name__ for each in used for kind in type(each).__mro__}.union(*NOT_RUN_HERE.values())

    assert shipped - covered <= ({"RichProgressBar", "AsyncCheckpointIO"} if IS_2_5 else set())
    assert [name for name in vars(Tuner) if not name.startswith("_")] == ["scale_batch_size", "lr_find"]


def run(group, namespace, root, placement=None):
    """What the group leaves behind. Without a ``placement``, under stock Lightning."""
    lib, folder = import_module(namespace), Path(root, group.__name__)
    flags = QUIET | {"accelerator": "cpu", "max_epochs": 2, "default_root_dir": folder} | group(lib, folder)
    model = Model() if lib is pl else OldModel()
    model.spike_at = 2 if group is spiking else None
    if placement is None or "deepspeed" in placement["strategy"]:  # neither can run the other's precision
        unfit = lib.plugins.DeepSpeedPrecision if placement is None else lib.plugins.DoublePrecision
        flags["plugins"] = [each for each in flags.get("plugins", []) if not isinstance(each, unfit)]
    ours = rankwise.Trainer if lib is pl else rankwise.pytorch_lightning.Trainer
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", UserWarning)
        trainer = lib.Trainer(devices=1, **flags) if placement is None else ours(**flags, **placement)
        try:
            trainer.fit(model)
            if group is watching:
                trainer.test(model, verbose=False)
                trainer.predict(model)
        except Exception as error:
            return {"error": str(error)} | files_in(folder)
    trainer.strategy.barrier()
    # Ours aside, which say what differs.
    hints = {str(each.message).replace(str(folder), "")[:40] for each in given if "/rankwise/" not in each.filename}
    numbers = {"weights": model.state_dict(), "steps": trainer.global_step, "found": (model.lr, model.batch_size)}
    return {"numbers": numbers, "hints": hints} | files_in(folder)


def files_in(folder):
    names = {path.name.removesuffix(".txt").removesuffix("-0").removesuffix("-1") for path in folder.glob("*")}
    found = {"files": {name for name in names if not name.endswith(".rows")}}
    found["runs"] = sorted(str(path.relative_to(folder)) for path in folder.glob("*/version_*"))
    found["skipped"] = [json.loads(path.read_text()) for path in folder.glob("skip_batches.json")]
    written = {"predictions": {row: each for path in folder.glob("*.rows") for row, each in torch.load(path).items()}}
    for path in folder.glob("csv/*/metrics.csv"):
        with path.open() as file:
            rows = list(csv.DictReader(file))
        found["columns"] = {name for name in rows[0] if "/device/" not in name and "_per_sec" not in name}
        written |= {name: [float(row[name]) for row in rows if row[name]] for name in rows[0] if "loss" in name}
    return found | {"written": written}


def run_all(namespace, root, placement):
    return [run(group, namespace, root, placement) for group in GROUPS]


@cache
def under_stock():
    with tempfile.TemporaryDirectory() as root:
        return run_all(NEW, root, None)


ENGINES = ("deepspeed_stage_2", "deepspeed_stage_3", "ddp_sharded")


@pytest.mark.parametrize(
    ("namespace", "strategy"),
    [
        *((NEW, strategy) for strategy in ("ddp_spawn", "fsdp")),
        (OLD, "auto"),
        *(pytest.param(OLD, each, marks=pytest.mark.optional) for each in ("ddp_spawn", "ddp", "fsdp")),
        *(pytest.param(NEW, each, marks=pytest.mark.optional) for each in ("auto", "ddp", *ENGINES)),
    ],
)
def test_they_leave_what_they_leave_under_stock_lightning_on_one_device(namespace, strategy, tmp_path):
    placement = {"strategy": strategy, "devices": 1 if strategy == "auto" else 2, "timeout": 30}
    work = partial(run_all, namespace, tmp_path, placement)
    results = work() if strategy in ("auto", "ddp_spawn") else on_two_ranks(work)[0]

    differences = []
    for group, found, expected in zip(GROUPS, results, under_stock(), strict=True):
        try:
            compare(group, strategy, found, dict(expected))
        except AssertionError as difference:
            differences.append(f"{group.__name__}: {difference}")
    assert not differences, "\n".join(differences)


def compare(group, strategy, found, expected):
    error, is_sharded = found.pop("error", ""), strategy in ("fsdp", *ENGINES)
    if group is finding_a_batch_size and strategy != "auto":
        assert "not supported with distributed strategies" in error  # Lightning's own refusal
        return
    if group is pruning and is_sharded:
        assert "ModelPruning cannot run under" in error
        return
    assert expected.pop("error", "") in error and bool(error) == (group is spiking), error
    if group is spiking and is_sharded:  # no rank has the whole state to save
        expected["files"] = expected["files"] - {"on_exception.ckpt"}
    assert not (hints := found.pop("hints", set()) - expected.pop("hints", set())), str(hints)
    tolerance = 0 if strategy == "auto" else 0.02 if group is averaging else 1e-5  # that one computes in bfloat16
    for key in ("numbers", "written"):
        torch.testing.assert_close(
            found.pop(key, 0), expected.pop(key, 0), rtol=0, atol=tolerance, check_dtype="deepspeed" not in strategy
        )
    for key in expected.keys() | found.keys():
        assert found[key] == expected[key], str((found[key], expected[key]))


class ServableModuleValidator(pl.Callback):
    """Lightning's cannot be built without FastAPI."""


def test_a_sharded_model_is_not_served_from_one_rank():
    with pytest.raises(rankwise.ConfigurationError, match="ServableModuleValidator cannot run under strategy='fsdp'"):
        two_ranks("fsdp", callbacks=ServableModuleValidator()).fit(Model())
