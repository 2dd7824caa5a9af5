"""Protobuf's encoding of flat messages, without copying their payloads as its library would."""

from functools import lru_cache

from unpooled.protocol.errors import UsageError

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_FIELDS = 64


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value)


@lru_cache(256)
def prefix(field: int, size: int) -> bytes:
    """What goes before `size` bytes to make them a field."""
    return _varint(field << 3 | _SIZED) + _varint(size)


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := message[at]) > 127:
        if shift == 63:
            raise IndexError
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1


def parse(message: memoryview, cut_short: bool = False) -> tuple[dict[int, int], dict[int, memoryview]]:
    """The integer fields and the bytes fields, by number. Of a message `cut_short`, the whole ones."""
    numbers: dict[int, int] = {}
    buffers: dict[int, memoryview] = {}
    at = 0
    try:
        for _ in range(_MAX_FIELDS):
            if at == len(message):
                return numbers, buffers
            tag, at = _read_varint(message, at)
            kind = tag & 7
            value, at = (_FIXED_BYTES[kind], at) if kind in _FIXED_BYTES else _read_varint(message, at)
            if kind == _VARINT:
                numbers[tag >> 3] = value
            elif (kind == _SIZED or kind in _FIXED_BYTES) and at + value <= len(message):
                buffers[tag >> 3] = message[at : at + value]
                at += value
            else:
                break
    except IndexError:
        pass
    if cut_short:
        return numbers, buffers
    raise UsageError("a message is not valid protobuf")
