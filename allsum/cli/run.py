"""`allsum run`."""

import os

from allsum.launch.binding import seat_ranks, this_machine
from allsum.launch.flags import help_text, parse_options
from allsum.launch.gpus import visible_gpus
from allsum.launch.plan import describe_plan, make_plan
from allsum.launch.supervisor import run_job

__all__ = ["main"]


def main(argv: list[str]) -> int:
    options = parse_options(argv)
    if options.help:
        print(help_text())
        return 0
    gpus = visible_gpus(os.environ | dict(options.exports))
    try:
        plan = make_plan(options, gpus)
    except ValueError as error:
        if not options.variables:
            raise
        raise ValueError(f"{error} (with flags from {', '.join(options.variables)})") from None
    if options.dry_run:
        print(describe_plan(plan, gpus))
        return 0

    # The rarer ways to start are imported when used, since every job waits for the launcher's imports.
    job = plan.job
    if job.under_mpirun:
        from allsum.launch.mpirun import hand_over

        hand_over(job, list(filter(None, plan.hosts)), options.allow_run_as_root)
    if plan.meeting_point:
        from allsum.launch.rendezvous import meet

        job = meet(job, plan.meeting_point, options.node_rank)
    return run_job(job, dict(enumerate(seat_ranks(job.local_size, gpus, job.bind_to, this_machine()))))
