"""Runs one attempt at a job, inside a worker process."""

from dataclasses import replace
from pathlib import Path

from grading.errors import FailedError, UsageError
from grading.files.atomic import write_atomically
from grading.inference.prediction import Model, ProgressCallback
from integration.files import is_writable_directory
from integration.folder.fallback_registry import register_fallback
from integration.jobs.cluster import CRASH_REASON
from integration.jobs.inference import InferenceFunction
from integration.jobs.result_removal import clean_entry
from integration.jobs.slide_job import grade_entry
from integration.jobs.writeback import (
    build_removal,
    find_blocking_owners,
    get_predictions,
    list_models_with_results,
)
from integration.primitives.error_messages import format_error
from integration.repository import Entry, Repository
from integration.results.directory import create_result_directory
from integration.review.verdicts import find_accepted_prediction_ids
from integration.server.queue.records import (
    KEPT_REGIONS_NOTE_PREFIX,
    REVIEW_APPLIED_NOTE,
    AttemptResult,
    SlideIndexEntry,
    WorkerTask,
    build_empty_result,
)
from integration.server.workers.result_migration import consolidate_results
from integration.server.workers.skip_rules import (
    REMOVED_REASON,
    SWEEP_MARKER_FILE,
    get_tag_skip_reason,
    was_removed,
)


def build_failed_result(task: WorkerTask, error: Exception) -> AttemptResult:
    """Return the `failed` result of `task` for `error`. A UsageError is not retried."""
    result = build_empty_result(task.job, task.order.model, "failed", format_error(error))
    return AttemptResult(result, is_final=isinstance(error, UsageError))


def run_attempt(
    task: WorkerTask,
    repository: Repository,
    entry: Entry,
    model: Model,
    progress: ProgressCallback,
    infer: InferenceFunction,
) -> AttemptResult:
    """Grade `entry` or remove its predictions, unless a skip rule applies."""
    if entry.uri != task.job.uri:
        raise FailedError(f"The entry {entry.id} now refers to a different slide")
    if reason := get_tag_skip_reason(entry, task.skip_tags):  # the tag was added after the job was queued
        return AttemptResult(build_empty_result(entry, model.name, "skipped", reason))
    if task.previous:
        _rename_result_directory(repository, entry, model.name, task.previous)
    consolidate_results(repository, entry, model.name)
    directory = repository.get_result_directory(entry, model.name)
    is_read_only = (
        repository.owns_regions_file and directory.is_dir() and not is_writable_directory(directory)
    )
    if task.order.action == "remove":
        if is_read_only:
            raise UsageError(f"The result stays, because the server may not write to {directory}")
        return _remove_predictions(repository, entry, model.name, task.previous)
    if task.order.sweep and task.previous and was_removed(repository, entry, model.name, task.previous):
        return AttemptResult(
            build_empty_result(entry, model.name, "skipped", REMOVED_REASON), entry.revision, "removed"
        )

    options = replace(task.order.options, dry_run=is_read_only)
    result = grade_entry(repository, entry, model, options, progress, infer)
    if is_read_only:
        note = f"Its files are not updated, because the server may not write to {directory}"
        result = replace(result, notes=(*result.notes, note))
    if result.status == "failed":
        return AttemptResult(
            result, entry.revision, hold="set aside" if result.reason == CRASH_REASON else None
        )
    updated_entry = repository.entry(entry.id)
    is_current = updated_entry.revision == entry.revision
    if result.status == "skipped" and not is_current and result.reviewed_fraction is not None:
        result = replace(result, notes=(*result.notes, REVIEW_APPLIED_NOTE))
    # The write changed the revision, but a concurrent edit may have too. The new revision is stored only
    # if a second pass, which starts after that revision was read, finds the result up to date.
    if not is_current and (result.is_error or _has_record(repository, updated_entry, model.name)):
        options = replace(options, force=False)
        second_result = grade_entry(repository, updated_entry, model, options, progress, infer)
        is_current = second_result.status == ("refused" if result.is_error else "skipped")
        if is_current:
            result = replace(second_result, status=result.status, notes=result.notes)
        elif second_result.status != "failed":
            result = second_result
    if repository.owns_regions_file and result.files and not is_read_only:
        write_atomically(Path(result.files, SWEEP_MARKER_FILE), b"")
        if (results_root := Path(result.files).parents[1]) == task.access.out:
            for path in repository.get_slide_paths(entry):
                register_fallback(path.parent, results_root)
    snapshot = repository.read(updated_entry)
    # An empty revision requeues the slide: unreadable verdicts may become readable with no revision change.
    revision = updated_entry.revision if is_current and (result.is_error or not snapshot.faults) else ""
    return AttemptResult(result, revision, keeps_result=result.is_error and model.name in snapshot.records)


def _rename_result_directory(
    repository: Repository, entry: Entry, model: str, previous: SlideIndexEntry
) -> None:
    """Rename the result directory of a renamed slide, to keep its stored tiles and deletion history."""
    old_directory = repository.get_result_directory(replace(entry, name=previous.result.slide), model)
    if (
        old_directory.is_dir()
        and not (new_directory := repository.get_result_directory(entry, model)).exists()
    ):
        old_directory.rename(new_directory)


def _has_record(repository: Repository, entry: Entry, model: str) -> bool:
    return model in repository.read(entry).records


def _remove_predictions(
    repository: Repository, entry: Entry, model: str, previous: SlideIndexEntry | None
) -> AttemptResult:
    """Remove the predictions of `model`. Raises UsageError, and restores the files, if the login may not."""
    before = repository.read(entry)
    if model not in list_models_with_results(before) and not (previous and previous.stored_result):
        return AttemptResult(
            build_empty_result(entry, model, "skipped", "It has no predictions of this model")
        )
    try:
        # Otherwise a read-only user could delete the slide's report and exclude it from sweeps.
        repository.check_writable(entry)
    except FailedError as error:
        raise UsageError(str(error)) from error
    owners = None if repository.owns_regions_file else find_blocking_owners(before, model)
    if owners and build_removal(before, model).record:  # a tombstone would hide a result whose regions stay
        raise UsageError(f"The result stays, because only {owners[0]} or a group owner may remove it")
    # Back up the files: `clean_entry` deletes them before the repository can reject the removal.
    directory = repository.get_result_directory(entry, model)
    backup = {path: path.read_bytes() for path in directory.glob("*") if path.is_file()}
    region_count, notes = clean_entry(repository, entry, model)
    updated_entry = repository.entry(entry.id)
    after = repository.read(updated_entry)
    if model in after.records:
        for path in [path for path in backup if not path.exists()]:
            create_result_directory(directory, repository.get_readers(entry))
            write_atomically(path, backup[path])
        if removed_count := len(get_predictions(before, model)) - len(get_predictions(after, model)):
            notes = [f"Regions of an earlier result that were removed: {removed_count}", *notes]
        raise UsageError(". ".join(("The result stays, because this login may not remove it", *notes)))
    accepted_ids = find_accepted_prediction_ids(after)
    if kept_count := sum(
        region.edited or region.id in accepted_ids
        for region in after.annotations
        if region.mark and region.mark.model == model
    ):
        notes = [*notes, f"{KEPT_REGIONS_NOTE_PREFIX}{kept_count}"]
    result = replace(
        build_empty_result(entry, model, "skipped", REMOVED_REASON), regions=region_count, notes=tuple(notes)
    )
    return AttemptResult(result, updated_entry.revision, "removed")
