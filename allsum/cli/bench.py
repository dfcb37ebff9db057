"""`allsum bench`: time and validate."""

import pkgutil

from allsum.bench.command import run_command

# Each is a Typer function with options of its own. Any other first argument belongs to the sweep of a collective.
SUITES = {
    "grid": "allsum.bench.collectives.grid:command",
    "host": "allsum.bench.collectives.overhead:host",
    "startup": "allsum.bench.collectives.overhead:startup",
    "container": "allsum.bench.collectives.container:command",
    "shapes": "allsum.bench.collectives.shapes:command",
    "all_reduce_rms_norm": "allsum.bench.collectives.fused_norm:command",
    "compress": "allsum.bench.collectives.transfers:compress",
    "send": "allsum.bench.collectives.transfers:send",
    "native": "allsum.bench.collectives.native:command",
    "torch": "allsum.bench.collectives.torch_backend:command",
    "late": "allsum.bench.collectives.late:command",
    "launch": "allsum.bench.cluster.launch:command",
    "recovery": "allsum.bench.cluster.recovery:command",
    "heal": "allsum.bench.watching.heal:command",
    "counters": "allsum.bench.watching.counters:command",
    "straggler": "allsum.bench.watching.straggler:command",
    "check_same": "allsum.bench.watching.check_same:command",
    "network": "allsum.bench.cluster.network:command",
    "simulate": "allsum.bench.cluster.scaling:command",
    "decode": "allsum.bench.decode:command",
    "kernels": "allsum.bench.kernels.suite:command",
    "linear": "allsum.bench.kernels.products:command",
    "invariance": "allsum.bench.invariance:command",
    "products": "allsum.bench.collectives.products:command",
    "experts": "allsum.bench.collectives.experts:command",
    "attention": "allsum.bench.attention.suite:command",
}


def main(argv: list[str]) -> int:
    if argv and argv[0] in SUITES:
        return run_command(pkgutil.resolve_name(SUITES[argv[0]]), argv[1:], f"allsum bench {argv[0]}")
    return run_command(pkgutil.resolve_name("allsum.bench.collectives.sweep:command"), argv, "allsum bench")
