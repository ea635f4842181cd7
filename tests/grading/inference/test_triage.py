"""The cascade's tile selection, on simulated features with a linear teacher."""

from types import SimpleNamespace

import numpy as np
import pytest

from grading.inference.cascade.margins import compute_categories_and_margins
from grading.inference.cascade.triage import GROUP_TILES, Triage
from grading.runtimes import to_probabilities
from tests.bundles import write_bundle

pytest.importorskip("sklearn")
pytest.importorskip("torch")
from grading.training.distillation.student_fit import estimate_cascade_limits, fit_regression
from grading.training.distillation.trial import DistillationSlide, HeldOutSlide

FEATURE_COUNT, NOISE = 16, 0.5
WEIGHTS = np.random.default_rng(0).normal(size=FEATURE_COUNT)


def simulate_slide(seed, tile_count=200, offset=0.0, weights=WEIGHTS):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(tile_count, FEATURE_COUNT)).astype(np.float32)
    odds = (features @ weights * 0.6 + offset + rng.normal(0, NOISE, tile_count))[:, None]
    return DistillationSlide(
        range(tile_count), to_probabilities(odds.astype(np.float32)), np.zeros(tile_count, bool), features
    )


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    training_slides = [simulate_slide(seed, offset=offset) for seed, offset in enumerate([-1, 1] * 3)]
    held_out = [
        HeldOutSlide(slide, 0, fit_regression([other for other in training_slides if other is not slide]))
        for slide in training_slides
    ]
    manifest = write_bundle(tmp_path_factory.mktemp("teacher")).manifest
    changes = {"classes": ("other", "necrosis"), "positive_classes": ("necrosis",), "necrosis": None}
    changes["cascade"] = estimate_cascade_limits(held_out, 64, 0.99)
    return SimpleNamespace(
        regression=fit_regression(training_slides), manifest=manifest.model_copy(update=changes)
    )


def run_triage(student, new_slide):
    """Return the fraction of tiles whose category changed, and the fraction that the teacher classified."""
    triage = Triage(student.regression, student.manifest)
    groups = np.array_split(np.arange(len(new_slide.tiles)), len(new_slide.tiles) // GROUP_TILES)
    outputs = [
        triage.classify_tiles(new_slide.features[indices], new_slide.probabilities[indices].__getitem__)
        for indices in groups
    ]
    probabilities, uncertainties = map(np.concatenate, zip(*outputs, strict=True))
    assert (probabilities[uncertainties == 0] == new_slide.probabilities[uncertainties == 0]).all()
    categories, expected_categories = (
        compute_categories_and_margins(values, student.manifest)[0]
        for values in (probabilities, new_slide.probabilities)
    )
    return (categories != expected_categories).mean(), (uncertainties == 0).mean()


def test_error_components_are_estimated(student):
    limits = student.manifest.cascade
    assert limits.tile_error == pytest.approx(NOISE, rel=0.1)
    assert limits.slide_error == pytest.approx(1.2, rel=0.1)  # from the mean of the other five
    assert limits.look_error < NOISE / 2


@pytest.mark.parametrize("seed", range(10, 15))
@pytest.mark.parametrize("offset", [0, 3])
def test_categories_are_preserved_on_a_slide_with_an_offset(student, seed, offset):
    changed_fraction, teacher_fraction = run_triage(student, simulate_slide(seed, 2048, offset))
    assert changed_fraction <= 0.01 and teacher_fraction < 0.35


def test_inaccurate_student_sends_most_tiles_to_the_teacher(student):
    changed_fraction, teacher_fraction = run_triage(student, simulate_slide(20, 2048, weights=-WEIGHTS))
    assert changed_fraction <= 0.01 and teacher_fraction > 0.9
