"""Resampling of regions, and the coordinates of the tile grid."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from grading.readers.sampling import MAX_READ_PX, approximate_bilinear_filter, read_scaled
from grading.slide import Level, Slide, Spacing
from grading.tissue.tiling import Grid


class CoordinateSlide(Slide):
    """A slide whose red and green channels encode the x and y coordinates, scaled to 0 to 250."""

    def __init__(self, *sizes):
        self.levels = tuple(Level.from_size(size, sizes[0]) for size in sizes)
        self.spacing = Spacing(0.25, 0.25)
        self.reads = []

    def read(self, level, x, y, width, height):
        source = self.levels[level]
        assert 0 <= x < x + width <= source.width_px and 0 <= y < y + height <= source.height_px
        self.reads.append((level, x, y, width, height))
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[..., 0] = np.rint((np.arange(x, x + width) + 0.5) * 250 / source.width_px)
        pixels[..., 1] = np.rint((np.arange(y, y + height) + 0.5) * 250 / source.height_px)[:, None]
        return pixels

    def close(self):
        pass


@given(st.floats(-300, 1000), st.floats(-300, 800), st.floats(0.9, 9), st.floats(0.9, 9))
def test_any_region_has_its_coordinates_and_is_white_outside_the_slide(x, y, scale_x, scale_y):
    pixels = read_scaled(
        CoordinateSlide((1001, 803), (250, 200)), (x, y, 64 * scale_x, 48 * scale_y), (64, 48)
    )
    xs, ys = x + (np.arange(64) + 0.5) * scale_x, y + (np.arange(48) + 0.5) * scale_y
    inside = np.outer((ys > 10) & (ys < 793), (xs > 10) & (xs < 991))
    outside = ~np.outer((ys > -10) & (ys < 813), (xs > -10) & (xs < 1011))
    assert (np.abs(pixels[..., 0] - xs * 250 / 1001)[inside] < 2.5).all()
    assert (np.abs(pixels[..., 1] - ys[:, None] * 250 / 803)[inside] < 2.5).all()
    assert (pixels[outside] == 255).all()


def test_a_level_with_rounded_dimensions_is_read_at_exact_coordinates():
    slide = CoordinateSlide((100_003, 80_002), (25_000, 20_000), (6_249, 5_000))
    read_scaled(slide, (98_304, 78_848, 1024, 1024), (256, 256))
    assert slide.reads == [(1, 24_576, 19_712, 256, 256)]


def test_a_large_region_without_a_pyramid_is_read_in_blocks():
    slide = CoordinateSlide((5000, 2200))
    assert read_scaled(slide, (0, 0, 5000, 2200), (100, 44)).shape == (44, 100, 3)
    assert max(max(read[3:]) for read in slide.reads) <= MAX_READ_PX
    assert sum(read[3] * read[4] for read in slide.reads) == 5000 * 2200


@given(st.integers(1, 200_000), st.floats(0.1, 1.2))
def test_tile_edges_cover_the_slide_without_drift(width_px, spacing_um):
    grid = Grid(width_px, 10, 256, Spacing(spacing_um, 1))
    assert grid.xs[0] == 0 and grid.xs[-1] == width_px and (np.diff(grid.xs) > 0).all()
    assert np.abs(grid.xs[:-1] - np.arange(grid.shape[1]) * 256 / spacing_um).max() <= 0.5 + 1e-6


@pytest.mark.parametrize("downsample", [2, 4])
def test_a_smoothed_level_approximates_pillows_bilinear_filter(downsample):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    scan = Image.fromarray(noise).resize((128 * downsample,) * 2, Image.Resampling.BICUBIC)
    expected = np.asarray(scan.resize((128, 128), Image.Resampling.BILINEAR), int)
    level = np.asarray(scan.reduce(downsample))
    assert (
        np.abs(approximate_bilinear_filter(level, downsample) - expected).mean()
        < np.abs(level - expected).mean() / 3
    )
