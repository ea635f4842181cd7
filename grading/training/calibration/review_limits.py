"""The limits that send a slide to review: unfamiliar tissue, and probabilities near the decision threshold.

For a label that rules out disease, the lower limit is a distribution-free bound on the sensitivity.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
from scipy.stats import binom
from sklearn.cluster import MiniBatchKMeans
from sklearn.utils.extmath import randomized_svd

from grading.arrays import Booleans, Doubles, Floats
from grading.bundles.manifest import (
    MIN_POSITIVE_PATIENT_COUNT,
    DecisionRule,
    FamiliarityLimits,
    SensitivityValidation,
)
from grading.quality.familiarity import FamiliarityModel
from grading.runtimes.networks.scaling import compute_feature_scale

_MIN_LABEL_PRECISION = 0.95
_SLIDE_PASS_RATE = 0.9
UNREACHABLE_PROBABILITY = 1.01  # a `review_high` that no probability reaches

_MAX_COMPONENTS = 64
_MAX_CLUSTERS = 128
_TILE_PASS_RATE = 0.95
_UNFAMILIAR_FRACTION = 0.5
_MIN_MARGIN = 0.3  # in log odds
_SMALL_SAMPLE_MARGIN = 10

_SENSITIVITY = 0.95
_CONFIDENCE = 0.95


def fit_familiarity(features: Floats, seed: int) -> FamiliarityModel:
    """Standardise `features`, project them onto their principal components, and cluster them."""
    mean, scale = features.mean(axis=0), compute_feature_scale(features.std(axis=0))
    standardised = (features - mean) * scale
    component_count = max(1, min(_MAX_COMPONENTS, min(standardised.shape) // 4))
    _, singular_values, components = randomized_svd(standardised, component_count, random_state=seed)
    variances = singular_values**2 / len(standardised) + 1e-9
    weights = np.sqrt(variances[-1] / variances)
    projected = standardised @ components.T * weights
    clusters = MiniBatchKMeans(
        max(1, min(_MAX_CLUSTERS, len(projected) // 4)), n_init=1, random_state=seed
    ).fit(projected)
    return FamiliarityModel(mean, scale, components.T, weights, clusters.cluster_centers_)


def compute_familiarity_limits(held_out_distances: Sequence[Floats]) -> FamiliarityLimits:
    """Return a distance limit that 95% of held-out tiles and 90% of held-out slides pass."""
    tile_limit = np.quantile(np.concatenate(held_out_distances), _TILE_PASS_RATE)
    slide_limits = np.sort(
        [
            np.quantile(distances, 1 - _UNFAMILIAR_FRACTION, method="higher")
            for distances in held_out_distances
        ]
    )
    # Conformal rank: the expected pass rate of a new slide is `_SLIDE_PASS_RATE`, given enough slides.
    rank = min(len(slide_limits), int(np.ceil(_SLIDE_PASS_RATE * (len(slide_limits) + 1))))
    limit = max(float(tile_limit), float(slide_limits[rank - 1]))
    return FamiliarityLimits(
        max_distance=round(limit + 1e-4, 4), max_unfamiliar_fraction=_UNFAMILIAR_FRACTION
    )


def compute_review_band(probabilities: Doubles, is_positive: Booleans, centre: float) -> tuple[float, float]:
    """Return the narrowest band around `centre` and 0.5 outside which both labels have 95% precision."""
    high = _find_precise_threshold(
        probabilities, is_positive, _add_margin(max(centre, 0.5), int((~is_positive).sum()))
    )
    low = _find_precise_threshold(
        1 - probabilities, ~is_positive, _add_margin(1 - min(centre, 0.5), int(is_positive.sum()))
    )
    return 0.0 if low is None else round(1 - low, 8), UNREACHABLE_PROBABILITY if high is None else round(
        high, 8
    )


def _add_margin(probability: float, counterexample_count: int) -> float:
    """Raise `probability` by a log-odds margin that grows as `counterexample_count` falls."""
    odds_ratio = math.exp(_MIN_MARGIN + _SMALL_SAMPLE_MARGIN / (counterexample_count + 1))
    return probability * odds_ratio / (probability * odds_ratio + 1 - probability)


def _find_precise_threshold(scores: Doubles, is_correct: Booleans, start: float) -> float | None:
    """Return the lowest threshold from `start` that reaches `_MIN_LABEL_PRECISION`, or None."""
    levels = np.unique(scores[scores >= start])
    for threshold, level in zip([start, *((levels[:-1] + levels[1:]) / 2)], levels, strict=False):
        outcomes = is_correct[scores >= level]
        error_count = int((~outcomes).sum())
        # Count one additional error, because the observed rate of a small sample may be optimistic.
        if not error_count or error_count + 1 <= round((1 - _MIN_LABEL_PRECISION) * (len(outcomes) + 1), 9):
            return float(threshold)
    return None


def get_threshold_rank(patient_count: int) -> int:
    """Return the largest k for which the k-th lowest of `patient_count` scores gives the bound, or 0."""
    miss_counts = np.arange(patient_count)
    return int((binom.cdf(miss_counts, patient_count, 1 - _SENSITIVITY) <= 1 - _CONFIDENCE).sum())


def get_rule_out_threshold(scores: Collection[float]) -> float:
    """Return the order statistic of `scores` that gives the bound, or the lowest score if there are too few."""
    return sorted(scores)[max(get_threshold_rank(len(scores)), 1) - 1] if scores else 0.0


def validate_sensitivity(decision: DecisionRule, scores: Collection[float]) -> DecisionRule:
    """Lower `review_low` to the bound that `scores`, one for each held-out positive patient, support."""
    if decision.rule_out_label is None or len(scores) < MIN_POSITIVE_PATIENT_COUNT:
        return decision.model_copy(update={"sensitivity_validation": None})
    review_low = min(decision.review_low, get_rule_out_threshold(scores))
    validation = SensitivityValidation(
        positive_patient_count=len(scores), missed_patient_count=sum(score < review_low for score in scores)
    )
    return decision.model_copy(update={"review_low": review_low, "sensitivity_validation": validation})
