"""The CPU path's loop: NumPy on blocks that stay in cache, shared among this process's cores."""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from allsum.runtime.libraries import Shape

Block: TypeAlias = np.ndarray[Any, Any]
Index: TypeAlias = tuple[Any, ...]

BLOCK_ELEMENTS = 1 << 17  # smaller blocks spend their time in Python, and larger ones leave the cache
BLOCKS_PER_THREAD = 4  # fewer do not repay starting the thread
MOST_THREADS = 8  # more only queue for the interpreter


def widen(block: Block) -> Block:
    """Contiguous float32, which may be `block` itself. NumPy sums contiguous rows in an order set by their width."""
    return np.asarray(block, np.float32, order="C")


def into(out: Block, function: np.ufunc, *operands: Any) -> None:
    """Compute in float32, and round once into `out`."""
    function(*operands, out=out, dtype=np.float32, casting="unsafe")


def as_matrix(array: Block) -> Block:
    """With all leading axes as one. It is a copy if the strides need that."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


@contextlib.contextmanager
def as_matrices(x: Block, out: Block) -> Iterator[tuple[Block, Block]]:
    """What the block writes to the second reaches `out`."""
    result = as_matrix(out)
    yield as_matrix(x), result
    if not np.may_share_memory(result, out):
        out[...] = result.reshape(out.shape)


def split(shape: Shape, elements_each: int = 1, block_elements: int = BLOCK_ELEMENTS) -> list[Index]:
    """Indices of blocks that cover `shape`, where each position stands for `elements_each` elements."""
    if 0 in shape:
        return []
    for axis, length in enumerate(shape):
        inner = math.prod(shape[axis + 1 :]) * elements_each
        if inner <= block_elements or axis == len(shape) - 1:
            step = max(1, block_elements // inner)
            outers, starts = itertools.product(*map(range, shape[:axis])), range(0, length, step)
            return [(*outer, slice(start, start + step)) for outer in outers for start in starts]
    return [(np.newaxis,)]


def _threads_for(shares: int) -> int:
    return min(shares, MOST_THREADS, len(os.sched_getaffinity(0))) if shares > 1 else 1


def in_parallel(
    function: Callable[[Any], None], tasks: Sequence[Any], tasks_per_thread: int = BLOCKS_PER_THREAD
) -> None:
    """Infinities and NaN are results here, as on the GPU, so they raise no warning."""
    threads, stop = _threads_for(len(tasks) // tasks_per_thread), threading.Event()

    def work(share: int) -> None:
        with np.errstate(all="ignore"):
            for task in tasks[len(tasks) * share // threads : len(tasks) * (share + 1) // threads]:
                if not stop.is_set():
                    function(task)

    if threads == 1:
        return work(0)
    with ThreadPoolExecutor(threads - 1) as pool:  # a pool that outlived the call would break across a fork
        try:
            others = pool.map(work, range(1, threads))
            work(0)
            list(others)
        finally:
            stop.set()


def _map_blocks(
    function: Callable[..., None], arrays: Sequence[Block], shape: Shape, elements_each: int, one_pass: bool
) -> None:
    """With `one_pass`, `function` makes no temporaries for the cache to keep, so each thread takes one block."""
    size, block_elements, blocks_per_thread = arrays[0].size, BLOCK_ELEMENTS, BLOCKS_PER_THREAD
    if one_pass and size:
        block_elements, blocks_per_thread = -(-size // _threads_for(size // (BLOCK_ELEMENTS * BLOCKS_PER_THREAD))), 1
    if shape and 0 < size <= block_elements:
        with np.errstate(all="ignore"):
            return function(*arrays)
    blocks = split(shape, elements_each, block_elements)
    in_parallel(lambda index: function(*[array[index] for array in arrays]), blocks, blocks_per_thread)


def map_elements(function: Callable[..., None], *arrays: Block, one_pass: bool = False) -> None:
    """Call `function` on matching blocks of arrays of one shape, in the memory order of the last."""
    if not (last := arrays[-1]).flags.c_contiguous:
        order = sorted(range(last.ndim), key=lambda axis: -abs(last.strides[axis]))
        arrays = tuple(array.transpose(order) for array in arrays)
    _map_blocks(function, arrays, arrays[0].shape, 1, one_pass)


def map_rows(function: Callable[..., None], *arrays: Block, one_pass: bool = False) -> None:
    """Call `function` on matching blocks of whole rows of the first array. The others may have one value a row."""
    _map_blocks(function, arrays, arrays[0].shape[:-1], arrays[0].shape[-1], one_pass)
