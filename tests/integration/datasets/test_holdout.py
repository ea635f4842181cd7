"""Test patients are excluded from training after their slides move, and through any target."""

from pathlib import Path

import numpy as np
import pytest

from grading.errors import UsageError
from grading.training.datasets.cache import TrainingCache
from grading.training.datasets.dataset import TileSample
from grading.training.datasets.tiles import load_tiles
from integration.qupath.create import NewSlide, create_project
from tests.integration.datasets.cohort import write_cohort
from tests.integration.datasets.test_cohort import gather  # noqa: F401
from tests.integration.jobs.slide_fixture import HARNESSES, SlideFixture, build_tile_box

# ruff: noqa: F811

DESCRIPTORS = Path("/dev/fd")
LIST_PATH = "slidegrade-results/test-patients.txt"
V1_HEADER = "# slidegrade test patients, format 1: one on each line. They are left out of every training.\n"


@pytest.fixture
def directory(tmp_path):
    return write_cohort(tmp_path / "cohort", 3)


def write_list(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def move_slides(source, destination):
    destination.mkdir(exist_ok=True)
    for path in [path for path in source.iterdir() if path.is_file()]:
        path.rename(destination / path.name)
    return destination


def create_renamed_project(project_directory, slide_directory):
    """The project calls the patients q0, q1 and so on."""
    slides = [
        NewSlide(path, [("Necrosis", build_tile_box(0, 0, 2, 2))], {"patient": f"q{path.stem[1:]}"})
        for path in sorted(slide_directory.glob("*.tif"))
    ]
    return create_project(project_directory / "project.qpproj", slides)


@pytest.fixture(params=["saved", "version 1"])
def hold_out(request, gather, tmp_path):
    def hold_out(target, root, patient, **rules):
        if request.param == "saved":
            gather(target, test_patients=write_list(tmp_path / "new.txt", patient), **rules)
        else:
            write_list(root / LIST_PATH, f"{V1_HEADER}{patient}\n")

    return hold_out


@pytest.mark.parametrize("slide_is_patient", [False, True])
def test_slides_move_into_a_subdirectory(directory, gather, hold_out, slide_is_patient):
    if slide_is_patient:
        (directory / "slides.csv").unlink()
    hold_out(directory, directory, "s1.tif" if slide_is_patient else "p1", slide_is_patient=slide_is_patient)
    subdirectory = move_slides(directory, directory / "2026")
    assert list(gather(directory, slide_is_patient=slide_is_patient)) == ["2026/s0", "2026/s2"]
    assert list(gather(subdirectory, slide_is_patient=slide_is_patient)) == ["s0", "s2"]


def test_slides_move_out_of_a_subdirectory(directory, gather, hold_out):
    subdirectory = move_slides(directory, directory / "2026")
    hold_out(subdirectory, subdirectory, "p1")
    assert list(gather(move_slides(subdirectory, directory))) == ["s0", "s2"]


def test_directory_list_applies_to_its_project_and_to_symlinks(directory, gather, hold_out, tmp_path):
    hold_out(directory, directory, "p1")
    assert list(gather(create_renamed_project(tmp_path / "project", directory))) == ["s0", "s2"]
    (links := tmp_path / "links").mkdir()
    for path in [*directory.glob("*.tif"), *directory.glob("*.geojson")]:
        (links / path.name).symlink_to(path)
    assert list(gather(links, slide_is_patient=True)) == ["s0", "s2"]


def test_project_list_applies_to_the_parent_directory(directory, gather, hold_out):
    project = create_renamed_project(directory / "qupath", directory)
    hold_out(project, project.parent, "q1")
    assert list(gather(directory)) == ["s0", "s2"]


def test_a_project_elsewhere_records_hashes_but_no_names_beside_its_slides(directory, gather, tmp_path):
    gather(
        create_renamed_project(tmp_path / "project", directory),
        test_patients=write_list(tmp_path / "t", "q1"),
    )
    assert list(gather(directory)) == ["s0", "s2"]
    assert not any("q1" in path.read_text() for path in (directory / "slidegrade-results").iterdir())


def test_renamed_patient_is_excluded_until_the_line_is_deleted(directory, gather, tmp_path):
    gather(directory, test_patients=write_list(tmp_path / "new.txt", "p1"))
    (directory / "slides.csv").write_text("slide,patient\ns0,a\ns1,b\ns2,b\n")
    assert list(gather(directory)) == ["s0"]
    write_list(directory / LIST_PATH, V1_HEADER)
    assert list(gather(directory)) == ["s0", "s1", "s2"]


def test_split_column_applies_to_the_project_and_to_single_files(directory, gather, tmp_path):
    project = create_renamed_project(tmp_path / "project", directory)
    (directory / "slides.csv").write_text("slide,patient,split\ns0,a,\ns1,b,test\ns2,b,\n")
    assert list(gather(project)) == ["s0"]
    assert list(gather([directory / "s0.tif", directory / "s2.tif"])) == ["s0"]


@pytest.mark.parametrize("patient", ["#12", "# 12", "#A", "Patient"])
def test_a_name_that_looks_like_a_comment_or_heading(directory, gather, tmp_path, patient):
    (directory / "slides.csv").write_text(f"slide,patient\ns0,a\ns1,{patient}\ns2,c\n")
    new_list = write_list(tmp_path / "new.txt", f"# chosen in May 2026\n{patient}\nc\n")
    assert list(gather(directory, test_patients=new_list)) == list(gather(directory)) == ["s0"]
    with pytest.raises(UsageError, match="on no slide: '#13'"):
        gather(directory, test_patients=write_list(new_list, "#13\nc\n"))


def test_list_matches_patients_without_leading_zeros(directory, gather):
    write_list(directory / LIST_PATH, f"{V1_HEADER}007\n")
    (directory / "slides.csv").write_text("slide,patient\ns0,6\ns1,7\ns2,70\n")
    assert list(gather(directory)) == ["s0", "s2"]


def test_each_target_gets_only_its_own_names_and_keeps_its_comments(directory, gather, tmp_path):
    other = write_cohort(tmp_path / "other", 2, first=3)
    write_list(other / LIST_PATH, "# agreed in May")
    slides = gather([directory, other], test_patients=write_list(tmp_path / "new.txt", "p1\np4\n"))
    assert list(slides) == ["s0", "s2", "s3"]
    assert (directory / LIST_PATH).read_text() == f"{V1_HEADER}p1\n"
    assert (other / LIST_PATH).read_text() == "# agreed in May\np4\n"
    assert not any("p4" in path.read_text() for path in (directory / "slidegrade-results").iterdir())


@pytest.mark.omero
def test_omero_list_applies_in_another_working_directory(request, gather, tmp_path, monkeypatch):
    monkeypatch.setattr("integration.datasets.exclusion.user_data_path", lambda _: tmp_path / "user")
    omero_slide = SlideFixture(HARNESSES[2].values[0](request, tmp_path / "lab"), tmp_path)
    omero_slide.set(patient="p1", label="necrosis")
    monkeypatch.setattr("integration.targets.connect", lambda *_: omero_slide.harness.connect())
    assert gather("omero") and not gather("omero", test_patients=write_list(tmp_path / "new.txt", "p1"))
    monkeypatch.chdir(tmp_path.parent)
    assert not gather("omero")


def test_too_many_training_slides_are_refused(directory, gather, monkeypatch):
    monkeypatch.setattr("integration.datasets.cohort.MAX_TRAINING_SLIDES", 2)
    assert len(gather(directory, names=("s0*", "s1*"))) == 2
    with pytest.raises(UsageError, match="limit of 2 slides"):
        gather(directory)


@pytest.mark.skipif(not DESCRIPTORS.is_dir(), reason="Lists the open file descriptors")
def test_loaded_tiles_hold_no_file_descriptor(directory, gather, manifest, tmp_path):
    slide, cache = gather(directory)["s0"], TrainingCache(tmp_path / "cache")
    load_tiles(slide, manifest, cache)
    descriptor_count = len(list(DESCRIPTORS.iterdir()))
    batches = TileSample.from_labelled_tiles(
        [load_tiles(slide, manifest, cache) for _ in range(20)]
    ).iterate_batches(64, np.random.default_rng(0))
    assert next(batches)[0].any()
    assert len(list(DESCRIPTORS.iterdir())) <= descriptor_count
