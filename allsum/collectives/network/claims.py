"""What a rank says that it is calling: as a ballot for the opening, and in full once ballots have differed."""

import hashlib
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from allsum.collectives.health.wording import counts_mismatch, mismatch
from allsum.collectives.requests import Request
from allsum.collectives.signature import IN_HANDLER
from allsum.errors import MismatchError

# `Ballot` of gate.cuh: a digest of the call; how many came before; a balance; whether any differs; any has a payload;
# and the least time in the last opening, with its rank (health/openings.py).
BALLOT = struct.Struct("16sQQQQQ")


class Claim(NamedTuple):
    call: str
    parts: tuple[str, ...] = ()  # of a container, of which `call` holds only a checksum
    sent: tuple[int, ...] = ()  # bytes for each rank, where no rank knows the others' counts
    expected: tuple[int, ...] = ()

    @classmethod
    def of(cls, request: Request, where: str) -> "Claim":
        parts = request.container.parts if request.container else ()
        counts = (request.sends, request.receives) if request.has_private_counts else ()
        texts = tuple(str(part.signature.as_part(part.label)) for part in parts)
        return cls(f"{request.signature}{where}", texts, *(tuple(span.nbytes for span in spans) for spans in counts))

    def in_handler(self) -> "Claim":
        return self._replace(call=self.call + IN_HANDLER)

    def summary(self, rank: int) -> tuple[bytes, int]:
        """A digest, and a balance. All ranks' balances add up to zero if each gets the counts that it expects."""
        credit = sum(_hash_of(rank, peer, nbytes) for peer, nbytes in enumerate(self.sent))
        debit = sum(_hash_of(peer, rank, nbytes) for peer, nbytes in enumerate(self.expected))
        return hashlib.blake2b(self.call.encode(), digest_size=16).digest(), (credit - debit) % 2**64


def difference(members: Sequence[int], claims: Sequence[Claim], where: str) -> MismatchError | None:
    calls = [claim.call for claim in claims]
    if len(set(calls)) > 1:
        parts = itertools.zip_longest(*(claim.parts for claim in claims)) if all(c.parts for c in claims) else ()
        first = next((texts for texts in parts if len(set(texts)) > 1), calls)
        return mismatch({rank: text or call for rank, text, call in zip(members, first, calls, strict=True)}, where)
    for sender, claim in enumerate(claims):
        for receiver, (nbytes, other) in enumerate(zip(claim.sent, claims, strict=False)):
            if (expected := other.expected[sender : sender + 1]) != (nbytes,):
                return counts_mismatch(members[sender], nbytes, members[receiver], sum(expected))
    return None


def _hash_of(sender: int, receiver: int, nbytes: int) -> int:
    return int.from_bytes(hashlib.blake2b(struct.pack("IIQ", sender, receiver, nbytes), digest_size=8).digest())
