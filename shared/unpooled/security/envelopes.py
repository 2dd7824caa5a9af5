"""A party's part of an answer, signed by that party and sealed to the analyst. No I/O here."""

import hashlib
import os
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import cast

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import Field

from unpooled.protocol.errors import AccessError
from unpooled.protocol.messages import MAX_RANKS, Model, Signed
from unpooled.security.identity import Credentials, Trust

_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES, _BLOCK_BYTES = 32, 12, 16, 16
_HEAD_BYTES = _KEY_BYTES + _NONCE_BYTES
_ALTERED = "the answer was altered, swapped or cut short on its way from the parties"


class Statement(Model):
    """What a party signs: that with these parties, it gave this reply to this question."""

    question: bytes  # a digest, as is the reply
    parties: list[str]
    rank: int
    reply: bytes
    data: dict[str, str] = Field(default_factory=dict)  # in a study, the version of each of its datasets


class SignedAnswer(Model):
    """All that a third person needs to check an answer."""

    question: str
    parties: list[str]
    statements: list[Signed]
    replies: list[bytes]  # one, or each party's


def digest(*parts: bytes | memoryview) -> bytes:
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return total.digest()


def _shared_key(own: X25519PrivateKey, other: bytes) -> algorithms.AES:
    secret = own.exchange(X25519PublicKey.from_public_bytes(other))
    return algorithms.AES(HKDF(SHA256(), 32, None, b"unpooled answer 1").derive(secret))


@lru_cache(64)
def _sender(recipient: bytes) -> tuple[bytes, algorithms.AES]:
    """A public key and the shared one. They are kept, since agreeing costs as much as a small request."""
    own = X25519PrivateKey.generate()
    return own.public_key().public_bytes_raw(), _shared_key(own, recipient)


class Recipient:
    """An analyst's key for the answers of one connection."""

    def __init__(self) -> None:
        own = X25519PrivateKey.generate()
        self.public_key = own.public_key().public_bytes_raw()
        self._key_with = lru_cache(MAX_RANKS)(partial(_shared_key, own))

    def unseal(self, sealed: memoryview) -> tuple[Signed, memoryview]:
        mode = modes.GCM(bytes(sealed[_KEY_BYTES:_HEAD_BYTES]), bytes(sealed[-_TAG_BYTES:]))
        decryptor = Cipher(self._key_with(bytes(sealed[:_KEY_BYTES])), mode).decryptor()
        plain = np.empty(len(sealed) + _BLOCK_BYTES, np.uint8).data
        plain = plain[: decryptor.update_into(sealed[_HEAD_BYTES:-_TAG_BYTES], plain)]
        decryptor.finalize()
        end = 8 + int.from_bytes(plain[:8])
        return Signed.model_validate_json(bytes(plain[8:end])), plain[end:]


def seal(
    statement: Statement, reply: Sequence[memoryview], recipient: bytes, credentials: Credentials | None
) -> memoryview:
    """`reply` is empty if rank 0 sends the same one."""
    text = statement.model_dump_json()
    signed = (credentials.sign(text) if credentials else Signed(text=text)).model_dump_json().encode()
    signed += b" " * (-len(signed) % 8)
    parts = [memoryview(len(signed).to_bytes(8) + signed), *reply]
    (public_key, key), nonce = _sender(recipient), os.urandom(_NONCE_BYTES)
    sealed = np.empty(_HEAD_BYTES + sum(map(len, parts)) + _TAG_BYTES, np.uint8).data
    sealed[:_HEAD_BYTES], at = public_key + nonce, _HEAD_BYTES
    encryptor = Cipher(key, modes.GCM(nonce)).encryptor()
    for part in parts:
        at += encryptor.update_into(part, sealed[at:])
    encryptor.finalize()
    sealed[at:] = encryptor.tag
    return sealed


def open_answer(
    envelopes: Sequence[memoryview], own: Recipient, question: str, credentials: Credentials | None
) -> SignedAnswer:
    """Once every party that took part has vouched for it. Its replies are not copied."""
    try:
        opened = [own.unseal(sealed) for sealed in envelopes]
        parties = Statement.model_validate_json(opened[0][0].text).parties
        answer = SignedAnswer.model_construct(
            question=question,
            parties=parties,
            statements=[signed for signed, _ in opened],
            replies=[cast(bytes, reply) for _, reply in opened if len(reply)],
        )
        check_answer(answer, credentials.trust if credentials else None)
    except InvalidTag, ValueError, IndexError:
        raise AccessError(_ALTERED) from None
    return answer


def check_answer(answer: SignedAnswer, trust: Trust | None, at: datetime | None = None) -> None:
    """`at` is when a stored answer was given."""
    parties, asked, replies = answer.parties, digest(answer.question.encode()), answer.replies
    if len(answer.statements) != len({*parties}) or len(replies) not in (1, len(parties)) or not parties:
        raise AccessError(_ALTERED)
    statements = [Statement.model_validate_json(signed.text) for signed in answer.statements]
    for rank, (statement, signed) in enumerate(zip(statements, answer.statements, strict=True)):
        if (statement.question, statement.parties, statement.rank) != (asked, parties, rank):
            raise AccessError(_ALTERED)
        if rank >= len(replies) and statement.reply != statements[0].reply:
            raise AccessError(f"{parties[rank]} vouches for another answer than {parties[0]} sent")
        if trust:
            author = trust.author(signed, f"the answer of {parties[rank]}", at)
            if (author.role, author.name) != ("party", parties[rank]):
                raise AccessError(f"the answer of {parties[rank]} is signed by {author}")
        # Without certificates, whoever could alter a sealed reply could write its digest too.
        if (trust or at) and rank < len(replies) and digest(replies[rank]) != statement.reply:
            raise AccessError(_ALTERED)
