"""Hosts on this machine: network namespaces with names of their own, joined to each other and to nothing else."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from allsum import settings
from allsum.bench.ranks.jobs import ALLSUM_RUN, job_environment
from allsum.errors import AllsumError

NAMES = ("ash", "birch", "cedar", "elm")
ADDRESSES = ("192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4")  # reserved for documentation
INTERFACE = "cable"

_SETUP_SECONDS = 120
_IDLE = "echo && exec cat"


class NoNamespaces(AllsumError):
    """This machine lacks `ip`, `unshare` or `nsenter`, or does not let this user make namespaces."""


class Hosts(contextlib.ExitStack):
    """Commands run in `folder`, with `environment`. Closing ends them, and the hosts."""

    def __init__(self, delay_seconds: float = 0) -> None:
        """Two hosts on one cable. With a delay each way, four on a switch."""
        super().__init__()
        self.names = NAMES if delay_seconds else NAMES[:2]
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="allsum-")))
        self._as_root: list[str] = []
        try:
            self._build(delay_seconds)
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            raise NoNamespaces(f"cannot make network namespaces: {getattr(error, 'stderr', '') or error}") from None
        self.environment = job_environment() | {
            "CUDA_VISIBLE_DEVICES": "",
            "PATH": os.pathsep.join([str(self.folder), *os.get_exec_path()]),
            "OMPI_MCA_plm_rsh_agent": str(self.folder / "ssh"),
            "PRTE_MCA_plm_ssh_agent": str(self.folder / "ssh"),
            "HYDRA_LAUNCHER_EXEC": str(self.folder / "ssh"),
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader,tcp",
        }

    def _build(self, delay_seconds: float) -> None:
        table = "".join(f"{address} {name}\n" for address, name in zip(ADDRESSES, NAMES, strict=True))
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{table}")
        if os.geteuid():  # an ordinary user may be root in a user namespace
            owner = self._hold(["unshare", "--map-root-user"], _IDLE)
            self._as_root = ["nsenter", f"--target={owner}", "--user", "--preserve-credentials"]
        setup = 'hostname "$1" && mount --bind "$2" /etc/hosts && ' + _IDLE
        unshare = [*self._as_root, "unshare", "--net", "--uts", "--mount"]
        self._pids = [self._hold(unshare, setup, name, str(self.folder / "hosts")) for name in self.names]
        if delay_seconds:
            switch = sys.executable, "-P", "-m", "allsum.bench.cluster.switch", str(len(self.names)), str(delay_seconds)
            self._pids.append(self._hold(unshare, 'exec "$@"', *switch))
            for host in range(len(self.names)):
                self._ip(-1, "link", "set", f"port{host}", "name", INTERFACE, "netns", self._pids[host])
        else:
            self._ip(0, "link", "add", "name", INTERFACE, "type", "veth", "peer", INTERFACE, "netns", self._pids[1])
        for host, address in enumerate(ADDRESSES[: len(self.names)]):
            self._ip(host, "address", "add", f"{address}/24", "dev", INTERFACE)
            self._ip(host, "link", "set", "lo", "up")
            self._ip(host, "link", "set", INTERFACE, "up")
        # mpirun starts on the first host, and reaches the others as it would by ssh.
        ways = (f'{name}) shift; exec {shlex.join(self._enter(i))} sh -c "$*";;' for i, name in enumerate(self.names))
        ssh = self.folder / "ssh"
        ssh.write_text(f'#!/bin/sh\nwhile [ $# != 0 ]; do case "$1" in {" ".join(ways)} esac; shift; done; exit 1\n')
        ssh.chmod(0o755)

    def _hold(self, unshare: Sequence[str], script: str, *arguments: str) -> int:
        """The id of a process in new namespaces. It prints a line when ready, and lasts until its input closes."""
        command = [*unshare, "sh", "-c", script, "sh", *arguments]
        pipe = subprocess.PIPE
        holder = self.enter_context(subprocess.Popen(command, text=True, stdin=pipe, stdout=pipe, stderr=pipe))
        if not (holder.stdout and holder.stdout.readline()):
            raise OSError(holder.communicate()[1].strip())
        return holder.pid

    def _enter(self, host: int) -> list[str]:
        return ["nsenter", f"--target={self._pids[host]}", "--net", "--uts", "--mount", f"--wd={self.folder}"]

    def _ip(self, host: int, *words: object) -> None:
        command = [*self.prefix(host), "ip", *map(str, words)]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=_SETUP_SECONDS)

    def prefix(self, host: int) -> list[str]:
        """The words that run a command on a host."""
        return [*self._as_root, *self._enter(host)]

    def set_link(self, state: str) -> None:
        self._ip(1, "link", "set", INTERFACE, state)

    def start(self, host: int, command: Sequence[str]) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [*self.prefix(host), *command],
            env=self.environment,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.enter_context(process)
        self.callback(process.terminate)
        return process

    def launch_with_mpirun(self, ranks_on_each: int, *program: str) -> list[subprocess.Popen[str]]:
        """From the first host, with a hostfile. The ranks meet through MPI."""
        (self.folder / "hostfile").write_text("".join(f"{name} slots={ranks_on_each}\n" for name in self.names))
        return [self.start(0, [*ALLSUM_RUN, "--hostfile", "hostfile", "--allow-run-as-root", *program])]

    def launch_on_each(self, ranks_on_each: int, *program: str) -> list[subprocess.Popen[str]]:
        """With a launcher on each host. The ranks meet through Gloo."""
        count = len(self.names)
        flags = ["--nnodes", str(count), "--nproc-per-node", str(ranks_on_each), "--master-addr", NAMES[0]]
        return [self.start(host, [*ALLSUM_RUN, *flags, "--node-rank", str(host), *program]) for host in range(count)]


def outputs_of(launchers: Sequence[subprocess.Popen[str]], timeout_seconds: float | None = None) -> str:
    """What the launchers of a job that must succeed have printed."""
    seconds = timeout_seconds or min(2 * settings.timeout_seconds(), 1e6)  # the ranks' own errors come first
    try:
        output = "".join(launcher.communicate(timeout=seconds)[0] for launcher in launchers)
    except subprocess.TimeoutExpired:
        raise AllsumError(f"the job on several hosts did not end within {seconds:g} s") from None
    if any(launcher.returncode for launcher in launchers):
        raise AllsumError(f"the job on several hosts failed:\n{output}")
    return output


def bytes_on_the_cable() -> int:
    """Sent and received by the caller's host so far, with all headers."""
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if INTERFACE in line)
    counters = line.partition(":")[2].split()
    return int(counters[0]) + int(counters[8])
