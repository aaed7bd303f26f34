"""Running whole programs, for behaviour that shows only from outside."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **variables}


def run(*command, env=None, timeout=120, check=True, cwd=None):
    """Run a command in its own session and return it finished, with stderr merged into stdout."""
    process = subprocess.Popen(
        [str(part) for part in command],
        env=environment(**env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"still running after {timeout} s:\n{process.communicate()[0]}") from None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert not check or process.returncode == 0, output
    return subprocess.CompletedProcess(command, process.returncode, output)


def write_script(source, name="train.py"):
    path = Path(name).resolve()
    path.write_text(textwrap.dedent(source))
    return path


def run_script(source, *args, **options):
    return run(sys.executable, write_script(source), *args, **options)
