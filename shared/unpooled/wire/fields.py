"""Protobuf's encoding of flat messages, without copying their payloads as its library would."""

from collections.abc import Iterator

from unpooled.errors import UsageError

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_FIELDS = 64


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value)


def prefix(field: int, size: int) -> bytes:
    """What goes before `size` bytes to make them a field."""
    return _varint(field << 3 | _SIZED) + _varint(size)


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(message[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise UsageError("a message is not valid protobuf")


def scan(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number and value."""
    at = 0
    for _ in range(_MOST_FIELDS):
        if at == len(message):
            return
        tag, at = _read_varint(message, at)
        kind = tag & 7
        value, at = (_FIXED_BYTES[kind], at) if kind in _FIXED_BYTES else _read_varint(message, at)
        if kind == _VARINT:
            yield tag >> 3, value
        elif (kind == _SIZED or kind in _FIXED_BYTES) and at + value <= len(message):
            yield tag >> 3, message[at : at + value]
            at += value
        else:
            break
    raise UsageError("a message is not valid protobuf")


def parse(message: memoryview) -> tuple[dict[int, int], dict[int, memoryview]]:
    """The integer fields and the bytes fields, by number."""
    numbers, buffers = {}, {}
    for field, value in scan(message):
        if isinstance(value, int):
            numbers[field] = value
        else:
            buffers[field] = value
    return numbers, buffers
