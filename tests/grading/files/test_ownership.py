"""No command replaces or removes a file that a user edited or made read-only."""

import json
import os
from pathlib import Path

import pytest
import shapely

import slidegrade
from grading.errors import UsageError
from integration.datasets.evaluation import evaluate
from integration.server.menu import render_scripts
from integration.server.script_files import write_scripts
from tests.grading.files.support import Target, list_files
from tests.integration.folder.harness import build_feature, read_features

RESULT_FILES = ["heatmap.png", "report.html", "result.json", "tiles.csv", "tiles.npz"]


@pytest.fixture(params=["directory", "qupath"])
def target(request, tmp_path):
    return Target(tmp_path, request.param)


def protect_file(path, action):
    if action == "edit":
        path.write_bytes(path.read_bytes().replace(b"0", b"7", 1))
    else:
        path.chmod(0o444)
    return path.read_bytes()


def read_contents(directory):
    return {path.read_bytes() for path in list_files(directory)}


def remove_checksums(directory):
    """Simulate format version 1, which has no checksum files."""
    for path in directory.rglob(".*.slidegrade"):
        path.unlink()


@pytest.mark.parametrize("action", ["edit", "read-only"])
def test_protected_result_files_survive_grade_and_clean(target, action):
    directory = Path(target.grade().files)
    expected = {protect_file(directory / name, action) for name in RESULT_FILES}
    assert len(target.grade(force=True).notes) == len(RESULT_FILES)
    assert target.grade().notes == ()
    expected |= {protect_file(directory / name, action) for name in RESULT_FILES}
    assert len(target.clean().notes) == len(RESULT_FILES)
    assert target.grade().status == "graded"
    target.clean()
    assert expected <= read_contents(directory)


@pytest.mark.parametrize("command", ["force", "files_only", "clean"])
def test_outlines_added_to_the_regions_file_of_a_project_are_kept(tmp_path, command):
    target = Target(tmp_path, "qupath")
    path = Path(target.grade().files) / "regions.geojson"
    outline = json.loads(json.dumps(build_feature(shapely.box(0, 0, 9, 9), "Tumor")))
    path.write_text(json.dumps([*read_features(path), outline]))
    target.clean() if command == "clean" else target.grade(force=True, files_only=command == "files_only")
    assert read_features(path)[0] == outline
    assert len(read_features(path)) == (1 if command == "clean" else 4)


def test_a_regions_file_with_a_syntax_error_is_kept(tmp_path):
    target = Target(tmp_path, "qupath")
    directory = Path(target.grade().files)
    (directory / "regions.geojson").write_bytes(b'{"my outline')
    target.grade(force=True)
    target.clean()
    assert read_contents(directory) == {b'{"my outline'}


@pytest.mark.parametrize("action", ["edit", "read-only"])
def test_a_protected_batch_table_is_kept_and_a_new_one_is_written(target, action):
    path = Path(target.grade().files).with_name("batch.csv")
    expected = protect_file(path, action)
    for _ in range(2):
        target.grade()
    assert sorted(table.name for table in path.parent.glob("*.csv")) == ["batch.csv", "batch.new.csv"]
    assert b"skipped" in path.with_name("batch.new.csv").read_bytes()
    target.clean()
    assert [table.read_bytes() for table in path.parent.glob("*.csv")] == [expected]


@pytest.mark.parametrize("action", ["edit", "read-only"])
@pytest.mark.parametrize("name", ["study.csv", "evaluation.html", "evaluation.json", "Grade_Slides.py"])
def test_protected_outputs_are_refused_and_unedited_ones_replaced(tmp_path, name, action):
    target, directory = Target(tmp_path, "directory"), tmp_path / "out"
    write = {
        "study": lambda: slidegrade.export(target.path, directory / name),
        "evaluation": lambda: evaluate(target.path, target.model, out=directory),
        "Grade_Slides": lambda: write_scripts(directory, render_scripts("http://localhost:8000")),
    }[Path(name).stem]
    target.grade()
    write()
    names = list_files(directory)
    write()
    remove_checksums(directory)
    write()
    assert list_files(directory) == names
    protect_file(directory / name, action)
    expected = read_contents(directory)
    with pytest.raises(UsageError, match=name):
        write()
    assert read_contents(directory) == expected


def test_an_unrelated_file_with_the_name_of_a_report_is_not_replaced(tmp_path):
    target = Target(tmp_path, "directory")
    (tmp_path / "evaluation.json").write_text('{"audit": 1}')
    with pytest.raises(UsageError, match="not written by slidegrade"):
        evaluate(target.path, target.model, out=tmp_path)


def test_an_export_without_a_checksum_loses_no_value(tmp_path):
    target, path = Target(tmp_path, "directory"), tmp_path / "study.csv"
    target.grade()
    slidegrade.export(target.path, path)
    remove_checksums(tmp_path)
    original = path.read_bytes()
    path.write_bytes(original.replace(b"\r\n", b",comment\r\n"))
    with pytest.raises(UsageError):
        slidegrade.export(target.path, path)
    path.write_bytes(edited := original.replace(b"graded", b"checked"))
    slidegrade.export(target.path, path)
    assert (path.read_bytes(), path.with_name("study.previous.csv").read_bytes()) == (original, edited)


@pytest.mark.parametrize("is_edited", [False, True])
def test_clean_removes_only_the_unedited_files_of_version_1(target, is_edited):
    original_files = list_files(target.directory)
    directory = Path(target.grade().files)
    remove_checksums(target.directory)
    edited = [
        directory / "report.html",
        directory / "tiles.csv",
        directory.with_name("batch.csv"),
    ] * is_edited
    for path in edited:
        path.write_bytes(path.read_bytes().replace(b"ecrosis", b"ecrotic"))
        os.utime(path, (path.stat().st_mtime + 60,) * 2)
    target.clean()
    remove_checksums(target.directory)
    assert list_files(target.directory) == sorted(original_files + edited)


@pytest.mark.parametrize("target_name", ["slides", "qupath/project.qpproj"])
@pytest.mark.parametrize("is_regraded", [False, True])
def test_the_files_of_the_release_are_recognised(release_directory, target_name, is_regraded):
    path = release_directory / target_name
    if is_regraded:
        slidegrade.grade(path, release_directory / "bundle", force=True)
    assert [note for cleaned in slidegrade.clean(path) for note in cleaned.notes] == []
    remaining = list_files(release_directory / Path(target_name).parts[0] / "slidegrade-results")
    assert {file.name for file in remaining} <= {"regions.geojson", ".record.json"}
