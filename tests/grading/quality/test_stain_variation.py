"""Tinted glass, colour casts and faded stain. The alterations are synthetic."""

import numpy as np
import pytest

from grading.bundles.bundle import load_bundle
from grading.inference.prediction import Model
from grading.pipeline import grade_slide
from grading.quality.checks import Exclusion, StainWarning, check_slide, check_tiles, get_stain_review_reason
from grading.readers import open_slide
from grading.tissue.mask import find_tissue
from tests import slides
from tests.bundles import draw_mosaic, write_bundle
from tests.grading.quality.support import ONE_UM, PixelSlide, count_exclusions

TISSUE = slides.generate_tissue(512, 512)
SLIDE = slides.add_glass_margin(TISSUE)
TINTS = [(1, 0.97, 0.83), (1, 0.9, 0.6), (0.9, 0.8, 0.55), (0.85, 0.92, 1), (0.85, 1, 0.85), (1, 0.88, 0.94)]


def apply_tint(pixels, transmittance):
    return (pixels * np.float32(transmittance)).round().astype(np.uint8)


def fade_stain(pixels, strength):
    return (244 - (244 - pixels.astype(np.float32)) * strength).round().astype(np.uint8)


def get_warning(pixels):
    slide = PixelSlide(pixels)
    return check_slide(slide, ONE_UM, find_tissue(slide, ONE_UM))


def read_pixels(path):
    with open_slide(path) as slide:
        return slide.read(0, 0, 0, min(1536, slide.width_px), min(1536, slide.height_px))


@pytest.mark.parametrize(
    "tint", [*TINTS, *np.random.default_rng(0).uniform(0.75, 1, (10, 3)).round(2).tolist()], ids=str
)
def test_tinted_glass_is_corrected_to_white(tint):
    tinted = apply_tint(SLIDE, tint)
    assert np.abs(find_tissue(PixelSlide(tinted), ONE_UM).whiten(tinted).astype(int) - SLIDE).max() <= 2
    assert count_exclusions(tinted) == {Exclusion.NONE: 4}


@pytest.mark.parametrize("surround_level", [0, 128, 244, 255])
def test_mountant_that_covers_part_of_the_slide_is_corrected(surround_level):
    pixels = slides.add_glass_margin(apply_tint(SLIDE, TINTS[0]), 512, (surround_level,) * 3)
    assert find_tissue(PixelSlide(pixels), ONE_UM).background.glass == (244, 237, 203)
    assert count_exclusions(pixels) == {Exclusion.NONE: 4}


def test_yellowed_real_tissue_has_the_grade_of_the_original(shared_data, tmp_path):
    pixels, model = (
        read_pixels(shared_data / "sarcoma/Case-3-A15.tif"),
        Model(load_bundle("necrosis-starter")),
    )
    grades = []
    for index, tint in enumerate([(1, 1, 1), TINTS[0]]):
        with open_slide(slides.write_tiff(tmp_path / f"{index}.tif", apply_tint(pixels, tint))) as slide:
            grades.append(grade_slide(slide, model))
    expected, actual = grades
    assert actual.tiles.area_mm2.sum() == pytest.approx(expected.tiles.area_mm2.sum(), rel=0.02)
    assert actual.tiles.probabilities == pytest.approx(expected.tiles.probabilities, abs=0.2, nan_ok=True)
    assert actual.figures.label == expected.figures.label


@pytest.mark.parametrize("strength", [0.05, 0.15, 0.25])
@pytest.mark.parametrize("faded_row_count", [512, 1024], ids=["half", "whole"])
def test_faded_tissue_is_detected_and_has_a_warning(strength, faded_row_count):
    pixels = SLIDE.copy()
    pixels[:faded_row_count] = fade_stain(SLIDE, strength)[:faded_row_count]
    assert get_warning(pixels) == StainWarning.FADED
    assert count_exclusions(pixels).total() == 4


def test_a_small_faded_region_in_much_tissue_has_a_warning():
    pixels = np.tile(TISSUE, (7, 7, 1))
    pixels[:640, :640] = fade_stain(pixels[:640, :640], 0.1)
    assert get_warning(pixels) == StainWarning.FADED


def test_faded_viable_tumour_is_sent_to_review(shared_data):
    pixels = fade_stain(read_pixels(shared_data / "sarcoma/Case-4-C29.tif"), 0.25)
    grade = grade_slide(PixelSlide(pixels), Model(load_bundle("necrosis-starter")))
    assert grade.review_reason.startswith("faded stain")
    assert grade.figures.label is None


@pytest.mark.parametrize("name", ["0339c278", "8780ee62", "87d3fbd3", "d1da49e4", "281491bb"])
def test_real_tissue_with_a_colour_cast_is_not_refused_or_excluded(shared_data, name):
    counts = count_exclusions(shared_data / "colon" / f"{name}.tif", 112)
    assert counts[Exclusion.NONE] >= 0.75 * counts.total() > 0


@pytest.mark.parametrize("transmittance", [(0.1, 0.1, 0.8), (0.3, 0.7, 0.5), (0.3, 0.6, 0.9)], ids=str)
def test_translucent_pen_is_not_mistaken_for_a_colour_cast(transmittance):
    tile = TISSUE[:256, :256].copy()
    tile[:128] = apply_tint(tile[:128], transmittance)
    downsampled = find_tissue(PixelSlide(SLIDE), ONE_UM).downsample_tiles([tile], 1)
    assert check_tiles(downsampled) == [Exclusion.PEN]


def test_unusual_colours_lower_the_limit_for_unfamiliar_tiles():
    assert get_stain_review_reason(StainWarning.NONE, 0.3) is None
    assert get_stain_review_reason(StainWarning.UNUSUAL_COLOUR, 0.05) is None
    assert "30% of the tiles" in get_stain_review_reason(StainWarning.UNUSUAL_COLOUR, 0.3)


@pytest.mark.parametrize("layout", ["NNNN " * 4, "TTTT " * 4], ids=["positive", "negative"])
def test_unusual_colours_need_a_familiarity_check_for_any_label(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("grading.quality.stain_check.StainSample.is_unusual", True)
    write_bundle(tmp_path / "checked")
    write_bundle(tmp_path / "unchecked", familiarity=None)
    checked, unchecked = (
        grade_slide(PixelSlide(draw_mosaic(layout)), Model(load_bundle(tmp_path / name)))
        for name in ("checked", "unchecked")
    )
    assert checked.figures.label is not None
    assert unchecked.figures.label is None
    assert unchecked.review_reason.startswith("unusual stain")


def test_tissue_without_haematoxylin_goes_to_review_as_its_channel_order_is_unclear():
    assert get_warning(SLIDE) == StainWarning.NONE
    assert (
        get_warning(slides.add_glass_margin(slides.generate_tissue(512, 512, nuclei_per_mm2=0)))
        == StainWarning.CHANNEL_ORDER
    )
