"""The ownership check: an output file is replaced or removed only while it is exactly as slidegrade wrote it."""

import contextlib
import glob
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from grading.errors import UsageError
from grading.files.atomic import hold_lock, remove_temporary_files, write_atomically
from grading.files.permissions import Readers, is_read_only

_Checksums = dict[str, list[str]]  # by file name: the SHA-256 of the last write, and of the file before it
_CHECKSUMS = TypeAdapter(_Checksums)


@dataclass(frozen=True)
class OutputFiles:
    """Files of one directory whose checksums are recorded in the hidden file `.GROUP.slidegrade`.

    A file is protected if it differs from its checksum, is read-only or is a link. For a file without a
    checksum, such as one of format version 1, `is_unedited` decides from the file itself.
    """

    directory: Path
    group: str
    is_unedited: Callable[[Path], bool]

    def find_protected(self, names: Iterable[str]) -> list[Path]:
        """Return the paths of the `names` that must not be replaced or removed."""
        checksums = self._read_checksums()
        return [self.directory / name for name in names if self._is_protected(name, checksums)]

    def has_checksum(self, name: str) -> bool:
        return name in self._read_checksums()

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Raise UsageError if any of `names` is protected."""
        for path in self.find_protected(names):
            cause = "is read-only" if is_read_only(path) else "was edited, or was not written by slidegrade"
            raise UsageError(
                f"{path} {'is a symbolic link' if path.is_symlink() else cause}, so it is not replaced. "
                "Move it, or choose another output path."
            )

    def write(
        self, contents: Mapping[str, bytes], readers: Readers | None = None, *, rename_protected: bool = False
    ) -> list[Path]:
        """Write `contents` in order. A protected file raises UsageError before anything is written.

        With `rename_protected` it is renamed instead, and the new paths of such files are returned.
        """
        with self._hold_lock(contents):
            if not rename_protected:
                self.require_replaceable(contents)
            renamed = [rename_to_unused(path, "edited") for path in self.find_protected(contents)]
            # Record the old and new checksums first, so that either content is recognised after a crash.
            checksums = self._read_checksums()
            for name, content in contents.items():
                current = [compute_sha256(path)] if (path := self.directory / name).exists() else []
                checksums[name] = [hashlib.sha256(content).hexdigest(), *current]
            self._write_checksums(checksums)
            for name, content in contents.items():
                write_atomically(self.directory / name, content, readers)
        return renamed

    def record_checksums(self, names: Iterable[str]) -> None:
        """Record checksums for the `names` that have none, before the files that `is_unedited` consults change."""
        existing = [name for name in names if (self.directory / name).is_file()]
        if not existing or self._read_checksums().keys() >= set(existing):
            return
        with self._hold_lock(existing):
            checksums = self._read_checksums()
            for name in set(existing) - set(checksums):
                path = self.directory / name
                checksums[name] = [compute_sha256(path)] if self._run_check(self.is_unedited, path) else []
            self._write_checksums(checksums)

    def remove_files(self, names: Iterable[str]) -> list[Path]:
        """Remove `names` in order, with temporary and lock files. Return the protected paths, which are kept."""
        paths = [self.directory / name for name in names]
        if not any(path.exists() for path in (*paths, *[self._checksum_path] * bool(paths), self._lock_path)):
            return []
        with self._hold_lock(path.name for path in paths):
            protected = self.find_protected(path.name for path in paths)
            for path in paths:
                if path not in protected:
                    path.unlink(missing_ok=True)
            checksums = self._read_checksums()
            kept = {name: value for name, value in checksums.items() if (self.directory / name).exists()}
            if kept != checksums:
                self._write_checksums(kept)
        return protected

    @property
    def _checksum_path(self) -> Path:
        return self.directory / f".{self.group}.slidegrade"

    @property
    def _lock_path(self) -> Path:
        return self.directory / f".{self.group}.slidegrade-lock"

    @contextlib.contextmanager
    def _hold_lock(self, names: Iterable[str]) -> Iterator[None]:
        with hold_lock(self._lock_path):
            for name in {*names, *self._read_checksums(), self._checksum_path.name}:
                remove_temporary_files(self.directory, glob.escape(name))
            yield

    def _is_protected(self, name: str, checksums: _Checksums) -> bool:
        path = self.directory / name
        if path.is_symlink() or is_read_only(path):
            return True
        check = (
            (lambda path: compute_sha256(path) in checksums[name]) if name in checksums else self.is_unedited
        )
        return path.exists() and not self._run_check(check, path)

    @staticmethod
    def _run_check(check: Callable[[Path], bool], path: Path) -> bool:
        """Return `check(path)`, or False if the file cannot be read or parsed."""
        try:
            return check(path)
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return False

    def _read_checksums(self) -> _Checksums:
        try:
            return _CHECKSUMS.validate_python(json.loads(self._checksum_path.read_bytes()))
        except (OSError, ValueError):
            return {}

    def _write_checksums(self, checksums: _Checksums) -> None:
        if is_read_only(self._checksum_path):  # after `chmod -R a-w`, which was meant for the outputs
            self._checksum_path.unlink()
        if checksums:
            write_atomically(self._checksum_path, json.dumps(checksums, indent=1).encode())
        else:
            self._checksum_path.unlink(missing_ok=True)


def generate_variants(path: Path, infix: str) -> Iterator[Path]:
    """Yield `STEM.INFIX.SUFFIX`, `STEM.INFIX-2.SUFFIX` and so on."""
    for number in itertools.count(1):
        yield path.with_name(f"{path.stem}.{infix}{f'-{number}' * (number > 1)}{path.suffix}")


def find_unused_variant(path: Path, infix: str) -> Path:
    """Return the first path of `generate_variants` that does not exist."""
    variants = generate_variants(path, infix)
    return next(variant for variant in variants if not variant.exists(follow_symlinks=False))


def rename_to_unused(path: Path, infix: str) -> Path:
    """Rename `path` to its first unused variant, and return the new path."""
    return path.rename(find_unused_variant(path, infix))


def is_modified_after(path: Path, reference: Path, tolerance_s: float = 0.1) -> bool:
    """Return whether `path` is newer than `reference`. `tolerance_s` allows for copies that reset the mtime."""
    return path.stat().st_mtime > reference.stat().st_mtime + tolerance_s


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
