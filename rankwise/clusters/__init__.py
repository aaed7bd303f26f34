"""Who this process is, read from the environment that a launcher or scheduler gave it."""

from rankwise.clusters.base import Cluster, Layout, Request, Topology

__all__ = ["Cluster", "Layout", "Request", "Topology"]
