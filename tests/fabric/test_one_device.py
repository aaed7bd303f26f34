"""What needs no second rank: Fabric's surface, its objects, and the ways in, beside Lightning's own Fabric."""

import copy
import gc
import inspect
import json
import pickle
import weakref
from datetime import timedelta
from pathlib import Path

import lightning as L
import lightning_fabric
import pytest
import torch
from lightning.fabric import plugins, strategies
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities import ThroughputMonitor
from lightning.fabric.wrappers import is_wrapped
from torch import nn
from torch.testing import assert_close

import rankwise
import rankwise.pytorch_lightning
from rankwise import ConfigurationError, Fabric
from rankwise.lightning import register, unregister
from tests.fabric.problem import ROWS, loader, loss_of, plain, set_up, sgd, train
from tests.tasks import network

EXACTLY = {"rtol": 0, "atol": 0}
# Each has been read, and is either replaced or reaches rankwise through fabric.strategy. Read a new one too.
KNOWN = """
    accelerator all_gather all_reduce autocast backward barrier broadcast call clip_gradients device global_rank
    init_module init_tensor is_global_zero launch load load_raw local_rank log log_dict logger loggers no_backward_sync
    node_rank print rank_zero_first run save seed_everything setup setup_dataloaders setup_module setup_optimizers
    sharded_model strategy to_device world_size
"""


@pytest.fixture
def registering():
    yield register
    unregister()


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def arguments(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def test_the_surface_is_the_installed_fabrics():
    ours, stock = Fabric(accelerator="cpu"), L.Fabric(accelerator="cpu")

    assert public(L.Fabric) == public(Fabric) == set(KNOWN.split())
    assert vars(ours).keys() == vars(stock).keys()
    assert arguments(Fabric)[:-1] == arguments(L.Fabric)
    for name, method in inspect.getmembers(L.Fabric, inspect.isfunction):
        # Ours has the arguments of Lightning 2.6 under 2.5 too.
        taken = [
            each for each in arguments(getattr(Fabric, name)) if each[0] != "scheduler" or each in arguments(method)
        ]
        assert name == "__init__" or taken == arguments(method), name
    mine, theirs = (
        [*set_up(each), each.setup_dataloaders(loader()), each.strategy.precision] for each in (ours, stock)
    )
    for own, other in zip(mine, theirs, strict=True):
        assert public(other) - public(own) == set()
    assert all(map(is_wrapped, mine[:3]))
    assert isinstance(mine[1], torch.optim.SGD)
    assert dict(mine[0].named_parameters()).keys() == dict(theirs[0].named_parameters()).keys()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("auto", "SingleDevice"), ("ddp", "DDP"), ("ddp_sharded", "DDP"), ("fsdp", "FSDP"), ("deepspeed", "DeepSpeed")],
)
def test_the_strategy_counts_as_fabrics_and_has_its_members(name, kind):
    strategy = Fabric(accelerator="cpu", strategy=name).strategy
    kinds = ("SingleDevice", "FSDP", "DeepSpeed")
    stock = strategies.SingleDeviceStrategy() if name == "auto" else strategies.DDPStrategy()

    assert isinstance(strategy, getattr(strategies, f"{kind}Strategy"))
    assert [each for each in kinds if isinstance(strategy, getattr(strategies, f"{each}Strategy"))] in ([kind], [])
    assert [member for member in public(stock) if not hasattr(strategy, member)] == []


def whole_script(fabric):
    with fabric.init_module():
        model = network()
        model.insert(1, nn.Dropout(0.2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    if "scheduler" in inspect.signature(fabric.setup).parameters:  # not in Lightning 2.5.0
        model, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
    else:
        model, optimizer = fabric.setup(model, optimizer)
    batches, seen = fabric.setup_dataloaders(torch.utils.data.DataLoader(ROWS, 5, shuffle=True)), []
    for _ in range(2):
        for index, batch in enumerate(batches):
            with fabric.no_backward_sync(model, index % 2 == 1):
                fabric.backward(loss := loss_of(model, batch))
            if index % 2 == 0:
                norm = fabric.clip_gradients(model, optimizer, max_norm=0.3, norm_type=2 + index)
                optimizer.step()
                seen += [loss.detach(), norm, next(model.parameters()).grad.clone()]
                optimizer.zero_grad()
                scheduler.step()
    return seen, model.state_dict(), optimizer.state_dict()["state"], fabric.all_gather(len(batches))


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true"])
def test_one_device_is_bit_for_bit_as_stock(precision):
    ours, stock = (kind(accelerator="cpu", precision=precision) for kind in (Fabric, L.Fabric))

    assert_close(ours.launch(whole_script), whole_script(stock), **EXACTLY)
    assert isinstance(ours.strategy.precision, type(stock.strategy.precision))


def test_checkpoints_pass_between_ours_and_stock():
    for writer, reader in [(Fabric, L.Fabric), (L.Fabric, Fabric)]:
        first, second = writer(accelerator="cpu"), reader(accelerator="cpu")
        batches = list(loader())
        model, optimizer = set_up(first)
        train(model, optimizer, batches[:2], first.backward)
        first.save("a.ckpt", {"model": model, "optimizer": optimizer, "step": 2, "note": "x"})
        model, optimizer = set_up(second, seed=1)
        rest = second.load("a.ckpt", state := {"model": model, "optimizer": optimizer, "step": 0})

        assert (state["step"], rest["note"], state["model"]) == (2, "x", model)
        assert_close(train(model, optimizer, batches[2:], second.backward), plain(), **EXACTLY)


def test_save_and_load_take_filters_plugins_and_bare_weights():
    class InMemory(plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self.kept = copy.deepcopy(checkpoint)

        def load_checkpoint(self, path, **_):
            return self.kept

    fabric = Fabric(accelerator="cpu")
    model = fabric.setup(network())
    fabric.save("biases.ckpt", {"model": model}, filter={"model": lambda name, _: "bias" in name})
    fabric.save("bare.ckpt", network(1).state_dict())
    fabric.load_raw("bare.ckpt", model)

    assert list(fabric.load("biases.ckpt")["model"]) == ["0.bias", "2.bias"]
    assert_close(torch.load("bare.ckpt"), model.state_dict())
    with pytest.raises(KeyError, match="'absent'"):
        fabric.load("biases.ckpt", {"absent": 0})
    with pytest.raises(RuntimeError, match="2 missing from it"):
        fabric.load("biases.ckpt", {"model": model})
    assert_close(model.state_dict(), network(1).state_dict())
    with pytest.raises(FileNotFoundError):
        fabric.load("absent.ckpt")
    fabric = Fabric(accelerator="cpu", plugins=InMemory())
    fabric.save("nowhere", {"step": 3})
    assert (fabric.load("nowhere"), Path("nowhere").exists()) == ({"step": 3}, False)


def test_loggers_callbacks_and_a_lightning_module_work():
    heard = []

    class Listener:
        def on_after_setup(self, fabric, module):
            heard.append(is_wrapped(module))

        def on_after_optimizer_step(self, strategy, optimizer):
            heard.append("stepped")

    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            self.log("loss", loss := loss_of(self.net, batch))
            self.manual_backward(loss)
            self.optimizers().step()

    fabric = Fabric(accelerator="cpu", callbacks=Listener(), loggers=CSVLogger("logs", flush_logs_every_n_steps=1))
    task = Task()
    model, _ = fabric.setup(task, sgd(task.parameters()))
    model.training_step(batch := next(iter(loader())))
    fabric.logger.finalize("success")

    assert heard == [True, "stepped"]
    assert "loss" in Path(fabric.logger.log_dir, "metrics.csv").read_text()
    assert_close(task.net.state_dict(), plain([batch]))
    assert ThroughputMonitor(fabric).world_size == 1


def test_copies_are_independent_and_a_dropped_fabric_frees_its_model():
    fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
    model, optimizer = set_up(fabric)
    average, before = copy.deepcopy(model), model(ROWS.tensors[0])
    train(model, optimizer, loader(), fabric.backward)

    assert_close(average(ROWS.tensors[0]), before, **EXACTLY)
    assert type(pickle.loads(pickle.dumps(model))) is nn.Sequential
    assert pickle.loads(pickle.dumps(fabric)).strategy.plan.precision == "bf16-mixed"
    module = weakref.ref(model.module)
    del fabric, model, optimizer, average, before
    gc.collect()
    assert module() is None


def test_loss_scaling_skips_an_overflow_and_refuses_a_direct_backward():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    fabric = Fabric(accelerator="cpu", plugins=plugins.MixedPrecision("16-mixed", "cpu", scaler))
    model, optimizer = set_up(fabric)
    fabric.backward(loss_of(model, ROWS.tensors))
    assert not fabric.clip_gradients(model, optimizer, max_norm=1.0).isfinite()
    optimizer.step()
    fabric.save("a.ckpt", {"optimizer": optimizer})
    other = Fabric(accelerator="cpu", precision="16-mixed")
    other.load("a.ckpt", {"optimizer": set_up(other)[1]})

    assert_close(model.state_dict(), network().state_dict(), **EXACTLY)
    assert other.strategy.precision.scaler.get_scale() == 2.0**39
    with pytest.raises(RuntimeError, match=r"Call `fabric.backward\(loss\)`"):
        loss_of(model, ROWS.tensors).backward()


def one_epoch(fabric):
    return train(*set_up(fabric), fabric.setup_dataloaders(loader()), fabric.backward)


def test_steps_are_timed_with_and_without_a_launch():
    unlaunched, launched = Fabric(accelerator="cpu"), Fabric(accelerator="cpu", timeline="timeline.json")
    one_epoch(unlaunched)
    assert [unlaunched.strategy.timings()[key] for key in ("steps", "samples")] == [4, 24]
    launched.launch(one_epoch)
    assert [launched.strategy.timings()[key] for key in ("steps", "samples")] == [4, 24]
    assert [each["name"] for each in json.loads(Path("timeline.json").read_text())["traceEvents"]].count("step") == 4


@pytest.mark.parametrize("kind", [L.Fabric, Fabric])
def test_a_foreign_file_and_an_unpicklable_value_raise_what_torch_does(kind):
    Path("text.ckpt").write_text("no checkpoint")

    with pytest.raises(pickle.UnpicklingError):
        kind(accelerator="cpu").load("text.ckpt")
    with pytest.raises(TypeError, match="cannot pickle"):
        kind(accelerator="cpu").save("a.ckpt", {"rows": (row for row in ROWS)})


def test_a_fabric_of_several_nodes_looks_for_them_when_it_is_launched():
    fabric = Fabric(accelerator="cpu", devices=2, num_nodes=2)

    assert fabric.world_size == 4
    for launch in (fabric.launch, lambda: fabric.launch(one_epoch)):
        with pytest.raises(ValueError, match="num_nodes=2, but no scheduler was found"):
            launch()


def test_a_tensor_of_no_model_can_be_trained():
    fabric, point = Fabric(accelerator="cpu"), torch.ones(2, requires_grad=True)
    optimizer = fabric.setup_optimizers(torch.optim.SGD([point], 0.25))
    fabric.backward(point.square().sum())
    optimizer.step()

    assert point.tolist() == [0.5, 0.5]


def test_fabrics_own_objects_are_translated():
    def core(**flags):
        return Fabric(accelerator="cpu", devices=2, **flags).strategy.core

    ddp = core(strategy=strategies.DDPStrategy(start_method="spawn", timeout=timedelta(seconds=7), bucket_cap_mb=3))
    assert (ddp.plan.launcher, ddp.plan.options.timeout, ddp.wrapper_options) == ("spawn", 7, {"bucket_cap_mb": 3})
    fsdp = core(strategy=strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}, sharding_strategy="SHARD_GRAD_OP"))
    assert (fsdp.reshard_after_forward, fsdp.plan.options.checkpoint_format) == (False, "sharded")
    assert fsdp.auto_wrap_policy is not None
    assert core(strategy=strategies.DeepSpeedStrategy(stage=3)).stage == 3
    assert (
        core(strategy=strategies.DataParallelStrategy(precision=plugins.DoublePrecision())).plan.precision == "64-true"
    )
    assert core(strategy=strategies.DataParallelStrategy()).plan.distributed_type == "dp"
    assert core(plugins=[plugins.HalfPrecision("bf16-true"), LightningEnvironment()]).plan.precision == "bf16-true"
    assert Fabric(strategy=strategies.SingleDeviceStrategy("cpu")).strategy.plan.distributed_type == "single_device"


def test_the_flags_of_fabrics_command_line_count(monkeypatch):
    for name, value in {"CLI_USED": "1", "PRECISION": "64", "DEVICES": "1", "NUM_NODES": "1"}.items():
        monkeypatch.setenv(f"LT_{name}", value)

    assert Fabric(accelerator="cpu").strategy.plan.precision == "64-true"


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda: Fabric(timeuot=3), ValueError, "Did you mean 'timeout'"),
        (lambda: Fabric(plugins=object()), ConfigurationError, "is not a plugin"),
        (lambda: Fabric(strategy=lightning_fabric.strategies.DDPStrategy()), ValueError, "do not mix"),
        (lambda: Fabric(accelerator="cpu", devices=2).setup(network()), RuntimeError, r"must call `.launch\(\)`"),
        (lambda: Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn").launch(), TypeError, "needs the function"),
        (lambda: Fabric(accelerator="cpu", strategy="auto_fit").launch(), ValueError, r"fabric.launch\(train\)"),
        (lambda: (one := Fabric()).setup(one.setup(network())), ValueError, "only once"),
        (lambda: Fabric().no_backward_sync(network()), TypeError, "set up the model first"),
        (lambda: Fabric().setup(network().to("meta"), move_to_device=False), ConfigurationError, "0.weight is on meta"),
    ],
)
def test_bad_input_is_refused(use, error, words):
    with pytest.raises(error, match=words):
        use()


class Counting(L.Fabric):
    setups = 0

    def setup(self, *args, **kwargs):
        self.setups += 1
        return super().setup(*args, **kwargs)

    def run(self):
        weights = train(*set_up(self), self.setup_dataloaders(loader(self.world_size)), self.backward)
        return self.setups, self.world_size, weights


def test_register_reaches_both_namespaces_and_subclasses_and_can_be_undone(registering):
    registering(precision="64-true")
    fabrics = [L.Fabric(), lightning_fabric.Fabric(), rankwise.pytorch_lightning.Fabric(), Fabric()]
    registering(strategy="ddp_spawn", devices=2, accelerator="cpu", timeout=60)
    subclassed = Counting()
    unregister()

    for fabric in fabrics:
        assert fabric.setup(network())(ROWS.tensors[0]).dtype is torch.float32
        assert fabric.strategy.core.module[0].weight.dtype is torch.float64
    assert_close(subclassed.run(), (1, 2, plain()))
    assert type(L.Fabric(accelerator="cpu").strategy) is strategies.SingleDeviceStrategy


def test_a_strategy_of_the_users_own_is_left_to_lightning(registering):
    class Own(strategies.SingleDeviceStrategy):
        pass

    registering()
    for kind in (Fabric, L.Fabric):
        fabric = kind(strategy=(own := Own()))
        assert fabric.strategy is own
        assert_close(train(*set_up(fabric), fabric.setup_dataloaders(loader()), fabric.backward), plain())
    with pytest.raises(ConfigurationError, match="timeout=3 would have no effect"):
        Fabric(strategy=Own(), timeout=3)
