import dataclasses
import os
from datetime import timedelta

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rankwise
from rankwise import ConfigurationError
from rankwise.connector import Flags, Machine, resolve
from rankwise.registry import PRECISIONS, STRATEGIES
from rankwise.strategies import DDP

CPU = Machine(devices={}, cores=8, version_of=lambda name: "99")
GPUS = dataclasses.replace(CPU, devices={"cuda": 4})
MAC = dataclasses.replace(CPU, devices={"mps": 1})
NOTEBOOK = dataclasses.replace(CPU, interactive=True)
TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "none",
    "RANK": "3",
    "WORLD_SIZE": "4",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "2",
    "GROUP_RANK": "1",
    "GROUP_WORLD_SIZE": "2",
    "MASTER_ADDR": "node0",
    "MASTER_PORT": "29500",
}


def plan_for(machine=CPU, env=None, **flags):
    named = {field.name for field in dataclasses.fields(Flags)}
    options = {name: flags.pop(name) for name in list(flags) if name not in named}
    return resolve(Flags(**flags, options=options), env or {}, machine)


@pytest.mark.parametrize(
    ("machine", "flags", "expected"),
    [
        (CPU, {}, ("single_device", "cpu", (0,), "in_process")),
        (CPU, {"devices": "2"}, ("ddp", "cpu", (0, 1), "subprocess")),
        (CPU, {"devices": -1}, ("single_device", "cpu", (0,), "in_process")),
        (CPU, {"devices": 2, "strategy": " DDP_Spawn"}, ("ddp", "cpu", (0, 1), "spawn")),
        (CPU, {"devices": 3, "strategy": "deepspeed_stage_3"}, ("deepspeed", "cpu", (0, 1, 2), "subprocess")),
        (GPUS, {}, ("ddp", "cuda", (0, 1, 2, 3), "subprocess")),
        (GPUS, {"devices": "-1", "accelerator": "GPU"}, ("ddp", "cuda", (0, 1, 2, 3), "subprocess")),
        (GPUS, {"devices": [0, 2]}, ("ddp", "cuda", (0, 2), "subprocess")),
        (GPUS, {"devices": "3, 1"}, ("ddp", "cuda", (3, 1), "subprocess")),
        (GPUS, {"devices": "2,"}, ("single_device", "cuda", (2,), "in_process")),
        (GPUS, {"strategy": "single_device"}, ("single_device", "cuda", (0,), "in_process")),
        (GPUS, {"accelerator": "cpu"}, ("single_device", "cpu", (0,), "in_process")),
        (GPUS, {"devices": [0, 0], "process_group_backend": "gloo"}, ("ddp", "cuda", (0, 0), "subprocess")),
        (MAC, {"accelerator": "gpu"}, ("single_device", "mps", (0,), "in_process")),
        (MAC, {"strategy": "ddp", "devices": 2}, ("ddp", "cpu", (0, 1), "subprocess")),
        (NOTEBOOK, {"devices": 2}, ("ddp", "cpu", (0, 1), "fork")),
        (NOTEBOOK, {"strategy": "ddp_notebook", "devices": 2}, ("ddp", "cpu", (0, 1), "fork")),
    ],
)
def test_flags_resolve(machine, flags, expected):
    plan = plan_for(machine, **flags)

    assert (plan.distributed_type, plan.accelerator, plan.devices, plan.launcher) == expected


@pytest.mark.parametrize(
    ("flag", "name"), [(None, "32-true"), (32, "32-true"), ("64", "64-true"), (16, "16-mixed"), ("BF16", "bf16-mixed")]
)
def test_precision_aliases(flag, name):
    assert plan_for(precision=flag).precision == name


def test_under_torchrun_no_flags_are_needed():
    plan = plan_for(GPUS, TORCHRUN)

    assert (plan.strategy, plan.cluster, plan.launcher, plan.devices) == ("ddp", "torchelastic", "external", (0, 1))
    assert (plan.world_size, plan.num_nodes, plan.layout.topology.rank) == (4, 2, 3)


@pytest.mark.parametrize(
    ("machine", "env", "flags", "message"),
    [
        (CPU, {}, {"strategy": "deepsped_stage_3"}, r"'deepsped_stage_3'.*Did you mean 'deepspeed_stage_3'"),
        (CPU, {}, {"strategy": DDP}, "neither a name nor an instance"),
        (CPU, {}, {"accelerator": "cdua"}, "Did you mean 'cuda'"),
        (CPU, {}, {"precision": "bf16-mix"}, "Did you mean 'bf16-mixed'"),
        (CPU, {}, {"timout": 5}, "Did you mean 'timeout'"),
        (CPU, {}, {"accelerator": "gpu"}, r"accelerator='gpu' needs a cuda or mps device.*accelerator='cpu'"),
        (CPU, {}, {"devices": 0}, "devices=0 asks for no device"),
        (CPU, {}, {"devices": []}, "names no device"),
        (CPU, {}, {"devices": 1.5}, "not a whole number"),
        (CPU, {}, {"devices": True}, "not a whole number"),
        (CPU, {}, {"devices": [0, 1]}, "as in devices=2"),
        (CPU, {}, {"devices": 500}, "500 processes on 8 CPU cores"),
        (GPUS, {}, {"devices": 5}, r"devices=5.*sees 4 cuda devices"),
        (GPUS, {}, {"devices": [1, 4]}, r"index 4.*sees 4"),
        (GPUS, {}, {"devices": "1,1"}, "names a device twice"),
        (dataclasses.replace(CPU, devices={"cuda": 1}), TORCHRUN, {}, r"2 ranks on this node.*sees 1 cuda device\b"),
        (CPU, {}, {"num_nodes": 0}, "num_nodes=0"),
        (CPU, {}, {"num_nodes": 2}, "MASTER_ADDR"),
        (CPU, TORCHRUN, {"devices": 4}, r"devices=4.*torchrun started 2"),
        (CPU, TORCHRUN, {"strategy": "single_device"}, "runs on one"),
        (CPU, {}, {"strategy": "single_device", "devices": 2}, "runs on one device"),
        (MAC, {}, {"accelerator": "mps", "strategy": "ddp"}, "does not run on accelerator='mps'"),
        (MAC, {}, {"precision": 64}, "float64"),
        (NOTEBOOK, {}, {"strategy": "ddp", "devices": 2}, r"notebook.*ddp_notebook"),
        (CPU, {}, {"gpu_memory_limit": 0.5}, "no meaning on accelerator='cpu'"),
        (GPUS, {}, {"gpu_memory_limit": 8}, "not a fraction"),
        (CPU, {}, {"process_group_backend": "glo"}, "Did you mean 'gloo'"),
        (CPU, {"RANKWISE_TIMEOUT": "soon"}, {}, "RANKWISE_TIMEOUT='soon'"),
        (CPU, {}, {"strategy": DDP(timeout=5), "timeout": 6}, "Set it in one place"),
    ],
)
def test_bad_input_names_the_value_and_the_fix(machine, env, flags, message):
    with pytest.raises(ConfigurationError, match=message):
        plan_for(machine, env, **flags)


@pytest.mark.parametrize(("version", "found"), [(None, "it is not installed"), ("0.9.5", "0.9.5 is installed")])
def test_a_missing_or_old_engine_comes_with_its_install_command(version, found):
    with pytest.raises(ConfigurationError, match=f"{found}. Run: .*pip install"):
        plan_for(dataclasses.replace(CPU, version_of=lambda name: version), strategy="deepspeed")


def test_the_timeout_comes_from_the_option_then_the_environment():
    env = {"RANKWISE_TIMEOUT": "90"}

    assert plan_for().options.timeout == 1800
    assert plan_for(env=env).options.timeout == 90
    assert plan_for(env=env, strategy=DDP(timeout=timedelta(minutes=2))).options.timeout == 120


def test_cores_are_shared_unless_the_user_set_threads():
    assert plan_for(devices=3).threads == 2
    assert plan_for(devices=9).threads == 1
    assert plan_for(devices=3, env={"OMP_NUM_THREADS": "8"}).threads is None
    assert plan_for(dataclasses.replace(CPU, threads_are_set=True), devices=3).threads is None


def test_threads_that_the_program_set_are_noticed():
    before = torch.get_num_threads()
    torch.set_num_threads(before + 5)
    try:
        assert rankwise.connect(accelerator="cpu", devices=2).plan.threads is None
    finally:
        torch.set_num_threads(before)


def test_an_instance_is_used_itself_and_copied_for_a_second_plan():
    strategy = DDP(bucket_cap_mb=3)
    first, second = (rankwise.connect(strategy=strategy, accelerator="cpu", devices=count) for count in (2, 3))

    assert first is strategy
    assert (first.world_size, second.world_size, second.wrapper_options) == (2, 3, {"bucket_cap_mb": 3})


junk = st.one_of(st.none(), st.booleans(), st.floats(), st.text(max_size=6), st.lists(st.text(max_size=2), max_size=2))
indices = st.lists(st.integers(-1, 5), max_size=5)
any_flags = st.fixed_dictionaries(
    {},
    optional={
        "strategy": st.sampled_from(["auto", "nonsense", *STRATEGIES.names(plugins=False)]),
        "accelerator": st.sampled_from(["auto", "cpu", "gpu", "cuda", "mps", "tpu", "xla", "", None]),
        "devices": st.one_of(st.integers(-2, 9), indices, indices.map(lambda each: ",".join(map(str, each))), junk),
        "num_nodes": st.one_of(st.integers(-1, 3), st.just("2")),
        "precision": st.one_of(st.sampled_from(PRECISIONS.names()), st.sampled_from([8, 16, 32, 64, 0.5])),
    },
)
any_machine = st.builds(
    Machine,
    devices=st.dictionaries(st.sampled_from(["cuda", "mps"]), st.integers(0, 4)),
    cores=st.integers(1, 64),
    interactive=st.booleans(),
    version_of=st.sampled_from([lambda name: None, lambda name: "99"]),
)
BY_HAND = {"MASTER_ADDR": "node0", "MASTER_PORT": "1234", "NODE_RANK": "1"}
any_env = st.one_of(
    st.sampled_from([{}, {}, TORCHRUN, BY_HAND]),
    st.builds(
        lambda name, value: TORCHRUN | {name: value}, st.sampled_from(sorted(TORCHRUN)), st.text("0159x- ", max_size=3)
    ),
)


@settings(max_examples=1000, deadline=None, derandomize=True, database=None)
@given(any_flags, any_env, any_machine)
def test_any_input_gives_a_sound_plan_or_a_configuration_error(flags, env, machine):
    environment, given_env = dict(os.environ), dict(env)
    try:
        plan = plan_for(machine, env, **flags)
    except ConfigurationError:
        return
    finally:
        assert (dict(os.environ), env) == (environment, given_env)

    assert plan == plan_for(machine, env, **flags)
    assert len(set(plan.devices)) == len(plan.devices) == plan.layout.topology.local_size
    assert plan.accelerator == "cpu" or max(plan.devices) < machine.devices[plan.accelerator]
    assert not (machine.interactive and plan.launcher == "subprocess")
    assert plan.threads is None or plan.threads * len(plan.devices) <= max(machine.cores, len(plan.devices))
    # Nothing that the user chose was swapped for something else.
    if type(flags.get("devices")) is int and flags["devices"] > 0:
        assert len(plan.devices) == flags["devices"]
    assert flags.get("num_nodes", plan.num_nodes) == plan.num_nodes
    assert flags.get("strategy", "auto") in ("auto", plan.strategy)
    assert flags.get("accelerator", "auto") in ("auto", "gpu", plan.accelerator)
    assert plan.precision.startswith(str(flags.get("precision", "32")))
