"""Build Horovod for the installed torch, and install it. Wheels are kept, so only the first run compiles."""

from __future__ import annotations

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from rankwise.accelerators.cpu import usable_cores
from rankwise.errors import ConfigurationError, RankwiseError
from rankwise.strategies.horovod.library import PACKAGE

_REQUIREMENT = f"horovod=={PACKAGE.minimum}"
_TO_RUN = ("cffi", "cloudpickle", "psutil", "pyyaml")
_TO_BUILD = ("cmake", "setuptools", "wheel")
_DEFAULT_SWITCHES = {
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_MPI": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "HOROVOD_WITHOUT_NVTX": "1",
}
_SWITCH_PREFIXES = tuple(f"HOROVOD_{kind}" for kind in ("WITH", "GPU", "NCCL_", "CUDA_", "ROCM_", "BUILD_", "DEBUG"))
# Horovod asks for C++17 at most, and torch's headers need C++20. Debug symbols would only slow the build.
_COMPILER_FLAGS = ("-std=c++20", "-g0", "-w")


def switches_in(env: Mapping[str, str]) -> dict[str, str]:
    """Horovod's build variables: the user's, and ours where the user has not asked for the opposite."""
    own = {name: value for name, value in env.items() if name.startswith(_SWITCH_PREFIXES)}
    if toolkit := cuda_toolkit(env):
        # Horovod finds nvcc by the first, and builds for GPUs only if torch finds a toolkit, by the second.
        own |= {"HOROVOD_CUDA_HOME": toolkit, "CUDA_HOME": toolkit}
    decided = {name.rpartition("_")[2] for name in own if name.startswith("HOROVOD_WITH")}
    return {name: value for name, value in _DEFAULT_SWITCHES.items() if name.rpartition("_")[2] not in decided} | own


def cuda_toolkit(env: Mapping[str, str]) -> str | None:
    """The folder of the toolkit that a build for this torch would use. None means a build for CPUs only."""
    if torch.version.cuda is None:
        return None
    from torch.utils.cpp_extension import CUDA_HOME

    folder = env.get("HOROVOD_CUDA_HOME") or CUDA_HOME
    if folder is None:
        print("No CUDA toolkit was found, so this Horovod serves CPUs only. For GPUs, set CUDA_HOME.", file=sys.stderr)
        return None
    if not Path(folder, "bin", "nvcc").is_file():
        raise ConfigurationError(
            f"Horovod would take {folder} for the CUDA toolkit, but it has no bin/nvcc. Install the toolkit of CUDA "
            f"{torch.version.cuda}, or name its folder in HOROVOD_CUDA_HOME."
        )
    return os.path.realpath(folder)  # /usr/local/cuda is a link, which an upgrade moves


def cache_key(switches: Mapping[str, str]) -> str:
    """Names everything that the compiled extension depends on."""
    recipe = hashlib.sha256(repr((_REQUIREMENT, _COMPILER_FLAGS, sorted(switches.items()))).encode()).hexdigest()
    return f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}-torch-{torch.__version__}-{recipe[:8]}"


def write_compiler_wrapper(folder: Path, compiler: Sequence[str]) -> Path:
    """Horovod's CMake files put their own -std after any flag that we could pass.

    They also make this compiler nvcc's, whose files must keep nvcc's standard. Only Horovod's own end in ".cc".
    """
    wrapper = folder / "c++"
    wrapper.write_text(
        "#!/bin/sh\n"
        f'case "$* " in *".cc "*) set -- "$@" {shlex.join(_COMPILER_FLAGS)} ;; esac\n'
        f'exec {shlex.join(compiler)} "$@"\n'
    )
    wrapper.chmod(0o700)
    return wrapper


def build_wheel(folder: Path, switches: Mapping[str, str], jobs: int) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    for program in (compiler[0], "make"):
        if shutil.which(program) is None:
            raise ConfigurationError(
                f"Building Horovod needs make and a C++20 compiler, and {program!r} was not found. "
                "Install them (build-essential on Debian), or set CXX."
            )
    _pip("install", *_TO_BUILD, *_TO_RUN)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as tools, tempfile.TemporaryDirectory(dir=folder) as unfinished:
        env = {
            **os.environ,
            **switches,
            "CXX": str(write_compiler_wrapper(Path(tools), compiler)),
            "MAKEFLAGS": f"-j{jobs}",
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled gloo without it
            "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]),
        }
        # pip's own cache would hand back a wheel that was built for another torch.
        fresh = ("--no-cache-dir", "--no-binary", "horovod", "--no-build-isolation", "--no-deps")
        _pip("wheel", *fresh, "--wheel-dir", unfinished, _REQUIREMENT, env=env)
        (wheel,) = Path(unfinished).glob("*.whl")
        return wheel.replace(folder / wheel.name)


def install(wheel: Path) -> None:
    _pip("install", *_TO_RUN)
    _pip("install", "--force-reinstall", "--no-deps", str(wheel))  # builds for other torches have the same version
    if subprocess.run([sys.executable, "-c", "from horovod.torch import init"], check=False).returncode:
        raise RankwiseError(f"{wheel} was installed, but does not load (see above). Try again with --rebuild.")


def _pip(*arguments: str, env: Mapping[str, str] | None = None) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    if subprocess.run(command, env=env, check=False).returncode:
        raise RankwiseError(f"`{shlex.join(command)}` failed. Its output is above.")


def main(arguments: Sequence[str] | None = None) -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankwise", "horovod-wheels")
    parser = argparse.ArgumentParser(prog=PACKAGE.install, description=__doc__)
    parser.add_argument("--cache", type=Path, default=cache, help="where wheels are kept (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=min(8, usable_cores()), help="compilers to run at once")
    parser.add_argument("--rebuild", action="store_true", help="compile even if the cache has a wheel")
    parser.add_argument("--no-install", action="store_true", help="only print the wheel's path")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error(f"--jobs {options.jobs} is not a count. Pass 1 or more.")
    try:
        switches = switches_in(os.environ)
        folder = options.cache.absolute() / cache_key(switches)
        wheel = None if options.rebuild else next(folder.glob("horovod-*.whl"), None)
        if wheel is None:
            print(f"Compiling {_REQUIREMENT} for torch {torch.__version__}. This takes minutes.", file=sys.stderr)
            wheel = build_wheel(folder, switches, options.jobs)
        if not options.no_install:
            install(wheel)
    except (RankwiseError, OSError) as error:
        sys.exit(f"error: {error}")
    print(wheel if options.no_install else f"Installed {wheel}")


if __name__ == "__main__":
    main()
