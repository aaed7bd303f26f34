from collections.abc import Mapping

from rankwise.clusters.base import Cluster, Layout, Request


class MPI(Cluster):
    name = "mpi"

    def detect(self, env: Mapping[str, str]) -> str | None:
        return None

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        raise NotImplementedError
