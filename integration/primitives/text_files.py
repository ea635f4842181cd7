"""Decodes the text files that users edit, with one error message for a wrong encoding."""

from collections.abc import Callable
from pathlib import Path

from grading.errors import UsageError


def decode_text(content: bytes, make_error: Callable[[str], Exception], encoding: str = "utf-8-sig") -> str:
    """Decode `content`, or raise `make_error(message)` with the line of the first invalid byte."""
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
    else:
        if (index := text.find("\0")) < 0:  # UTF-16 without a byte-order mark can be valid UTF-8
            return text
        line_number = text.count("\n", 0, index) + 1
    raise make_error(
        f'line {line_number}: this is not UTF-8 text. Save the file as UTF-8 ("CSV UTF-8" in Excel)'
    )


def read_text(path: Path, max_bytes: int = 2**20) -> str:
    """Read a UTF-8 file with an optional byte-order mark, and normalise its line endings to LF.

    Raises UsageError if the file is unreadable, larger than `max_bytes` or not UTF-8.
    """
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from error
    if len(content) > max_bytes:
        raise UsageError(f"{path} is over the limit of {max_bytes // 2**20} MiB")
    text = decode_text(content, lambda message: UsageError(f"{path}, {message}"))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
