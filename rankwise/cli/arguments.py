"""The command line's grammar. It imports no torch, so that ``--help`` is instant."""

import argparse
import ast
from typing import Any, NoReturn

from rankwise import __version__
from rankwise.errors import ConfigurationError
from rankwise.options import Options

KINDS = ("strategies", "accelerators", "precisions", "clusters", "launchers")
_FLAGS = ("strategy", "accelerator", "devices", "num_nodes", "precision", "sync_batchnorm", "cluster")
_OPTIONS = ("launcher", "timeout", "checkpoint_format")
_WORDS = {"true": True, "false": False, "none": None}


class UsageError(SystemExit):
    """argparse has printed the usage and ``message``."""

    def __init__(self, message: str) -> None:
        super().__init__(2)
        self.message = message


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        try:
            super().error(message)
        except SystemExit:
            raise UsageError(message) from None


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rankwise", description="Explain, check and run distributed training.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"rankwise {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add(name: str, summary: str, *, module: str | None = None, reports: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(module=module or name)
        if reports:
            command.add_argument("--json", action="store_true", help="print one JSON object")
        return command

    listing = add("list", "Show the known names, what is installed, and how to get the rest.", module="listing")
    listing.add_argument("kind", nargs="?", choices=KINDS, help="only these names")

    _add_flags(add("explain", "Show the plan for these flags here, and why. Starts nothing."))
    _add_flags(add("doctor", "Show versions and devices, then try a rendezvous, an all-reduce and a training step."))

    run = add("run", "Run an unedited Lightning script. These flags override its Trainer's.", reports=False)
    _add_flags(run)
    run.usage = "%(prog)s [flags] [-m] SCRIPT [ARGUMENT ...]"

    verify = add("verify", "Train a script for a few steps on CPU ranks and in one process, and compare.")
    add_verify_flags(verify)
    estimate = add("estimate", "Show each strategy's peak memory for a script, and whether it fits. Needs no device.")
    add_estimate_flags(estimate)
    verify.usage = estimate.usage = "%(prog)s [-m] SCRIPT [flags] [-- ARGUMENT ...]"
    for each in (run, verify, estimate):
        each.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module, as for python -m")
        # One positional: argparse would drop a "--" that follows the script.
        each.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")

    consolidate = add("consolidate", "Turn a sharded checkpoint into one Lightning file, or any into safetensors.")
    consolidate.add_argument("directory", metavar="CHECKPOINT", help="a path or an fsspec URL")
    consolidate.add_argument("file", metavar="FILE", help="the file to write; NAME.safetensors gets the weights")
    consolidate.add_argument("--prefix", default="", metavar="NAME", help="write only this submodule's weights")
    consolidate.add_argument("--force", action="store_true", help="replace FILE if it exists")

    inspect = add("inspect", "Say what a checkpoint holds and what wrote it.")
    inspect.add_argument("path", metavar="PATH", help="a checkpoint of either format: a path or an fsspec URL")
    inspect.add_argument("--verify", action="store_true", help="read all of it, and compare it with its checksums")

    for command in (consolidate, inspect):
        command.add_argument(
            "--trust", action="store_true", help="load Python objects too (weights_only=False), which can run code"
        )
    return parser


def add_verify_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--steps", type=int, default=5, metavar="N", help="optimizer steps to compare (default: 5)")
    command.add_argument("--tolerance", type=float, metavar="X", help="the relative difference that counts as rounding")
    _add_flags(command)


def add_estimate_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--memory", metavar="SIZE", help="of one device, such as 80GiB (default: that of those here)")
    _add_flags(command)


def _add_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("flags", "As for the Trainer. `rankwise list` shows the names.")

    def add(name: str, metavar: str, summary: str, **more: Any) -> None:
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        group.add_argument(*spellings, dest=name, metavar=metavar, help=summary, **more)

    add("strategy", "NAME", "such as ddp, fsdp or deepspeed_stage_3")
    add("accelerator", "NAME", "such as cpu, gpu or tpu")
    add("devices", "N", "devices a node: a count, -1 for all, or indices such as 0,2")
    add("num_nodes", "N", "the number of nodes", type=int)
    add("precision", "NAME", "such as 32-true or bf16-mixed")
    add("cluster", "NAME", "use this cluster instead of detecting one")
    add("launcher", "NAME", "subprocess, spawn or fork")
    add("timeout", "SECONDS", "how long ranks wait for each other")
    add("checkpoint_format", "NAME", "single or sharded")
    group.add_argument(
        "--sync-batchnorm", "--sync_batchnorm", action="store_true", default=None, help="synchronise BatchNorm"
    )
    add("option", "NAME=VALUE", "any other option, as in exact_eval=false; may be repeated", action="append")


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """What the user typed, as arguments for ``rankwise.connect``."""
    typed = {name: value for name, value in vars(arguments).items() if value is not None}
    options = {name: typed[name] for name in _OPTIONS if name in typed}
    for assignment in arguments.option or ():
        name, equals, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if not equals:
            raise ConfigurationError(f"--option {assignment} has no value. Write it as in --option exact_eval=false.")
        if name in options:
            raise ConfigurationError(f"{name} was given twice, as {options[name]!r} and {text!r}. Keep one.")
        options[name] = _value_of(text)
    Options.parse(options, {})
    if "timeout" in options and options["timeout"] is not None:
        options["timeout"] = float(options["timeout"])
    return {name: typed[name] for name in _FLAGS if name in typed} | options


def _value_of(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
