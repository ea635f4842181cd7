from collections import Counter

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grading.errors import RefusedError
from grading.quality.checks import Exclusion, check_tiles, get_exclusion_review_reason
from grading.quality.focus import measure_details
from grading.readers import open_slide
from grading.tissue.mask import find_tissue
from tests import slides
from tests.grading.quality.support import ONE_UM, PixelSlide, count_exclusions, is_gradable

TISSUE = slides.generate_tissue()
SLIDE = slides.add_glass_margin(TISSUE)
PENS = {"green": (30, 140, 90), "blue": (20, 50, 170), "black": (25, 25, 25)}
HAEMATOXYLIN, EOSIN, DAB = np.float32([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])


def restain(pixels, nuclei, counterstain):
    density = -np.log(np.minimum((pixels + np.float32(1)) / 245, 1))
    amounts = np.maximum(density @ np.linalg.pinv(np.stack([HAEMATOXYLIN, EOSIN])), 0)
    return (244 * np.exp(-amounts @ np.stack([nuclei, counterstain]))).astype(np.uint8)


def draw_stroke(pixels, colour, start, end, width_px, opacity=0.85):
    inked = cv2.line(pixels.copy(), start, end, colour, width_px, cv2.LINE_AA)
    return cv2.addWeighted(inked, opacity, pixels, 1 - opacity, 0)


def make_noise(mean, deviation):
    return np.random.default_rng(0).normal(mean, deviation, (768, 768, 3)).clip(0, 255).astype(np.uint8)


ALTERATIONS = {
    "inverted": lambda pixels: 255 - pixels,
    "greyscale": lambda pixels: cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB),
    "fluorescence": lambda pixels: (
        (244 - np.minimum(pixels, 244))[..., [1, 1, 0]] * np.float32([1, 0.1, 1])
    ).astype(np.uint8),
    "immunohistochemistry": lambda pixels: restain(pixels, HAEMATOXYLIN, 0.9 * DAB),
    "in focus": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 4),
}


@pytest.fixture(params=["synthetic", "sarcoma/Case-4-C29.tif", "sarcoma/Case-3-A12.tif"])
def valid_pixels(request):
    if request.param == "synthetic":
        return SLIDE
    with open_slide(request.getfixturevalue("shared_data") / request.param) as slide:
        return slide.read(0, 0, 0, 1536, 1536)


@pytest.mark.parametrize("reason", ALTERATIONS)
def test_altered_tissue_is_refused_with_matching_reason(valid_pixels, reason):
    with pytest.raises(RefusedError, match=reason):
        count_exclusions(ALTERATIONS[reason](valid_pixels))


@pytest.mark.parametrize("order", [(2, 1, 0), (1, 0, 2), (0, 2, 1), (1, 2, 0), (2, 0, 1)])
def test_channels_in_any_wrong_order_are_refused(valid_pixels, order):
    with pytest.raises(RefusedError, match="wrong order"):
        count_exclusions(valid_pixels[..., order])


@pytest.mark.parametrize(
    ("pixels", "reason"),
    [
        (slides.generate_blank(), "blank"),
        (slides.generate_blank(glass=(255, 255, 255)), "blank"),
        (slides.generate_blank(glass=(170, 170, 170)), "blank"),
        (slides.generate_blank(glass=(0, 0, 0)), "blank"),
        (slides.generate_blank(1, 1), "blank"),
        (make_noise(238, 3), "blank"),
        (slides.generate_blank(glass=(225, 140, 190)), "flat colour"),
        (slides.generate_blank(glass=(40, 160, 60)), "flat colour"),
        (slides.add_glass_margin(slides.generate_blank(glass=(225, 140, 190))), "flat colour"),
        (make_noise(128, 80), "noise"),
        (make_noise((220, 140, 190), 20), "noise"),
        (np.repeat(make_noise(128, 50)[..., :1], 3, axis=2), "noise"),
        (ALTERATIONS["greyscale"](244 - (244 - SLIDE) // 3), "greyscale"),
        (255 - TISSUE, "inverted"),
        *[
            (draw_stroke(slides.generate_blank(), ink, (0, 0), (900, 700), 250), "only pen")
            for ink in PENS.values()
        ],
        *[
            (draw_stroke(slides.generate_blank(), ink, (0, 0), (900, 700), 40), "only pen")
            for ink in PENS.values()
        ],
        (draw_stroke(slides.generate_blank(), (200, 30, 50), (0, 0), (900, 700), 250), "only pen"),
        (draw_stroke(slides.generate_blank(), (110, 40, 150), (0, 0), (900, 700), 60), "only pen"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_image_without_tissue_is_refused(pixels, reason):
    with pytest.raises(RefusedError, match=reason):
        count_exclusions(pixels)


@pytest.mark.parametrize("colour", PENS)
def test_pen_across_tissue_excludes_its_tiles(colour):
    counts = count_exclusions(draw_stroke(SLIDE, PENS[colour], (0, 640), (1536, 640), 150))
    assert counts == {Exclusion.NONE: 12, Exclusion.PEN: 4}


@pytest.mark.parametrize("colour", PENS)
def test_pen_ring_around_tissue_excludes_no_tiles(colour):
    ringed = cv2.circle(
        slides.add_glass_margin(TISSUE[:512, :512], 1024), (1280, 1280), 1000, PENS[colour], 300
    )
    assert count_exclusions(ringed) == {Exclusion.NONE: 4}


def test_half_blurred_slide_has_a_review_reason():
    pixels = SLIDE.copy()
    pixels[768:] = cv2.GaussianBlur(pixels, (0, 0), 4)[768:]
    assert get_exclusion_review_reason(count_exclusions(pixels)) == "50% of the tissue is out of focus"


@pytest.mark.parametrize(
    ("tile_px", "spacing_um"), [(100, 1.0), (224, 0.5), (256, 0.92), (512, 0.25), (175, 2.0)]
)
def test_exclusions_are_independent_of_tile_size_and_spacing(tile_px, spacing_um):
    tissue = find_tissue(PixelSlide(SLIDE), ONE_UM)
    tile = slides.generate_tissue(tile_px, tile_px, spacing_um=spacing_um)
    blurred = cv2.GaussianBlur(tile, (0, 0), 5 / spacing_um)
    inked = draw_stroke(tile, PENS["green"], (0, 0), (tile_px, tile_px), tile_px // 3)
    exclusions = check_tiles(tissue.downsample_tiles([tile, blurred, inked], spacing_um))
    assert exclusions == [Exclusion.NONE, Exclusion.BLUR, Exclusion.PEN]


def test_review_reason_requires_many_excluded_tiles():
    assert get_exclusion_review_reason({}) is None
    assert get_exclusion_review_reason({Exclusion.NONE: 80, Exclusion.PEN: 10, Exclusion.BLUR: 10}) is None
    assert get_exclusion_review_reason(
        {Exclusion.NONE: 70, Exclusion.BLUR: 20, Exclusion.PEN: 10, Exclusion.DEBRIS: 0}
    ) == ("10% of the tissue is covered by pen or ink, 20% of the tissue is out of focus")


@pytest.mark.parametrize(
    ("directory", "tile_px", "slide_count"), [("sarcoma", 256, 20), ("prostate", 100, 89)]
)
def test_every_real_slide_passes(shared_data, directory, tile_px, slide_count):
    counts_by_slide = {
        path.name: count_exclusions(path, tile_px) for path in (shared_data / directory).glob("*.tif")
    }
    assert len(counts_by_slide) == slide_count
    assert [name for name, counts in counts_by_slide.items() if not is_gradable(counts)] == []
    total = sum(counts_by_slide.values(), Counter())
    assert total[Exclusion.NONE] > 0.99 * (total.total() - total[Exclusion.SPARSE])


@pytest.mark.parametrize("name", ["skin-he.svs", "he.ome.tif", "jpeg2000-no-pixel-size.svs"])
def test_he_from_other_scanners_passes(shared_data, name):
    assert is_gradable(count_exclusions(shared_data / "scanners" / name))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("scanners/fluorescence.ndpi", "fluorescence"),
        ("scanners/ki67.ome.tif", "immunohistochemistry"),
        ("scanners/overview-only.dcm", "too coarse"),
        ("pen/black.png", "only pen"),
        ("pen/green-on-glass.png", "only pen"),
        ("pen/coverslip-edge.png", "No tissue"),
        ("pen/green_mask.png", "greyscale"),
    ],
)
def test_real_invalid_files_are_refused_with_matching_reason(shared_data, name, reason):
    with pytest.raises(RefusedError, match=reason):
        count_exclusions(shared_data / name)


@given(st.integers(0, 2**32 - 1), st.integers(24, 50))
def test_tile_detail_is_independent_of_other_tiles_in_the_stack(seed, side_px):
    rng = np.random.default_rng(seed)
    tiles = rng.integers(256, size=(3, side_px, side_px, 3), dtype=np.uint8)
    covered = np.uint8(255) * (rng.random(tiles.shape[:3]) < rng.random((3, 1, 1)))
    individual = [measure_details(tiles[[index]], covered[[index]])[0] for index in range(3)]
    assert measure_details(tiles, covered) == individual
