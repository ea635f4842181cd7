"""A disk cache of tiles and features, so that an interrupted or repeated run reuses earlier work."""

import hashlib
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from grading.errors import FailedError
from grading.files.permissions import WRITER_ONLY, restrict_permissions
from grading.files.user_paths import expand_path

FORMAT_VERSION = 1
_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_SUFFIX = ".entry"


def compute_cache_key(*parts: object) -> str:
    """Return a cache key from the `repr` of `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class TrainingCache:
    """Each entry is a directory that is created atomically, and removed after 30 days without use."""

    def __init__(self, directory: str | Path | None) -> None:
        root = expand_path(directory) if directory else user_cache_path("slidegrade")
        self._directory = root / f"training-v{FORMAT_VERSION}"
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not restrict_permissions(self._directory, WRITER_ONLY):  # tiles are patient data
                raise PermissionError("it belongs to another user")
            for entry in self._directory.glob(f"*{_SUFFIX}"):
                if entry.stat().st_mtime < time.time() - _MAX_UNUSED_SECONDS:
                    shutil.rmtree(entry)
        except OSError as error:
            raise self._build_error(error) from error

    def get_or_create(self, key: str, write_entry: Callable[[Path], None]) -> Path:
        """Return the directory of `key`. If it is missing, `write_entry` fills a new one."""
        entry = self._directory / f"{key}{_SUFFIX}"
        staging_directory = self._directory / f"draft-{uuid.uuid4().hex}{_SUFFIX}"
        try:
            if not entry.is_dir():
                staging_directory.mkdir()
                write_entry(staging_directory)
                staging_directory.rename(entry)
            entry.touch()
        except OSError as error:
            if not entry.is_dir():  # otherwise a concurrent run created it
                raise self._build_error(error) from error
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        return entry

    def _build_error(self, error: OSError) -> FailedError:
        return FailedError(
            f"The cache in {self._directory} cannot be used: {error}. Choose a directory with --cache."
        )
