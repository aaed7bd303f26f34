"""``rankwise run``. The subprocess launcher repeats this whole command, so every rank gets the same overrides."""

import multiprocessing.process  # noqa: F401  # notes the folder for the other ranks, before the script leaves it
import os
import runpy
import sys
from argparse import Namespace
from importlib.util import find_spec

from rankwise.cli.arguments import given_flags
from rankwise.errors import ConfigurationError
from rankwise.lightning.registration import register, was_used
from rankwise.rank_zero import rank_zero_warn


def execute(arguments: Namespace) -> int:
    command = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not command:
        raise ConfigurationError("No script was given. Name it after the flags: rankwise run --devices 2 train.py")
    script = command[0]
    flags = given_flags(arguments)
    # As Python itself would: the script's folder comes first, or the working directory for -m.
    folder = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(script))
    sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [folder]
    sys.argv = list(command)
    register(**flags)
    if arguments.is_module:
        check_module(script)
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        check_script(script)
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    if flags and not was_used():
        rank_zero_warn("%s built no Lightning Trainer or Fabric, so %s had no effect.", script, ", ".join(flags))
    return 0


def check_script(script: str) -> None:
    if not os.path.isfile(script):
        problem = "is a directory" if os.path.isdir(script) else "does not exist"
        raise ConfigurationError(f"The script {script!r} {problem}. Pass a Python file, or -m and a module's name.")
    if not os.access(script, os.R_OK):
        raise ConfigurationError(f"The script {script!r} is not readable. Check its permissions.")


def check_module(name: str) -> None:
    try:
        found = not name.startswith(".") and find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the package exists, and one of its own imports failed
        found = False
    if not found:
        raise ConfigurationError(f"There is no module {name!r} here. Run from the folder that holds it, or install it.")
