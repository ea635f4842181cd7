import json
import random

import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from grading.errors import SlidegradeError, UsageError
from grading.slide import Spacing
from integration.qupath import json_text
from integration.qupath.create import NewSlide, create_project
from tests import slides
from tests.integration.qupath.support import (
    clean_result,
    copy_project,
    edit_entry,
    get_data_path,
    open_project,
    read_snapshot,
    write_result,
)


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path)


@given(st.dictionaries(st.text(), st.text()), st.sampled_from([None, 2]))
def test_setting_a_member_changes_nothing_else(metadata, indent):
    document = {"entryID": 1, "description": '"metadata": {', "metadata": {"a": "b"}, "last": 1e-4}
    text = json.dumps(document, indent=indent).replace("0.0001", "1.0E-4")
    changed = json_text.set_member(text, "metadata", metadata, 1)
    assert json.loads(changed) == document | {"metadata": metadata} and "1.0E-4" in changed
    assert json_text.set_member(json_text.set_member(text, "tags", ["x"], 1), "tags", None, 1) == text


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n") + "\r\n",
        lambda text: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")),
    ],
)
def test_a_project_saved_by_an_editor_or_script_works(project, resave):
    expected = [(entry.name, entry.metadata, entry.tags) for entry in open_project(project).entries()]
    project.write_bytes(resave(project.read_bytes().decode()).encode())
    write_result(open_project(project), 3)
    assert "slidegrade.m.label" in open_project(project).entry("3").metadata
    clean_result(open_project(project), 3)
    assert [(entry.name, entry.metadata, entry.tags) for entry in open_project(project).entries()] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1, column 1"),
        (b'{\n"images": [', r"line 2.*\.backup"),
        (b"{}", "not a QuPath project"),
        ('{"é": 1}'.encode("utf-16"), "not UTF-8"),
        (b'{"a": ' + b"[" * 100_000, "not a QuPath project"),
        (b'{"createTimestamp": 1, "images": [{"entryID": "../../x"}]}', "entryID"),
        (b'{"createTimestamp": 1, "images": [{"entryID": 1}, {"entryID": 1}]}', "same entryID"),
    ],
    ids=range(7),
)
def test_a_damaged_project_is_a_usage_error_that_names_the_cause(project, content, message):
    project.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        open_project(project)


def test_a_missing_project_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"none\.qpproj cannot be read"):
        open_project(tmp_path / "none.qpproj")


def test_fuzzed_project_works_or_raises_slidegrade_error(project):
    original, rng = json.loads(project.read_bytes()), random.Random(0)
    original["images"] = original["images"][5:7]
    refused_count = 0
    for _ in range(300):
        document = container = json.loads(json.dumps(original))
        while True:
            key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
            key = "images" if container is document and rng.random() < 0.8 else key
            if not (isinstance(container[key], dict | list) and container[key]) or rng.random() < 0.1:
                break
            container = container[key]
        container[key] = rng.choice([None, -1, 1e400, "x", "file://[", [], [1], {}, {"a": 1}, True])
        project.write_bytes(json.dumps(document).encode())
        try:
            repository = open_project(project)
            for entry in repository.entries():
                repository.fingerprint(entry)
                repository.read(entry)
        except SlidegradeError:
            refused_count += 1
    assert 20 < refused_count < 280


def test_open_repository_sees_changes_to_the_project(project):
    repository = open_project(project)
    edit_entry(project, 2, lambda entry: entry.update(imageName="renamed", metadata={"age": 7}))
    assert (repository.entry("2").name, repository.entry("2").metadata) == ("renamed", {"age": "7"})


def test_created_project_has_the_given_annotations_metadata_and_tags(tmp_path):
    slide = slides.write_tiff(tmp_path / "a é#1.tif", slides.generate_blank(256, 256))
    shapes = [("Tumor: Positive", shapely.box(1, 2, 30.25, 40)), (None, shapely.MultiPoint([(1, 2), (3, 4)]))]
    new_slides = [NewSlide(slide, shapes, {"patient": "<P=1>"}, ["tag"]), NewSlide(slide)]
    project = create_project(tmp_path / "new" / "p.qpproj", new_slides)
    repository = open_project(project)
    first = read_snapshot(repository, 1)
    assert [(a.class_name, a.geometry) for a in first.annotations] == shapes
    assert (first.metadata, first.tags) == ({"patient": "<P=1>"}, ("tag",))
    with repository.open(repository.entry("2")) as pixels:
        assert pixels.spacing == Spacing(1, 1) and not get_data_path(project, 2).exists()
    with pytest.raises(UsageError, match="already holds"):
        create_project(project, new_slides)
