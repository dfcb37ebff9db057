"""Inputs, the plain formula in PyTorch, and the error rule that the attention tests share."""

import ml_dtypes
import numpy as np
import pytest

import allsum
from allsum.kernels import flash_attention, flash_attention_backward
from allsum.runtime.arrays import as_numpy
from allsum.validation import reference_attention

HALVES = ["float16", "bfloat16"]
FLOAT32_TOLERANCE = 1e-4

_GPU_FAMILIES = [pytest.param(name, marks=pytest.mark.gpus(1)) for name in ("cuda", "portable")]
every_family = pytest.mark.parametrize("device", ["cpu", *_GPU_FAMILIES], indirect=True)
every_gpu_family = pytest.mark.parametrize("device", _GPU_FAMILIES, indirect=True)


def _to_gpu(array):
    if array.dtype.name.startswith("float8"):  # which CuPy lacks
        import torch

        return torch.from_numpy(array.view(np.uint8)).cuda().view(getattr(torch, array.dtype.name))
    return allsum.to_device(array, "cuda")


def _from_gpu(array):
    return as_numpy(allsum.to_device(array, "cpu"))


def put(value, device):
    """Copies of the NumPy arrays in `value` on `device`."""
    if isinstance(value, dict):
        return {name: put(item, device) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(put(item, device) for item in value)
    if not isinstance(value, np.ndarray):
        return value
    return value.copy() if device == "cpu" else _to_gpu(value.copy())


def get(value):
    if isinstance(value, tuple | list):
        return [get(item) for item in value]
    return value if type(value) is np.ndarray else _from_gpu(value)


def on(device, function, *arguments, **options):
    """Call with NumPy arrays and get NumPy arrays, whichever device computes."""
    return get(function(*put(arguments, device), **put(options, device)))


def normal(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def inputs(dtype, batch=2, heads=4, key_heads=2, queries=70, keys=90, dim=32, value_dim=None):
    """q, k, v and the gradient of the output."""
    value_dim = value_dim or dim
    shapes = [(heads, queries, dim), (key_heads, keys, dim), (key_heads, keys, value_dim), (heads, queries, value_dim)]
    return [normal(seed, batch, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


def paged(k, v, lengths, page_size):
    """Caches with shuffled pages and NaN in every unused slot, and a table with junk in every unused entry."""
    per_sequence = -(-k.shape[2] // page_size)
    table = np.random.default_rng(0).permutation(len(k) * per_sequence).reshape(len(k), -1).astype(np.int32)
    caches = [np.full((table.size, x.shape[1], page_size, x.shape[3]), np.nan, x.dtype) for x in (k, v)]
    for item, length in enumerate(lengths):
        pages, slots = np.divmod(np.arange(length), page_size)
        for cache, x in zip(caches, (k, v), strict=True):
            cache[table[item, pages], :, slots] = x[item, :, :length].swapaxes(0, 1)
        table[item, -(-length // page_size) :] = [-7, 2**30][item % 2]
    return *caches, table


def dropout_mask(shape, dropout_p, seed):
    """What the reference keeps of `[batch, heads, queries, keys]`: its output for even weights and V the identity."""
    batch, heads, queries, keys = shape
    q, k = np.zeros((batch, heads, queries, 1)), np.zeros((batch, heads, keys, 1))
    return (
        reference_attention(
            q, k, np.broadcast_to(np.eye(keys), (batch, heads, keys, keys)), dropout_p=dropout_p, seed=seed
        )
        > 0
    )


def formula(dtype, q, k, v, grad_out, *, causal=False, window=None, softmax_scale=None, softcap=None, **options):
    """The output and, by autograd, the gradients of q, k, v and any sinks, with every step rounded to `dtype`."""
    import torch

    def tensor(array):
        return torch.from_numpy(array.astype(np.float64)).to(getattr(torch, dtype))

    leaves = [tensor(array).requires_grad_() for array in (q, k, v)]
    keys, values = (leaf.repeat_interleave(q.shape[1] // k.shape[1], 1) for leaf in leaves[1:])
    scores = leaves[0] @ keys.mT * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    diagonal = 0 if causal == "top_left" else k.shape[2] - q.shape[2]
    visible = torch.ones(scores.shape, dtype=torch.bool)
    left, right = window or (None, None)
    if causal or right is not None:
        visible = visible.tril(diagonal + (0 if causal else right))
    if left is not None:
        visible = visible.triu(diagonal - left)
    if (bias := options.get("bias")) is not None:
        visible = visible & torch.from_numpy(bias if bias.dtype == bool else bias != -np.inf)
        scores = scores if bias.dtype == bool else scores + tensor(bias)
    if (slopes := options.get("alibi_slopes")) is not None:
        distances = abs(np.subtract.outer(np.arange(q.shape[2]) + diagonal, np.arange(k.shape[2])))
        scores = scores - tensor(slopes[..., None, None] * distances)
    blind = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible, -torch.inf).masked_fill(blind, 0)
    if (sinks := options.get("sinks")) is not None:
        leaves.append(tensor(sinks).requires_grad_())
        scores = torch.cat([scores, leaves[3][:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]].masked_fill(blind, 0)
    if chance := options.get("dropout_p"):
        weights = weights * tensor(dropout_mask(weights.shape, chance, options["seed"])) / (1 - chance)
    output = weights @ values
    return [
        result.detach().double().numpy() for result in (output, *torch.autograd.grad(output, leaves, tensor(grad_out)))
    ]


def assert_accurate(actual, exact, plain, name="output"):
    """Float32 is within 1e-4. A half's error is at most twice that of `plain`, plus one rounding of the result."""
    assert actual.shape == exact.shape
    size = np.abs(exact).max(initial=0)
    if actual.dtype == np.float32:
        allowed = FLOAT32_TOLERANCE
    else:
        allowed = 2 * np.abs(plain - exact).max(initial=0) + float(ml_dtypes.finfo(actual.dtype).eps) / 2 * size
    error = np.abs(actual.astype(np.float64) - exact).max(initial=0)
    assert error <= allowed, f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"


def assert_lse(actual, exact, tolerance=FLOAT32_TOLERANCE):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, exact, rtol=1e-6, atol=tolerance)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def assert_forward(output, lse, q, k, v, **options):
    """Check results that any function computed for these keys and values."""
    exact, exact_lse = reference_attention(q, k, v, return_lse=True, **options)
    plain = None if output.dtype == np.float32 else formula(output.dtype.name, q, k, v, exact, **options)[0]
    assert_accurate(output, exact, plain)
    if lse is not None:
        # A half's soft cap goes through the GPU's 11-bit tanh.
        capped = options.get("softcap") and q.dtype != np.float32
        assert_lse(lse, exact_lse, options["softcap"] * 2**-10 if capped else FLOAT32_TOLERANCE)


def assert_gradients(gradients, q, k, v, grad_out, **options):
    exact = formula("float64", q, k, v, grad_out, **options)
    plain = exact if q.dtype == np.float32 else formula(q.dtype.name, q, k, v, grad_out, **options)
    for index, name in enumerate(("dq", "dk", "dv")):
        assert gradients[index].dtype == q.dtype
        assert_accurate(gradients[index], exact[index + 1], plain[index + 1], name)


def check_both_passes(device, q, k, v, grad_out, config=None, *, deterministic=False, **options):
    output, lse = on(device, flash_attention, q, k, v, config, return_lse=True, **options)
    assert output.dtype == q.dtype
    assert_forward(output, lse, q, k, v, **options)
    saved = {"output": output, "lse": lse, "deterministic": deterministic}
    gradients = on(device, flash_attention_backward, grad_out, q, k, v, config, **saved, **options)
    assert_gradients(gradients, q, k, v, grad_out, **options)
