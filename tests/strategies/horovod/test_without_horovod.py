"""Options and the build command's decisions. scripts/test-horovod runs the build itself."""

import pytest
import torch

from rankwise.errors import ConfigurationError
from rankwise.strategies import Horovod
from rankwise.strategies.horovod import build


@pytest.mark.parametrize("options", [{"compression": "bf16"}, {"compression": True}, {"scale_lr": 2}])
def test_bad_options_are_named(options):
    ((name, value),) = options.items()

    with pytest.raises(ConfigurationError, match=f"{name}={value!r}"):
        Horovod(**options)


def test_the_users_switches_replace_our_opposites():
    switches = build.switches_in({"HOROVOD_WITH_MPI": "1", "HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_RANK": "0"})

    assert {"HOROVOD_WITH_MPI", "HOROVOD_GPU_OPERATIONS", "HOROVOD_WITH_PYTORCH"} <= switches.keys()
    assert not {"HOROVOD_WITHOUT_MPI", "HOROVOD_RANK"} & switches.keys()


@pytest.mark.parametrize("change", ["torch", "switches", "--rebuild"])
def test_a_kept_wheel_serves_only_the_same_build(change, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    wheel = tmp_path / build.cache_key(build.switches_in({})) / "horovod-0.28.1-py3-none-any.whl"
    wheel.parent.mkdir()
    wheel.touch()
    arguments = ["--cache", str(tmp_path), "--no-install"]
    build.main(arguments)
    assert capsys.readouterr().out == f"{wheel}\n"

    if change == "torch":
        monkeypatch.setattr(torch, "__version__", "2.99.0")
    elif change == "switches":
        monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    else:
        arguments.append(change)

    with pytest.raises(SystemExit, match="'no-such-compiler' was not found"):
        build.main(arguments)
    assert wheel.exists()
