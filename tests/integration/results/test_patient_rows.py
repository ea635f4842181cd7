"""A patient's row covers all their slides, or says that it does not."""

import os
import shutil
from pathlib import Path

import pytest
import shapely

import slidegrade
from integration.harness import SampleSlide
from slidegrade import Selection
from tests.bundles import TILE_PX, draw_mosaic, write_bundle, write_mosaic
from tests.integration.folder.harness import build_feature, write_features
from tests.integration.qupath.test_contract import QuPathHarness

NECROTIC, VIABLE = "NNTTTT NNTTTT TTTTTT", "TTTTTT TTTTTT TTTTTT"
TABLE = "slide,patient\na/clean.tif,P1\nb/00123.tif,P1\na/other.tif,P2\n"


@pytest.fixture(scope="module")
def graded_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("graded")
    write_bundle(directory / "model")
    for name, layout in {"a/clean": VIABLE, "a/other": VIABLE, "b/00123": NECROTIC}.items():
        (directory / "s" / name).parent.mkdir(parents=True, exist_ok=True)
        write_mosaic(directory / f"s/{name}.tif", layout)
    slidegrade.grade(directory / "s", directory / "model")
    return directory


@pytest.fixture(autouse=True)
def cohort(graded_directory, tmp_path, monkeypatch):
    """P1 has a clean and a necrotic slide, in two directories. P2 has a clean slide."""
    shutil.copytree(graded_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    write_table(TABLE)


def write_table(text, directory="s"):
    Path(directory, "slides.csv").write_text(text, encoding="utf-8")


def export_cases(targets="s", **options):
    return {row["patient"]: row for row in slidegrade.export(targets, **options).cases}


def get_summary(targets="s", **options):
    cases = export_cases(targets, **options)
    return {patient: (row.get("label"), row["slides_excluded"]) for patient, row in cases.items()}


COMPLETE = {"P1": ("necrosis", 0), "P2": ("no necrosis", 0)}
INCOMPLETE = {"P1": (None, 1), "P2": ("no necrosis", 0)}


@pytest.mark.parametrize("name", ["b/00123.tif", "123", "123.0", "'00123", "b/123", "123.tif"])
def test_a_number_matches_its_slide_without_leading_zeros(name):
    write_table(TABLE.replace("b/00123.tif", name))
    assert get_summary() == COMPLETE


@pytest.mark.parametrize("name", ["typo.tif", "#REF!", "", "1.23E+02", "12-Mar", "old/00123.tif"])
def test_an_unmatched_row_is_a_missing_slide(name, caplog):
    write_table(TABLE.replace("b/00123.tif", name))
    assert get_summary() == INCOMPLETE
    assert "line 3" in export_cases()["P1"]["excluded"] and "line 3" in caplog.text


def test_a_patient_whose_rows_all_lack_slides_has_a_row():
    write_table(TABLE + "gone.tif,P3\n")
    assert get_summary() == COMPLETE | {"P3": (None, 1)}


@pytest.mark.parametrize(
    ("targets", "selection"),
    [
        ("s", Selection(names=("clean*", "other*"))),
        ("s", Selection(limit=2)),
        ("s/a", None),
        (["s/a/clean.tif", "s/a/other.tif"], None),
        (["s/a", "s/a/clean.tif"], None),
    ],
)
def test_a_narrower_export_counts_the_slides_that_it_leaves_out(targets, selection):
    assert get_summary(targets, selection=selection) == INCOMPLETE
    assert "00123.tif" in export_cases(targets, selection=selection)["P1"]["excluded"]


@pytest.mark.parametrize("targets", [["s/a", "s/b"], ["s/b/00123.tif", "s/a"], ["s/b", "s"]])
def test_targets_that_cover_a_patient_together_are_complete(targets):
    assert get_summary(targets) == COMPLETE


def test_a_selection_of_whole_patients_is_complete():
    assert get_summary(selection=Selection(metadata={"Patient ID": "p2"})) == {"P2": ("no necrosis", 0)}


@pytest.mark.parametrize("state", ["dangling link", "link to an empty directory", "unreadable"])
@pytest.mark.parametrize("has_rows", [True, False])
def test_an_unreachable_directory_hides_no_slide(state, has_rows, monkeypatch):
    if not has_rows:
        write_table(TABLE.replace("b/00123.tif,P1\n", ""))
    if state == "unreadable":  # chmod has no effect on root
        access = os.access
        monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "b" and access(path, mode))
    else:
        shutil.rmtree("s/b")
        Path("s/b").symlink_to("../mount")
        if state != "dangling link":
            Path("mount").mkdir()
    assert get_summary() == (INCOMPLETE if has_rows else {"P1": (None, 1), "P2": (None, 1)})


def test_a_dangling_link_to_a_document_hides_nothing():
    Path("s/notes.txt").symlink_to("gone.txt")
    assert get_summary() == COMPLETE


def test_a_dangling_link_to_a_slide_is_excluded_once():
    Path("s/b/00123.tif").unlink()
    Path("s/b/00123.tif").symlink_to("gone.tif")
    assert get_summary() == INCOMPLETE


def test_an_unreadable_table_may_hide_a_slide_of_any_patient():
    write_table("slide,patient\n00123.tif,P1,extra\n", "s/b")
    write_table(TABLE.replace("b/00123.tif,P1\n", ""))
    assert get_summary() == {"P1": (None, 1), "P2": (None, 1)}


def test_rows_that_disagree_count_for_both_patients():
    write_table(TABLE + "b/00123.tif,P3\n")
    assert get_summary() == INCOMPLETE | {"P3": (None, 1)}


def test_a_nearer_table_without_the_patient_hides_no_slide():
    write_table("slide,site\n00123.tif,Oslo\n", "s/b")
    assert get_summary() == INCOMPLETE


@pytest.mark.parametrize(
    "value", ["#N/A", "#DIV/0!", "#NV", "Err:502", "NA", "n/a", "nan", "-", "?", "1.23E+10"]
)
def test_a_placeholder_is_no_patient(value):
    write_table(TABLE.replace("P1", value))
    tables = slidegrade.export("s")
    assert [row["patient"] for row in tables.slides] == [None, "P2", None]
    assert value in tables.slides[0]["notes"]
    (case,) = tables.cases
    assert case["patient"] == "P2" and "2 exported slides have no patient" in case["notes"]


@pytest.mark.parametrize("value", ["#12", "0", "Nan Li", "12E3", "NA-1", "张"])
def test_an_unusual_identifier_is_a_patient(value):
    write_table(TABLE.replace("P1", value))
    assert get_summary()[value] == ("necrosis", 0)


def test_patients_that_are_the_same_number_are_not_negative_apart():
    write_table(TABLE.replace("P1", "7", 1).replace("P1", "007"))
    assert get_summary() == {"7": (None, 1), "007": ("necrosis", 1), "P2": ("no necrosis", 0)}


def test_slides_graded_within_different_classes_are_not_summed():
    for name in ("clean", "other"):
        outline = shapely.box(0, 0, 4 * TILE_PX, 3 * TILE_PX)
        write_features(Path(f"s/a/{name}.geojson"), [build_feature(outline, "Tumor")])
    slidegrade.grade("s/a", "model", within="Tumor")
    assert [row["within"] for row in slidegrade.export("s").slides] == ["Tumor", "Tumor", None]
    mixed, uniform = export_cases().values()
    assert (mixed["label"], mixed.get("necrosis_percent")) == ("necrosis", None)
    assert mixed["within"] == "Tumor; (whole slide)" and "--within" in mixed["reason"]
    assert (uniform["label"], uniform["within"]) == ("no necrosis", "Tumor")


def test_a_string_selects_by_one_pattern():
    slidegrade.clean("s", selection=Selection(names="clean*"))
    assert [row["status"] for row in slidegrade.export("s").slides] == ["not graded", "graded", "graded"]


def test_every_way_to_name_a_slide_reads_the_same_pixel_size():
    write_table("File name,mpp (µm)\nb/00123.tif,0.75\n")
    Path("s/b").rename("share")
    Path("s/b").symlink_to("../share")
    (first,) = slidegrade.grade("s", "model", selection=Selection(names="00123*"))
    assert first.tissue_mm2 == pytest.approx(18 * (TILE_PX * 0.75e-3) ** 2, rel=0.25)
    for target in ("s/b", "s/b/00123.tif"):
        (result,) = slidegrade.grade(target, "model")
        assert (result.status, result.tissue_mm2) == ("skipped", first.tissue_mm2)


def test_a_qupath_project_accounts_for_filtered_and_missing_images():
    Path("q").mkdir()
    harness = QuPathHarness(Path("q").resolve())
    harness.create(
        [SampleSlide(name, draw_mosaic(layout), 1.0) for name, layout in (("a", VIABLE), ("b", NECROTIC))]
    )
    harness.set_metadata("a", "Patient ID", "P1")
    harness.set_metadata("b", "patient", "P1")
    slidegrade.grade(harness.project, "model")
    assert get_summary(harness.project) == {"P1": ("necrosis", 0)}
    assert get_summary(harness.project, selection=Selection(limit=1)) == {"P1": (None, 1)}
    Path("q/b.tif").unlink()
    assert get_summary(harness.project) == {"P1": (None, 1)}
