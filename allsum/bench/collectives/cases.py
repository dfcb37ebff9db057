"""What a collective benchmark measures, and what it finds. Sizes and bus bandwidth mean what they do in nccl-tests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from allsum.runtime.dtypes import NUMBERS

REDUCED = -1  # as the source of a piece: the reduction of every rank's input

Arrays: TypeAlias = Literal["ordinary", "registered", "shared"]


@dataclass(frozen=True)
class Collective:
    reduces: bool = False
    rooted: bool = False
    splits_input: bool = False  # the input holds one piece for each rank
    joins_output: bool = False  # so does the output
    algorithms: tuple[str, ...] = ("packet", "staged")  # those that can be forced
    bus_factor: Callable[[int], float] = lambda ranks: (ranks - 1) / ranks


COLLECTIVES = {
    "all_reduce": Collective(
        reduces=True, algorithms=("packet", "staged", "direct"), bus_factor=lambda ranks: 2 * (ranks - 1) / ranks
    ),
    "reduce": Collective(reduces=True, rooted=True, bus_factor=lambda ranks: 1),
    "broadcast": Collective(rooted=True, bus_factor=lambda ranks: 1),
    "all_gather": Collective(joins_output=True),
    "reduce_scatter": Collective(reduces=True, splits_input=True),
    "gather": Collective(rooted=True, joins_output=True),
    "scatter": Collective(rooted=True, splits_input=True),
    "all_to_all": Collective(splits_input=True, joins_output=True),
    "sendrecv": Collective(algorithms=(), bus_factor=lambda ranks: 1),
}


@dataclass(frozen=True)
class Case:
    """One call. `sendrecv` passes data round a ring, or, with `pair`, both ways between those two ranks alone."""

    collective: str
    ranks: int
    count: int  # elements in one piece
    dtype: str = "float32"
    op: str | None = None
    root: int | None = None
    pair: tuple[int, int] | None = None

    @staticmethod
    def of_size(
        collective: str, ranks: int, nbytes: int, dtype: str = "float32", op: str = "sum", root: int = 0
    ) -> "Case":
        """The case whose larger array has at most `nbytes`. It drops an `op` or `root` that the collective lacks."""
        kind = COLLECTIVES[collective]
        piece_bytes = nbytes
        if kind.splits_input or kind.joins_output:
            piece_bytes = nbytes // ranks // 16 * 16 or nbytes // ranks  # pieces stay aligned at any rank count
        count = piece_bytes // NUMBERS[dtype].itemsize
        return Case(collective, ranks, count, dtype, op if kind.reduces else None, root if kind.rooted else None)

    @property
    def input_count(self) -> int:
        return self.count * (self.ranks if COLLECTIVES[self.collective].splits_input else 1)

    @property
    def output_count(self) -> int:
        return self.count * (self.ranks if COLLECTIVES[self.collective].joins_output else 1)

    @property
    def nbytes(self) -> int:
        return max(self.input_count, self.output_count) * NUMBERS[self.dtype].itemsize

    def neighbours(self, rank: int) -> tuple[int, int]:
        """For `sendrecv`: whom `rank` sends to, and whom it receives from."""
        if self.pair:
            return (sum(self.pair) - rank,) * 2
        return (rank + 1) % self.ranks, (rank - 1) % self.ranks

    def takes_part(self, rank: int) -> bool:
        return self.pair is None or rank in self.pair

    def expected_pieces(self, rank: int) -> list[tuple[int, int]]:
        """The output of `rank`: for each piece, the rank whose input it comes from, and which piece of that it is."""
        kind = COLLECTIVES[self.collective]
        if not self.takes_part(rank) or (self.collective in ("reduce", "gather") and rank != self.root):
            return []
        piece = rank if kind.splits_input else 0
        if kind.reduces:
            return [(REDUCED, piece)]
        if kind.joins_output:
            return [(source, piece) for source in range(self.ranks)]
        return [(self.neighbours(rank)[1] if self.root is None else self.root, piece)]


@dataclass(frozen=True)
class Trial:
    """A case, and who runs it on which memory. Shared arrays are `comm.empty` for allsum and windows for NCCL.

    Registered ones are ordinary arrays that allsum's peers may read.
    """

    case: Case
    library: str = "allsum"
    arrays: Arrays = "ordinary"
    in_place: bool = False
    algorithm: str | None = None


@dataclass(frozen=True)
class Method:
    """How trials are timed and checked."""

    iterations: int | None = None  # in one timed run; None fits it to the size
    aggregate: int = 1  # calls in one iteration
    warmup: int = 5
    repeats: int = 5  # timed runs, of which the median counts; with none, trials are only checked
    graph: bool = False
    blocking: bool = False
    checks: int = 1
    skewed: bool = False  # each check makes another rank late
    average: Literal["first", "mean", "min", "max"] = "max"  # over ranks
    percentiles: bool = False


PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Measurement:
    trial: Trial
    algorithm: str | None  # what allsum chose
    seconds: float | None
    wrong_by_rank: tuple[int, ...] | None  # None when unchecked
    percentile_seconds: tuple[float, ...] = ()

    @property
    def wrong(self) -> int | None:
        return None if self.wrong_by_rank is None else sum(self.wrong_by_rank)

    def row(self) -> dict[str, Any]:
        """As it is saved."""
        trial, case = self.trial, self.trial.case
        rate = case.nbytes / self.seconds / 1e9 if self.seconds else None
        return {
            "collective": case.collective,
            "ranks": case.ranks,
            "size_bytes": case.nbytes,
            "count": case.count,
            "dtype": case.dtype,
            "op": case.op,
            "root": case.root,
            "library": trial.library,
            "arrays": trial.arrays,
            "in_place": trial.in_place,
            "algorithm": self.algorithm,
            "time_us": self.seconds and self.seconds * 1e6,
            "algbw_gb_per_s": rate,
            "busbw_gb_per_s": rate and rate * COLLECTIVES[case.collective].bus_factor(case.ranks),
            "wrong": self.wrong,
            **{f"{name}_us": value * 1e6 for name, value in zip(PERCENTILES, self.percentile_seconds, strict=False)},
        }
