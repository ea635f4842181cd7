"""Targets and settings, which need no omero-py."""

import subprocess
import sys

import pytest
from pydantic import ValidationError

from grading.errors import MissingExtraError, UsageError
from integration.access import Access
from integration.omero.address import OmeroAddress
from integration.omero.credentials import get_configured_login, get_settings_path, resolve_settings
from integration.omero.settings import OmeroSettings
from integration.targets import connect

ADDRESS = OmeroAddress.parse("omero://here.invalid/Image:1")


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("omero://host/Dataset:51", OmeroAddress("host", None, "Dataset", 51)),
        ("OMERO://Host.Lab:14064/project:2/", OmeroAddress("host.lab", 14064, "Project", 2)),
        ("omero://[::1]:5/Group:0", OmeroAddress("[::1]", 5, "Group", 0)),
    ],
)
def test_valid_targets_are_parsed(target, expected):
    assert OmeroAddress.parse(target) == expected


@pytest.mark.parametrize(
    "target",
    [
        "omero://user:secret@host/Image:1",
        "omero://user:secret/Image:1",
        "omero://host/Image:1?password=secret",
        "omero://host/Plate:1",
        "omero://host/Image:-1",
        "omero://host/Image:99999999999999999999",
        "omero://host:70000/Image:1",
        "omero://host -p 1/Image:1",
        "omero:///Image:1",
        "omero://host",
    ],
)
def test_invalid_target_is_not_echoed_in_error(target):
    with pytest.raises(UsageError) as error:
        connect(target, Access())
    assert "secret" not in str(error.value) and "OMERO target" in str(error.value)


def test_missing_omero_py_raises_missing_extra_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "omero", None)
    with pytest.raises(MissingExtraError, match="omero"):
        connect("omero://here.invalid/Image:1", Access())


def test_the_plugin_and_settings_do_not_import_omero_py():
    code = (
        "import sys, integration.omero.credentials; sys.exit('omero' in sys.modules or 'Ice' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_secrets_are_absent_from_repr_and_errors():
    settings = OmeroSettings(host="here.invalid", user="service", password="secret").with_session_key(
        "other-secret"
    )
    assert "secret'" not in repr(settings) and settings.password is None
    with pytest.raises(ValidationError) as error:
        OmeroSettings(host="here.invalid", password="secret")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("target", ["omero://there.invalid/Image:1", "omero://here.invalid:1/Image:1"])
def test_explicit_settings_apply_only_to_their_server(target):
    access = Access(options=(("omero", {"host": "here.invalid", "user": "service", "password": "secret"}),))
    assert resolve_settings(ADDRESS, access).user == "service"
    with pytest.raises(UsageError, match=r"Only the OMERO server here\.invalid"):
        resolve_settings(OmeroAddress.parse(target), access)


@pytest.mark.parametrize(
    ("host", "is_used"), [("HERE.invalid:5", True), ("there.invalid", False), ("", False)]
)
def test_environment_credentials_apply_only_to_omero_host(monkeypatch, host, is_used):
    for name, value in {"HOST": host, "USER": "service", "PASSWORD": "secret"}.items():
        monkeypatch.setenv(f"OMERO_{name}", value)
    settings = resolve_settings(ADDRESS, Access())
    assert (get_configured_login(settings) is not None, settings.port) == (is_used, 5 if is_used else 4064)


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "")])
def test_password_file_is_relative_to_settings_file(monkeypatch, encoding, line_end):
    text = '[[server]]\nhost = "there.invalid"\n[[server]]\nhost = "here.invalid"\nuser = "é"\npassword_file = "key"'
    get_settings_path().write_bytes(text.replace("\n", line_end or "\n").encode(encoding))
    get_settings_path().with_name("key").write_bytes(f" pâss {line_end}".encode(encoding))
    monkeypatch.chdir("/")
    login = get_configured_login(resolve_settings(ADDRESS, Access()))
    assert (login.name, login.password) == ("é", " pâss ")
    monkeypatch.setenv("OMERO_HOST", "here.invalid")
    monkeypatch.setenv("OMERO_USER", "another")
    assert get_configured_login(resolve_settings(ADDRESS, Access())) is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[[server]\n", "line 1"),
        (b'host = "a"', r"belongs under \[\[server\]\]"),
        (b'[[server]]\nhost = "a"\npasword = "secret"', "line 3, 'pasword'.*Did you mean 'password'"),
        ('[[server]]\nhost = "a"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_settings_file_reports_cause(content, cause):
    get_settings_path().write_bytes(content)
    with pytest.raises(UsageError, match=cause) as error:
        resolve_settings(ADDRESS, Access())
    assert "secret" not in str(error.value)


def test_ca_file_variable_applies_without_omero_host(monkeypatch):
    monkeypatch.setenv("OMERO_CA_FILE", "ca.pem")
    assert resolve_settings(ADDRESS, Access()).ca_file.name == "ca.pem"
