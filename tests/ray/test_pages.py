"""The blocks of docs/ray.md that need a cluster are marked `py`, and run here."""

import re

import pytest

from tests.processes import ROOT
from tests.ray import task

pytestmark = pytest.mark.ray
BLOCKS = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/ray.md").read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.optional
@pytest.mark.parametrize("number", range(len(BLOCKS)))
def test_a_block_trains_to_the_end(cluster, number):
    exec(BLOCKS[number], names := {"__name__": "__main__", "MyModule": task.Task})

    assert (names["result"].metrics["epoch"] + 1 if "result" in names else names["trainer"].current_epoch) == 3
