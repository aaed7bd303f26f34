from importlib.util import find_spec

import psutil
import pytest

from tests.spark import sessions

collect_ignore_glob = [] if find_spec("pyspark") else ["test_on_*.py"]


@pytest.fixture(scope="session")
def on_loopback():
    if any(card.isup for name, card in psutil.net_if_stats().items() if name != "lo"):
        pytest.fail("Spark listens on every interface. Run these tests with `make test-spark`.")
    yield
    sessions.stop()


@pytest.fixture
def spark(on_loopback):
    """Two executors with one task slot each. Tests share the session, and so its warm Python workers."""
    return sessions.start("local-cluster[2,1,1024]")
