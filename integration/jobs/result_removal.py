"""Removes results from slides. Whatever a person created or edited is kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from grading.errors import UsageError
from integration.access import Access
from integration.jobs import writeback
from integration.primitives.error_messages import format_error
from integration.repository import Change, Entry, Repository, Snapshot
from integration.results import batch_table
from integration.results import directory as result_directory
from integration.review.history import refresh_reviewed_result
from integration.review.snapshots import read_snapshot
from integration.review.verdicts import has_region_verdicts
from integration.targets import Listing, Selection, open_targets


@dataclass(frozen=True)
class RemovalResult:
    """What `clean` did to one slide.

    Attributes:
        slide: The slide's name.
        models: The models whose results were removed.
        regions: The number of regions removed.
        notes: Remarks for the user.
        error: Why the slide was left unchanged, or None.
    """

    slide: str
    models: tuple[str, ...] = ()
    regions: int = 0
    notes: tuple[str, ...] = ()
    error: str | None = None


def clean_targets(
    targets: Sequence[str],
    model: str | None,
    selection: Selection,
    access: Access,
    dry_run: bool = False,
    discard_verdicts: bool = False,
) -> Iterator[RemovalResult]:
    """Remove the results of `model`, or of all models if it is None, and yield the outcome for each slide."""
    # Targets that share their result roots, such as the files of one directory, handle its tables once.
    tables: dict[frozenset[Path], tuple[Listing, set[str]]] = {}
    with open_targets(targets, selection, access) as listings:
        for listing in listings:
            models = {model} if model else set()
            removes_tables = listing.entries and selection == Selection() and not dry_run
            roots = batch_table.get_all_roots(listing) if removes_tables else frozenset()
            for path in batch_table.find_tables(listing) if roots and roots not in tables else ():
                if model in (None, path.parent.name):
                    batch_table.record_table_checksum(path)
            for entry in listing.entries:
                removal = _clean_slide(listing.repository, entry, model, dry_run, discard_verdicts)
                models.update(removal.models)
                yield removal
            if roots:
                tables.setdefault(roots, (listing, set()))[1].update(models)
                for name in sorted(models):
                    listing.repository.publish_table(name, None)
        for listing, models in tables.values():
            batch_table.remove_tables(listing, sorted(models), include_orphans=model is None)


def clean_entry(
    repository: Repository,
    entry: Entry,
    model: str,
    dry_run: bool = False,
    is_withdrawal: bool = False,
    discard_verdicts: bool = False,
    is_reviewed: bool = False,
) -> tuple[int, Sequence[str]]:
    """Remove one model's result. Return the number of regions removed, and notes."""
    removed_count, notes = 0, list[str]()

    def decide(snapshot: Snapshot) -> Change | None:
        nonlocal removed_count
        writeback.require_readable_annotations(snapshot)
        change = writeback.build_removal(snapshot, model, discard_verdicts, is_reviewed)
        removed_count = len(change.remove)
        notes[:] = writeback.describe_unremovable(writeback.get_predictions(snapshot, model))
        return change if writeback.is_needed(change, snapshot) else None

    change = decide(snapshot := read_snapshot(repository, entry) if dry_run else repository.read(entry))
    if dry_run:
        return removed_count, notes
    directory = repository.get_result_directory(entry, model)
    if is_withdrawal and model in snapshot.records:
        result_directory.create_result_directory(directory, repository.get_readers(entry))
        result_directory.write_withdrawn_record(
            directory, refresh_reviewed_result(snapshot, snapshot.records[model]).record
        )
    # The files are removed first: stored tiles without a record would be restored as a lost result.
    protected_paths = result_directory.remove_result(
        directory, with_regions=not repository.owns_regions_file, is_withdrawal=is_withdrawal
    )
    if change:
        notes += repository.update(entry, decide)
        result_directory.remove_result(directory, with_regions=False, is_withdrawal=is_withdrawal)
    return removed_count, [
        *notes,
        *(f"{path} was edited or is read-only, so it stays" for path in protected_paths),
    ]


def _clean_slide(
    repository: Repository, entry: Entry, model: str | None, dry_run: bool, discard_verdicts: bool
) -> RemovalResult:
    try:
        snapshot = repository.read(entry)
        if not snapshot.get_stored_records() and (
            renamed := repository.read_renamed(entry, has_region_verdicts)
        ):
            snapshot = renamed
            if not dry_run:
                repository.adopt_results(entry, repository.fingerprint(entry), has_region_verdicts)
        writeback.require_readable_annotations(snapshot)
        root = repository.get_result_directory(entry, "any").parents[1]
        names = {
            path.name for path in root.glob("*") if repository.get_result_directory(entry, path.name).is_dir()
        }
        names -= snapshot.tombstones.keys()
        names.update(snapshot.tombstones if discard_verdicts else ())
        models = [
            name
            for name in sorted(names.union(writeback.list_models_with_results(snapshot)))
            if model in (None, name)
        ]
        outcomes = [
            clean_entry(repository, entry, name, dry_run, discard_verdicts=discard_verdicts)
            for name in models
        ]
        if not dry_run:
            for name in (
                snapshot.tombstones.keys() - models
            ):  # files of a run that was killed before its write
                if model in (None, name):
                    result_directory.remove_result(
                        repository.get_result_directory(entry, name), not repository.owns_regions_file
                    )
            repository.remove_leftovers(entry)
    except UsageError:
        raise
    except Exception as error:
        return RemovalResult(entry.name, error=format_error(error))
    notes = tuple(note for _, model_notes in outcomes for note in model_notes)
    return RemovalResult(entry.name, tuple(models), sum(count for count, _ in outcomes), notes)
