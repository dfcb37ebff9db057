"""The bits that `dispatch` and `combine` must return, one entry at a time. Each argument has one item for each rank."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from allsum.runtime.arrays import Array, as_numpy, to_device

Values = np.ndarray[Any, Any]
Entry = tuple[int, int, int, int]  # the expert, the source rank, the token, and the position among its ids


def _on_host(arrays: Sequence[Array]) -> list[Values]:
    return [as_numpy(to_device(array, "cpu")) for array in arrays]


def _by_rank(ids: Sequence[Values], num_experts: int, placement: Sequence[int] | None) -> list[tuple[Any, list[Entry]]]:
    """Each rank's experts, and the entries of its rows."""
    if placement is None:
        experts = [own.tolist() for own in np.array_split(np.arange(num_experts), len(ids))]
    else:
        experts = [[expert for expert, owner in enumerate(placement) if owner == rank] for rank in range(len(ids))]
    entries: dict[int, list[Entry]] = {expert: [] for expert in range(-1, num_experts)}
    for source, own in enumerate(ids):
        for (token, position), expert in np.ndenumerate(own):
            if expert not in entries:
                raise ValueError(f"expert_ids[{source}] holds {expert}; expected -1 to {num_experts - 1}")
            entries[expert].append((expert, source, token, position))
    return [(own, [entry for expert in own for entry in entries[expert]]) for own in experts]


def reference_dispatch(
    inputs: Sequence[Array], expert_ids: Sequence[Array], num_experts: int, *, placement: Sequence[int] | None = None
) -> list[tuple[Values, Values]]:
    """Each rank's rows and offsets, as NumPy arrays."""
    tokens, results = _on_host(inputs), []
    for experts, entries in _by_rank(_on_host(expert_ids), num_experts, placement):
        rows = np.empty((len(entries), *tokens[0].shape[1:]), tokens[0].dtype)
        for row, (_, source, token, _) in enumerate(entries):
            rows[row] = tokens[source][token]
        offsets = np.searchsorted([entry[0] for entry in entries], [*experts, num_experts])
        results.append((rows, offsets.astype(np.int32)))
    return results


@np.errstate(all="ignore")
def reference_combine(
    expert_outputs: Sequence[Array],
    expert_ids: Sequence[Array],
    num_experts: int,
    weights: Sequence[Array] | None = None,
    *,
    placement: Sequence[int] | None = None,
) -> list[Values]:
    """Each rank's result, as a NumPy array."""
    outputs, ids = _on_host(expert_outputs), _on_host(expert_ids)
    factors = [np.ones(own.shape, np.float32) for own in ids] if weights is None else _on_host(weights)
    output_of = {
        entry[1:]: rows[row]
        for rows, (_, entries) in zip(outputs, _by_rank(ids, num_experts, placement), strict=True)
        for row, entry in enumerate(entries)
    }
    sums = [np.zeros((len(own), outputs[0].shape[1]), np.float32) for own in ids]
    for source, token, position in sorted(output_of):
        sums[source][token] += factors[source][token, position] * output_of[source, token, position].astype(np.float32)
    return [own.astype(outputs[0].dtype) for own in sums]
