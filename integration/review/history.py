"""Stores verdicts in the run record, and carries them from one run to the next."""

from integration.record import EarlierAcceptance, History, RunRecord
from integration.repository import Snapshot
from integration.review.corrections import find_correcting_outlines
from integration.review.reviewed_result import ReviewedResult, compute_reviewed_result, hash_verdicts
from integration.review.verdict_scope import scope_verdicts
from integration.review.verdicts import (
    find_positive_outlines,
    is_exact_class,
    read_region_verdicts,
    read_slide_verdict,
)
from integration.scan_identity import is_same_scan


def refresh_reviewed_result(snapshot: Snapshot, record: RunRecord) -> ReviewedResult:
    """Update `record`'s history with the verdicts in `snapshot`, and return the reviewed result."""
    if snapshot.faults:
        return compute_reviewed_result(snapshot, record)
    if record.history.earlier_outlines is None:
        first = _build_first_history(snapshot, record)
        record = _update_history(
            record,
            earlier_outlines=first.earlier_outlines,
            acceptance=first.acceptance,
            verdict_scopes=first.verdict_scopes,
        )
    elif record.history.verdict_scopes is None:  # the baseline of version 1 has only the exact positive class
        outlines = find_positive_outlines(snapshot, record.vocabulary).items()
        synonyms = (
            key for key, outline in outlines if not is_exact_class(outline.class_name, record.vocabulary)
        )
        record = _update_history(
            record,
            earlier_outlines=(
                *record.history.earlier_outlines,
                *synonyms,
                *find_correcting_outlines(snapshot, record),
            ),
        )
    record = _update_history(record, verdict_scopes=scope_verdicts(snapshot, record).scopes)
    verdicts, (verdict, _) = read_region_verdicts(snapshot, record), read_slide_verdict(snapshot, record)
    record = _update_history(
        record,
        deleted=verdicts.deleted,
        acceptance=record.history.acceptance if verdict else None,
        is_settled=verdict is not None and (record.history.is_settled or not verdicts.is_cleared),
    )
    return compute_reviewed_result(snapshot, record, verdicts)


def build_history(snapshot: Snapshot, new: RunRecord, lost: RunRecord | None) -> History:
    """Return the history of `new`. `lost` is our copy of a record that the repository no longer has."""
    first, stored = _build_first_history(snapshot, new), snapshot.get_stored_records()
    # A model with a new name inherits from the models with the same classes and labels.
    records = [snapshot.records[new.model]] if new.model in snapshot.records else stored.values()
    previous_results = [
        refresh_reviewed_result(snapshot, record)
        for record in records
        if (record.model == new.model or record.vocabulary.has_same_labels(new.vocabulary))
        and is_same_scan(record, new)
    ]
    dismissed = [shape for previous in previous_results for shape in previous.verdicts.dismissed]
    baseline = previous_results[0].record.history if previous_results else first
    acceptance = _get_prior_acceptance(snapshot, _update_history(new, verdict_scopes=baseline.verdict_scopes))
    if lost and is_same_scan(lost, new):
        tracked = lost.get_tracked_regions()
        dismissed += [*lost.history.dismissed, *(tracked[key] for key in lost.history.deleted)]
        if acceptance and _is_same_result(lost, new):
            acceptance = lost.history.acceptance
    for previous in previous_results if acceptance else ():
        if _is_same_result(previous.record, new):
            acceptance = previous.record.history.acceptance
            break
        if previous.slide_verdict and previous.record.origin.grid.spacing == new.origin.grid.spacing:
            acceptance = EarlierAcceptance(
                figures=previous.reviewed, verdicts_hash=hash_verdicts(previous.verdicts)
            )
    names = {
        name
        for previous in previous_results
        for name in (previous.record.model, *previous.record.history.forerunners)
    }
    return History(
        dismissed=tuple(dict.fromkeys(dismissed)),
        carried={
            key: shape for previous in previous_results for key, shape in previous.verdicts.confirmed.items()
        },
        forerunners=tuple(sorted(names - {new.model})),
        earlier_outlines=baseline.earlier_outlines,
        acceptance=acceptance,
        is_settled=any(previous.slide_verdict for previous in previous_results),
        verdict_scopes=baseline.verdict_scopes,
    )


def build_tombstone(result: ReviewedResult, run: str) -> RunRecord:
    """Return what keeps the verdicts on `result` once its regions are removed.

    It has a new `run`, so that repositories remove the old run's tiles and attachments.
    """
    record = _update_history(
        result.record, carried=result.record.get_tracked_regions(), dismissed=result.verdicts.dismissed
    )
    return record.model_copy(
        update={"run": run, "regions": {}, "has_tile_objects": False, "is_tombstone": True}
    )


def _build_first_history(snapshot: Snapshot, record: RunRecord) -> History:
    """Return the baseline of a first result: annotations that predate it are not verdicts on it."""
    scopes = scope_verdicts(snapshot, record, is_first_result=True).scopes
    return History(
        earlier_outlines=None
        if snapshot.faults
        else (
            *find_positive_outlines(snapshot, record.vocabulary),
            *find_correcting_outlines(snapshot, record),
        ),
        acceptance=_get_prior_acceptance(snapshot, _update_history(record, verdict_scopes=scopes)),
        verdict_scopes=scopes,
    )


def _get_prior_acceptance(snapshot: Snapshot, record: RunRecord) -> EarlierAcceptance | None:
    verdict, _ = read_slide_verdict(snapshot, record)
    return EarlierAcceptance() if verdict and verdict.label is None else None


def _is_same_result(first: RunRecord, second: RunRecord) -> bool:
    """For records of one scan. Their keys differ after a header edit, although no tile does."""
    old, new = first.origin, second.origin
    return first.model == second.model and (
        old.key == new.key
        or (old.checksum, old.settings, old.grid, first.figures)
        == (new.checksum, new.settings, new.grid, second.figures)
    )


def _update_history(record: RunRecord, **history: object) -> RunRecord:
    return record.model_copy(update={"history": record.history.model_copy(update=history)})
