import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grading.evaluation import metrics
from grading.evaluation.metrics import BlandAltman, ConfusionMatrix

labelled_scores = st.lists(
    st.tuples(st.booleans(), st.integers(0, 10).map(lambda n: n / 10)), min_size=1, max_size=30
)


def test_metrics_match_rai_et_al():
    counts = ConfusionMatrix.from_predictions(
        np.repeat([1, 1, 0, 0], [929, 222, 546, 33505]), np.repeat([1, 0, 1, 0], [929, 222, 546, 33505])
    )
    assert counts == ConfusionMatrix(tp=929, fn=222, fp=546, tn=33505)
    actual = (counts.sensitivity, counts.specificity, counts.f1, counts.accuracy, counts.balanced_accuracy)
    assert actual == pytest.approx((0.807, 0.984, 0.708, 0.978, 0.8955), abs=5e-4)


def test_metrics_without_positives_are_nan():
    assert math.isnan(ConfusionMatrix(0, 0, 0, 5).f1)
    assert math.isnan(metrics.compute_auc([], []))


@given(labelled_scores)
def test_auc_is_the_fraction_of_concordant_pairs(cases):
    pairs = [(p > q) + (p == q) / 2 for a, p in cases for b, q in cases if a and not b]
    expected = np.mean(pairs) if pairs else math.nan
    assert metrics.compute_auc(*zip(*cases, strict=True)) == pytest.approx(expected, nan_ok=True)


@given(labelled_scores)
def test_best_f1_threshold_maximises_f1(cases):
    truth, values = zip(*cases, strict=True)
    values = np.float32(values)

    def compute_f1(threshold):
        return np.nan_to_num(ConfusionMatrix.from_predictions(truth, values >= threshold).f1)

    assert compute_f1(metrics.find_best_f1_threshold(truth, values)) == max(
        compute_f1(n / 100) for n in range(1, 101)
    )


@given(st.lists(st.floats(0, 1), min_size=1, max_size=200), st.sampled_from([0.07, 0.5, 0.9, 0.99, 1]))
def test_sensitivity_threshold_is_the_highest_that_reaches_the_target(values, sensitivity):
    threshold = metrics.find_sensitivity_threshold(values, sensitivity)
    assert (
        np.mean(np.greater_equal(values, threshold)) >= sensitivity > np.mean(np.greater(values, threshold))
    )


def test_bland_altman_bias_and_limits():
    actual = BlandAltman.from_measurements([10, 20, 30], [11, 22, 33])
    assert (actual.bias, actual.lower_limit, actual.upper_limit) == pytest.approx((2, 0.04, 3.96))


def test_kappa_matches_scikit_learn():
    reference = pytest.importorskip("sklearn.metrics").cohen_kappa_score
    rng = np.random.default_rng(0)
    first = rng.integers(0, 3, 50)
    second = np.where(rng.random(50) < 0.6, first, rng.integers(0, 3, 50))
    assert metrics.compute_weighted_kappa(first, second) == pytest.approx(
        reference(first, second, weights="quadratic")
    )
    assert math.isnan(metrics.compute_weighted_kappa([1, 1], [1, 1]))
