"""`allsum generate`."""

import contextlib
import functools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import typer

import allsum
from allsum.bench.command import run_command
from allsum.collectives.communicator import Communicator
from allsum.launch.environment import find_placement
from allsum.models import Checkpoint, Llama, generate, generate_batch
from allsum.models.generation import check_options
from allsum.models.llama import DTYPES
from allsum.models.text import Decoder

__all__ = ["main"]

JSON_VERSION = 1


class _Job(NamedTuple):
    checkpoint: Checkpoint
    dtype: str | None
    invariant: bool | None
    decoder: Decoder
    prompts: list[list[int]]
    seed: int | None
    options: dict[str, Any]
    as_json: bool


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face hub.")],
    prompt: Annotated[
        list[str], typer.Option(help="The user's message, or the text to continue. Repeat it for a batch.")
    ],
    ranks: Annotated[int | None, typer.Option(min=1, help="The default is the launcher's, or 1.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.7,
    top_k: Annotated[int | None, typer.Option(help="Draw from at most this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Draw from the likeliest tokens that reach this probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="The default is a new one for each run.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The default is the checkpoint's, or float32 on the CPU.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    invariant: Annotated[
        bool | None, typer.Option(help="The same bits on any ranks. The default is wherever possible.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each prompt, with log-probabilities.")
    ] = False,
) -> int:
    """Run a Llama-family checkpoint split across ranks. Text goes to standard output, and speeds to standard error."""
    check_options(max_tokens, temperature, top_k, top_p, seed)
    if dtype not in (None, *DTYPES):
        raise ValueError(f"--dtype is {dtype!r}; expected one of {', '.join(DTYPES)}")
    place = find_placement()
    launched = place.launcher != "none"
    if launched and ranks not in (None, place.size):
        raise ValueError(f"--ranks is {ranks}, and the launcher started {place.size}")
    ranks = ranks or place.size

    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with _without_pytorch():
        checkpoint = Checkpoint(model)
        checkpoint.config.shares(ranks)
        tokenizer, stop_tokens = checkpoint.tokenizer, checkpoint.stop_tokens
        is_chat = tokenizer.has_chat_template and not raw
        prompts = [
            tokenizer.encode_chat([{"role": "user", "content": text}]) if is_chat else tokenizer.encode(text)
            for text in prompt
        ]
    for tokens in prompts:
        checkpoint.config.require_prompt(tokens)

    options = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    job = _Job(
        checkpoint, dtype, invariant, tokenizer.decoder, prompts, seed, options | {"stop_tokens": stop_tokens}, as_json
    )
    if launched or ranks == 1:
        with allsum.init(device=device) as comm:
            _run_rank(comm, job)
    else:
        # Otherwise each rank's BLAS takes every core, and spins on them.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
        allsum.spawn(_run_rank, ranks, args=(job,), device=device)
    return 0


@contextlib.contextmanager
def _without_pytorch() -> Iterator[None]:
    """Transformers imports PyTorch wherever it finds it, which takes seconds. This command has no use for it."""
    if sys.modules.get("torch") or sys.modules.get("transformers"):
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it found none
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


def _run_rank(comm: Communicator, job: _Job) -> None:
    model = Llama(comm, job.checkpoint, job.dtype, invariant=job.invariant)
    comm.barrier()
    show: Callable[..., None] = functools.partial(print, flush=True) if comm.rank == 0 else lambda *_, **__: None
    speeds = (_stream if len(job.prompts) == 1 and not job.as_json else _complete_batch)(model, job, show)
    where = f"{comm.size} rank{'s' * (comm.size > 1)}, {comm.device.partition(':')[0]}, {model.dtype}"
    show(f"{speeds} ({where})", file=sys.stderr)


def _stream(model: Llama, job: _Job, show: Callable[..., None]) -> str:
    times = [time.perf_counter()]
    try:
        for text in job.decoder.stream(generate(model, job.prompts[0], seed=job.seed, **job.options)):
            times.append(time.perf_counter())
            show(text, end="")
    finally:
        if len(times) > 1:
            show()
    drawn = len(times) - 1
    rate = f" at {(drawn - 1) / (times[-1] - times[1]):.1f} tokens/s" if drawn > 1 else ""
    return f"{len(job.prompts[0])} prompt tokens in {times[1] - times[0]:.2f} s, {drawn} new{rate}"


def _complete_batch(model: Llama, job: _Job, show: Callable[..., None]) -> str:
    seeds = None if job.seed is None else range(job.seed, job.seed + len(job.prompts))
    start = time.perf_counter()
    completions = generate_batch(model, job.prompts, seeds=seeds, **job.options)
    seconds = time.perf_counter() - start
    for index, (prompt, (tokens, log_probs)) in enumerate(zip(job.prompts, completions, strict=True)):
        text = "".join(job.decoder.stream(tokens))
        if job.as_json:
            finite = [value if math.isfinite(value) else None for value in log_probs.tolist()]  # JSON has no others
            fields = {"prompt_tokens": prompt, "text": text, "tokens": tokens, "log_probs": finite}
            show(json.dumps({"version": JSON_VERSION} | fields))
        else:
            show("\n" * (index > 0) + text)
    drawn = sum(len(each.tokens) for each in completions)
    return f"{sum(map(len, job.prompts))} prompt tokens and {drawn} new in {seconds:.2f} s"


def main(argv: list[str]) -> int:
    return run_command(command, argv, "allsum generate")
