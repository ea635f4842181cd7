import json
from pathlib import Path

import pytest

from grading.errors import RefusedError
from integration.harness import Edit
from integration.qupath.repository import QuPathRepository
from tests.integration.folder.harness import read_tree
from tests.integration.jobs.slide_fixture import LARGE, MIDDLE, SMALL, build_tile_box
from tests.integration.qupath.support import get_data_path


def test_a_result_says_what_it_is_and_where_it_came_from(any_slide):
    result = any_slide.grade()
    assert (result.status, result.label, result.tiles, result.regions) == ("graded", "necrosis", 30, 3)
    assert result.positive_fraction == pytest.approx(9 / 30)
    assert result.necrosis_percent == pytest.approx(100 * 9 / 27, abs=0.001)
    assert (result.reviewed_label, result.reviewed_fraction) == (None, None)
    assert any_slide.get_predicted_tile_counts() == [2, 3, 4]
    snapshot = any_slide.read()
    assert snapshot.tags == ("slidegrade test predicted: necrosis",)
    assert snapshot.metadata["slidegrade.test.label"] == "necrosis"
    assert snapshot.records["test"].origin.checksum == any_slide.model.bundle.checksum
    directory = Path(result.files)
    assert {"result.json", "regions.geojson", "heatmap.png", "report.html", "tiles.csv"} <= {
        path.name for path in directory.iterdir()
    }
    assert len(json.loads((directory / "regions.geojson").read_bytes())["features"]) == 3
    header, *rows = (directory / "tiles.csv").read_text().splitlines()
    assert header.startswith("x,y,width,height,probability,positive,Necrosis,Tumor,Stroma")
    assert (len(rows), sum(int(row.split(",")[5]) for row in rows)) == (30, 9)


def test_a_second_run_reports_again_and_changes_nothing(any_slide):
    first, before, files = any_slide.grade(), any_slide.read(), read_tree(any_slide.directory)
    second = any_slide.grade()
    assert second.as_dict() == first.as_dict() | {"status": "skipped"}
    assert (any_slide.inference_count, any_slide.read(), read_tree(any_slide.directory)) == (1, before, files)


def test_a_dry_run_writes_nothing(any_slide):
    before = read_tree(any_slide.directory), any_slide.read()
    assert any_slide.grade(dry_run=True).label == "necrosis"
    assert (read_tree(any_slide.directory), any_slide.read()) == before


def test_files_only_leaves_the_repository_alone(qupath_slide):
    before = qupath_slide.read()
    assert Path(qupath_slide.grade(files_only=True).files, "regions.geojson").is_file()
    assert qupath_slide.read() == before
    assert (qupath_slide.grade().status, qupath_slide.inference_count) == ("graded", 1)


def test_new_settings_replace_the_result_and_other_models_stay(any_slide):
    any_slide.use_model("other")
    any_slide.grade()
    any_slide.use_model()
    any_slide.grade()
    any_slide.use_model(cleanup={"min_region_mm2": 0.04})
    assert any_slide.grade().status == "graded"
    assert any_slide.get_predicted_tile_counts() == [2, 3, 3, 4, 4]
    any_slide.clean()
    assert any_slide.get_predicted_tile_counts() == [2, 3, 4] and set(any_slide.read().records) == {"other"}


def test_a_sweep_keeps_results_of_earlier_weights(any_slide):
    old = any_slide.grade().checksum
    any_slide.use_model(sharpness=700)
    kept = any_slide.grade(regrade=False)
    assert (kept.status, kept.checksum, any_slide.inference_count) == ("skipped", old, 1)
    assert any_slide.grade().checksum != old


def test_a_deleted_region_stays_deleted(any_slide):
    any_slide.grade()
    any_slide.delete(MIDDLE)
    for options in ({}, {"force": True}, {"force": True}):
        assert any_slide.grade(**options).reviewed_fraction == pytest.approx(6 / 30)
        assert any_slide.get_predicted_tile_counts() == [2, 4]


def test_an_edited_prediction_outlives_force_and_clean(any_slide):
    any_slide.draw(build_tile_box(3, 1, 5, 2), "Tumor")
    any_slide.grade()
    any_slide.edit(LARGE, Edit(geometry=build_tile_box(1, 1, 2, 3)))
    any_slide.grade(force=True)
    assert any_slide.get_predicted_tile_counts() == [2, 3]
    any_slide.clean()
    snapshot = any_slide.read()
    assert {a.geometry.bounds for a in snapshot.annotations} == {
        build_tile_box(3, 1, 5, 2).bounds,
        build_tile_box(1, 1, 2, 3).bounds,
    }
    assert not snapshot.records and not snapshot.tags and not snapshot.metadata


def test_within_follows_the_outlines(any_slide):
    any_slide.draw(build_tile_box(1, 1, 5, 4), "Tumor")
    assert any_slide.grade(within="tumor ").positive_fraction == pytest.approx(4 / 12, abs=1e-6)
    assert any_slide.grade(within="Tumor").status == "skipped"
    any_slide.draw(build_tile_box(5, 1, 7, 4), "Tumor")
    assert any_slide.grade(within="Tumor").positive_fraction == pytest.approx(7 / 18, abs=1e-6)


def test_a_mistyped_class_is_refused_and_withdraws_nothing(any_slide):
    any_slide.draw(build_tile_box(1, 1, 5, 4), "Tumor")
    any_slide.grade()
    result = any_slide.grade(within="Tumour")
    assert result.status == "refused" and "Found: Tumor" in result.reason
    assert any_slide.get_predicted_tile_counts() == [2, 3, 4]


def test_a_result_that_qupath_saved_over_is_restored_without_inference(qupath_slide):
    any_slide = qupath_slide
    any_slide.draw(SMALL, "Stroma")
    unsaved_files = {
        path: path.read_bytes()
        for path in (any_slide.harness.project, get_data_path(any_slide.harness.project, 1))
    }
    any_slide.grade()
    for path, content in unsaved_files.items():
        path.write_bytes(content)
    result = any_slide.grade()
    assert (result.status, result.reviewed_fraction, any_slide.inference_count) == ("graded", None, 1)
    assert any_slide.get_predicted_tile_counts() == [2, 3, 4]

    any_slide.harness.project.write_bytes(
        unsaved_files[any_slide.harness.project]
    )  # QuPath does this when it quits
    assert any_slide.grade().status == "skipped"
    assert any_slide.read().metadata["slidegrade.test.label"] == "necrosis"


def test_tiles_can_be_added_later_without_inference(qupath_slide):
    qupath_slide.grade()
    assert qupath_slide.grade(tiles=True).status == "graded"
    assert b"PathTileObject" in get_data_path(qupath_slide.harness.project, 1).read_bytes()
    assert (qupath_slide.grade(tiles=True).status, qupath_slide.inference_count) == ("skipped", 1)


class SimulatedKill(BaseException):
    pass


def test_a_kill_before_any_file_is_replaced_ends_in_one_result(qupath_slide, monkeypatch):
    any_slide, replace = qupath_slide, Path.replace
    any_slide.draw(SMALL, "Stroma")
    any_slide.grade()
    for step in range(100):
        any_slide.use_model(sharpness=700 + step)
        remaining_steps = iter(range(step))

        def kill_process(path, target, remaining_steps=remaining_steps):
            if next(remaining_steps, None) is None:
                raise SimulatedKill
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", kill_process)
            try:
                any_slide.grade()
                break
            except SimulatedKill:
                pass
        result, snapshot = any_slide.grade(), any_slide.read()
        assert result.reviewed_fraction is None and any_slide.get_predicted_tile_counts() == [2, 3, 4]
        assert snapshot.metadata["slidegrade.test.checksum"] == any_slide.model.bundle.checksum[:16]
        assert len(snapshot.annotations) == 4
        stored = json.loads(Path(result.files, "result.json").read_bytes())
        assert stored["record"]["run"] == snapshot.records["test"].run
    assert 6 < step < 99


def test_a_kill_during_a_withdrawal_keeps_deletions_and_a_trace(qupath_slide, monkeypatch):
    any_slide = qupath_slide
    directory = Path(any_slide.grade().files)
    any_slide.delete(MIDDLE)
    update = QuPathRepository.update

    def refuse_slide(*arguments):
        raise RefusedError("unfit")

    def kill_process(*arguments):
        update(*arguments)
        raise SimulatedKill

    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr("integration.jobs.inference.open_tiles", refuse_slide)
        patch.setattr(QuPathRepository, "update", kill_process)
        any_slide.use_model(sharpness=700)
        any_slide.grade()
    assert not any_slide.read().records and [path.name for path in directory.iterdir()] == ["withdrawn.json"]
    any_slide.grade()
    assert any_slide.get_predicted_tile_counts() == [2, 4] and not (directory / "withdrawn.json").exists()
