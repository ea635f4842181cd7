import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from grading.bundles.manifest import CleanupSettings
from grading.scoring.cleanup import find_highest_region_threshold, remove_small_regions
from grading.scoring.figures import measure_areas
from grading.scoring.regions import MAX_RINGS, MAX_VERTICES, build_regions
from grading.scoring.tile_map import TileClassification
from grading.slide import Spacing
from grading.tissue.tiling import Grid

SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=12)
masks = arrays(bool, SHAPES, elements=st.booleans(), fill=st.nothing())
cleanups = st.builds(CleanupSettings, remove_isolated=st.booleans(), min_region_mm2=st.integers(0, 5))


def parse_mask(text):
    return np.array([[letter == "#" for letter in row] for row in text.split()])


def make_classification(mask, spacing_um=0.2527):
    """Return a classification of `mask` on a grid whose last row and column are clipped."""
    step = 100 / spacing_um
    grid = Grid(
        int((mask.shape[1] - 0.4) * step), int((mask.shape[0] - 0.3) * step), 100, Spacing(*[spacing_um] * 2)
    )
    return TileClassification(grid, grid.compute_areas_mm2(), mask, None)


def build_test_regions(classification, within=None):
    return build_regions(classification, np.full(classification.positive.shape, 0.9, np.float32), within)


def flood_fill(mask):
    unvisited = {tuple(position) for position in np.argwhere(mask).tolist()}
    while unvisited:
        group = [unvisited.pop()]
        for row, column in group:
            neighbours = {
                (row + row_offset, column + column_offset)
                for row_offset in (-1, 0, 1)
                for column_offset in (-1, 0, 1)
            } & unvisited
            unvisited -= neighbours
            group.extend(neighbours)
        yield group


@given(masks, cleanups)
def test_cleanup_equals_a_flood_fill(mask, cleanup):
    min_tile_count = max(cleanup.min_region_mm2, 2 if cleanup.remove_isolated else 1)
    expected = {position for group in flood_fill(mask) if len(group) >= min_tile_count for position in group}
    assert {
        tuple(p) for p in np.argwhere(remove_small_regions(mask, np.ones(mask.shape), cleanup)).tolist()
    } == expected


@given(
    arrays(np.float32, SHAPES, elements=st.sampled_from([np.nan, 0, 0.25, 0.5, 1]), fill=st.nothing()),
    cleanups,
)
def test_slide_probability_is_the_highest_threshold_that_leaves_a_region(probability, cleanup):
    area = np.ones(probability.shape)
    surviving = [
        threshold
        for threshold in (0, 0.25, 0.5, 1)
        if remove_small_regions(probability >= threshold, area, cleanup).any()
    ]
    assert find_highest_region_threshold(probability, area, cleanup) == max(surviving, default=None)


@given(masks, st.sampled_from([0.2527, 0.5, 1.008]))
def test_polygons_are_valid_and_cover_exactly_the_positive_tiles(mask, spacing_um):
    classification = make_classification(mask, spacing_um)
    regions = build_test_regions(classification).regions
    assert sorted(region.tile_count for region in regions) == sorted(map(len, flood_fill(mask)))
    for region in regions:
        assert region.geometry.is_valid
        assert region.geometry.area * classification.grid.pixel_mm2 == pytest.approx(region.area_mm2)
    covered = classification.grid.compute_overlap_mm2(
        shapely.union_all([region.geometry for region in regions])
    )
    np.testing.assert_allclose(covered, classification.area_mm2 * mask)


def test_a_ring_with_an_island_and_tiles_that_touch_at_a_corner():
    mask = parse_mask("#####.. #...#.. #.#.#.. #...#.. #####.. .....#. ......#")
    ring, island = build_test_regions(make_classification(mask)).regions
    parts = sorted(ring.geometry.geoms, key=lambda part: part.area)
    assert [len(part.interiors) for part in parts] == [0, 0, 1]
    assert ring.geometry.is_valid and island.tile_count == 1


@given(masks, st.floats(50, 3000))
def test_regions_stay_inside_the_outlines(mask, radius):
    within = shapely.Point(900.3, 700.7).buffer(radius)
    for region in build_test_regions(make_classification(mask), within).regions:
        assert region.geometry.is_valid and region.geometry.geom_type in ("Polygon", "MultiPolygon")
        assert within.buffer(1).covers(region.geometry)
        assert (shapely.get_coordinates(region.geometry) % 1 == 0).all()


@pytest.mark.parametrize("density", [0.05, 0.5, 0.9])
def test_a_noisy_map_gives_few_objects_and_exact_areas(density):
    mask = np.random.default_rng(0).random((300, 300)) < density
    classification = make_classification(mask)
    shapes = [region.geometry for region in build_test_regions(classification).regions]
    rings = shapely.get_rings(shapely.get_parts(shapes))
    assert len(rings) <= MAX_RINGS and shapely.get_num_coordinates(rings).sum() <= MAX_VERTICES + MAX_RINGS
    assert shapely.is_valid(shapes).all()
    exact_mm2 = classification.area_mm2[mask].sum()
    assert measure_areas(classification).positive_mm2 == pytest.approx(exact_mm2)
    assert shapely.area(shapes).sum() * classification.grid.pixel_mm2 == pytest.approx(exact_mm2, rel=0.03)
