"""``rankwise.Trainer`` as a class: what editors, parsers, subclasses and pickle make of it."""

import ast
import copy
import inspect
import pickle
import sys
import warnings
from dataclasses import fields

import hydra
import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

import rankwise
import rankwise.pytorch_lightning
from rankwise import ConfigurationError
from rankwise.lightning import signature
from rankwise.lightning.bridge import Bridge
from rankwise.options import Options
from tests.flags import QUIET
from tests.lightning.projects import Model, OldNamespaceModel, assert_same_weights, loader, trained_by_stock

BOTH = pytest.mark.parametrize(
    ("ours", "stock"),
    [(rankwise.Trainer, pl.Trainer), (rankwise.pytorch_lightning.Trainer, pytorch_lightning.Trainer)],
    ids=["lightning", "pytorch_lightning"],
)


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is not each.VAR_KEYWORD}


@BOTH
def test_the_signature_is_lightnings_and_then_our_options(ours, stock):
    assert issubclass(ours, stock)
    assert list(defaults_of(ours).items())[: len(defaults_of(stock))] == list(defaults_of(stock).items())
    assert set(defaults_of(ours)) == {*defaults_of(stock), "cluster", *(option.name for option in fields(Options))}
    assert inspect.signature(ours.fit) == inspect.signature(stock.fit)


def test_editors_see_every_keyword_with_its_default():
    nodes = ast.walk(ast.parse(inspect.getsource(signature.Keywords)))
    stub = next(node for node in nodes if isinstance(node, ast.FunctionDef)).args
    written = {name.arg: ast.literal_eval(value) for name, value in zip(stub.kwonlyargs, stub.kw_defaults, strict=True)}
    assert defaults_of(rankwise.Trainer).items() <= written.items()


@BOTH
def test_options_reach_the_plan(ours, stock):
    trainer = ours(devices=2, accelerator="cpu", timeout=12, exact_eval=False, requeue_signal=None, cluster="local")
    options = trainer.strategy.plan.options
    assert (options.timeout, options.exact_eval, options.requeue_signal) == (12, False, None)
    assert not isinstance(stock(**QUIET).strategy, Bridge)


def test_a_misspelt_keyword_gets_its_closest_match():
    with pytest.raises(TypeError, match=r"'max_epoch'. Did you mean 'max_epochs'") as caught:
        rankwise.Trainer(max_epoch=1)
    assert isinstance(caught.value, ConfigurationError)


@pytest.mark.parametrize("call", ["fit", "validate", "test", "predict"])
def test_a_module_of_the_other_namespace_is_told_the_right_import(call):
    with pytest.raises(ConfigurationError, match=r"from rankwise.pytorch_lightning import Trainer"):
        getattr(rankwise.Trainer(**QUIET), call)(OldNamespaceModel(), loader())
    with pytest.raises(ConfigurationError, match="from rankwise import Trainer"):
        getattr(rankwise.pytorch_lightning.Trainer(**QUIET), call)(model=torch.compile(Model(), backend="eager"))


def test_a_strategy_of_the_other_namespace_is_told_the_right_import():
    with pytest.raises(ConfigurationError, match="DDPStrategy comes from pytorch_lightning"):
        rankwise.Trainer(strategy=pytorch_lightning.strategies.DDPStrategy())


class ProjectTrainer(rankwise.Trainer):
    def __init__(self, patience: int = 3, **kwargs):
        super().__init__(**kwargs)
        self.patience = patience


class LibraryTrainer(pl.Trainer):
    def __init__(self, flavour="plain", **kwargs):
        super().__init__(**kwargs)
        self.flavour = flavour


class Combined(rankwise.Trainer, LibraryTrainer):
    pass


def test_it_combines_with_a_librarys_subclass():
    trainer = Combined(flavour="sweet", devices=2, accelerator="cpu", timeout=5)
    assert (trainer.flavour, trainer.strategy.plan.options.timeout, trainer.world_size) == ("sweet", 5, 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize(
    ("trainer_class", "model_class"), [(ProjectTrainer, Model), (rankwise.pytorch_lightning.Trainer, OldNamespaceModel)]
)
def test_a_copy_trains_like_the_original_and_copies_again_after_fit(clone, trainer_class, model_class):
    trainer, model = clone(trainer_class(accelerator="cpu", max_epochs=1, **QUIET)), model_class()
    trainer.fit(model, loader())
    assert_same_weights(model, trained_by_stock(max_epochs=1))
    assert type(clone(trainer)) is trainer_class
    assert clone(trainer).global_step == 4


class CommandLineModel(Model):
    def train_dataloader(self):
        return loader()


@pytest.fixture
def no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


@pytest.mark.usefixtures("no_arguments")
def test_lightning_cli_fits_and_its_saved_config_loads_again(tmp_path):
    args = ["fit", "--trainer.accelerator=cpu", "--trainer.max_epochs=1", "--trainer.timeout=7", "--trainer.patience=9"]
    cli = LightningCLI(CommandLineModel, trainer_class=ProjectTrainer, args=args, seed_everything_default=False)
    assert_same_weights(cli.model, trained_by_stock(max_epochs=1))
    saved = next(tmp_path.rglob("config.yaml"))
    again = LightningCLI(CommandLineModel, trainer_class=ProjectTrainer, args=["fit", f"--config={saved}"]).trainer
    assert (again.patience, again.max_epochs, again.strategy.plan.options.timeout) == (9, 1, 7)


@pytest.mark.usefixtures("no_arguments")
@pytest.mark.parametrize(
    "strategy",
    [
        ["--trainer.strategy=ddp_spawn_find_unused_parameters_true"],
        [
            "--trainer.strategy=lightning.pytorch.strategies.DDPStrategy",
            "--trainer.strategy.start_method=spawn",
            "--trainer.strategy.dict_kwargs.find_unused_parameters=true",
        ],
        [
            "--trainer.strategy=rankwise.strategies.DDP",
            "--trainer.strategy.find_unused_parameters=true",
            "--trainer.launcher=spawn",
        ],
    ],
)
def test_the_defaults_that_lightning_cli_passes_are_not_choices(strategy, monkeypatch):
    monkeypatch.setenv("RANKWISE_TIMEOUT", "44")
    args = ["--trainer.accelerator=cpu", "--trainer.devices=2", *strategy]
    core = LightningCLI(CommandLineModel, trainer_class=rankwise.Trainer, args=args, run=False).trainer.strategy.core
    assert (core.plan.launcher, core.plan.options.timeout, core.find_unused_parameters) == ("spawn", 44, True)


def test_hydra_instantiates_it_with_nested_targets():
    config = OmegaConf.create(
        """
        _target_: rankwise.Trainer
        accelerator: cpu
        devices: 2
        timeout: 9
        strategy: {_target_: lightning.pytorch.strategies.DDPStrategy, static_graph: true}
        plugins: [{_target_: lightning.pytorch.plugins.DoublePrecision}]
        """
    )
    trainer = hydra.utils.instantiate(config)
    assert (trainer.world_size, trainer.precision, trainer.strategy.plan.options.timeout) == (2, "64-true", 9)
    assert trainer.strategy.core.wrapper_options == {"static_graph": True}


def test_init_module_warns_only_where_the_strategy_builds_the_model_itself():
    with warnings.catch_warnings():
        trainer = rankwise.Trainer(accelerator="cpu", devices=2, precision="64-true", **QUIET)
        warnings.simplefilter("error")
        with trainer.init_module():
            assert Model().head.weight.dtype is torch.float64
