"""The code in docs/spark.md, which the test of the other pages cannot run without Spark."""

import re

import pytest

from tests.processes import ROOT

pytestmark = [pytest.mark.spark, pytest.mark.optional]


def test_the_snippets_run_one_after_the_other(spark):
    names = {"__name__": "__main__"}
    for snippet in re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/spark.md").read_text(), re.DOTALL | re.MULTILINE):
        exec(snippet, names)

    assert names["model"].history[-1]["val_loss"] < 0.01
    assert names["trainer"].global_step > 0 and names["ranks"] == 2
