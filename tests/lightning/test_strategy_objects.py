"""The strategy names and objects that projects already pass."""

import logging
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import DoublePrecision, TorchCheckpointIO
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    StrategyRegistry,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import MixedPrecision

import rankwise
from rankwise import ConfigurationError
from rankwise.lightning import register, unregister
from rankwise.registry import STRATEGIES
from tests.flags import QUIET
from tests.lightning.projects import Model, assert_same_weights, loader, trained_by_stock, two_ranks


def build(strategy, **flags):
    return rankwise.Trainer(strategy=strategy, **{"accelerator": "cpu", "devices": 2} | QUIET | flags)


@pytest.mark.parametrize("name", sorted(StrategyRegistry))
def test_each_of_lightnings_names_is_ours_with_the_same_meaning(name):
    presets = StrategyRegistry[name]["init_params"]
    presets = {key: value for key, value in presets.items() if key != "remote_device"}  # ours follows the offload
    if any(part in name for part in ("xla", "tpu", "nvme")):  # these need torch-xla, or a /local_nvme
        assert STRATEGIES.entry(name).presets == presets
        return
    core = build(name, devices=1 if name == "single_device" else 2).strategy.core
    assert core.plan.strategy == name
    assert (
        f"{core.plan.distributed_type.replace('_', '')}strategy" == StrategyRegistry[name]["strategy"].__name__.lower()
    )
    ours = {"start_method": core.plan.launcher.replace("subprocess", "popen"), **STRATEGIES.entry(name).presets}
    assert presets.items() <= ours.items()


def test_ddp_strategy_keeps_its_options():
    strategy = DDPStrategy(
        find_unused_parameters=True,
        bucket_cap_mb=3,
        ddp_comm_hook=default_hooks.allreduce_hook,
        ddp_comm_wrapper=default_hooks.fp16_compress_wrapper,
        process_group_backend="gloo",
        timeout=timedelta(seconds=77),
        start_method="forkserver",
    )
    core = build(strategy, timeout=77).strategy.core
    assert (core.find_unused_parameters, core.wrapper_options) == (True, {"bucket_cap_mb": 3})
    assert (core.comm_hook, core.comm_wrapper) == (default_hooks.allreduce_hook, default_hooks.fp16_compress_wrapper)
    assert (core.plan.launcher, core.plan.options.timeout, core.plan.options.process_group_backend) == (
        "spawn",
        77,
        "gloo",
    )


def test_lightnings_default_timeout_is_not_a_choice(monkeypatch):
    monkeypatch.setenv("RANKWISE_TIMEOUT", "44")
    assert build(DDPStrategy()).strategy.plan.options.timeout == 44


class OwnIO(TorchCheckpointIO):
    pass


def test_the_plugins_and_devices_inside_a_strategy_count():
    io, accelerator = OwnIO(), CPUAccelerator()
    strategy = DDPStrategy(accelerator, [torch.device("cpu")] * 3, checkpoint_io=io, precision_plugin=DoublePrecision())
    trainer = rankwise.Trainer(strategy=strategy, accelerator="cpu", **QUIET)
    assert (trainer.world_size, trainer.precision) == (3, "64-true")
    assert (trainer.strategy.checkpoint_io, trainer.accelerator) == (io, accelerator)


def test_single_device_strategy_names_its_device():
    plan = rankwise.Trainer(strategy=SingleDeviceStrategy("cpu"), **QUIET).strategy.plan
    assert (plan.strategy, plan.accelerator, plan.world_size) == ("single_device", "cpu", 1)
    with pytest.raises(ConfigurationError, match=r"means devices=\[3\], but devices=\[1\] was passed"):
        rankwise.Trainer(strategy=SingleDeviceStrategy("cuda:3"), accelerator="gpu", devices=[1])


def test_another_trainers_strategy_serves_a_second_trainer():
    first = build(DDPStrategy(static_graph=True))
    second = build(first.strategy, devices=3)
    assert (first.world_size, second.world_size, second.strategy.core.wrapper_options) == (2, 3, {"static_graph": True})


def test_another_trainers_strategy_brings_its_precision_and_checkpoint_plugin():
    io = TorchCheckpointIO()
    first = build("ddp", precision="64-true", plugins=io)
    second = build(first.strategy)
    assert (second.precision, second.strategy.checkpoint_io) == ("64-true", io)
    assert build(first.strategy, precision="bf16-mixed").precision == "bf16-mixed"


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (lambda: DDPStrategy(model_averaging_period=4), {}, r"DDPStrategy\(model_averaging_period=4\) cannot be"),
        (lambda: DDPStrategy(start_method="thread"), {}, "start_method='thread'"),
        (lambda: DDPStrategy(find_unused=True), {}, "find_unused=True"),
        (lambda: DDPStrategy(start_method="fork"), {"launcher": "spawn"}, "but launcher='spawn' was passed"),
        (lambda: DDPStrategy(timeout=timedelta(seconds=5)), {"timeout": 6}, "but timeout=6 was passed"),
        (lambda: DDPStrategy(precision_plugin=DoublePrecision()), {"precision": 32}, "but precision=32 was passed"),
        (lambda: SingleDeviceStrategy("cpu"), {}, "but devices=2 was passed"),
        (lambda: FSDPStrategy(ignored_states=[nn.Linear(1, 1)]), {}, r"FSDPStrategy\(ignored_states="),
        (lambda: DeepSpeedStrategy(offload_parameters=True), {}, "offloads parameters to cpu, which stage 2 cannot"),
        (lambda: FSDPStrategy(state_dict_type="local"), {}, "state_dict_type='local'"),
    ],
)
def test_an_option_that_we_cannot_honour_is_named(make, flags, message):
    with pytest.raises(ConfigurationError, match=message):
        build(make(), **flags)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"cpu_offload": True}, {"cpu_offload": True, "hybrid": False, "reshard_after_forward": True}),
        ({"sharding_strategy": "SHARD_GRAD_OP"}, {"reshard_after_forward": False}),
        ({"sharding_strategy": "NO_SHARD"}, {"shard_size": 1}),
        ({"sharding_strategy": "HYBRID_SHARD", "auto_wrap_policy": {nn.Linear}}, {"hybrid": True}),
        ({"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)}, {"shard_size": 2}),
    ],
)
def test_fsdp_strategy_keeps_its_layout(given, expected):
    assert expected.items() <= vars(build(FSDPStrategy(**given), devices=4).strategy.core).items()


def test_deepspeed_strategy_keeps_its_arguments():
    strategy = DeepSpeedStrategy(
        stage=3, offload_optimizer=True, pin_memory=True, reduce_bucket_size=1234, thread_count=3
    )
    config = build(strategy).strategy.core.config
    zero = config["zero_optimization"]
    assert (zero["stage"], zero["reduce_bucket_size"], config["aio"]["thread_count"]) == (3, 1234, 3)
    assert (zero["offload_optimizer"]["device"], zero["offload_optimizer"]["pin_memory"]) == ("cpu", True)
    scaled = build(
        DeepSpeedStrategy(zero_optimization=False, initial_scale_power=7), precision="16-mixed"
    ).strategy.core
    assert (scaled.stage, scaled.config["fp16"]) == (0, {"initial_scale_power": 7})


def test_deepspeed_strategy_keeps_its_config_file_and_is_left_unchanged(tmp_path):
    path = tmp_path / "my config.json"
    path.write_bytes(b'{\r\n"zero_optimization": {"stage": 1, "allgather_bucket_size": 5e8}\r\n}')
    strategy = DeepSpeedStrategy(config=path)
    zero = build(strategy).strategy.core.config["zero_optimization"]
    assert (zero["stage"], repr(zero["allgather_bucket_size"])) == (1, "500000000")
    assert repr(strategy.config) == "{'zero_optimization': {'stage': 1, 'allgather_bucket_size': 500000000.0}}"


def test_fsdp_strategy_keeps_its_dtypes_and_format_and_names_what_has_no_effect():
    mixed = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, buffer_dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="has no effect") as caught:
        core = build(
            FSDPStrategy(mixed_precision=mixed, state_dict_type="sharded", forward_prefetch=True)
        ).strategy.core
    assert [str(each.message).partition("=")[0] for each in caught] == [
        "FSDPStrategy(mixed_precision.buffer_dtype",
        "FSDPStrategy(forward_prefetch",
    ]
    assert (core.param_dtype, core.reduce_dtype) == (torch.bfloat16, torch.float32)
    assert (core.plan.precision, core.plan.options.checkpoint_format) == ("bf16-mixed", "sharded")


@pytest.mark.parametrize(
    "make",
    [
        lambda: DDPStrategy(ddp_comm_hook=default_hooks.allreduce_hook, static_graph=True),
        lambda: FSDPStrategy(auto_wrap_policy={nn.Linear}, activation_checkpointing_policy={nn.Sequential}),
        lambda: DeepSpeedStrategy(stage=3, logging_batch_size_per_gpu=99),
    ],
    ids=["ddp", "fsdp", "deepspeed"],
)
def test_a_translated_strategy_trains_like_one_device(make):
    model = Model()
    two_ranks(make(), max_epochs=2).fit(model, loader(2))
    assert_same_weights(model, trained_by_stock(max_epochs=2))


class ThirdPartys(SingleDeviceStrategy):
    steps = 0

    def training_step(self, *args, **kwargs):
        self.steps += 1
        return super().training_step(*args, **kwargs)


@pytest.fixture
def registered_with_lightning():
    stock_ddp = StrategyRegistry["ddp"]
    for name in ("theirs", "ddp"):
        StrategyRegistry.register(name, ThirdPartys, override=True)
    yield
    StrategyRegistry.remove("theirs")
    StrategyRegistry["ddp"] = stock_ddp


@pytest.mark.usefixtures("registered_with_lightning")
@pytest.mark.parametrize("strategy", [ThirdPartys(), "Theirs", "ddp"], ids=["instance", "name", "overridden name"])
def test_a_third_partys_strategy_passes_through_with_one_notice(strategy, caplog):
    caplog.set_level(logging.INFO, "rankwise")
    trainer, model = build(strategy, devices=1, max_epochs=1), Model()
    trainer.fit(model, loader())
    assert (type(trainer.strategy), trainer.strategy.steps) == (ThirdPartys, 4)
    assert isinstance(strategy, str) or trainer.strategy is strategy
    [notice] = [record.getMessage() for record in caplog.records if record.name == "rankwise"]
    assert "Lightning runs it untouched" in notice
    assert_same_weights(model, trained_by_stock(max_epochs=1), tolerance=0)


class TweakedDDP(DDPStrategy):
    pass


class TweakedModelParallel(ModelParallelStrategy):
    pass


@pytest.mark.parametrize("kind", [TweakedDDP, TweakedModelParallel])
def test_subclasses_pass_through(kind):
    strategy = kind()
    assert build(strategy).strategy is strategy


def test_our_options_are_never_dropped_in_silence_on_the_way_through(caplog):
    with pytest.raises(ConfigurationError, match="exact_eval=False would have no effect"):
        build(TweakedDDP(), exact_eval=False)
    caplog.set_level(logging.INFO, "rankwise")
    register(timeout=5, devices=3)
    try:
        assert pl.Trainer(strategy=TweakedDDP(), accelerator="cpu", **QUIET).num_devices == 3
    finally:
        unregister()
    assert "and without timeout=5" in caplog.text
