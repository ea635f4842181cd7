"""Empty selections, pixel sizes by axis, and unrelated files named slides.csv."""

from pathlib import Path

import pytest

import slidegrade
from grading.errors import UsageError
from integration.access import Access
from integration.targets import connect
from slidegrade import Selection
from tests.integration.results.test_patient_rows import (  # noqa: F401
    cohort,
    get_summary,
    graded_directory,
    write_table,
)

COMPLETE = {"P1": ("necrosis", 0), "P2": ("no necrosis", 0)}


@pytest.mark.parametrize("names", [[], (), set(), iter(())])
def test_an_empty_list_of_names_selects_nothing(names):
    with pytest.raises(UsageError, match="no slides that match"):
        slidegrade.clean("s", selection=Selection(names=names))
    assert get_summary() == COMPLETE


@pytest.mark.parametrize(
    ("columns", "values", "expected"),
    [
        ("mpp_x,mpp_y", "1.1,0.9", (1.1, 0.9)),
        ("MPP X (µm),Y pixel size", "0.9,0.9", (0.9, 0.9)),
        ("mpp_x,mpp_y", "0.9,", (0.9, 0.9)),
        ("mpp,mpp_x", "0.9,0.5", (0.9, 0.9)),
    ],
)
def test_the_pixel_size_may_be_given_by_axis(columns, values, expected):
    write_table(f"slide,{columns}\na/clean.tif,{values}\n")
    with (
        connect("s/a/clean.tif", Access()) as repository,
        repository.open(next(repository.entries())) as slide,
    ):
        assert (slide.spacing.x_um, slide.spacing.y_um) == expected


def test_a_change_of_one_axis_outdates_the_result():
    write_table("slide,mpp_x,mpp_y\na/clean.tif,1,1\n")
    slidegrade.grade("s/a/clean.tif", "model")
    write_table("slide,mpp_x,mpp_y\na/clean.tif,1,0.9\n")
    assert slidegrade.export("s/a/clean.tif").slides[0]["status"] == "outdated"


@pytest.mark.parametrize(
    "content", [b"", b"title,speaker\nWelcome,me\n", "slide,note\n1,é\n".encode("cp1252")]
)
def test_an_unrelated_file_above_the_target_affects_no_slide(content):
    Path("slides.csv").write_bytes(content)
    assert get_summary() == COMPLETE
    Path("s/slides.csv").unlink()
    assert {result.status for result in slidegrade.grade("s", "model")} == {"skipped"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_unreadable_table_above_the_target_fails_the_slides_that_it_names(encoding):
    Path("s/slides.csv").write_text("scan,mpp\n123,0.5\n", encoding=encoding)
    assert [result.status for result in slidegrade.grade("s/b", "model")] == ["failed"]
    assert {result.status for result in slidegrade.grade("s/a", "model")} == {"skipped"}
