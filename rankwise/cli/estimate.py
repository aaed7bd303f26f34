"""``rankwise estimate``."""

import argparse
from dataclasses import asdict

from rankwise.cli.arguments import add_estimate_flags, given_flags
from rankwise.cli.output import print_json
from rankwise.cli.scripts import running_script, script_command
from rankwise.estimation.scripts import estimate_script
from rankwise.options import memory_in_bytes

_UNDECIDED = 3


def execute(arguments: argparse.Namespace) -> int:
    command = script_command(arguments, add_estimate_flags, "--devices 8 --memory 80GiB")
    memory = None if arguments.memory is None else memory_in_bytes("--memory", arguments.memory)
    flags = given_flags(arguments)
    with running_script(command[0], is_module=arguments.is_module):
        estimate = estimate_script(command, is_module=arguments.is_module, flags=flags, memory=memory)
    if arguments.json:
        print_json({"ok": estimate.untraced is None, "command": command, **asdict(estimate)})
    else:
        print(f"{' '.join(command)}: {estimate}")
    return 0 if estimate.untraced is None else _UNDECIDED
