"""Permissions, multiple users, attachments, interruptions and concurrent writers."""

import time
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

pytest.importorskip("omero")

import omero

from grading.errors import FailedError
from integration.contract import (
    MODEL,
    OTHER_SLIDE,
    OUTLINE,
    SLIDE,
    RepositoryClient,
    build_sample_change,
    build_sample_slides,
    get_predictions,
)
from integration.harness import Edit
from integration.jobs.writeback import is_needed
from integration.omero.labels import (
    ATTACHMENT_NAMESPACE,
    RECORD_NAMESPACE,
    TABLE_NAMESPACE,
    TAG_NAMESPACE,
    VALUES_NAMESPACE,
)
from integration.repository import Change
from tests.integration.omero.harness import OmeroHarness
from tests.omero_standin.dispatch import build_server_error

pytestmark = pytest.mark.omero

NAMESPACES = (RECORD_NAMESPACE, VALUES_NAMESPACE, TAG_NAMESPACE, ATTACHMENT_NAMESPACE)


def build_result(run="run1", label="necrosis"):
    files = (Path(run, "heatmap.png"), Path(run, "report.html"))
    Path(run).mkdir(exist_ok=True)
    for file in files:
        file.write_text(str(file))
    return replace(build_sample_change(run=run, label=label), attachments=files)


def apply_result(repository, entry, expected):
    """Write `expected` as the slide job does: add its regions if its record is absent, otherwise repair it."""

    def decide(snapshot):
        run, stored = expected.record and expected.record.run, snapshot.records.get(MODEL)
        stale_ids = tuple(
            region.id for region in get_predictions(snapshot) if region.mark.run != run and region.removable
        )
        change = replace(expected, remove=stale_ids, add=() if stored and stored.run == run else expected.add)
        return change if is_needed(change, snapshot) else None

    return repository.update(entry, decide)


def write_result(lab, expected):
    with lab.harness.connect() as repository:
        return apply_result(repository, next(repository.entries()), expected)


def assert_only_result(lab, expected):
    """Assert that the server's objects, not just the snapshot, are exactly those of `expected`."""
    account, snapshot = lab.harness.account, lab.read()
    annotations = [account.list_annotations(lab.harness.ids[SLIDE], namespace) for namespace in NAMESPACES]
    assert list(map(len, annotations)) == ([1, 1, 1, 2] if expected.record else [0, 0, 0, 0])
    assert set(map(account.download, annotations[-1])) == {file.read_bytes() for file in expected.attachments}
    assert [region.mark.region for region in get_predictions(snapshot)] == [new.id for new in expected.add]
    assert not is_needed(replace(expected, add=()), snapshot)


@pytest.fixture
def colleague(site, owner, lab):
    return RepositoryClient(lab.harness.with_account(site.create_account("colleague", owner.group_id)))


@pytest.mark.parametrize(
    ("level", "is_group_owner", "is_allowed"),
    [("rwr---", False, False), ("rwr---", True, True), ("rwra--", False, True), ("rw----", True, False)],
)
def test_check_writable_matches_annotate_permission(site, level, is_group_owner, is_allowed):
    harness = OmeroHarness(site.create_account("owner", site.create_group(level)))
    harness.create(build_sample_slides()[:1])
    with harness.with_account(
        site.create_account("other", harness.account.group_id, is_group_owner=is_group_owner)
    ).connect() as repository:
        entry = next(repository.entries())
        for operation in (
            repository.check_writable,
            lambda entry: apply_result(repository, entry, build_result()),
        ):
            if is_allowed:
                operation(entry)
            else:
                with pytest.raises(FailedError, match=r"may not annotate|does not allow"):
                    operation(entry)


@pytest.mark.parametrize(("level", "tag_count"), [("rwra--", 1), ("rwr---", 2), ("rw----", 2)])
def test_tag_is_reused_if_group_permits(site, level, tag_count):
    group, ids = site.create_group(level), set()
    for role in ("first", "second"):
        harness = OmeroHarness(site.create_account(role, group))
        harness.create(build_sample_slides())
        for slide, image in harness.ids.items():
            RepositoryClient(harness).write(build_sample_change(), slide)
            ids |= {tag.id.val for tag in harness.account.list_annotations(image, TAG_NAMESPACE)}
    assert len(ids) == tag_count


def test_clean_unlinks_tags_and_keeps_similar_user_labels(owner, lab):
    image, change = lab.harness.ids[SLIDE], build_sample_change()
    lab.write(change)
    lab.write(change, OTHER_SLIDE)
    (tag,) = owner.list_annotations(image, TAG_NAMESPACE)
    owner.add_tag(image, f"slidegrade {MODEL} is wrong here")
    owner.set_values(image, {f"slidegrade.{MODEL}.label": "copied"})
    assert not is_needed(replace(change, add=()), lab.read())
    lab.clean()
    assert lab.entry(OTHER_SLIDE).tags == (change.tag,)
    assert lab.entry().tags == (f"slidegrade {MODEL} is wrong here",) and len(lab.entry().metadata) == 1
    lab.write(Change(MODEL, None), OTHER_SLIDE)
    assert owner.find("select t from TagAnnotation t where t.id = :id", tag.id.val)


def test_second_user_skips_replaces_and_reports_undeletable_objects(owner, lab, colleague):
    first, second = build_result(), build_result("run2", "no necrosis")
    write_result(lab, first)
    revision = lab.entry().revision
    assert not write_result(colleague, first) and lab.entry().revision == revision
    (note,) = write_result(colleague, second)
    assert owner.name in note
    snapshot, entry = colleague.read(), colleague.entry()
    assert [region.removable for region in get_predictions(snapshot)] == [False] * 3 + [True] * 3
    assert not is_needed(replace(second, add=()), snapshot)
    assert (entry.tags, entry.metadata) == ((second.tag,), second.metadata)
    assert lab.read().untidy == {MODEL}
    assert not write_result(lab, second)
    assert_only_result(lab, second)
    assert colleague.harness.account.name in write_result(lab, Change(MODEL, None))[0]
    assert_only_result(lab, second)


def test_second_users_record_revision_is_written_once(lab, colleague):
    first = build_result()
    revised = replace(first, record=first.record.model_copy(update={"notes": ("reviewed",)}), tag=None)
    write_result(lab, first)
    write_result(colleague, revised)
    assert not is_needed(replace(revised, add=()), colleague.read())
    write_result(lab, revised)
    assert not is_needed(replace(revised, add=()), lab.read()) and len(get_predictions(lab.read())) == 3


def test_large_record_and_long_value_are_stored(lab):
    change = build_sample_change()
    record = change.record.model_copy(update={"notes": ("]]>&amp;</record>\0" * 40_000,)})
    lab.write(replace(change, record=record, metadata={f"slidegrade.{MODEL}.reason": "é" * 3000}))
    assert lab.read().records[MODEL] == record


def test_missing_attachment_is_restored_or_delisted(owner, lab):
    expected, image = build_result(), lab.harness.ids[SLIDE]
    write_result(lab, expected)
    for repair in (expected, replace(expected, attachments=())):
        owner.delete("FileAnnotation", owner.list_annotations(image, ATTACHMENT_NAMESPACE)[-1].id.val)
        assert lab.read().untidy == {MODEL}
        write_result(lab, repair)
        assert not lab.read().untidy
        assert len(owner.list_annotations(image, ATTACHMENT_NAMESPACE)) == (2 if repair.attachments else 1)


def test_attachment_linked_elsewhere_is_kept(owner, lab):
    write_result(lab, build_result())
    kept, other = owner.list_annotations(lab.harness.ids[SLIDE], ATTACHMENT_NAMESPACE)
    owner.link("Dataset", lab.harness.dataset_id, "FileAnnotation", kept.id.val)
    write_result(lab, Change(MODEL, None))
    assert_only_result(lab, Change(MODEL, None))
    assert owner.download(*owner.list_annotations(lab.harness.dataset_id, ATTACHMENT_NAMESPACE, "Dataset"))
    assert not owner.find("select f from OriginalFile f where f.id = :id", other.file.id.val)


def test_container_table_is_replaced_and_removed(owner, lab):
    def download_tables():
        return list(
            map(owner.download, owner.list_annotations(lab.harness.dataset_id, TABLE_NAMESPACE, "Dataset"))
        )

    with lab.harness.connect() as repository:
        for model, content in (("other", b"kept"), (MODEL, b"old"), (MODEL, b"new"), (MODEL, b"new")):
            Path("batch.csv").write_bytes(content)
            repository.publish_table(model, Path("batch.csv"))
        assert download_tables() == [b"kept", b"new"]
        repository.publish_table(MODEL, None)
    assert download_tables() == [b"kept"]


def test_edit_during_write_is_kept(standin, lab):
    write_result(lab, build_result())
    region = get_predictions(lab.read())[0]
    standin.faults.before["saveArray"] = lambda: lab.harness.edit_prediction(SLIDE, region, Edit(name="mine"))
    write_result(lab, build_result("run2"))
    assert_only_result(lab, build_result("run2"))
    assert [region.id for region in lab.read().annotations if region.edited] == [region.id]


@pytest.mark.parametrize("after_commit", [False, True])
@pytest.mark.parametrize("is_removal", [False, True])
def test_disconnect_at_any_call_converges_to_one_result(standin, owner, lab, is_removal, after_commit):
    # For a read-only call, a lost request and a lost reply are equivalent.
    operations = ("saveAndReturnArray", "write", "save", "saveArray", "submit") if after_commit else ()
    lab.harness.add_outline(SLIDE, OUTLINE, "Tumor")
    old, expected = build_result(), Change(MODEL, None) if is_removal else build_result("run2", "no necrosis")
    with lab.harness.connect() as repository:
        entry = next(repository.entries())
        for call_index in count():
            apply_result(repository, entry, old)
            standin.faults.schedule_disconnect(
                call_index, *operations, after_commit=after_commit, outage=True
            )
            try:
                apply_result(repository, entry, expected)
            except FailedError:
                assert not standin.faults.is_disconnect_pending
            is_done = standin.faults.is_disconnect_pending
            standin.faults.reset()
            snapshot = repository.read(entry)
            if record := snapshot.records.get(MODEL):
                assert record.regions.keys() <= {
                    region.mark.region for region in get_predictions(snapshot)
                }, call_index
            apply_result(repository, entry, expected)
            assert_only_result(lab, expected)
            assert [region.class_name for region in snapshot.annotations if not region.mark] == ["Tumor"]
            if is_done:
                break
    assert call_index >= (3 if after_commit else 20)
    files = [row for row in standin.db.rows("OriginalFile") if row.group.id == owner.group_id]
    assert len(files) == len(expected.attachments)


def test_write_with_lost_reply_is_not_retried(standin, lab):
    standin.calls.clear()
    standin.faults.schedule_disconnect(0, "saveArray", after_commit=True)
    with pytest.raises(FailedError, match="No connection"):
        write_result(lab, build_result())
    assert standin.calls.count("saveArray") == 1
    assert_only_result(lab, build_result())


@pytest.mark.parametrize("label", ["necrosis", "no necrosis"])
@pytest.mark.parametrize("operation", ["saveAndReturnArray", "write", "saveArray", "submit"])
def test_concurrent_writers_converge_to_one_complete_result(standin, lab, operation, label):
    write_result(lab, build_result())
    concurrent_results = {"run2": build_result("run2", label), "run3": build_result("run3", label)}
    standin.faults.before[operation] = lambda: write_result(lab, concurrent_results["run3"])
    write_result(lab, concurrent_results["run2"])
    snapshot = lab.read()
    winner = concurrent_results[snapshot.records[MODEL].run]
    assert [region.mark.region for region in get_predictions(snapshot)] == [new.id for new in winner.add]
    write_result(lab, winner)
    assert_only_result(lab, winner)


@pytest.mark.parametrize("operation", ["saveAndReturnArray", "saveArray"])
def test_concurrent_first_writers_leave_one_result(standin, lab, operation):
    standin.faults.before[operation] = lambda: write_result(lab, build_result("run2"))
    write_result(lab, build_result())
    assert_only_result(lab, build_result())


def test_result_written_between_queries_is_read_with_its_regions(standin, lab):
    def write_once_the_regions_are_listed():
        time.sleep(0.2)
        lab.write(build_sample_change())

    with lab.harness.connect() as repository:
        entry = next(repository.entries())
        standin.faults.before["findAllByQuery"] = write_once_the_regions_are_listed
        snapshot = repository.read(entry)
    assert len(get_predictions(snapshot)) == 3 * len(snapshot.records)


def test_first_write_does_not_refetch_regions(standin, lab):
    with lab.harness.connect() as repository:
        entry = next(repository.entries())
        standin.calls.clear()
        apply_result(repository, entry, build_result())
        assert standin.calls.count("projection") == 1 and standin.calls.count("findAllByQuery") == 5


@pytest.mark.parametrize("operation", ["createRawFileStore", "setFileId", "write"])
def test_failed_upload_closes_all_stores(standin, owner, lab, operation):
    def fail():
        raise build_server_error(omero.ResourceError, "disk full")

    standin.faults.before[operation] = fail
    with pytest.raises(FailedError, match="disk full"):
        write_result(
            RepositoryClient(lab.harness.with_account(owner, session_key=owner.client.getSessionId())),
            build_result(),
        )
    assert owner.sf.activeServices() == [] and not lab.read().records


def test_late_repair_does_not_supersede_newer_result(standin, lab):
    old, new = build_result(), build_result("run2")
    write_result(lab, old)
    standin.faults.before["saveArray"] = lambda: write_result(lab, new)
    write_result(lab, replace(old, record=old.record.model_copy(update={"notes": ("reviewed",)})))
    assert_only_result(lab, new)
