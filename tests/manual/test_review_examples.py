"""The worked examples of docs/review.md give the figures that the page states."""

import re
from pathlib import Path

import pytest
import shapely

import slidegrade
from grading.scoring.figures import compute_sarcoma_grade
from integration.harness import Edit, SampleSlide
from tests.bundles import TILE_PX, draw_mosaic, write_bundle
from tests.integration.folder.harness import DirectoryHarness

PAGE = Path(__file__).parents[2] / "docs" / "review.md"
LAYOUT = "........ .NNTTTN. .NNTTTN. .TTTTTN. .TTTTTT. .NNTSSS. ........"
TISSUE_TILE_COUNT = 30


def build_box(*tile_bounds):
    return shapely.box(*(bound * TILE_PX for bound in tile_bounds))


A, B, C = build_box(1, 1, 3, 3), build_box(6, 1, 7, 4), build_box(1, 5, 3, 6)
# Each step is a shape and a class name to draw, or a predicted region and an `Edit` or None (delete).
STEPS_BY_EXAMPLE = {
    "Delete A": [(A, None)],
    "Change A to `Tumor`": [(A, Edit(class_name="Tumor"))],
    "Change A to `Necrotic`": [(A, Edit(class_name="Necrotic"))],
    "A `reject` point on B": [(B.centroid, "reject")],
    "A `reject` outline over half of A": [(build_box(1, 1, 2, 3), "reject")],
    "An `accept` point on A": [(A.centroid, "accept")],
    "Shrink B to one tile": [(B, Edit(geometry=build_box(6, 1, 7, 2)))],
    "A `Necrosis` outline over two viable tiles": [(build_box(3, 3, 5, 4), "Necrosis")],
    "`reject` around the whole tissue, `accept` around A": [(build_box(0, 0, 8, 7), "reject"), (A, "accept")],
}


@pytest.mark.parametrize("example", STEPS_BY_EXAMPLE)
def test_a_region_verdict_gives_the_documented_area(example, tmp_path):
    harness, bundle = DirectoryHarness(tmp_path / "slides"), write_bundle(tmp_path / "model")
    harness.create([SampleSlide("sample", draw_mosaic(LAYOUT), 1.0)])
    slidegrade.grade(tmp_path / "slides", bundle)
    with harness.connect() as repository:
        predictions = repository.read(next(repository.entries())).annotations

    for shape, action in STEPS_BY_EXAMPLE[example]:
        if isinstance(action, str):
            harness.add_outline("sample", shape, action)
            continue
        (prediction,) = [region for region in predictions if region.geometry.equals(shape)]
        if action is None:
            harness.delete_prediction("sample", prediction)
        else:
            harness.edit_prediction("sample", prediction, action)

    (result,) = slidegrade.grade(tmp_path / "slides", bundle)
    (expected_count,) = re.findall(rf"\| {re.escape(example)} \| (\d+) \|", PAGE.read_text("utf-8"))
    assert result.reviewed_fraction * TISSUE_TILE_COUNT == pytest.approx(int(expected_count), abs=1e-3)
    assert result.positive_fraction == pytest.approx(0.3)


def test_the_documented_sarcoma_grades():
    assert [compute_sarcoma_grade("fnclcc", 2, mitoses, necrosis_percent=33) for mitoses in (12, 25)] == [
        2,
        3,
    ]
