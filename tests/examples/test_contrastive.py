import re
import sys

from tests.processes import ROOT, run


def test_the_towers_learn_to_match_on_three_devices_with_uneven_shares():
    output = run(sys.executable, ROOT / "examples/contrastive.py", "--devices", "3", "--epochs", "2").stdout
    (recall,) = re.findall(r"Recall among 64 candidates: ([\d.]+)", output)
    assert float(recall) > 0.7  # chance is 1 in 64
