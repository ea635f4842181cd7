"""Folds, the review band and the familiarity check."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("sklearn")
from grading.training.calibration import review_limits
from grading.training.datasets.folds import assign_folds


@given(
    st.lists(st.tuples(st.sampled_from("abcdefghij"), st.booleans()), min_size=1),
    st.integers(2, 6),
    st.integers(0, 5),
)
def test_folds_are_grouped_by_patient_and_stratified(slides, max_folds, seed):
    patients, is_positive = zip(*slides, strict=True)
    folds = assign_folds(patients, is_positive, max_folds, seed)
    assert len(set(zip(patients, folds, strict=True))) == len(set(patients))
    assert set(folds) == set(range(min(max_folds, len(set(patients)))))
    positive_folds = {fold for fold, has_positive in zip(folds, is_positive, strict=True) if has_positive}
    assert len(positive_folds) == min(
        max_folds, len({patient for patient, has_positive in slides if has_positive})
    )
    assert assign_folds(patients[::-1], is_positive[::-1], max_folds, seed) == folds[::-1]


@given(st.lists(st.tuples(st.floats(0, 1, width=32), st.booleans()), max_size=80), st.floats(0.01, 1))
def test_labels_outside_the_review_band_have_95_percent_precision(slides, centre):
    probabilities, truth = np.array([p for p, _ in slides]), np.array([t for _, t in slides], bool)
    low, high = review_limits.compute_review_band(probabilities, truth, centre)
    assert 0 <= low <= centre <= high
    for is_correct in (truth[probabilities >= high], ~truth[probabilities < low]):
        assert not len(is_correct) or is_correct.mean() >= 0.95


def test_accurate_model_gets_a_narrow_band_and_a_random_one_gives_no_label():
    truth = np.arange(100) % 2 == 0
    assert review_limits.compute_review_band(np.where(truth, 0.9, 0.1), truth, 0.5) == pytest.approx(
        (0.38, 0.62), abs=0.01
    )
    assert review_limits.compute_review_band(np.repeat(np.linspace(0, 1, 50), 2), truth, 0.5) == (
        0,
        review_limits.UNREACHABLE_PROBABILITY,
    )


def test_two_slides_for_each_label_give_a_wide_review_band():
    low, high = review_limits.compute_review_band(
        np.array([0.001, 0.01, 0.3, 0.999]), np.array([0, 0, 1, 1], bool), 0.02
    )
    assert low < 0.02 and 0.95 < high < 0.999


def test_familiarity_passes_new_slides_of_the_same_kind_and_no_others():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(8, 60))

    def sample_features(mixing_matrix=mixing):
        latent = rng.normal(size=(30, 8)) + rng.normal(0, 0.5, 8)
        return (latent @ mixing_matrix + rng.normal(0, 0.2, (30, 60))).astype(np.float32)

    model = review_limits.fit_familiarity(np.concatenate([sample_features() for _ in range(20)]), seed=0)
    limits = review_limits.compute_familiarity_limits(
        [model.compute_distances(sample_features()) for _ in range(20)]
    )

    def is_familiar(features):
        return (
            model.compute_distances(features) > limits.max_distance
        ).mean() <= limits.max_unfamiliar_fraction

    assert np.mean([is_familiar(sample_features()) for _ in range(50)]) >= 0.9
    assert not any(is_familiar(sample_features(rng.normal(size=(8, 60)))) for _ in range(20))
