import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE
from unittest import mock

import pytest

from tests.processes import ROOT, environment
from tests.ray import warm_workers
from tests.ray.problem import noted, wait_for

# A node's death shows in two seconds, and not in half a minute.
_QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


class TwoNodes:
    """A real Ray cluster on this host, with the driver on its head."""

    def __init__(self, *, cpus, gpus=(None, None)):
        import ray
        from ray.cluster_utils import Cluster

        assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], (
            "Ray would reach the network. Run these tests with scripts/test-ray."
        )
        self._cpus, self._gpus, self._cluster = cpus, gpus, Cluster()
        self._variables = {warm_workers.ADDRESS: os.path.join(tempfile.mkdtemp(), "socket")}
        if any(gpus):  # the workers get the stand-in, and the driver has no GPU
            self._variables["PYTHONPATH"] = f"{ROOT / 'tests/stand_in/site'}{os.pathsep}{environment()['PYTHONPATH']}"
        command = [sys.executable, "-m", warm_workers.__name__]
        self._server = subprocess.Popen(command, env=environment(**self._variables), stdin=PIPE, stdout=PIPE)
        self._server.stdout.readline()
        self._add(gpus[0], include_dashboard=False, _system_config=_QUICK_TO_NOTICE)
        self.second = None
        self.repair()
        ray.init(address=self._cluster.address)

    def _add(self, gpus, **options):
        with mock.patch.dict(os.environ, self._variables | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})):
            return self._cluster.add_node(
                num_cpus=self._cpus, num_gpus=len(gpus or ()), setup_worker_path=warm_workers.__file__, **options
            )

    def kill_second(self):
        self._cluster.remove_node(self.second, allow_graceful=False)
        self.second = None

    def drain_second(self):
        """What a cloud's notice to a spot instance leads to."""
        import ray
        from ray.core.generated.autoscaler_pb2 import DrainNodeReason

        client = ray._raylet.GcsClient(address=self._cluster.address)
        deadline = int(1000 * time.time())  # Ray takes only a death after it for a preemption
        reason = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
        accepted, _ = client.drain_node(self.second.node_id, reason, "test", deadline)
        assert accepted

    def repair(self):
        self.second = self.second or self._add(self._gpus[1], node_ip_address="127.0.0.2")

    def is_idle(self):
        import ray

        groups = ray.util.placement_group_table().values()
        is_free = ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]
        return is_free and all(group["state"] == "REMOVED" for group in groups)

    def close(self):
        import ray

        ray.shutdown()
        self._cluster.shutdown()
        self._server.kill()
        self._server.wait()


@pytest.fixture(scope="session")
def running():
    """The cluster of each kind that has been asked for. Only the last one runs."""
    clusters = {}
    yield clusters
    for each in clusters.values():
        each.close()


def _cluster(running, kind, **shape):
    if kind not in running:
        while running:
            running.popitem()[1].close()
        running[kind] = TwoNodes(**shape)
    running[kind].repair()
    return running[kind]


@pytest.fixture
def cluster(running):
    return _cluster(running, "cpu", cpus=2)


@pytest.fixture
def gpu_cluster(running):
    from tests.stand_in.library import built

    built()
    return _cluster(running, "gpu", cpus=3, gpus=(["2", "3", "7"], ["5", "4"]))


@pytest.fixture
def once_paused(tmp_path):
    """Calls a function with the ranks' process ids once they all wait in ``Task.pause``, and then lets them go on."""

    def act(ranks, action):
        files = [tmp_path / f"paused-{rank}" for rank in range(ranks)]
        try:
            wait_for(lambda: is_over.is_set() or all(file.exists() and file.read_text() for file in files))
            assert not is_over.is_set(), "the ranks never paused"
            action([noted(file)[0][0] for file in files])
        finally:
            (tmp_path / "go").touch()

    with ThreadPoolExecutor() as pool:
        started, is_over = [], threading.Event()
        yield lambda ranks, action: started.append(pool.submit(act, ranks, action))
        is_over.set()
    for each in started:
        each.result()
