"""Every kernel compiles for each architecture, the tuned ones without spills, and every tile fits. No GPU is needed."""

import itertools
import re

import numpy as np
import pytest

from allsum.kernels.attention.dispatch import plan_on_gpu
from allsum.kernels.attention.functions import portable_only
from allsum.kernels.attention.inspection import describe_arguments
from allsum.kernels.attention.invocation import Invocation
from allsum.kernels.operands import Operand, contiguous_layout
from allsum.runtime.compiler import compile_for_gpu
from allsum.runtime.dtypes import resolve_dtype

ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]


def plan(arch, dtype="bfloat16", dim=128, queries=4096, *, backward=False, variant="", **options):
    """The launches of a call on arrays that are never touched."""
    q, k = (
        np.empty((4, heads, length, dim), resolve_dtype(dtype).numpy) for heads, length in ((16, queries), (4, 4096))
    )
    if backward:
        options |= {"grad_out": q, "output": q, "lse": np.empty(q.shape[:3], np.float32)}
    call = describe_arguments(q, k, k, None, arch, options)
    results = {
        name: Operand(name, contiguous_layout(call.operands["q"].layout, *result))
        for name, result in zip(call.request.outputs, call.results, strict=True)
    }
    return plan_on_gpu(Invocation(call.request._replace(variant=variant), call.operands | results, arch)).steps


def compiled(arch, **call):
    return [compile_for_gpu(step.source, step.arch or arch) for step in plan(arch, **call)]


def assert_tuned(binary):
    """Notices C7510 to C7515 say that wgmma no longer runs in the background."""
    assert binary.spilled_bytes == 0, binary.log
    assert not re.search("warning|C75[0-9][0-9]", binary.log), binary.log


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_portable_kernels_keep_everything_in_registers(arch, dim, backward):
    with portable_only():
        for binary in compiled(arch, dim=dim, backward=backward):
            assert_tuned(binary)


ON_HOPPER = {
    "forward": {"queries": 1024},
    "long": {},
    "sinks": {"queries": 1024, "sinks": np.empty(16, "f4")},
    "backward": {"backward": True},
    "float8": {"dtype": "float8_e4m3fn"},
    "float8 products": {"dtype": "float8_e4m3fn", "float8_products": True},
}


@pytest.mark.parametrize("call", ON_HOPPER.values(), ids=ON_HOPPER)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_hopper_kernels_keep_everything_in_registers(dim, call):
    for step in (steps := [step for step in plan("sm_90", dim=dim, **call) if step.arch == "sm_90a"]):
        assert_tuned(compile_for_gpu(step.source, step.arch))
    assert steps


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_decode_keeps_everything_in_registers(arch):
    fresh, table = np.empty((4, 4, 1, 128), "float16"), np.empty((4, 1), np.int32)
    binaries = compiled(arch, dtype="float16", queries=1, block_table=table, k_new=fresh, v_new=fresh)
    assert [binary.spilled_bytes for binary in binaries] == [0, 0, 0]  # append, attend and merge


@pytest.mark.parametrize(("queries", "cache_dtype"), [(4096, "bfloat16"), (1, "float8_e4m3fn")])
def test_invariant_kernels_keep_their_products_in_the_background(queries, cache_dtype):
    q, cache = np.empty((64, 32, queries, 128), "bfloat16"), np.empty((8, 8, 16, 128), cache_dtype)
    options = {
        "cache_lengths": np.empty(64, "i4"),
        "block_table": np.empty((64, 256), "i4"),
        "invariant": True,
        "output": q,
    }
    for step in plan_on_gpu(describe_arguments(q, cache, cache, None, "sm_90", options)).steps:
        assert not re.search("warning|C75[0-9][0-9]", compile_for_gpu(step.source, step.arch or "sm_90").log)


@pytest.mark.parametrize(("arch", "page_size"), [*((arch, 16) for arch in ARCHITECTURES), ("sm_90", 17)])
@pytest.mark.parametrize("tokens", [4, 4096])
def test_packed_queries_over_pages_keep_everything_in_registers(arch, page_size, tokens):
    q, cache = np.empty((tokens, 16, 128), "float16"), np.empty((8, 4, page_size, 128), "float16")
    shapes = {"cu_seqlens_q": 5, "cache_lengths": 4, "block_table": (4, 2)}
    options = {name: np.empty(shape, np.int32) for name, shape in shapes.items()} | {"output": q}
    for step in plan_on_gpu(describe_arguments(q, cache, cache, None, arch, options)).steps:
        assert_tuned(compile_for_gpu(step.source, step.arch or arch))


EVERY_OPTION = {
    "bias": np.empty(4096, bool),
    "alibi_slopes": np.empty(16, "f4"),
    "sinks": np.empty(16, "f4"),
    "softcap": 9,
    "dropout_p": 0.1,
    "seed": 0,
}
OTHERS = {
    "every option": {
        "dtype": "float32",
        "dim": 13,
        "backward": True,
        "deterministic": True,
        "return_dsinks": True,
        "block_size_kv": 16,
        **EVERY_OPTION,
    },
    "float8": {"dtype": "float8_e5m2", "dim": 32, "descale": (1, 1, 1)},
    **{
        variant: {"dim": 16, "variant": variant, "block_size_kv": 16} for variant in ("edge", "quantum", "neuromorphic")
    },
}


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("call", OTHERS.values(), ids=OTHERS)
def test_the_other_kernels_compile_cleanly(arch, call):
    for binary in compiled(arch, **call):
        assert "warning" not in binary.log, binary.log


def test_the_check_of_many_offsets_compiles_cleanly():
    x, offsets = np.empty((64, 1, 16), "float16"), np.empty(40, np.int32)
    call = describe_arguments(x, x, x, None, "sm_80", {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "output": x})
    check, forward = plan_on_gpu(call).steps
    for step in (check, forward):
        assert_tuned(compile_for_gpu(step.source, "sm_80"))


@pytest.mark.parametrize("option", ["bias", "alibi_slopes", "sinks", "softcap", "dropout_p"])
def test_an_option_that_is_off_is_not_compiled_in(option):
    small = {"dim": 16, "block_size_q": 16, "block_size_kv": 16, "seed": 0}
    (plain,), (loaded,) = plan("sm_80", **small), plan("sm_80", **small, **{option: EVERY_OPTION[option]})
    fewer, more = (compile_for_gpu(step.source, "sm_80", "ptx").code.count(b";") for step in (plain, loaded))
    assert fewer < more  # instructions; a cubin's size is padded


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90", "sm_120"])
def test_every_tile_fits_in_shared_memory(arch):
    passes = [{}, {"queries": 1}, {"queries": 16}, {"backward": True, "deterministic": True}]
    for dtype, dim, block, call in itertools.product(
        ["float16", "float32"], [8, 72, 128, 200, 256], [None, 8, 256], passes
    ):
        limit = {"sm_80": 163, "sm_90": 227}.get(arch, 99) << 10
        for step in plan(arch, dtype, dim, block_size_q=block, block_size_kv=block, **call):
            assert step.shared_bytes <= limit


@pytest.mark.parametrize("call", ON_HOPPER.values(), ids=ON_HOPPER)
def test_every_hopper_tile_fits_in_shared_memory(call):
    for dim in range(48, 257, 16):
        assert max(step.shared_bytes for step in plan("sm_90", dim=dim, **call)) <= 227 << 10
