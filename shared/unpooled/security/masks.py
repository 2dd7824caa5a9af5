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

from unpooled.protocol.errors import AccessError
from unpooled.security.fingerprints import FINGERPRINT_WORDS, Words, adds_up, fingerprint

Streams = dict[bytes, CipherContext]  # by key, since setting one up outweighs a small round
_SEALED_KEY_WORDS = 6
_ZEROS = memoryview(bytes(1 << 17))
_TAMPERED = "the parties' messages do not match: a key or a sum was altered, swapped or replayed on the way"


def _derive(secret: bytes, transcript: bytes, keys: int) -> list[bytes]:
    material = HKDF(SHA256(), 32 * keys, transcript, b"unpooled masks 1").derive(secret)
    return [material[at : at + 32] for at in range(0, len(material), 32)]


def _words_in(part: NDArray[Any]) -> int:
    return (part.nbytes + 7) // 8


def _apply(key: bytes, round_number: int, words: Words, subtract: bool, kept: Streams | None = None) -> None:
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
        self._rank, self._transcript = rank, transcript
        self._hidden = self._revealed = 0  # parts are revealed in the order in which they were hidden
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

    @property
    def check_key(self) -> bytes:
        """For fingerprints, once the first round is over."""
        return self._shared[3]

    def hide(self, part: NDArray[Any], check_key: bytes) -> Words:
        """What to send in place of a flat array of int64 or unsigned integers, whose sum fits that type."""
        size = _words_in(part)
        checked = size + FINGERPRINT_WORDS
        words = np.zeros(checked + (0 if self._hidden else _SEALED_KEY_WORDS * len(self._pairs)), np.uint64)
        words.view(part.dtype)[: len(part)] = part
        words[size:checked] = fingerprint(check_key, part, self._rank, len(self._pairs) + 1)
        if self._rank == 0:
            if not self._hidden:
                sealed = (
                    AESGCM(key).encrypt(bytes(12), self._secret, None) for _, key in self._pairs.values()
                )
                words[checked:] = np.frombuffer(b"".join(sealed), np.uint64)
            key = (self._shared or _derive(self._secret, self._transcript, 1))[0]
            _apply(key, self._hidden, words[:checked], subtract=False, kept=self._streams)
        for other, (key, _) in self._pairs.items():
            _apply(key, self._hidden, words, other < self._rank, self._streams)
        self._hidden += 1
        return words

    def reveal(self, words: Words, part: NDArray[Any], check_key: bytes) -> NDArray[Any]:
        """The sum of `part` and its like, from the sum of what every rank sent."""
        size = _words_in(part)
        checked = size + FINGERPRINT_WORDS
        if not self.shared:
            if self._rank:
                sealed = words[checked:].reshape(-1, _SEALED_KEY_WORDS)[self._rank - 1]
                self._secret = _open(self._pairs[0][1], bytes(12), sealed.tobytes())
            self._shared = _derive(self._secret, self._transcript, 4)
        _apply(self._shared[0], self._revealed, words[:checked], subtract=True, kept=self._streams)
        self._revealed += 1
        total = words.view(part.dtype)[: len(part)]
        if not adds_up(check_key, total, words[size:checked], len(self._pairs) + 1):
            raise AccessError(_TAMPERED)
        return total

    def seal(self, data: bytes) -> bytes:
        """For the other ranks' eyes only. Every rank seals once before any unseals."""
        self._seals += 1
        return AESGCM(self._shared[1]).encrypt(self._nonce(self._rank), data, None)

    def unseal(self, rank: int, sealed: bytes) -> bytes:
        return _open(self._shared[1], self._nonce(rank), sealed)

    def _nonce(self, rank: int) -> bytes:
        return rank.to_bytes(4) + self._seals.to_bytes(8)

    def tag(self, data: bytes) -> bytes:
        """A 16-byte keyed hash that all ranks agree on."""
        return hashlib.blake2b(data, key=self._shared[2], digest_size=16).digest()


def _open(key: bytes, nonce: bytes, sealed: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(nonce, sealed, None)
    except InvalidTag:
        raise AccessError(_TAMPERED) from None
