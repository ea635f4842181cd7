"""`grade`, `export` and sweeps share one result for each slide. Jobs run in this process, which is faster."""

import json
import os
import shutil
from pathlib import Path

import pytest

import slidegrade
from integration.access import Access
from integration.qupath.create import NewSlide, create_project
from integration.server.queue.ledger import Ledger
from tests.integration.server.faulty_plugin import read_open_log
from tests.integration.server.inline_workers import inline_workers  # noqa: F401
from tests.integration.server.support import BLANK

pytestmark = pytest.mark.usefixtures("inline_workers")

TWO_REGIONS = "NNTT NNTT TTTT TTNN"
CORRECTED_FRACTION = 0.25


def delete_region(result_directory, kept_index=0):
    path = Path(result_directory, "regions.geojson")
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {"features": [document["features"][kept_index]]}))


def grade_slide(facility, **options):
    (result,) = slidegrade.grade(facility.slides, facility.bundle, **options)
    return Path(result.files)


def grade_into_state_directory(facility):
    """Store the result as sweeps of 0.1.0 did."""
    return grade_slide(facility, out=facility.state / "results")


def export_fractions(facility, **options):
    return [row.get("reviewed_fraction") for row in slidegrade.export(facility.slides, **options).slides]


def list_slide_names(facility):
    with Ledger(facility.state) as ledger:
        return {
            name: sorted(
                ledger.slides.get_entry(row_id).result.slide
                for row_id, _ in ledger.slides.list_slides(name, None, 100, 0)
            )
            for name in ("worklist", "problems")
        }


def set_read_only(directory):
    for path in (*directory.rglob("*"), directory):
        path.chmod(path.stat().st_mode & ~0o222)


@pytest.fixture
def slide(facility):
    facility.configure(target=facility.slides)
    return facility.add_slides("a", layout=TWO_REGIONS)[0]


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_sweep_uses_the_result_and_corrections_of_grade(facility, slide, is_read_only):
    delete_region(directory := grade_slide(facility))
    if is_read_only:
        set_read_only(facility.slides)
    result = facility.run_sweep()["a"]
    assert (result["status"], result["reviewed_fraction"]) == ("skipped", CORRECTED_FRACTION)
    assert result["files"] == str(directory)
    assert not list(facility.state.rglob("regions.geojson"))


def test_export_and_grade_find_a_swept_slide(facility, slide):
    slide.chmod(0o600)
    directory = Path(facility.run_sweep()["a"]["files"])
    assert os.name != "posix" or not any(p.stat().st_mode & 0o077 for p in (directory, *directory.iterdir()))
    delete_region(directory)
    assert export_fractions(facility) == [CORRECTED_FRACTION]
    assert export_fractions(facility, access=Access(out=facility.state / "results")) == [CORRECTED_FRACTION]
    assert [result.status for result in slidegrade.grade(facility.slides, facility.bundle)] == ["skipped"]


def test_a_read_only_share_is_swept_into_the_state_directory(facility, slide):
    set_read_only(facility.slides)
    directory = Path(facility.run_sweep()["a"]["files"])
    assert directory.is_relative_to(facility.state)
    delete_region(directory)
    assert facility.run_sweep()["a"]["reviewed_fraction"] == CORRECTED_FRACTION
    assert export_fractions(facility) == [CORRECTED_FRACTION]
    assert list(facility.slides.iterdir()) == [slide]


@pytest.mark.parametrize("corrected", ["only result", "state", "adjacent"])
def test_results_in_the_state_directory_are_merged_without_inference(facility, slide, corrected):
    slide.chmod(0o600)
    directories = {"state": grade_into_state_directory(facility)}
    if corrected != "only result":
        directories["adjacent"] = grade_slide(facility)
    delete_region(directories.get(corrected, directories["state"]))
    result = facility.run_sweep()["a"]
    assert (result["status"], result["reviewed_fraction"]) == ("skipped", CORRECTED_FRACTION)
    assert export_fractions(facility) == [CORRECTED_FRACTION]
    assert not directories["state"].exists()
    paths = list(Path(result["files"]).iterdir())
    assert not any("edited" in path.name for path in paths)
    assert os.name != "posix" or not any(path.stat().st_mode & 0o077 for path in paths)


def test_two_corrected_results_are_both_kept_until_a_user_moves_one(facility, slide):
    directories = [grade_into_state_directory(facility), grade_slide(facility)]
    for index, directory in enumerate(directories):
        delete_region(directory, index)
    expected_contents = [(directory / "regions.geojson").read_bytes() for directory in directories]
    assert "two results with corrections" in facility.run_sweep(exit_code=1)["a"]["reason"]
    assert [(directory / "regions.geojson").read_bytes() for directory in directories] == expected_contents
    shutil.rmtree(directories[1])
    assert facility.run_sweep()["a"]["reviewed_fraction"] == CORRECTED_FRACTION


def test_a_qupath_project_that_was_graded_by_hand_has_its_report_and_picture(facility, slide):
    project = create_project(facility.directory / "qupath" / "project.qpproj", [NewSlide(slide, (), {})])
    list(slidegrade.grade(project, facility.bundle))
    facility.configure(target=project)
    result = facility.run_sweep()["a"]
    assert (result["status"], result["notes"]) == ("skipped", [])
    with Ledger(facility.state) as ledger:
        directory = ledger.slides.get_entry(1).get_result_directory(facility.state / "results")
    assert {"report.html", "heatmap.png"} <= {path.name for path in directory.iterdir()}


def test_renamed_deleted_and_tagged_slides_leave_the_lists_and_can_return(facility):
    renamed, deleted, _ = facility.add_slides("old", "deleted", "kept")
    facility.add_slides("blank", layout=BLANK)
    facility.configure()
    facility.run_sweep(exit_code=1)
    renamed.rename(facility.slides / "new.tif")
    deleted.rename(facility.directory / deleted.name)
    (facility.slides / "slides.csv").write_text("slide,tags\nblank.tif,do-not-grade\n")
    assert facility.get_sweep_statuses()["new"] == "skipped"
    assert list_slide_names(facility) == {"worklist": ["kept.tif", "new.tif"], "problems": []}

    (facility.slides / "slides.csv").unlink()
    (facility.directory / deleted.name).rename(deleted)
    facility.run_sweep(exit_code=1)
    assert list_slide_names(facility) == {
        "worklist": ["deleted.tif", "kept.tif", "new.tif"],
        "problems": ["blank.tif"],
    }
    assert [name for name, _ in read_open_log(facility.slides)].count("blank.tif") == 1
    with Ledger(facility.state) as ledger:
        assert ledger.queue.list_batches(1)[0].counts["still_refused"] == 1


def test_slides_of_an_unmounted_share_or_outside_the_selection_stay_listed(facility, slide):
    (share := facility.slides / "share").mkdir()
    facility.add_slides("share/remote")
    facility.run_sweep()
    share.rename(facility.directory / "unmounted")
    share.mkdir()
    facility.configure(target=facility.slides, names="other.tif")
    facility.run_sweep()
    assert list_slide_names(facility)["worklist"] == ["a.tif", "share/remote.tif"]
