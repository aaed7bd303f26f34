"""Every public member of the strategy and of its parts, beside the installed Lightning's. A new one fails here."""

import inspect
import os
import pickle
import signal

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks.throughput_monitor import _plugin_to_compute_dtype
from lightning.pytorch.plugins import environments
from torch.distributed import ReduceOp

import rankwise
import rankwise.pytorch_lightning
from tests.flags import ON_CPU
from tests.health.jobs import in_processes, like_torchrun
from tests.lightning.projects import Model, loader, on_two_ranks
from tests.lightning.test_plugins import SRUN


def parts(trainer):
    strategy = trainer.strategy
    return {
        "strategy": strategy,
        "accelerator": trainer.accelerator,
        "precision": trainer.precision_plugin,
        "launcher": strategy.launcher,
        "environment": getattr(strategy, "cluster_environment", None),
    }


def public(part):
    return [name for name in dir(part) if not name.startswith("_")]


def untaken_arguments(stock, ours):
    """The arguments of Lightning's method that ours does not take, by name and in their places."""
    wanted, taken = (inspect.signature(method).parameters for method in (stock, ours))
    if any(each.kind is each.VAR_POSITIONAL for each in taken.values()) and list(taken) == ["args", "kwargs"]:
        return []
    places = [name for name, each in wanted.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    moved = [name for place, name in enumerate(places) if list(taken)[place : place + 1] != [name]]
    optional = [name for name, each in wanted.items() if each.default is not each.empty]
    return moved + [name for name in optional if name not in taken or taken[name].default is inspect.Parameter.empty]


def shortfalls(stock, ours):
    found = []
    for (label, theirs), part in zip(parts(stock).items(), parts(ours).values(), strict=True):
        if theirs is not None and not isinstance(part, type(theirs)):
            found.append(f"{label} is no {type(theirs).__name__}")
        for name in public(theirs):
            if not hasattr(part, name):
                found.append(f"{label}.{name} is missing")
            elif inspect.isroutine(method := getattr(theirs, name)):
                found += [f"{label}.{name}({each})" for each in untaken_arguments(method, getattr(part, name))]
    return found


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("lib", "kind"), [(pl, rankwise.Trainer), (pytorch_lightning, rankwise.pytorch_lightning.Trainer)]
)
def test_every_part_has_lightnings_class_members_and_arguments(lib, kind, precision):
    for flags in ({"devices": 1}, *({"devices": 2, "strategy": name} for name in ("ddp", "ddp_spawn", "ddp_fork"))):
        stock, ours = (each(precision=precision, **flags, **ON_CPU) for each in (lib.Trainer, kind))

        assert shortfalls(stock, ours) == shortfalls(stock, pickle.loads(pickle.dumps(ours))) == []
        dtype_of = lib.callbacks.throughput_monitor._plugin_to_compute_dtype
        assert dtype_of(ours.precision_plugin) is dtype_of(stock.precision_plugin)


class OwnPrecision(pl.plugins.HalfPrecision):
    def __init__(self):
        super().__init__("bf16-true")
        self.note = "kept"


class OwnEnvironment(environments.LightningEnvironment):
    queue = "short"


SLURM = SRUN | {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "train"}


@pytest.mark.parametrize(
    ("variables", "plugins"),
    [
        (SLURM, list),
        (SLURM, lambda: environments.SLURMEnvironment(requeue_signal=signal.SIGHUP)),
        (like_torchrun(2)[0] | {"TORCHELASTIC_RUN_ID": "none"}, list),
        ({}, lambda: [OwnEnvironment(), OwnPrecision()]),
    ],
    ids=["slurm", "slurm's plugin", "torchrun", "subclasses"],
)
def test_so_have_those_of_a_scheduler_and_those_that_the_user_passed(variables, plugins):
    os.environ.update(variables)
    stock, ours = (kind(devices=2, plugins=plugins(), **ON_CPU) for kind in (pl.Trainer, rankwise.Trainer))

    assert shortfalls(stock, ours) == []
    assert _plugin_to_compute_dtype(ours.precision_plugin) is _plugin_to_compute_dtype(stock.precision_plugin)
    for name in ("auto_requeue", "requeue_signal", "queue", "creates_processes_externally"):
        assert getattr(parts(ours)["environment"], name, None) == getattr(parts(stock)["environment"], name, None)


# Meaning.


def dtypes_inside(context):
    with context:
        return torch.get_default_dtype(), (torch.ones(1, 1) @ torch.ones(1, 1)).dtype


def calls(trainer):
    """How to call each method that answers something, inside a fit."""
    rank, optimizer = trainer.global_rank, trainer.optimizers[0]

    def own():
        return torch.tensor([1.0 + rank, 5.0 - rank])

    def clipped(clip):
        clip(optimizer, 0.01 if clip.__name__.endswith("value") else 0.1)
        return [each.grad.clone() for each in trainer.lightning_module.parameters()]

    operations = ("mean", "avg", "sum", ReduceOp.SUM, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.PRODUCT)
    contexts = ("tensor_init", "module_init", "model_sharded", "forward", "train_step", "val_step", "test_step")
    return {
        "reduce": lambda f: [f(3), f(own() * 1j, None, "sum"), *(f(own(), reduce_op=each) for each in operations)],
        "all_gather": lambda f: [f(own()), f(own()[0]), f(own() * 1j), f(own().requires_grad_(), sync_grads=True)],
        "broadcast": lambda f: [f({"rank": rank}), f(own(), src=trainer.world_size - 1)],
        "reduce_boolean_decision": lambda f: [f(rank == 0), f(rank == 0, all=False)],
        "barrier": lambda f: f("a name"),
        **dict.fromkeys(("batch_to_device", "convert_input", "convert_output"), lambda f: f([own(), own().long()])),
        "convert_module": lambda f: f(torch.nn.Linear(1, 1)).weight.dtype,
        "optimizer_state": lambda f: f(optimizer),
        "main_params": lambda f: [each.detach().clone() for each in f(optimizer)],
        **dict.fromkeys(("clip_grad_by_norm", "clip_grad_by_value", "clip_gradients"), clipped),
        **{f"{name}_context": lambda f: dtypes_inside(f()) for name in (*contexts, "predict_step")},
        "autocast_context_manager": lambda f: dtypes_inside(f()),
        "get_device_stats": lambda f: sorted(f(trainer.strategy.root_device)),
        **dict.fromkeys(("parse_devices", "get_parallel_devices"), lambda f: f(2)),
        **dict.fromkeys(("global_rank", "local_rank", "node_rank", "world_size", "detect", "name"), lambda f: f()),
        **dict.fromkeys(("auto_device_count", "is_available", "determine_ddp_device_ids"), lambda f: f()),
        **dict.fromkeys(("state_dict", "lightning_module_state_dict"), lambda f: f()),
        "set_global_rank": lambda f: f(rank),
        "set_world_size": lambda f: f(trainer.world_size),
        "validate_settings": lambda f: f(trainer.num_devices, trainer.num_nodes),
    }


# These change the run, so whole runs compare them: test_same_as_stock.py, test_bridge.py and the checkpoints' tests.
STEPS_OF_A_RUN = {
    *("connect", "launch", "kill", "setup", "setup_device", "setup_environment", "setup_distributed", "teardown"),
    *("setup_optimizers", "setup_precision_plugin", "set_world_ranks", "configure_ddp", "model_to_device"),
    *("process_dataloader", "training_step", "validation_step", "test_step", "predict_step", "post_training_step"),
    *("pre_backward", "backward", "post_backward", "block_backward_sync", "unscale_gradients", "optimizer_step"),
    *("save_checkpoint", "load_checkpoint", "remove_checkpoint", "on_save_checkpoint", "on_load_checkpoint"),
    *("load_state_dict", "load_model_state_dict", "load_optimizer_state_dict", "on_train_batch_start", "on_exception"),
    *(f"on_{stage}_{edge}" for stage in ("train", "validation", "test", "predict") for edge in ("start", "end")),
    *("register_strategies", "register_accelerators"),
}
OTHER_PARTS = ("launcher", "cluster_environment")


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, torch.view_as_real(value.detach().cdouble()).round(decimals=4).tolist()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if key != "fused"}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    is_plain = value is None or isinstance(value, int | float | str | torch.device | torch.dtype)
    return value if is_plain else value.__class__.__name__


class Asks(pl.Callback):
    def __init__(self, names):
        self.names = names

    def on_before_optimizer_step(self, trainer, module, optimizer):
        how, self.answers = calls(trainer), {}
        for label, part in parts(trainer).items():
            for name in sorted(set(self.names[label]) - STEPS_OF_A_RUN - set(OTHER_PARTS)):
                member = getattr(part, name)
                self.answers[f"{label}.{name}"] = comparable(how[name](member) if inspect.isroutine(member) else member)


def answers_of_both(devices, precision):
    flags = {"devices": devices, "precision": precision, "max_steps": 2, **ON_CPU}
    names = {label: public(part) for label, part in parts(pl.Trainer(**flags)).items()}
    answers = []
    for kind in (rankwise.Trainer, pl.Trainer):  # Lightning's finds the ranks running
        kind(callbacks=(asks := Asks(names)), **flags).fit(Model(), loader(devices, rows=8))
        answers.append(asks.answers)
    return answers


@pytest.mark.parametrize(
    ("devices", "precision"), [(1, "32-true"), (1, "bf16-true"), (1, "bf16-mixed"), (2, "32-true"), (2, "64-true")]
)
def test_every_member_means_what_it_does_in_lightning(devices, precision):
    ranks = [answers_of_both(1, precision)] if devices == 1 else on_two_ranks(answers_of_both, 2, precision)

    for ours, stock in ranks:
        assert len(stock) > 40
        different = {name: (ours[name], stock[name]) for name in stock if ours[name] != stock[name]}
        assert not different, str(different)


def test_the_precision_plugins_state_is_the_loss_scale():
    def plugin():
        return pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))

    ours = rankwise.Trainer(plugins=plugin(), **ON_CPU).precision_plugin
    assert ours.state_dict() == plugin().state_dict()
    ours.load_state_dict(plugin().state_dict() | {"scale": 8.0})
    assert ours.scaler.get_scale() == 8.0


def port_and_size(value):
    return int(os.environ["MASTER_PORT"]), torch.distributed.get_world_size(), value


def test_the_launcher_runs_any_function_on_the_port_that_the_environment_named():
    strategy = rankwise.Trainer(strategy="ddp_spawn", devices=2, timeout=60, **ON_CPU).strategy
    port = strategy.cluster_environment.main_port

    assert strategy.all_gather(torch.ones(3)).shape == (3,)
    assert strategy.launcher.launch(port_and_size, value=7) == (port, 2, 7)


def set_up_by_hand():
    trainer = rankwise.Trainer(devices=2, max_steps=1, timeout=60, **ON_CPU)
    trainer.strategy.setup_environment()
    trainer.strategy.launcher.launch(lambda: None, trainer=trainer)
    total = trainer.strategy.reduce(torch.ones(()), reduce_op="sum").item()
    trainer.fit(Model(), loader(2))
    return total, trainer.global_step


def test_a_library_can_join_the_ranks_before_the_fit():
    assert in_processes(like_torchrun(2), set_up_by_hand) == [(2, 1)] * 2


@pytest.mark.parametrize("name", ["num_nodes", "parallel_devices", "cluster_environment", "precision_plugin"])
def test_what_the_plan_has_fixed_cannot_be_replaced_in_silence(name):
    strategy = rankwise.Trainer(devices=2, **ON_CPU).strategy
    setattr(strategy, name, getattr(strategy, name))

    with pytest.raises(rankwise.ConfigurationError, match=f"{name} cannot be set to 3"):
        setattr(strategy, name, 3)
