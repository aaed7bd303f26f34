import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.clusters.job import wait_until
from tests.processes import run


class RealCluster:
    """Two SLURM nodes, in a network namespace that has only lo."""

    def __init__(self):
        self.folder = tempfile.mkdtemp(prefix="slurm")  # a socket's path must be short
        self.script = [Path(__file__).with_name("cluster.sh"), self.folder]

    def run(self, *command, **options):
        return run(*self.script, "run", *command, **options)

    def submit(self, *options):
        return self.run("sbatch", "--parsable", *options).stdout.strip()

    def batch(self, *options, command):
        """Submit a script and wait. Returns its exit status and output."""
        job = self.submit(*options, f"--wrap={command}")
        return self.wait(job), self.output(job)

    def wait(self, job):
        def ended():
            fields = dict(
                item.split("=", 1) for item in self.run("scontrol", "show", "job", job).stdout.split() if "=" in item
            )
            return fields["JobState"] in ("COMPLETED", "FAILED", "CANCELLED") and fields["ExitCode"]

        return max(map(int, wait_until(ended, 150, every=0.3).split(":")))

    @staticmethod
    def output(job):
        path = Path(f"slurm-{job}.out")
        return path.read_text() if path.exists() else ""

    def cancel_all(self):
        self.run("scancel", "--user=root", check=False)
        wait_until(lambda: not self.run("squeue", "--noheader").stdout.strip(), every=0.3)

    @staticmethod
    def training(**arguments):
        return [sys.executable, "-m", "tests.clusters.job", json.dumps(arguments)]

    @classmethod
    def training_line(cls, **arguments):
        return shlex.join(cls.training(**arguments))


@pytest.fixture(scope="session")
def running_cluster():
    cluster = RealCluster()
    try:
        run(*cluster.script, "up")
        yield cluster
    finally:
        run(*cluster.script, "down")
        shutil.rmtree(cluster.folder)


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.cancel_all()
