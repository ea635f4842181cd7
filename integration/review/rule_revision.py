"""Applies corrected labelling rules to a stored result, without changing its figures."""

from dataclasses import replace

from grading.pipeline import RULE_REVISION, Grade
from integration.review.reviewed_result import ReviewedResult

_UNCHECKED_REASON = "not checked: earlier weights gave this label under earlier rules. Grade the slide again"


def apply_rule_revision(result: ReviewedResult, reassessed: Grade | None) -> ReviewedResult:
    """Return `result` with a review reason if the current rules withhold its label.

    `reassessed` is its grade under the current rules, or None if other weights or settings produced it.
    """
    record = result.record
    if record.rule_revision >= RULE_REVISION:
        return result
    update: dict[str, object] = {}
    reason = _UNCHECKED_REASON if record.figures.label == record.vocabulary.negative_label else None
    if reassessed:
        reason = reassessed.review_reason
        update = {
            "rule_revision": RULE_REVISION,
            "likely_label": record.figures.label or reassessed.likely_label,
            "excluded_mm2": reassessed.excluded_mm2,
        }
    if record.review_reason in (None, _UNCHECKED_REASON) and not result.slide_verdict:
        update["review_reason"] = reason
    return replace(result, record=record.model_copy(update=update))
