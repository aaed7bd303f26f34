"""Checkpoints that earlier releases wrote must resume for good. Add to ``stored``, and never rewrite what is there.

Each was saved by ``problem.py`` on two DDP ranks, after step 3 of the 8 in an epoch.
"""

from pathlib import Path

import pytest

from rankwise.checkpoints.layout import FORMAT_VERSION
from tests.checkpoints.problem import assert_state_after, plain_loop
from tests.checkpoints.runs import FORMATS, connect, contents, fit

STORED = Path(__file__).parent / "stored"
pytestmark = [
    pytest.mark.parametrize("checkpoint_format", FORMATS),
    pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1)),
]


def test_a_trainers_checkpoint_resumes(version, checkpoint_format):
    fit("auto", 1, "single", STORED / f"v{version}-trainer-{checkpoint_format}.ckpt", "resumed.ckpt", 10)
    assert_state_after(contents("resumed.ckpt"), 10)


def test_a_plain_loops_checkpoint_resumes(version, checkpoint_format):
    connect().launch(plain_loop, STORED / f"v{version}-plain-{checkpoint_format}.ckpt", "resumed.ckpt", 10)
    assert_state_after(contents("resumed.ckpt"), 10)
