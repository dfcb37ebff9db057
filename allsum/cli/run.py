"""`allsum run`."""

import os
import sys

from allsum.launch.flags import help_text, parse_options
from allsum.launch.gpus import visible_gpus
from allsum.launch.plan import describe_plan, make_plan, require_resources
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
    for warning in options.warnings:
        print(f"allsum run: {warning}", file=sys.stderr)
    if options.dry_run:
        print(describe_plan(plan, gpus))
        return 0
    require_resources(plan)
    job = plan.job
    if options.show_plan:
        print(describe_plan(plan, gpus), file=sys.stderr)
    if job.logs.is_temporary and (job.logs.redirects or job.logs.shown_ranks):
        print(f"allsum run: the output that is not shown is saved under {job.logs.folder}", file=sys.stderr)

    # The rarer ways to start are imported when used, since every job waits for the launcher's imports.
    if job.under_mpirun:
        from allsum.launch.mpirun import hand_over

        hand_over(job, list(filter(None, plan.hosts)), options)
    if plan.meeting_point:
        from allsum.launch.rendezvous import meet

        job = meet(job, plan.meeting_point, options)
    return run_job(job, dict(enumerate(job.seats(gpus))))
