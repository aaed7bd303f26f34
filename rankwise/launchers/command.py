"""The command that runs this script again, and the folder to run it in."""

from __future__ import annotations

import multiprocessing.process
import os
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from rankwise.clusters.membership import hydra_folder

_HYDRA_PATH_FLAGS = ("--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd")
_SET_FOR_SIBLINGS = ("hydra.mode", "hydra.run.dir", "hydra.output_subdir", "hydra.sweep", "hydra.launcher")


def rerun() -> tuple[list[str], str]:
    """As the process was started, not as ``sys.argv`` and the folder are now: the script makes its changes again."""
    split = arguments_start(sys.orig_argv)
    program, arguments = sys.orig_argv[1:split], sys.orig_argv[split:]
    if (folder := hydra_folder()) is not None:
        arguments = _for_hydra_job(arguments, folder)
    return [sys.executable, *program, *arguments], _first_folder(program)


def arguments_start(command: Sequence[str]) -> int:
    """Where the script's own arguments begin: after the interpreter's flags and the script, module or code."""
    index = 1
    while index < len(command) and command[index].startswith("-") and command[index] != "-":
        word, index = command[index], index + 1
        if word == "--":
            break
        if word.startswith("--"):
            index += word == "--check-hash-based-pycs"
            continue
        valued = next((at for at, letter in enumerate(word) if letter in "cmWX"), None)
        if valued is not None:
            index += valued == len(word) - 1
            if word[valued] in "cm":
                return index
    return index + 1


def _first_folder(program: Sequence[str]) -> str:
    """Python does not record where it started, but leaves traces."""
    script, file = program[-1] if program else "", getattr(sys.modules["__main__"], "__file__", None) or ""
    if script and not os.path.isabs(script) and file.endswith(os.sep + script):
        return file.removesuffix(script)
    if _was_started_by_a_shell(script) and os.path.isdir(os.environ.get("PWD", "")):
        return os.environ["PWD"]
    at_import: str = multiprocessing.process.ORIGINAL_DIR or os.getcwd()  # type: ignore[attr-defined]
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is not None and at_import not in sys.path:  # -m puts the first folder at the head of the search path
        given = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
        standard = next((at for at, entry in enumerate(sys.path) if entry.endswith(".zip")), len(sys.path))
        head = [entry for entry in sys.path[:standard] if entry not in given or sys.path.count(entry) > 1]
        if head and os.path.isdir(head[-1]):
            return head[-1]
    return at_import


def _was_started_by_a_shell(script: str) -> bool:
    """A shell sets "_" to the program that it starts. Any other parent hands on its own "_", and a stale PWD."""
    started = os.environ.get("_", "")
    try:
        parents = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    except OSError:
        return False
    return started in (shutil.which(sys.orig_argv[0]), script) and os.fsencode(f"_={started}") not in parents


def _for_hydra_job(arguments: Sequence[str], folder: str) -> list[str]:
    """A single run with this job's overrides and output folder, whether or not this job is part of a sweep."""
    config = sys.modules["hydra.core.hydra_config"].HydraConfig.get()
    kept: list[str] = []
    seen_by_hydra = sys.argv[1:]
    # From the end and once each: an earlier "-m" is that of `rankwise run`.
    for before, word in reversed(list(pairwise(["", *arguments]))):
        is_replaced = before not in _HYDRA_PATH_FLAGS and (word in ("-m", "--multirun") or _is_override(word))
        if is_replaced and word in seen_by_hydra:
            seen_by_hydra.remove(word)
        else:
            kept.insert(0, word)
    added_by_script = [word for word in sys.argv[1:] if word not in arguments]
    overrides = [
        override
        for override in (*config.overrides.hydra, *config.overrides.task)
        if override not in added_by_script and not override.lstrip("+~").replace("/", ".").startswith(_SET_FOR_SIBLINGS)
    ]
    overrides += ["hydra.mode=RUN", f"hydra.run.dir={_quoted(folder)}", "hydra.output_subdir=null"]
    if "num" in config.job:
        overrides += [f"hydra.job.num={config.job.num}", f"hydra.job.id={_quoted(str(config.job.id))}"]
    return [*kept, *overrides]


def _is_override(word: str) -> bool:
    return not word.startswith("-") and ("=" in word or word.startswith("~"))


def _quoted(text: str) -> str:
    types = sys.modules["hydra.core.override_parser.types"]
    return str(types.QuotedString(text.replace("${", r"\${"), types.Quote.single).with_quotes())
