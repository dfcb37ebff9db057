"""Two hosts on this machine: network namespaces with names of their own, joined by one cable and to nothing else."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = ("ash", "birch")
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for documentation
INTERFACE = "cable"
DEADLINE_SECONDS = 120
ALLSUM_RUN = [sys.executable, "-m", "allsum", "run"]


class NoNamespaces(Exception):
    pass


class Hosts(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._as_root = []
        try:
            self._build()
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            raise NoNamespaces(f"cannot make network namespaces: {getattr(error, 'stderr', '') or error}") from None
        self.environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": "",
            "PATH": os.pathsep.join([str(self.folder), *os.get_exec_path()]),
            "PYTHONPATH": str(Path(__file__).parents[3]),
            "MPI4PY_LIBMPI": "libmpi.so.40",
            "OMPI_MCA_plm_rsh_agent": str(self.folder / "ssh"),
            "PRTE_MCA_plm_ssh_agent": str(self.folder / "ssh"),
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader,tcp",
        }

    def _build(self):
        table = "".join(f"{address} {name}\n" for address, name in zip(ADDRESSES, NAMES, strict=True))
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{table}")
        if os.geteuid():  # an ordinary user may be root in a user namespace
            owner = self._hold(["unshare", "--map-root-user"], "true")
            self._as_root = ["nsenter", f"--target={owner}", "--user", "--preserve-credentials"]
        setup = 'hostname "$1" && mount --bind "$2" /etc/hosts'
        unshare = [*self._as_root, "unshare", "--net", "--uts", "--mount"]
        self._pids = [self._hold(unshare, setup, name, self.folder / "hosts") for name in NAMES]
        self._ip(0, "link", "add", "name", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", self._pids[1])
        for host, address in enumerate(ADDRESSES):
            self._ip(host, "address", "add", f"{address}/24", "dev", INTERFACE)
            self._ip(host, "link", "set", "lo", "up")
            self._ip(host, "link", "set", INTERFACE, "up")
        # mpirun starts on the first host, and reaches the second as it would by ssh.
        self._script(
            "ssh", f'while [ "$1" != {NAMES[1]} ]; do shift || exit; done; shift', *self._enter(1), 'sh -c "$*"'
        )

    def _hold(self, unshare, setup, *arguments):
        """The id of a process in new namespaces. It lasts until this one closes its input, or dies."""
        command = [*unshare, "sh", "-c", f"{setup} && echo && exec cat", "sh", *arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = self.enter_context(subprocess.Popen(command, text=True, **pipes))
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read().strip())
        return holder.pid

    def _script(self, name, preamble, *command):
        (self.folder / name).write_text(f"#!/bin/sh\n{preamble}\nexec {' '.join(command)}\n")
        (self.folder / name).chmod(0o755)

    def _enter(self, host):
        return ["nsenter", f"--target={self._pids[host]}", "--net", "--uts", "--mount", f"--wd={self.folder}"]

    def _ip(self, host, *words):
        command = [*self._as_root, *self._enter(host), "ip", *map(str, words)]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=DEADLINE_SECONDS)

    def use_mpirun(self, path):
        self._script("mpirun", "", path, '"$@"')

    def set_link(self, state):
        self._ip(1, "link", "set", INTERFACE, state)

    def start(self, host, command):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            [*self._as_root, *self._enter(host), *command], env=self.environment, text=True, **pipes
        )
        self.enter_context(process)
        self.callback(process.terminate)
        return process

    def launch(self, mpirun, ranks_on_each, *program):
        """Through a hostfile and the given Open MPI, or else with a launcher on each host and so through Gloo."""
        if mpirun:
            self.use_mpirun(mpirun)
            (self.folder / "hostfile").write_text("".join(f"{name} slots={ranks_on_each}\n" for name in NAMES))
            return [self.start(0, [*ALLSUM_RUN, "--hostfile", "hostfile", "--allow-run-as-root", *program])]
        flags = ["--nnodes", "2", "--nproc-per-node", str(ranks_on_each), "--master-addr", NAMES[0]]
        return [self.start(host, [*ALLSUM_RUN, *flags, "--node-rank", str(host), *program]) for host in range(2)]


def outputs_of(launchers):
    """What the launchers of a job that must succeed have printed."""
    outputs = [launcher.communicate(timeout=DEADLINE_SECONDS)[0] for launcher in launchers]
    assert not any(launcher.returncode for launcher in launchers), "\n".join(outputs)
    return "".join(outputs)


def bytes_on_the_cable():
    """Sent and received by the caller's host so far, with all headers."""
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if INTERFACE in line)
    counters = line.partition(":")[2].split()
    return int(counters[0]) + int(counters[8])
