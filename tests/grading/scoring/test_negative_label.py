"""The four conditions of a negative label, on simulated tile maps and synthetic slides."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely

from grading.bundles.bundle import MANIFEST_FILE, load_bundle
from grading.inference.prediction import Model
from grading.pipeline import compute_grade, grade_slide
from grading.quality.checks import Exclusion
from grading.readers import open_slide
from grading.scoring.cleanup import invert_smoothing, smooth_probabilities
from grading.scoring.negative_label import get_model_review_reason
from grading.scoring.tile_map import TileMap
from grading.slide import Spacing
from grading.tissue.tiling import Grid
from tests.bundles import draw_mosaic, write_bundle
from tests.slides import damage_tiles, write_tiff

DECISION = {"positive_label": "malignant", "negative_label": "normal", "review_low": 0.4, "review_high": 0.6}


@pytest.fixture(scope="module")
def model():
    return Model(load_bundle("necrosis-starter"))


def build_map(side=20, tile_um=256, excluded=(), positive=(), unfamiliar=np.s_[:0]):
    """Return a square of viable tumour in one tile of glass. `excluded` and `positive` are (index, value) pairs."""
    grid = Grid((side + 2) * tile_um, (side + 2) * tile_um, tile_um, Spacing(1, 1))
    exclusions, necrosis = np.zeros((side, side), np.uint8), np.full((side, side), 1e-3, np.float32)
    for array, assignments in ((exclusions, excluded), (necrosis, positive)):
        for index, value in assignments:
            array[index] = value
    is_unfamiliar = np.zeros((side, side), bool)
    is_unfamiliar[unfamiliar] = True
    graded = np.pad(exclusions == 0, 1)
    necrosis = np.where(graded, np.pad(necrosis, 1), np.float32("nan"))
    probabilities = np.stack([necrosis, 1 - necrosis, 0 * necrosis], axis=-1)
    return TileMap(
        grid,
        probabilities,
        grid.compute_areas_mm2() * graded,
        np.pad(is_unfamiliar, 1) & graded,
        np.pad(exclusions, 1),
    )


def build_margin_mask(side, depth=1):
    return np.pad(np.zeros((side - 2 * depth,) * 2, bool), depth, constant_values=True)


def grade_map(model, **options):
    return compute_grade(build_map(**options).blend_neighbours(model.manifest), model)


def grade_file(path, bundle, within=None):
    with open_slide(path) as slide:
        return grade_slide(slide, Model(bundle), within=within)


def test_clean_tumour_gets_the_negative_label(model):
    grade = grade_map(model)
    assert (grade.figures.label, grade.likely_label, grade.excluded_mm2) == ("no necrosis", "no necrosis", 0)


@pytest.mark.parametrize("cause", sorted(set(Exclusion) - {Exclusion.NONE, Exclusion.SPARSE}))
@pytest.mark.parametrize(
    ("index", "tile_um", "tile_count"),
    [
        (np.s_[5:7, 5:7], 256, 4),
        (np.s_[:2, 5:7], 256, 4),  # a dot at the edge is not an inked margin
        (([5, 6, 7, 8], [5, 6, 7, 8]), 256, 4),
        (([5, 5, 6], [5, 6, 6]), 256, 3),  # the model's smallest region
        (np.s_[5:9, 5:9], 128, 16),
    ],
)
def test_an_excluded_area_withholds_the_label_and_keeps_the_areas(model, cause, index, tile_um, tile_count):
    grade = grade_map(model, tile_um=tile_um, excluded=[(index, cause)])
    assert (
        grade.review_reason.startswith("tissue not classified") and cause.description in grade.review_reason
    )
    assert (grade.figures.label, grade.figures.necrosis_score, grade.likely_label) == (
        None,
        None,
        "no necrosis",
    )
    assert grade.excluded_mm2 == pytest.approx(tile_count * tile_um**2 / 1e6)
    assert grade.figures.tumour_mm2 == pytest.approx((400 - tile_count) * tile_um**2 / 1e6)


def test_an_excluded_area_does_not_withhold_the_positive_label(model):
    grade = grade_map(model, excluded=[(np.s_[5:8, 5:8], Exclusion.BLUR)], positive=[(np.s_[12:], 0.999)])
    assert grade.figures.label == "necrosis"


@pytest.mark.parametrize(("limit_mm2", "expected"), [(None, None), (0.1, "normal"), (0.01, None)])
def test_the_excluded_area_limit_is_a_manifest_setting(tmp_path, limit_mm2, expected):
    model = Model(write_bundle(tmp_path, decision=DECISION | {"max_excluded_mm2": limit_mm2}))
    grade = grade_map(model, tile_um=128, excluded=[(np.s_[5:7, 5:7], Exclusion.BLUR)])
    assert grade.figures.label == expected


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("tile_um", "side"), [(256, 88), (128, 175)])
def test_a_resection_with_an_inked_margin_and_random_blur_keeps_its_label(tmp_path, tile_um, side, seed):
    is_blurred = np.random.default_rng(seed).random((side, side)) < 0.01
    excluded = [(is_blurred, Exclusion.BLUR), (build_margin_mask(side, 1 + seed % 2), Exclusion.PEN)]
    grade = grade_map(Model(write_bundle(tmp_path)), side=side, tile_um=tile_um, excluded=excluded)
    assert grade.figures.tumour_mm2 + grade.excluded_mm2 > 500
    assert grade.figures.label == "no necrosis"


def test_only_ink_is_exempt_at_the_margin_and_only_in_a_narrow_band(model):
    def get_label(*excluded, **options):
        return grade_map(model, excluded=excluded, **options).figures.label

    margin = build_margin_mask(20), Exclusion.PEN
    assert get_label((build_margin_mask(10), Exclusion.PEN), side=10) == "no necrosis"  # 36% of the tiles
    assert get_label(margin, unfamiliar=build_margin_mask(20, 2)) == "no necrosis"
    assert get_label((np.s_[0], Exclusion.BLUR)) is None
    assert get_label(margin, (np.s_[:4, 8:11], Exclusion.PEN)) is None
    assert get_label((np.s_[10], Exclusion.PEN)) is None


@pytest.mark.parametrize(("probability", "expected"), [(0.6, "no necrosis"), (0.8, None), (1.0, None)])
def test_a_confident_tile_that_blending_removes_withholds_the_label(model, probability, expected):
    grade = grade_map(model, positive=[((5, 5), probability)])
    assert grade.figures.label == expected and not grade.outlines.regions
    assert expected or "x=1664 y=1664" in grade.review_reason


@pytest.mark.parametrize("weight", [0.0, 0.125, 0.25])
def test_peaks_are_recovered_from_a_blended_map(weight):
    original = build_map(positive=[((5, 5), 0.95), ((0, 0), 0.5), (np.s_[9:12, 9:11], 0.3)]).probabilities
    np.testing.assert_allclose(
        invert_smoothing(smooth_probabilities(original, weight), weight), original, atol=0.05
    )


def test_a_slide_classifier_cannot_overrule_a_drawn_region(model):
    grade = compute_grade(build_map(positive=[(np.s_[5:7, 5:7], 0.6)]), model, probability=0.01)
    assert grade.figures.label is None
    decision = model.manifest.decision.model_copy(update={"wide_and_deep": True})
    bundle = replace(model.bundle, manifest=model.manifest.model_copy(update={"decision": decision}))
    grade = compute_grade(build_map(positive=[(np.s_[5:7, 5:7], 0.6)]), Model(bundle), probability=0.01)
    assert grade.review_reason.startswith("positive tiles") and len(grade.outlines.regions) == 1


def test_an_unfamiliar_area_withholds_the_label_and_scattered_tiles_do_not(model):
    grade = grade_map(model, unfamiliar=np.s_[5:7, 5:7])
    assert grade.review_reason.startswith("unfamiliar tissue") and grade.likely_label is None
    assert grade_map(model, unfamiliar=np.s_[::3, ::3]).figures.label == "no necrosis"


@pytest.mark.parametrize(
    "fields", [{"familiarity": None}, {"decision": DECISION | {"rule_out_label": "normal"}}]
)
def test_a_model_that_is_not_validated_gives_only_its_positive_label(tmp_path, fields):
    model = Model(write_bundle(tmp_path, **{"decision": DECISION} | fields))
    grade = grade_map(model)
    assert grade.review_reason == get_model_review_reason(model.manifest) is not None
    assert (grade.figures.label, grade.likely_label, grade.figures.necrosis_percent) == (None, "normal", 0)
    assert grade_map(model, positive=[(np.s_[:5], 0.99)]).figures.label == "malignant"


def test_a_version_1_prostate_bundle_gets_a_rule_out_label_and_keeps_its_settings(tmp_path):
    expected_settings = write_bundle(tmp_path, decision=DECISION).settings
    fields = json.loads((tmp_path / MANIFEST_FILE).read_text()) | {"format_version": 1, "decision": DECISION}
    (tmp_path / MANIFEST_FILE).write_text(json.dumps(fields))
    bundle = load_bundle(tmp_path)
    assert bundle.manifest.decision.rule_out_label == "normal" and bundle.settings == expected_settings
    assert "59" in get_model_review_reason(bundle.manifest)


@pytest.mark.parametrize("offset_px", [384, 448])
@pytest.mark.parametrize("defect", ["blur", "pen", "damage"])
def test_a_hidden_focus_withholds_the_label_unless_it_is_outside_the_outlines(tmp_path, defect, offset_px):
    pixels, focus = (
        draw_mosaic("TTTTTTTTTT " * 10),
        np.s_[offset_px : offset_px + 384, offset_px : offset_px + 384],
    )
    pixels[focus] = (
        (20, 140, 70) if defect == "pen" else cv2.GaussianBlur(draw_mosaic("NNN NNN NNN"), (0, 0), 4)
    )
    write_tiff(path := tmp_path / "slide.tif", pixels)
    if defect == "damage":
        damage_tiles(path, [12])
    bundle = write_bundle(tmp_path / "model")
    grade = grade_file(path, bundle)
    assert grade.figures.label != "no necrosis" and grade.excluded_mm2 > 0.06
    assert grade_file(path, bundle, shapely.box(0, 0, 1280, 256)).figures.label == "no necrosis"


def test_a_synthetic_slide_with_an_inked_margin_and_one_blurred_tile_keeps_its_label(tmp_path):
    pixels = draw_mosaic("TTTTTTTTTTTT " * 12)
    cv2.rectangle(pixels, (0, 0), (1535, 1535), (20, 20, 20), 80)
    pixels[640:768, 640:768] = cv2.GaussianBlur(pixels[640:768, 640:768], (0, 0), 4)
    write_tiff(tmp_path / "slide.tif", np.pad(pixels, ((256, 256), (256, 256), (0, 0)), constant_values=244))
    grade = grade_file(tmp_path / "slide.tif", write_bundle(tmp_path / "model"))
    assert grade.excluded_mm2 > 0.25 and grade.figures.label == "no necrosis"


def test_a_focus_on_a_corner_of_the_grid_is_found(tmp_path):
    pixels = draw_mosaic("TTTTTTTT " * 8)
    tiling = {"tile_px": 256, "spacing_um": 1.0, "input_px": 32}
    bundle = write_bundle(tmp_path / "model", sharpness=100.0, tiling=tiling)
    write_tiff(tmp_path / "clean.tif", pixels)
    pixels[384:640, 384:640] = draw_mosaic("NN NN")
    write_tiff(tmp_path / "focus.tif", pixels)
    assert grade_file(tmp_path / "clean.tif", bundle).figures.label == "no necrosis"
    grade = grade_file(tmp_path / "focus.tif", bundle)
    assert np.nanmax(grade.tiles.get_positive_probability(bundle.manifest)) < 0.4
    assert grade.review_reason.startswith("positive tiles")
