"""`allsum generate`, and its example."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from allsum.cli import main
from allsum.models import Tokenizer
from tests.models.helpers import COMMAND, edit_json, greedy_tokens, on_every_device, save_tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"
QUESTION = "Grüße, {{ 7 * 7 }}"


def run(*arguments, **variables):
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, timeout=200, env=os.environ | variables)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode(), result.stderr.decode()


def expected_text(tiny, text, count):
    tokenizer = Tokenizer(tiny.folder)
    return "".join(tokenizer.stream(greedy_tokens(tiny.peer, tokenizer.encode(text), count))) + "\n"


def as_chat(text):
    return f"<user>{text}</s>"


@on_every_device
def test_two_ranks_answer_once_and_report_their_speed(tiny, device):
    options = ["--ranks", 2, "--device", device, "--temperature", 0, "--max-tokens", 32]
    text, report = run("generate", tiny.folder, "--prompt", QUESTION, *options)
    assert text == expected_text(tiny, as_chat(QUESTION), 32)
    assert re.fullmatch(rf"27 prompt tokens in \S+ s, 32 new at \S+ tokens/s \(2 ranks, {device}, float32\)\n", report)


def test_it_joins_the_ranks_of_a_launcher(tiny):
    options = ["--raw", "--device", "cpu", "--temperature", 0, "--max-tokens", 8]
    text, report = run("run", "-n", 2, "-m", "allsum", "generate", tiny.folder, "--prompt", QUESTION, *options)
    assert text.endswith(expected_text(tiny, QUESTION, 8))
    assert report.count("2 ranks") == 1


def test_the_example(tiny):
    text, _ = run("run", "-n", 2, EXAMPLE, tiny.folder, QUESTION)
    assert text == expected_text(tiny, as_chat(QUESTION), 48)


@pytest.mark.parametrize("has_pytorch", [False, True])
def test_it_neither_needs_nor_imports_pytorch(tiny, tmp_path, has_pytorch):
    """Every process, ranks included, runs `sitecustomize` first."""
    (tmp_path / "sitecustomize.py").write_text("" if has_pytorch else "import sys; sys.modules['torch'] = None")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    options = ["--prompt", QUESTION, "--max-tokens", 4, "--temperature", 0, "--ranks", 2, "--device", "cpu"]
    text, imports = run("generate", tiny.folder, *options, PYTHONPATH=path, PYTHONPROFILEIMPORTTIME="1")
    assert text == expected_text(tiny, as_chat(QUESTION), 4)
    assert not re.search(r"\| +torch\._C$", imports, re.MULTILINE)
    assert len(re.findall(r"\| +transformers\.utils$", imports, re.MULTILINE)) == 1  # so no rank imports it


def test_it_stops_at_the_token_that_the_tokenizer_names(tiny, folder, capsys):
    from transformers import AutoTokenizer

    tokens = greedy_tokens(tiny.peer, Tokenizer(folder).encode("hello"), 9)
    stop = next(token for token in tokens[2:] if token < 256)
    save_tokenizer(folder, eos_token=AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(stop))
    prompt = ["--raw", "--prompt", "hello"]
    assert main(["generate", str(folder), *prompt, "--temperature", "0", "--device", "cpu"]) == 0
    assert f" {tokens.index(stop) + 1} new" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("device", "victim"), [("cpu", 0), ("cpu", 1), pytest.param("cuda", 1, marks=pytest.mark.gpus(1))]
)
def test_a_killed_rank_ends_the_job_at_once_and_is_named(tiny, device, victim):
    options = ["--prompt", "a", "--ranks", "2", "--max-tokens", "15000", "--temperature", "9", "--device", device]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "generate", tiny.folder, *options], **pipes) as job:
        try:
            assert len(job.stdout.read(16)) == 16
            ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            os.kill(int(ranks[victim]), signal.SIGKILL)
            start = time.monotonic()
            _, errors = job.communicate(timeout=20)
        finally:
            job.kill()
    assert time.monotonic() - start < 2
    assert job.returncode == 1
    assert re.fullmatch(rf"allsum generate: rank {victim} was killed.*\n", errors.decode())


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def first_tensor(change):
    def edit(folder):
        tensors = load_file(first_shard(folder))
        name = min(tensors)
        save_file({**change(name, tensors.pop(name)), **tensors}, first_shard(folder))

    return edit


def template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


BAD_CHECKPOINTS = [
    (config(model_type="gemma", architectures=["GemmaForCausalLM"]), "architecture is GemmaForCausalLM"),
    (config(architectures=["LlamaForSequenceClassification"]), "architecture is LlamaForSequenceClassification"),
    (config(model_type="gemma", architectures=None), "architecture is gemma"),
    (config(model_type="mine", auto_map={"AutoConfig": "mine.Config"}), "(model_type 'mine'); allsum runs"),
    (config(hidden_act="gelu"), "hidden_act in config.json is 'gelu', which is not built"),
    (config(is_causal=False), "is_causal in config.json is False"),
    (config(quantization_config={"quant_method": "awq"}), "quantization_config in config.json"),
    (config(attention_chunk_size=8), "attention_chunk_size in config.json is 8"),
    (config(per_layer_config={"1": {"rms_norm_eps": 0.5}}), "per_layer_config"),
    (config(sliding_window=8), "sliding_window in config.json is 8, which is not built for model_type 'llama'"),
    (config(layer_types=["full_attention", "linear_attention"]), "layer_types in config.json has 'linear_attention'"),
    (config(layer_types=["full_attention"]), "layer_types"),
    (config(rope_parameters={"rope_type": "yarn", "factor": 4.0}), "rope_type 'yarn' is not built"),
    (config(rope_scaling={"type": "dynamic", "factor": 2.0}), "rope_type 'dynamic' is not built"),
    (config(rope_scaling={"type": "linear"}), "'factor'"),
    (config(partial_rotary_factor=0.5), "partial_rotary_factor in config.json is 0.5"),
    (config(hidden_size="96"), "hidden_size"),
    (config(num_key_value_heads=0), "num_key_value_heads in config.json is 0"),
    (config(transformers_weights="other.safetensors"), "weights file other.safetensors is missing"),
    (lambda folder: (folder / "adapter_config.json").write_text("{}"), "adapters are not built"),
    (lambda folder: (folder / "model.safetensors.index.json").write_text("{}"), "has no valid weight_map"),
    (lambda folder: (folder / "generation_config.json").write_text("{"), "generation_config.json"),
    (lambda folder: (folder / "tokenizer.json").write_text("{"), "cannot read the tokenizer"),
    (config(num_key_value_heads=4), "4 key heads do not divide"),
    (config(intermediate_size=208), "and config.json implies"),
    (config(num_hidden_layers=1), "which the Llama of config.json does not have"),
    (config(num_hidden_layers=3), "lacks 9 of its tensors, such as model.layers.2"),
    (config(max_position_embeddings=9), "the prompt has 12 tokens, and the model's context length is 9"),
    (lambda folder: first_shard(folder).unlink(), "weights file model-00001-of"),
    (lambda folder: os.truncate(first_shard(folder), 5000), "is damaged"),
    (first_tensor(lambda name, values: {}), "lacks 1 of its tensors"),
    (first_tensor(lambda name, values: {name: values.astype(np.int8)}), "has dtype I8"),
    (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
    (lambda folder: (folder / "config.json").write_text("{"), "config.json is not JSON"),
    (lambda folder: (folder / "config.json").write_text(json.dumps([])), "expected a JSON object"),
    (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
    (template("{{ raise_exception('no users') }}"), "the chat template failed: no users"),
    (template("{{ messages.append(1) }}"), "the chat template failed: access to attribute 'append'"),
    (lambda folder: folder.rename(folder.with_name("moved")), "is not a folder"),
]


def assert_refused(capsys, folder, options, message):
    assert main(["generate", str(folder), "--prompt", "hello", "--device", "cpu", *options]) == 2
    text, errors = capsys.readouterr()
    assert not text
    assert message in errors
    assert errors.count("\n") == 1


@pytest.mark.parametrize(("damage", "message"), BAD_CHECKPOINTS, ids=[message for _, message in BAD_CHECKPOINTS])
def test_a_bad_checkpoint_gives_one_line_and_no_text(folder, capsys, damage, message):
    damage(folder)
    assert_refused(capsys, folder, [], message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ranks", "7"], "7 ranks are too many for a model of 6 attention heads; use at most 6"),
        (["--raw", "--prompt", ""], "the prompt has no tokens"),
        (["--prompt", "\udcff"], "can't encode character"),
        (["--max-tokens", "0"], "max_tokens is 0"),
        (["--temperature", "-1"], "temperature is -1.0"),
        (["--top-k", "0"], "top_k is 0"),
        (["--top-p", "1.5"], "top_p is 1.5"),
        (["--seed", "-1"], "seed is -1"),
        (["--dtype", "int8"], "--dtype is 'int8'"),
    ],
)
def test_a_bad_option_gives_one_line_and_no_text(tiny, capsys, options, message):
    assert_refused(capsys, tiny.folder, options, message)
