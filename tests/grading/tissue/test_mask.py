import cv2
import numpy as np
import pytest

from grading.errors import FailedError
from grading.quality.checks import Exclusion, get_exclusion_review_reason
from grading.readers import open_slide
from grading.slide import Level, Spacing
from grading.tissue.mask import find_tissue
from tests import slides
from tests.grading.quality.support import (
    ONE_UM,
    PixelSlide,
    apply_illumination,
    count_exclusions,
    is_gradable,
)

TISSUE = slides.generate_tissue()
SLIDE = slides.add_glass_margin(TISSUE)
EDGES = np.arange(0, 1537, 256)
EXPECTED_COVERAGE = np.pad(np.ones((4, 4)), 1)


def detect_tissue(pixels):
    return find_tissue(PixelSlide(pixels), ONE_UM)


def draw_fat():
    """Return synthetic fat: cells of 90 µm with walls of 2 µm, so that 95% of the pixels match the glass."""
    pixels = slides.generate_blank()
    for row, y in enumerate(range(0, 1024, 90)):
        pixels[y : y + 2] = 225, 170, 200
        for x in range(45 * (row % 2), 1024, 90):
            pixels[y : y + 90, x : x + 2] = 225, 170, 200
    return pixels


def test_coverage_and_fraction_measure_the_tissue():
    tissue = detect_tissue(SLIDE)
    assert tissue.compute_tissue_coverage(EDGES, EDGES) == pytest.approx(EXPECTED_COVERAGE, abs=0.02)
    assert tissue.compute_tissue_coverage([128, 384], [300, 400]).item() == pytest.approx(0.5, abs=0.02)
    assert tissue.downsample_tiles([SLIDE[300:556, 128:384]], 1.0).compute_tissue_fraction(
        0
    ) == pytest.approx(0.5, abs=0.02)
    assert tissue.find_stained_pixels(SLIDE).mean() == pytest.approx(16 / 36, abs=0.01)
    assert tissue.whiten(SLIDE) is SLIDE


def test_image_without_glass_is_all_tissue():
    half_pale = TISSUE.copy()
    half_pale[:512] = 244 - (244 - half_pale[:512]) // 3
    assert count_exclusions(half_pale) == {Exclusion.NONE: 16}
    assert detect_tissue(half_pale).whiten(half_pale) is half_pale


@pytest.mark.parametrize(
    "pixels",
    [draw_fat(), 244 - (244 - TISSUE) // 4, slides.generate_tissue(nuclei_per_mm2=0)],
    ids=["fat", "pale", "no nuclei"],
)
def test_faint_tissue_is_kept(pixels):
    assert count_exclusions(slides.add_glass_margin(pixels)) == {Exclusion.NONE: 16}


@pytest.mark.parametrize("glass", [(200, 200, 200), (150, 150, 150), (235, 225, 205), (226, 215, 228)])
def test_grey_or_tinted_glass_is_whitened(glass):
    dim = apply_illumination(SLIDE, glass)
    tissue = detect_tissue(dim)
    assert np.abs(tissue.whiten(dim).astype(int) - SLIDE).max() <= 2
    assert tissue.compute_tissue_coverage(EDGES, EDGES) == pytest.approx(EXPECTED_COVERAGE, abs=0.02)


@pytest.mark.parametrize("fill_level", [0, 128, 200])
def test_fill_colour_is_whitened_without_changing_the_tissue(fill_level):
    filled = slides.add_glass_margin(TISSUE, glass=(fill_level,) * 3)
    tissue = detect_tissue(filled)
    whitened = tissue.whiten(filled)
    assert (whitened[:256] == 244).all()
    assert np.array_equal(whitened[260:-260, 260:-260], TISSUE[4:-4, 4:-4])
    assert count_exclusions(filled, 100) == count_exclusions(SLIDE, 100)


def test_noise_and_dust_are_not_tissue():
    rng = np.random.default_rng(0)
    dirty = np.clip(SLIDE + rng.normal(0, 4, SLIDE.shape), 0, 255).astype(np.uint8)
    for x, y in rng.integers(0, 1536, (300, 2)).tolist():
        cv2.circle(dirty, (x, y), 3, (90, 90, 90), -1)
    assert count_exclusions(dirty) == {Exclusion.NONE: 16}


def test_the_overview_is_small_and_has_square_pixels():
    class BlankSlide(PixelSlide):
        def read(self, level, x, y, width, height):
            assert max(width, height) <= 2048
            return np.full((height, width, 3), 244, np.uint8)

    slide = BlankSlide(TISSUE)
    slide.levels = Level(200_000, 50_000), Level(3125, 781, 64, 64)
    height, width = find_tissue(slide, Spacing(0.25, 0.5)).overview.shape[:2]
    assert width <= 2048
    assert width / height == pytest.approx(2, rel=0.01)


def test_damaged_overview_is_read_from_a_finer_level(tmp_path):
    path = slides.damage_tiles(slides.write_tiff(tmp_path / "a.tif", SLIDE), [0, 1, 2], page=1)
    assert count_exclusions(path) == {Exclusion.NONE: 16}


@pytest.mark.parametrize("downsamples", [(1,), (1, 4)])
def test_damaged_tiles_are_counted_and_many_give_a_review_reason(tmp_path, downsamples):
    path = slides.damage_tiles(slides.write_tiff(tmp_path / "a.tif", SLIDE, downsamples=downsamples), [14])
    counts = count_exclusions(path)
    assert counts == {Exclusion.NONE: 15, Exclusion.DAMAGED: 1}
    assert is_gradable(counts)
    assert "31% of the tissue is damaged" in get_exclusion_review_reason(
        count_exclusions(slides.damage_tiles(path, [7, 8, 9, 10]))
    )


def test_fully_damaged_tissue_fails_instead_of_being_refused_as_blank(tmp_path):
    path = slides.write_tiff(tmp_path / "a.tif", SLIDE, downsamples=(1,))
    with pytest.raises(FailedError, match="damaged"):
        count_exclusions(slides.damage_tiles(path, range(6, 30)))


def test_real_pen_is_not_tissue(shared_data):
    for name in ("green", "black"):
        with open_slide(shared_data / "pen" / f"{name}.png") as slide:
            pixels = slide.read(0, 0, 0, slide.width_px, slide.height_px)
            mask = find_tissue(slide, ONE_UM).find_stained_pixels(pixels)
        pen_mask = cv2.imread(str(shared_data / "pen" / f"{name}_mask.png"), cv2.IMREAD_GRAYSCALE) > 0
        assert mask[pen_mask].mean() < 0.1
