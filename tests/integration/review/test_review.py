from dataclasses import replace
from datetime import UTC, datetime

import shapely

from integration.harness import Edit
from integration.jobs.writeback import build_removal, find_stale_predictions
from integration.repository import Annotation
from integration.review.reviewed_result import compute_reviewed_areas, compute_reviewed_result
from tests.integration.jobs.slide_fixture import (
    LARGE,
    MIDDLE,
    SMALL,
    approx_fraction,
    build_tile_box,
    export_tables,
)


def test_every_verdict_and_figure_through_a_whole_review(any_slide):
    any_slide.set(patient="p1")
    any_slide.draw(LARGE, "Necrosis")  # drawn before grading, so it is no verdict
    assert any_slide.grade().reviewed_fraction is None

    any_slide.delete(LARGE)
    result = any_slide.grade()
    assert (result.positive_fraction, result.reviewed_fraction) == (approx_fraction(9), approx_fraction(5))

    any_slide.edit(MIDDLE, Edit(geometry=build_tile_box(5.5, 1, 7, 2)))
    result = any_slide.grade()
    assert (result.reviewed_label, result.reviewed_fraction, result.reviewed_score) == (
        "necrosis",
        approx_fraction(3.5),
        1,
    )

    any_slide.set(review="No Necrosis")
    result, snapshot = any_slide.grade(), any_slide.read()
    assert (result.label, result.reviewed_label, result.reviewed_fraction) == (
        "necrosis",
        "no necrosis",
        approx_fraction(3.5),
    )
    assert (result.necrosis_score, result.reviewed_score) == (1, None)
    assert snapshot.tags == ("slidegrade test reviewed: no necrosis",)
    assert float(snapshot.metadata["slidegrade.test.reviewed_fraction"]) == approx_fraction(3.5)
    assert any_slide.inference_count == 1

    any_slide.use_model(sharpness=700)
    assert (any_slide.grade().status, any_slide.inference_count) == ("skipped", 1)
    result = any_slide.grade(force=True)
    assert (result.status, result.checksum) == ("graded", any_slide.model.bundle.checksum)
    assert (result.positive_fraction, result.reviewed_fraction) == (approx_fraction(9), approx_fraction(3.5))
    assert result.reviewed_label == "no necrosis"
    assert any_slide.get_predicted_tile_counts() == [2] and len(any_slide.read().annotations) == 3

    tables = export_tables(any_slide)
    for (row,) in (tables.slides, tables.cases):
        assert (row["label"], row["positive_fraction"]) == ("necrosis", approx_fraction(9))
        assert (row["reviewed_label"], row["reviewed_fraction"]) == ("no necrosis", approx_fraction(3.5))
        assert (row["patient"], row["checksum"]) == ("p1", any_slide.model.bundle.checksum)


def test_deleting_all_regions_is_no_verdict_and_holds_for_the_same_weights(any_slide):
    any_slide.grade()
    for shape in (LARGE, MIDDLE, SMALL):
        any_slide.delete(shape)
    for options in ({}, {"force": True}):
        assert any_slide.grade(**options).reviewed_label is None and not any_slide.get_predictions()
    assert compute_reviewed_areas(any_slide.read(), "test").rejected.is_empty
    any_slide.use_model(sharpness=700)
    any_slide.grade()
    assert any_slide.get_predicted_tile_counts() == [2, 3, 4]


def test_a_verdict_survives_deleting_all_regions(any_slide):
    any_slide.grade()
    any_slide.delete(SMALL)
    any_slide.grade()
    any_slide.delete(LARGE)
    any_slide.delete(MIDDLE)
    assert any_slide.grade().reviewed_fraction == approx_fraction(7)


def test_outlines_named_accept_and_reject_need_no_right_to_edit(any_slide):
    any_slide.grade()
    any_slide.draw(build_tile_box(0, 0, 8, 7), "Reject")
    assert (any_slide.grade().reviewed_label, any_slide.grade().reviewed_fraction) == ("no necrosis", 0)
    any_slide.draw(build_tile_box(3, 3, 5, 4), "accept")
    any_slide.draw(build_tile_box(3, 1, 4, 2), "necrosis")
    result = any_slide.grade()
    assert (result.reviewed_label, result.reviewed_fraction) == ("necrosis", approx_fraction(3))
    assert compute_reviewed_areas(any_slide.read(), "test").accepted.equals(build_tile_box(3, 3, 5, 4))


def test_another_class_rejects_a_region(any_slide):
    any_slide.grade()
    any_slide.edit(LARGE, Edit(class_name="Tumor"))
    assert any_slide.grade().reviewed_fraction == approx_fraction(5)
    assert compute_reviewed_areas(any_slide.read(), "test").rejected.equals(LARGE)


def test_points_accept_and_reject_whole_regions(qupath_slide):
    qupath_slide.grade()
    snapshot, review_time = qupath_slide.read(), datetime(2026, 5, 1, tzinfo=UTC)
    points = (
        Annotation("a", LARGE.centroid, name="Accept", author="pathologist", modified=review_time),
        Annotation("b", MIDDLE.centroid, class_name="reject", author="resident"),
    )
    snapshot = replace(snapshot, annotations=snapshot.annotations + points)
    reviewed_result = compute_reviewed_result(snapshot, snapshot.records["test"])
    assert reviewed_result.reviewed.positive_fraction == approx_fraction(6)
    assert (reviewed_result.reviewers, reviewed_result.reviewed_at) == (
        ("pathologist", "resident"),
        review_time,
    )
    reviewed_areas = compute_reviewed_areas(snapshot, "test")
    assert reviewed_areas.accepted.equals(LARGE) and reviewed_areas.rejected.equals(MIDDLE)

    others = {qupath_slide.find_prediction(shape).id for shape in (MIDDLE, SMALL)}
    assert set(build_removal(snapshot, "test").remove) == others
    later_result = compute_reviewed_result(
        snapshot, reviewed_result.record.model_copy(update={"run": "later", "regions": {}})
    )
    assert {annotation.id for annotation in find_stale_predictions(snapshot, later_result)} == others


def test_an_accepted_slide_leaves_the_queue_and_keeps_what_was_accepted(any_slide):
    any_slide.use_model(necrosis={"viable_classes": ["Tumor"], "min_tumour_mm2": 0.1, "review_margin": 0.2})
    result = any_slide.grade()
    assert (result.status, result.label, result.needs_review) == ("review", None, True)
    assert any_slide.read().tags == ("slidegrade test review: too close to call",)
    any_slide.set(review="accept")
    result = any_slide.grade()
    assert (result.needs_review, result.label, result.reviewed_label) == (False, None, "necrosis")
    assert compute_reviewed_areas(any_slide.read(), "test").accepted.equals(
        shapely.union_all([LARGE, MIDDLE, SMALL])
    )

    any_slide.use_model(cleanup={"min_region_mm2": 1})
    result = any_slide.grade(force=True)
    assert (result.positive_fraction, result.reviewed_fraction, result.reviewed_label) == (
        0,
        approx_fraction(9),
        "necrosis",
    )


def test_an_acceptance_does_not_cover_a_model_that_nobody_has_seen(any_slide):
    any_slide.set(review="accept")
    assert any_slide.grade().reviewed_label is None
    any_slide.set(review="")
    any_slide.grade()
    any_slide.set(review="accept")
    assert any_slide.grade().reviewed_label == "necrosis"


def test_the_grade_follows_what_the_pathologist_enters(any_slide):
    any_slide.set(differentiation="2", mitoses="12")
    result = any_slide.grade()
    assert result.grade is None and "'scheme' is missing" in result.notes[0]
    any_slide.set(scheme="FNCLCC")
    assert any_slide.grade().grade == 2
    any_slide.set(mitoses="25")
    assert any_slide.grade().grade == 3 and any_slide.read().metadata["slidegrade.test.grade"] == "3"
    any_slide.draw(build_tile_box(0, 0, 8, 7), "reject")
    result = any_slide.grade()
    assert (result.grade, result.reviewed_grade, any_slide.inference_count) == (3, 2, 1)
    any_slide.set(mitoses="many")
    assert any_slide.grade().grade is None and "slidegrade.test.grade" not in any_slide.read().metadata


def test_deleting_all_regions_says_how_to_reject_them(qupath_slide):
    qupath_slide.grade()
    for shape in (LARGE, MIDDLE, SMALL):
        qupath_slide.delete(shape)
    result = qupath_slide.grade()
    assert result.reviewed_label is None and "set 'review' to 'no necrosis'" in result.notes[0]
