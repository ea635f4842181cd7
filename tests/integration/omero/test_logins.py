"""Credentials, encryption, sessions and sudo."""

import io
import os
import time
from pathlib import Path

import pytest

pytest.importorskip("omero")

from omero.util.sessions import SessionsStore

from grading.errors import FailedError, UsageError
from integration.access import Access
from integration.contract import (
    SLIDE,
    RepositoryClient,
    build_sample_change,
    build_sample_slides,
    get_predictions,
)
from integration.omero import connection, logins
from integration.omero.credentials import LoginError
from integration.targets import connect
from tests.integration.omero.harness import OmeroHarness
from tests.omero_standin.server import StandIn, make_certificate

pytestmark = pytest.mark.omero


def list_entry_names(target, **access):
    with connect(target, Access(**access)) as repository:
        return [entry.name for entry in repository.entries()]


@pytest.fixture
def target(lab, owner):
    return owner.format_target(f"Image:{lab.harness.ids[SLIDE]}")


def fetch_user(settings):
    with logins.log_in(settings) as omero_connection:
        return logins.get_user(omero_connection)


def simulate_cli_login(account):
    """Store a session with no connected client, as `omero login` does, and return its key."""
    properties = {"omero.host": account.server.host, "omero.port": str(account.server.port)}
    client, key, *_ = SessionsStore(os.environ["OMERO_SESSIONDIR"]).create(
        account.name, account.password, properties
    )
    client.closeSession()
    return key


def test_cli_session_is_joined_and_left_open(owner, target):
    key = simulate_cli_login(owner)
    assert list_entry_names(target) == list_entry_names(target) == [SLIDE]
    assert fetch_user(owner.build_settings().with_session_key(key)).name == owner.name
    logins.end_session(owner.build_settings(), key)
    with pytest.raises(LoginError, match="omero login"):
        list_entry_names(target)


def test_credentials_are_not_sent_to_another_server(owner, target, monkeypatch):
    simulate_cli_login(owner)
    server = owner.build_settings().server
    for name, value in {"HOST": server, "USER": owner.name, "PASSWORD": owner.password}.items():
        monkeypatch.setenv(f"OMERO_{name}", value)
    with StandIn() as other:
        with pytest.raises(LoginError, match="no live login"):
            list_entry_names(f"omero://{other.host}:{other.port}/Image:1")
        Path("ice.config").write_text(
            f"Ice.Default.Router=OMERO.Glacier2/router:ssl -h {other.host} -p {other.port}"
        )
        monkeypatch.setenv("ICE_CONFIG", str(Path("ice.config").absolute()))
        assert list_entry_names(target) == [SLIDE]
        assert not other.calls


def test_password_prompt_requires_interactive_access(owner, target, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{owner.name}\n"))
    monkeypatch.setattr("getpass.getpass", lambda _: owner.password)
    with pytest.raises(LoginError):
        list_entry_names(target)
    assert list_entry_names(target, interactive=True) == [SLIDE]
    assert not capsys.readouterr().out


def test_repositories_share_connection_until_last_closes(standin, owner, lab):
    first, second = (f"Image:{image}" for image in [*lab.harness.ids.values()][:2])
    sessions = set(standin.sessions.open)
    standin.logins.clear()
    with owner.connect(first) as first_repository, owner.connect(second) as second_repository:
        first_repository.close()
        assert len(list(second_repository.entries())) == 1
        assert standin.logins == [owner.name]
        with pytest.raises(LoginError):
            owner.connect(second, password="mistyped")
    assert set(standin.sessions.open) == sessions


def test_shared_connection_detects_closed_session(standin, owner):
    key = logins.open_session(owner.build_settings(), owner.name, owner.password, 60)
    with logins.log_in(owner.build_settings().with_session_key(key)):
        assert fetch_user(owner.build_settings().with_session_key(key)).name == owner.name
        del standin.sessions.open[key]
        with pytest.raises(LoginError):
            fetch_user(owner.build_settings().with_session_key(key))


def test_wrong_password_is_not_retried_or_disclosed(standin, owner):
    standin.logins.clear()
    with pytest.raises(LoginError, match="refused") as error:
        owner.connect("Image:1", password="mistyped")
    assert standin.logins == [owner.name] and "mistyped" not in str(error.value)


def test_untrusted_certificate_prevents_login(standin, owner, tmp_path):
    standin.logins.clear()
    with pytest.raises(UsageError, match="No trusted connection"):
        fetch_user(owner.build_settings().model_copy(update={"ca_file": make_certificate(tmp_path)}))
    with pytest.raises(UsageError, match="CA file"):
        fetch_user(owner.build_settings().model_copy(update={"ca_file": tmp_path / "missing.pem"}))
    assert not standin.logins


def test_certificate_must_match_host_name(owner):
    with StandIn(certified_address="127.0.0.2") as other:
        fields = {"host": other.host, "port": other.port, "ca_file": other.ca_file}
        settings = owner.build_settings().model_copy(update=fields)
        with pytest.raises(UsageError, match="No trusted connection"):
            logins.open_session(settings, "root", other.root_password, 60)
        unchecked_settings = settings.model_copy(update={"check_host_name": False})
        assert logins.open_session(unchecked_settings, "root", other.root_password, 60) in other.sessions.open


def test_idle_session_is_kept_alive_and_expired_session_is_replaced(standin, owner, monkeypatch):
    monkeypatch.setattr(connection, "KEEP_ALIVE_INTERVAL_S", 0.02)
    standin.calls.clear()
    with logins.log_in(owner.build_settings()) as omero_connection:
        first = omero_connection.read(lambda session: session.key)
        wait_until(lambda: "keepAlive" in standin.calls)
        standin.sessions.open[first].idle_ms = 1e-6
        assert logins.get_user(omero_connection).name == owner.name
        second = omero_connection.read(lambda session: session.key)
    assert second != first and second not in standin.sessions.open


def wait_until(predicate):
    deadline = time.monotonic() + 10
    while not predicate() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert predicate()


def test_joined_session_is_kept_alive_after_disconnect(standin, owner, monkeypatch):
    monkeypatch.setattr(connection, "KEEP_ALIVE_INTERVAL_S", 0.02)
    with logins.log_in(owner.build_settings().with_session_key(owner.client.getSessionId())):
        standin.faults.schedule_disconnect(0, "keepAlive")
        wait_until(lambda: not standin.faults.is_disconnect_pending)
        standin.calls.clear()
        wait_until(lambda: "keepAlive" in standin.calls)


def test_keep_alive_does_not_retry_rejected_password(standin, owner, monkeypatch):
    monkeypatch.setattr(connection, "KEEP_ALIVE_INTERVAL_S", 0.02)
    with logins.log_in(owner.build_settings()):
        standin.sessions.passwords[owner.name] = "changed"
        standin.logins.clear()
        standin.faults.schedule_disconnect(0, "keepAlive")
        wait_until(lambda: standin.logins)
        time.sleep(0.3)
    assert standin.logins == [owner.name]


def test_closed_session_key_is_not_disclosed(owner, lab):
    key = logins.open_session(owner.build_settings(), owner.name, owner.password, 60)
    with lab.harness.with_account(owner, session_key=key).connect() as repository:
        logins.end_session(owner.build_settings(), key)
        with pytest.raises(LoginError) as error:
            list(repository.entries())
    assert key not in str(error.value)
    logins.end_session(owner.build_settings(), key)


@pytest.mark.parametrize("key", ["guest", "", "00000000-0000-0000-0000-000000000000"])
def test_invalid_session_key_is_rejected(owner, key):
    with pytest.raises(LoginError):
        fetch_user(owner.build_settings().with_session_key(key))


@pytest.mark.parametrize("login", [("guest", "guest"), ("root", ""), ("", "")])
def test_guest_or_empty_login_is_rejected(owner, login):
    with pytest.raises(LoginError):
        logins.open_session(owner.build_settings(), *login, 60)


def test_extending_session_requires_sudo(site, owner):
    short_key = logins.open_session(owner.build_settings(), owner.name, owner.password, 60)
    with pytest.raises(LoginError, match="Sudo"):
        logins.extend_session(site.create_account("member", owner.group_id).build_settings(), short_key, 3600)
    service = site.create_account("service", owner.group_id, is_group_owner=True).build_settings()
    long_key = logins.extend_session(service, short_key, 3600)
    logins.end_session(service, short_key)
    for _ in range(2):
        assert fetch_user(service.with_session_key(long_key)).name == owner.name
    logins.end_session(service, long_key)
    with pytest.raises(LoginError):
        fetch_user(service.with_session_key(long_key))


def test_image_visibility_follows_joined_user(site, owner, lab):
    outsider, ids = site.create_account("outsider", site.create_group()), set(lab.harness.ids.values())
    service = site.root.build_settings()
    assert (
        logins.filter_visible_images(service.with_session_key(owner.client.getSessionId()), {*ids, 10**12})
        == ids
    )
    assert (
        logins.filter_visible_images(service.with_session_key(outsider.client.getSessionId()), ids) == set()
    )


@pytest.mark.parametrize("as_admin", [True, False])
def test_sudo_writes_as_the_owner_in_a_private_group(standin, site, as_admin):
    owner = site.create_account("owner", site.create_group("rw----"))
    service = site.root if as_admin else site.create_account("service", owner.group_id, is_group_owner=True)
    harness = OmeroHarness(owner)
    harness.create(build_sample_slides())
    sessions = set(standin.sessions.open)
    with harness.with_account(service).connect() as repository, pytest.raises(FailedError, match="sudo"):
        repository.check_writable(next(repository.entries()))
    RepositoryClient(harness.with_account(service, sudo=True)).write(build_sample_change())
    assert [
        (region.author, region.removable) for region in get_predictions(RepositoryClient(harness).read())
    ] == [(owner.name, True)] * 3
    assert set(standin.sessions.open) <= sessions


def test_sudo_without_permission_fails_slide(site, owner, lab):
    member = site.create_account("member", owner.group_id)
    with pytest.raises(FailedError, match=f"Cannot act as {owner.name}"):
        RepositoryClient(lab.harness.with_account(member, sudo=True)).read()
