"""One attention call without its data: all that the choice of a kernel depends on."""

import numbers
from dataclasses import dataclass

from allsum.kernels.attention.config import MOST_TOKENS, FlashAttentionConfig, Window

MOST_HEAD_DIM = 256
MOST_SPLITS = 256

_CHOICES = {
    "family": ("fwd", "fwd_splitkv", "bwd"),
    "data_type": ("fp16", "bf16", "fp32", "fp8"),
    "mask_type": ("none", "top_left", "bottom_right"),
    "bias_type": ("none", "elementwise", "alibi"),
}
_LIMITS = {
    "batch": (0, MOST_TOKENS),
    "nhead_q": (1, MOST_TOKENS),
    "nhead_k": (1, MOST_TOKENS),
    "seqlen_q": (0, MOST_TOKENS),
    "seqlen_k": (0, MOST_TOKENS),
    "hdim_q": (1, MOST_HEAD_DIM),
    "hdim_v": (1, MOST_HEAD_DIM),
    "num_splits": (1, MOST_SPLITS),
    "page_size": (0, MOST_TOKENS),
}


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Describes a fused multi-head attention call. Building one checks nothing; `is_valid` does.

    In `group_mode` (packed batches) the lengths are means, rounded up, since the real ones stay on the device.
    For a cache, `seqlen_k` is the number of keys that a sequence has room for.
    """

    family: str = ""
    arch: str = ""
    data_type: str = ""
    batch: int = 0
    nhead_q: int = 0
    nhead_k: int = 0
    seqlen_q: int = 0
    seqlen_k: int = 0
    hdim_q: int = 0
    hdim_v: int = 0
    mask_type: str = "none"
    window: Window | None = None
    bias_type: str = "none"  # "elementwise" when there are both a bias and ALiBi slopes
    has_lse: bool = False
    has_dropout: bool = False
    has_soft_cap: bool = False
    has_sinks: bool = False
    group_mode: bool = False
    v_rowmajor: bool = True
    quant_scale: bool = False
    num_splits: int = 1
    page_size: int = 0
    use_paged_kv: bool = False
    has_cache_starts: bool = False
    invariant: bool = False
    float8_keys: bool = False  # and values, beside queries of 16 bits
    float8_products: bool = False  # they are allowed, and the inputs are float8_e4m3fn and no cache
    aligned: bool = True  # every row of every operand is contiguous, and starts and ends on a multiple of 16 bytes
    positive_strides: bool = True  # no axis of those operands is reversed or broadcast, and no cache has 2**31 rows

    def is_valid(self) -> bool:
        return find_fault(self) is None

    def num_ops(self) -> int:
        """Floating-point operations with no mask. A backward pass has five products to a forward pass's two."""
        depth = 3 * self.hdim_q + 2 * self.hdim_v if self.family == "bwd" else self.hdim_q + self.hdim_v
        return 2 * self.batch * self.nhead_q * self.seqlen_q * self.seqlen_k * depth

    def __str__(self) -> str:
        return (
            f"{self.family} {self.data_type} on {self.arch}: batch {self.batch}, heads {self.nhead_q}/{self.nhead_k}, "
            f"{self.seqlen_q} queries, {self.seqlen_k} keys, dimensions {self.hdim_q}/{self.hdim_v}"
        )


def find_fault(problem: Problem) -> str | None:
    """Why no device could run `problem`, whatever its fields hold."""
    for name, choices in _CHOICES.items():
        value = getattr(problem, name)
        if not isinstance(value, str) or value not in choices:
            return f"{name} is {value!r}; expected one of {', '.join(choices)}"
    if not isinstance(problem.arch, str) or not problem.arch:
        return f"arch is {problem.arch!r}; expected a name such as 'sm_90' or 'cpu'"
    for name, (least, most) in _LIMITS.items():
        value = getattr(problem, name)
        if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
            return f"{name} is {value!r}; expected an integer from {least} to {most}"
    if problem.nhead_q % problem.nhead_k:
        return f"nhead_q is {problem.nhead_q}; expected a multiple of nhead_k, which is {problem.nhead_k}"
    try:
        FlashAttentionConfig(window=problem.window)
    except (TypeError, ValueError) as error:
        return str(error)
    if problem.use_paged_kv is True and not problem.page_size:
        return "page_size is 0; expected at least 1 for a paged cache"
    if problem.family == "bwd" and problem.data_type == "fp8":
        return "data_type is 'fp8', which has no backward pass"
    return None
