"""``rankwise verify``."""

import argparse
import sys
import textwrap
from dataclasses import asdict

from rankwise.cli.arguments import add_verify_flags, given_flags
from rankwise.cli.output import print_json
from rankwise.cli.scripts import running_script, script_command
from rankwise.connector import connect
from rankwise.connector.flags import is_auto, parse_devices
from rankwise.errors import ConfigurationError
from rankwise.registry import STRATEGIES
from rankwise.verify.request import Report, Request
from rankwise.verify.verdict import verify

_STATUS = {"agree": 0, "differ": 1, "strategy_failed": 1, "undecided": 3}
_DEFAULT_DEVICES = 2


def execute(arguments: argparse.Namespace) -> int:
    request = _request(arguments)
    with running_script(request.command[0], is_module=request.is_module):
        report = verify(request, lambda text: print(text, file=sys.stderr, flush=True))
    if arguments.json:
        print_json({"ok": report.verdict == "agree", "command": request.command, **asdict(report)})
    else:
        print(_text(request, report))
    return _STATUS[report.verdict]


def _request(arguments: argparse.Namespace) -> Request:
    command = script_command(arguments, add_verify_flags, "--strategy fsdp")
    flags = given_flags(arguments)
    for name, only in (("accelerator", "cpu"), ("cluster", "local")):
        if (given := flags.pop(name, only)) not in (only, "auto"):
            raise ConfigurationError(f"--{name} {given} was given, but verify runs on this machine's CPUs. Drop it.")
    devices, num_nodes = parse_devices(flags.pop("devices", "auto")).count, flags.pop("num_nodes", 1)
    for name, count in (("steps", arguments.steps), ("num-nodes", num_nodes)):
        if count < 1:
            raise ConfigurationError(f"--{name} {count} is not a count. Pass a whole number from 1 up.")
    if arguments.tolerance is not None and not 0 < arguments.tolerance < 1:
        raise ConfigurationError(f"--tolerance {arguments.tolerance} is not between 0 and 1. Pass one like 1e-2.")
    request = Request(
        command=command,
        is_module=arguments.is_module,
        steps=arguments.steps,
        tolerance=arguments.tolerance,
        devices=devices or _DEFAULT_DEVICES,
        num_nodes=num_nodes,
        flags=flags,
    )
    # Checked here, since the ranks would all have started before they could refuse their number.
    connect(
        accelerator="cpu",
        cluster="local",
        devices=request.world_size,
        precision=flags.get("precision"),
        launcher="fork",
    )
    if not is_auto(strategy := flags.get("strategy", "auto")):
        STRATEGIES.entry(strategy)
    return request


def _text(request: Request, report: Report) -> str:
    how = f", {report.strategy} on {report.world_size} CPU ranks in {report.precision}" if report.strategy else ""
    lines = [f"{' '.join(request.command)}{how}", "", report.message]
    if report.difference is not None:
        lines.append(report.difference.summary)
        for cause in report.difference.causes:
            lines += ["", f"Likely cause: {cause.explanation}", f"Fix: {cause.fix}"]
    if report.details:
        lines += ["", textwrap.indent(report.details.rstrip(), "  ")]
    if report.notes:
        lines += ["", *(f"Note: {note}" for note in report.notes)]
    return "\n".join(lines)
