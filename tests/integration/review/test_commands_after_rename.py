"""Commands other than `grade` find the verdicts of a slide that was renamed or cleaned."""

import pytest

import slidegrade
from grading.training.progress import Progress
from integration.access import Access
from integration.datasets import LabelRules
from integration.datasets.cohort import open_cohort
from integration.targets import Selection
from tests.integration.folder.harness import read_tree
from tests.integration.jobs.slide_fixture import MIDDLE, SLIDE, approx_fraction


def review_and_rename(fixture, new_name, has_out=False):
    directory = fixture.harness.directory
    fixture.harness.out = fixture.directory / "out" if has_out else None
    fixture.grade()
    fixture.delete(MIDDLE)
    (directory / "moved").mkdir()
    (directory / f"{SLIDE}.tif").rename(directory / new_name)
    return directory, Access(out=fixture.harness.out)


def load_training_slide(fixture):
    rules = LabelRules(slide_is_patient=True)
    with open_cohort(fixture.harness.directory, Access(), Selection(), rules, Progress()) as cohort:
        (slide,) = cohort.load_dataset(fixture.model.manifest, for_training=True).slides
    return slide


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("new_name", ["renamed.tif", "moved/sample.tif"])
def test_export_shows_the_verdicts_and_writes_nothing(directory_slide, new_name, has_out):
    directory, access = review_and_rename(directory_slide, new_name, has_out)
    files = read_tree(directory_slide.directory)
    (row,) = slidegrade.export(directory, access=access).slides
    assert (row["slide"], row["reviewed_fraction"]) == (new_name, approx_fraction(6))
    assert read_tree(directory_slide.directory) == files


def test_a_dry_run_shows_the_verdicts(directory_slide):
    review_and_rename(directory_slide, "renamed.tif")
    files = read_tree(directory_slide.directory)
    assert directory_slide.grade(dry_run=True).reviewed_fraction == approx_fraction(6)
    assert read_tree(directory_slide.directory) == files


@pytest.mark.parametrize(("discard_verdicts", "tile_counts"), [(False, [2, 4]), (True, [2, 3, 4])])
def test_clean_removes_the_result(directory_slide, discard_verdicts, tile_counts):
    directory, _ = review_and_rename(directory_slide, "renamed.tif")
    for dry_run in (True, False):
        (removal,) = slidegrade.clean(directory, dry_run=dry_run, discard_verdicts=discard_verdicts)
        assert (removal.models, removal.regions) == (("test",), 2)
        assert any(directory.rglob("result.json")) == dry_run
    directory_slide.grade()
    assert directory_slide.get_predicted_tile_counts() == tile_counts


@pytest.mark.parametrize("steps", ["rename", "clean", "clean rename"])
def test_training_learns_from_a_deleted_region(directory_slide, steps):
    directory_slide.grade()
    directory_slide.delete(MIDDLE)
    if "clean" in steps:
        directory_slide.clean()
    if "rename" in steps:
        (path := directory_slide.harness.directory / f"{SLIDE}.tif").rename(path.with_name("renamed.tif"))
    (area,) = load_training_slide(directory_slide).areas
    assert area.geometry.equals(MIDDLE) and area.origin.name == "REJECTED"


def test_a_reviewers_label_overrides_the_table_after_clean(directory_slide):
    directory_slide.set(label="necrosis")
    directory_slide.grade()
    directory_slide.set(review="no necrosis")
    directory_slide.clean()
    assert load_training_slide(directory_slide).is_positive is False


@pytest.mark.parametrize("new_name", ["SAMPLE.tif", "sample.tiff"])
def test_an_annotation_file_that_still_matches_needs_no_rename(directory_slide, new_name):
    directory_slide.grade()
    directory_slide.draw(MIDDLE, "reject")
    (path := directory_slide.harness.directory / f"{SLIDE}.tif").rename(path.with_name(new_name))
    result = directory_slide.grade()
    assert (result.status, result.reviewed_fraction) == ("skipped", approx_fraction(6))
