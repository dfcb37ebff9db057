"""The keys and values of one or more sequences, in pages."""

import copy
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    from allsum.models.llama import Llama

PAGE_TOKENS = 64


class Cache:
    """`tokens` is the room of one sequence, or of each. Lengths stay on the device, where a graph advances them."""

    def __init__(self, model: "Llama", tokens: int | Sequence[int]) -> None:
        rooms: Any = [tokens] if isinstance(tokens, numbers.Integral) else tokens
        xp, config, pages = model.xp, model.config, np.array([-(-room // PAGE_TOKENS) for room in rooms])
        shape = (2, config.layers, int(pages.sum()), len(model.share.key_heads), PAGE_TOKENS, config.head_dim)
        self.keys, self.values = xp.empty(shape, model.dtype)
        # Attention refuses the page -1, so a sequence that outgrows its room cannot write into another's.
        steps, firsts = np.arange(pages.max()), pages.cumsum() - pages
        self.block_table = xp.asarray(
            np.where(steps < pages[:, np.newaxis], firsts[:, np.newaxis] + steps, -1), "int32"
        )
        self.length = xp.zeros(len(pages), "int32")

    def __getitem__(self, sequences: Any) -> Self:
        """Some of the sequences, on the same pages. Only a slice shares their lengths too."""
        some = copy.copy(self)
        some.block_table, some.length = self.block_table[sequences], self.length[sequences]
        return some
