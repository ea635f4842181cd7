import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

import slidegrade
from integration.cli import main
from integration.qupath.create import NewSlide, create_project
from tests.bundles import write_bundle, write_mosaic
from tests.integration.server.faulty_plugin import read_open_log
from tests.integration.server.support import BLANK, NECROTIC, VIABLE


def list_opened_slides(facility):
    return [name.removesuffix(".tif") for name, _ in read_open_log(facility.slides)]


def run_clean(*arguments):
    assert CliRunner().invoke(main, ["clean", *map(str, arguments)]).exit_code == 0


def test_only_new_and_changed_slides_are_read_and_every_slide_is_reported(facility):
    facility.add_slides("same", "changed", "tagged")
    facility.add_slides("blank", "rescanned", layout=BLANK)
    (facility.slides / "slides.csv").write_text("slide,tags\ntagged.tif,Do not grade\n")
    facility.configure()
    first_results = facility.run_sweep(exit_code=1)
    assert [first_results[name]["status"] for name in ("same", "blank", "tagged")] == [
        "graded",
        "refused",
        "skipped",
    ]
    assert (first_results["same"]["label"], first_results["tagged"]["label"]) == ("necrosis", None)
    assert len({pid for _, pid in read_open_log(facility.slides)}) == 1

    facility.add_slides("changed", "rescanned", "new", layout=VIABLE)
    second_results = facility.run_sweep(exit_code=1)
    assert list_opened_slides(facility)[4:] == ["changed", "new", "rescanned"]
    assert second_results["same"] == first_results["same"] | {"status": "skipped"}
    assert (second_results["blank"]["status"], second_results["changed"]["label"]) == (
        "refused",
        "no necrosis",
    )

    facility.run_sweep(exit_code=1)
    assert len(list_opened_slides(facility)) == 7


def test_new_weights_replace_results_only_with_regrade(facility):
    facility.add_slides("a")
    facility.configure()
    old_checksum = facility.run_sweep()["a"]["checksum"]
    new_bundle = write_bundle(facility.directory / "newer", sharpness=500)
    facility.configure(model=new_bundle.folder)
    assert facility.run_sweep()["a"]["checksum"] == old_checksum
    facility.configure(model=new_bundle.folder, regrade=True)
    assert facility.run_sweep()["a"]["checksum"] == new_bundle.checksum


def test_in_qupath_an_overwritten_result_is_restored_and_a_cleaned_one_is_not(facility):
    names = ("saved_over", "cleaned", "cleaned_with_out")
    slides = [NewSlide(path, (), {}) for path in facility.add_slides(*names)]
    project = create_project(facility.directory / "qupath" / "project.qpproj", slides)
    original_project = project.read_bytes()
    facility.configure(target=project)
    assert set(facility.get_sweep_statuses().values()) == {"graded"}

    run_clean(project, "--name", "cleaned.tif")
    run_clean(project, "--name", "cleaned_with_out.tif", "--out", facility.state / "results")
    project.write_bytes(original_project)
    (project.parent / "data" / "1" / "data.qpdata").unlink()
    for _ in range(2):
        results = facility.run_sweep()
        assert [results[name]["label"] for name in names] == ["necrosis", None, None]
        assert "without inference" in results["saved_over"]["notes"][0]
        assert "a person removed" in results["cleaned"]["reason"]


def test_in_a_directory_a_lost_result_is_restored_and_a_cleaned_one_is_not(facility):
    facility.add_slides("lost", "cleaned")
    facility.configure(target=facility.slides)
    shutil.rmtree(facility.run_sweep()["lost"]["files"])
    run_clean(facility.slides / "cleaned.tif")
    assert facility.get_sweep_statuses() == {"lost": "graded", "cleaned": "skipped"}


def test_a_transient_error_is_retried_and_a_slide_that_crashes_its_worker_is_set_aside(facility):
    facility.add_slides("crash", "flaky", "good")
    facility.configure()
    results = facility.run_sweep(exit_code=1)
    assert [results[name]["status"] for name in ("crash", "flaky", "good")] == ["failed", "graded", "graded"]
    assert "Set aside: its worker crashed (exit status 70)" in results["crash"]["reason"]
    assert facility.run_sweep(exit_code=1)["crash"]["reason"] == results["crash"]["reason"]
    assert list_opened_slides(facility).count("crash") == 2


def test_a_slide_that_hangs_is_stopped_at_the_time_limit(facility, monkeypatch):
    monkeypatch.setattr("integration.server.workers.pool._STOP_TIMEOUT_S", 0.1)
    facility.add_slides("blocked")
    facility.configure({"time_limit_min": 0.005})
    assert "time limit" in facility.run_sweep(exit_code=1)["blocked"]["reason"]
    (facility.slides / "unblock").touch()
    facility.configure()
    assert facility.get_sweep_statuses(exit_code=1) == {"blocked": "failed"}
    assert facility.get_sweep_statuses("--retry") == {"blocked": "graded"}


def test_a_sweep_pauses_when_most_slides_fail_and_stays_paused(facility):
    for path in facility.add_slides("a", "b", "c", "d", "e"):
        path.write_bytes(path.read_bytes()[:3000])
    facility.add_slides("f")
    facility.configure(pause_after=3)
    results = facility.run_sweep(exit_code=1)
    assert list_opened_slides(facility) == ["a", "b", "c"]
    assert "3 of its last 3 slides" in results["f"]["reason"]
    assert "--resume" in facility.run_command("sweep").stderr
    assert len(list_opened_slides(facility)) == 3
    facility.configure(pause_after=3, pause_above=1)
    assert facility.get_sweep_statuses("--resume", exit_code=1)["f"] == "graded"


def test_slides_that_failed_before_do_not_pause_a_sweep_again(facility):
    for path in facility.add_slides("a", "b", "c"):
        path.write_bytes(path.read_bytes()[:3000])
    facility.configure({"attempts": 1})
    facility.run_sweep(exit_code=1)
    facility.configure({"attempts": 1}, pause_after=2)
    assert "Paused" not in facility.run_command("sweep").output
    assert len(list_opened_slides(facility)) == 6


def test_nothing_runs_outside_the_hours(facility):
    facility.add_slides("a")
    hour = datetime.now(UTC).hour
    facility.configure(hours=f"{(hour + 3) % 24}-{(hour + 4) % 24}", time_zone="UTC")
    assert facility.get_sweep_statuses() == {}
    assert facility.get_sweep_statuses("--ignore-hours") == {"a": "graded"}


def test_a_dry_run_estimates_and_writes_nothing(facility):
    facility.add_slides("a", "b", "c", "d", "other")
    facility.configure(target=facility.slides, names="?.tif")
    expected_paths = set(facility.directory.rglob("*"))
    estimate = json.loads(facility.run_command("sweep", "--dry-run", "--json").stdout)
    assert (estimate["slides"], estimate["to_grade"], estimate["timed_slides"]) == (4, 4, 3)
    assert estimate["hours"] > 0 < estimate["storage_mb"]
    assert set(facility.directory.rglob("*")) == expected_paths


def test_no_job_starts_below_min_free_mb(facility):
    facility.add_slides("a")
    facility.configure({"min_free_mb": 10**12})
    invocation = facility.run_command("sweep")
    assert (invocation.exit_code, list_opened_slides(facility)) == (1, [])
    assert "waits for space" in invocation.stderr
    facility.configure()
    assert facility.get_sweep_statuses() == {"a": "graded"}


def test_an_invalid_target_does_not_stop_the_other_sweeps(facility):
    facility.add_slides("a")
    facility.configure(target=facility.directory / "unmounted")
    second_section = f"[[sweep]]\nname = 'second'\ntarget = 'slides'\nmodel = '{facility.bundle}'"
    facility.path.write_text(facility.path.read_text() + second_section)
    assert facility.get_sweep_statuses(exit_code=2) == {"a": "graded"}


def test_purge_removes_only_results_of_deleted_slides(facility):
    paths = facility.add_slides("gone", "edited", "here")
    facility.configure(target=facility.slides)
    sweep_results, results_directory = facility.run_sweep(), facility.slides / "slidegrade-results" / "test"
    regions_path = next(results_directory.glob("edited*/regions.geojson"))
    content = json.loads(regions_path.read_text())
    content["features"][0]["properties"]["name"] = "checked"
    regions_path.write_text(json.dumps(content))
    for path in paths:
        path.rename(facility.directory / path.name)
    assert "not mounted" in facility.run_command("purge").stderr
    (facility.directory / "here.tif").rename(paths[2])
    assert "Would remove 2" in facility.run_command("purge", "--dry-run").stdout
    assert len(list(results_directory.iterdir())) == 3
    assert "Removed 2" in facility.run_command("purge").stdout
    assert {str(path) for path in results_directory.iterdir()} == {
        sweep_results["here"]["files"],
        sweep_results["edited"]["files"],
    }
    assert "checked" in regions_path.read_text()


@pytest.mark.parametrize(("command", "exit_code", "text"), [("sweep", 0, ""), ("serve", 2, '"server" extra')])
def test_only_serving_needs_the_web_libraries(facility, command, exit_code, text):
    facility.configure()
    code = (
        "import sys; sys.modules.update(fastapi=None, prometheus_client=None, uvicorn=None); "
        "from integration.cli import main; main()"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, command, "--config", facility.path], capture_output=True, text=True
    )
    assert (process.returncode, text in process.stderr) == (exit_code, True)


def test_output_shows_the_reviewed_label_and_the_prediction(facility):
    facility.add_slides("a")
    facility.configure(target=facility.slides)
    facility.run_sweep()
    (facility.slides / "slides.csv").write_text("slide,review\na.tif,no necrosis\n")
    assert "a.tif: reviewed as no necrosis (predicted necrosis)" in facility.run_command("sweep").stdout


def test_unreadable_annotations_do_not_restore_a_removed_result(facility):
    facility.add_slides("a")
    facility.configure(target=facility.slides)
    facility.run_sweep()
    run_clean(facility.slides, "--out", facility.state / "results")
    (facility.slides / "a.geojson").write_text('{"type": "FeatureColl')
    assert "a person removed" in facility.run_sweep()["a"]["reason"]


def test_a_verdict_that_could_not_be_read_is_read_again_though_nothing_changed(facility):
    facility.add_slides("a")
    facility.configure()
    facility.run_sweep()
    (facility.slides / "slides.csv").write_text("slide,review\na.tif,no necrosis\n")
    (facility.slides / "unreadable").touch()
    assert facility.run_sweep()["a"]["reviewed_label"] is None
    (facility.slides / "unreadable").unlink()
    assert facility.run_sweep()["a"]["reviewed_label"] == "no necrosis"


def test_a_slide_that_changes_just_after_its_result_is_not_reported_with_that_result(facility):
    facility.add_slides("a", "b")
    for name, layout in (("a", VIABLE), ("b", BLANK)):
        write_mosaic(facility.directory / f"{name}.tif", layout).rename(facility.slides / f"{name}.next")
    facility.configure()
    results = facility.run_sweep(exit_code=1)
    assert (results["a"]["label"], results["b"]["status"]) == ("no necrosis", "refused")
    facility.add_slides("b")
    assert facility.get_sweep_statuses() == {"a": "skipped", "b": "graded"}


def test_a_new_slide_in_a_rebuilt_project_is_not_treated_as_removed(facility):
    project = facility.directory / "qupath" / "project.qpproj"
    facility.configure(target=project)
    for name, layout in (("old", NECROTIC), ("new", VIABLE)):
        create_project(project, [NewSlide(facility.add_slides(name, layout=layout)[0], (), {})])
        assert facility.get_sweep_statuses() == {name: "graded"}
        shutil.rmtree(project.parent)


def test_withdrawing_a_result_does_not_requeue_the_refused_slide(facility):
    facility.add_slides("a")
    facility.configure()
    facility.run_sweep()
    facility.add_slides("a", layout=BLANK)
    assert "withdrawn" in facility.run_sweep(exit_code=1)["a"]["notes"][0]
    expected_opens = list_opened_slides(facility)
    assert (facility.get_sweep_statuses(exit_code=1), list_opened_slides(facility)) == (
        {"a": "refused"},
        expected_opens,
    )


def test_a_result_that_grade_withdrew_is_not_treated_as_removed(facility):
    facility.add_slides("a")
    facility.configure(target=facility.slides)
    facility.run_sweep()
    facility.add_slides("a", layout=BLANK)
    (refused,) = slidegrade.grade(facility.slides, facility.bundle, out=facility.state / "results")
    assert "withdrawn" in refused.notes[0]
    facility.add_slides("a")
    assert facility.get_sweep_statuses() == {"a": "graded"}


def test_a_slide_is_skipped_while_its_tags_are_unreadable(facility):
    facility.add_slides("a", "b")
    (facility.slides / "slides.csv").write_text("slide,tags\na.tif,do-not-grade\na.tif,urgent\n")
    facility.configure()
    assert "tags cannot be read" in facility.run_sweep()["a"]["reason"]
    assert list_opened_slides(facility) == ["b"]
    (facility.slides / "slides.csv").write_text("slide,tags\na.tif,urgent\n")
    assert facility.get_sweep_statuses() == {"a": "graded", "b": "skipped"}


def test_lost_files_of_an_unchanged_slide_are_written_again(facility):
    facility.add_slides("a")
    facility.configure()
    result = Path(facility.run_sweep()["a"]["files"], "result.json")
    result.unlink()
    assert facility.run_sweep()["a"]["label"] == "necrosis"
    assert (result.exists(), list_opened_slides(facility)) == (True, ["a"])
