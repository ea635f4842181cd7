"""Formats errors for users."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from grading.errors import FailedError, SlidegradeError

_log = logging.getLogger(__name__)


def format_error(error: Exception) -> str:
    """Return the message of an expected error, or the `repr` of an unexpected one."""
    if isinstance(error, SlidegradeError | OSError):
        return str(error)
    _log.debug("Unexpected error", exc_info=error)
    return f"Unexpected error (--verbose shows where): {error!r}"


@contextlib.contextmanager
def convert_os_errors(path: Path) -> Iterator[None]:
    """Convert an OSError into a FailedError that names the file, or else `path`."""
    try:
        yield
    except OSError as error:
        raise FailedError(f"{error.filename or path}: {error.strerror or error}") from error
