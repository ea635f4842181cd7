"""The fields that a result has in JSON, metadata and tables."""

from dataclasses import dataclass, fields

from grading.scoring.figures import SlideMeasurements


@dataclass(frozen=True, kw_only=True)
class ResultFields:
    """The order is that of the table columns. The names are stored in the ledger and in repositories."""

    reason: str | None = None
    label: str | None = None
    probability: float | None = None
    positive_fraction: float | None = None
    positive_mm2: float | None = None
    tissue_mm2: float | None = None
    tumour_mm2: float | None = None
    necrosis_percent: float | None = None
    necrosis_score: int | None = None
    grade: int | None = None
    reviewed_label: str | None = None
    reviewed_fraction: float | None = None
    reviewed_percent: float | None = None
    reviewed_score: int | None = None
    reviewed_grade: int | None = None
    reviewer: str | None = None
    reviewed_at: str | None = None
    likely_label: str | None = None
    excluded_mm2: float | None = None


FIELD_NAMES = tuple(field.name for field in fields(ResultFields))


def get_reviewed_fields(figures: SlideMeasurements | None, grade: int | None) -> dict[str, object]:
    """Return the `reviewed_` fields of a slide or a patient."""
    return {
        "reviewed_label": figures and figures.label,
        "reviewed_fraction": figures and figures.positive_fraction,
        "reviewed_percent": figures and figures.necrosis_percent,
        "reviewed_score": figures and figures.necrosis_score,
        "reviewed_grade": grade,
    }
