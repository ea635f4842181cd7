import cv2
import numpy as np
import pytest

from grading.quality.tile_score import compute_tile_score
from grading.tissue import normalisation


def draw_tissue(colour, spread=14, seed=0):
    noise = np.random.default_rng(seed).normal(0, spread, (64, 64, 1))
    grain = np.random.default_rng(seed + 1).normal(0, spread / 3, (64, 64, 3))
    return np.clip(noise + grain + colour, 0, 255).astype(np.uint8)


def measure_image(image):
    return normalisation.measure_stain(image.reshape(-1, 3))


def test_normalisation_matches_target_and_preserves_glass():
    pale, target = draw_tissue((215, 160, 170), 9), measure_image(draw_tissue((180, 90, 170)))
    source = measure_image(pale)
    result = measure_image(normalisation.normalise_stain(pale, source, target))
    assert result.mean == pytest.approx(target.mean, abs=1)
    assert result.deviation == pytest.approx(target.deviation, abs=0.5)
    glass = np.full((4, 4, 3), 245, np.uint8)
    assert np.array_equal(normalisation.normalise_stain(glass, source, target), glass)


def test_glass_does_not_affect_stain_statistics():
    image = draw_tissue((180, 90, 170))
    assert measure_image(np.vstack([image, np.full_like(image, 250)])) == measure_image(image)


def test_normalisation_does_not_amplify_noise():
    flat = draw_tissue((200, 120, 180), 1)
    result = normalisation.normalise_stain(
        flat, measure_image(flat), measure_image(draw_tissue((180, 90, 170), 30))
    )
    assert cv2.meanStdDev(result)[1].max() < 6


@pytest.mark.parametrize("colour", [(225, 130, 190), (110, 60, 150), (225, 170, 175), (200, 50, 70)])
def test_stained_tissue_scores_high(colour):
    assert compute_tile_score(draw_tissue(colour), np.ones((8, 8), bool)) > 0.8


@pytest.mark.parametrize(
    ("colour", "spread"),
    [((30, 140, 90), 14), ((20, 80, 190), 14), ((15, 15, 18), 5), ((140, 120, 80), 14), ((220, 40, 70), 1)],
    ids=["green pen", "blue pen", "black pen", "dirt", "red pen"],
)
def test_pen_and_debris_score_low(colour, spread):
    assert compute_tile_score(draw_tissue(colour, spread), np.ones((64, 64), bool)) < 0.25


def test_low_tissue_coverage_scores_low():
    mask = np.zeros((64, 64), bool)
    assert compute_tile_score(draw_tissue((225, 130, 190)), mask) == 0
    mask[:2] = True
    assert compute_tile_score(draw_tissue((225, 130, 190)), mask) < 0.25
