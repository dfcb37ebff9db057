"""What only a GPU has: graphs, streams and its memory."""

import numpy as np
import pytest

from allsum.kernels import flash_attention, flash_attention_backward, flash_attention_decode, flash_attention_varlen
from allsum.runtime.libraries import import_cupy
from tests.kernels.attention.helpers import assert_forward, assert_gradients, every_gpu_family, get, inputs, put

pytestmark = pytest.mark.gpus(1)


def captured(function):
    """The results of `function`, and what replays it. A first call outside the graph compiles."""
    cupy = import_cupy()
    function()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        results = function()
        graph = stream.end_capture()
    return results, graph.launch


def test_a_captured_decode_follows_the_growing_lengths():
    q, k, v, _ = inputs("bfloat16", 2, 8, 2, 1, 512, 128)
    lengths, table = np.array([0, 250], np.int32), np.arange(64, dtype=np.int32).reshape(2, 32)
    caches = [x.reshape(2, 2, 32, 16, 128).swapaxes(1, 2).reshape(64, 2, 16, 128).copy() for x in (k, v)]
    for cache in caches:
        cache[:32] = cache[48:] = cache[47, :, 10:] = np.nan
    arrays = put((q, *caches, lengths), "cuda")
    extras = put({"k_new": k[:, :, :1], "v_new": v[:, :, :1], "block_table": table}, "cuda")
    output, replay = captured(lambda: flash_attention_decode(*arrays, **extras))
    for _ in range(40):
        arrays[3].set(lengths)
        for name, x in (("k_new", k), ("v_new", v)):
            extras[name].set(x[[0, 1], :, lengths][:, :, None].copy())
        replay()
        lengths += 1
        for item, length in enumerate(lengths):
            own = np.s_[item : item + 1]
            assert_forward(get(output)[own], None, q[own], k[own, :, :length], v[own, :, :length])


def test_a_captured_training_step_follows_its_seed():
    host = inputs("float32")
    q, k, v, grad_out = put(host, "cuda")
    options = {"dropout_p": 0.3, "seed": put(np.array(0), "cuda")}
    results, replay = captured(
        lambda: (flash_attention(q, k, v, **options), flash_attention_backward(grad_out, q, k, v, **options))
    )
    for seed in (1, 2):
        options["seed"].set(np.array(seed))
        replay()
        assert_forward(get(results[0]), None, *host[:3], dropout_p=0.3, seed=seed)
        assert_gradients(get(results[1]), *host, dropout_p=0.3, seed=seed)


@every_gpu_family
def test_a_captured_packed_batch_follows_its_offsets(device):
    """A capture would fail if the call waited for the offsets."""
    q, k, v, _ = inputs("bfloat16", 1, 4, 2, 400, 400, 128)
    packed, offsets = put([x[0].swapaxes(0, 1) for x in (q, k, v)], "cuda"), put(np.array([0, 0, 0]), "cuda")
    output, replay = captured(lambda: flash_attention_varlen(*packed, offsets, offsets, causal=True))
    for cut in (7, 333):
        offsets.set(np.array([0, cut, 400]))
        replay()
        for span in np.s_[:cut, cut:]:
            assert_forward(
                get(output)[None, span].swapaxes(1, 2), None, *(x[:, :, span] for x in (q, k, v)), causal=True
            )


def test_a_given_stream_orders_the_call():
    import torch

    host = inputs("float32")
    arrays, stream = [torch.zeros(x.shape, device="cuda") for x in host], torch.cuda.Stream()
    filled = [torch.from_numpy(x).cuda() for x in host]
    flash_attention_backward(arrays[3], *arrays[:3])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        for array, values in zip(arrays, filled, strict=True):
            array.copy_(values)
    gradients = flash_attention_backward(arrays[3], *arrays[:3], stream=stream)
    stream.synchronize()
    assert_gradients(get(gradients), *host)


def test_arrays_on_two_devices_are_refused():
    q, k, v, _ = inputs("float32")
    with pytest.raises(ValueError, match="k is on cpu; expected cuda:0"):
        flash_attention(put(q, "cuda"), k, v)


def test_128k_tokens_need_only_linear_memory():
    import torch

    from allsum.bench.attention.costs import gpu_memory

    extra = {(row["pass"], row["length"]): row["allsum"] * 1e6 for row in gpu_memory(torch)}
    lse, tickets = 8 * 4 << 17, 512  # Hopper's counter takes the allocator's least block
    assert extra["forward", 1 << 17] == pytest.approx(lse + tickets * (torch.cuda.get_device_capability() == (9, 0)))
    assert extra["backward", 1 << 17] == pytest.approx(2 * extra["backward", 1 << 16], rel=0.01)
