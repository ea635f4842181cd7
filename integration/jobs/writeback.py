"""Computes what to add to and remove from a repository. The ownership rules are enforced here for all of them."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import shapely

from grading.bundles.manifest import Manifest
from grading.errors import FailedError
from grading.pipeline import RULE_REVISION, Grade
from grading.scoring.regions import snap_to_pixels
from grading.version import __version__
from integration.marks import Mark
from integration.record import LabelSchema, Provenance, RunRecord, pack_classification
from integration.repository import Annotation, Change, Prediction, Snapshot
from integration.results.heat_map import REGION_COLOUR
from integration.results.metadata import build_metadata_change, read_stored_metadata
from integration.review.history import build_history, build_tombstone, refresh_reviewed_result
from integration.review.reviewed_result import ReviewedResult
from integration.review.verdicts import find_accepted_prediction_ids, read_region_verdicts


@dataclass(frozen=True)
class NewRun:
    """A new result, and its regions outside the areas that reviewers have decided."""

    result: ReviewedResult
    predictions: tuple[Prediction, ...]


def build_run(
    snapshot: Snapshot,
    grade: Grade,
    manifest: Manifest,
    origin: Provenance,
    notes: tuple[str, ...],
    lost: RunRecord | None = None,
) -> NewRun:
    """Build the result for `grade`. `lost` is the local copy of a record that the repository no longer has."""
    previous = snapshot.records.get(manifest.name)
    previous_result = refresh_reviewed_result(snapshot, previous) if previous else None
    record = RunRecord(
        model=manifest.name,
        run=_create_run_id(),
        version=__version__,
        time=datetime.now(UTC).replace(microsecond=0),
        origin=origin,
        vocabulary=LabelSchema.from_manifest(manifest),
        review_reason=grade.review_reason,
        is_unfit=grade.is_unfit,
        notes=notes,
        probability=None if grade.probability is None else round(grade.probability, 6),
        likely_label=grade.likely_label,
        excluded_mm2=grade.excluded_mm2,
        rule_revision=RULE_REVISION,
        tissue_mm2=round(float(grade.classification.area_mm2.sum()), 6),
        tiles=int(grade.tiles.graded.sum()),
        figures=grade.figures,
        packed_calls=pack_classification(grade.classification),
    )
    record = record.model_copy(update={"history": build_history(snapshot, record, lost)})
    predictions = _build_predictions(snapshot, record, grade)
    record = record.model_copy(update={"regions": {region.id: region.geometry for region in predictions}})
    if (
        previous_result
        and previous_result.verdicts.is_cleared
        and previous_result.record.origin.checksum == origin.checksum
    ):
        return NewRun(refresh_reviewed_result(snapshot, record), ())
    written = (
        Annotation("", prediction.geometry, mark=Mark(record.model, record.run, prediction.id, ""))
        for prediction in predictions
    )
    written_snapshot = replace(snapshot, annotations=(*snapshot.annotations, *written))
    return NewRun(refresh_reviewed_result(written_snapshot, record), predictions)


def build_change(snapshot: Snapshot, result: ReviewedResult) -> Change:
    """Return the change that stores `result` and removes the predictions of earlier runs."""
    return replace(
        build_metadata_change(snapshot, result.record.model, result),
        remove=tuple(
            annotation.id for annotation in find_stale_predictions(snapshot, result) if annotation.removable
        ),
    )


def build_removal(
    snapshot: Snapshot, model: str, discard_verdicts: bool = False, is_reviewed: bool = False
) -> Change:
    """Return the change that removes `model`'s result. A reviewed result leaves a tombstone.

    `is_reviewed` forces the tombstone, for a slide whose verdicts `snapshot` may no longer show.
    """
    tombstone = None if discard_verdicts else snapshot.tombstones.get(model)
    if model in snapshot.records and not discard_verdicts:
        result = refresh_reviewed_result(snapshot, snapshot.records[model])
        if is_reviewed or result.reviewed or result.record.history.verdict_scopes:
            tombstone = build_tombstone(result, _create_run_id())
    kept_ids = find_accepted_prediction_ids(snapshot)
    predictions = (
        annotation for annotation in get_predictions(snapshot, model) if annotation.id not in kept_ids
    )
    removable_ids = tuple(annotation.id for annotation in predictions if annotation.removable)
    return replace(build_metadata_change(snapshot, model, None), record=tombstone, remove=removable_ids)


def is_needed(change: Change, snapshot: Snapshot) -> bool:
    """Return whether `change` would alter `snapshot`."""
    stored = read_stored_metadata(snapshot, change.model)
    return bool(
        change.add
        or change.remove
        or change.model in snapshot.untidy
        or snapshot.get_stored_records().get(change.model) != change.record
        or stored.values != change.metadata
        # Older QuPath versions drop tags when they save, so a missing tag is written again.
        or set(stored.tags) != {change.tag, *change.kept_tags} - {None}
    )


def get_predictions(snapshot: Snapshot, model: str) -> list[Annotation]:
    return [a for a in snapshot.annotations if a.is_prediction and a.mark and a.mark.model == model]


def find_stale_predictions(snapshot: Snapshot, result: ReviewedResult) -> list[Annotation]:
    """Return the unedited predictions of earlier runs that no reviewer accepted."""
    record = result.record
    kept_ids = {*record.history.carried, *result.verdicts.confirmed}
    return [
        annotation
        for annotation in get_predictions(snapshot, record.model)
        if (mark := annotation.mark) and mark.run != record.run and mark.identity not in kept_ids
    ]


def find_blocking_owners(snapshot: Snapshot, model: str) -> list[str]:
    """Return the owners of the regions of `model`'s current result that this login may not remove."""
    run = snapshot.records[model].run if model in snapshot.records else None
    regions = (a for a in get_predictions(snapshot, model) if a.mark and a.mark.run == run)
    return sorted({region.author or "their owner" for region in regions if not region.removable})


def require_readable_annotations(snapshot: Snapshot) -> None:
    """Raise FailedError if annotations are unreadable. Call this before a result is replaced or removed."""
    if errors := "; ".join(snapshot.faults):
        raise FailedError(f"The result is not changed, because the annotations cannot be read: {errors}")


def describe_unremovable(annotations: Sequence[Annotation]) -> tuple[str, ...]:
    count = sum(not annotation.removable for annotation in annotations)
    cause = "they are copies in a user's file, or only their owner may remove them"
    return (f"{count} outdated regions stay, because {cause}",) if count else ()


def list_models_with_results(snapshot: Snapshot) -> list[str]:
    """Return every model with regions, metadata or tags on the slide, even if its record is missing."""
    names = {*snapshot.records, *snapshot.untidy}
    names |= {a.mark.model for a in snapshot.annotations if a.mark and a.is_prediction}
    prefixed = {key.split(".")[1] for key in snapshot.metadata if key.startswith("slidegrade.")}
    prefixed |= {tag.split(" ")[1] for tag in snapshot.tags if tag.startswith("slidegrade ")}
    return sorted(
        names | {name for name in prefixed - names if read_stored_metadata(snapshot, name).has_result}
    )


def _create_run_id() -> str:
    return uuid.uuid4().hex[:12]


def _build_predictions(snapshot: Snapshot, record: RunRecord, grade: Grade) -> tuple[Prediction, ...]:
    verdicts = read_region_verdicts(snapshot, record)
    decided = shapely.union(verdicts.removed, verdicts.accepted)
    predictions: list[Prediction] = []
    for region in grade.outlines.regions:
        geometry = region.geometry
        if geometry.intersects(decided):
            # Drop the slivers that snapping leaves along a hand-drawn edge.
            parts = shapely.get_parts(snap_to_pixels(geometry.difference(decided)))
            wide_parts = [part for part in parts if not part.buffer(-2).is_empty]
            geometry = snap_to_pixels(shapely.GeometryCollection(wide_parts))
        if not geometry.is_empty:
            measurements = {
                "Area mm^2": round(region.area_mm2 * geometry.area / region.geometry.area, 6),
                "Mean probability": round(float(region.mean_probability), 4),
            }
            region_id = str(len(predictions) + 1)
            predictions.append(
                Prediction(
                    region_id, geometry, record.vocabulary.predicted_class, REGION_COLOUR, measurements
                )
            )
    return tuple(predictions)
