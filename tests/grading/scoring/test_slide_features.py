import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grading.scoring.slide_features import INPUT_SLICES, compute_slide_features


def compute_reference_features(grid):
    """Compute the features by brute force from the paper's definitions, on tiles of 100 px."""
    tissue = [
        (100 * row, 100 * column, probability)
        for (row, column), probability in np.ndenumerate(grid)
        if not math.isnan(probability)
    ]
    malignant = [tile for tile in tissue if tile[2] >= 0.5]
    if not malignant:
        return [0] * 18
    histogram = [0.0] * 10
    for *_, probability in malignant:
        histogram[min(9, (round(float(probability) * 100) - 50) // 5)] += 1 / len(tissue)
    xs = [0.525 + 0.05 * index for index in range(10)]
    slope = (10 * np.dot(xs, histogram) - sum(xs) * sum(histogram)) / (10 * np.dot(xs, xs) - sum(xs) ** 2)
    components = []
    for radius in (142, 283, 425, 566, 708):
        unvisited, component_count = {tile[:2] for tile in malignant}, 0
        while unvisited:
            component_count += 1
            frontier = [unvisited.pop()]
            for tile in frontier:
                neighbours = {other for other in unvisited if math.dist(tile, other) <= radius}
                unvisited -= neighbours
                frontier += neighbours
        components.append(component_count / len(malignant))
    intercept = (sum(histogram) - slope * sum(xs)) / 10
    return [len(malignant) / len(tissue), *histogram, slope, intercept, *components]


@given(
    st.integers(1, 45), st.integers(1, 45), st.sampled_from([0, 0.01, 0.03, 0.08, 0.3]), st.integers(0, 999)
)
def test_features_match_brute_force(row_count, column_count, density, seed):
    rng = np.random.default_rng(seed)
    shape = (row_count, column_count)
    grid = np.float32(
        (rng.integers(0, 50, shape) + (rng.random(shape) < density) * rng.integers(50, 52)) / 100
    )
    grid[rng.random(shape) < 0.2] = np.nan
    assert compute_slide_features(grid) == pytest.approx(compute_reference_features(grid), abs=1e-5)


@pytest.mark.parametrize(
    ("offset", "link_count"), [((1, 1), 5), ((0, 2), 4), ((5, 5), 1), ((1, 7), 1), ((2, 7), 0)]
)
def test_each_radius_is_a_whole_number_of_diagonals(offset, link_count):
    grid = np.zeros((8, 8), np.float32)
    grid[0, 0] = grid[offset] = 1
    assert (
        compute_slide_features(grid)[INPUT_SLICES["MCC"]].tolist()
        == [1] * (5 - link_count) + [0.5] * link_count
    )


def test_features_are_zero_without_tissue():
    assert not compute_slide_features(np.full((3, 3), np.nan, np.float32)).any()
