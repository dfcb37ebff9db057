import pytest
import torch
import torch.nn.functional as functional

import allsum.integrations.torch as ops
from allsum import kernels
from tests.integrations.helpers import assert_equal, assert_same_with_gradients, band, plain_attention, random

ROWS = (3, 5, 16)
Q, KV = (2, 4, 9, 64), (2, 2, 9, 64)


def targets(x):
    return torch.tensor([[0, 15, -100, 3, 7]] * 3, device=x.device)


def offsets(x):
    return torch.tensor([0, 4, 9], dtype=torch.int32, device=x.device)


def rotation(x):
    return offsets(x), torch.linspace(0.1, 1, 8, device=x.device)


def plain_rotary(x):
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * torch.outer(*rotation(x)))[:, None]
    return torch.cat([turned.real, turned.imag], -1)


def plain_varlen(*packed):
    sequences = zip(*(x.transpose(0, 1)[None].split([4, 5], 2) for x in packed), strict=True)
    return torch.cat([plain_attention(*each) for each in sequences], 2)[0].transpose(0, 1)


def plain_sinks(q, k, v, sinks):
    """A sink is one more key, whose bias is its score and whose value is zero."""
    bias = functional.pad(sinks[:, None, None], (k.shape[2], 0))
    return plain_attention(q, *(functional.pad(x, (0, 0, 0, 1)) for x in (k, v)), bias=bias)


# Ours, the formula, and the shapes of the operands.
CASES = {
    "add": (ops.add, torch.add, [ROWS, ROWS]),
    "mul": (ops.mul, torch.mul, [ROWS, ROWS]),
    "scale": (lambda x: ops.scale(x, 0.3), lambda x: x * 0.3, [ROWS]),
    "silu": (ops.silu, functional.silu, [ROWS]),
    "swiglu": (ops.swiglu, lambda gate, up: functional.silu(gate) * up, [ROWS, ROWS]),
    "rotary_embedding": (lambda x: ops.rotary_embedding(x, *rotation(x)), plain_rotary, [ROWS]),
    "softmax": (ops.softmax, lambda x: x.softmax(-1), [ROWS]),
    "rms_norm": (
        lambda x, w: ops.rms_norm(x, w, 0.1),
        lambda x, w: functional.rms_norm(x, [16], w, 0.1),
        [ROWS, (16,)],
    ),
    "add_rms_norm": (
        lambda x, r, w: torch.cat(ops.add_rms_norm(x, r, w)),
        lambda x, r, w: torch.cat([functional.rms_norm(x + r, [16], w, 1e-6), x + r]),
        [ROWS, ROWS, (16,)],
    ),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, targets(x)),
        lambda x: functional.cross_entropy(x.mT, targets(x), reduction="none"),
        [ROWS],
    ),
    "linear": (ops.linear, functional.linear, [ROWS, (8, 16), (8,)]),
    "linear of a vector": (ops.linear, functional.linear, [(16,), (8, 16)]),
    "gemm": (lambda a, b: ops.gemm(a, b, 0.5), lambda a, b: a @ b / 2, [(5, 16), (16, 8)]),
    "gemm_batched": (ops.gemm_batched, torch.matmul, [ROWS, (3, 16, 8)]),
    "flash_attention": (
        lambda q, k, v: ops.flash_attention(q, k, v, causal=True, window=(3, None)),
        lambda q, k, v: plain_attention(q, k, v, band(9, 9, 3, 0, q.device)),
        [Q, KV, KV],
    ),
    "flash_attention with seq first": (
        lambda q, k, v: ops.flash_attention(q, k, v, seq_first=True),
        lambda *arrays: plain_attention(*(x.transpose(1, 2) for x in arrays)).transpose(1, 2),
        [(2, 9, 4, 64), (2, 9, 2, 64), (2, 9, 2, 64)],
    ),
    "flash_attention with sinks": (
        lambda q, k, v, sinks: ops.flash_attention(q, k, v, sinks=sinks),
        plain_sinks,
        [Q, KV, KV, (4,)],
    ),
    "flash_attention_varlen": (
        lambda q, k, v: ops.flash_attention_varlen(q, k, v, offsets(q), offsets(q)),
        plain_varlen,
        [(9, 4, 64), (9, 2, 64), (9, 2, 64)],
    ),
}
NARROWED = ("linear", "gemm", "flash")


def operands(name, device):
    return [random(*shape, device=device, seed=seed, grad=True) for seed, shape in enumerate(CASES[name][2])]


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    """The first call of each of our ops, forward and backward, with the arguments that the wrappers gave it."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "allsum":
            self.calls.setdefault(function, args)
        return function(*args, **kwargs or {})


def check_ops(run):
    with Recorder() as recorder:
        run()
    assert recorder.calls
    for function, args in recorder.calls.items():
        if "backward" in function.name():  # these have no gradient of their own
            args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        torch.library.opcheck(function, tuple(args))


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, device):
    ours, formula, _ = CASES[name]
    inputs = operands(name, device)
    assert_same_with_gradients(ours(*inputs), formula(*(x.double() for x in inputs)), inputs)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name, device):
    inputs = operands(name, device)
    check_ops(lambda: torch.autograd.grad(CASES[name][0](*inputs).square().sum(), inputs))


@pytest.mark.parametrize("name", CASES)
def test_a_plain_call_has_the_results_of_one_through_the_dispatcher(name, device):
    inputs = operands(name, device)
    with Recorder():
        dispatched = CASES[name][0](*inputs)
    assert_same_with_gradients(CASES[name][0](*inputs), dispatched, inputs, tolerance=1e-6)


def test_what_only_the_dispatcher_knows_reaches_it():
    x, weight = random(*ROWS), random(16)
    expected = ops.rms_norm(x, weight, eps=0.1)
    assert_equal(ops.rms_norm(torch._neg_view(-x), weight, 0.1), expected)
    assert_equal(ops.rms_norm(weight=weight, eps=0.1, x=x), expected)
    assert_equal(torch.vmap(lambda row: ops.rms_norm(row, weight, 0.1))(x), expected)
    assert ops.rms_norm(x.to("meta"), weight.to("meta")).is_meta
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.rms_norm(x, weight)
    assert "allsum::rms_norm" in [event.name for event in profile.events()]
    torch.library.opcheck(ops.rms_norm, (x, weight), test_utils="test_schema")
    for call in (lambda: ops.rms_norm(x), lambda: ops.rms_norm(x, weight, epsilon=1), lambda: ops.silu(x, x=x)):
        with pytest.raises(RuntimeError, match="allsum::"):
            call()


def test_autograd_learns_that_a_step_has_changed_a_parameter():
    parameter, zeros = random(16, grad=True), [torch.zeros(16) for _ in range(3)]
    loss = parameter.square().sum()
    ops.adamw_step(parameter, *zeros, lr=0.1, step=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", CASES)
def test_autocast_narrows_products_and_lets_dtypes_mix(name, device):
    ours, formula, _ = CASES[name]
    inputs = operands(name, device)
    with torch.autocast(device, torch.bfloat16):
        actual = ours(inputs[0].bfloat16(), *inputs[1:])
        assert (ours(*inputs).dtype == torch.bfloat16) == name.startswith(NARROWED)
    assert_same_with_gradients(actual, formula(*(x.double() for x in inputs)), inputs, tolerance=0.06)


def test_ops_without_gradients(device):
    logits, seeds = random(4, 50, device=device), torch.arange(4, device=device)
    temperatures = torch.full((4,), 0.7, device=device)
    for name, args in [
        ("argmax", ()),
        ("sample", (seeds, temperatures)),
        ("top_k_sample", (seeds, 5, 0.7)),
        ("top_p_sample", (seeds, 0.8, temperatures)),
    ]:
        assert_equal(getattr(ops, name)(logits, *args), getattr(kernels, name)(logits, *args))
        check_ops(lambda name=name, args=args: getattr(ops, name)(logits, *args))

    ours, theirs = (random(40, device=device, grad=True) for _ in range(2))
    theirs.grad, m, v = random(40, device=device, seed=1), torch.zeros_like(ours), torch.zeros_like(ours)
    torch.optim.AdamW([theirs], lr=0.1).step()
    ops.adamw_step(ours, theirs.grad, m, v, lr=torch.tensor(0.1, device=device), step=1)
    torch.testing.assert_close(ours, theirs)
    check_ops(lambda: ops.adamw_step(ours.detach(), theirs.grad, m, v, lr=0.1, step=2))


def test_decode_passes_opcheck(device):
    q, new = random(2, 4, 1, 64, device=device), random(2, 2, 1, 64, device=device)
    caches, lengths = [random(*KV, device=device, seed=seed) for seed in range(2)], offsets(q)[:2]
    options = {"k_new": new, "v_new": new, "cache_starts": lengths // 2, "sinks": random(4, device=device)}
    check_ops(lambda: ops.flash_attention_decode(q, *caches, lengths, **options))
    assert_equal(*(module.flash_attention_decode(q, *caches, lengths, **options) for module in (ops, kernels)))


@pytest.mark.parametrize("seq_first", [False, True])
def test_paged_attention_passes_opcheck(seq_first):
    q, caches = random(9, 4, 64), [random(2, 2, 8, 64, seed=seed) for seed in range(2)]
    options = {"block_table": torch.tensor([[1], [0]]), "cache_lengths": torch.tensor([7, 5]), "seq_first": seq_first}
    caches = [x.transpose(1, 2) if seq_first else x for x in caches]
    check_ops(lambda: ops.flash_attention_varlen(q, *caches, offsets(q), None, **options))


def test_sinks_may_have_the_dtype_of_a_model(device):
    inputs = [x.detach().bfloat16().requires_grad_() for x in operands("flash_attention with sinks", device)]
    actual = ops.flash_attention(*inputs[:3], sinks=inputs[3])
    assert_same_with_gradients(actual, plain_sinks(*inputs), inputs, tolerance=0.03)


def block(x, norm, projection, labels):
    """A transformer block, whose ops get views and strided gradients."""
    q, k, v = ops.linear(ops.rms_norm(x, norm), projection).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
    attended = ops.flash_attention(q, k, v, causal=True).transpose(1, 2).flatten(2)
    normed, total = ops.add_rms_norm(attended, x, norm)
    return ops.cross_entropy(ops.swiglu(normed, total), labels).mean()


@pytest.mark.parametrize(("backend", "autocast"), [("inductor", False), ("aot_eager", True)])
def test_a_block_compiles_as_one_graph_for_any_length(device, backend, autocast):
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for length in (9, 14):
        inputs = [random(*shape, device=device, grad=True) for shape in [(3, length, 128), (128,), (384, 128)]]
        labels = torch.arange(3 * length, device=device).view(3, length)
        with torch.autocast(device, torch.bfloat16, autocast):
            losses = [run(*inputs[:2], inputs[2] / 12, labels) for run in (compiled, block)]
        assert_same_with_gradients(*losses, inputs, tolerance=1e-3 if autocast else 2e-5)


def test_dropout_follows_the_seed_of_pytorch_and_the_backward_pass_has_the_same_mask(device):
    q, k = random(1, 1, 64, 64, device=device), random(1, 1, 64, 64, device=device, seed=1)
    v = torch.eye(64, device=device)[None, None].requires_grad_()
    torch.manual_seed(3)
    weights, others = (ops.flash_attention(q, k, v, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(3)
    assert_equal(ops.flash_attention(q, k, v, dropout_p=0.5), weights)
    assert not torch.equal(weights == 0, others == 0)
    torch.testing.assert_close(torch.autograd.grad(weights, v, v.detach())[0], weights.mT.detach())


def test_a_gradient_is_never_dropped():
    q = random(*Q, grad=True)
    with pytest.raises(ValueError, match="bias requires a gradient"):
        ops.flash_attention(q, q, q, bias=random(9, 9, grad=True))
    assert not ops.flash_attention(q, q, q, return_lse=True)[1].requires_grad
    (first,) = torch.autograd.grad(ops.silu(q).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.sum().backward()
