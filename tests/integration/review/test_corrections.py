"""Outlines of the model's other classes correct its result."""

import pytest

import slidegrade
from integration.harness import Edit, SampleSlide
from tests.bundles import draw_mosaic
from tests.integration.jobs.slide_fixture import LARGE, SLIDE, approx_fraction, build_tile_box, export_tables

HALF_OF_LARGE = build_tile_box(1, 1, 2, 3)
VIABLE_TILES = build_tile_box(3, 1, 5, 3)
WHOLE_SLIDE = build_tile_box(0, 0, 8, 7)


@pytest.mark.parametrize(
    ("class_name", "shape", "expected_percent"),
    [
        ("Tumor", build_tile_box(0, 0, 2, 2), 25),
        ("Stroma", build_tile_box(0, 2, 2, 4), 200 / 3),
        ("Necrotic", build_tile_box(0, 2, 2, 4), 75),
        ("Ignore*", build_tile_box(0, 0, 2, 2), 100 / 3),
        ("Tumor", build_tile_box(0, 0, 4, 4), 50),
    ],
)
def test_an_outline_corrects_a_half_necrotic_slide(directory_slide, class_name, shape, expected_percent):
    SampleSlide(SLIDE, draw_mosaic("NNNN NNNN TTTT TTTT"), 1.0).write_tiff(directory_slide.harness.directory)
    directory_slide.grade()
    directory_slide.draw(shape, class_name)
    directory_slide.set(review="accept")
    for force in (False, True):
        result = directory_slide.grade(force=force)
        assert result.reviewed_percent == pytest.approx(expected_percent, abs=1e-3)
        assert any("boundary" in note for note in result.notes) == (expected_percent == 50)


def test_corrections_work_in_every_repository(any_slide):
    any_slide.draw(VIABLE_TILES, "Stroma")
    assert any_slide.grade().reviewed_percent is None
    any_slide.set(patient="P1")
    any_slide.draw(HALF_OF_LARGE, "Ignore*")
    any_slide.draw(build_tile_box(4, 5, 6, 6), "viable tumour")
    result, (case,) = any_slide.grade(), export_tables(any_slide).cases
    assert result.reviewed_percent == pytest.approx(100 * 7 / 27, abs=1e-3)
    assert result.reviewed_fraction == case["reviewed_fraction"] == pytest.approx(7 / 28, abs=1e-6)


def test_the_smaller_outline_takes_precedence(directory_slide):
    directory_slide.grade()
    directory_slide.draw(build_tile_box(1, 1, 5, 3), "Necrosis")
    directory_slide.draw(HALF_OF_LARGE, "Tumor")
    assert directory_slide.grade().reviewed_fraction == approx_fraction(11)


def test_a_reclassified_prediction_takes_its_new_class(directory_slide):
    directory_slide.grade()
    directory_slide.edit(LARGE, Edit(class_name="Stroma"))
    assert directory_slide.grade().reviewed_percent == pytest.approx(100 * 5 / 23, abs=1e-3)


def test_a_within_outline_is_no_correction(directory_slide):
    directory_slide.grade()
    directory_slide.draw(build_tile_box(2, 0, 8, 7), "Tumor")
    assert directory_slide.grade(within="Tumor").reviewed_fraction is None


def test_a_correction_does_not_give_a_withheld_negative_label(directory_slide):
    SampleSlide(SLIDE, draw_mosaic("TTTTTT " * 4), 1.0).write_tiff(directory_slide.harness.directory)
    directory_slide.use_model(familiarity=None)
    assert directory_slide.grade().status == "review"
    directory_slide.draw(VIABLE_TILES, "Stroma")
    result = directory_slide.grade()
    assert (result.reviewed_fraction, result.reviewed_label, result.needs_review) == (0, None, True)


@pytest.mark.parametrize("layout", ["NNTT NNTT TTTT TTTT", "TTTT TTTT TTTT TTTT"])
def test_ignoring_all_tissue_gives_no_label(directory_slide, layout):
    SampleSlide(SLIDE, draw_mosaic(layout), 1.0).write_tiff(directory_slide.harness.directory)
    directory_slide.grade()
    directory_slide.draw(WHOLE_SLIDE, "Ignore*")
    result = directory_slide.grade()
    assert (result.status, result.reviewed_label, result.reviewed_percent) == ("skipped", None, None)


def test_a_patients_row_uses_corrections_and_the_highest_mitotic_count(directory_slide):
    harness = directory_slide.harness
    SampleSlide("second", draw_mosaic("NNT TTT TTT"), 1.0).write_tiff(harness.directory)
    slidegrade.grade(harness.directory, directory_slide.model)
    for slide, mitoses in ((SLIDE, "5"), ("second", "25")):
        for key, value in {
            "patient": "P1",
            "scheme": "FNCLCC",
            "differentiation": "2",
            "mitoses": mitoses,
        }.items():
            harness.set_metadata(slide, key, value)
    directory_slide.draw(HALF_OF_LARGE, "Tumor")
    (case,) = export_tables(directory_slide).cases
    assert (case["slides_reviewed"], case["reviewed_grade"]) == (1, 3)
    assert case["reviewed_percent"] == pytest.approx(100 * 9 / 36, abs=1e-3)
