"""Running the script in forks of this process, which has paid for the imports."""

import ast
import gc
import multiprocessing
import os
import random
import runpy
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import NoReturn

import torch

from rankwise.accelerators.cpu import end_openmp_threads
from rankwise.clusters.base import LOOPBACK
from rankwise.verify.evidence import is_library
from rankwise.verify.isolation import isolate
from rankwise.verify.patching import on_import
from rankwise.verify.request import Outcome, Request
from rankwise.verify.trace import Trace

# Slow to import, and known to start no thread and open no device.
_FORKABLE = ("torch", "torchvision", "torchmetrics", "lightning", "pytorch_lightning", "transformers", "peft")
_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
_JOB_PREFIXES = ("SLURM_", "TORCHELASTIC_", "GROUP_", "OMPI_", "PMI", "RANKWISE_MEMBERSHIP")
_TIMEOUT_SECONDS = "120"
_LOG_LINES = 20


def preload(request: Request) -> None:
    """Import what the script begins by importing. Later imports may depend on what it has set up by then."""
    for module in ("torch._dynamo", "rankwise.strategies.ddp"):  # the first optimizer imports the former
        import_module(module)
    with suppress(Exception):  # the script will meet the same error, and report it
        for node in ast.parse(Path(request.command[0]).read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                if all(name.partition(".")[0] in _FORKABLE for name in names):
                    exec(ast.unparse(node), {})
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                return


def rank_variables(request: Request) -> list[dict[str, str]]:
    """What torchrun would tell each rank. Every node is this machine."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": request.world_size, "LOCAL_WORLD_SIZE": request.devices, "MASTER_ADDR": LOOPBACK}
    ranks = [{"RANK": rank, "LOCAL_RANK": rank % request.devices} for rank in range(request.world_size)]
    return [{name: str(value) for name, value in (job | own | {"MASTER_PORT": port}).items()} for own in ranks]


def run(request: Request, trace: Trace, variables: list[dict[str, str]], install: Callable[[], None]) -> Outcome:
    """Run the script once for each set of ``variables``, after ``install()``, until one of them has an outcome."""
    sys.stdout.flush()
    sys.stderr.flush()
    end_openmp_threads()
    processes, group = [], 0
    try:
        for number, own in enumerate(variables):
            arguments = (request, trace, number, group, own, install)
            processes.append(process := multiprocessing.get_context("fork").Process(target=_child, args=arguments))
            process.start()
            assert process.pid is not None
            group = group or process.pid
            with suppress(OSError):  # it does the same itself, and may be over already
                os.setpgid(process.pid, group)
        # A process's own children hold its sentinel open, so its end may show only by asking.
        while processes[0].exitcode is None and not any(process.exitcode for process in processes):
            wait([process.sentinel for process in processes if process.exitcode is None], 0.1)
        number, status = next(((at, each.exitcode) for at, each in enumerate(processes) if each.exitcode), (0, 0))
    finally:
        if group:
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        for process in processes:
            process.kill()
            process.join()
    outcome: Outcome | None = trace.read("outcome")
    if outcome is not None:
        return outcome
    lines = (trace.folder / f"log-{number}").read_text(errors="replace").strip().splitlines()
    details = "\n".join(lines[-_LOG_LINES:])
    if not status:
        return Outcome(kind="finished", details=details)
    how = f"exit status {status}" if status > 0 else signal.Signals(-status).name
    return Outcome(kind="failed", message=f"The script ended with {how}.", details=details)


def failure(error: BaseException) -> Outcome:
    """With the user's own frames, and the one that raised."""
    frames = traceback.extract_tb(error.__traceback__)
    kept = [frame for frame in frames[:-1] if not is_library(frame.filename)] + frames[-1:]
    message = "".join(traceback.format_exception_only(error)).strip()
    return Outcome(kind="failed", message=message, details="".join(traceback.format_list(kept)))


def _child(
    request: Request, trace: Trace, number: int, group: int, variables: dict[str, str], install: Callable[[], None]
) -> NoReturn:
    os.setpgid(0, group)
    gc.freeze()  # or the first collection copies every inherited page
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _redirect(trace.folder / f"log-{number}")
    for name in [name for name in os.environ if name in _JOB_VARIABLES or name.startswith(_JOB_PREFIXES)]:
        del os.environ[name]
    os.environ.update(variables, CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("RANKWISE_TIMEOUT", _TIMEOUT_SECONDS)
    sys.dont_write_bytecode = True
    try:
        torch.compiler.set_stance("force_eager")
        _seed(number)
        for name in ("lightning.fabric", "lightning_fabric"):  # which read the rank as they were imported
            on_import(f"{name}.utilities.rank_zero", lambda module: setattr(module.rank_zero_only, "rank", number))
        isolate(trace.folder.parent, trace.folder)
        install()
        sys.argv = list(request.command)
        if request.is_module:
            runpy.run_module(request.command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(request.command[0]), run_name="__main__")
    except SystemExit as error:
        if not isinstance(error.code, int | None):
            trace.end(Outcome(kind="failed", message=str(error.code)))
        os._exit(error.code or 0)
    except BaseException as error:
        trace.end(failure(error))
    os._exit(0)


def _redirect(log: Path) -> None:
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor, file in enumerate((os.open(os.devnull, os.O_RDONLY), output, output)):
        os.dup2(file, descriptor)
    sys.stdout, sys.stderr = (open(each, "w", 1, "utf-8", "replace", closefd=False) for each in (1, 2))  # noqa: SIM115


def _seed(rank: int) -> None:
    """Without a seed in the script, ranks still draw different numbers, and the one process draws rank zero's."""
    torch.manual_seed(rank)
    random.seed(rank)
    entropy = random.Random(rank)
    on_import("numpy.random", lambda module: module.seed(rank))
    on_import("numpy.random", lambda module: setattr(module.bit_generator, "randbits", entropy.getrandbits))
