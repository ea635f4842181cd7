"""Atomic file replacement, lock files, and removal of the temporary files of killed processes."""

import contextlib
import ctypes
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from grading.errors import FailedError
from grading.files.acl import Acl
from grading.files.permissions import (
    Readers,
    copy_extended_attributes,
    create_directory,
    get_new_file_acl,
    is_read_only,
)

_TEMPORARY_SUFFIX = ".slidegrade-tmp"
_LOCK_TIMEOUT_S = 600

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # macOS's RENAME_SWAP has the same value


@contextlib.contextmanager
def open_atomic_writer(
    path: Path,
    *,
    readers: Readers | None = None,
    template: Path | None = None,
    before_replace: Callable[[], None] = lambda: None,
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path`, unless the block or `before_replace` raises.

    The file keeps the owner, mode, ACL and extended attributes of `template`, by default `path`, restricted to
    `readers`. Without `readers`, a new file is no more readable than its directory.
    """
    path = path.resolve()
    require_writable(path)
    template = template or path
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_TEMPORARY_SUFFIX}")
    try:
        if template.exists():
            acl = Acl.read(template)
        else:
            temporary_path.touch(exist_ok=False)  # probes the permissions that the umask and default ACL give
            acl = get_new_file_acl(Acl.read(temporary_path), path.parent)
            temporary_path.unlink()
            readers = readers or Readers.from_directory(path.parent)
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        copy_extended_attributes(template, temporary_path)
        (readers.restrict(acl, path) if readers else acl).write(temporary_path)
        before_replace()
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, readers: Readers | None = None) -> None:
    """Replace the content of `path` atomically. See `open_atomic_writer` for `readers`."""
    with open_atomic_writer(path, readers=readers) as file:
        file.write(content)


def copy_atomically(source: Path, destination: Path, readers: Readers | None = None) -> None:
    """Replace `destination` with a copy of `source` that has its permissions, restricted to `readers`."""
    with (
        source.open("rb") as content,
        open_atomic_writer(destination, readers=readers, template=source) as file,
    ):
        shutil.copyfileobj(content, file)


def require_writable(path: Path) -> None:
    """Raise PermissionError for a read-only file, whose mode would not stop a rename or an unlink."""
    if is_read_only(path):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))


@contextlib.contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Hold the inter-process lock file `path`, and remove it on exit. Process termination releases the lock."""
    from filelock import FileLock, Timeout

    create_directory(path.parent)
    try:
        with FileLock(path, timeout=_LOCK_TIMEOUT_S, mode=0o666):
            try:
                yield
            finally:
                # Waiting processes then create a new file. Windows forbids this, and unlinks on release.
                with contextlib.suppress(PermissionError):
                    path.unlink(missing_ok=True)
    except Timeout as error:
        raise FailedError(f"Timed out after {_LOCK_TIMEOUT_S} s waiting for the lock file {path}") from error


def find_temporary_files(directory: Path, name_pattern: str = "*") -> list[Path]:
    """Return the temporary files of `open_atomic_writer` for the names that match the glob `name_pattern`."""
    return list(directory.glob(f".{name_pattern}.*{_TEMPORARY_SUFFIX}"))


def remove_temporary_files(directory: Path, name_pattern: str = "*") -> None:
    """Remove the files of `find_temporary_files`. The caller must hold the lock that protects their targets."""
    for path in find_temporary_files(directory, name_pattern):
        path.unlink(missing_ok=True)


def remove_empty_directories(*directories: Path) -> None:
    """Remove `directories` in order, and stop at the first that is not empty."""
    with contextlib.suppress(OSError):
        for directory in directories:
            with contextlib.suppress(FileNotFoundError):
                directory.rmdir()


def exchange_directories(first: Path, second: Path) -> None:
    """Exchange `first` and `second`, atomically on Linux and macOS.

    On other systems and on NFS, an interruption may leave `second` under the name `FIRST.swap`.
    """
    paths = os.fsencode(first), os.fsencode(second)
    libc = None if sys.platform == "win32" else ctypes.CDLL(None)
    if rename := getattr(libc, "renameat2", None):
        if rename(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE) == 0:
            return
    elif (rename := getattr(libc, "renamex_np", None)) and rename(*paths, _RENAME_EXCHANGE) == 0:
        return
    temporary_path = second.rename(first.with_name(f"{first.name}.swap"))
    first.rename(second)
    temporary_path.rename(first)
