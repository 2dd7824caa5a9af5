"""Masks that cancel in a sum. No I/O here.

Each pair of ranks shares a key: the lower rank adds its stream and the higher one subtracts it, so
only the sum over all ranks means anything. Rank 0 also adds a stream under a key that it seals to
the others, so the sum means nothing to the tracker either.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from unpooled.errors import AccessError

Streams = dict[bytes, CipherContext]  # by key, since setting one up outweighs a small round
_SEALED_KEY_BYTES = 48
_CHECK_BYTES = 16
_ZEROS = memoryview(bytes(1 << 17))
_TAMPERED = "the parties' keys do not match: a key or a message was swapped or replayed on the way"


def _derive(secret: bytes, transcript: bytes, keys: int) -> list[bytes]:
    material = HKDF(SHA256(), 32 * keys, transcript, b"unpooled masks 1").derive(secret)
    return [material[at : at + 32] for at in range(0, len(material), 32)]


def _apply(
    key: bytes, round_number: int, words: NDArray[Any], subtract: bool, kept: Streams | None = None
) -> None:
    kept = {} if kept is None else kept
    if key not in kept:
        kept[key] = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    stream = kept[key]
    stream.reset_nonce((round_number << 64).to_bytes(16))
    step = len(_ZEROS) // words.itemsize
    for start in range(0, len(words), step):
        piece = words[start : start + step]
        mask = np.frombuffer(stream.update(_ZEROS[: piece.nbytes]), words.dtype)
        (np.subtract if subtract else np.add)(piece, mask, out=piece)


class Masks:
    """One rank's keys for one request. `transcript` binds them to the request and the roster."""

    def __init__(self, rank: int, own: X25519PrivateKey, keys: Sequence[bytes], transcript: bytes) -> None:
        self._rank, self._transcript, self._round = rank, transcript, 0
        try:
            self._pairs = {
                other: _derive(own.exchange(X25519PublicKey.from_public_bytes(key)), transcript, 2)
                for other, key in enumerate(keys)
                if other != rank
            }
        except ValueError:
            raise AccessError(_TAMPERED) from None
        self._secret = os.urandom(32)  # rank 0's becomes everyone's, in the first round
        self._shared: list[bytes] = []
        self._seals = 0
        self._streams: Streams = {}

    @property
    def shared(self) -> bool:
        """Whether the first round is over, so that `seal` and `tag` work."""
        return bool(self._shared)

    def _trailer_bytes(self) -> int:
        return _CHECK_BYTES + (0 if self.shared else _SEALED_KEY_BYTES * len(self._pairs))

    def hide(self, integers: NDArray[Any]) -> NDArray[Any]:
        """What to send in place of these integers. Sums wrap at their width, with or without masks."""
        trailer = bytes(self._trailer_bytes())
        if self._rank == 0 and not self.shared:
            sealed = [AESGCM(key).encrypt(bytes(12), self._secret, None) for _, key in self._pairs.values()]
            trailer = bytes(_CHECK_BYTES) + b"".join(sealed)
        word = np.dtype(f"u{integers.itemsize}")
        words = np.concatenate([integers.reshape(-1).view(word), np.frombuffer(trailer, word)])
        for other, (key, _) in self._pairs.items():
            _apply(key, self._round, words, other < self._rank, self._streams)
        if self._rank == 0:
            key = (self._shared or _derive(self._secret, self._transcript, 3))[0]
            checked = words[: integers.size + _CHECK_BYTES // word.itemsize]
            _apply(key, self._round, checked, subtract=False, kept=self._streams)
        return words

    def reveal(self, total: NDArray[Any]) -> NDArray[Any]:
        """The plain sum, flat and unsigned, from the sum of what every rank sent."""
        size = len(total) - self._trailer_bytes() // total.itemsize
        checked = total[: size + _CHECK_BYTES // total.itemsize]
        if not self.shared:
            if self._rank:
                sealed = total[len(checked) :].tobytes()[_SEALED_KEY_BYTES * (self._rank - 1) :]
                self._secret = _open(self._pairs[0][1], bytes(12), sealed[:_SEALED_KEY_BYTES])
            self._shared = _derive(self._secret, self._transcript, 3)
        _apply(self._shared[0], self._round, checked, subtract=True, kept=self._streams)
        self._round += 1
        if checked[size:].any():
            raise AccessError(_TAMPERED)
        return checked[:size]

    def seal(self, data: bytes) -> bytes:
        """For the other ranks' eyes only. Every rank seals once before any unseals."""
        self._seals += 1
        return AESGCM(self._shared[1]).encrypt(self._nonce(self._rank), data, None)

    def unseal(self, rank: int, sealed: bytes) -> bytes:
        return _open(self._shared[1], self._nonce(rank), sealed)

    def _nonce(self, rank: int) -> bytes:
        return rank.to_bytes(4) + self._seals.to_bytes(8)

    def tag(self, data: bytes) -> bytes:
        """A 64-byte keyed hash that all ranks agree on."""
        return hashlib.blake2b(data, key=self._shared[2]).digest()


def _open(key: bytes, nonce: bytes, sealed: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(nonce, sealed, None)
    except InvalidTag:
        raise AccessError(_TAMPERED) from None
