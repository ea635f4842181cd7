"""Messages between slidegrade and the QuPath process: two lengths, JSON fields, then a binary payload."""

import json
import struct
from collections.abc import Callable, Mapping
from typing import IO, Any

Fields = dict[str, Any]
Operations = Mapping[str, Callable[..., tuple[Fields, bytes]]]  # by name

_LENGTHS = struct.Struct(">II")


def send_message(stream: IO[bytes], fields: Fields, payload: bytes = b"") -> None:
    """Write one message to `stream` and flush it."""
    text = json.dumps(fields).encode()
    stream.write(_LENGTHS.pack(len(text), len(payload)) + text)
    stream.write(payload)
    stream.flush()


def receive_message(stream: IO[bytes]) -> tuple[Fields, bytes]:
    """Read one message from `stream`. Raises EOFError if the peer has closed it."""
    text_bytes, payload_bytes = _LENGTHS.unpack(_read_exactly(stream, _LENGTHS.size))
    return json.loads(_read_exactly(stream, text_bytes)), _read_exactly(stream, payload_bytes)


def _read_exactly(stream: IO[bytes], byte_count: int) -> bytes:
    if len(data := stream.read(byte_count)) < byte_count:
        raise EOFError
    return data
