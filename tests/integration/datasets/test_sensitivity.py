"""The validation of a label that rules out disease."""

import numpy as np
import pytest

from grading.bundles.manifest import DecisionRule

pytest.importorskip("scipy")
from grading.training.calibration.review_limits import (
    get_rule_out_threshold,
    get_threshold_rank,
    validate_sensitivity,
)

DECISION = DecisionRule(
    positive_label="malignant",
    negative_label="normal",
    rule_out_label="normal",
    review_low=0.5,
    review_high=0.9,
)


@pytest.mark.parametrize(("patient_count", "rank"), [(0, 0), (58, 0), (59, 1), (92, 1), (93, 2), (124, 3)])
def test_the_rank_follows_the_binomial_bound(patient_count, rank):
    assert get_threshold_rank(patient_count) == rank


@pytest.mark.parametrize(("patient_count", "review_low", "missed_count"), [(59, 0.1, 0), (93, 0.2, 1)])
def test_the_threshold_is_lowered_to_the_order_statistic(patient_count, review_low, missed_count):
    decision = validate_sensitivity(DECISION, [0.2, *[0.99] * (patient_count - 2), 0.1])
    assert decision.review_low == review_low
    assert decision.sensitivity_validation.missed_patient_count == missed_count


def test_58_patients_validate_nothing():
    assert validate_sensitivity(DECISION, [0.99] * 58).sensitivity_validation is None


@pytest.mark.parametrize("patient_count", [59, 93, 300])
def test_the_sensitivity_is_reached_in_95_percent_of_simulated_cohorts(patient_count):
    # For uniform scores, the threshold equals the true miss rate.
    cohorts = np.random.default_rng(0).random((400, patient_count))
    miss_rates = np.array([get_rule_out_threshold(scores.tolist()) for scores in cohorts])
    assert 0.01 < (miss_rates > 0.05).mean() < 0.08
