"""Where each of a rank's two streams goes: to the launcher's own, to a file, or both."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from allsum.launch.options import Options

STDOUT, STDERR = 1, 2  # as descriptors, and as the bits of --tee and --redirects
NAMES = {STDOUT: "stdout", STDERR: "stderr"}
EVERY_RANK = -1

OPEN_MPI_TAG = "[1,${rank}]<${stream}>:"
MPICH_TAG = "[${rank}] "
TORCHRUN_TAG = "[${role_name}${local_rank}]:"


class Route(NamedTuple):
    file: str | None
    is_shown: bool
    tag: bytes


class Logs(NamedTuple):
    folder: str | None
    is_temporary: bool
    tee: Sequence[tuple[int, int]]  # a local rank or EVERY_RANK, and its streams
    redirects: Sequence[tuple[int, int]]
    shown_ranks: Sequence[int]  # local ones; none means all
    tag: str  # a template for the start of every line
    tee_tag: str  # and one for the lines of --tee

    def create_folder(self) -> None:
        if self.folder:
            if self.is_temporary:
                os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
            os.makedirs(self.folder, exist_ok=True)

    def route(self, descriptor: int, attempt: int, rank: int, local_rank: int, role: str) -> Route:
        def lists(pairs: Sequence[tuple[int, int]]) -> bool:
            return any(streams & descriptor for each, streams in pairs if each in (EVERY_RANK, local_rank))

        teed, redirected, file = lists(self.tee), lists(self.redirects), None
        if self.folder and (teed or redirected or not (self.tee or self.redirects)):
            file = os.path.join(self.folder, f"attempt_{attempt}", str(rank), f"{NAMES[descriptor]}.log")
        is_shown = (teed or not redirected) and (not self.shown_ranks or local_rank in self.shown_ranks)
        if tag := self.tag + self.tee_tag * teed:
            from string import Template

            tag = Template(tag).safe_substitute(
                rank=rank, local_rank=local_rank, role_name=role, stream=NAMES[descriptor]
            )
        return Route(file, is_shown, os.fsencode(tag))


def plan_logs(options: Options, run_id: str, job_name: str, environment: Mapping[str, str]) -> Logs:
    if options.log_folder == os.devnull:  # torchrun then saves nothing, and so shows what it would have saved
        options = options._replace(log_folder=None, tee=(), redirects=())
    root = options.log_folder
    if is_temporary := bool(options.tee or options.redirects) and not root:
        import tempfile

        root = os.path.join(tempfile.gettempdir(), f"torchelastic_{job_name[8:24]}")
    return Logs(
        folder=root and os.path.abspath(os.path.join(root, f"{run_id.replace(os.sep, '_')}_{job_name[-8:]}")),
        is_temporary=is_temporary,
        tee=options.tee,
        redirects=options.redirects,
        shown_ranks=options.shown_ranks,
        tag=options.tag,
        tee_tag=environment.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or TORCHRUN_TAG,
    )
