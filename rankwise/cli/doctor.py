"""``rankwise doctor``."""

import os
import platform
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist

from rankwise import __version__
from rankwise.cli.arguments import given_flags
from rankwise.cli.explain import plan_of
from rankwise.cli.listing import rows_of
from rankwise.cli.output import only_the_report_on_stdout, print_json, table
from rankwise.cli.trials import run_trials
from rankwise.connector import Machine, connect
from rankwise.errors import RankwiseError
from rankwise.rank_zero import current_rank
from rankwise.strategies import Strategy

_PACKAGES = ("lightning", "pytorch-lightning", "deepspeed", "fairscale", "horovod", "torch-xla")
_TIMEOUT_SECONDS = 120.0


def execute(arguments: Namespace) -> int:
    flags = given_flags(arguments)
    speaks = current_rank() == 0
    with only_the_report_on_stdout():
        report: dict[str, Any] = {"versions": _versions(), "devices": _devices(), "plan": None, "checks": []}
    if speaks and not arguments.json:  # now, in case the rest hangs
        versions = {name: version or "not installed" for name, version in report["versions"].items()}
        print(table("versions", versions), table("devices", report["devices"]), sep="\n", flush=True)
    stage = "plan"
    try:
        with only_the_report_on_stdout():
            strategy = _connect(flags)
            report["plan"], stage = plan_of(strategy), "launch"
            report["checks"] = strategy.launch(run_trials)
    except Exception as error:
        cause = str(error) if isinstance(error, RankwiseError) else f"{type(error).__name__}: {error}"
        report["checks"] = [{"name": stage, "ok": False, "detail": cause}]
        speaks = speaks or not arguments.json  # rank zero may never learn of it
    healthy = all(check["ok"] for check in report["checks"])
    if speaks and arguments.json:
        print_json({"ok": healthy, **report})
    elif speaks:
        rows = {check["name"]: f"{'ok' if check['ok'] else 'FAILED'}: {check['detail']}" for check in report["checks"]}
        print(table("checks", rows))
    return 0 if healthy else 1


def _connect(flags: dict[str, Any]) -> Strategy:
    if not os.environ.get("RANKWISE_TIMEOUT"):
        flags = {"timeout": _TIMEOUT_SECONDS} | flags
    flags = {"check_replicas": False} | flags  # it would end all trials at once, and each reports for itself
    strategy = connect(**flags)
    plan = strategy.plan
    could_be_two = strategy.needs.several_devices or "strategy" in plan.reasons
    if (plan.world_size, plan.accelerator, plan.cluster) == (1, "cpu", "local") and could_be_two:
        flags = {"devices": 2} | flags  # one rank alone would prove nothing
        return connect(**flags)
    return strategy


def _versions() -> dict[str, str | None]:
    backends = [name for name in ("gloo", "nccl", "mpi") if dist.is_backend_available(name)]
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "rankwise": __version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "backends": ", ".join(backends),
        **{name: Machine().version_of(name) for name in _PACKAGES},
    }


def _devices() -> dict[str, str]:
    found = {
        row["name"]: f"{row['devices']} found" if "devices" in row else row["note"] for row in rows_of("accelerators")
    }
    return found | {"cpu": f"{Machine.detect().cores} usable cores"}
