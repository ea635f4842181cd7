"""Sequences of verdicts between runs."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import shapely
from click.testing import CliRunner

import slidegrade
from grading.bundles.manifest import FamiliarityLimits
from grading.pipeline import compute_grade
from integration.cli import main
from integration.harness import Edit, SampleSlide
from integration.results.stored_inference import StoredInference
from integration.review.reviewed_result import compute_reviewed_areas
from tests.bundles import draw_mosaic
from tests.integration.folder.harness import build_feature, write_features
from tests.integration.jobs.slide_fixture import (
    LARGE,
    LAYOUT,
    MIDDLE,
    SLIDE,
    SMALL,
    approx_fraction,
    build_tile_box,
    export_tables,
)
from tests.integration.qupath.support import get_data_path


def get_annotation_path(any_slide):
    return any_slide.harness.directory / f"{SLIDE}.geojson"


def test_a_second_clean_keeps_an_accepted_region(directory_slide):
    any_slide = directory_slide
    any_slide.grade()
    any_slide.draw(LARGE.centroid, "accept")
    any_slide.clean()
    assert any_slide.get_predicted_tile_counts() == [4]
    any_slide.clean()
    assert any_slide.get_predicted_tile_counts() == [4]


def test_export_does_not_overwrite_the_labs_case_table(directory_slide, tmp_path):
    directory_slide.grade()
    user_table = tmp_path / "study-cases.csv"
    user_table.write_text("patient,survival\np1,14\n")
    CliRunner().invoke(main, ["export", str(tmp_path / "lab"), "--out", str(tmp_path / "study.csv")])
    assert user_table.read_text() == "patient,survival\np1,14\n"


def test_an_export_named_slides_csv_does_not_become_truth(directory_slide, tmp_path):
    directory_slide.grade()
    CliRunner().invoke(main, ["export", str(tmp_path / "lab"), "--out", str(tmp_path / "lab" / "slides.csv")])
    assert directory_slide.read().metadata.get("label") is None


def test_a_withdrawal_keeps_deletions(directory_slide):
    any_slide = directory_slide
    any_slide.draw(build_tile_box(0, 0, 8, 7), "Tumor")
    any_slide.grade(within="Tumor")
    any_slide.delete(MIDDLE)
    assert any_slide.grade(within="Tumor").reviewed_fraction == approx_fraction(6)
    get_annotation_path(any_slide).unlink()  # to draw it again tomorrow; the sweep runs tonight
    assert any_slide.grade(within="Tumor").status == "refused"
    any_slide.draw(build_tile_box(0, 0, 8, 7), "Tumor")
    any_slide.grade(within="Tumor")
    assert any_slide.get_predicted_tile_counts() == [2, 4]


def test_deleting_a_region_that_was_accepted_in_an_earlier_run(directory_slide):
    any_slide = directory_slide
    any_slide.grade()
    any_slide.draw(LARGE.centroid, "accept")
    any_slide.grade(force=True)
    any_slide.delete(LARGE)
    get_annotation_path(any_slide).unlink()
    fraction = any_slide.grade().reviewed_fraction
    any_slide.grade(force=True)
    assert (fraction, any_slide.get_predicted_tile_counts()) == (approx_fraction(5), [2, 3])


def test_changing_accept_to_reject_after_a_later_run(directory_slide):
    any_slide = directory_slide
    any_slide.grade()
    any_slide.draw(LARGE.centroid, "accept")
    any_slide.grade(force=True)
    write_features(get_annotation_path(any_slide), [build_feature(LARGE.centroid, "reject")])
    assert [any_slide.grade().reviewed_fraction for _ in range(2)] == [approx_fraction(5), approx_fraction(5)]


def test_deleting_every_region_needs_a_label_to_count(qupath_slide):
    any_slide = qupath_slide
    any_slide.grade()
    for shape in (LARGE, MIDDLE, SMALL):
        any_slide.delete(shape)
    any_slide.set(review="accept")
    assert any_slide.grade().reviewed_label is None
    any_slide.set(review="no necrosis")
    result = any_slide.grade()
    assert (result.reviewed_label, result.reviewed_fraction, result.reviewed_score) == ("no necrosis", 0, 0)


def test_deleting_all_regions_after_accepting_changes_nothing(qupath_slide):
    any_slide = qupath_slide
    any_slide.grade()
    any_slide.set(review="accept")
    any_slide.grade()
    for shape in (LARGE, MIDDLE, SMALL):
        any_slide.delete(shape)
    assert (any_slide.grade().reviewed_label, any_slide.grade().reviewed_fraction) == (
        "necrosis",
        approx_fraction(9),
    )


def test_deleting_the_rest_beside_a_redrawn_region_of_an_earlier_run(qupath_slide):
    any_slide = qupath_slide
    any_slide.grade()
    any_slide.edit(LARGE, Edit(geometry=build_tile_box(1, 1, 2, 3)))
    any_slide.use_model(sharpness=700)
    any_slide.grade()
    any_slide.delete(MIDDLE)
    any_slide.delete(SMALL)
    assert any_slide.grade().reviewed_fraction == approx_fraction(2)


def test_a_rejection_by_point_survives_deleting_the_rejected_regions(directory_slide):
    any_slide = directory_slide
    any_slide.grade()
    for shape in (LARGE, MIDDLE, SMALL):
        any_slide.draw(shape.centroid, "reject")
    assert any_slide.grade().reviewed_label == "no necrosis"
    for shape in (LARGE, MIDDLE, SMALL):
        any_slide.delete(shape)
    assert any_slide.grade().reviewed_label == "no necrosis"


def test_rejecting_everything_within_a_round_outline_holds_after_force(directory_slide):
    any_slide = directory_slide
    any_slide.draw(shapely.Point(500.3, 450.7).buffer(397.4), "Tumor")
    any_slide.grade(within="Tumor")
    for prediction in any_slide.get_predictions():
        any_slide.draw(prediction.geometry.representative_point(), "reject")
    result = any_slide.grade(within="Tumor")
    assert (result.reviewed_label, result.reviewed_score) == ("no necrosis", 0)
    result = any_slide.grade(within="Tumor", force=True)
    assert not any_slide.get_predictions()
    assert (result.reviewed_label, result.reviewed_score) == ("no necrosis", 0), result.reviewed_fraction


def test_a_reject_point_works_on_a_piece_of_a_split_region(directory_slide):
    any_slide = directory_slide
    any_slide.grade()
    any_slide.delete(LARGE)  # QuPath's split and merge make new objects of the same class
    any_slide.draw(build_tile_box(1, 1, 2, 3), "Necrosis (predicted)")
    any_slide.draw(build_tile_box(2, 1, 3, 3), "Necrosis (predicted)")
    any_slide.draw(build_tile_box(2, 1, 3, 3).centroid, "reject")
    assert any_slide.grade().reviewed_fraction == approx_fraction(7)


def test_verdicts_survive_a_retrained_model_with_another_name(qupath_slide):
    any_slide = qupath_slide
    any_slide.grade()
    any_slide.delete(MIDDLE)
    any_slide.edit(LARGE, Edit(geometry=build_tile_box(1, 1, 2, 3)))
    any_slide.draw(build_tile_box(3, 3, 4, 4), "Necrosis")
    assert any_slide.grade().reviewed_fraction == approx_fraction(5)
    any_slide.use_model("test-v2", sharpness=700)
    result = any_slide.grade()
    assert (result.regions, result.reviewed_fraction) == (1, approx_fraction(5))


def test_an_unreadable_table_does_not_make_a_new_model_accepted(directory_slide):
    any_slide = directory_slide
    any_slide.grade()
    any_slide.set(review="accept")
    assert any_slide.grade().reviewed_label == "necrosis"
    table = any_slide.harness.directory / "slides.csv"
    valid_content = table.read_bytes()
    table.write_text("name of the picture,review\nsample,accept\n")
    assert any_slide.read().faults
    any_slide.use_model(cleanup={"min_region_mm2": 0.05})
    any_slide.grade()
    table.write_bytes(valid_content)
    assert any_slide.grade().reviewed_fraction == approx_fraction(9)


def test_outlines_that_were_unreadable_at_the_first_grade_are_no_verdicts(directory_slide):
    any_slide = directory_slide
    any_slide.draw(build_tile_box(3, 3, 5, 4), "Necrosis")
    valid_content = get_annotation_path(any_slide).read_bytes()
    get_annotation_path(any_slide).write_bytes(valid_content[:40])
    any_slide.grade()
    get_annotation_path(any_slide).write_bytes(valid_content)
    assert any_slide.grade().reviewed_fraction is None


def test_clean_keeps_an_accepted_region_while_annotations_are_unreadable(directory_slide):
    any_slide = directory_slide
    any_slide.grade()
    any_slide.draw(LARGE.centroid, "accept")
    get_annotation_path(any_slide).write_bytes(get_annotation_path(any_slide).read_bytes()[:40])
    slidegrade.clean(any_slide.harness.directory)
    assert 4 in any_slide.get_predicted_tile_counts()


def test_accepted_areas_follow_a_corrected_pixel_size(directory_slide):
    any_slide = directory_slide
    any_slide.set(patient="p1", mpp="1")
    any_slide.grade()
    any_slide.set(review="accept")
    accepted = any_slide.grade().reviewed_fraction
    any_slide.set(mpp="0.5")
    assert any_slide.grade().status in ("graded", "review")
    (case,) = export_tables(any_slide).cases
    assert accepted == approx_fraction(9) and case.get("reviewed_fraction") is None


def test_an_acceptance_does_not_cover_other_pixels_of_the_same_size(directory_slide):
    any_slide = directory_slide
    any_slide.grade()
    any_slide.set(review="accept")
    any_slide.grade()
    SampleSlide(SLIDE, draw_mosaic(LAYOUT.replace("N", "T")), 1.0).write_tiff(any_slide.harness.directory)
    result = any_slide.grade()
    assert result.label == "no necrosis"
    assert result.reviewed_label is None


def test_a_case_does_not_score_necrosis_that_was_overruled(directory_slide):
    any_slide, harness = directory_slide, directory_slide.harness
    SampleSlide("dead", draw_mosaic(LAYOUT.replace("T", "N")), 1.0).write_tiff(harness.directory)
    slidegrade.grade(harness.directory, any_slide.model)
    for slide, verdict in ((SLIDE, "accept"), ("dead", "no necrosis")):
        for key, value in (("patient", "p1"), ("review", verdict)):
            harness.set_metadata(slide, key, value)
    (case,) = export_tables(any_slide).cases
    assert (case["reviewed_label"], case["reviewed_score"]) == ("necrosis", None)


def test_a_persons_label_on_an_unfit_slide_reaches_the_case(qupath_slide):
    any_slide = qupath_slide
    decision = any_slide.model.manifest.decision.model_dump() | {"min_tissue_mm2": 5}
    any_slide.use_model(decision=decision)
    any_slide.set(patient="p1", review="necrosis")
    assert any_slide.grade().reviewed_label == "necrosis"
    assert export_tables(any_slide).cases[0].get("reviewed_label") == "necrosis"


def test_accepting_a_slide_that_the_model_could_not_judge_gives_no_label(directory_slide):
    any_slide = directory_slide
    SampleSlide(SLIDE, draw_mosaic(LAYOUT.replace("N", "T")), 1.0).write_tiff(any_slide.harness.directory)
    any_slide.use_model(decision=any_slide.model.manifest.decision.model_dump() | {"min_tissue_mm2": 5})
    assert any_slide.grade().label is None
    any_slide.set(review="accept")
    result = any_slide.grade()
    assert result.reviewed_label is None, result.reviewed_label


def test_export_notices_changed_within_outlines(qupath_slide):
    any_slide = qupath_slide
    any_slide.draw(build_tile_box(1, 1, 5, 4), "Tumor")
    any_slide.grade(within="Tumor")
    any_slide.draw(build_tile_box(5, 1, 7, 4), "Tumor")
    assert export_tables(any_slide).slides[0]["status"] == "outdated"


def test_export_says_that_a_data_file_is_unreadable(qupath_slide):
    qupath_slide.grade()
    path = get_data_path(qupath_slide.harness.project, 1)
    path.write_bytes(path.read_bytes()[:200])
    assert export_tables(qupath_slide).slides[0]["status"] == "failed"


def test_adding_tiles_keeps_an_acceptance(qupath_slide):
    any_slide = qupath_slide
    any_slide.grade()
    any_slide.set(review="accept")
    any_slide.grade()
    any_slide.grade(tiles=True)
    assert not compute_reviewed_areas(any_slide.read(), "test").accepted.is_empty


def test_no_confident_label_from_unfamiliar_tiles_alone(directory_slide):
    tile_map = StoredInference.load(Path(directory_slide.grade().files)).tiles
    manifest = directory_slide.model.manifest
    manifest = manifest.model_copy(
        update={"familiarity": FamiliarityLimits(max_distance=1, max_unfamiliar_fraction=0.35)}
    )
    tile_map = replace(tile_map, unfamiliar=tile_map.get_positive_probability(manifest) >= 0.5)
    assert (
        compute_grade(tile_map, SimpleNamespace(manifest=manifest, wide_and_deep=None)).figures.label is None
    )


def test_clean_removes_the_directories_of_files_only(qupath_slide):
    directory = Path(qupath_slide.grade(files_only=True).files)
    slidegrade.clean(qupath_slide.harness.project)
    assert not directory.exists()
