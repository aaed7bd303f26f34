"""The caller is the node's first rank, and the others run its script again."""

import atexit
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from typing import Any

from rankwise.clusters.membership import Membership
from rankwise.collectives.rendezvous import Seat, reserve
from rankwise.launchers.base import Launcher, Work
from rankwise.plan import Plan

_children: dict[int, subprocess.Popen[bytes]] = {}


class Script(Launcher):
    def launch(self, plan: Plan, work: Work) -> Any:
        membership = Membership.read(os.environ)
        seat = Seat(membership.layout) if membership else _start_siblings(plan)
        try:
            return work(seat)
        except BaseException:
            _kill_children()
            raise


def _start_siblings(plan: Plan) -> Seat:
    seat = reserve(plan.layout)
    for local_rank in range(1, seat.layout.topology.local_size):
        layout = replace(seat.layout, topology=seat.layout.topology.sibling(local_rank))
        env = os.environ | Membership(plan.cluster, layout).variables()
        _children[layout.topology.rank] = subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=env)
    threading.Thread(target=_watch_children, daemon=True).start()
    atexit.register(lambda: [child.wait() for child in _children.values()])
    return seat


def _watch_children() -> None:
    while True:
        for rank, child in list(_children.items()):
            if child.poll():
                _kill_children()
                print(f"rank {rank} ended with status {child.returncode}", file=sys.stderr, flush=True)
                os._exit(1)
        time.sleep(0.2)


def _kill_children() -> None:
    while _children:
        _children.popitem()[1].kill()
