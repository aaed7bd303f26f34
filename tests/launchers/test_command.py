import subprocess
import sys
from pathlib import Path

import pytest

from rankwise.launchers import command


@pytest.mark.parametrize(
    "program",
    [
        ["show.py"],
        ["-u", "-W", "ignore", "-Xdev", "show.py"],
        ["-BX", "dev", "--check-hash-based-pycs", "never", "--", "show.py"],
        ["-m", "show"],
        ["-Bmshow"],
        ["-uc", "import show"],
    ],
    ids=" ".join,
)
def test_the_scripts_own_arguments_are_those_that_python_gives_it(program):
    Path("show.py").write_text("import sys; print(sys.argv[1:])")
    words = [sys.executable, *program, "-m", "a=1", "-c"]
    given = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert str(words[command.arguments_start(words) :]) == given.strip()


def test_a_relative_script_runs_again_from_where_it_was_started(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "-O", "../code/train.py", "--rate", "1"])
    monkeypatch.setattr(sys, "argv", ["changed"])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "/first/folder/../code/train.py", raising=False)
    assert command.rerun() == ([sys.executable, "-O", "../code/train.py", "--rate", "1"], "/first/folder/")
