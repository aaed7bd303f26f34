"""The installed Horovod, whose extension works with one version of torch only."""

import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch

from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.strategies.needs import Package

PACKAGE = Package(name="horovod", minimum="0.28.1", install="python -m rankwise.strategies.horovod.build")
_WITH_MPI = ("mpi", "slurm", "horovodrun")  # the clusters whose launchers can start an MPI job


def check_build(plan: Plan) -> None:
    """Refuse a Horovod that was not compiled for this job. One for another torch could crash us by being loaded."""
    spec = find_spec("horovod")
    if spec is None or spec.origin is None:
        return
    record = Path(spec.origin).with_name("metadata.json")
    built_for = json.loads(record.read_text()).get("pytorch") if record.exists() else None
    if built_for != torch.__version__:
        raise ConfigurationError(
            f"The installed Horovod was built {f'for torch {built_for}' if built_for else 'without torch'}, and this "
            f"is torch {torch.__version__}. Run: {PACKAGE.install}"
        )
    if plan.world_size == 1:
        return
    if plan.accelerator == "cuda" and not (load().cuda_built() or load().rocm_built()):
        raise ConfigurationError(
            "This job runs on GPUs, but the installed Horovod was built for CPUs only. Install the CUDA toolkit, set "
            f"CUDA_HOME if nvcc is not on PATH, and run: {PACKAGE.install}"
        )
    if (cause := insists_on_mpi()) and not (load().mpi_built() and plan.layout.external and plan.cluster in _WITH_MPI):
        raise ConfigurationError(
            f"{cause}, so the ranks can meet only over MPI. That takes a build with HOROVOD_WITH_MPI=1, and mpirun, "
            f"srun or horovodrun to start every rank. To use gloo, unset HOROVOD_CONTROLLER and run: {PACKAGE.install}"
        )


def insists_on_mpi() -> str | None:
    """Why Horovod cannot use gloo, if it cannot."""
    if os.environ.get("HOROVOD_CONTROLLER", "").lower() == "mpi":
        return "HOROVOD_CONTROLLER=mpi is set"
    return None if load().gloo_built() else "The installed Horovod was built without gloo"


def load() -> ModuleType:
    """``horovod.torch``."""
    return import_module("horovod.torch")


def running_as() -> tuple[int, int] | None:
    """This process's Horovod rank and size, if ``hvd.init()`` has been called."""
    hvd = sys.modules.get("horovod.torch")
    return (hvd.rank(), hvd.size()) if hvd is not None and hvd.is_initialized() else None
