"""Every built-in name that needs no environment of its own, through both loops, against one process."""

import pytest

import rankwise
from rankwise.registry import STRATEGIES
from rankwise.testing import check_strategy

ELSEWHERE = ("horovod", "xla", "auto_fit")  # modules whose engines have suites of their own
# Named, which leaves out the kinds of models: tests/testing/test_kinds.py runs those under each engine.
CHECKS = ["collectives", "same weights", "accumulation", "clipping by norm", "clipping by value"]
CHECKS += ["unused parameters", "checkpoint round trip", "re-running"]
NEEDS_AN_NVME_BUILD = "deepspeed_stage_3_offload_nvme"


def distinct_names():
    """One name for each class and presets: an alias or a name that differs only by spawning runs the same code."""
    names = {}
    for name in STRATEGIES.names(plugins=False):
        entry = STRATEGIES.entry(name)
        if not isinstance(entry.target, str) or name in ("single_device", NEEDS_AN_NVME_BUILD):
            continue
        if not any(module in entry.target for module in ELSEWHERE):
            names.setdefault((entry.target, frozenset({"launcher": "spawn", **entry.presets}.items())), name)
    return list(names.values())


def checks_for(name):
    """All of them, except where a name changes one thing about another that runs all."""
    if name == "deepspeed" or name.startswith("ddp_fork") or "find_unused" in name:
        return ["same weights", "unused parameters"]
    if name.startswith("deepspeed") and name.endswith("offload"):
        return ["clipping by norm", "unused parameters", "checkpoint round trip"]
    return None


def check(_, name, devices):
    return check_strategy(name, devices=devices, accelerator="cpu", only=checks_for(name) or CHECKS, timeout=120)


@pytest.mark.parametrize("devices", [2, 3])
@pytest.mark.parametrize("name", distinct_names())
def test_gives_the_result_of_one_process(name, devices):
    """Two ranks start anew for each check. Three live through all of them, as a script's do, which is quicker too."""
    only = checks_for(name)

    if devices == 2 or name.startswith("ddp_fork"):
        report = check(None, name, devices)
    else:
        job = rankwise.connect(accelerator="cpu", devices=devices, launcher="spawn", timeout=120)
        report = job.launch(check, name, devices)

    assert len(report.results) == (2 * len(only) if only else 15)
    if name.endswith("_false") or name in ("ddp", "ddp_fork"):
        assert {result.check for result in report.results if result.status == "refused"} == {"unused parameters"}
    else:
        assert {result.status for result in report.results} == {"passed"}


@pytest.mark.parametrize("name", ["single_device", "ddp", "deepspeed_stage_3", "fsdp"])
def test_gives_the_result_of_one_process_on_one_device(name):
    check_strategy(name, devices=1, accelerator="cpu", timeout=120)  # raises for a failed check
