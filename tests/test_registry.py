import sys
import textwrap

import pytest

import rankwise
from rankwise import ConfigurationError
from rankwise.connector import Flags, Machine, resolve
from rankwise.registry import ACCELERATORS, CLUSTERS, PRECISIONS, STRATEGIES, Registry
from tests.processes import run_script


class Periodic(rankwise.Strategy):
    """Averages now and then.

    More words.
    """

    def __init__(self, period=1):
        self.period = period


@pytest.fixture
def registry():
    return Registry("strategy", "rankwise_test.strategies", "rankwise.strategies:Strategy", {})


def test_decorator_and_call_forms_keep_presets_and_descriptions(registry):
    assert registry.register("Every_4", period=4)(Periodic) is Periodic
    registry.register("every_8", Periodic, description="Rarely", period=8)

    assert [registry.create(name).period for name in ("EVERY_4", "every_8")] == [4, 8]
    assert [registry.entry(name).description for name in registry.names()] == ["Averages now and then.", "Rarely"]


def test_a_duplicate_is_refused_unless_it_overrides(registry):
    registry.register("mine", Periodic, period=2)
    with pytest.raises(ConfigurationError, match=r"'mine' is already registered.*override=True"):
        registry.register("MINE", Periodic, period=3)
    assert registry.create("mine").period == 2

    registry.register("mine", Periodic, override=True, period=3)
    assert registry.create("mine").period == 3


@pytest.mark.parametrize(
    ("arguments", "presets", "message"),
    [
        ((Periodic,), {}, "cannot name a strategy"),
        (("auto", Periodic), {}, "cannot name a strategy"),
        (("mine", Periodic()), {}, "Pass its class"),
        (("mine", dict), {}, "Register a subclass of rankwise.Strategy"),
        (("mine", Periodic), {"perod": 2}, "perod"),
    ],
)
def test_a_bad_registration_says_why(registry, arguments, presets, message):
    with pytest.raises(ConfigurationError, match=message):
        registry.register(*arguments, **presets)
        registry.create("mine")


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install(name, source, group="rankwise_test.strategies", entry=None):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{entry or name} = {name}:Plugin\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


GOOD = "import rankwise\nclass Plugin(rankwise.Strategy): ..."


def test_plugins_load_only_when_asked_for_and_a_broken_one_fails_only_its_asker(registry, install_plugin):
    install_plugin("sound_plugin", GOOD)
    install_plugin("broken_plugin", "raise ImportError('no libfoo')")

    assert registry.names() == ["broken_plugin", "sound_plugin"]
    assert "sound_plugin" not in sys.modules
    with pytest.raises(ConfigurationError, match=r"'broken_plugin'.*no libfoo.*reinstall broken_plugin"):
        registry.create("broken_plugin")
    assert type(registry.create("sound_plugin")).__name__ == "Plugin"


def test_two_plugins_with_one_name_are_both_named(registry, install_plugin):
    install_plugin("first_twin", GOOD, entry="twin")
    install_plugin("second_twin", GOOD, entry="twin")

    with pytest.raises(ConfigurationError, match="first_twin:Plugin, second_twin:Plugin"):
        registry.create("twin")


def test_a_broken_cluster_plugin_does_not_stop_detection(install_plugin, monkeypatch):
    install_plugin("broken_cluster", "1 / 0", group="rankwise.clusters")
    monkeypatch.setitem(vars(CLUSTERS), "_plugins", Registry("cluster", CLUSTERS.group, "", {})._plugins)

    with pytest.warns(UserWarning, match="goes on without 'broken_cluster'"):
        assert resolve(Flags(), {}, Machine(devices={})).cluster == "local"


def test_registered_parts_of_every_kind_reach_the_plan():
    class Card(rankwise.Accelerator):
        name = "card"

        def count(self):
            return 4

        def device(self, index):
            raise AssertionError("resolving touches no device")

    class Queue(rankwise.Cluster):
        name = "queue"

        def detect(self, env):
            return "QUEUE_SIZE is set" if "QUEUE_SIZE" in env else None

        def layout(self, env, request):
            size = int(env["QUEUE_SIZE"])
            topology = rankwise.clusters.Topology(world_size=size, local_size=size)
            return rankwise.clusters.Layout(topology=topology, external=True)

    rankwise.register_strategy("periodic", period=4)(Periodic)
    rankwise.register_accelerator("card", Card)
    rankwise.register_cluster("queue", Queue)
    rankwise.register_precision("half", rankwise.Precision, name="half", dtype="float16")
    try:
        plan = resolve(Flags(strategy="periodic", accelerator="card", precision="half"), {"QUEUE_SIZE": "3"}, Machine())
    finally:
        for each, name in ((STRATEGIES, "periodic"), (ACCELERATORS, "card"), (CLUSTERS, "queue"), (PRECISIONS, "half")):
            each.unregister(name)

    assert (plan.strategy, plan.accelerator, plan.cluster, plan.precision) == ("periodic", "card", "queue", "half")
    assert plan.devices == (0, 1, 2)


def test_importing_rankwise_loads_no_engine_and_connecting_no_lightning():
    output = run_script("""
        import sys
        import rankwise

        def loaded():
            heavy = {"torch", "lightning", "pytorch_lightning", "deepspeed", "fairscale", "horovod", "torch_xla"}
            return sorted(heavy & sys.modules.keys())

        print("imported", loaded())
        rankwise.connect(strategy="deepspeed_stage_3", devices=2)
        print("connected", loaded())
    """).stdout

    assert "imported []" in output
    assert "connected ['torch']" in output
