"""Options and the build command's decisions. scripts/test-horovod runs the build itself."""

import subprocess

import pytest
import torch

from rankwise.errors import ConfigurationError
from rankwise.strategies import Horovod
from rankwise.strategies.horovod import build


@pytest.fixture(autouse=True)
def torch_for_cpus(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)


def use_torch_for_cuda(monkeypatch, *, finds):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", finds and str(finds))
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def make_toolkit(folder):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / "nvcc").touch()
    return folder


@pytest.mark.parametrize("options", [{"compression": "bf16"}, {"compression": True}, {"scale_lr": 2}])
def test_bad_options_are_named(options):
    ((name, value),) = options.items()

    with pytest.raises(ConfigurationError, match=f"{name}={value!r}"):
        Horovod(**options)


def test_the_users_switches_replace_our_opposites():
    switches = build.switches_in({"HOROVOD_WITH_MPI": "1", "HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_RANK": "0"})

    assert {"HOROVOD_WITH_MPI", "HOROVOD_GPU_OPERATIONS", "HOROVOD_WITH_PYTORCH"} <= switches.keys()
    assert not {"HOROVOD_WITHOUT_MPI", "HOROVOD_RANK"} & switches.keys()


@pytest.mark.parametrize("change", ["torch", "switches", "toolkit", "--rebuild"])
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
    elif change == "toolkit":
        use_torch_for_cuda(monkeypatch, finds=make_toolkit(tmp_path / "cuda"))
    else:
        arguments.append(change)

    with pytest.raises(SystemExit, match="'no-such-compiler' was not found"):
        build.main(arguments)
    assert wheel.exists()


def test_torch_and_horovod_are_given_the_same_toolkit(tmp_path, monkeypatch, capsys):
    use_torch_for_cuda(monkeypatch, finds=None)
    assert "CUDA_HOME" not in build.switches_in({})
    assert "serves CPUs only" in capsys.readouterr().err

    toolkit = str(make_toolkit(tmp_path / "cuda"))
    switches = build.switches_in({"HOROVOD_CUDA_HOME": toolkit})
    assert switches["CUDA_HOME"] == switches["HOROVOD_CUDA_HOME"] == toolkit

    use_torch_for_cuda(monkeypatch, finds=toolkit)
    assert build.switches_in({}) == switches
    with pytest.raises(ConfigurationError, match="has no bin/nvcc"):
        build.switches_in({"HOROVOD_CUDA_HOME": str(tmp_path)})


@pytest.mark.parametrize(
    ("source", "standard"), [("a folder/mpi_ops_v2.cc", "20"), ("cuda_kernels.cu", "11"), ("k.cudafe1.cpp", "11")]
)
def test_only_horovods_own_files_are_compiled_as_cxx20(source, standard, tmp_path):
    wrapper = build.write_compiler_wrapper(tmp_path, ["printf", "%s\\n"])

    arguments = subprocess.check_output([wrapper, "-std=c++11", "-c", source], text=True).splitlines()

    assert source in arguments
    assert [each for each in arguments if each.startswith("-std=")][-1] == f"-std=c++{standard}"
