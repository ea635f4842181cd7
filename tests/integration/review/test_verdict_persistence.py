"""Verdicts mean what the person meant, and last."""

import json
import shutil
from pathlib import Path

import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import slidegrade
from integration.harness import Edit, SampleSlide
from integration.primitives.overlaps import resolve_overlaps
from tests.bundles import draw_mosaic
from tests.integration.folder.harness import read_features, write_features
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

OTHER_LAYOUT = LAYOUT.replace("S", "N")


def use_cancer_model(any_slide):
    """A model with other labels, whose only region is the slide's stroma."""
    decision = {
        "positive_label": "malignant",
        "negative_label": "benign",
        "review_low": 0.4,
        "review_high": 0.6,
    }
    any_slide.use_model(
        "cancer", positive_classes=["Stroma"], region_class="Malignant", decision=decision, necrosis=None
    )


def get_reviewed_fractions(any_slide):
    return {row["model"]: row["reviewed_fraction"] for row in export_tables(any_slide).slides}


def edit_header(path):
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["Software"].overwrite("de-identified by another program")


def grade_directory(any_slide, **options):
    return {
        result.slide: result
        for result in slidegrade.grade(any_slide.harness.directory, any_slide.model, **options)
    }


@pytest.mark.parametrize("class_name", ["Necrotic", "non-viable tumour", "Tumor: Necrosis"])
def test_reclassifying_to_a_synonym_is_no_rejection(any_slide, class_name):
    any_slide.grade()
    any_slide.edit(LARGE, Edit(class_name=class_name))
    any_slide.draw(build_tile_box(3, 3, 4, 4), class_name)
    assert any_slide.grade().reviewed_fraction == approx_fraction(10)


def test_an_outline_that_fits_two_models_is_reported_and_not_applied(any_slide):
    any_slide.grade()
    use_cancer_model(any_slide)
    any_slide.grade()
    any_slide.draw(build_tile_box(3, 3, 4, 4), "accept")
    result = any_slide.grade()
    assert result.reviewed_label is None and "fits more than one model" in result.notes[0]
    assert get_reviewed_fractions(any_slide) == {"cancer": None, "test": None}
    any_slide.clean("test")
    assert any_slide.grade().reviewed_label is None


@pytest.mark.parametrize("class_name", ["accept: Necrosis", "Necrotic: accept", "accept: test"])
def test_a_qualified_outline_applies_to_one_model(directory_slide, class_name):
    directory_slide.grade()
    use_cancer_model(directory_slide)
    directory_slide.grade()
    directory_slide.draw(build_tile_box(3, 3, 4, 4), class_name)
    assert get_reviewed_fractions(directory_slide) == {"cancer": None, "test": approx_fraction(10)}


def test_a_verdict_stays_with_the_model_that_was_there_first(any_slide):
    any_slide.grade()
    any_slide.draw(build_tile_box(3, 3, 4, 4), "accept")
    any_slide.set(review="accept")
    use_cancer_model(any_slide)
    for options in ({}, {"force": True}):
        any_slide.grade(**options)
        assert get_reviewed_fractions(any_slide) == {"cancer": None, "test": approx_fraction(10)}


def test_a_rejection_applies_to_the_only_model_whose_region_it_touches(directory_slide):
    directory_slide.grade()
    use_cancer_model(directory_slide)
    directory_slide.grade()
    directory_slide.draw(LARGE.centroid, "reject")
    directory_slide.draw(MIDDLE.buffer(2), "reject")
    assert get_reviewed_fractions(directory_slide) == {"cancer": None, "test": approx_fraction(2)}


def test_accepting_a_slide_with_two_models_needs_a_qualifier(directory_slide):
    directory_slide.grade()
    use_cancer_model(directory_slide)
    directory_slide.grade()
    directory_slide.set(review="accept")
    assert get_reviewed_fractions(directory_slide) == {"cancer": None, "test": None}
    directory_slide.set(review="accept: Necrosis; benign")
    assert {row["model"]: row["reviewed_label"] for row in export_tables(directory_slide).slides} == {
        "cancer": "benign",
        "test": "necrosis",
    }


def test_a_tumour_outline_under_a_necrosis_model_is_no_cancer_verdict(directory_slide):
    directory_slide.grade()
    use_cancer_model(directory_slide)
    directory_slide.grade()
    directory_slide.draw(build_tile_box(3, 1, 5, 3), "Tumor")
    assert get_reviewed_fractions(directory_slide) == {"cancer": None, "test": None}


def test_a_correction_stays_with_the_model_that_was_there_first(directory_slide):
    directory_slide.grade()
    directory_slide.draw(build_tile_box(1, 1, 2, 3), "Tumor")
    use_cancer_model(directory_slide)
    directory_slide.grade()
    assert get_reviewed_fractions(directory_slide) == {"cancer": None, "test": approx_fraction(7)}


def test_verdicts_survive_clean(any_slide):
    any_slide.grade()
    any_slide.delete(MIDDLE)
    any_slide.draw(build_tile_box(3, 3, 4, 4), "Necrosis")
    any_slide.set(review="accept")
    for _ in range(2):
        any_slide.clean()
        snapshot = any_slide.read()
        assert not (any_slide.get_predictions() or snapshot.records or snapshot.tags or snapshot.untidy)
    result = any_slide.grade()
    assert (result.reviewed_fraction, any_slide.get_predicted_tile_counts()) == (approx_fraction(7), [2, 4])
    assert any_slide.read().tags == ("slidegrade test reviewed: necrosis",)


def test_another_model_takes_over_deletions_after_clean(qupath_slide):
    qupath_slide.grade()
    qupath_slide.delete(MIDDLE)
    qupath_slide.clean()
    qupath_slide.use_model("retrained", sharpness=700)
    assert qupath_slide.grade().reviewed_fraction == approx_fraction(6)


def test_clean_discards_verdicts_only_on_request(directory_slide):
    directory_slide.grade()
    directory_slide.delete(MIDDLE)
    slidegrade.clean(directory_slide.harness.directory)
    slidegrade.clean(directory_slide.harness.directory, discard_verdicts=True)
    assert not (directory_slide.harness.directory / "slidegrade-results").exists()
    directory_slide.grade()
    assert directory_slide.get_predicted_tile_counts() == [2, 3, 4]


@pytest.mark.parametrize("fixture_name", ["directory_slide", "qupath_slide"])
def test_verdicts_survive_a_header_edit_but_not_a_new_scan(request, fixture_name):
    any_slide = request.getfixturevalue(fixture_name)
    any_slide.grade()
    any_slide.delete(MIDDLE)
    any_slide.set(review="accept")
    edit_header(any_slide.directory / "lab" / f"{SLIDE}.tif")
    assert any_slide.grade().reviewed_fraction == approx_fraction(6)
    assert (any_slide.get_predicted_tile_counts(), any_slide.read().tags) == (
        [2, 4],
        ("slidegrade test reviewed: necrosis",),
    )
    SampleSlide(SLIDE, draw_mosaic(OTHER_LAYOUT), 1.0).write_tiff(any_slide.directory / "lab")
    assert any_slide.grade().reviewed_fraction is None


@pytest.mark.parametrize("new_name", ["renamed.tif", "moved/sample.tif"])
@pytest.mark.parametrize("steps", ["", "out", "clean", "header", "out clean header"])
def test_verdicts_survive_a_rename(directory_slide, new_name, steps):
    any_slide, directory = directory_slide, directory_slide.harness.directory
    any_slide.harness.out = out = any_slide.directory / "out" if "out" in steps else None
    any_slide.grade()
    any_slide.delete(MIDDLE)
    any_slide.edit(LARGE, Edit(geometry=build_tile_box(1, 1, 2, 3)))
    if "clean" in steps:
        any_slide.clean()
    (directory / "moved").mkdir()
    path = (directory / f"{SLIDE}.tif").rename(directory / new_name)
    if "header" in steps:
        edit_header(path)
    assert grade_directory(any_slide, out=out)[new_name].reviewed_fraction == approx_fraction(4)
    assert any_slide.get_predicted_tile_counts() == [2]
    path.rename(directory / "again.tif")
    assert grade_directory(any_slide, out=out)["again.tif"].reviewed_fraction == approx_fraction(4)


@pytest.mark.parametrize("other_is_graded", [True, False])
@pytest.mark.parametrize("other", ["a", "z"])
def test_verdicts_follow_swapped_names(directory_slide, other, other_is_graded):
    any_slide, directory = directory_slide, directory_slide.harness.directory
    any_slide.grade()
    any_slide.delete(MIDDLE)
    other_path = SampleSlide(other, draw_mosaic(OTHER_LAYOUT), 1.0).write_tiff(directory)
    if other_is_graded:
        grade_directory(any_slide)
    temporary = other_path.rename(any_slide.directory / "temporary")
    (directory / f"{SLIDE}.tif").rename(other_path)
    temporary.rename(directory / f"{SLIDE}.tif")
    results = grade_directory(any_slide)
    assert (results[other_path.name].reviewed_fraction, results[f"{SLIDE}.tif"].reviewed_fraction) == (
        approx_fraction(6),
        None,
    )


def test_a_copy_does_not_take_the_originals_result(directory_slide):
    directory_slide.grade()
    directory_slide.delete(MIDDLE)
    shutil.copy(
        directory_slide.harness.directory / f"{SLIDE}.tif", directory_slide.harness.directory / "copy.tif"
    )
    assert grade_directory(directory_slide)[f"{SLIDE}.tif"].reviewed_fraction == approx_fraction(6)


def test_verdicts_left_in_a_file_with_the_former_name_stop_the_slide(directory_slide):
    directory = directory_slide.harness.directory
    directory_slide.grade()
    directory_slide.draw(MIDDLE, "reject")
    (directory / f"{SLIDE}.tif").rename(directory / "renamed.tif")
    result = directory_slide.grade()
    assert result.status == "failed" and "sample.geojson holds verdicts" in result.reason
    (directory / f"{SLIDE}.geojson").rename(directory / "renamed.geojson")
    assert directory_slide.grade().reviewed_fraction == approx_fraction(6)


def test_regions_missing_from_an_export_beside_the_slide_are_deleted(directory_slide):
    any_slide = directory_slide
    features = read_features(Path(any_slide.grade().files, "regions.geojson"))
    kept = [feature for feature in features if shapely.from_geojson(json.dumps(feature)).equals(SMALL)]
    write_features(any_slide.harness.directory / f"{SLIDE}.geojson", kept)
    any_slide.set(review="accept")
    assert [any_slide.grade(force=force).reviewed_fraction for force in (False, True, False)] == [
        approx_fraction(2)
    ] * 3


def test_a_pixel_size_corrected_in_the_header_of_a_large_file_is_noticed(directory_slide, monkeypatch):
    any_slide = directory_slide
    monkeypatch.setattr(
        "integration.folder.repository.content_fingerprint", lambda *paths: "samples miss the header"
    )
    any_slide.set(review="necrosis")
    tissue_mm2 = any_slide.grade().tissue_mm2
    with tifffile.TiffFile(any_slide.harness.directory / f"{SLIDE}.tif", mode="r+") as file:
        for tag in ("XResolution", "YResolution"):
            file.pages[0].tags[tag].overwrite((20_000, 1))
    assert export_tables(any_slide).slides[0]["status"] == "outdated"
    result = any_slide.grade()
    assert result.status != "skipped" and result.tissue_mm2 < tissue_mm2 / 2
    assert any_slide.grade().status == "skipped"


boxes = st.builds(
    lambda x, y, width, height: shapely.box(x, y, x + width, y + height), *[st.integers(1, 6)] * 4
)


@given(st.lists(st.tuples(boxes, st.integers(0, 2)), max_size=8))
def test_each_point_gets_the_label_of_its_smallest_outline(outlines):
    resolved = resolve_overlaps(outlines)
    for point in (shapely.Point(x + 0.5, y + 0.5) for x in range(1, 12, 2) for y in range(1, 12, 2)):
        covering = [(box.area, label) for box, label in outlines if box.contains(point)]
        labels = {label for area, label in covering if area == min(covering)[0]}
        expected = labels if len(labels) == 1 else set()
        assert {label for label, area in resolved.items() if area.contains(point)} == expected
