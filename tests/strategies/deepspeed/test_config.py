"""Configs as people write and save them. Every error here comes before any process starts."""

import inspect
import json
from pathlib import Path

import pytest
from lightning.pytorch.strategies import DeepSpeedStrategy

import rankwise
from rankwise import ConfigurationError
from rankwise.strategies import DeepSpeed
from rankwise.strategies.deepspeed.settings import assign
from tests.flags import QUIET
from tests.strategies.deepspeed.support import Module, loader

TEXT = '{\n  "zero_optimization": {\n    "stage": 3,\n    "reduce_bucket_size": 5e8\n  }\n}\n'


def saved(content, name="my configs/ds config.json"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def connect(strategy, **flags):
    return rankwise.connect(strategy=strategy, accelerator="cpu", devices=2, **flags)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_alike_however_they_were_saved(encoding, newline):
    config = DeepSpeed(config=saved(TEXT.replace("\n", newline).encode(encoding))).config

    assert json.dumps(config) == '{"zero_optimization": {"stage": 3, "reduce_bucket_size": 500000000}}'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\r\n  "fp16": {}\r\n  "bf16": {}\r\n}', "line 3, column 3: Expecting ','"),
        ('{"fp16": {},\n}', "line [12].*trailing comma"),
        ('{\n// stage\n"fp16": {}}', "line 2, column 1.*no comments"),
        ("{'fp16': {}}", "line 1, column 2.*double quotes"),
        ('{"fp16": {"enabled": True}}', "column 22.*true, false and null"),
        ('{"fp16": {},\n "bf16": {"fp16": 1},\n "fp16": {}}', 'line 3, column 2: the key "fp16" appears twice'),
        ('{"gradient_clipping": NaN}', "column 23: NaN is not a JSON number"),
        ('{"gradient_clipping": 1e999}', "gradient_clipping=inf"),
        ('{"wandb": {"team": "caf\xe9"}}'.encode("cp1252"), "line 1, column 24: this is not utf-8"),
        ('{"fp16": {"enab', "line 1, column 11: Unterminated string"),
        (" \n", "is empty"),
        ("[1]", "holds a JSON list"),
        pytest.param("[" * 100_000, "column 33: nested deeper than the limit of 32", id="deep"),
        pytest.param(" " * 2**20 + "{}", "larger than the limit of 1 MiB", id="large"),
    ],
)
def test_a_malformed_file_is_named_with_the_place_and_the_cause(content, message):
    with pytest.raises(ConfigurationError, match=f"ds config.json.*{message}"):
        DeepSpeed(config=saved(content))


def test_brackets_and_colons_inside_strings_are_only_text():
    name = '[{"a": NaN, "a": ' * 40

    assert DeepSpeed(config=saved(json.dumps({"wandb": {"team": name}}))).config["wandb"] == {"team": name}


def test_a_missing_file_a_folder_and_a_dict_that_holds_itself():
    circular = {}
    circular["fp16"] = circular
    for config, message in [
        ("no.json", "No such file"),
        (".", "Is a directory"),
        (circular, "deeper than 32"),
        (3, "dict"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            DeepSpeed(config=config)


def test_the_variable_gives_the_config_unless_one_is_passed(monkeypatch):
    monkeypatch.setenv("PL_DEEPSPEED_CONFIG_PATH", str(saved(TEXT)))

    assert connect("deepspeed").stage == 3
    assert DeepSpeed(config={}).stage == 2
    with pytest.raises(ConfigurationError, match=r"PL_DEEPSPEED_CONFIG_PATH=.*stage=3, but the strategy has stage=1"):
        connect("deepspeed_stage_1")


def test_arguments_add_to_a_config_and_leave_the_users_dict_alone():
    given = {"zero_optimization": {"stage": "auto", "cpu_offload": True}, "_comment": "mine"}

    config = DeepSpeed(stage=3, config=given, offload_parameters=True, max_in_cpu=1e6, hysteresis=1).config

    assert given["zero_optimization"] == {"stage": "auto", "cpu_offload": True}
    assert config["fp16"] == {"hysteresis": 1}
    assert config["zero_optimization"] == {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu", "max_in_cpu": 1_000_000},
    }


def test_lightnings_arguments_make_the_config_that_lightning_makes():
    parameters = inspect.signature(DeepSpeedStrategy).parameters
    of_the_trainer = {"accelerator", "parallel_devices", "cluster_environment", "precision_plugin"}
    arguments = {name: each.default for name, each in parameters.items() if name not in of_the_trainer}
    arguments |= {"stage": 3, "offload_optimizer": True, "offload_parameters": True}

    config = connect(DeepSpeed(**arguments)).config

    assert config.pop("fp16")["initial_scale_power"] == 16
    assert config == DeepSpeedStrategy(**arguments).config
    assert connect(DeepSpeed(config=config)).stage == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 4}, "stage=4, which is no ZeRO stage"),
        ({"stage": "3"}, "stage='3'.*whole number"),
        ({"overlap_comm": "no"}, "True or False"),
        ({"offload_optimiser": True}, "Did you mean 'offload_optimizer'"),
        ({"stage": 2, "offload_parameters": True}, "stage 2 cannot do. Use stage=3"),
        ({"offload_optimizer": True, "offload_optimizer_device": "disk"}, "offloads optimizer state to 'disk'"),
        ({"nvme_path": "/tmp"}, "nvme_path='/tmp' has no effect"),
        (
            {"stage": 3, "offload_optimizer": True, "offload_optimizer_device": "nvme", "nvme_path": "no"},
            "not a folder",
        ),
        ({"exclude_frozen_parameters": True}, "exclude_frozen_parameters=True is not supported"),
        ({"config": {"zero_optimisation": {}}}, "Did you mean 'zero_optimization'"),
        (
            {"config": {"zero_optimization": {"stge": 3}}},
            "unknown key 'stge' in zero_optimization. Did you mean 'stage'",
        ),
        ({"config": {"zero_optimization": {"reduce_bucket_size": "big"}}}, "reduce_bucket_size='big'"),
        ({"config": {"zero_optimization": 3}}, "must be an object"),
        ({"config": {"fp16": {"initial_scale_power": "16"}}}, "initial_scale_power='16'. Give a number"),
        ({"config": {"train_batch_size": 0}}, "train_batch_size=0"),
        ({"config": {"tensor_parallel": {"autotp_size": 2}}}, "data parallelism only"),
        ({"config": {"bf16": {"enabled": True}}}, r"bf16\.enabled=True, but precision='32-true'"),
        ({"config": {"optimizer": {"type": "Lamb"}}}, "cannot be built from a config"),
        ({"config": {"optimizer": {"type": "AdamW", "params": {"lr": -1}}}}, "Invalid learning rate"),
        ({"config": {"scheduler": {"type": "WarmUp"}}}, "Did you mean 'WarmupLR'"),
    ],
)
def test_bad_settings_are_refused_when_connecting(options, message):
    with pytest.raises(ConfigurationError, match=message):
        connect(DeepSpeed(**options))


def test_a_misspelt_key_at_any_depth_is_refused_with_the_nearest_one():
    for path, value, meant in [
        ("optimizer.param", {"lr": 1e-5}, "params"),
        ("optimizer.params.weight_decy", "auto", "weight_decay"),
        ("scheduler.parms", {}, "params"),
        ("scheduler.params.warmup_steps", 3, "warmup_num_steps"),
        ("activation_checkpointing.cpu_checkpoint", True, "cpu_checkpointing"),
        ("torch_autocast.enable", True, "enabled"),
        ("data_types.grad_acum_dtype", "fp32", "grad_accum_dtype"),
        ("aio.blocksize", 1024, "block_size"),
        ("flops_profiler.enable", True, "enabled"),
        ("checkpoint.parallel_write.pipeline_stages", True, "pipeline_stage"),
        ("timers.throughput.synchronised", False, "synchronized"),
        ("bf16.enable", "auto", "enabled"),
        ("wandb.projet", None, "project"),
        ("zero_optimization.stage3_prefetch_bucket", "auto", "stage3_prefetch_bucket_size"),
        ("zero_optimization.offload_optimizer.devise", "cpu", "device"),
        ("zero_optimization.leaf_module.name", ["moe"], "names"),
    ]:
        config = {"optimizer": {"type": "AdamW"}, "scheduler": {"type": "WarmupLR"}}
        assign(config, path, value)
        block, _, key = path.rpartition(".")
        with pytest.raises(ConfigurationError, match=f"unknown key '{key}' in {block}. Did you mean '{meant}'"):
            connect(DeepSpeed(config=config))


def test_the_keys_that_deepspeed_takes_are_accepted():
    from deepspeed.profiling.config import DeepSpeedFlopsProfilerConfig
    from deepspeed.runtime.activation_checkpointing.config import ACT_CHKPT_DEFAULT
    from deepspeed.runtime.model_checkpointing.config import get_checkpoint_config
    from deepspeed.runtime.swap_tensor.aio_config import AIO_DEFAULT_DICT

    config = {
        "activation_checkpointing": ACT_CHKPT_DEFAULT | {"_why": "a comment"},
        "aio": AIO_DEFAULT_DICT,
        "flops_profiler": vars(DeepSpeedFlopsProfilerConfig({})),
        "checkpoint": get_checkpoint_config({"checkpoint": {"writer": {}}}),
        "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2, "consecutive_hysteresis": False},
        "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": "auto", "adam_w_mode": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_type": "linear"}},
        "zero_optimization": {
            "stage": 3,
            "offload_param": {"device": "cpu", "pin_memory": True},
            "stage3_max_live_parameters": 1e9,
            "prefetch_bucket_size": "auto",
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }

    assert connect(DeepSpeed(config=config)).stage == 3


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"gradient_accumulation_steps": 4}, {"accumulate_grad_batches": 2}, "steps=4, but accumulate_grad_batches=2"),
        ({"train_batch_size": 24}, {"global_batch_size": 12}, "train_batch_size=24, but global_batch_size=12"),
        ({"gradient_clipping": 1.5}, {"gradient_clip_val": 0.5}, "clipping=1.5, but gradient_clip_val=0.5"),
        ({"gradient_clipping": 1}, {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}, "clips by value"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-mixed"}, "enabled=False, but precision='bf16-mixed'"),
    ],
)
def test_a_config_that_contradicts_a_trainer_flag_shows_both(config, flags, message):
    strategy = DeepSpeed(config=config, launcher="spawn")

    with pytest.raises(ConfigurationError, match=message) as caught:
        rankwise.Trainer(strategy=strategy, accelerator="cpu", devices=2, **QUIET, **flags).fit(
            Module(), loader([0], 2)
        )

    assert caught.value.__cause__ is None  # which would be the traceback of a rank
