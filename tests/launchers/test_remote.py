"""What Ray and Spark share, without either: which ends of an attempt are retried, and which options are refused."""

import pickle
from dataclasses import astuple
from importlib.util import find_spec

import pytest

import rankwise
from rankwise.diagnostics import causes
from rankwise.diagnostics.causes import Cause
from rankwise.launchers.remote import RemoteLauncher
from rankwise.launchers.remote_job import RankReport, RemoteJob, pack
from rankwise.registry import LAUNCHERS
from tests.clusters.plans import plan_for

DONE = [RankReport(rank=1), RankReport(rank=0, result=pack("done", pickle))]
ECHO = RankReport(rank=0, cause=causes.raised(RuntimeError("Connection reset by peer"), 0))
DIED = RankReport(rank=1, cause=causes.died(1, -9))
RAISED = RankReport(rank=2, cause=causes.raised(ValueError("a bad batch"), 2))
SILENT = RankReport(rank=0, cause=Cause(kind="stuck", rank=1, summary="rank 1 is silent.", silent=(1,)))
DEADLOCK = RankReport(rank=0, cause=Cause(kind="stuck", rank=1, summary="rank 1 is elsewhere."))


class Scripted(RemoteLauncher):
    pickler = pickle

    def __init__(self, ends, layouts):
        self.ends, self.layouts = ends, layouts

    def run_attempt(self, plan, job):
        self.layouts += job.layouts(["node"], "127.0.0.1")
        return self.ends[job.attempt]


@pytest.fixture
def launch():
    def launch(*ends, **options):
        rankwise.register_launcher("scripted", Scripted, ends=ends, layouts=launch.layouts)
        return rankwise.connect(launcher="scripted", accelerator="cpu", **options).launch(print)

    launch.layouts = []
    yield launch
    LAUNCHERS.unregister("scripted")


def test_losses_are_retried_as_requeues_of_one_job(launch):
    assert launch([ECHO, DIED], [SILENT], DONE, max_restarts=2) == "done"

    assert [layout.requeues for layout in launch.layouts] == [0, 1, 2]
    assert len({layout.job_id for layout in launch.layouts} - {None}) == 1


@pytest.mark.parametrize(
    ("end", "restarts", "message", "attempts"),
    [
        ([ECHO, DIED, RAISED], 3, "rank 2 raised ValueError: a bad batch", 1),
        ([DEADLOCK], 3, "rank 1 is elsewhere", 1),
        ([ECHO, DIED], 0, "rank 1 was killed by SIGKILL.*Pass max_restarts=", 1),
        ([DIED], 2, "used up its 2 restarts", 3),
    ],
)
def test_nothing_else_is_retried_and_the_first_cause_is_raised(launch, end, restarts, message, attempts):
    with pytest.raises(rankwise.RankFailedError, match=message):
        launch(*[end] * 4, max_restarts=restarts)

    assert len(launch.layouts) == attempts


def test_only_ray_takes_min_nodes(launch):
    with pytest.raises(rankwise.ConfigurationError, match="min_nodes=1 needs launcher='ray'"):
        launch(DONE, num_nodes=2, min_nodes=1)


def test_ranks_are_numbered_over_uneven_nodes():
    layouts = RemoteJob(work=b"", name=None).layouts(["b", "b", "a"], "10.0.0.1")

    assert [astuple(layout.topology) for layout in layouts] == [
        (0, 3, 0, 2, 0, 2),
        (1, 3, 1, 2, 0, 2),
        (2, 3, 0, 1, 1, 2),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_restarts": 1}, "max_restarts=1 needs launcher='ray' or 'spark'"),
        ({"max_restarts": -1}, "max_restarts=-1 is not a count"),
        ({"max_restarts": True}, "max_restarts=True is not a count"),
        ({"min_nodes": 0}, "min_nodes=0 is not a count"),
    ],
)
def test_options_that_would_do_nothing_are_refused(options, message):
    with pytest.raises(rankwise.ConfigurationError, match=message):
        plan_for({}, options=options)


@pytest.mark.skipif(find_spec("ray") is not None, reason="Ray is installed")
def test_without_ray_its_launcher_says_how_to_get_it():
    with pytest.raises(rankwise.ConfigurationError, match=r"pip install 'rankwise\[ray\]'"):
        rankwise.connect(launcher="ray")


def test_a_restarted_torchrun_job_may_have_fewer_nodes_than_the_script_names():
    env = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "a", "MASTER_PORT": 1, "GROUP_WORLD_SIZE": 1}

    assert plan_for(env | {"TORCHELASTIC_RESTART_COUNT": 1}, num_nodes=2).num_nodes == 1
    with pytest.raises(rankwise.ConfigurationError, match="num_nodes=2, but torchrun started processes on 1"):
        plan_for(env, num_nodes=2)
