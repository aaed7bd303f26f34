"""Run the GPU tests, measure a step beside stock Lightning, and write one Markdown file.

Whatever touches torch runs in a child process with a deadline, so a hung driver or rank cannot cost the report.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENGINES = {"deepspeed": "DeepSpeed", "fairscale": "FairScale"}
# The share of the time limit by which each part must end. What one leaves unused goes to the next.
PROBE_ENDS, TESTS_END = 0.15, 0.72
SECONDS_TO_STOP = 10
PROBE = """
import json, platform, lightning, psutil, torch, xxhash
from tests import stand_in
cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
print(json.dumps({
    "software": f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}",
    "cards": [f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards],
    "stand_in": stand_in.is_loaded(),
}))
"""


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    problem: str | None = None

    def __str__(self) -> str:
        problem = f"**{self.problem}**\n\n" if self.problem else ""
        return f"## {self.title}\n\n{problem}{self.text.strip()}\n"


def run_python(arguments: list[str], deadline: float) -> tuple[str, str | None]:
    """What it printed, and what went wrong if anything did."""
    path = os.pathsep.join([str(ROOT), *(os.path.abspath(entry) for entry in _python_path())])
    env = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen([sys.executable, *arguments], env=env, cwd=ROOT, start_new_session=True, **streams)
        try:
            status = process.wait(max(0, deadline - time.monotonic()))
            problem = f"It failed, with exit status {status}." if status else None
        except subprocess.TimeoutExpired:
            problem = "It ran out of time and was stopped."
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_STOP)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return log.read(), problem


def _python_path() -> list[str]:
    return [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def verbatim(output: str) -> str:
    return f"````text\n{output.strip()}\n````"


def skipped_engines() -> Section:
    absent = [f"- {name} is not installed." for module, name in ENGINES.items() if not find_spec(module)]
    return Section("Skipped engines", "\n".join([*absent, "- Horovod and XLA have no GPU tests."]))


def tests(selection: str, deadline: float) -> Section:
    if not find_spec("pytest"):
        return Section("Tests", "Install it, or put it on PYTHONPATH.", f"None ran: {sys.executable} has no pytest.")
    options = ["-m", "gpu and not stand_in", "-k", selection, "-v", "-rfEs", "--tb=short", "--disable-warnings"]
    options += ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
    options += ["--ignore", "tests/gpu/test_demo.py"]  # it downloads a model
    output, problem = run_python(["-m", "pytest", "tests/gpu", *options], deadline)
    return Section("Tests", verbatim(output), problem)


def measurements(cards: int, on_stand_in: bool, deadline: float) -> Section:
    size = ["--workload", "rehearsal"] if on_stand_in else []
    command = ["-m", "benchmarks", "gpu", "--rounds", "3", "--cards", str(min(2, cards)), *size]
    output, problem = run_python(command, deadline)
    text = verbatim(output) if problem else output.replace("## ", "### ")
    caution = "These times mean nothing: they are those of a tiny model on the stand-in.\n\n" if on_stand_in else ""
    return Section("Step time and peak memory", caution + text, problem)


def sections(selection: str, seconds: float) -> Iterator[Section]:
    start = time.monotonic()
    output, problem = run_python(["-c", PROBE], start + PROBE_ENDS * seconds)
    if problem:
        yield Section(
            "Machine",
            verbatim(output),
            f"{sys.executable} could not load torch, Lightning, psutil and xxhash. {problem}",
        )
        return
    machine = json.loads(next(line for line in output.splitlines() if line.startswith('{"software"')))
    if not machine["cards"]:
        advice = "Check nvidia-smi, CUDA_VISIBLE_DEVICES and that torch is a CUDA build"
        rehearsal = "To rehearse without a GPU, run `python -m tests.stand_in scripts/gpu-report`."
        yield Section("Machine", f"{machine['software']}. {rehearsal}", f"torch sees no GPU. {advice}.")
        return
    caution = "\n\nThis is a rehearsal on the stand-in. No GPU took part." if machine["stand_in"] else ""
    yield Section("Machine", f"{machine['software']}.\n\nGPUs: {', '.join(machine['cards'])}.{caution}")
    yield skipped_engines()
    yield tests(selection, start + TESTS_END * seconds)
    yield measurements(len(machine["cards"]), machine["stand_in"], start + seconds)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-report", description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit (default: %(default)s)")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="run only these tests, as in pytest")
    args = parser.parse_args(arguments)
    done: list[Section] = []

    def write(verdict: str) -> None:
        args.output.write_text("\n".join([f"# rankwise GPU report\n\n{verdict}\n", *map(str, done)]), encoding="utf-8")

    unfinished = "The run did not finish."
    try:
        write(unfinished)
    except OSError as error:
        parser.error(f"cannot write {args.output}: {error.strerror}. Choose another file with --output.")
    print(f"Writing {args.output}. This takes at most {args.seconds + SECONDS_TO_STOP:.0f} s.", flush=True)
    for section in sections(args.k, args.seconds):
        done.append(section)
        write(unfinished)
        print(f"{section.title}: {section.problem or 'done'}", flush=True)
    failed = [section.title for section in done if section.problem]
    write(f"These parts have a problem: {', '.join(failed)}." if failed else "Every part succeeded.")
    return 1 if failed else 0
