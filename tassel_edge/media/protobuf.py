"""A reader for the Protocol Buffers wire format, which addresses fields by number."""

import struct

_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 0, 1, 2, 5
_FLOAT_FORMATS = {_FIXED_64: struct.Struct("<d"), _FIXED_32: struct.Struct("<f")}
_MAX_FIELD_COUNT = 1000  # per message, excluding nested messages

_Value = int | float | bytes


class ProtobufError(ValueError):
    """A message is malformed, or a field has an unexpected wire type."""


class Message:
    """One message. A nested message is parsed on access, and a repeated field has its last value.

    The constructor and the methods raise `ProtobufError`.

    Args:
        data: The serialized message.
    """

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, _Value] = {}
        offset = 0
        for _ in range(_MAX_FIELD_COUNT):
            if offset == len(data):
                return
            key, offset = _read_varint(data, offset)
            if key == 0:  # zero padding: field numbers start at 1
                return
            self._fields[key >> 3], offset = _read_value(data, offset, wire_type=key & 7)
        raise ProtobufError(f"the message has {_MAX_FIELD_COUNT:,} or more fields")

    def get_message(self, *numbers: int) -> "Message | None":
        """Return the nested message at the path of field `numbers`, or None if it is absent."""
        message = self
        for number in numbers:
            if number not in message._fields:
                return None
            message = Message(message._get_bytes(number))
        return message

    def get_number(self, number: int) -> float:
        """Return a signed integer, enum or floating-point field. Encoders omit the value 0."""
        value = self._fields.get(number, 0)
        if isinstance(value, bytes):
            raise ProtobufError(f"field {number} is not a number")
        return value

    def get_string(self, number: int) -> str:
        """Return a string field. Encoders omit the empty string."""
        return self._get_bytes(number).decode(errors="replace")

    def _get_bytes(self, number: int) -> bytes:
        value = self._fields.get(number, b"")
        if not isinstance(value, bytes):
            raise ProtobufError(f"field {number} is not length-delimited")
        return value


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the unsigned varint at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ProtobufError(f"the varint at offset {offset} is unterminated")


def _read_value(data: bytes, offset: int, wire_type: int) -> tuple[_Value, int]:
    """Return the field value at `offset`, and the offset after it."""
    if wire_type == _VARINT:
        value, offset = _read_varint(data, offset)
        return (value + 2**63) % 2**64 - 2**63, offset  # two's complement
    float_format = _FLOAT_FORMATS.get(wire_type)
    if float_format:
        size = float_format.size
    elif wire_type == _LENGTH_DELIMITED:
        size, offset = _read_varint(data, offset)
    else:
        raise ProtobufError(f"wire type {wire_type} is unsupported")
    payload = data[offset : offset + size]
    if len(payload) < size:
        raise ProtobufError(f"the field at offset {offset} is truncated")
    return float_format.unpack(payload)[0] if float_format else payload, offset + size
