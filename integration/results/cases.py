"""Computes a patient's row from their slides, weighted by area."""

from collections.abc import Sequence
from dataclasses import dataclass

from grading.scoring.figures import (
    SlideMeasurements,
    apply_label,
    build_figures,
    contradicts_areas,
    get_score_review_reason,
)
from integration.primitives.names import normalise_name
from integration.review.result_fields import FIELD_NAMES, get_reviewed_fields
from integration.review.reviewed_result import ReviewedResult

_OMITTED_FIELDS = {
    "reason",
    "probability",
    "positive_mm2",
    "tissue_mm2",
    "reviewed_at",
    "likely_label",
    "excluded_mm2",
}
CASE_COLUMNS = (
    *("patient", "model", "slides", "slides_excluded", "slides_to_review", "slides_reviewed", "tissue_mm2"),
    *(name for name in FIELD_NAMES if name not in _OMITTED_FIELDS),
    *("reason", "excluded", "checksum", "within", "notes"),
)

_WHOLE_SLIDE = "(whole slide)"


@dataclass(frozen=True)
class ExcludedSlide:
    """A slide whose areas cannot be used. A reviewer's label on it still counts."""

    reason: str
    reviewed_label: str | None = None
    is_positive: bool = False


def build_case_row(slides: Sequence[ReviewedResult], excluded: Sequence[ExcludedSlide]) -> dict[str, object]:
    """Return the `CASE_COLUMNS` values. Reviewed figures use the prediction of each unreviewed slide."""
    classes = {
        normalise_name(name): name
        for name in (slide.record.origin.within or _WHOLE_SLIDE for slide in slides)
    }
    row: dict[str, object] = {
        "within": None if list(classes.values()) == [_WHOLE_SLIDE] else "; ".join(classes.values()),
        "slides": len(slides) + len(excluded),
        "slides_excluded": len(excluded),
        "slides_to_review": sum(slide.needs_review for slide in slides),
        "slides_reviewed": sum(slide.reviewed is not None for slide in slides),
        "excluded": "; ".join(slide.reason for slide in excluded),
        "reviewer": ", ".join(sorted({name for slide in slides for name in slide.reviewers})),
        "checksum": " ".join(sorted({slide.record.origin.checksum for slide in slides})),
    }
    other_labels = [slide.reviewed_label for slide in excluded]
    if not slides:
        labels = {slide.reviewed_label for slide in excluded if slide.is_positive} or set(other_labels)
        return row | {"reviewed_label": labels.pop() if len(labels) == 1 else None}
    positive = slides[0].record.vocabulary.positive_label
    reviews = [slide.reviewed for slide in slides if slide.reviewed]
    if positive in {*other_labels, *(review.label for review in reviews)}:
        row["reviewed_label"] = positive
    if len(classes) > 1:
        return row | {
            "label": positive if any(slide.record.figures.label == positive for slide in slides) else None,
            "reason": "no areas and no negative label, because the slides were graded with different --within",
        }
    # A slide that needs review may still carry the negative label that an earlier version gave it.
    withheld_labels = [None for slide in slides if slide.record.review_reason]
    predicted = _pool_figures(
        slides,
        [slide.record.figures for slide in slides],
        sum(slide.record.tissue_mm2 for slide in slides),
        [None] * len(excluded) + withheld_labels,
    )
    scoring = slides[0].record.vocabulary.necrosis
    reasons = (
        [score_reason] if scoring and (score_reason := get_score_review_reason(predicted, scoring)) else []
    )
    if reasons:
        predicted = predicted.model_copy(update={"necrosis_score": None})
    if predicted.label is None:
        cause = "are excluded" if excluded else "have no label"
        reasons.append(f"no slide is positive, and some {cause}")
    inputs = [slide.grade_inputs for slide in slides if slide.grade_inputs]
    grade_inputs = max(inputs, key=lambda values: values.mitoses, default=None)
    if len({(values.scheme, values.differentiation) for values in inputs}) > 1:
        grade_inputs = None
        reasons.append("no grade, because the slides differ in scheme or differentiation")
    row |= predicted.model_dump() | {
        "tissue_mm2": round(sum(slide.record.tissue_mm2 for slide in slides), 6),
        "grade": grade_inputs.grade(predicted) if grade_inputs else None,
        "reason": "; ".join(reasons),
    }
    if reviews:
        unreviewed = [slide for slide in slides if slide.reviewed is None]
        reviewed = _pool_figures(
            slides,
            [*reviews, *(slide.record.figures for slide in unreviewed)],
            sum(slide.reviewed_tissue_mm2 for slide in slides),
            [*other_labels, *(None for slide in unreviewed if slide.record.review_reason)],
        )
        if unreviewed and scoring and get_score_review_reason(reviewed, scoring):
            reviewed = reviewed.model_copy(update={"necrosis_score": None})
        row |= get_reviewed_fields(reviewed, grade_inputs.grade(reviewed) if grade_inputs else None)
    return row


def _pool_figures(
    slides: Sequence[ReviewedResult],
    figures: Sequence[SlideMeasurements],
    tissue_mm2: float,
    other_labels: Sequence[str | None],
) -> SlideMeasurements:
    """Sum `figures`. The label is positive if any slide's is, and negative only if every slide's is."""
    schema = slides[0].record.vocabulary
    labels = {*other_labels, *(slide.label for slide in figures)}
    label = None
    if schema.positive_label in labels:
        label = schema.positive_label
    elif labels == {schema.negative_label}:
        label = schema.negative_label
    tumour_areas = [slide.tumour_mm2 for slide in figures if slide.tumour_mm2 is not None]
    pooled = build_figures(
        sum(slide.positive_mm2 for slide in figures),
        tissue_mm2,
        sum(tumour_areas) if len(tumour_areas) == len(figures) else None,
    )
    is_contradicted = any(contradicts_areas(slide, schema.positive_label) for slide in figures)
    return apply_label(pooled, label, schema.positive_label, None if is_contradicted else schema.necrosis)
