"""What the commands that try out a script share."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rankwise.cli.output import only_the_report_on_stdout
from rankwise.cli.run import check_module, check_script
from rankwise.errors import ConfigurationError


def script_command(
    arguments: argparse.Namespace, add_flags: Callable[[argparse.ArgumentParser], None], example: str
) -> tuple[str, ...]:
    """The script and its own arguments. Our flags may follow the script, and are added to ``arguments``."""
    name = f"rankwise {arguments.command}"
    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise ConfigurationError(f"No script was given. Name it, as in: {name} train.py {example}")
    end = words.index("--") if "--" in words else len(words)
    # What is not ours is the script's, as is everything after "--".
    parser = argparse.ArgumentParser(prog=name, add_help=False, allow_abbrev=False)
    parser.add_argument("--json", action="store_true")
    add_flags(parser)
    _, scripts = parser.parse_known_args(words[1:end], arguments)
    return (words[0], *scripts, *words[end + 1 :])


@contextmanager
def running_script(script: str, *, is_module: bool) -> Iterator[None]:
    # As Python itself would: the script's folder comes first, or the working directory for -m.
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    path, sys.path = sys.path, [folder, *sys.path]
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the runs are ended
    try:
        with only_the_report_on_stdout():
            (check_module if is_module else check_script)(script)
            yield
    finally:
        sys.path = path
        signal.signal(signal.SIGTERM, handler)
