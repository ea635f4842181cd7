"""Negative labels where the tissue's edge, or a blurred area, is not aligned with the tile grid."""

import json

import cv2
import numpy as np
import pytest
import shapely
import tifffile

from grading.bundles.bundle import load_bundle
from grading.inference.prediction import Model
from grading.quality.checks import Exclusion
from tests.bundles import draw_mosaic, write_bundle
from tests.grading.scoring.test_negative_label import build_margin_mask, grade_file, grade_map
from tests.slides import write_tiff

FIELD_PX, GLASS = 1024, 244


@pytest.fixture(scope="module")
def model():
    return Model(load_bundle("necrosis-starter"))


def read_field(shared_data, slide, class_name):
    """Return the first field of `class_name` on a sarcoma slide."""
    path = shared_data / "sarcoma" / slide
    features = json.loads(path.with_suffix(".geojson").read_text())["features"]
    feature = next(f for f in features if f["properties"]["classification"]["name"] == class_name)
    x, y, _, _ = map(int, shapely.get_parts(shapely.geometry.shape(feature["geometry"]))[0].bounds)
    return tifffile.imread(path.with_suffix(".tif"))[y : y + FIELD_PX, x : x + FIELD_PX]


@pytest.fixture
def tumour(shared_data):
    """4 mm² of viable tumour."""
    fields = [read_field(shared_data, slide, "Tumor") for slide in ("Case-4-C27", "Case-4-C29")]
    return np.vstack([np.hstack(fields)] * 2)


def write_on_glass(path, pixels, margin_px):
    padding = ((margin_px, margin_px), (margin_px, margin_px), (0, 0))
    return write_tiff(path, np.pad(pixels, padding, constant_values=GLASS), compression=None)


def test_clean_tumour_with_unfamiliar_edge_tiles_gets_the_negative_label(tmp_path, model, tumour):
    grade = grade_file(write_on_glass(tmp_path / "a.tif", tumour, 100), model.bundle)
    assert grade.tiles.unfamiliar.sum() > 10
    assert (grade.figures.label, grade.excluded_mm2) == ("no necrosis", 0)


@pytest.mark.parametrize(("x", "y"), [(668, 632), (860, 795)])
def test_480_um_of_blurred_necrosis_withholds_the_label(tmp_path, model, shared_data, tumour, x, y):
    necrosis = read_field(shared_data, "Case-3-A12", "Necrosis")[272:752, 272:752]
    tumour[y : y + 480, x : x + 480] = cv2.GaussianBlur(necrosis, (0, 0), 3)
    grade = grade_file(write_on_glass(tmp_path / "a.tif", tumour, 256), model.bundle)
    assert grade.figures.label is None and "out of focus" in grade.review_reason


@pytest.mark.parametrize(
    ("unfamiliar", "expected"),
    [
        (build_margin_mask(20), "no necrosis"),
        (np.s_[10], "no necrosis"),  # the border between two tissues
        (np.s_[:3, 5:7], None),
        (build_margin_mask(20, 2), None),
    ],
)
def test_a_line_of_unfamiliar_tiles_is_no_area(model, unfamiliar, expected):
    assert grade_map(model, unfamiliar=unfamiliar).figures.label == expected


def test_unfamiliar_tiles_extend_an_excluded_area_but_not_a_single_tile(model):
    def get_label(blurred, **options):
        return grade_map(model, excluded=[(blurred, Exclusion.BLUR)], **options).figures.label

    assert get_label(np.s_[5, 5:7]) == "no necrosis"
    assert get_label(np.s_[5, 5:7], unfamiliar=np.s_[6, 5]) is None
    assert get_label(np.s_[5, 5], unfamiliar=np.s_[6, 5:7]) == "no necrosis"


@pytest.mark.parametrize(("length", "expected"), [(1, "no necrosis"), (6, "no necrosis"), (40, None)])
def test_a_strip_too_thin_for_a_tile_is_excluded_tissue(tmp_path, length, expected):
    pixels = draw_mosaic(" ".join(["TTTT" + "N" * length] * 4))
    pixels[:179, 512:] = pixels[205:, 512:] = GLASS
    path = write_on_glass(tmp_path / "a.tif", pixels, 128)
    grade = grade_file(path, write_bundle(tmp_path / "model"))
    assert grade.figures.label == expected and not grade.is_unfit
    # The strip's first tile is the edge of the classified tissue.
    assert grade.excluded_mm2 == pytest.approx((length - 1) * 128 * 26 / 1e6, rel=0.1)
    assert expected or "strips or fragments" in grade.review_reason


def test_tumour_with_blood_is_not_taken_for_swapped_channels(tmp_path, model, shared_data):
    path = write_on_glass(tmp_path / "a.tif", read_field(shared_data, "Case-48-C20", "Tumor"), 256)
    assert grade_file(path, model.bundle).figures.label == "no necrosis"
