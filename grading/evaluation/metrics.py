"""Binary classification and agreement metrics. An undefined metric, such as 0 / 0, is NaN."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from grading.arrays import Doubles

THRESHOLDS = (np.arange(1, 101) / 100).astype(np.float32)
_RESAMPLE_COUNT = 1000


def divide_or_nan(numerator: float, denominator: float) -> float:
    """Return `numerator / denominator`, or NaN if `denominator` is 0."""
    return float(numerator / denominator) if denominator else math.nan


@dataclass(frozen=True)
class ConfusionMatrix:
    """A binary confusion matrix."""

    tp: int
    fn: int
    fp: int
    tn: int

    @classmethod
    def from_predictions(cls, truth: ArrayLike, predicted: ArrayLike) -> Self:
        """Count the outcomes of the boolean arrays `truth` and `predicted`."""
        outcome_indices = 2 * ~np.asarray(truth, bool) + ~np.asarray(predicted, bool)
        return cls(*np.bincount(outcome_indices.ravel(), minlength=4).tolist())

    @property
    def total(self) -> int:
        return self.tp + self.fn + self.fp + self.tn

    @property
    def sensitivity(self) -> float:
        return divide_or_nan(self.tp, self.tp + self.fn)

    @property
    def specificity(self) -> float:
        return divide_or_nan(self.tn, self.tn + self.fp)

    @property
    def precision(self) -> float:
        return divide_or_nan(self.tp, self.tp + self.fp)

    @property
    def f1(self) -> float:
        return divide_or_nan(2 * self.tp, 2 * self.tp + self.fp + self.fn)

    @property
    def accuracy(self) -> float:
        return divide_or_nan(self.tp + self.tn, self.total)

    @property
    def balanced_accuracy(self) -> float:
        return (self.sensitivity + self.specificity) / 2


def compute_auc(truth: ArrayLike, probabilities: ArrayLike) -> float:
    """Return the area under the ROC curve, counting ties as half."""
    is_positive = np.asarray(truth, bool)
    values, ranks = np.unique(np.asarray(probabilities), return_inverse=True)
    return compute_histogram_auc(
        *(np.bincount(ranks[group], minlength=len(values)) for group in (is_positive, ~is_positive))
    )


def compute_histogram_auc(positives: ArrayLike, negatives: ArrayLike) -> float:
    """Return the AUC from the counts of `positives` and `negatives` in bins of ascending probability."""
    positive_counts, negative_counts = np.asarray(positives, float), np.asarray(negatives, float)
    return divide_or_nan(
        positive_counts @ (negative_counts.cumsum() - negative_counts / 2),
        positive_counts.sum() * negative_counts.sum(),
    )


def count_at_thresholds(
    truth: ArrayLike, probabilities: ArrayLike, thresholds: ArrayLike = THRESHOLDS
) -> list[ConfusionMatrix]:
    """Return the confusion matrix at each of `thresholds`. A probability equal to the threshold is positive."""
    is_positive, values = np.asarray(truth, bool), np.asarray(probabilities)
    positives, negatives = np.sort(values[is_positive]), np.sort(values[~is_positive])
    fn_counts, tn_counts = (
        np.searchsorted(group, np.asarray(thresholds)).tolist() for group in (positives, negatives)
    )
    return [
        ConfusionMatrix(len(positives) - fn, fn, len(negatives) - tn, tn)
        for fn, tn in zip(fn_counts, tn_counts, strict=True)
    ]


def find_best_f1_threshold(truth: ArrayLike, probabilities: ArrayLike) -> float:
    """Return the threshold in THRESHOLDS with the highest F1. The median of ties has the widest margin."""
    scores = np.nan_to_num([counts.f1 for counts in count_at_thresholds(truth, probabilities)])
    best = np.flatnonzero(scores == scores.max())
    return round(float(THRESHOLDS[best[len(best) // 2]]), 2)


def find_sensitivity_threshold(positive_probabilities: ArrayLike, sensitivity: float) -> float:
    """Return the highest threshold that reaches `sensitivity` on `positive_probabilities`."""
    ranked = np.sort(np.asarray(positive_probabilities))
    required_count = max(1, math.ceil(round(sensitivity * len(ranked), 9)))
    return float(ranked[len(ranked) - required_count])


def compute_bootstrap_intervals(
    patient_counts: Doubles, compute_metrics: Callable[[Doubles], Sequence[float]]
) -> Doubles:
    """Return 95% confidence intervals of shape (metric_count, 2).

    Patients are resampled, because one patient's tiles and slides are not independent. `patient_counts` has
    one row for each patient, and `compute_metrics` takes a weighted sum of those rows.
    """
    patient_count = len(patient_counts)
    weights = np.random.default_rng(0).multinomial(
        patient_count, np.full(patient_count, 1 / patient_count), _RESAMPLE_COUNT
    )
    samples = np.array([compute_metrics(sums) for sums in weights @ patient_counts])
    intervals = np.full((samples.shape[1], 2), np.nan)
    for interval, column in zip(intervals, samples.T, strict=True):
        if patient_count > 1 and len(defined := column[~np.isnan(column)]):
            interval[:] = np.quantile(defined, (0.025, 0.975))
    return intervals


@dataclass(frozen=True)
class BlandAltman:
    """The mean of measured minus reference values, and the 95% limits of agreement."""

    bias: float
    lower_limit: float
    upper_limit: float

    @classmethod
    def from_measurements(cls, reference: ArrayLike, measured: ArrayLike) -> Self:
        differences = np.asarray(measured, float) - np.asarray(reference, float)
        bias = float(differences.mean())
        half_width = 1.96 * float(differences.std(ddof=1)) if len(differences) > 1 else math.nan
        return cls(bias, bias - half_width, bias + half_width)


def compute_weighted_kappa(first: ArrayLike, second: ArrayLike) -> float:
    """Return Cohen's kappa of two sequences of scores, with quadratic weights."""
    first_scores, second_scores = np.asarray(first, float), np.asarray(second, float)
    if not len(first_scores):
        return math.nan
    chance_disagreement = (
        first_scores.var() + second_scores.var() + (first_scores.mean() - second_scores.mean()) ** 2
    )
    return 1 - divide_or_nan(((first_scores - second_scores) ** 2).mean(), chance_disagreement)
