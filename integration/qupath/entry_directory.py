"""Loads and safely replaces the data file in one entry's directory, `data/ID/`."""

import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from urllib.parse import quote, unquote

from grading.errors import FailedError
from grading.files.atomic import (
    copy_atomically,
    find_temporary_files,
    remove_empty_directories,
    remove_temporary_files,
    write_atomically,
)
from grading.files.permissions import create_directory
from integration.qupath import compose, sidecar_files
from integration.qupath.concurrent_files import (
    FileSignature,
    build_conflict_error,
    get_file_signature,
    read_limited,
    replace_if_unchanged,
)
from integration.qupath.data_file import index_data_file
from integration.qupath.limits import MAX_DATA_BYTES
from integration.qupath.rewrite import DataFileDraft
from integration.qupath.stored_annotations import QuPathAnnotations
from integration.qupath.stream.values import StreamError
from integration.repository import Change

DATA_FILE = "data.qpdata"
BACKUP_FILE = "data.qpdata.slidegrade-backup"
_QUPATH_BACKUP = "data.qpdata.bkp"
# Header key of a data file that slidegrade created: "file", or "folder" if its directory was new too.
_CREATED_KEY = "slidegradeCreated"
_MARKER_PREFIX, _MARKER_SUFFIX = "slidegrade-", ".written"
_SPOOL_IN_MEMORY_BYTES = 4 * 2**20
_CHUNK_BYTES = 2**20


@dataclass
class LoadedDataFile:
    """A data file's annotations, and its signature when it was read."""

    path: Path
    stored: QuPathAnnotations
    signature: FileSignature  # None for an entry that was never saved; `stored` then describes an empty file


class EntryDirectory:
    """The directory of the entry `entry_id`. `data` is the path of its data file."""

    def __init__(self, project_directory: Path, entry_id: str) -> None:
        self.path = project_directory / "data" / entry_id
        self.data = self.path / DATA_FILE

    def load_data_file(self, server_builder: object) -> LoadedDataFile:
        """Read the data file, or build an empty one for `server_builder` if there is none. Raises StreamError."""
        signature = get_file_signature(self.data)
        if signature is None:
            self.require_no_save_in_progress()
            created = {_CREATED_KEY: "file" if self.path.is_dir() else "folder"}
            data = compose.build_empty_data_file(server_builder, **created)
        else:
            data = read_limited(self.data, MAX_DATA_BYTES)
        return LoadedDataFile(self.data, QuPathAnnotations(index_data_file(data)), signature)

    def is_unchanged(self, loaded: LoadedDataFile, *, compare_bytes: bool) -> bool:
        """Return whether the data file still equals `loaded`.

        Set `compare_bytes` before writing: the timestamps of a network share may be too coarse to show a
        change.
        """
        if (
            loaded.path != self.data
            or loaded.signature is None
            or loaded.signature != get_file_signature(self.data)
        ):
            return False
        if not compare_bytes:
            return True
        data = loaded.stored.file.stream.data
        with self.data.open("rb") as file:
            starts = range(0, len(data), _CHUNK_BYTES)
            return all(file.read(_CHUNK_BYTES) == data[start : start + _CHUNK_BYTES] for start in starts)

    def _get_marker_path(self, model: str) -> Path:
        """Return the path of an empty file that distinguishes a result overwritten by QuPath from a cleaned one."""
        return self.path / f"{_MARKER_PREFIX}{quote(model, safe='')}{_MARKER_SUFFIX}"

    def list_marker_models(self) -> frozenset[str]:
        """Return the models that have a marker file: their result was written and has not been cleaned."""
        paths = self.path.glob(f"{_MARKER_PREFIX}*{_MARKER_SUFFIX}")
        return frozenset(unquote(path.stem.removeprefix(_MARKER_PREFIX)) for path in paths)

    def require_no_save_in_progress(self) -> None:
        """Raise FailedError if QuPath's backup file exists, which indicates an incomplete save."""
        if (self.path / _QUPATH_BACKUP).exists():
            raise FailedError(
                f"{self.path / _QUPATH_BACKUP} exists, so QuPath is saving this image or failed to. "
                "If the file stays, open the image in QuPath, check its objects and save it."
            )

    def apply_change(self, change: Change, loaded: LoadedDataFile, server_builder: object) -> None:
        """Write `change`. Call with the lock held. Deletes `loaded.stored`, so that only one version is in memory."""
        marker_path = self._get_marker_path(change.model)
        if change.record is None:
            marker_path.unlink(missing_ok=True)
        if edit := loaded.stored.build_edit(change):
            # In the project directory, because the system's temporary directory may be small or shared.
            with SpooledTemporaryFile(_SPOOL_IN_MEMORY_BYTES, dir=str(self.path.parents[1])) as spool:
                draft = DataFileDraft(loaded.stored.file, edit, spool)
                del loaded.stored
                stored = QuPathAnnotations(draft.verify())
            written_ids = {a.mark.region for a in stored.annotations.values() if a.mark and a.is_prediction}
            if not written_ids.issuperset(prediction.id for prediction in change.add):
                raise StreamError("lacks some of the added regions when read back")
            self._replace_data_file(loaded.signature, stored, server_builder)
        else:
            stored = loaded.stored
        if change.record and not marker_path.exists():
            write_atomically(marker_path, b"")
        self._update_sidecar_files(stored)

    def _replace_data_file(
        self, signature: FileSignature, edited: QuPathAnnotations, server_builder: object
    ) -> None:
        def is_unchanged() -> bool:
            return get_file_signature(self.data) == signature and not (self.path / _QUPATH_BACKUP).exists()

        created = _read_created_flag(edited)
        if created and len(edited.file.objects.kinds) == 1 and not edited.has_records:
            if not is_unchanged():
                raise build_conflict_error(self.data)
            self._remove_created_files(with_directory=created == "folder")
            return
        if signature is None:
            # With its parent's permissions, so that users can save into a directory that a server created.
            create_directory(self.path, inherit_always=True)
            if not (self.path / sidecar_files.SUMMARY_FILE).exists():
                write_atomically(
                    self.path / sidecar_files.SUMMARY_FILE, sidecar_files.build_empty_summary(server_builder)
                )
        elif not created:
            copy_atomically(self.data, self.path / BACKUP_FILE)
        replace_if_unchanged(self.data, edited.file.stream.data, is_unchanged)

    def _update_sidecar_files(self, stored: QuPathAnnotations) -> None:
        """Update the summary and remove temporary files, including those of a killed run."""
        if self.data.exists():
            classes = (annotation.class_name for annotation in stored.annotations.values())
            sidecar_files.refresh_summary(self.path, stored.file, classes)
        remove_temporary_files(self.path)
        if not stored.has_records:
            (self.path / BACKUP_FILE).unlink(missing_ok=True)

    def has_leftovers(self) -> bool:
        """Return whether `remove_leftovers` may have something to remove."""
        has_only_summary = (self.path / sidecar_files.SUMMARY_FILE).exists() and not self.data.exists()
        return has_only_summary or (self.path / BACKUP_FILE).exists() or bool(find_temporary_files(self.path))

    def remove_leftovers(self, loaded: LoadedDataFile | None, server_builder: object) -> None:
        """Remove what a killed write left. Call with the lock held. Without `loaded`, the backup stays."""
        remove_temporary_files(self.path)
        summary = self.path / sidecar_files.SUMMARY_FILE
        if self.data.exists():
            if loaded and not loaded.stored.has_records:
                (self.path / BACKUP_FILE).unlink(missing_ok=True)
        elif summary.exists() and sidecar_files.is_empty_summary(summary.read_bytes(), server_builder):
            self._remove_created_files(with_directory=True)
        else:
            remove_empty_directories(self.path, self.path.parent)

    def _remove_created_files(self, *, with_directory: bool) -> None:
        for name in (sidecar_files.SUMMARY_FILE, DATA_FILE):
            (self.path / name).unlink(missing_ok=True)
        if with_directory:
            remove_empty_directories(self.path, self.path.parent)


def _read_created_flag(stored: QuPathAnnotations) -> object:
    try:
        header = json.loads(stored.file.header)
    except (ValueError, RecursionError):
        return None
    return header.get(_CREATED_KEY) if isinstance(header, dict) else None
