"""The mask that a model gets, and the kernel options that the mask which it hands back comes to.

Models slice, extend and edit their masks on the way, so only a mask's contents say what it hides.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

Offsets = tuple[Tensor, Tensor]  # where packed sequences start and end, among the queries and among the keys


class Masking(NamedTuple):
    """Keywords of `flash_attention`."""

    causal: bool | str = False
    window: tuple[int, int] | None = None
    bias: Tensor | None = None

    def plus(self, term: Tensor) -> "Masking":
        """With one more bias: floats to add, or booleans that keep where true."""
        if self.bias is None:
            return self._replace(bias=term)
        keep, other = (term, self.bias) if term.dtype == torch.bool else (self.bias, term)
        if keep.dtype != torch.bool:
            return self._replace(bias=keep + other)
        return self._replace(bias=keep & other if other.dtype == torch.bool else torch.where(keep, other, -torch.inf))


class _Reading(NamedTuple):
    state: object  # all that it depends on
    offsets: Offsets | None  # held, so that no other tensor takes their address
    masking: Masking | None
    layers: set[int]  # that have used it. When one returns, another pass has begun


def build_mask(**arguments: Any) -> Tensor | None:
    """The kind of mask that the model's code is written for. A causal one is left out if `is_causal` can stand in."""
    config = arguments.get("config")
    knows_booleans, knows_causality = _abilities(type(config))
    if not knows_booleans:
        return eager_mask(**arguments)
    is_last = arguments["q_length"] in (1, arguments["kv_length"])  # a prompt in a static cache has slots after it
    if not is_last or not knows_causality or _denies_causality(config):
        arguments["allow_is_causal_skip"] = False
    if torch.compiler.is_compiling():
        return sdpa_mask(**arguments)
    with torch.inference_mode(False):  # so that the mask counts its edits
        mask = sdpa_mask(**arguments)
    if mask is not None:
        mask.allsum_reading = None
    return mask


def _denies_causality(config: Any) -> bool:
    """PaliGemma and AIMv2 give a causal mask to layers whose `is_causal` is false."""
    is_bidirectional = bool(getattr(config, "use_bidirectional_attention", None))
    return is_bidirectional or getattr(config, "model_type", None) == "aimv2_text_model"


def without_mask(layer: Any, is_causal: bool | None) -> Masking:
    """What a layer means by passing no mask."""
    if is_causal is not None:
        return Masking(causal=is_causal)
    causal = getattr(layer, "is_causal", False)
    if causal and hasattr(layer, "config") and not _abilities(type(layer.config))[1]:
        # `build_mask` left out no causal one, so "eager" would hide nothing.
        raise ValueError(f'{type(layer).__name__} is causal and has no mask, which is not supported; use "eager"')
    return Masking(causal=causal)


@torch.compiler.assume_constant_result
def _abilities(config_class: Any) -> tuple[bool, bool]:
    """Whether the model takes boolean masks, and whether "sdpa" and flash-attn both trust its layers' `is_causal`."""
    models = _models_of(config_class)
    if models and not any(model._can_set_attn_implementation() for model in models):
        kind = config_class.model_type
        raise ValueError(f'{kind} models compute attention by themselves, so they cannot use "allsum"')
    sdpa, flash = any(model._supports_sdpa for model in models), any(model._supports_flash_attn for model in models)
    return sdpa or flash, sdpa and flash


@functools.cache
def _models_of(config_class: Any) -> list[Any]:
    return [model for model in _subclasses(PreTrainedModel) if model.config_class is config_class]


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def read_mask(
    layer: object, mask: Tensor, queries: int, keys: int, window: int | None, offsets: Offsets | None
) -> Masking:
    """Options that hide what `mask` does, within each packed sequence if there are `offsets`.

    Kernels never read the tiles outside `causal` and `window`, so those replace a mask of `build_mask` that equals
    them. Comparing waits for the device, so the answer stays on the mask for the other layers of this pass,
    unless one edits it.
    """
    if queries == 1 or is_tracing(mask) or not hasattr(mask, "allsum_reading") or mask.shape[2:] != (queries, keys):
        return Masking(bias=mask)
    tensors = mask, *(offsets or ())
    if any(tensor.is_inference() for tensor in tensors):  # such a tensor does not count its edits
        return _simplest(mask, window, offsets) or Masking(bias=mask)
    state, reading = (window, [(tensor.data_ptr(), tensor._version) for tensor in tensors]), mask.allsum_reading
    if reading is None or reading.state != state or id(layer) in reading.layers:
        reading = mask.allsum_reading = _Reading(state, offsets, _simplest(mask, window, offsets), set())
    reading.layers.add(id(layer))
    return reading.masking or Masking(bias=mask)


def _simplest(mask: Tensor, window: int | None, offsets: Offsets | None) -> Masking | None:
    batch, _, queries, keys = mask.shape
    if offsets and not torch.equal(*offsets):
        return None
    together = same_sequence(offsets, batch, keys) if offsets else None
    mask = mask if together is None else mask & together
    unpadded = mask.any(2, keepdim=True)
    for causal in (True, False) if queries == keys else (True, False, "top_left"):  # the last for a static cache
        diagonal = 0 if causal == "top_left" else keys - queries
        reach = (window - 1, 0 if causal else window - 1) if window else None
        band = mask.new_ones((queries, keys))
        if reach:
            band.triu_(diagonal - reach[0]).tril_(diagonal + reach[1])
        elif causal:
            band.tril_(diagonal)
        band = band if together is None else band & together
        if torch.equal(mask, band.expand_as(mask)):
            return Masking(causal, reach)
        if torch.equal(mask, band & unpadded):
            return Masking(causal, reach, unpadded)
    return None


def same_sequence(offsets: Offsets, batch: int, length: int) -> Tensor:
    """[batch, 1, queries, keys]. As for flash-attn, offsets count through the rows of a batch."""
    tokens = torch.arange(batch * length, device=offsets[0].device).view(batch, 1, length)
    of_query, of_key = (torch.bucketize(tokens, ends, right=True) for ends in offsets)
    return of_query[..., :, None] == of_key[..., None, :]


def selected(indices: Tensor, keys: int) -> Tensor:
    """[batch, 1, queries, keys], from each query's list of keys. An index that names no key is an unused place."""
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    return places.new_zeros((*places.shape[:2], keys + 1), dtype=torch.bool).scatter(2, places, True)[:, None, :, :keys]
