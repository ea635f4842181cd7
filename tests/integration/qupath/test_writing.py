import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from grading.errors import FailedError
from integration.qupath import concurrent_files
from integration.qupath.data_file import TILE, index_data_file
from integration.qupath.entry_directory import BACKUP_FILE
from integration.qupath.rewrite import DataFileDraft, DataFileEdit, apply_edit
from integration.repository import Change
from tests.integration.qupath.cells import build_data_with_cells
from tests.integration.qupath.support import (
    FIXTURES,
    SHAPES,
    VERSIONS,
    build_record,
    clean_result,
    copy_project,
    edit_entry,
    generate_four_tiles,
    get_data_path,
    list_objects,
    list_predictions,
    open_project,
    read_snapshot,
    read_tree,
    write_result,
)


@pytest.mark.parametrize("version", VERSIONS)
def test_clean_restores_every_file_of_the_project(tmp_path, version):
    project = copy_project(tmp_path, version)
    before = read_tree(tmp_path)
    with open_project(project) as repository:
        ids = [entry.id for entry in repository.entries()]
        for entry_id in ids:
            user_annotations = read_snapshot(repository, entry_id).annotations
            write_result(repository, entry_id, tiles=generate_four_tiles)
            write_result(repository, entry_id, model="other")
            write_result(repository, entry_id, run="r2", tiles=generate_four_tiles)
            snapshot = read_snapshot(open_project(project), entry_id)
            assert snapshot.annotations[: len(user_annotations)] == user_annotations
            assert {a.mark.region: a.geometry for a in list_predictions(snapshot)} == SHAPES
            assert snapshot.records == {"m": build_record("m", "r2"), "other": build_record("other")}
        for model in ("other", "m"):
            for entry_id in ids:
                clean_result(repository, entry_id, model)
    assert read_tree(tmp_path) == before


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path)


def load_json(path):
    return json.loads(path.read_bytes())


def count_tiles(project, entry_id):
    return sum(kind == TILE for kind, *_ in list_objects(get_data_path(project, entry_id).read_bytes()))


def test_write_changes_only_result_keys_tag_class_and_counts(project):
    classes, summary = project.parent / "classifiers/classes.json", project.parent / "data/2/summary.json"
    expected, old_classes, counts = load_json(project), load_json(classes)["pathClasses"], load_json(summary)
    original = get_data_path(project, 2).read_bytes()
    write_result(open_project(project), 2, tiles=generate_four_tiles)

    expected["images"][1]["metadata"] |= {"slidegrade.m.label": "necrosis", "slidegrade.m.checksum": "0123"}
    expected["images"][1]["tags"].append("slidegrade m necrosis")
    assert load_json(project) == expected
    *kept, added_class = load_json(classes)["pathClasses"]
    assert kept == old_classes and (added_class["name"], added_class["color"] & 0xFFFFFF) == (
        "Necrosis (predicted)",
        0x141E28,
    )
    counts["hierarchy"]["nObjects"] += 7
    counts["hierarchy"]["objectTypeCounts"] |= {"Annotations": 6, "Tiles": 7}
    counts["hierarchy"]["annotationClassificationCounts"]["Necrosis (predicted)"] = 3
    counts["hierarchy"]["detectionClassificationCounts"]["Unclassified"] = 7
    assert load_json(summary) == counts
    assert get_data_path(project, 2).with_name(BACKUP_FILE).read_bytes() == original


def test_tiles_stay_with_their_run_and_are_written_once(project):
    repository = open_project(project)
    counts = []
    for run, tiles in [("r1", generate_four_tiles), ("r1", generate_four_tiles), ("r1", None), ("r2", None)]:
        write_result(repository, 2, run=run, tiles=tiles)
        counts.append(count_tiles(project, 2))
    assert counts == [7, 7, 7, 3]  # three are the user's


def test_restoring_lost_metadata_does_not_touch_the_data_file(project):
    original_project = project.read_bytes()
    repository = open_project(project)
    write_result(repository, 1)
    project.write_bytes(original_project)  # QuPath quits
    before = concurrent_files.get_file_signature(get_data_path(project, 1))
    assert "slidegrade.m.label" not in read_snapshot(repository, 1).metadata
    repository.update(
        repository.entry("1"), lambda _: Change("m", build_record(), metadata={"slidegrade.m.label": "x"})
    )
    assert repository.entry("1").metadata["slidegrade.m.label"] == "x"
    assert concurrent_files.get_file_signature(get_data_path(project, 1)) == before


def test_overwrite_by_qupath_leaves_neither_record_nor_regions(project):
    original_data = get_data_path(project, 1).read_bytes()
    repository = open_project(project)
    write_result(repository, 1)
    assert read_snapshot(repository, 1).records
    get_data_path(project, 1).write_bytes(original_data)
    snapshot = read_snapshot(repository, 1)
    assert not snapshot.records and not list_predictions(snapshot) and snapshot.untidy == {"m"}
    clean_result(repository, 1)
    assert not read_snapshot(repository, 1).untidy and not list(
        get_data_path(project, 1).parent.glob("*slidegrade*")
    )


def test_only_unedited_predictions_can_be_removed(project):
    repository, original = open_project(project), get_data_path(project, 2).read_bytes()
    repository.update(
        repository.entry("2"), lambda s: Change("m", None, remove=tuple(a.id for a in s.annotations))
    )
    assert get_data_path(project, 2).read_bytes() == original


def test_concurrent_save_by_qupath_takes_precedence(project, monkeypatch):
    saved_by_qupath = get_data_path(project, 2).read_bytes()

    def save_then_draft(*arguments):
        get_data_path(project, 1).write_bytes(saved_by_qupath)
        return DataFileDraft(*arguments)

    monkeypatch.setattr("integration.qupath.entry_directory.DataFileDraft", save_then_draft)
    with pytest.raises(FailedError, match="saved by another program"):
        write_result(open_project(project), 1)
    assert get_data_path(project, 1).read_bytes() == saved_by_qupath
    assert "slidegrade" not in project.read_text(encoding="utf-8")


def test_metadata_saved_concurrently_by_qupath_is_kept(project):
    def decide(_):
        edit_entry(project, 1, lambda entry: entry["metadata"].update(patient="P1"))
        return Change("m", build_record(), metadata={"slidegrade.m.label": "x"})

    repository = open_project(project)
    repository.update(repository.entry("1"), decide)
    assert repository.entry("1").metadata == {
        "diagnosis": "tumor",
        "patient": "P1",
        "slidegrade.m.label": "x",
    }


@pytest.mark.parametrize("main_file", ["whole", "half", "absent"])
def test_nothing_is_written_while_qupath_is_saving(project, main_file):
    data = get_data_path(project, 1)
    content = data.read_bytes()
    data.rename(data.with_name("data.qpdata.bkp"))
    if main_file != "absent":
        data.write_bytes(content if main_file == "whole" else content[:3000])
    before = read_tree(project.parent)
    repository = open_project(project)
    with pytest.raises(FailedError, match="QuPath is saving"):
        repository.check_writable(repository.entry("1"))
    with pytest.raises(FailedError, match="QuPath is saving"):
        write_result(repository, 1)
    assert read_tree(project.parent) == before


DAMAGE = {
    "is cut short": lambda data: data[:4000],
    "is not a Java object stream": lambda _: b"<html>",
    "has data version 2": lambda data: data.replace(b"file version 3", b"file version 2"),
    "has data version 4": lambda data: data.replace(b"file version 3", b"file version 4"),
    "byte for byte": lambda data: data + b"\0",
    "as QuPath writes it": lambda data: data.replace(b"\x77\x15", b"\x7a\0\0\0\x15", 1),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_irreproducible_file_is_unchanged_and_the_error_names_the_geojson(project, cause):
    data = get_data_path(project, 1)
    data.write_bytes(DAMAGE[cause](data.read_bytes()))
    before = read_tree(project.parent)
    snapshot = read_snapshot(open_project(project), 1)
    assert len(snapshot.annotations) == 11 or cause in snapshot.faults[0]
    with pytest.raises(FailedError, match=rf"{cause}.*regions\.geojson"):
        write_result(open_project(project), 1)
    assert read_tree(project.parent) == before


def test_an_unknown_roi_is_reported_and_kept(project):
    data = get_data_path(project, 1)
    data.write_bytes(original := data.read_bytes().replace(b"EllipseROI", b"AWTAreaROI"))
    repository = open_project(project)
    snapshot = read_snapshot(repository, 1)
    assert len(snapshot.annotations) == 10 and "AWTAreaROI" in snapshot.faults[0]
    write_result(repository, 1)
    clean_result(repository, 1)
    assert data.read_bytes() == original


def test_a_file_past_the_size_limit_is_not_read(project, monkeypatch):
    monkeypatch.setattr("integration.qupath.entry_directory.MAX_DATA_BYTES", 1000)
    with pytest.raises(FailedError, match="exceeds the limit of 1,000"):
        read_snapshot(open_project(project), 1)


@pytest.mark.parametrize("version", ["v0.5.1", "v0.7.0"])
def test_annotations_that_qupath_moved_under_a_removed_object_stay(version):
    file = index_data_file((FIXTURES / version / "roundtrip/3-hierarchy-resolved.qpdata").read_bytes())
    before = list_objects(file.stream.data)
    marked_indices = [index for index, item in enumerate(before, 1) if "created_by" in item[3]]
    assert sum(parent in marked_indices for parent in file.objects.parents) >= 8
    after = list_objects(apply_edit(file, DataFileEdit(marked_indices)).stream.data)
    assert after == [item for item in before if "created_by" not in item[3]] and len(after) == 13


def test_writers_in_parallel_lose_nothing(project):
    jobs = [(entry_id, model) for entry_id in (1, 2, 5) for model in ("a", "b", "c")]
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda job: write_result(open_project(project), *job), jobs))
    for entry_id, model in jobs:
        snapshot = read_snapshot(open_project(project), entry_id)
        assert (
            len(list_predictions(snapshot, model)) == 3 and f"slidegrade.{model}.label" in snapshot.metadata
        )


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize("entry_id", [2, 5])
@pytest.mark.parametrize("renames", range(5))
def test_next_run_recovers_from_a_kill_before_any_rename(project, monkeypatch, entry_id, renames):
    before, replace, renamed_paths = read_tree(project.parent), Path.replace, []

    def replace_or_raise(source, target):
        if len(renamed_paths) == renames:
            monkeypatch.setattr(Path, "unlink", lambda *_, **__: None)  # a killed process cleans nothing up
            raise SimulatedKill
        renamed_paths.append(target)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_raise)
    with pytest.raises(SimulatedKill):
        write_result(open_project(project), entry_id)
    monkeypatch.undo()
    snapshot = read_snapshot(open_project(project), entry_id)
    assert not snapshot.faults and len(list_predictions(snapshot)) == 3 * len(snapshot.records)
    write_result(open_project(project), entry_id, run="r2")
    assert [a.mark.run for a in list_predictions(read_snapshot(open_project(project), entry_id))] == [
        "r2"
    ] * 3
    clean_result(open_project(project), entry_id)
    assert {path: content for path, content in read_tree(project.parent).items() if content} == {
        path: content for path, content in before.items() if content
    }


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_files_keep_their_mode_and_a_new_directory_inherits_its_mode(project):
    get_data_path(project, 1).chmod(0o660)
    assert not get_data_path(project, 5).parent.exists()
    (project.parent / "data").chmod(0o770)
    for entry_id in (1, 5):
        write_result(open_project(project), entry_id)
    paths = [
        get_data_path(project, 1),
        get_data_path(project, 1).with_name(BACKUP_FILE),
        get_data_path(project, 5).parent,
    ]
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o660, 0o660, 0o770]


def test_write_then_clean_restores_real_projects(shared_data, tmp_path):
    projects = [*shared_data.glob("annotations/**/*.qpproj"), shared_data / "sarcoma/qupath/project.qpproj"]
    assert len(projects) == 5
    for index, original in enumerate(projects):
        directory = tmp_path / str(index)
        for name, content in read_tree(original.parent).items():
            if content is not False:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(content)
        before, repository = read_tree(directory), open_project(directory / original.name)
        entries = list(repository.entries())
        assert not any(repository.read(entry).faults for entry in entries)
        for step in (write_result, clean_result):
            for entry in entries[:3]:
                step(repository, entry.id)
        assert read_tree(directory) == before


def test_file_above_the_spool_memory_limit_is_written_and_restored(project):
    get_data_path(project, 4).write_bytes(build_data_with_cells(6000))
    before = read_tree(project.parent).keys(), get_data_path(project, 4).read_bytes()
    write_result(open_project(project), 4)
    assert len(list_predictions(read_snapshot(open_project(project), 4))) == 3
    clean_result(open_project(project), 4)
    assert (read_tree(project.parent).keys(), get_data_path(project, 4).read_bytes()) == before
