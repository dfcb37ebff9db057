"""`allsum bench invariance`: a Llama of random weights on one GPU rank, with and without its fixed order."""

import functools
import statistics
import sys
from typing import Annotated, Any

import typer

from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.decode import FIELDS, MODELS
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.bench.timing import Graphs, time_on_gpu
from allsum.collectives.startup import init
from allsum.models import Cache, Checkpoint, Llama
from allsum.models.config import Config
from allsum.runtime.arrays import Array
from allsum.runtime.devices import parse_device
from allsum.runtime.dtypes import resolve_dtype
from allsum.runtime.libraries import import_cupy
from allsum.runtime.temporaries import private_pool

# The sequences, the tokens that each has already, and its new ones.
STEPS = {"decode, batch 1": (1, 512, 1), "decode, batch 64": (64, 512, 1), "prompt of 2048": (1, 0, 2048)}

_MOST_ERROR = 0.1  # between the two models' logits, by their norm
_COLUMNS = {
    "step": Column("step", 16),
    "invariant_ms": Column("invariant, ms", 13, ".3f"),
    "other_ms": Column("not, ms", 9, ".3f"),
    "ratio": Column("ratio", 5, ".2f"),
    "error": Column("logits differ", 13, ".1%"),
}


class RandomWeights(Checkpoint):
    """Drawn on the GPU as they are read, and the same for every reader."""

    def __init__(self, context: int, **sizes: int) -> None:
        from transformers import LlamaConfig

        self.config, self.is_tied = Config.of(LlamaConfig(**sizes, max_position_embeddings=context)), False
        self._shapes = self.config.shapes()

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def read(self, name: str, dtype: str, *parts: range) -> Array:
        draw = import_cupy().random.default_rng(list(self._shapes).index(name)).standard_normal
        whole = draw(self._shapes[name], "float32")[tuple(slice(part.start, part.stop) for part in parts)]
        return (0.02 * whole + ("norm" in name)).astype(resolve_dtype(dtype).numpy, "C")


def _measure(models: list[Llama], stream: Any, step: tuple[int, int, int], rounds: int) -> dict[str, float]:
    (sequences, cached, new), cupy = step, import_cupy()
    tokens = cupy.random.default_rng(0).integers(0, models[0].config.vocabulary, (sequences, new)).astype("int32")
    cache = Cache(models[0], [cached + new] * sequences)
    for array in (cache.keys, cache.values):
        array[...] = cupy.random.default_rng(1).standard_normal(array.shape[1:], "float32")

    def run(model: Llama) -> Array:
        cache.length.fill(cached)
        return model(tokens, cache)

    ours, other = (run(model).astype("float32") for model in models)
    first, second = (functools.partial(Graphs, functools.partial(run, model), [stream.ptr]) for model in models)
    with private_pool(), first() as fixed, second() as free:
        turns = [time_on_gpu(graphs.replay, stream.ptr, calls=2, repeats=1)[0] for graphs in [fixed, free] * rounds]
    times = statistics.median(turns[::2]), statistics.median(turns[1::2])
    error = float(cupy.linalg.norm(ours - other) / cupy.linalg.norm(other))
    return {"invariant_ms": times[0] * 1e3, "other_ms": times[1] * 1e3, "ratio": times[1] / times[0], "error": error}


def command(
    layers: Annotated[int | None, typer.Option(min=1, help="The default is the model's own.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often the two models take turns.")] = 5,
    json: JsonOption = None,
    csv: CsvOption = None,
) -> int:
    """Time steps of a model with the shapes of Llama 3 8B in CUDA graphs, with invariant=True and with False."""
    sizes = dict(zip(FIELDS, MODELS["8b"], strict=True)) | ({FIELDS[0]: layers} if layers else {})
    with init(device="cuda") as comm, import_cupy().cuda.Stream(non_blocking=True) as stream:
        if comm.size > 1:
            raise ValueError(f"this benchmark runs on one rank, and the launcher started {comm.size}")
        report = Report("invariance", json, csv, machine=describe_machine(parse_device(comm.device)))
        weights = RandomWeights(max(cached + new for _, cached, new in STEPS.values()), **sizes)
        models, columns = (
            [Llama(comm, weights, "bfloat16", invariant=each) for each in (True, False)],
            list(_COLUMNS.values()),
        )
        print(f"# {report.machine['gpu']}, {weights.config.layers} layers, bfloat16\n{table_header(columns)}")
        for name, step in STEPS.items():
            report.rows.append(row := {"step": name, **_measure(models, stream, step, rounds)})
            print(table_row(columns, [row[key] for key in _COLUMNS]), flush=True)
    report.save()
    if not (valid := all(row["error"] <= _MOST_ERROR for row in report.rows)):
        print("allsum bench invariance: wrong logits", file=sys.stderr)
    return 0 if valid else 1
