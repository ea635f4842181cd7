"""Reads and replaces files that QuPath, which takes no lock, may write at any time."""

import glob
from collections.abc import Callable
from pathlib import Path

from grading.errors import FailedError
from grading.files.atomic import open_atomic_writer, remove_temporary_files

FileSignature = tuple[int, int, int, int] | None


def build_conflict_error(path: Path) -> FailedError:
    """Return the error for a concurrent write to `path`."""
    return FailedError(f"{path} was saved by another program during the update. Run this again.")


def get_file_signature(path: Path) -> FileSignature:
    """Return the size, mtime, ctime and inode of `path`, or None if it does not exist."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def read_limited(path: Path, limit_bytes: int) -> bytes:
    """Return the content of `path`. Raises FailedError if it is larger than `limit_bytes`."""
    if (size := path.stat().st_size) > limit_bytes:
        raise FailedError(f"{path} has {size:,} bytes, which exceeds the limit of {limit_bytes:,}")
    return path.read_bytes()


def replace_if_unchanged(path: Path, content: bytes, is_unchanged: Callable[[], bool]) -> None:
    """Replace `path` atomically, or raise FailedError if `is_unchanged` returns False. Call with the lock held.

    The check runs immediately before the rename, which minimises the window for a race with QuPath.
    """

    def require_unchanged() -> None:
        if not is_unchanged():
            raise build_conflict_error(path)

    remove_temporary_files(path.parent, glob.escape(path.name))
    with open_atomic_writer(path, before_replace=require_unchanged) as file:
        file.write(content)
