from dataclasses import replace

import numpy as np
import pytest
import shapely

from grading.bundles.manifest import FamiliarityLimits
from grading.errors import RefusedError
from grading.inference.prediction import Model
from grading.pipeline import compute_grade, grade_slide
from grading.readers import open_slide
from grading.readers.sampling import resize
from grading.scoring.figures import compute_necrosis_score, compute_sarcoma_grade
from tests.bundles import TILE_MM2, TILE_PX, draw_mosaic, write_bundle, write_mosaic
from tests.slides import write_tiff

LAYOUT = "........ .NNTTTT. .NNTTTN. .TTTTTT. .SSSSSS. ........"


@pytest.fixture
def grade(tmp_path):
    def run(layout, fields=None, **options):
        with open_slide(write_mosaic(tmp_path / "slide.tif", layout)) as slide:
            return grade_slide(slide, Model(write_bundle(tmp_path / "model", **fields or {})), **options)

    return run


def test_necrosis_is_a_share_of_tumour_and_an_isolated_tile_is_dropped(grade):
    result = grade(LAYOUT)
    assert result.review_reason is None and result.figures.label == "necrosis"
    assert result.figures.positive_fraction == pytest.approx(4 / 24, abs=1e-6)
    assert result.figures.positive_mm2 == pytest.approx(4 * TILE_MM2, abs=1e-6)
    assert result.figures.necrosis_percent == pytest.approx(
        100 * 4 / 17, abs=1.4
    )  # the dropped tile may be either
    assert result.figures.necrosis_score == 1
    (region,) = result.outlines.regions
    assert region.geometry.equals(shapely.box(*np.array([1, 1, 3, 3]) * TILE_PX))


@pytest.mark.parametrize(
    ("layout", "label", "score", "reason"),
    [
        ("TTTT TTTT TTTT", "no necrosis", 0, None),
        ("NNNN NNNN NTTT", "necrosis", 2, None),
        ("NNNN NNTT TTTT", None, None, "too close to call"),
        ("SSSS SSTT SSSS", None, None, "too little tumour"),
        (".... .TT. ....", None, None, "too little tissue"),
    ],
)
def test_labels_scores_and_review(grade, layout, label, score, reason):
    result = grade(layout)
    assert (result.figures.label, result.figures.necrosis_score) == (label, score)
    assert (result.review_reason and result.review_reason.partition(":")[0]) == reason


def test_a_region_under_the_least_area_is_dropped(grade):
    result = grade(LAYOUT, {"cleanup": {"min_region_mm2": 4.5 * TILE_MM2}})
    assert (result.outlines.regions, result.figures.positive_mm2) == ((), 0)
    assert (result.figures.label, result.likely_label) == (None, "no necrosis")


def test_a_probability_in_the_band_gives_no_label(grade):
    decision = {"positive_label": "a", "negative_label": "b", "review_low": 0.1, "review_high": 1.1}
    result = grade(LAYOUT, {"decision": decision})
    assert result.figures.label is None and result.review_reason.startswith("too close to call")


def test_little_tissue_can_confirm_but_not_rule_out(grade):
    decision = {"positive_label": "a", "negative_label": "b", "review_low": 0.5, "review_high": 0.5}
    fields = {"decision": decision | {"min_negative_tissue_mm2": 1}}
    assert grade(LAYOUT, fields).figures.label == "a"
    assert "cannot rule out" in grade("TTTT TTTT TTTT", fields).review_reason


def test_neighbours_are_blended_in_but_glass_is_not(grade):
    tiles = grade("NT. TT. ...", {"neighbour_weight": 0.25}).tiles
    assert tiles.probabilities[0, 0, 0] == pytest.approx(1 / 1.75, abs=0.01)
    assert np.isnan(tiles.probabilities[2]).all()


def test_a_model_blind_to_viable_tumour_scores_only_within_outlines(grade):
    fields = {"necrosis": {"min_tumour_mm2": 0.1}}
    assert grade(LAYOUT, fields).figures.necrosis_percent is None
    outline = shapely.box(*np.array([1.25, 1, 7, 4]) * TILE_PX)
    result = grade(LAYOUT, fields, within=outline)
    assert result.figures.necrosis_percent == pytest.approx(100 * 3.5 / (5.75 * 3), abs=0.01)
    assert outline.covers(result.outlines.regions[0].geometry)


def test_unfamiliar_tissue_gets_no_label_and_no_regions(grade, tmp_path):
    tiles = grade(LAYOUT).tiles
    bundle = write_bundle(
        tmp_path / "wary", familiarity=FamiliarityLimits(max_distance=1, max_unfamiliar_fraction=0.5)
    )
    result = compute_grade(replace(tiles, unfamiliar=tiles.graded), Model(bundle))
    assert result.review_reason.startswith("unfamiliar tissue")
    assert (result.figures.label, result.figures.necrosis_percent, result.outlines.regions) == (
        None,
        None,
        (),
    )


def test_a_finer_scan_gives_the_same_figures_and_a_coarse_one_is_refused(grade, tmp_path):
    pixels, model = draw_mosaic(LAYOUT), Model(write_bundle(tmp_path / "model"))
    write_tiff(
        tmp_path / "fine.tif", resize(pixels, (pixels.shape[1] * 2, pixels.shape[0] * 2)), spacing_um=0.5
    )
    write_tiff(tmp_path / "coarse.tif", pixels, spacing_um=2.0)
    with open_slide(tmp_path / "fine.tif") as slide:
        assert grade_slide(slide, model).figures.positive_mm2 == grade(LAYOUT).figures.positive_mm2
    with open_slide(tmp_path / "coarse.tif") as slide, pytest.raises(RefusedError, match="too coarse"):
        grade_slide(slide, model)


@pytest.mark.parametrize(
    ("scheme", "differentiation", "mitoses", "percent", "score", "expected"),
    [
        ("fnclcc", 1, 9, 0, 0, 1),
        ("fnclcc", 1, 9, 0.1, 1, 1),
        ("fnclcc", 1, 10, 49, 1, 2),
        ("fnclcc", 2, 19, 50, 2, 3),
        ("canine", 2, 19, 50, 1, 2),
        ("canine", 3, 20, 0, 0, 3),
        ("canine", 1, 95, 0, 0, 2),
    ],
)
def test_sarcoma_grades(scheme, differentiation, mitoses, percent, score, expected):
    assert compute_necrosis_score(percent, scheme) == score
    assert compute_sarcoma_grade(scheme, differentiation, mitoses, percent) == expected
