"""Preservation of users' edits to slidegrade's key-values, records, attachments, tables and tags."""

from pathlib import Path

import pytest

pytest.importorskip("omero")

import omero.model
from omero.rtypes import rstring, unwrap

from integration.omero.labels import (
    ATTACHMENT_NAMESPACE,
    CLIENT_VALUES_NAMESPACE,
    DETACHED_NAMESPACE,
    RECORD_NAMESPACE,
    TABLE_NAMESPACE,
    TAG_NAMESPACE,
    VALUES_NAMESPACE,
)
from tests.integration.jobs.slide_fixture import SLIDE, SlideFixture
from tests.integration.omero.harness import OmeroHarness
from tests.integration.omero.lab import build_object
from tests.integration.results.test_metadata_ownership import (
    LABEL,
    USER_VALUES,
    VERSION_2_KEYS,
    assert_values_survive,
    get_prefixed_values,
    get_revision,
)

pytestmark = pytest.mark.omero


@pytest.fixture
def lab(owner, tmp_path):
    lab = SlideFixture(OmeroHarness(owner), tmp_path)
    lab.grade()
    return lab


def find_annotations(lab, namespace):
    return lab.harness.account.list_annotations(lab.harness.ids[SLIDE], namespace)


def edit_rows(lab, values):
    """Update the result's key-values with `values`. A value of None deletes the row."""
    annotation = find_annotations(lab, VALUES_NAMESPACE)[0]
    rows = {pair.name: pair.value for pair in annotation.getMapValue()} | values
    annotation.setMapValue([omero.model.NamedValue(*row) for row in rows.items() if row[1] is not None])
    lab.harness.account.save(annotation)


def add_comment(account, annotation):
    parent, comment = (
        type(annotation)(annotation.id.val, False),
        build_object("CommentAnnotation", textValue="Odd"),
    )
    account.save(build_object("AnnotationAnnotationLink", parent=parent, child=comment))


@pytest.mark.parametrize("is_version_1", [False, True])
def test_edited_and_added_rows_survive(lab, is_version_1):
    edit_rows(lab, USER_VALUES | {"stain": "faint"} | (dict.fromkeys(VERSION_2_KEYS) if is_version_1 else {}))
    assert_values_survive(lab, USER_VALUES)
    (user_values,) = find_annotations(lab, CLIENT_VALUES_NAMESPACE)
    assert [(pair.name, pair.value) for pair in user_values.getMapValue()] == [("stain", "faint")]


def test_verdict_row_in_result_values_is_applied_in_one_run(lab, owner):
    edit_rows(lab, {"review": "no necrosis"})
    result, revision = lab.grade(), get_revision(lab)
    assert (result.reviewed_label, result.reviewer) == ("no necrosis", owner.name)
    assert (lab.grade(), get_revision(lab)) == (result, revision)
    lab.clean()
    assert lab.read().metadata == {"review": "no necrosis"}


def test_rows_survive_a_colleagues_result(site, owner, lab):
    edit_rows(lab, {LABEL: "unsure", "stain": "faint"})
    owner_harness = lab.harness
    lab.harness = owner_harness.with_account(site.create_account("colleague", owner.group_id))
    lab.use_model(sharpness=700)  # an identical result would be skipped
    assert lab.grade().status == "graded"
    assert lab.read().metadata.items() >= {LABEL: "unsure", "stain": "faint"}.items()
    lab.harness = owner_harness
    edit_rows(lab, {"slidegrade.test.late": "added to the superseded key-values"})
    lab.grade()
    (user_values,) = find_annotations(lab, CLIENT_VALUES_NAMESPACE)
    assert [pair.name for pair in user_values.getMapValue()] == ["stain", "slidegrade.test.late"]
    assert get_prefixed_values(lab)[LABEL] == "unsure"


@pytest.mark.parametrize("command", ["force", "clean"])
@pytest.mark.parametrize("addition", ["comment", "description"])
def test_annotation_with_user_addition_is_detached(site, owner, lab, command, addition):
    namespaces = (VALUES_NAMESPACE, RECORD_NAMESPACE, ATTACHMENT_NAMESPACE)
    annotations = [find_annotations(lab, namespace)[0] for namespace in namespaces]
    colleague = site.create_account("colleague", owner.group_id)
    for annotation in annotations:
        if addition == "comment":
            add_comment(colleague, annotation)
        else:
            annotation.description = rstring(f"{annotation.description.val}\nOdd")
            owner.save(annotation)
    assert (lab.grade().status, lab.inference_count) == ("skipped", 1)
    lab.clean() if command == "clean" else lab.grade(force=True)
    detached = find_annotations(lab, CLIENT_VALUES_NAMESPACE) + find_annotations(lab, DETACHED_NAMESPACE)
    assert {annotation.id.val for annotation in detached} == {annotation.id.val for annotation in annotations}
    for annotation in detached:
        comments = [
            unwrap(comment.textValue)
            for comment in owner.list_annotations(annotation.id.val, None, "Annotation")
        ]
        assert (comments or [annotation.description.val]) == ["Odd"]
    assert not detached[0].getMapValue()
    snapshot = lab.read()
    assert not snapshot.untidy and bool(snapshot.records) == bool(snapshot.metadata) == (command == "force")


def test_table_with_comment_is_detached(owner, lab):
    Path("batch.csv").write_bytes(b"old")
    with lab.harness.connect() as repository:
        repository.publish_table("test", Path("batch.csv"))
        add_comment(owner, *owner.list_annotations(lab.harness.dataset_id, TABLE_NAMESPACE, "Dataset"))
        repository.publish_table("test", None)
    assert (
        owner.download(*owner.list_annotations(lab.harness.dataset_id, DETACHED_NAMESPACE, "Dataset"))
        == b"old"
    )


def test_result_tag_linked_by_user_is_kept(owner, lab):
    text = "slidegrade test predicted: no necrosis"
    tag = build_object("TagAnnotation", ns=TAG_NAMESPACE, textValue=text)
    owner.link("Image", lab.harness.ids[SLIDE], "TagAnnotation", tag)
    lab.grade(force=True)
    for _ in range(2):
        lab.clean()
    assert lab.read().tags == (text,)


def test_result_tag_is_removed_after_user_deletes_result_values(owner, lab):
    owner.delete("MapAnnotation", find_annotations(lab, VALUES_NAMESPACE)[0].id.val)
    lab.set(review="no necrosis")
    lab.grade()
    assert [tag.textValue.val for tag in find_annotations(lab, TAG_NAMESPACE)] == [
        "slidegrade test reviewed: no necrosis"
    ]
