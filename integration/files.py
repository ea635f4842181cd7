"""File helpers for repositories: the fingerprint of a slide's files, and the check of an output path."""

import hashlib
import os
from pathlib import Path

from grading.files.permissions import is_read_only

_SAMPLE_COUNT = 128
_SAMPLE_BYTES = 32 * 1024


def find_nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, and otherwise its nearest existing ancestor."""
    return next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())


def is_writable_directory(path: Path) -> bool:
    """Return whether this user can create files in `path`, or create `path` if it does not exist."""
    try:
        ancestor = find_nearest_existing(path)
        return ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK) and not is_read_only(ancestor)
    except PermissionError:
        return False


def content_fingerprint(*paths: Path) -> str:
    """Return a hash of files' sizes and contents, which a copy or move keeps.

    Args:
        *paths: The files of one slide. A file above 4 MiB is hashed by 128 evenly spaced samples.
    """
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            if size <= _SAMPLE_COUNT * _SAMPLE_BYTES:
                digest.update(file.read())
                continue
            for index in range(_SAMPLE_COUNT):
                file.seek((size - _SAMPLE_BYTES) * index // (_SAMPLE_COUNT - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
