"""Ranks that nobody looks after, as under srun: each is the only process of its own launch."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import rankwise
from rankwise.launchers.spawn import Spawn


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def _with_variables(variables, function, args, rendezvous):
    os.environ.update(variables)
    return function(*args)


def in_processes(environments, function, *args):
    """What ``function`` returns or raises in each environment, all at once."""

    def run(variables):
        return Spawn().launch(rankwise.connect(devices=1).plan, partial(_with_variables, variables, function, args))

    with ThreadPoolExecutor(len(environments)) as pool:
        futures = [pool.submit(run, variables) for variables in environments]
    return [future.exception() or future.result() for future in futures]


def like_torchrun(world_size, ranks=None, *, per_node=None):
    per_node = per_node or world_size
    common = {
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": per_node,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    return [
        {name: str(value) for name, value in (common | {"RANK": rank, "LOCAL_RANK": rank % per_node}).items()}
        for rank in (range(world_size) if ranks is None else ranks)
    ]
