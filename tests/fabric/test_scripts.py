"""``fabric.launch()`` without a function, after which the script itself is a rank until it exits."""

import signal

import pytest
import torch
from torch.testing import assert_close

from tests.fabric.problem import loader, plain
from tests.processes import run_script

SCRIPT = """
    import os, signal, sys
    import rankwise.lightning

    rankwise.lightning.register(timeout=60)
    from lightning.fabric import Fabric
    from tests.fabric.problem import loader, set_up, train

    ending = sys.argv[1]
    fabric = Fabric(accelerator="cpu", devices=2, strategy="fsdp")
    fabric.launch()
    model, optimizer = set_up(fabric)
    for step, batch in enumerate(fabric.setup_dataloaders(loader(2))):
        if step == 1 and fabric.global_rank == 1 and ending != "finish":
            1 / 0 if ending == "raise" else os.kill(os.getpid(), signal.SIGTERM)
        train(model, optimizer, [batch], fabric.backward)
        if ending == "stop" and fabric.strategy.should_stop:
            break
    fabric.save("end.ckpt", {"model": model, "step": step})
"""


@pytest.mark.optional
def test_the_script_gives_the_result_of_one_process():
    assert "Traceback" not in run_script(SCRIPT, "finish").stdout
    assert_close(torch.load("end.ckpt")["model"], plain())


def test_a_script_that_reads_should_stop_saves_on_sigterm_and_says_so_in_its_status():
    ended = run_script(SCRIPT, "stop", check=False)

    assert (ended.returncode, "Traceback" in ended.stdout) == (128 + signal.SIGTERM, False), ended.stdout
    saved = torch.load("end.ckpt")
    assert saved["step"] == 1
    assert_close(saved["model"], plain(list(loader())[:2]))


@pytest.mark.optional
@pytest.mark.parametrize(("ending", "cause"), [("raise", "ZeroDivisionError"), ("signal", "SIGTERM")])
def test_a_rank_that_ends_takes_the_job_along_and_is_named(ending, cause):
    ended = run_script(SCRIPT, ending, check=False)

    assert ended.returncode != 0
    assert "rank 1" in ended.stdout.splitlines()[-1], ended.stdout
    assert cause in ended.stdout.splitlines()[-1], ended.stdout
