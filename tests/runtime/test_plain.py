"""An array whose bytes are not its values is refused by name, wherever it is passed."""

import functools

import numpy as np
import pytest
import torch

import allsum
from allsum import kernels, validation
from allsum.runtime.arrays import as_numpy, view

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PendingDeprecationWarning")


class Producer:
    """Another library's array."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class WrappedLength(Producer):
    units = "m"


class Length(np.ndarray):
    unit = "m"


class Modular(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        raise NotImplementedError


class Labelled(np.ndarray):
    unit = None


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


def with_attribute(x, **attributes):
    vars(x := x.view(Labelled)).update(attributes)
    return x


def square():
    return torch.ones(4, 4)


# Slices of a tensor with no memory have a pointer that is not null.
IMPOSTORS = {
    "MaskedArray with a mask": lambda: np.ma.masked_equal(square().numpy(), 0),
    "Length with a unit": lambda: square().numpy().view(Length),
    "Labelled with a unit": lambda: with_attribute(square().numpy(), unit="m"),
    "WrappedLength with a unit": lambda: WrappedLength(square().numpy()),
    "Modular with arithmetic of its own": lambda: square().numpy().view(Modular),
    "quantized tensor": lambda: torch.quantize_per_tensor(square(), 0.1, 0, torch.qint8),
    "tensor of layout torch.sparse_coo": lambda: square().to_sparse(),
    "tensor of layout torch.sparse_csr": lambda: square().to_sparse_csr(),
    "nested tensor,": lambda: torch.nested.nested_tensor([square(), square()]),
    "nested tensor": lambda: torch.nested.nested_tensor([square(), square()], layout=torch.jagged),
    "MaskedTensor": lambda: torch.masked.masked_tensor(square(), square() > 0),
    "Wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4, 4), (4, 1), 4),
    "ZeroTensor": lambda: torch._efficientzerotensor((5, 4))[1:],
}


@pytest.fixture(scope="module")
def comm():
    with allsum.init(device="cpu") as comm:
        yield comm


@pytest.mark.parametrize("kind", IMPOSTORS)
def test_every_way_in_refuses_it(comm, kind):
    plain = np.ones((4, 4), "float32")
    comm.all_reduce(plain, out=plain)  # what is cached for plain arrays of the same layout must not serve
    view(square(), "x")
    for name, call in [
        ("x", comm.all_reduce),
        ("out", lambda x: comm.broadcast(plain, out=x)),
        ("x", lambda x: comm.sendrecv(x, 0, plain, 0)),
        ("x", kernels.softmax),
        ("x", lambda x: allsum.to_device(x, "cpu")),
        ("array", as_numpy),
        ("src", validation.convert_buffer_to_float),
        ("data", lambda x: validation.verify_all_reduce_sum(x, 1)),
        ("expected", lambda x: validation.verify_all_reduce_sum(plain, x)),
        (r"inputs\[1\]", lambda x: validation.reference_all_reduce([plain, x])),
        ("q", lambda x: validation.reference_attention(x, x, x)),
    ]:
        with pytest.raises(TypeError, match=f"^{name} is a {kind}"):
            call(IMPOSTORS[kind]())


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def rows(*names):
    return {name: ones(2, 4) for name in names}


def heads(*names):
    return {name: ones(1, 1, 2, 16) for name in names}


KERNEL_ARRAYS = {
    "adamw_step": rows("param", "grad", "m", "v") | {"lr": ones(), "step": ones(dtype="int32")},
    "add": rows("a", "b", "out"),
    "add_rms_norm": rows("x", "residual") | {"weight": ones(4)},
    "cross_entropy": rows("logits") | {"targets": ones(2, dtype="int64")},
    "flash_attention": heads("q", "k", "v", "out") | {"bias": ones(2, 2), "alibi_slopes": ones(1)},
    "flash_attention_backward": heads("grad_out", "q", "k", "v"),
    "flash_attention_decode": heads("q", "k_cache", "v_cache") | {"cache_lengths": ones(1, dtype="int32")},
    "linear": rows("x", "weight") | {"bias": ones(2)},
    "online_softmax": rows("x", "out"),
    "quantize_rows": heads("x"),
    "rotary_embedding": {"x": ones(2, 1, 4), "positions": ones(2, dtype="int32"), "frequencies": ones(2)},
    "scale": rows("x") | {"factor": ones()},
    "top_p_sample": rows("logits") | {"seeds": ones(2, dtype="int64"), "p": ones(2), "temperature": ones(2)},
}


@pytest.mark.parametrize("kernel", KERNEL_ARRAYS)
@pytest.mark.parametrize(
    ("disguise", "message"),
    [(np.ma.masked_array, "is a MaskedArray"), (lambda x: x.astype(x.dtype.newbyteorder()), "has dtype >")],
    ids=["masked", "byte-swapped"],
)
def test_every_argument_of_a_kernel_is_examined(kernel, disguise, message):
    call = functools.partial(getattr(kernels, kernel), **KERNEL_ARRAYS[kernel])
    call()
    for name, array in KERNEL_ARRAYS[kernel].items():
        with pytest.raises(TypeError, match=message):
            call(**{name: disguise(array)})


def test_subclasses_that_leave_the_values_alone_are_taken(comm, tmp_path):
    values = np.arange(6, dtype="float32").reshape(2, 3)
    mapped = np.memmap(tmp_path / "values", "float32", "w+", shape=(2, 3))
    mapped[:] = values
    pruned = torch.nn.Parameter(torch.tensor(values), requires_grad=False)
    pruned.mask = pruned > 0
    for x in (np.matrix(values), mapped, values.view(Labelled), pruned, Producer(values)):
        assert comm.all_reduce(x).tolist() == values.tolist()
        assert kernels.mul(x, x).tolist() == (values * values).tolist()
    records = np.rec.fromarrays(values, names=["mask", "unit"])
    assert comm.broadcast(records).tolist() == records.tolist()


def test_a_slice_of_freed_memory_is_refused():
    part = (whole := torch.ones(8))[2:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="x is a Tensor with no memory of its own"):
        view(part, "x")


def test_a_producer_may_copy_only_for_to_device():
    class Copying(Producer):
        def __dlpack__(self, copy=None, **options):
            if copy is False:
                raise BufferError("it is in pieces")
            return self.array.copy().__dlpack__(**options)

    with pytest.raises(TypeError, match="out is a Copying that cannot share its memory: it is in pieces"):
        kernels.silu(ones(4), out=Copying(ones(4)))
    assert allsum.to_device(Copying(np.arange(3)), "cpu").tolist() == [0, 1, 2]


def test_a_producer_of_an_older_dlpack_is_viewed_in_place():
    class Older(Producer):
        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    assert view(Older(x := ones(4)), "x")[0] == x.ctypes.data
