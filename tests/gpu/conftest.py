"""These tests run on real GPUs (``make test-gpu``) and on the stand-in (``make test-stand-in``)."""

import pytest
import torch

from tests import stand_in


def pytest_runtest_setup(item):
    cards = torch.cuda.device_count()
    if not cards:
        pytest.fail("torch sees no GPU. `make test-stand-in` runs these tests without one.", pytrace=False)
    if item.get_closest_marker("stand_in") and not stand_in.is_loaded():
        pytest.skip("runs on the stand-in only")
    for marker in item.iter_markers("cards"):
        if cards < marker.args[0]:
            pytest.skip(f"needs {marker.args[0]} GPUs")
    for marker in item.iter_markers("engine"):
        pytest.importorskip(marker.args[0], reason=f"{marker.args[0]} is not installed")
