"""What can be read from the GPU kernels without a GPU: they build, do not spill, and keep the rules of peer memory."""

import re

import pytest

from allsum.collectives.requests import Access
from allsum.runtime.compiler import compile_for_gpu
from tests.collectives.machines import GEFORCE_PAIR, NVSWITCH, TWO_SOCKETS, without_peer_access
from tests.collectives.programs import collective, container, exchange, expert_calls, rms_norm

LARGE = 1 << 24
FAMILIES = {
    "one shot": lambda: collective(8, "all_reduce", 256),
    "two shots": lambda: collective(8, "all_reduce", 1 << 17, dtype="bfloat16"),
    "staged": lambda: collective(4, "all_reduce", LARGE, dtype="bfloat16"),
    "direct": lambda: collective(8, "all_reduce", LARGE, access=Access.WRITABLE),
    "reading one shot": lambda: collective(4, "all_reduce", 1 << 17, access=Access.READABLE),
    "reading two shots": lambda: collective(8, "all_reduce", LARGE, "bfloat16", access=Access.READABLE),
    "reading all_gather": lambda: collective(4, "all_gather", LARGE, access=Access.READABLE),
    "compressed": lambda: collective(GEFORCE_PAIR, "all_reduce", LARGE, "bfloat16", compress="int8"),
    "compressed between eight": lambda: collective(NVSWITCH, "all_reduce", LARGE, "bfloat16", compress="int8"),
    "staged between GPUs": lambda: collective(NVSWITCH, "all_reduce", LARGE, "bfloat16"),
    "relay": lambda: collective(NVSWITCH, "broadcast", LARGE),
    "islands": lambda: collective(TWO_SOCKETS, "all_reduce", LARGE, "bfloat16"),
    "packets through the host": lambda: collective(without_peer_access(4), "all_reduce", 4096),
    "staged through the host": lambda: collective(without_peer_access(4), "all_reduce", LARGE),
    "staged norm": lambda: rms_norm(8, 1024, 4096),
    "packet reduce_scatter": lambda: collective(4, "reduce_scatter", 256),
    "packet move": lambda: collective(4, "all_to_all", 256),
    "staged reduce_scatter": lambda: collective(2, "reduce_scatter", LARGE),
    "staged spread": lambda: collective(8, "broadcast", LARGE),
    "staged move": lambda: collective(4, "all_to_all", LARGE),
    "uneven move": lambda: collective(4, "all_to_all", 64, split_counts=(16,) * 4, concat_counts=(16,) * 4),
    "norm in one shot": lambda: rms_norm(2, 1, 4096),
    "norm in two shots": lambda: rms_norm(8, 64, 4096),
    "container": lambda: container(2, "all_reduce", 1024),
    "container of two dtypes": lambda: container(8, "all_reduce", 1 << 16, ("bfloat16", "float32")),
    "exchange": lambda: exchange(4, LARGE),
    "dispatch": lambda: expert_calls(8, sorted([*range(8)] * 4))[0],
    "dispatch between GPUs": lambda: expert_calls(NVSWITCH)[0],
    "combine": lambda: expert_calls(8)[1],
}
GENERAL = {
    "ragged": lambda: collective(3, "all_reduce", LARGE + 1, op="max", dtype="float8_e5m2", access=Access.WRITABLE),
    "strided": lambda: collective(2, "all_reduce", 64, op="avg", dtype="int64", step=3),
    "strided container": lambda: container(3, "broadcast", 64, step=3),
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tuned_kernels_build_without_spills(family, arch):
    binary = compile_for_gpu(FAMILIES[family]().source, arch)
    assert "spill stores" in binary.log
    assert binary.spilled_bytes == 0


@pytest.mark.parametrize("arch", ["sm_75", "sm_100"])
@pytest.mark.parametrize("family", GENERAL)
def test_kernels_for_any_layout_build(family, arch):
    assert compile_for_gpu(GENERAL[family]().source, arch).code.startswith(b"\x7fELF")


def broken_rules(ptx, has_header):
    instructions = set(re.findall(r"(?<![\w.%$])[a-z]+(?:\.[\w:]+)+|\btrap\b", ptx))

    def any_like(pattern):
        return any(re.match(pattern, instruction) for instruction in instructions)

    rules = {
        "no read-modify-write": not any_like(r"(atom|red)\.(?!shared)"),
        "no non-coherent load": not any_like(r"ld\..*\.nc\b|ldu\."),
        "no trap": "trap" not in instructions,
        "no scope below .sys": not any_like(r"(ld|st|fence|membar)\..*\b(gpu|gl|cta|cluster)\b"),
        "flags are released": any_like(r"st\.release\.sys\.global\.b64"),
        "flags are acquired": any_like(r"ld\.acquire\.sys\.global\.b64"),
        "racing accesses are 8-byte words": not any_like(
            r"(ld|st)\.(relaxed|acquire|release)\.(?!sys\.global(\.v2)?\.b64)"
        ),
        "headers are relaxed": not has_header
        or (any_like(r"st\.relaxed\.sys\.global\.v2") and any_like(r"ld\.relaxed\.sys\.global\.v2")),
        "one function owns the deadline": len(set(re.findall(r"\.func .*(_ZN\w*Member\w*5check\w*)", ptx))) == 1,
    }
    return [rule for rule, kept in rules.items() if not kept]


def ptx_of(family):
    return compile_for_gpu((FAMILIES | GENERAL)[family]().source, "sm_90", "ptx").code.decode()


@pytest.mark.parametrize("family", FAMILIES | GENERAL)
def test_the_ptx_keeps_the_rules_that_one_gpu_cannot_test(family):
    assert broken_rules(ptx_of(family), has_header=family != "exchange") == []


def test_a_header_that_lets_peers_read_an_input_is_acquired():
    assert "ld.acquire.sys.global.v2.b64" in ptx_of("direct")


@pytest.mark.parametrize(
    ("right", "wrong", "rule"),
    [
        ("st.release.sys", "st.relaxed.sys", "flags are released"),
        ("ld.acquire.sys", "ld.acquire.gpu", "no scope below .sys"),
        ("ld.global.cg", "ld.global.nc", "no non-coherent load"),
        ("st.relaxed.sys.global.b64", "red.global.add.u64", "no read-modify-write"),
        ("st.relaxed.sys.global.v2.b64", "st.relaxed.sys.global.v4.b32", "racing accesses are 8-byte words"),
    ],
)
def test_a_broken_rule_would_be_noticed(right, wrong, rule):
    assert rule in broken_rules(ptx_of("staged").replace(right, wrong), has_header=True)
