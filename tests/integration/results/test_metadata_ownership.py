"""Metadata values and tags under a model's prefixes that a person edited or added."""

import json
import random
from dataclasses import replace

import pytest

from grading.errors import FailedError
from integration.jobs import writeback
from integration.qupath.repository import QuPathRepository
from integration.repository import REGIONS_FILE, Snapshot
from integration.results.metadata import read_stored_metadata
from integration.review.reviewed_result import compute_reviewed_result
from tests.integration.jobs.slide_fixture import SMALL, SlideFixture

LABEL, NOTE, HASHES = (f"slidegrade.test.{name}" for name in ("label", "note", "hashes"))
VERSION_2_KEYS = (HASHES, "slidegrade.test.likely_label", "slidegrade.test.excluded_mm2")
USER_VALUES = {LABEL: "no necrosis", NOTE: "second opinion", "slidegrade.test.reviewed_label": "necrosis"}


def get_prefixed_values(any_slide):
    return {key: value for key, value in any_slide.read().metadata.items() if key.startswith("slidegrade.")}


def get_revision(any_slide):
    with any_slide.harness.connect() as repository:
        return next(repository.entries()).revision


def edit_project_entry(any_slide, edit):
    project = json.loads(any_slide.harness.project.read_text("utf-8"))
    edit(project["images"][0])
    any_slide.harness.project.write_text(json.dumps(project), "utf-8")


def remove_hashes(any_slide):
    """Leave the metadata as format version 1 wrote them."""
    for key in VERSION_2_KEYS:
        edit_project_entry(any_slide, lambda entry, key=key: entry["metadata"].pop(key, None))


def assert_values_survive(any_slide, expected):
    for options in ({}, {"force": True}):
        result = any_slide.grade(**options)
        assert (result.label, result.reviewed_label) == ("necrosis", None)
        assert any("not a verdict: set 'review'" in note for note in result.notes)
        assert get_prefixed_values(any_slide).items() >= expected.items()
        revision = get_revision(any_slide)
        assert (any_slide.grade().status, get_revision(any_slide)) == ("skipped", revision)
    for _ in range(2):
        any_slide.clean()
        assert get_prefixed_values(any_slide) == expected
        assert writeback.list_models_with_results(any_slide.read()) == []
    assert any_slide.grade().status == "graded"
    any_slide.clean()
    assert get_prefixed_values(any_slide) == expected


@pytest.mark.parametrize("is_version_1", [False, True])
def test_edited_and_added_values_survive_in_qupath(qupath_slide, is_version_1):
    qupath_slide.grade()
    if is_version_1:
        remove_hashes(qupath_slide)
    expected = USER_VALUES | {"slidegrade.test.status": "reviewed", "slidegrade.test.necrosis_score": "2"}
    qupath_slide.set(**expected)
    assert_values_survive(qupath_slide, expected)


def test_edits_in_a_regions_file_survive(directory_slide, tmp_path):
    directory_slide.grade()
    (path,) = tmp_path.rglob(REGIONS_FILE)
    document = json.loads(path.read_text("utf-8"))
    document["slidegrade"]["metadata"] |= USER_VALUES | {"stain": "faint"}
    document["slidegrade"] |= {"tag": "slidegrade test predicted: unsure", "comment": "inner"}
    path.write_text(json.dumps(document | {"comment": "outer"}), "utf-8")
    assert_values_survive(directory_slide, USER_VALUES)
    document = json.loads(path.read_text("utf-8"))
    assert (document["comment"], document["slidegrade"]["comment"]) == ("outer", "inner")
    assert directory_slide.read().metadata["stain"] == "faint"
    assert directory_slide.read().tags == ("slidegrade test predicted: unsure",)


def test_a_key_added_before_the_first_result_survives_and_causes_no_rewrite(any_slide):
    any_slide.set(**{NOTE: "second opinion"})
    any_slide.grade()
    revision = get_revision(any_slide)
    assert (any_slide.grade().notes, get_revision(any_slide)) == ((), revision)
    any_slide.clean()
    assert get_prefixed_values(any_slide) == {NOTE: "second opinion"}


def test_edited_and_added_values_survive_in_a_plugins_repository(tmp_path):
    example = pytest.importorskip("plugins.example.tests.test_example")
    any_slide = SlideFixture(example.CatalogueHarness(tmp_path), tmp_path)
    any_slide.grade()
    any_slide.set(**USER_VALUES)
    assert_values_survive(any_slide, USER_VALUES)


def test_added_and_edited_tags_survive(qupath_slide):
    qupath_slide.grade()
    user_tags = ["slidegrade test checked", "slidegrade test predicted: no necrosis"]
    edit_project_entry(qupath_slide, lambda entry: entry.update(tags=user_tags))
    assert "not a verdict" in qupath_slide.grade(force=True).notes[-1]
    assert set(qupath_slide.read().tags) == {*user_tags, "slidegrade test predicted: necrosis"}
    qupath_slide.clean()
    assert list(qupath_slide.read().tags) == user_tags


def test_a_repository_without_kept_tags_loses_no_tag(qupath_slide):
    qupath_slide.grade()
    snapshot = replace(qupath_slide.read(), supports_kept_tags=False, tags=("slidegrade test checked",))
    assert writeback.build_removal(snapshot, "test").tag == "slidegrade test checked"
    assert not writeback.is_needed(
        replace(
            writeback.build_change(snapshot, compute_reviewed_result(snapshot, snapshot.records["test"])),
            metadata={},
        ),
        replace(snapshot, metadata={}),
    )
    with pytest.raises(FailedError, match="Rename them"):
        writeback.build_removal(replace(snapshot, tags=(*snapshot.tags, "slidegrade test twice")), "test")


@pytest.mark.parametrize("undo", ["restore", "delete"])
def test_an_undone_edit_returns_the_key_to_slidegrade(qupath_slide, undo):
    qupath_slide.grade()
    qupath_slide.set(**{LABEL: "unsure"})
    qupath_slide.grade(force=True)
    edit_project_entry(qupath_slide, lambda entry: entry["metadata"].pop(LABEL))
    if undo == "restore":
        qupath_slide.set(**{LABEL: "necrosis"})
    assert qupath_slide.grade().notes == ()
    assert get_prefixed_values(qupath_slide)[LABEL] == "necrosis"
    qupath_slide.clean()
    assert get_prefixed_values(qupath_slide) == {}


@pytest.mark.parametrize("is_version_1", [False, True])
@pytest.mark.parametrize("command", ["grade", "clean"])
def test_outdated_values_after_a_kill_are_not_taken_for_edits(
    qupath_slide, monkeypatch, is_version_1, command
):
    qupath_slide.grade()
    if is_version_1:
        remove_hashes(qupath_slide)
    qupath_slide.set(**{NOTE: "second opinion"})
    qupath_slide.use_model(threshold=0.9)
    if is_version_1:
        qupath_slide.set(
            **{"slidegrade.test.time": "2020-01-02T03:04:05+00:00", "slidegrade.test.tissue_mm2": "9.5"}
        )

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(QuPathRepository, "_update_project_file", interrupt)
        getattr(qupath_slide, command)()
    getattr(qupath_slide, command)()
    stored = read_stored_metadata(qupath_slide.read(), "test")
    assert (stored.user_values, stored.user_tags) == ({NOTE: "second opinion"}, ())
    assert stored.has_result == (command == "grade")


def test_version_1_values_follow_later_verdicts(qupath_slide):
    qupath_slide.grade()
    remove_hashes(qupath_slide)
    for act in (
        lambda: qupath_slide.set(review="accept"),
        lambda: qupath_slide.delete(SMALL),
        lambda: qupath_slide.set(review="no necrosis"),
        lambda: qupath_slide.set(review=""),
    ):
        act()
        result = qupath_slide.grade()
        stored = read_stored_metadata(qupath_slide.read(), "test")
        assert (stored.user_values, stored.user_tags) == ({}, ())
        assert stored.values["slidegrade.test.reviewed_label"] == result.reviewed_label
        remove_hashes(qupath_slide)


def test_random_edits_survive_random_changes(qupath_slide):
    qupath_slide.grade()
    graded, generator = qupath_slide.read(), random.Random(0)
    keys = [key for key in graded.metadata if key != HASHES] + [NOTE]
    snapshot, expected = Snapshot(supports_kept_tags=True), {}
    for step in range(200):
        if generator.random() < 0.3:
            expected[generator.choice(keys)] = f"edit {step}"
            snapshot = replace(snapshot, metadata={**snapshot.metadata, **expected})
        record = graded.records["test"].model_copy(update={"tissue_mm2": generator.random()})
        is_removal = generator.random() < 0.2
        for is_repeat in (False, True):
            result = compute_reviewed_result(graded, record)
            change = (
                writeback.build_removal(snapshot, "test")
                if is_removal
                else writeback.build_change(snapshot, result)
            )
            assert not (is_repeat and writeback.is_needed(change, snapshot))
            records, tags = ({}, ()) if is_removal else ({"test": record}, (change.tag,))
            snapshot = replace(snapshot, metadata=change.metadata, records=records, tags=tags)
        assert read_stored_metadata(snapshot, "test").user_values == expected
