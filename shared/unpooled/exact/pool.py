"""Sums over the parties. All that they combine goes through `Pool.sum`."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray
from pydantic import ValidationError

from unpooled.exact.fixed import LIMB_BITS, Fixed, limb_range
from unpooled.exact.turns import in_one_round, in_turns
from unpooled.protocol.errors import AccessError, MismatchError
from unpooled.protocol.messages import Model, Signed
from unpooled.security.identity import Credentials
from unpooled.security.masks import Masks
from unpooled.transport.collectives import Array, BlockingGroup

_LIMB_SPAN = 160  # a double's fourth power lies within this many limbs of 1
_VALUES_AT_ONCE = 1 << 20


class Pool:
    """A pool of one, for data that a single party holds whole."""

    def sum(self, integers: Array) -> Array:
        """The sum over the parties of int64 or unsigned integers. It must fit their type."""
        return integers

    def together(self, *works: Callable[[], Any]) -> list[Any]:
        """Each one's result, in no more rounds than the longest takes. None may depend on another."""
        return [work() for work in works]

    def sum_wrapping(self, words: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """The sum modulo 2 ** 64, with no hint of how often it wrapped."""
        return words

    def any(self, flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Whether any party raises each flag, but not how many do."""
        noise = np.frombuffer(os.urandom(8 * flags.size), np.uint64).reshape(flags.shape)
        return np.asarray(self.sum_wrapping(noise * flags) != 0)

    def span(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """For each range of limbs, the one that covers every party's."""
        used = np.zeros((len(ranges), 2 * _LIMB_SPAN), np.bool_)
        for row, (low, high) in zip(used, ranges, strict=True):
            row[low + _LIMB_SPAN : high + _LIMB_SPAN] = True
        pooled = [np.flatnonzero(row) - _LIMB_SPAN for row in self.any(used)]
        return [(int(limbs[0]), int(limbs[-1]) + 1) if len(limbs) else (0, 0) for limbs in pooled]

    def sum_exact(
        self, integers: Array, numbers: Sequence[Fixed], spans: Sequence[tuple[int, int]]
    ) -> tuple[Array, list[Fixed]]:
        """Sum counts, and fixed-point numbers within agreed spans of limbs, in one round."""
        return integers, list(numbers)

    def sum_array(self, values: Array) -> Array:
        """Integers wrap at their width. Floats are added exactly and rounded once."""
        flat = values.reshape(-1).view(values.real.dtype)
        total = np.empty_like(flat)
        for start in range(0, max(len(flat), 1), _VALUES_AT_ONCE):
            piece = slice(start, start + _VALUES_AT_ONCE)
            with np.errstate(over="ignore"):
                if flat.dtype.kind == "f":
                    total[piece] = self._sum_floats(flat[piece].astype(float))
                elif flat.itemsize < 8:
                    total[piece] = self.sum(flat[piece].astype(np.int64))
                else:
                    total[piece] = self.sum_wrapping(flat[piece].view(np.uint64))
        return total.view(values.dtype).reshape(values.shape)

    def _sum_floats(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        finite = np.isfinite(values)
        plain = np.where(finite, values, 0)
        span, (_, unusual) = self.span([limb_range(plain), (0, int(not finite.all()))])
        # NaN counts as both infinities, which is also what their sum is.
        signs = np.array([~(values < np.inf), ~(values > -np.inf)]) if unusual else np.zeros((2, 0), np.bool_)
        (up, down), (total,) = self.sum_exact(signs, [Fixed.of(plain, *span)], [span])
        return with_infinities(total.rounded(), up, down) if unusual else total.rounded()


def with_infinities(total: NDArray[np.float64], up: Array, down: Array) -> NDArray[np.float64]:
    """A sum, given that of its finite terms and the counts of +inf and -inf."""
    return np.where(up > 0, np.where(down > 0, np.nan, np.inf), np.where(down > 0, -np.inf, total))


class Offer(Model):
    """A rank's fresh public key, and what it believes the key is for."""

    rank: int
    world_size: int
    purpose: bytes
    key: bytes
    party: str | None
    note: str


class MaskedPool(Pool):
    """Agrees on fresh keys in one round, which also carries a public note from each party."""

    def __init__(
        self,
        group: BlockingGroup,
        purpose: str,
        credentials: Credentials | None,
        party: str | None = None,
        note: str = "",
    ) -> None:
        self.group = group
        own = X25519PrivateKey.generate()
        offer = Offer(
            rank=group.rank,
            world_size=group.world_size,
            purpose=hashlib.sha256(purpose.encode()).digest(),
            key=own.public_key().public_bytes_raw(),
            party=credentials.member.name if credentials else party,
            note=note,
        )
        text = offer.model_dump_json()
        sent = (credentials.sign(text) if credentials else Signed(text=text)).model_dump_json().encode()
        received = group.allgather(sent)
        self.offers = [
            offer if rank == group.rank else _verified(raw, rank, offer, credentials, party is None)
            for rank, raw in enumerate(received)
        ]
        if credentials and len({offer.party for offer in self.offers}) < len(self.offers):
            raise AccessError("one party was given two ranks")
        self.transcript = hashlib.sha256(b"\n".join(received)).digest()
        self._own = own
        self._check_key: bytes | None = None

    @property
    def check_key(self) -> bytes:
        """It checks every sum. Agreeing on one takes a round, which the key of an earlier pool saves."""
        self._check_key = self._check_key or self._ready().check_key
        return self._check_key

    @check_key.setter
    def check_key(self, key: bytes) -> None:
        self._check_key = key

    @cached_property
    def _masks(self) -> Masks:
        return Masks(self.group.rank, self._own, [offer.key for offer in self.offers], self.transcript)

    def sum(self, integers: Array) -> Array:
        assert integers.dtype.kind == "u" or integers.dtype == np.int64
        return np.reshape(in_one_round(self._sums, [integers.ravel()])[0], integers.shape)

    def _sums(self, parts: list[Array]) -> list[Array]:
        key = self.check_key if any(part.size for part in parts) else bytes(32)
        sent = [self._masks.hide(part, key) for part in parts]
        words, start, sums = self.group.allreduce(np.concatenate(sent) if sent[1:] else sent[0]), 0, []
        for part, own in zip(parts, sent, strict=True):
            sums.append(self._masks.reveal(words[start : (start := start + len(own))], part, key))
        return sums

    def together(self, *works: Callable[[], Any]) -> list[Any]:
        return in_turns(works, [self._shares, self._sums])

    def sum_wrapping(self, words: NDArray[np.uint64]) -> NDArray[np.uint64]:
        limbs = np.zeros((3, words.size), np.int64)  # the third takes the second's random carries away
        limbs[:2] = words.ravel().view("<u4").reshape(-1, 2).T
        low, high = self.sum(Fixed(limbs, 0).blurred().limbs[:2]).view(np.uint64)
        return np.asarray(low + (high << LIMB_BITS)).reshape(words.shape)

    def sum_exact(
        self, integers: Array, numbers: Sequence[Fixed], spans: Sequence[tuple[int, int]]
    ) -> tuple[Array, list[Fixed]]:
        parts = [
            integers,
            *(part.within(*span).blurred().limbs for part, span in zip(numbers, spans, strict=True)),
        ]
        flat = self.sum(np.concatenate([part.reshape(-1) for part in parts], dtype=np.int64))
        pieces = np.split(flat, np.cumsum([part.size for part in parts[:-1]], dtype=np.int64))
        counts, *limbs = (piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True))
        return counts, [Fixed(part, low) for part, (low, _) in zip(limbs, spans, strict=True)]

    def sum_array(self, values: Array) -> Array:
        # Masked words carry no dtype or shape for the tracker to compare.
        forms = self.group.allgather(f"{values.dtype} of shape {values.shape}".encode())
        if len(set(forms)) > 1:
            sent = ", ".join(f"rank {rank} has {form.decode()}" for rank, form in enumerate(forms))
            raise MismatchError(f"the ranks disagree on a masked sum: {sent}")
        return super().sum_array(values)

    def tags(self, items: Iterable[bytes]) -> NDArray[np.uint64]:
        """For each item, two 64-bit hashes that the parties agree on and nobody else can compute."""
        return np.frombuffer(b"".join(map(self._ready().tag, items)), "<u8").reshape(-1, 2)

    def share(self, data: bytes) -> list[bytes]:
        """Every party's bytes, which the tracker cannot read."""
        return list(in_one_round(self._shares, [data])[0])

    def _shares(self, parts: list[bytes]) -> list[list[bytes]]:
        masks, found = self._ready(), [list[bytes]() for _ in parts]
        sent = masks.seal(b"".join(len(part).to_bytes(8) + part for part in parts))
        for rank, sealed in enumerate(self.group.allgather(sent)):
            theirs = io.BytesIO(masks.unseal(rank, sealed))
            for each in found:
                each.append(theirs.read(int.from_bytes(theirs.read(8))))
        return found

    def _ready(self) -> Masks:
        if not self._masks.shared:
            self.sum(np.zeros(0, np.uint64))
        return self._masks


def _verified(raw: bytes, rank: int, own: Offer, credentials: Credentials | None, ranked: bool) -> Offer:
    """A collective has the ranks of the certificates. An analysis goes by name."""
    try:
        signed = Signed.model_validate_json(raw)
        offer = Offer.model_validate_json(signed.text)
    except ValidationError:
        raise MismatchError(f"rank {rank} sent no key where a masked sum needs one") from None
    if credentials:
        author = credentials.trust.author(signed, f"rank {rank}'s key")
        if (author.role, author.name) != ("party", offer.party) or (ranked and author.rank != rank):
            raise AccessError(f"rank {rank}'s key is signed by {author}, who does not hold that rank")
    if (offer.rank, offer.world_size) != (rank, own.world_size):
        raise AccessError(f"rank {rank}'s key was made for another roster")
    if offer.purpose != own.purpose:
        raise AccessError(f"rank {rank}'s key is for another request: the parties were not asked the same")
    return offer
