"""Unpatched vLLM with the plugin. All but the first tests need vLLM, and a CPU build of it will do."""

import importlib.util
import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.integrations.helpers import assert_equal, band, plain_attention, random

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")

LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
SMALL = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
LOAD = "from vllm.plugins import load_general_plugins; load_general_plugins()"
GENERATE = """
import json, sys
from vllm import LLM, SamplingParams

def count_calls(worker):
    from vllm.distributed import get_tp_group
    ours = getattr(getattr(get_tp_group().device_communicator, "ca_comm", None), "communicator", None)
    return dict(ours.stats().calls) if ours else {}

if __name__ == "__main__":
    limits = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 4}  # long prompts come in chunks
    llm = LLM("distilbert/distilgpt2", tensor_parallel_size=2, dtype="float32", **limits, **json.loads(sys.argv[1]))
    prompts = ["The sky is", "One, two, three, " * 9, "A short history of computing begins with"]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=16, ignore_eos=True))
    print("RESULT", json.dumps([[each.outputs[0].token_ids for each in outputs], llm.collective_rpc(count_calls)]))
"""


def python(*arguments, **variables):
    environment = os.environ | LOCAL | SMALL | {"ALLSUM_VLLM": "1"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run([sys.executable, *arguments], env=environment, text=True, timeout=900, **pipes).stdout


def test_the_plugin_does_nothing_unless_it_is_turned_on():
    code = "from allsum.integrations.vllm.plugin import *; import sys; "
    code += "print(platform(), register(), 'torch' in sys.modules)"
    assert python("-c", code, ALLSUM_VLLM="0") == "None None False\n"


def test_a_list_of_plugins_that_leaves_it_out_is_pointed_out():
    code = "from allsum.integrations.distributed import register; register()"
    assert "add allsum to VLLM_PLUGINS" in python("-c", code, VLLM_PLUGINS="other")


def test_a_vllm_without_the_interface_is_refused_with_the_versions_that_work(tmp_path):
    (tmp_path / "vllm.py").write_text("__version__ = '9.9'")
    code = (
        f"import sys; sys.path.insert(0, '{tmp_path}'); from allsum.integrations.vllm import plugin; plugin.register()"
    )
    assert "does not fit vLLM 9.9" in (output := python("-c", code))
    assert "It works with vLLM 0.32 and 0.36" in output


@needs_vllm
def test_a_method_with_a_new_argument_stops_the_start():
    change = "from vllm.v1.attention.backend import AttentionMetadataBuilder as B; B.build = lambda self, novel: 0"
    assert "its build takes (self, novel)" in python("-c", f"{change}; {LOAD}")


@needs_vllm
def test_a_platform_that_takes_no_plugin_stops_the_start():
    assert "Unset VLLM_TARGET_DEVICE" in python("-c", LOAD, VLLM_TARGET_DEVICE="cpu")


@needs_vllm
def test_the_communicator_as_vllm_calls_it(ranks):
    def body(at):
        from allsum.integrations.vllm.communicator import AllsumCommunicator

        groups = {"cpu_group": dist.group.WORLD, "device_group": dist.group.WORLD, "device": torch.device(at.device)}
        with mock.patch.dict(os.environ, VLLM_DIST_IDENT=str(os.getppid())):
            ours = AllsumCommunicator(**groups, unique_name="dp:0", use_all2all=False)
        x, everyones, rank, sizes = at.own(4, 6), at.everyones(4, 6), at.rank, [1, 3]
        total = everyones.sum(0)
        assert_equal((ours.all_reduce(x), x), (total, everyones[rank]))
        assert_equal(ours.all_gather(x), torch.cat(list(everyones), -1))
        assert_equal(ours.gather(x, 1), torch.cat(list(everyones), -1) if rank else None)
        assert_equal(ours.all_gatherv([x[: sizes[rank]]], 0, sizes), [torch.cat([everyones[0, :1], everyones[1, :3]])])
        assert_equal(ours.reduce_scatter(x), total.chunk(2, -1)[rank])
        assert_equal(ours.reduce_scatterv(x, 0, sizes), total.split(sizes)[rank])
        ours.reduce_scatterv_into_output(x, out := at.poisoned(sizes[rank], 6), 0, sizes)
        assert_equal(out, total.split(sizes)[rank])
        if at.device != "cpu":
            from vllm.distributed.parallel_state import GroupCoordinator

            x, graph = at.own(512, 1024), torch.cuda.CUDAGraph()
            with GroupCoordinator.graph_capture(SimpleNamespace(device_communicator=ours)) as context:
                ours.all_gather(ours.reduce_scatter(ours.all_reduce(x + 0), 0), 0)
                with torch.cuda.graph(graph, stream=context.stream):
                    result = ours.all_gather(ours.reduce_scatter(ours.all_reduce(x + 0), 0), 0)
            for scale in (1, 2):
                x.copy_(scale * at.own(512, 1024))
                graph.replay()
                assert_equal(result, 2 * scale * at.everyones(512, 1024).sum(0))
        ours.destroy()

    ranks.run(body, "gloo", size=2)


@needs_vllm
def test_attention_as_vllm_calls_it(device):
    from allsum.integrations.vllm.attention import AllsumAttentionBackend as Backend

    def integers(*values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    q, k, v = (random(2, 12, heads, 64, device=device, seed=seed) for seed, heads in enumerate([4, 2, 2]))
    cache, table = torch.zeros(7, 2, 4, 128, device=device), integers([3, 1, 5], [2, 6, 4], [0, 0, 0])
    attention = Backend.get_impl_cls()(4, 64, 0.2, 2, None, 6, "auto", 5.0, "decoder", None)
    builder = Backend.get_builder_cls()(None, [], None, torch.device(device))
    for spans in [(slice(0, 9), slice(0, 3)), (slice(9, 10), slice(3, 12))]:  # and a token and a request of padding
        places = [torch.arange(12, device=device)[span] for span in spans]
        slots = torch.cat([*(table[i, each // 4] * 4 + each % 4 for i, each in enumerate(places)), integers(-1)])
        rows = [torch.cat([x[0, spans[0]], x[1, spans[1]], x[0, :1] * torch.nan]) for x in (q, k, v)]
        step = SimpleNamespace(causal=True, num_reqs=3, num_actual_tokens=len(slots), block_table_tensor=table)
        step.query_start_loc = integers(0, len(places[0]), len(slots) - 1, len(slots) - 1)
        step.seq_lens, output = integers(spans[0].stop, spans[1].stop, 0), torch.empty_like(rows[0])
        attention.do_kv_cache_update(None, *rows[1:], cache, slots)
        attention.forward(None, *rows, cache, builder.build(0, step), output=output)
        whole = plain_attention(*(x.transpose(1, 2) for x in (q, k, v)), band(12, 12, 5, 0, device), 0, 5.0, 0.2)
        expected = torch.cat([whole[i, :, span].transpose(0, 1) for i, span in enumerate(spans)])
        torch.testing.assert_close(output[:-1], expected.float(), rtol=1e-4, atol=1e-4)
    assert not cache[0].any()


@needs_vllm
def test_a_token_has_the_same_bits_in_any_step_when_vllm_asks_for_that(device, monkeypatch):
    from allsum.integrations.vllm.attention import AllsumAttentionBackend as Backend
    from allsum.integrations.vllm.attention import Step

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    q, cache = (random(*shape, device=device).bfloat16() for shape in [(3008, 4, 64), (188, 2, 16, 128)])
    attention, table = Backend.get_impl_cls()(4, 64, 0.2, 2), torch.arange(188, device=device)[None].int()

    def last(count):
        step = Step(count, table.new_tensor([0, count]), table.new_tensor([len(q)]), table)
        return attention.forward(None, q[-count:], None, None, cache, step, torch.empty_like(q[-count:]))

    assert Backend.supports_batch_invariance()
    for count in (1, 16):
        assert_equal(last(count), last(300)[-count:])


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    (script := tmp_path_factory.mktemp("vllm") / "generate.py").write_text(GENERATE)

    def run(on, **options):
        output = python(script, json.dumps(options), ALLSUM_VLLM=str(on), VLLM_ALLOW_INSECURE_SERIALIZATION="1")
        assert "RESULT" in output, output[-6000:]
        return *json.loads(output.partition("RESULT")[2].splitlines()[0]), output

    return run


@pytest.fixture(scope="module")
def without_it(generate):
    tokens, calls, output = generate(0, enforce_eager=True)
    assert calls == [{}, {}]
    assert "allsum serves" not in output
    return tokens


@needs_vllm
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "options",
    [{"enforce_eager": True}, {"enforce_eager": True, "attention_backend": "CUSTOM"}, {}],
    ids=["eager", "attention", "compiled"],
)
def test_two_ranks_give_the_tokens_that_they_give_without_it(generate, without_it, options):
    tokens, calls, output = generate(1, **options)
    assert tokens == without_it
    assert all(each["all_reduce"] >= 16 * 12 and each["all_gather"] >= 16 for each in calls)  # steps × sums in one
    assert output.count("allsum serves all-reduce") == 1
    assert output.count("allsum serves attention") == ("attention_backend" in options)
