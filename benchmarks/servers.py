"""The tests' own servers, for the benchmarks. PostgreSQL keeps its default durability here."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import servers
from support.dask_cluster import DaskCluster
from support.node import start_node

__all__ = ["DaskCluster", "Postgres", "start_node"]


class Postgres(servers.Postgres):
    def start_command(self):
        return [word for word in super().start_command() if word != "-F"]
