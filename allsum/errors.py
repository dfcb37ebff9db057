"""The errors that allsum raises, beside `ValueError` and `TypeError` for bad arguments."""

from collections.abc import Iterable

__all__ = ["AllsumError", "CudaNotAvailableError", "MismatchError", "RankLostError", "RankTimeoutError"]


class AllsumError(RuntimeError):
    """The base of every allsum error."""


class CudaNotAvailableError(AllsumError):
    """A GPU was asked for, and the driver, a device or a CUDA package is missing."""


class RankError(AllsumError):
    """A failure that ends a communicator. Its text numbers ranks as the job does.

    `world_ranks` is the sorted list of the job's ranks at fault. `ranks` has those of them that are members of the
    communicator, as it numbers them.
    """

    def __init__(self, message: str, ranks: Iterable[int] = (), world_ranks: Iterable[int] | None = None) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)
        self.world_ranks = list(self.ranks) if world_ranks is None else sorted(world_ranks)


class MismatchError(RankError):
    """Ranks disagree on a call, such as its shape, dtype, op or root, or on their builds. No output was written."""


class RankTimeoutError(RankError):
    """Some ranks did not arrive within the timeout."""


class RankLostError(RankError):
    """A rank exited, died or closed the communicator while others still needed it."""
