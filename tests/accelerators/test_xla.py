"""Planning for TPUs, whose PCI entries are faked, and for XLA's CPU devices. None of it needs torch-xla."""

import os

import pytest

from rankwise.accelerators import xla
from rankwise.connector import Flags, Machine, resolve
from rankwise.errors import ConfigurationError
from rankwise.strategies import XLA

V3, V4, NETWORK_CARD = "0x0027", "0x005e", "0x0042"


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    for name in ("PJRT_DEVICE", "CPU_NUM_DEVICES", "TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(xla, "_PCI_DEVICES", tmp_path)

    def plug_in(*device_ids, vendor="0x1ae0"):
        for slot, device_id in enumerate(device_ids):
            folder = tmp_path / f"{vendor}:{slot}"
            folder.mkdir()
            (folder / "vendor").write_text(f"{vendor}\n")
            (folder / "device").write_text(f"{device_id}\n")

    return plug_in


def plan(env=None, installed="2.9.0", **flags):
    return resolve(Flags(**flags), env or {}, Machine(version_of=lambda name: installed))


@pytest.mark.parametrize(("chip", "devices"), [(V3, [0, 1] * 4), (V4, [0] * 4)])
def test_auto_takes_every_tpu_core(plug_in, chip, devices):
    plug_in(*[chip] * 4, NETWORK_CARD)
    plug_in(V4, vendor="0x8086")

    found = plan()

    assert (found.accelerator, found.strategy, found.launcher) == ("tpu", "tpu_spawn", "spawn")
    assert [found.parts.accelerator.device(index).index for index in found.devices] == devices
    assert plan(devices=[3]).strategy == "single_xla"


def test_tpu_without_a_tpu_is_an_error_and_xla_rehearses(plug_in):
    with pytest.raises(ConfigurationError, match=r"accelerator='tpu' needs a tpu device.*accelerator='xla'"):
        plan(accelerator="tpu")
    assert plan(accelerator="xla").strategy == "single_xla"
    assert (plan(accelerator="xla", devices=3).strategy, plan(accelerator="xla", devices=3).world_size) == (
        "tpu_spawn",
        3,
    )


def test_pjrt_device_cpu_hides_the_tpu(plug_in, monkeypatch):
    plug_in(V4)
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setenv("CPU_NUM_DEVICES", "3")

    assert plan().accelerator != "tpu"
    assert plan(accelerator="xla").world_size == 3


TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"devices": 2}, "not all 8 TPU devices"),
        ({"devices": 9}, "sees 8 tpu devices"),
        ({"strategy": "ddp"}, "does not run on accelerator='tpu'"),
        ({"precision": "16-mixed"}, "cannot do precision='16-mixed'"),
        ({"precision": "bf16-true"}, "replicas are threads. Use precision='bf16-mixed'"),
        ({"strategy": XLA(threads=False)}, "threads=False, but this TPU has 2"),
        ({"env": TORCHRUN}, "threads, but torchelastic has started a process for each"),
        ({"options": {"launcher": "subprocess"}}, "launcher='subprocess' cannot start"),
        ({"options": {"process_group_backend": "gloo"}}, "cannot carry XLA tensors"),
        ({"installed": None}, r"needs torch-xla 2\.9 or newer.*pip install"),
    ],
)
def test_what_cannot_run_is_refused_up_front(plug_in, flags, message):
    plug_in(*[V3] * 4)

    with pytest.raises(ConfigurationError, match=message):
        plan(accelerator="tpu", **flags)


def test_other_pjrt_platforms_are_refused(plug_in, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "NEURON")

    with pytest.raises(ConfigurationError, match="PJRT_DEVICE='NEURON'"):
        plan(accelerator="xla")


@pytest.mark.parametrize(
    ("chip", "env", "chips_of_ranks"),
    [
        (V4, {}, "0123"),
        (V4, {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "0"}, "0"),
        (V3, {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "2"}, "22"),
        (V4, {"TPU_PROCESS_BOUNDS": "1,1,1"}, "0"),
        (V4, {"TPU_VISIBLE_CHIPS": "3"}, "3"),
        (V4, {"TPU_PROCESS_BOUNDS": "1,2,1", "TPU_VISIBLE_CHIPS": "2, 3"}, "23"),
        (V4, {"TPU_VISIBLE_CHIPS": "0,1,2,3"}, "0123"),
        (V4, {"TPU_PROCESS_BOUNDS": "2,2,4"}, "0123"),
    ],
)
def test_torch_xlas_variables_choose_the_chips(plug_in, chip, env, chips_of_ranks):
    plug_in(*[chip] * 4)
    os.environ.update(env)

    found = plan()

    tpu = found.parts.accelerator
    given = [tpu.variables_for(index // tpu.chips[0], alone=False) for index in found.devices]
    assert given == [{"TPU_VISIBLE_CHIPS": number} for number in chips_of_ranks]


def test_another_launcher_may_name_each_processs_own_chip(plug_in):
    plug_in(*[V4] * 4)
    os.environ.update(TPU_PROCESS_BOUNDS="2,2,1", TPU_VISIBLE_CHIPS="2")

    found = plan(TORCHRUN | {"RANK": "2", "LOCAL_RANK": "2", "WORLD_SIZE": "4"})

    assert (found.world_size, found.parts.accelerator.variables_for(2, alone=False)) == (4, {"TPU_VISIBLE_CHIPS": "2"})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"TPU_PROCESS_BOUNDS": "2,2,1", "TPU_VISIBLE_CHIPS": "0"}, "too few chips for 4 processes"),
        ({"TPU_VISIBLE_CHIPS": "0,1"}, "2 of 4 chips.*Set TPU_PROCESS_BOUNDS"),
        ({"TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1"}, "gives a process several chips"),
        ({"TPU_PROCESS_BOUNDS": "2x2"}, "TPU_PROCESS_BOUNDS='2x2' is not a list of numbers"),
    ],
)
def test_variables_under_which_ranks_would_hang_are_refused(plug_in, env, message):
    plug_in(*[V4] * 4)
    os.environ.update(env)

    with pytest.raises(ConfigurationError, match=message):
        plan()
