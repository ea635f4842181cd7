"""Removes the stored results of deleted slides."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from grading.errors import FailedError, SlidegradeError
from integration.jobs.result_removal import clean_entry
from integration.omero.address import is_omero_target
from integration.repository import Entry, Repository
from integration.results.directory import remove_result
from integration.server.config import Config
from integration.server.queue.ledger import Ledger
from integration.server.queue.records import SlideIndexEntry
from integration.server.sweeps.missing_slides import may_be_unmounted
from integration.server.workers.skip_rules import SWEEP_MARKER_FILE
from integration.targets import connect

_OMERO_TARGET = "OMERO"


@dataclass(frozen=True)
class PurgeResult:
    """The names of the slides whose results were removed from one target."""

    target: str
    slides: tuple[str, ...] = ()
    skip_reason: str | None = None  # the reason why this target was skipped


def purge_results(config: Config, dry_run: bool) -> Iterator[PurgeResult]:
    """Remove the result directories and index entries of deleted slides. With `dry_run`, only report them."""
    config.require_extras()
    with Ledger(config.server.state_dir) as ledger:
        entries_by_target: defaultdict[str, list[SlideIndexEntry]] = defaultdict(list)
        for index_entry in ledger.slides.iterate_entries():
            entries_by_target[_get_search_target(index_entry)].append(index_entry)
        for target, index_entries in entries_by_target.items():
            try:
                if target == _OMERO_TARGET:
                    deleted = _purge_omero(config, index_entries, dry_run)
                else:
                    deleted = _purge_files(config, target, index_entries, dry_run)
            except (SlidegradeError, OSError) as error:
                yield PurgeResult(target, skip_reason=str(error))
                continue
            for index_entry in () if dry_run else deleted:
                ledger.slides.delete_entry(index_entry.id)
            yield PurgeResult(target, tuple(index_entry.result.slide for index_entry in deleted))


def _get_search_target(index_entry: SlideIndexEntry) -> str:
    """Return the target in which to search for the slide.

    An OMERO image may have moved to another dataset, and a single-file target is searched in its directory.
    """
    if is_omero_target(index_entry.target):
        return _OMERO_TARGET
    path = Path(index_entry.target)
    return str(path.parent) if path.name == index_entry.entry_id else index_entry.target


def _purge_omero(
    config: Config, index_entries: Sequence[SlideIndexEntry], dry_run: bool
) -> list[SlideIndexEntry]:
    from integration.omero.logins import filter_visible_images, get_user, log_in

    if (settings := config.omero_settings) is None:
        raise FailedError("The configuration names no OMERO server")
    on_server = [
        index_entry
        for index_entry in index_entries
        if (index_entry.result.uri or "").startswith(f"omero://{settings.server}/")
    ]
    with log_in(settings) as connection:
        if not get_user(connection).is_admin:
            raise FailedError("Only an administrator's account can tell a deleted image from a hidden one")
        existing_ids = filter_visible_images(
            settings, {int(index_entry.entry_id) for index_entry in on_server}
        )
    deleted = [index_entry for index_entry in on_server if int(index_entry.entry_id) not in existing_ids]
    for index_entry in () if dry_run else deleted:
        if directory := index_entry.get_result_directory(config.results_dir):
            remove_result(directory, with_regions=True)
    return deleted


def _purge_files(
    config: Config, target: str, index_entries: Sequence[SlideIndexEntry], dry_run: bool
) -> list[SlideIndexEntry]:
    with connect(target, config.build_access()) as repository:
        if not (existing_uris := {entry.uri for entry in repository.entries()}):
            raise FailedError("It has no slides at all, as when a share is not mounted")
        deleted = [
            index_entry
            for index_entry in index_entries
            if index_entry.result.uri not in existing_uris and _is_deleted(repository, index_entry)
        ]
        if repository.owns_regions_file:
            deleted = [
                index_entry
                for index_entry in deleted
                if not may_be_unmounted(Path(target, index_entry.entry_id))
            ]
        for index_entry in () if dry_run else deleted:
            entry = Entry(index_entry.entry_id, index_entry.result.uri or "", index_entry.result.slide, "")
            directory = repository.get_result_directory(entry, index_entry.result.model or "")
            if repository.owns_regions_file:
                # The regions file is the only copy of a user's edits, which `clean_entry` preserves.
                (directory / SWEEP_MARKER_FILE).unlink(missing_ok=True)
                with suppress(FailedError):  # the slide's directory is missing too; keep the regions file
                    is_reviewed = bool(
                        index_entry.stored_result and index_entry.stored_result.reviewed_fraction is not None
                    )
                    clean_entry(repository, entry, index_entry.result.model or "", is_reviewed=is_reviewed)
            remove_result(directory, with_regions=not repository.owns_regions_file)
    return deleted


def _is_deleted(repository: Repository, index_entry: SlideIndexEntry) -> bool:
    """Return whether the slide is deleted. A listing is not proof, because it omits unreadable slides."""
    try:
        repository.entry(index_entry.entry_id)
    except FailedError as error:
        return not isinstance(error.__cause__, OSError) or isinstance(error.__cause__, FileNotFoundError)
    return False
