"""A lazy Protocol Buffers parser. The onnx library would load all the weights of a file into memory to parse it."""

from collections import defaultdict
from collections.abc import Iterator

from edgeinfer.checkpoint.files import OpenFile, make_damaged_file_error

_BUFFER_BYTES = 1 << 14
_MAX_STRING_BYTES = 1 << 12
_MAX_VARINT_BYTES = 10
_MAX_VARINT_COUNT = 2_000_000  # an export has a few thousand per layer
_WIRE_TYPE_VARINT = 0
_WIRE_TYPE_LENGTH_DELIMITED = 2
_FIXED_SIZE_BY_WIRE_TYPE = {1: 8, 5: 4}


class BufferedReader:
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._buffer = bytearray()
        self._buffer_offset = 0
        self._varint_count = 0

    def read(self, offset: int, byte_count: int) -> bytearray:
        """Returns fewer than `byte_count` bytes at the end of the file."""
        if offset < self._buffer_offset or offset + byte_count > self._buffer_offset + len(self._buffer):
            self._buffer = self._file.read(offset, min(_BUFFER_BYTES, self._file.size - offset))
            self._buffer_offset = offset
        start = offset - self._buffer_offset
        return self._buffer[start : start + byte_count]

    def read_varint(self, offset: int, stop: int) -> tuple[int, int]:
        """Returns the integer at `offset`, and the offset after it."""
        self._varint_count += 1
        if self._varint_count > _MAX_VARINT_COUNT:
            raise make_damaged_file_error(self._file.path, f"it has over {_MAX_VARINT_COUNT} integer fields")
        value = 0
        for index, byte in enumerate(self.read(offset, min(_MAX_VARINT_BYTES, stop - offset))):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, offset + index + 1
        raise self.make_parse_error(offset)

    def make_parse_error(self, offset: int) -> Exception:
        return make_damaged_file_error(self._file.path, f"it is truncated or is not ONNX, at byte {offset}")


class Message:
    """The fields in a byte range of the file, by field number. The last occurrence of a singular field applies."""

    def __init__(self, reader: BufferedReader, span: range) -> None:
        self._reader = reader
        # A varint is stored as its value, any other field as its byte range.
        self._fields: dict[int, list[int | range]] = defaultdict(list)
        offset = span.start
        while offset < span.stop:
            tag, offset = reader.read_varint(offset, span.stop)
            field_number, wire_type = divmod(tag, 8)
            if wire_type == _WIRE_TYPE_VARINT:
                value, offset = reader.read_varint(offset, span.stop)
                self._fields[field_number].append(value)
                continue
            if wire_type == _WIRE_TYPE_LENGTH_DELIMITED:
                size, offset = reader.read_varint(offset, span.stop)
            else:
                size = _FIXED_SIZE_BY_WIRE_TYPE.get(wire_type, -1)
            if not field_number or not 0 <= size <= span.stop - offset:
                raise reader.make_parse_error(offset)
            self._fields[field_number].append(range(offset, offset + size))
            offset += size

    def get_spans(self, field_number: int) -> list[range]:
        return [value for value in self._fields.get(field_number, ()) if isinstance(value, range)]

    def read_messages(self, field_number: int) -> Iterator["Message"]:
        return (Message(self._reader, span) for span in self.get_spans(field_number))

    def read_strings(self, field_number: int) -> list[str]:
        """Truncates long strings, since only names are needed."""
        spans = (span[:_MAX_STRING_BYTES] for span in self.get_spans(field_number))
        return [self._reader.read(span.start, len(span)).decode(errors="replace") for span in spans]

    def read_string(self, field_number: int) -> str:
        values = self.read_strings(field_number)
        return values[-1] if values else ""

    def read_integers(self, field_number: int) -> list[int]:
        """Reads a repeated field in either the packed or the unpacked encoding."""
        values = []
        for field in self._fields.get(field_number, ()):
            if isinstance(field, int):
                values.append(field)
                continue
            offset = field.start
            while offset < field.stop:
                value, offset = self._reader.read_varint(offset, field.stop)
                values.append(value)
        return values

    def read_integer(self, field_number: int) -> int:
        values = self.read_integers(field_number)
        return values[-1] if values else 0
