"""Combines a stored result with reviewers' verdicts into the reviewed figures."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from grading.arrays import Doubles
from grading.scoring.excluded_areas import MAX_AREA_MM2
from grading.scoring.figures import SlideMeasurements, apply_label, build_figures
from integration.marks import content_hash
from integration.primitives.overlaps import union_areas
from integration.record import RunRecord
from integration.repository import Authorship, Snapshot
from integration.review.corrections import Correction
from integration.review.result_fields import get_reviewed_fields
from integration.review.sarcoma import GradeInputs, read_grade_inputs
from integration.review.verdict_scope import REVIEW_KEY
from integration.review.verdicts import RegionVerdicts, SlideVerdict, read_region_verdicts, read_slide_verdict

_MIN_TILE_FRACTION = 0.02  # a smaller remaining fraction of a tile counts as 0


@dataclass(frozen=True)
class ReviewedResult:
    """A stored result, the verdicts on it, and the figures that follow from them."""

    record: RunRecord
    verdicts: RegionVerdicts
    slide_verdict: SlideVerdict | None
    reviewed: SlideMeasurements | None  # None until there is a verdict
    reviewers: tuple[str, ...]
    reviewed_at: datetime | None
    grade_inputs: GradeInputs | None
    notes: tuple[str, ...]

    @property
    def needs_review(self) -> bool:
        return self.record.review_reason is not None and self.slide_verdict is None

    @property
    def state(self) -> str:
        return "review" if self.needs_review else "reviewed" if self.slide_verdict else "graded"

    @property
    def grade(self) -> int | None:
        return self.grade_inputs.grade(self.record.figures) if self.grade_inputs else None

    @property
    def reviewed_grade(self) -> int | None:
        return self.grade_inputs.grade(self.reviewed) if self.grade_inputs and self.reviewed else None

    @property
    def reviewed_tissue_mm2(self) -> float:
        """The graded tissue outside `Ignore*` outlines."""
        return _measure_tissue_mm2(self.record, self.verdicts)

    def get_fields(self) -> dict[str, Any]:
        """Return the values of `FIELD_NAMES`."""
        record, predicted, reviewed = self.record, self.record.figures, self.reviewed
        return {
            "reason": record.review_reason,
            "likely_label": record.likely_label,
            "probability": record.probability,
            "tissue_mm2": record.tissue_mm2,
            "excluded_mm2": record.excluded_mm2,
            **predicted.model_dump(),
            "grade": self.grade,
            **get_reviewed_fields(reviewed, self.reviewed_grade),
            "reviewer": ", ".join(self.reviewers) or None,
            "reviewed_at": self.reviewed_at and self.reviewed_at.isoformat(timespec="seconds"),
        }


@dataclass(frozen=True)
class ReviewedAreas:
    """The reviewed areas that training learns from."""

    rejected: BaseGeometry
    accepted: BaseGeometry


def compute_reviewed_result(
    snapshot: Snapshot, record: RunRecord, verdicts: RegionVerdicts | None = None
) -> ReviewedResult:
    """Apply the verdicts in `snapshot` to `record`. Pass `verdicts` if they have been read already."""
    verdicts = read_region_verdicts(snapshot, record) if verdicts is None else verdicts
    verdict, notes = read_slide_verdict(snapshot, record)
    reviewed = None
    if verdict and verdict.label is None and (earlier := record.history.acceptance):
        if earlier.figures and earlier.verdicts_hash == hash_verdicts(verdicts):
            reviewed = earlier.figures
        else:
            verdict = None
        notes.append(
            "The slide was accepted before this run. To accept this one, remove that, grade, and set it again"
        )
    elif verdict and verdict.label is None and verdicts.is_cleared and not record.history.is_settled:
        verdict = None
        notes.append(
            f"All regions are deleted, so 'accept' is unclear. Set '{REVIEW_KEY}' to the slide's label"
        )
    elif verdicts.is_cleared and not verdict:
        notes.append(
            "Deleting all regions counts as tidying up. "
            f"To reject them, set '{REVIEW_KEY}' to '{record.vocabulary.negative_label}'"
        )
    if snapshot.faults:
        reviewed, verdict = None, None
        notes += [
            f"Review is not read, because annotations are unreadable: {error}" for error in snapshot.faults
        ]
    elif reviewed is None and (verdict or verdicts):
        reviewed = _compute_reviewed_figures(record, verdicts, verdict)
        if reviewed.label is None:
            notes.append(f"The verdicts do not decide the label. For a label, set '{REVIEW_KEY}' to it")
        if (
            verdict
            and verdict.label
            and reviewed.necrosis_percent is not None
            and reviewed.necrosis_score is None
        ):
            notes.append("There is no reviewed score: the outlines do not support one with the chosen label")
    inputs, input_notes = read_grade_inputs(snapshot.metadata) if record.vocabulary.necrosis else (None, [])
    authorships: list[Authorship] = (
        [*verdicts.authorships, *([verdict.authorship] if verdict and verdict.authorship else [])]
        if reviewed
        else []
    )
    return ReviewedResult(
        record=record,
        verdicts=verdicts,
        slide_verdict=verdict,
        reviewed=reviewed,
        reviewers=tuple(sorted({authorship.author for authorship in authorships if authorship.author})),
        reviewed_at=max(
            (authorship.modified for authorship in authorships if authorship.modified), default=None
        ),
        grade_inputs=inputs,
        notes=(*record.notes, *notes, *verdicts.notes, *input_notes),
    )


def compute_reviewed_areas(snapshot: Snapshot, model: str) -> ReviewedAreas:
    """Return the areas of `model`'s result that reviewers rejected and accepted."""
    record = snapshot.get_stored_records().get(model)
    if record is None:
        return ReviewedAreas(shapely.Polygon(), shapely.Polygon())
    result = compute_reviewed_result(snapshot, record)
    accepted = result.verdicts.accepted
    if result.slide_verdict and result.slide_verdict.label is None and record.history.acceptance is None:
        predictions = [
            a.geometry
            for a in snapshot.annotations
            if a.is_prediction and a.mark and a.mark.run == record.run
        ]
        accepted = shapely.union_all([accepted, *predictions]).difference(result.verdicts.rejected)
    return ReviewedAreas(result.verdicts.rejected, accepted)


def hash_verdicts(verdicts: RegionVerdicts) -> str:
    """Return a hash of the rejected, added and corrected areas."""
    corrections = (content_hash(area, correction) for correction, area in verdicts.corrections.items())
    return content_hash(verdicts.rejected, content_hash(verdicts.added), *corrections)


def _compute_reviewed_figures(
    record: RunRecord, verdicts: RegionVerdicts, verdict: SlideVerdict | None
) -> SlideMeasurements:
    figures, schema, predicted = _measure_reviewed_areas(record, verdicts), record.vocabulary, record.figures
    has_outlines = figures.positive_mm2 > 0 or not verdicts.added.is_empty
    is_positive_area_unchanged = verdicts.added.is_empty and figures.positive_mm2 == predicted.positive_mm2
    label: str | None = schema.positive_label if has_outlines else schema.negative_label
    if verdict and verdict.label:
        label = verdict.label
    elif not has_outlines and not _measure_tissue_mm2(record, verdicts):
        label = None  # `Ignore*` outlines cover all tissue
    elif is_positive_area_unchanged and not verdict:
        label = (
            None if record.review_reason else predicted.label
        )  # nobody has decided what the model withheld
    elif is_positive_area_unchanged and predicted.label:
        label = predicted.label
    elif verdicts.added.is_empty and predicted.label == schema.negative_label:
        label = predicted.label  # a slide classifier may call a slide normal despite a few regions
    elif record.is_unfit and verdicts.added.is_empty and not (verdict and has_outlines):
        label = None  # on unfit tissue, the absence of regions is no evidence
    elif not (has_outlines or verdict) and (record.excluded_mm2 or 0) >= MAX_AREA_MM2:
        label = None  # rejecting the regions says nothing about the tissue that was not classified
    return apply_label(figures, label, schema.positive_label, schema.necrosis)


def _measure_tissue_mm2(record: RunRecord, verdicts: RegionVerdicts) -> float:
    if Correction.IGNORED not in verdicts.corrections:
        return record.tissue_mm2
    classification = record.decode_classification()
    ignored_mm2 = classification.grid.compute_overlap_mm2(
        verdicts.corrections[Correction.IGNORED], classification.area_mm2 > 0
    )
    return round(float(np.maximum(classification.area_mm2 - ignored_mm2, 0).sum()), 6)


def _measure_reviewed_areas(record: RunRecord, verdicts: RegionVerdicts) -> SlideMeasurements:
    """Return the areas of the predicted tile classes, overwritten by the reviewers' outlines."""
    classification = record.decode_classification()

    def compute_overlap_mm2(geometry: BaseGeometry) -> Doubles:
        return np.minimum(
            classification.grid.compute_overlap_mm2(geometry, classification.area_mm2 > 0),
            classification.area_mm2,
        )

    overruled = union_areas([verdicts.removed, verdicts.added, *verdicts.corrections.values()])
    overruled_mm2 = classification.grid.compute_overlap_mm2(overruled, classification.positive)
    remaining_mm2 = np.where(classification.positive, classification.area_mm2 - overruled_mm2, 0)
    # Snapped or simplified outlines do not cover their tiles exactly.
    remaining_mm2[remaining_mm2 < _MIN_TILE_FRACTION * classification.area_mm2] = 0
    if not verdicts.removed.is_empty and all(
        map(verdicts.removed.covers, record.get_tracked_regions().values())
    ):
        remaining_mm2[:] = 0
    viable_mm2, other_mm2, ignored_mm2 = (
        compute_overlap_mm2(verdicts.corrections.get(correction, shapely.Polygon()))
        for correction in Correction
    )
    tissue_mm2 = classification.area_mm2 - ignored_mm2
    positive_mm2 = np.minimum(remaining_mm2 + compute_overlap_mm2(verdicts.added), tissue_mm2)
    tumour_mm2 = None
    if classification.viable is not None:
        by_tile = np.where(classification.viable, tissue_mm2 - other_mm2, positive_mm2 + viable_mm2)
        tumour_mm2 = float(np.clip(by_tile, positive_mm2, tissue_mm2).sum())
    return build_figures(float(positive_mm2.sum()), float(tissue_mm2.sum()), tumour_mm2)
