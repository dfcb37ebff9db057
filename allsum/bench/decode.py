"""`allsum bench decode`: generate from a Llama of random weights on one rank, beside transformers and a plain copy."""

import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.kernels.suite import start_pytorch
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.bench.timing import copy_rate, time_on_host
from allsum.collectives.startup import init
from allsum.errors import AllsumError
from allsum.models import Cache, Checkpoint, Llama, generate
from allsum.models.config import Config
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.devices import parse_device
from allsum.runtime.dtypes import resolve_dtype
from allsum.runtime.libraries import import_cupy

FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
MODELS = {"8b": (32, 4096, 14336, 32, 8, 128_256), "135m": (30, 576, 1536, 9, 3, 49_152)}  # Llama 3, SmolLM2

_WARM_TOKENS = 4  # these read the prompt, load the kernels and capture the graph
_MOST_ERROR = 0.1  # of the logits, by their norm. bfloat16 gives 1% for one layer and 7% for 32
_COLUMNS = {
    "library": Column("library", 12),
    "ms_per_token": Column("ms/token", 9, ".3f"),
    "tokens_per_second": Column("tokens/s", 9, ".1f"),
    "gigabytes_per_second": Column("GB/s", 7, ".0f"),
    "share_of_copy": Column("of copy", 7, ".1%"),
}


class _SameWeights(Checkpoint):
    """The tensors of a transformers model, which never touch a disk."""

    def __init__(self, peer: Any) -> None:
        self.config, self._tensors, self.is_tied = Config.of(peer.config), peer.state_dict(), False

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, dtype: str, *parts: range) -> Array:
        tensor = self._tensors[name]  # one rank has all of it
        if not tensor.is_cuda:
            return tensor.numpy()
        return import_cupy().from_dlpack(tensor.view(sys.modules["torch"].uint8)).view(resolve_dtype(dtype).numpy)


class _Clock:
    """A streamer for transformers, which notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def seconds_per_token(self, tokens: int) -> float:
        return (self.times[-1] - self.times[-1 - tokens]) / tokens


def command(
    model: Annotated[str, typer.Option(help="8b or 135m. The default is 8b on a GPU and 135m on the CPU.")] = "",
    layers: Annotated[int | None, typer.Option(min=1, help="The default is the model's own.")] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompt.")] = 512,
    tokens: Annotated[int, typer.Option(min=1, help="How many tokens each run times.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="How often allsum and transformers take turns.")] = 3,
    invariant: Annotated[bool | None, typer.Option(help="The default is the model's.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    json: JsonOption = None,
    csv: CsvOption = None,
) -> int:
    """Time greedy decoding at batch 1, in bfloat16 on a GPU and float32 on the CPU, and compare the logits."""
    if model and model not in MODELS:
        raise ValueError(f"--model is {model!r}; expected one of {', '.join(MODELS)}")
    with init(device=device) as comm:
        if comm.size > 1:
            raise ValueError(f"this benchmark runs on one rank, and the launcher started {comm.size}")
        gpu = parse_device(comm.device)
        model, dtype = model or ("135m" if gpu is None else "8b"), "float32" if gpu is None else "bfloat16"
        report = Report("decode", json, csv, machine=describe_machine(gpu))
        torch = start_pytorch(gpu)
        sizes = dict(zip(FIELDS, MODELS[model], strict=True)) | ({FIELDS[0]: layers} if layers else {})
        peer = random_llama(comm.device, dtype, max_position_embeddings=prompt_tokens + _WARM_TOKENS + tokens, **sizes)
        ours = Llama(comm, _SameWeights(peer), dtype, invariant=invariant)
        prompt = torch.randint(ours.config.vocabulary, (1, prompt_tokens), device=comm.device)

        error = _logits_error(ours, peer, prompt)
        runs = _runs(ours, peer, prompt, tokens)
        runs["transformers"]()  # PyTorch's attention takes far longer at the first sight of each length
        samples = zip(*([run() for run in runs.values()] for _ in range(rounds)), strict=True)
        seconds = dict(zip(runs, map(statistics.median, samples), strict=True))
        rate = copy_rate() if gpu is not None else _host_copy_rate(torch)

    shapes = ours.config.shapes()
    nbytes = sum(math.prod(shapes[name]) for name in shapes if "embed_tokens" not in name) * peer.dtype.itemsize
    where = report.machine.get("gpu", report.machine["cpu"])
    print(f"# {where}, {model}, {dtype}: {nbytes / 1e9:.2f} GB of weights a token, copy {rate / 1e9:.0f} GB/s")
    print(table_header(list(_COLUMNS.values())))
    for library, each in seconds.items():
        values = [library, each * 1e3, 1 / each, nbytes / each / 1e9, nbytes / each / rate]
        report.rows.append(
            {"model": model, "dtype": dtype, "invariant": ours.invariant, **dict(zip(_COLUMNS, values, strict=True))}
        )
        print(table_row(list(_COLUMNS.values()), values))
    speedup, valid = seconds["transformers"] / seconds["allsum"], error <= _MOST_ERROR
    report.summary.append({"speedup": speedup, "logits_error": error, "valid": valid})
    report.save()
    print(f"# {speedup:.2f}× transformers {sys.modules['transformers'].__version__}; logits differ by {error:.2%}")
    if not valid:
        print("allsum bench decode: wrong logits", file=sys.stderr)
    return 0 if valid else 1


def random_llama(device: str, dtype: str, **sizes: int) -> Any:
    try:
        from transformers import AutoModelForCausalLM, LlamaConfig
    except ImportError:
        raise AllsumError("this benchmark needs its peer. Install the package transformers") from None
    torch = sys.modules["torch"]
    with torch.device(device):
        config = LlamaConfig(**sizes, bos_token_id=None, eos_token_id=None)
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval().requires_grad_(False)


def _logits_error(ours: Llama, peer: Any, prompt: Any) -> float:
    """After the last token of the prompt, which takes the path of decoding."""
    cache, tokens = Cache(ours, prompt.shape[1]), ours.xp.asarray(prompt[0].tolist(), "int32")
    if len(tokens) > 1:
        ours(tokens[:-1], cache)
    logits = to_device(ours(tokens[-1:], cache), "cpu").astype("float32")
    expected = peer(prompt, logits_to_keep=1).logits[0, -1].float().cpu()
    return float((expected - expected.new_tensor(logits)).norm() / expected.norm())


def _runs(ours: Llama, peer: Any, prompt: Any, tokens: int) -> dict[str, Callable[[], float]]:
    """For each library, a function that generates and returns the seconds that a token took."""

    def run_ours() -> float:
        clock = _Clock()
        for token in generate(ours, prompt[0].tolist(), _WARM_TOKENS + tokens, temperature=0):
            clock.put(token)
        return clock.seconds_per_token(tokens)

    def run_peer() -> float:
        clock, mask = _Clock(), prompt.new_ones(prompt.shape)
        peer.generate(
            prompt, attention_mask=mask, max_new_tokens=_WARM_TOKENS + tokens, do_sample=False, streamer=clock
        )
        return clock.seconds_per_token(tokens)

    return {"allsum": run_ours, "transformers": run_peer}


def _host_copy_rate(torch: Any) -> float:
    source, target = torch.ones(2, 1 << 25)
    return 2 * source.nbytes / statistics.median(time_on_host(lambda: target.copy_(source)))
