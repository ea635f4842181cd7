"""Leaves a slide with one result, whether `grade` wrote it next to the slide or the server in `state_dir`."""

import filecmp
import os
from collections.abc import Collection
from pathlib import Path

from grading.errors import FailedError, UsageError
from grading.files.atomic import remove_empty_directories, write_atomically
from grading.files.ownership import rename_to_unused
from grading.files.permissions import Readers
from integration.files import is_writable_directory
from integration.folder.regions_file import RegionsFile
from integration.folder.repository import DirectoryRepository
from integration.formats.geojson import FormatError
from integration.repository import REGIONS_FILE, Entry, Repository, build_directory_name, key_prefix
from integration.results.directory import (
    RESULT_FILE,
    create_result_directory,
    read_stored_record,
    remove_result,
)
from integration.server.workers.skip_rules import SWEEP_MARKER_FILE


def consolidate_results(repository: Repository, entry: Entry, model: str) -> None:
    """Put the result files of `model` where `repository` looks for them. Safe to repeat after a kill.

    Raises UsageError if a directory target has two results for `entry`, and users corrected both.
    """
    if isinstance(repository, DirectoryRepository):
        adjacent, fallback = repository.list_result_directories(entry, model)
        if fallback.is_dir() and (is_writable_directory(adjacent) or (adjacent / REGIONS_FILE).exists()):
            with repository.lock_results(entry):
                _merge_directories(repository, entry, model, adjacent, fallback)
    elif not repository.owns_regions_file:
        _copy_default_directory(repository, entry, model)


def _copy_default_directory(repository: Repository, entry: Entry, model: str) -> None:
    """Copy the files that `grade` wrote without `--out`, if only they match the repository's record."""
    source = repository.results_root(entry) / model / build_directory_name(entry.name, entry.id)
    destination = repository.get_result_directory(entry, model)
    if not (source_record := read_stored_record(source)):
        return
    record, own_record = repository.read(entry).records.get(model), read_stored_record(destination)
    if record and record.origin.key == source_record.origin.key != (own_record and own_record.origin.key):
        remove_result(destination, with_regions=True)
        _copy_files(source, destination, repository.get_readers(entry), RESULT_FILE)


def _merge_directories(
    repository: DirectoryRepository, entry: Entry, model: str, adjacent: Path, fallback: Path
) -> None:
    """Keep the result with corrections, by default `adjacent`, and store it in `adjacent` if that is writable."""
    if (adjacent / REGIONS_FILE).exists():
        exported_runs = repository.list_exported_runs(entry)
        if (
            not (fallback / REGIONS_FILE).exists()
            or filecmp.cmp(adjacent / REGIONS_FILE, fallback / REGIONS_FILE, shallow=False)
            or not _has_corrections(fallback, adjacent, model, exported_runs)
        ):
            _remove_directory(fallback)
            return
        if _has_corrections(adjacent, fallback, model, exported_runs):
            raise UsageError(
                f"This slide has two results with corrections: {adjacent} and {fallback}. "
                "Copy the outlines that you need into one of them, and move the other directory away"
            )
    if is_writable_directory(adjacent):
        if (fallback / REGIONS_FILE).exists():
            _remove_directory(adjacent)
        _copy_files(fallback, adjacent, repository.get_readers(entry), REGIONS_FILE)
        for path in sorted(_list_files(fallback), key=lambda path: path.name != REGIONS_FILE):
            path.unlink()
        remove_empty_directories(fallback)


def _has_corrections(directory: Path, other: Path, model: str, exported_runs: Collection[str]) -> bool:
    """Return whether replacing the result in `directory` by that in `other` could lose a user's work."""
    try:
        stored, other_record = RegionsFile.load(directory, model), RegionsFile.load(other, model).record
    except (FormatError, OSError) as error:
        raise FailedError(f"The {REGIONS_FILE} in {directory} or {other} cannot be read: {error}") from error
    annotations = [annotation for _, annotation in stored.annotations]
    if (
        len(annotations) != len(stored.features)
        or not all(annotation.is_prediction for annotation in annotations)
        or not all(key.startswith(key_prefix(model)) for key in stored.summary.metadata)
    ):
        return True
    if (record := stored.record) is None or other_record is None:
        return record is not None
    history, other_history = record.history, other_record.history
    return bool(
        record.is_tombstone
        or record.run in exported_runs
        or record.regions.keys() - {annotation.mark.region for annotation in annotations if annotation.mark}
        or history.dismissed
        or history.carried
        or history.deleted
        # An outline or acceptance that was made between the two results applies only to the earlier one.
        or set(other_history.earlier_outlines or ()) - set(history.earlier_outlines or ())
        or (other_history.acceptance and not history.acceptance)
    )


def _remove_directory(directory: Path) -> None:
    """Remove a result that has no corrections. Edited reports and users' own files stay."""
    if directory.is_dir():
        RegionsFile(directory).save()
        (directory / SWEEP_MARKER_FILE).unlink(missing_ok=True)
        remove_result(directory, with_regions=False)


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if path.is_file() and not path.is_symlink()]


def _copy_files(source: Path, destination: Path, readers: Readers, last_name: str) -> None:
    """Copy the files of `source` with their mtimes. `last_name` is copied last, as the commit point."""
    create_result_directory(destination, readers)
    for path in sorted(_list_files(source), key=lambda path: path.name == last_name):
        copy, status = destination / path.name, path.stat()
        if copy.exists() and filecmp.cmp(path, copy, shallow=False):
            continue
        if copy.exists() and not copy.name.startswith("."):
            rename_to_unused(copy, "edited")
        write_atomically(copy, path.read_bytes())
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
