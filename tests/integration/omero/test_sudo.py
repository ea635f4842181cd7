"""Sudo by group owners and restricted administrators, session limits, and concurrent writers of a table."""

from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("omero")

from grading.errors import FailedError
from integration.contract import RepositoryClient, build_sample_change, get_predictions
from integration.omero import logins
from integration.omero.credentials import LoginError
from integration.omero.labels import TABLE_NAMESPACE
from tests.integration.omero.harness import OmeroHarness

pytestmark = pytest.mark.omero

PIXELS = np.zeros((8, 8, 3), np.uint8)


def create_harness(account):
    dataset_id = account.create_container()
    return OmeroHarness(account, dataset_id, {"one": account.create_image("one", PIXELS, None, dataset_id)})


def write_and_list_authors(harness, account, **settings):
    client = RepositoryClient(harness.with_account(account, **settings))
    with client.harness.connect() as repository:
        repository.check_writable(next(repository.entries()))
    client.write(build_sample_change(), "one")
    return {region.author for region in get_predictions(client.read("one"))}


def test_group_owner_sudo_reads_and_writes_as_the_image_owner(site, owner):
    head = site.create_account("head", owner.group_id, is_group_owner=True)
    assert write_and_list_authors(create_harness(owner), head, sudo=True) == {owner.name}


@pytest.mark.parametrize("has_service_account", [True, False])
def test_extended_session_of_a_group_owner_reads_and_writes(site, owner, has_service_account):
    harness = create_harness(owner)
    head = site.create_account("head", owner.group_id, site.create_group(), is_group_owner=True)
    settings = site.create_sudo_administrator().build_settings()
    if not has_service_account:
        settings = settings.model_copy(update={"user": None, "password": None})
    key = logins.extend_session(settings, head.client.getSessionId(), 60, harness.ids.values())
    assert write_and_list_authors(harness, head, session_key=key) == {head.name}


def test_session_is_not_extended_by_an_owner_of_another_group(site, owner):
    head = site.create_account("head", site.create_group(), owner.group_id, is_group_owner=True)
    image_ids, key = create_harness(owner).ids.values(), head.client.getSessionId()
    with pytest.raises(LoginError, match="owner of the images' groups"):
        logins.extend_session(head.build_settings(), key, 60, image_ids)
    assert logins.extend_session(site.create_sudo_administrator().build_settings(), key, 60, image_ids) != key


@pytest.mark.parametrize("owner_state", ["root", "departed", "deactivated"])
def test_sudo_uses_the_logins_own_rights_if_the_owner_is_unavailable(site, owner_state):
    group_id = site.create_group("rwr---")
    owner = (
        site.root if owner_state == "root" else site.create_account("owner", group_id, site.create_group())
    )
    owner.group_id = group_id
    harness = create_harness(owner)
    if owner_state != "root":
        site.remove_from_group(owner, group_id if owner_state == "departed" else 1)
    with pytest.raises(FailedError, match=f"cannot write as {owner.name}, .* change its owner"):
        write_and_list_authors(harness, site.create_sudo_administrator(), sudo=True)
    head = site.create_account("head", group_id, is_group_owner=True)
    assert write_and_list_authors(harness, head, sudo=True) == {head.name}


@pytest.mark.parametrize(
    ("max_live_ms", "expected_timeouts_ms"),
    [(0, (28_800_000, 28_800_000)), (3_600_000, (3_600_000, 6_000_000)), (10**9, (28_800_000, 6_000_000))],
)
def test_session_timeouts_are_limited_by_the_server(
    standin, owner, monkeypatch, max_live_ms, expected_timeouts_ms
):
    monkeypatch.setitem(standin.config, "omero.sessions.max_user_time_to_live", str(max_live_ms))
    key = logins.open_session(owner.build_settings(), owner.name, owner.password, 8 * 3600)
    session = standin.sessions.open[key]
    assert (session.live_ms, session.idle_ms) == expected_timeouts_ms


@pytest.mark.parametrize(
    ("operation", "expected_content"),
    [("saveAndReturnArray", b"first"), ("setFileId", b"second"), ("save", b"second"), ("submit", b"second")],
)
def test_concurrent_writers_leave_one_table(standin, owner, operation, expected_content):
    harness = create_harness(owner)

    def publish_table(content):
        path = Path(content.decode(), "batch.csv")
        path.parent.mkdir()
        path.write_bytes(content)
        with harness.connect() as repository:
            repository.publish_table("test", path)

    publish_table(b"old")
    standin.faults.before[operation] = lambda: publish_table(b"second")
    publish_table(b"first")
    tables = owner.list_annotations(harness.dataset_id, TABLE_NAMESPACE, "Dataset")
    assert list(map(owner.download, tables)) == [expected_content]
