import shutil

import pytest

from grading.errors import FailedError, UsageError
from grading.training.datasets.dataset import NOT_POSITIVE, LabelSource
from integration.access import Access
from integration.datasets import LabelRules
from integration.datasets.cohort import open_cohort
from integration.harness import Edit
from integration.qupath.create import NewSlide, create_project
from integration.targets import Selection
from tests.integration.datasets.cohort import RecordingProgress, write_cohort, write_outlines
from tests.integration.jobs.slide_fixture import HARNESSES, LARGE, MIDDLE, SMALL, SlideFixture, build_tile_box


@pytest.fixture
def gather(manifest):
    def gather(targets, names=None, **rules):
        progress = RecordingProgress()
        with open_cohort(targets, Access(), Selection(names), LabelRules(**rules), progress) as cohort:
            cohort.deselect_test_patients()
            gathered = cohort.load_dataset(manifest, for_training=True)
        gather.warnings, gather.errors = "\n".join(progress.warnings), gathered.errors
        return {slide.name.removesuffix(".tif"): slide for slide in gathered.slides}

    return gather


@pytest.fixture
def directory(cohort, tmp_path):
    return shutil.copytree(cohort, tmp_path / "cohort")


@pytest.mark.parametrize("harness", HARNESSES)
def test_reviewed_predictions_become_labels_and_unreviewed_ones_do_not(
    harness, request, tmp_path, monkeypatch, gather
):
    slide_fixture = SlideFixture(harness(request, tmp_path / "lab"), tmp_path)
    slide_fixture.grade()
    redrawn = build_tile_box(1, 1, 4, 3)
    slide_fixture.edit(LARGE, Edit(geometry=redrawn))
    slide_fixture.delete(SMALL)
    monkeypatch.setattr("integration.targets.connect", lambda *_: slide_fixture.harness.connect())
    (slide,) = gather("lab", complete=True, slide_is_patient=True).values()
    areas = {(area.label, area.origin): area.geometry for area in slide.areas}
    assert areas.pop((0, LabelSource.ACCEPTED)).equals(redrawn)
    assert areas.pop((NOT_POSITIVE, LabelSource.REJECTED)).equals(SMALL)
    unmarked = areas.pop((NOT_POSITIVE, LabelSource.UNMARKED))
    assert (
        not areas and unmarked.covers(build_tile_box(4, 1, 6, 5)) and unmarked.intersection(MIDDLE).area == 0
    )


def test_predicted_label_is_not_ground_truth_but_a_verdict_is(request, tmp_path, gather):
    slide_fixture = SlideFixture(HARNESSES[1].values[0](request, tmp_path / "lab"), tmp_path)
    assert slide_fixture.grade().label == "necrosis"
    assert not gather(slide_fixture.harness.project, slide_is_patient=True, label_key="slidegrade.test.label")
    slide_fixture.set(review="accept")
    (slide,) = gather(slide_fixture.harness.project, slide_is_patient=True).values()
    assert slide.is_positive and [area.origin for area in slide.areas] == [LabelSource.ACCEPTED]
    slide_fixture.set(review="no necrosis", label="necrosis")
    assert gather(slide_fixture.harness.project, slide_is_patient=True)["sample"].is_positive is False


def test_patients_are_required_and_come_from_metadata_a_table_or_a_pattern(directory, gather, tmp_path):
    assert gather(directory)["s1"].patient == "p1"
    (directory / "slides.csv").unlink()
    with pytest.raises(UsageError, match="6 slides have no patient"):
        gather(directory)
    assert gather(directory, pattern=r"s(?P<patient>\d)")["s3"].patient == "3"
    assert gather(directory, slide_is_patient=True)["s3"].patient == "s3.tif"
    (table := tmp_path / "table.csv").write_text("Slide;Case;Label\ns0;ab 1;yes\ns1;AB1;0\ns9;c;0\n")
    slides = gather(directory, names=("s0*", "s1*"), table=table, patient_key="case")
    assert [(s.patient, s.is_positive) for s in slides.values()] == [("ab 1", True), ("ab 1", False)]
    assert "line 4: s9" in gather.warnings


def test_a_label_that_contradicts_the_outlines_makes_no_negatives(directory, gather):
    (directory / "slides.csv").write_text(
        "slide,patient,label\ns0,a,no necrosis\ns1,b,necrosis\ns3,c,no necrosis\n"
    )
    slides = gather(directory, names=("s0*", "s1*", "s3*"))
    has_unmarked = {
        name: any(a.origin == LabelSource.UNMARKED for a in slide.areas) for name, slide in slides.items()
    }
    assert has_unmarked == {"s0": False, "s1": False, "s3": True}
    assert "s0.tif is labelled negative but has positive outlines" in gather.warnings
    assert all(
        a.origin == LabelSource.DRAWN for a in gather(directory, names=("s1*",), complete=True)["s1"].areas
    )


def test_two_projects_with_one_slide_are_two_annotators(directory, gather, tmp_path):
    def write_project(name, shape, patient="a"):
        slide = NewSlide(directory / "s0.tif", [("Necrosis", shape)], {"patient": patient})
        return create_project(tmp_path / name / "project.qpproj", [slide])

    first = write_project("first", build_tile_box(0, 0, 2, 2))
    (slide,) = gather([first, write_project("second", build_tile_box(1, 0, 3, 2))], consensus=2).values()
    assert [area.geometry.equals(build_tile_box(1, 0, 2, 2)) for area in slide.areas] == [True]
    assert slide.fingerprint == gather(directory)["s0"].fingerprint
    with pytest.raises(UsageError, match="under the patients a and b"):
        gather([first, write_project("third", build_tile_box(1, 0, 3, 2), "b")])


def test_unknown_class_warns_and_unreadable_annotations_are_an_error(directory, gather):
    write_outlines(directory / "s0.geojson", [("Nekrose", build_tile_box(0, 0, 2, 2))])
    (directory / "s1.geojson").write_text('{"type": "FeatureCollection", "feat')
    assert "s1" not in gather(directory)
    assert '--class "Nekrose=..."' in gather.warnings
    assert [(name, type(error)) for _, name, error in gather.errors] == [("s1.tif", FailedError)]


def test_test_patients_are_excluded_from_later_training(directory, gather, tmp_path):
    (list_path := tmp_path / "test.txt").write_text("\ufeffpatient\r\nP1\r\n\r\n p2 \r\n", encoding="utf-8")
    assert list(gather(directory, test_patients=list_path)) == ["s0", "s3", "s4", "s5"]
    assert list(gather(directory)) == ["s0", "s3", "s4", "s5"]
    list_path.write_text("p3\np33\n")
    with pytest.raises(UsageError, match="on no slide: 'p33'"):
        gather(directory, test_patients=list_path)


def test_split_test_excludes_the_patient_regardless_of_the_filter(tmp_path, gather):
    directory = write_cohort(tmp_path / "cohort", 3)
    (directory / "slides.csv").write_text("slide,patient,split\ns0,a,Test\ns1,a,\ns2,b,\n")
    assert list(gather(directory, names=("s1*", "s2*"))) == ["s2"]


def test_copy_of_a_test_slide_without_a_patient_is_excluded(directory, gather, tmp_path):
    (directory / "slides.csv").write_text("slide,patient,split\ns0,a,test\ns1,b,\n")
    (copy_path := tmp_path / "project" / "s0 again.tif").parent.mkdir()
    copy_path.write_bytes((directory / "s0.tif").read_bytes())
    copy = NewSlide(copy_path, [("Necrosis", build_tile_box(0, 0, 2, 2))])
    project = create_project(tmp_path / "project" / "project.qpproj", [copy])
    assert list(gather([directory, project], names=("s0*", "s1*"), slide_is_patient=True)) == ["s1"]


def test_a_prediction_that_lost_its_mark_in_an_export_is_no_label(directory, gather):
    write_outlines(directory / "s1.geojson", [("Necrosis (predicted)", build_tile_box(0, 0, 2, 2))])
    slide = gather(directory)["s1"]
    assert slide.is_positive is False and '--class "Necrosis (predicted)=..."' in gather.warnings
    assert not any(area.geometry.intersection(build_tile_box(0, 0, 2, 2)).area for area in slide.areas)
    (area,) = gather(directory, classes={"Necrosis (predicted)": "necrosis"})["s1"].areas
    assert area.label == 0


def test_the_pieces_of_a_split_region_keep_their_own_verdicts(request, tmp_path, gather, monkeypatch):
    slide_fixture = SlideFixture(HARNESSES[0].values[0](request, tmp_path / "lab"), tmp_path)
    slide_fixture.grade()
    slide_fixture.delete(LARGE)  # QuPath's split makes new objects of the same class, without the mark
    kept, rejected = build_tile_box(1, 1, 2, 3), build_tile_box(2, 1, 3, 3)
    for shape in (kept, rejected):
        slide_fixture.draw(shape, "Necrosis (predicted)")
    slide_fixture.draw(rejected.centroid, "reject")
    monkeypatch.setattr("integration.targets.connect", lambda *_: slide_fixture.harness.connect())
    (slide,) = gather("lab", slide_is_patient=True).values()
    areas = {area.label: area.geometry for area in slide.areas}
    assert areas[0].equals(kept) and areas[NOT_POSITIVE].equals(rejected) and not gather.warnings


def test_annotation_overrides_a_rejection_and_the_conflict_is_reported(request, tmp_path, gather):
    slide_fixture = SlideFixture(HARNESSES[1].values[0](request, tmp_path / "lab"), tmp_path)
    slide_fixture.draw(SMALL, "Necrosis")
    slide_fixture.grade()
    slide_fixture.delete(SMALL)
    ((area,),) = (
        slide.areas for slide in gather(slide_fixture.harness.project, slide_is_patient=True).values()
    )
    assert area.label == 0 and area.geometry.equals(SMALL) and "which still counts" in gather.warnings
