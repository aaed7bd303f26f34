"""A barrier task. It starts the rank in a new process, and passes messages between that and the driver.

Spark reuses its Python workers, in which a rank would meet an earlier task's CUDA context and process group.
"""

from __future__ import annotations

import codecs
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait

from pyspark import BarrierTaskContext, Broadcast

from rankwise.spark import gpus
from rankwise.spark.channel import Address, Ended, Hello, Output

# Importing these opens no device, so a server can do it once for all the ranks that this worker starts.
_PRELOADED = ["rankwise.spark.rank", "rankwise.lightning.trainer", "rankwise.lightning.bridge", "torch._dynamo"]
_LEFT_BY_TORCH_DISTRIBUTOR = ("RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def run_task(address: Address, job: Broadcast, _: Iterator[int]) -> list[None]:
    for name in _LEFT_BY_TORCH_DISTRIBUTOR:
        os.environ.pop(name, None)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or a library that asks for CUDA on import spoils every fork
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(_PRELOADED)
    with ExitStack() as stack:
        driver = stack.enter_context(address.connect())
        driver.send(_hello(BarrierTaskContext.get()))
        (rank, stdout, stderr), far_ends = zip(
            *(processes.Pipe(duplex) for duplex in (True, False, False)), strict=True
        )
        for end in (rank, stdout, stderr):
            stack.enter_context(end)
        process = processes.Process(target=_become_rank, args=far_ends)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        for end in far_ends:
            end.close()
        with suppress(OSError):  # the rank has died already, which the driver hears below
            rank.send_bytes(job.value)
        vars(job).pop("_value", None)  # a copy of the model, which Spark would keep for as long as the rank trains
        with suppress(OSError, EOFError):  # the driver has hung up
            _relay(driver, rank, {stdout: "stdout", stderr: "stderr"}, process.sentinel)
            process.join()
            driver.send(Ended(process.exitcode))
    return []


def _hello(context: BarrierTaskContext) -> Hello:
    addresses = context.resources()["gpu"].addresses if "gpu" in context.resources() else []
    return Hello(
        partition=context.partitionId(),
        executor=context.getTaskInfos()[context.partitionId()].address,
        cores=max(1, int(context.cpus())),
        gpus=[gpus.visible_name(address, gpus.executors_gpus()) for address in addresses],
    )


def _become_rank(task: Connection, stdout: Connection, stderr: Connection) -> None:
    from rankwise.spark.rank import run_rank  # here, so that Spark's worker need not import torch

    run_rank(task, stdout, stderr)


def _relay(driver: Connection, rank: Connection, outputs: dict[Connection, str], sentinel: int) -> None:
    """Until the rank has ended, and what it wrote has been passed on."""
    decoders = {pipe: codecs.getincrementaldecoder("utf-8")(errors="replace") for pipe in outputs}
    sources = [*outputs, rank]
    while (ready := wait([*sources, driver, sentinel])) != [sentinel]:
        if driver in ready:
            message = driver.recv_bytes()
            with suppress(OSError):
                rank.send_bytes(message)
        for source in [source for source in sources if source in ready]:
            if not (data := _read(source, raw=source in outputs)):
                sources.remove(source)
            elif source is rank:
                driver.send_bytes(data)
            else:
                driver.send(Output(outputs[source], decoders[source].decode(data)))
                sys.stderr.buffer.write(data)  # to the executor's log too


def _read(source: Connection, *, raw: bool) -> bytes:
    with suppress(OSError, EOFError):
        return os.read(source.fileno(), 1 << 16) if raw else source.recv_bytes()
    return b""
