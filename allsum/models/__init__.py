"""A Llama split across ranks, on allsum's kernels and collectives alone."""

from allsum.models.cache import Cache
from allsum.models.checkpoint import Checkpoint
from allsum.models.generation import Completion, generate, generate_batch, score
from allsum.models.llama import Llama
from allsum.models.text import Tokenizer

__all__ = ["Cache", "Checkpoint", "Completion", "Llama", "Tokenizer", "generate", "generate_batch", "score"]
