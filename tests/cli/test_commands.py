"""The commands that report, called in this process."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
import torch

import rankwise
from rankwise.cli import main
from rankwise.registry import STRATEGIES
from rankwise.strategies.needs import Needs, Package
from tests.checkpoints.problem import assert_state_after, plain_loop
from tests.checkpoints.runs import connect
from tests.processes import run


@pytest.fixture
def cli(capfd):
    def call(*words, status=0):
        capfd.readouterr()
        found = main(words)
        output = capfd.readouterr()
        assert found == status, output
        return json.loads(output.out) if "--json" in words else output.out + output.err

    return call


class Absent(rankwise.Strategy):
    """Needs an engine that nobody has."""

    needs = Needs(packages=(Package(name="no-such-engine", minimum="1.0", install="pip install no-such-engine"),))


class Broken(rankwise.Strategy):
    def __init__(self):
        raise OSError("cannot start")


class Unsynchronised(rankwise.Strategy):
    def reduce_gradients(self, parameters):
        pass


@pytest.fixture
def plugins():
    for plugin in (Absent, Broken, Unsynchronised):
        rankwise.register_strategy(plugin.__name__, plugin)
    yield
    for plugin in (Absent, Broken, Unsynchronised):
        STRATEGIES.unregister(plugin.__name__)


def test_help_imports_no_torch():
    output = run(sys.executable, "-X", "importtime", "-m", "rankwise", "--help").stdout
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time")}
    assert "rankwise.cli" in imported
    assert not {"torch", "lightning", "fsspec"} & imported
    assert all(f"    {command}" in output for command in ("list", "explain", "doctor", "run", "consolidate", "inspect"))


def test_list_says_what_is_missing_and_survives_a_broken_plugin(cli, plugins):
    report = cli("list", "--json")
    rows = {row["name"]: row for row in report["strategies"]}
    assert list(report) == ["strategies", "accelerators", "precisions", "clusters", "launchers"]
    assert list(rows) == STRATEGIES.names()
    assert [rows[name]["available"] for name in ("ddp", "absent", "broken")] == [True, False, False]
    assert rows["absent"]["install"] == ["pip install no-such-engine"]

    text = cli("list", "strategies")
    assert "Run: pip install no-such-engine" in text
    assert "cannot start" in text
    assert "bf16-mixed" not in text


def test_explain_gives_the_plan_and_its_reasons(cli):
    flags = ("--accelerator", "cpu", "--devices", "3", "--precision", "bf16", "--option", "exact_eval=false")
    plan = cli("explain", *flags, "--timeout", "5", "--json")
    assert (plan["strategy"], plan["world_size"], plan["precision"]) == ("ddp", 3, "bf16-mixed")
    assert (plan["options"]["exact_eval"], plan["options"]["timeout"]) == (False, 5)
    assert plan["reasons"]["strategy"] in cli("explain", *flags)


def test_explain_reads_the_cluster_and_joins_nothing(cli, monkeypatch):
    variables = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4, "GROUP_RANK": 1}
    for name, value in (variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29999}).items():
        monkeypatch.setenv(name, str(value))
    text = cli("explain", "--accelerator", "cpu")
    assert "8 ranks on 2 nodes" in text
    assert "rank 5, local rank 1 on node 1" in text
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--strategy", "dpp"], "Did you mean"),
        (["--devices", "0"], "asks for no device"),
        (["--timeout", "soon"], "timeout='soon'"),
        (["--option", "exact_eval"], "has no value"),
        (["--option", "exact_evl=true"], "Did you mean 'exact_eval'"),
        (["--option", "strategy=ddp"], "not a known option"),
        (["--timeout", "5", "--option", "timeout=6"], "given twice"),
    ],
)
def test_bad_flags_give_one_line(cli, words, cause):
    (line,) = cli("explain", *words, status=1).splitlines()
    assert line.startswith("rankwise explain: error: ")
    assert cause in line
    assert cause in cli("explain", *words, "--json", status=1)["error"]


@pytest.mark.parametrize(("strategy", "precision"), [("auto", "32"), ("fsdp", "bf16-mixed"), ("ddp", "16-mixed")])
def test_doctor_passes_a_sound_set_up(cli, strategy, precision):
    flags = ("--accelerator", "cpu", "--launcher", "spawn", "--strategy", strategy, "--precision", precision)
    report = cli("doctor", *flags, "--json")
    rendezvous, reduction, _ = report["checks"]
    assert report["ok"]
    assert report["versions"]["torch"] == torch.__version__
    assert [each["rank"] for each in rendezvous["ranks"]] == [0, 1]
    assert reduction["gigabytes_per_second"] > 0


def test_doctor_fails_a_strategy_that_does_not_average(cli, plugins):
    text = cli("doctor", "--strategy", "unsynchronised", "--accelerator", "cpu", "--launcher", "spawn", status=1)
    assert "all-reduce     ok" in text
    assert "training step  FAILED" in text


def test_doctor_still_gives_versions_when_there_is_no_plan(cli, plugins):
    report = cli("doctor", "--strategy", "absent", "--json", status=1)
    assert report["versions"]["rankwise"] == rankwise.__version__
    assert "pip install no-such-engine" in report["checks"][0]["detail"]


def test_consolidate_writes_the_single_file_and_replaces_none_unasked(cli):
    connect("ddp", 2, "sharded").launch(plain_loop, None, "parts", 2)
    assert "Wrote one.ckpt" in cli("consolidate", "parts", "one.ckpt")
    assert_state_after(torch.load("one.ckpt", weights_only=True), 2)

    assert "--force" in cli("consolidate", "parts", "one.ckpt", status=1)
    assert cli("consolidate", "parts", "one.ckpt", "--force", "--json")["bytes"] > 0
    assert "that is a directory" in cli("consolidate", "parts", "parts", "--force", status=1)
    assert "such as 'out/model.ckpt'" in cli("consolidate", "parts", "out/", status=1)
    assert not Path("out").exists()
    assert "a single file already" in cli("consolidate", "one.ckpt", "two.ckpt", status=1)
    assert "no such file" in cli("consolidate", "absent", "two.ckpt", status=1)


def test_consolidate_loads_objects_only_when_trusted(cli):
    connect(checkpoint_format="sharded").launch(lambda strategy: strategy.save("parts", arguments=Namespace(lr=1)))
    assert "pass --trust" in cli("consolidate", "parts", "one.ckpt", status=1)
    cli("consolidate", "parts", "one.ckpt", "--trust")
    assert torch.load("one.ckpt", weights_only=False)["arguments"] == Namespace(lr=1)


def test_every_kind_of_error_is_json_too(cli, capfd):
    assert cli("consolidate", "absent", "out.ckpt", "--json", status=1)["ok"] is False
    for words, cause in {
        ("explain", "--num-nodes", "two"): "invalid int value",
        ("list", "--no-such-flag"): "unrecognized arguments",
        ("inspect",): "PATH",
        ("inspekt",): "invalid choice",
    }.items():
        with pytest.raises(SystemExit) as leaving:
            main([*words, "--json"])
        report = json.loads(capfd.readouterr().out)
        assert (leaving.value.code, report["ok"]) == (2, False)
        assert cause in report["error"]
    with mock.patch("rankwise.cli.explain.connect", side_effect=KeyError("a plugin")), pytest.raises(KeyError):
        main(["explain", "--json"])
    assert json.loads(capfd.readouterr().out) == {"ok": False, "error": "KeyError: 'a plugin'"}
