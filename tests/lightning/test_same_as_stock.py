"""On one device, our Trainer does exactly what Lightning's does."""

import inspect

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch

import rankwise
import rankwise.pytorch_lightning
from tests.flags import SILENT
from tests.lightning.projects import Model, OldNamespaceModel, assert_same_weights, loader

NAMESPACES = {
    "lightning": (pl, Model, lambda: rankwise.Trainer),
    "pytorch_lightning": (pytorch_lightning, OldNamespaceModel, lambda: rankwise.pytorch_lightning.Trainer),
}
CASES = {
    "defaults": {},
    "accumulation and clipping": {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05},
    "clipping by value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "validation within epochs": {"val_check_interval": 2, "limit_val_batches": 2, "max_steps": 7},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
    "bf16-mixed": {"precision": "bf16-mixed"},
    "bf16-true": {"precision": "bf16-true"},
    "64-true": {"precision": 64},
    "overfitting": {"overfit_batches": 2},
    "fast_dev_run": {"fast_dev_run": 2},
}


def recording(base, names, calls, label):
    """A subclass that notes each call of the named hooks, with the trainer's state."""

    def hook(name):
        def method(self, *args, **kwargs):
            calls.append((label, name, torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
            return getattr(base, name)(self, *args, **kwargs)

        method.__signature__ = inspect.signature(getattr(base, name))
        return method

    return type(base.__name__, (base,), {name: hook(name) for name in names})


def public_methods(*classes):
    return {
        name for kind in classes for name, value in vars(kind).items() if inspect.isfunction(value) and name[0] != "_"
    }


def run_everything(package, model_class, trainer_class, folder, flags):
    calls, logged = [], []

    class Logger(package.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            logged.append((step, metrics))

    class Data(package.LightningDataModule):
        def train_dataloader(self):
            return loader(rows=37, shuffle=True)

        def val_dataloader(self):
            return loader(rows=19, seed=1)

        test_dataloader = predict_dataloader = val_dataloader

    hooks = package.core.hooks
    steps = {"training_step", "validation_step", "test_step", "predict_step", "backward", "optimizer_step"}
    others = {"configure_optimizers", "configure_gradient_clipping", "optimizer_zero_grad", "lr_scheduler_step"}
    names = public_methods(hooks.ModelHooks, hooks.CheckpointHooks) - {"configure_sharded_model"} | steps | others
    model = recording(model_class, names, calls, "module")(norm=True, dropout=0.2)
    data = recording(Data, public_methods(hooks.DataHooks), calls, "data")()
    callback = recording(package.Callback, public_methods(package.Callback), calls, "callback")()
    torch.manual_seed(1)
    trainer = trainer_class(
        accelerator="cpu",
        max_epochs=2,
        callbacks=[callback],
        log_every_n_steps=1,
        default_root_dir=folder,
        **SILENT | {"logger": Logger()},
        **flags,
    )
    trainer.fit(model, data)
    fitted = dict(trainer.callback_metrics)
    best = None if trainer.fast_dev_run else "best"
    results = [
        trainer.validate(model, data, verbose=False),
        trainer.test(model, data, ckpt_path=best, verbose=False),
        trainer.predict(model, data),
        fitted,
        trainer.global_step,
        torch.rand(1),
    ]
    return calls, logged, results, model


def assert_same_run(namespace, flags, tmp_path, manual=False):
    package, model_class, ours = NAMESPACES[namespace]
    if manual:
        model_class = type("Manual", (model_class,), {"training_step": manual_step, "automatic_optimization": False})
    *expected, expected_results, expected_model = run_everything(
        package, model_class, package.Trainer, tmp_path / "a", flags
    )
    *actual, results, model = run_everything(package, model_class, ours(), tmp_path / "b", flags)
    assert len(expected[0]) > 100
    assert actual[0] == expected[0]
    assert actual[1] == expected[1]
    torch.testing.assert_close(results, expected_results, rtol=0, atol=0)
    assert_same_weights(model, expected_model, tolerance=0)


def manual_step(self, batch, batch_idx):
    optimizer, loss = self.optimizers(), self.loss(batch)
    optimizer.zero_grad()
    self.manual_backward(loss)
    self.clip_gradients(optimizer, 0.1, "norm")
    optimizer.step()
    self.log("train_loss", loss)


@pytest.mark.parametrize("case", CASES)
def test_hook_order_logged_values_and_weights_equal_lightnings(case, tmp_path):
    assert_same_run("lightning", CASES[case], tmp_path)


def test_manual_optimization_equals_lightnings(tmp_path):
    assert_same_run("lightning", {}, tmp_path, manual=True)


def test_the_other_namespace_equals_its_own_trainer(tmp_path):
    assert_same_run("pytorch_lightning", CASES["accumulation and clipping"], tmp_path)
