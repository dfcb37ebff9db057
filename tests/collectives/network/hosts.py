"""The two hosts of `allsum bench network`, with this checkout and a chosen Open MPI."""

import shlex
from pathlib import Path

from allsum.bench.cluster import hosts
from allsum.bench.cluster.hosts import NAMES, NoNamespaces, bytes_on_the_cable
from tests.launch.helpers import write_shell_script

__all__ = ["DEADLINE_SECONDS", "NAMES", "Hosts", "NoNamespaces", "bytes_on_the_cable", "outputs_of"]

DEADLINE_SECONDS = 120


class Hosts(hosts.Hosts):
    def __init__(self):
        super().__init__()
        self.environment |= {"PYTHONPATH": str(Path(__file__).parents[3]), "MPI4PY_LIBMPI": "libmpi.so.40"}

    def use_mpirun(self, path):
        write_shell_script(self.folder / "mpirun", f'exec {shlex.quote(path)} "$@"\n')

    def launch(self, mpirun, ranks_on_each, *program):
        """Through a hostfile and the given Open MPI, or else with a launcher on each host and so through Gloo."""
        if not mpirun:
            return self.launch_on_each(ranks_on_each, *program)
        self.use_mpirun(mpirun)
        return self.launch_with_mpirun(ranks_on_each, *program)


def outputs_of(launchers):
    return hosts.outputs_of(launchers, DEADLINE_SECONDS)
