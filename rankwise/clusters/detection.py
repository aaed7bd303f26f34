"""Finding the cluster that started this process."""

from collections.abc import Mapping

from rankwise.clusters.base import Cluster
from rankwise.errors import ConfigurationError
from rankwise.rank_zero import rank_zero_warn
from rankwise.registry import CLUSTERS


def detect_cluster(env: Mapping[str, str]) -> tuple[Cluster, str]:
    """The detected cluster of highest priority, and its evidence."""
    found = []
    for name in CLUSTERS.names():
        try:
            cluster = CLUSTERS.create(name)
        except ConfigurationError as error:  # nobody asked for this plugin, so it must not fail the job
            rank_zero_warn(f"Cluster detection goes on without {name!r}. {error}")
            continue
        if (evidence := cluster.detect(env)) is not None:
            found.append((cluster, evidence))
    return max(found, key=lambda candidate: candidate[0].priority)
