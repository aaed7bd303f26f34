"""Planning for TPUs, whose PCI entries are faked, and for XLA's CPU devices. None of it needs torch-xla."""

import pytest

from rankwise.accelerators import xla
from rankwise.connector import Flags, Machine, resolve
from rankwise.errors import ConfigurationError
from rankwise.strategies import XLA

V3, V4, NETWORK_CARD = "0x0027", "0x005e", "0x0042"


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    for name in ("PJRT_DEVICE", "CPU_NUM_DEVICES"):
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
