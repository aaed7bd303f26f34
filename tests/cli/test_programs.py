"""The commands that start ranks by repeating themselves, run as whole programs."""

import json
import sys
from pathlib import Path

import pytest
import torch

from tests.checkpoints.problem import assert_state_after
from tests.processes import run, write_script

RANKWISE = (sys.executable, "-m", "rankwise")
SHOW = "import json, sys, neighbour; print(json.dumps([__name__, sys.argv[1:]]))"


def test_run_overrides_an_unedited_scripts_trainer():
    script = write_script("""
        import sys
        import lightning as L
        from tests.checkpoints.problem import Module, loader
        from tests.flags import ON_CPU

        trainer = L.Trainer(strategy="ddp", devices=1, max_steps=int(sys.argv[2]), **ON_CPU)
        trainer.fit(Module(), loader(trainer.world_size))
        trainer.save_checkpoint(f"{trainer.strategy.core.plan.strategy}-{trainer.world_size}.ckpt")
    """)
    done = run(*RANKWISE, "run", "--strategy", "fsdp", "--devices", "2", script.name, "--devices", "3")
    assert "had no effect" not in done.stdout
    assert_state_after(torch.load("fsdp-2.ckpt"), 3)


@pytest.mark.parametrize("target", [["my code/show.py"], ["--", "my code/show.py"], ["-m", "package.show"]])
def test_run_starts_a_script_as_python_would(target):
    for folder, neighbour in (("my code", "my code/neighbour.py"), ("package", "neighbour.py")):
        Path(folder).mkdir()
        Path(folder, "show.py").write_text(SHOW)
        if (folder == "package") == ("-m" in target):
            Path(neighbour).touch()
    words = ["--", "--help", "a b", "$HOME; *", "-m"]
    assert json.loads(run(*RANKWISE, "run", *target, *words).stdout) == ["__main__", words]


def test_run_keeps_the_scripts_status_and_traceback():
    assert run(*RANKWISE, "run", write_script("raise SystemExit(7)"), check=False).returncode == 7
    crashed = run(*RANKWISE, "run", write_script("1 / 0"), check=False)
    assert crashed.returncode == 1
    assert 'train.py", line 1' in crashed.stdout


def test_run_says_when_its_flags_had_no_effect():
    script = write_script("import sys; sys.modules['lightning.pytorch'] = sys  # as if it used only Fabric")
    assert "devices had no effect" in run(*RANKWISE, "run", "--devices", "2", script).stdout


def test_run_starts_the_other_ranks_where_it_started_though_the_script_has_left():
    script = write_script("""
        import os
        os.chdir("..")
        from rankwise.launchers.command import rerun
        print(rerun()[1])
    """)
    assert Path(run(*RANKWISE, "run", script.name).stdout.splitlines()[-1]).samefile(".")


@pytest.mark.parametrize(
    ("words", "cause"),
    [([], "No script"), (["absent.py"], "does not exist"), (["."], "is a directory"), (["-m", "a.b"], "no module")],
)
def test_run_without_a_script_gives_one_line(words, cause):
    failed = run(*RANKWISE, "run", *words, check=False)
    (line,) = failed.stdout.splitlines()
    assert failed.returncode == 1
    assert cause in line


def test_doctor_reports_once_for_all_ranks():
    output = run(*RANKWISE, "doctor", "--accelerator", "cpu").stdout
    assert output.count("versions\n") == output.count("ok: 2 of 2 ranks met") == 1
    assert "GB/s" in output
    assert "FAILED" not in output
