"""Ray's own worker program, forked from a process that has imported torch, which saves each worker seconds.

``python -m tests.ray.warm_workers`` serves. A raylet runs this file in place of its ``setup_worker.py``.
"""

import argparse
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from importlib import import_module

ADDRESS = "WARM_WORKERS_SOCKET"
_PRELOADED = (
    "torch._dynamo",
    "rankwise.lightning.trainer",
    "tests.warm_deepspeed",
    "pytest",
    "ray.train.torch",
    "ray.data",
    "ray.tune",
)


def serve():
    listener = socket.create_server(os.environ[ADDRESS], family=socket.AF_UNIX, backlog=64)
    print(flush=True)  # raylets can connect from here on
    for module in _PRELOADED:
        import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while select.select([listener, sys.stdin], [], [])[0] == [listener]:  # until the test run ends
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                return become_worker(connection)


def become_worker(connection):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
    sys.argv, variables, folder = json.loads(connection.makefile().readline())
    os.environ.update(variables)
    os.chdir(folder)
    ray = sys.modules["ray"]._private  # which noted the visible GPUs when it was imported
    ray.worker.global_worker.original_visible_accelerator_ids = ray.utils.get_visible_accelerator_ids()
    sys.modules["torch"].set_num_threads(1)
    threading.Thread(target=lambda: (os.read(connection.fileno(), 1), os._exit(1)), daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


def stand_for_worker():
    """The worker ends with this process, and this process with the worker or the raylet."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    options, arguments = parser.parse_known_args()
    variables = dict(os.environ) | json.loads(options.context or "{}").get("env_vars", {})
    raylet = os.getppid()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[ADDRESS])
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([arguments, variables, os.getcwd()]).encode() + b"\n")
        while not select.select([connection], [], [], 0.2)[0] and os.getppid() == raylet:
            pass


if __name__ == "__main__":
    stand_for_worker() if sys.argv[1:] else serve()
