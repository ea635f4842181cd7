"""Matching of table rows to slides, and the selection filters that use their values."""

import random
from pathlib import Path

import pytest

import slidegrade
from grading.errors import FailedError, UsageError
from integration import targets
from integration.access import Access
from integration.folder import table_index, tree
from integration.formats.slide_table import read_slide_table
from integration.repository import Entry
from integration.server.workers.skip_rules import get_tag_skip_reason
from integration.targets import Selection, connect, get_metadata_value, get_patient, open_targets


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_cohort(table, *names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("slides.csv").write_text(table, encoding="utf-8")


def list_entries(target="."):
    return {entry.name: entry for entry in connect(target, Access()).entries()}


def list_skipped(target="."):
    return [
        name for name, entry in list_entries(target).items() if get_tag_skip_reason(entry, ["do-not-grade"])
    ]


@pytest.mark.parametrize(
    "table",
    [
        "Slide ID,File name,tags\nS1,a.tif,do-not-grade\nS2,b.tif,\n",
        "Slide ID,File name,tags\na,,do-not-grade\nS2,b.tif,\n",
        "slide,Image path,tags\n,x/a.tif,do-not-grade\nb,,\n",
        "Slide ID,File name,tags\nb,a.tif,do-not-grade\nS2,b.tif,\n",
    ],
)
def test_the_column_that_names_the_files_is_used(table):
    create_cohort(table, "x/a.tif", "x/b.tif")
    assert list_skipped() == ["x/a.tif"]
    assert list_skipped("x") == list_skipped("x/a.tif") == ["a.tif"]


def test_columns_that_name_different_slides_are_an_error():
    create_cohort("Slide ID,File name,patient\n1,2.tif,P1\n2,1.tif,P2\n", "1.tif", "2.tif")
    assert all("different slides" in entry.fault for entry in list_entries().values())


@pytest.mark.parametrize(
    ("stem", "cell"),
    [
        ("00123", "123"),
        ("1.10", "1.1"),
        ("12345678901", "1.23E+10"),
        ("123456789012345678", '"1,23457E+17"'),
        ("12E3", "1.20E+04"),
        ("3-12", "12-Mar"),
        ("3-12", "12/03/2027"),
        ("MAR1", "01-Mar"),
        ("2024-01-15", "1/15/2024"),
    ],
)
def test_a_converted_name_keeps_its_slide_out_of_sweeps(stem, cell):
    create_cohort(f"slide,tags\n{cell},do-not-grade\n", f"{stem}.tif", "77.tif", "5-6.tif")
    assert list_skipped() == [f"{stem}.tif"]


def test_number_that_matches_two_slides_is_reported():
    create_cohort("slide,patient\n123,P1\n123,P1\n7,P2\n007,P3\n", "123.tif", "0123.tif", "7.tif", "007.tif")
    entries = list_entries()
    assert "spreadsheet" in entries["0123.tif"].fault
    assert [get_patient(entries[name].metadata) for name in ("7.tif", "007.tif")] == ["P2", "P3"]


@pytest.mark.parametrize("seed", range(30))
def test_every_row_is_assigned_or_reported(seed):
    generator = random.Random(seed)
    stems = [f"{directory}{stem}" for directory in ("", "x/", "y/") for stem in ("a", "7", "007", "3-12")]
    cells = [*stems, "12-Mar", "7.0", "7.00E+00", "/old/a.tif", "/new/a.tif", "#N/A", ""]
    rows = [f"{generator.choice(cells)},{generator.choice(cells)},P{index}" for index in range(6)]
    create_cohort("\n".join(["slide,file,patient", *rows]))
    slides = {stem: [f"{stem}.tif"] for stem in generator.sample(stems, 6)}
    matches = read_slide_table(Path("slides.csv")).match_names(slides, are_paths=True)
    accounted = [*matches.rows.values(), *matches.unmatched, *(row for row, _ in matches.ambiguous)]
    assert {row.line for row in accounted} == set(range(2, 8))
    assert not matches.rows.keys() & matches.errors.keys()


@pytest.mark.parametrize(
    "column", ["MPP", "mpp (µm)", "mpp [um/px]", "mpp_um", "Pixel size (μm)", "microns per pixel", "µm/px"]
)
def test_the_pixel_size_column_may_have_a_unit(column):
    create_cohort(f"slide,{column}\na,0.75\n", "a.tif")
    repository = connect(".", Access())
    assert repository.fingerprint(repository.entry("a.tif")).endswith("@0.75")


@pytest.mark.parametrize("table", ["slide,Pixel size\na,0,75", "name;size\na;0,75", "slide,mpp\né,1"])
def test_a_table_that_may_hide_a_pixel_size_fails_the_slide(table):
    create_cohort("", "a.tif")
    Path("slides.csv").write_text(table, encoding="cp1252")
    repository = connect(".", Access())
    with pytest.raises(FailedError, match="pixel size"):
        repository.fingerprint(repository.entry("a.tif"))


def test_a_table_in_a_world_writable_parent_is_not_read(tmp_path, caplog):
    create_cohort("slide,patient\na,P1\n", "x/a.tif")
    tmp_path.chmod(0o1777)
    assert not list_entries("x")["a.tif"].metadata and "world-writable" in caplog.text
    assert list_entries()["x/a.tif"].metadata == {"patient": "P1"}


@pytest.mark.parametrize("stored", ["patient", "Patient ID", "PATIENT_ID", "Patient no."])
@pytest.mark.parametrize("requested", ["patient", "Patient ID", "patient-id"])
def test_aliases_of_a_key_are_equivalent(stored, requested):
    entry = Entry("1", "x://1", "a.tif", "", {stored: "P1"})
    assert list(Selection(metadata={requested: "p1"}).filter_entries([entry])) == [entry]
    assert get_patient(entry.metadata) == "P1"


def test_an_exact_key_takes_precedence_and_other_units_are_no_alias():
    metadata = {"Patient ID": "P1", "patient": "Smith", "mitoses (per mm2)": "3"}
    assert [get_metadata_value(metadata, key) for key in ("patient", "patient id", "mitoses")] == [
        "Smith",
        "P1",
        None,
    ]
    assert get_metadata_value({"Mitoses (per 10 HPF)": "12"}, "mitoses") == "12"


@pytest.mark.parametrize("metadata", [{"File name": "a.tif"}, {"slide": "A"}, {"Tags": "train"}])
def test_a_filter_can_name_the_slide_and_tags_columns(metadata):
    create_cohort("File name,Tags\na.tif,train\nb.tif,\n", "a.tif", "b.tif")
    assert [entry.name for entry in Selection(metadata=metadata).filter_entries(list_entries().values())] == [
        "a.tif"
    ]


def test_string_and_dict_arguments_are_converted_to_tuples():
    assert Selection("a*", "train", {"id": 7}) == Selection(("a*",), ("train",), (("id", "7"),))
    assert Selection(metadata=("id", "ab")).metadata == (("id", "ab"),)
    assert Access(path_map={"C:": Path("scans")}).path_map == (("C:", "scans"),)
    assert slidegrade.ImportOptions(positive="necrosis").positive == ("necrosis",)


@pytest.mark.parametrize(
    "arguments", [{"metadata": "id=7"}, {"metadata": {"id": [1]}}, {"tags": 1}, {"limit": -1}]
)
def test_a_malformed_selection_is_refused(arguments):
    with pytest.raises(UsageError, match=f"Selection.{next(iter(arguments))}"):
        Selection(**arguments)


def test_file_targets_share_one_listing_and_one_table(monkeypatch):
    names = [f"s{index}.tif" for index in range(20)]
    create_cohort("slide,patient\n" + "".join(f"{name},P1\n" for name in names), *names)
    calls = []
    for module, name in ((tree, "find_slides"), (table_index, "read_slide_table")):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, f=function: calls.append(f.__name__) or f(*args))
    assert len(slidegrade.export(names).slides) == 20
    assert sorted(calls) == ["find_slides", "read_slide_table"]


def test_too_many_targets_are_refused_before_any_is_opened():
    with (
        pytest.raises(UsageError, match="limit of 20,000"),
        open_targets(["x"] * (targets.MAX_TARGETS + 1), Selection(), Access()),
    ):
        pass
