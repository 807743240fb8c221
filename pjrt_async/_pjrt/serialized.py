"""The frame of a serialized executable: jaxlib's header, then whatever the back end wrote."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._errors import CompileError

# Fields of XLA:CPU's ExecutableAndOptionsProto, and of its CompilationResultProto.
_CODE, _OPTIONS = 1, 2
_THUNKS, _OBJECT_FILES = 6, 8


class Serialized(NamedTuple):
    header: bytes  # The shapes and shardings of the parameters and results.
    body: bytes  # A protobuf from XLA:CPU, a riegeli file from a GPU, and anything from a plugin.

    @classmethod
    def split(cls, data: bytes) -> Serialized:
        with _understood():
            size, start = _varint(data, 0)
        return cls(data[start : start + size], data[start + size :])

    def join(self) -> bytes:
        return _sized(self.header) + self.body

    def with_cpu_options(self, options: bytes) -> Serialized:
        """`options` is a CompileOptionsProto."""
        pairs = (_CODE, self._cpu_code()), (_OPTIONS, options)
        return self._replace(body=b"".join(bytes([n << 3 | 2]) + _sized(v) for n, v in pairs))

    def lacks_cpu_code(self) -> bool:
        """XLA:CPU leaves its machine code out when it serializes what was deserialized."""
        found = dict(fields(self._cpu_code()))
        calls_code = re.search(rb"\n\x06kernel|\n\x04sort", found.get(_THUNKS, b""))
        return bool(calls_code) and _OBJECT_FILES not in found

    def _cpu_code(self) -> bytes:
        with _understood():
            return dict(fields(self.body))[_CODE]


@contextlib.contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError):
        raise CompileError(
            "this version of jaxlib serializes executables in an unknown way"
        ) from None


def _sized(field: bytes) -> bytes:
    size, prefix = len(field), bytearray()
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size]) + field


def fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """A protobuf message's length-delimited fields, by number. jaxlib ships no schemas."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        if key & 7 not in (0, 2):
            raise ValueError("an unexpected kind of protobuf field")
        size, position = _varint(message, position)
        if key & 7 == 2:
            yield key >> 3, message[position : position + size]
            position += size


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and where it ends."""
    number = 0
    for count, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return number, position + count + 1
    raise ValueError("a truncated protobuf number")
