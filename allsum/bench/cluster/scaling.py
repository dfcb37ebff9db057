"""`allsum bench simulate`: the schedule of a GPU all-reduce on machines that are only a model."""

import statistics
from typing import Annotated

from typer import Option

from allsum.bench.cluster.simulator import Link, Model, Outcome, ring_seconds, simulate, tree_seconds
from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.report import Column, Report, table_header, table_row
from allsum.collectives.algorithms.device.workspace import MOST_GPU_RANKS
from allsum.collectives.network.nccl import scheduler_for
from allsum.collectives.network.schedule import Inside, Message
from allsum.collectives.network.topology import Topology
from allsum.collectives.ops.basic import Collective
from allsum.collectives.requests import PATTERNS, World
from allsum.collectives.signature import MOST_RANKS
from allsum.runtime.dtypes import DType, resolve_dtype
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import NUMPY

_DEFAULT = Model()
_MACHINE_GBS, _NETWORK_GBS = _DEFAULT.machine.bytes_per_second / 1e9, _DEFAULT.network.bytes_per_second / 1e9
_NETWORK_US = _DEFAULT.network.latency_seconds * 1e6
_MOST_BYTES = 16 << 30
_COLUMNS = {
    "machines": Column("machines", 8),
    "ranks": Column("GPUs", 6),
    "size_bytes": Column("bytes", 11),
    "simulated_us": Column("allsum µs", 10, ".0f"),
    "ring_us": Column("ring µs", 10, ".0f"),
    "tree_us": Column("tree µs", 10, ".0f"),
    "ratio": Column("speed", 6, ".2f"),
    "bytes_over_least": Column("bytes / least", 13, ".3f"),
}


def command(
    machines: Annotated[str, Option(help="Numbers of machines. Powers of two are quick.")] = "2,8,128,2048",
    gpus: Annotated[int, Option(min=1, max=MOST_GPU_RANKS, help="In each machine.")] = 8,
    sizes: Annotated[str, Option(help="The sizes of the messages.")] = "1K,1M,4M,8M,16M,32M,64M,256M,1G",
    dtype: Annotated[str, Option(help="Partial sums of a narrower float travel as float32.")] = "float32",
    machine_gbs: Annotated[float, Option(min=0.001, help="GB/s out of a GPU to its neighbours.")] = _MACHINE_GBS,
    network_gbs: Annotated[float, Option(min=0.001, help="GB/s out of a GPU to the network.")] = _NETWORK_GBS,
    network_us: Annotated[float, Option(min=0, help="The network's latency, one way.")] = _NETWORK_US,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Simulate an all-reduce on many machines, beside a ring and a tree on the same model of the links."""
    report, element = Report("simulate", json_path, csv_path), resolve_dtype(dtype)
    counts = [_machine_count(text, gpus) for text in machines.split(",")]
    lengths = [max(options.parse_size(text, "--sizes") // element.itemsize, 1) for text in sizes.split(",")]
    if max(lengths) * element.itemsize > _MOST_BYTES:
        raise ValueError(f"--sizes is {sizes!r}; expected at most 16G")
    machine = _DEFAULT.machine._replace(bytes_per_second=machine_gbs * 1e9)
    model, columns = Model(machine, Link(network_gbs * 1e9, network_us / 1e6)), list(_COLUMNS.values())
    print(f"Simulated, not measured. Speed is against the better of the ring and the tree\n{table_header(columns)}")
    for count in counts:
        layout = [rank // gpus for rank in range(count * gpus)]
        topology = Topology(layout)
        for length in lengths:
            nbytes, outcome = length * element.itemsize, all_reduce(topology, layout, length, element, model)
            peers = [peer(count, gpus, nbytes, model) for peer in (ring_seconds, tree_seconds)]
            excess = statistics.mean(outcome.network_bytes.values()) * len(layout) / (2 * (count - 1) * nbytes)
            times = (seconds * 1e6 for seconds in (outcome.seconds, *peers))
            values = count, len(layout), nbytes, *times, min(peers) / outcome.seconds, excess
            report.rows.append(dict(zip(_COLUMNS, values, strict=True)))
            print(table_row(columns, values), flush=True)
    report.save()
    return 0


def all_reduce(topology: Topology, machines: list[int], length: int, dtype: DType, model: Model) -> Outcome:
    """With a power of two, all ranks do alike, and one stands for all."""
    size, array = topology.size, Layout((length,), (dtype.itemsize,), dtype, 0, NUMPY)
    programs = {}
    for rank in range(size if size.bit_count() > 1 else 1):
        request = Collective(World(rank, size), PATTERNS["all_reduce"], op="sum").request(array)
        programs[rank] = scheduler_for(topology, rank, Inside.KERNELS).actions([Message(request, True, True)])
    return simulate(programs, machines, model)


def _machine_count(text: str, gpus: int) -> int:
    if not (text.strip().isdecimal() and 2 <= int(text) <= MOST_RANKS // gpus):
        raise ValueError(f"--machines has {text!r}; expected numbers from 2 to {MOST_RANKS // gpus}")
    return int(text)
