"""Waiting for things that other processes do."""

import time
from pathlib import Path

import psutil


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)
    return found


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def noted_pids(folder="."):
    return [int(path.stem) for path in Path(folder).glob("*.pid")]


def assert_all_end(pids):
    assert pids
    eventually(lambda: not any(map(is_running, pids)), 15)
