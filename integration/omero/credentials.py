"""Resolution of the settings and credentials for a server. Each source is bound to one host."""

import getpass
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import quote

import platformdirs
from pydantic import BaseModel, ValidationError

from grading.errors import UsageError, format_validation_errors
from integration.access import Access
from integration.formats.toml_file import ONE_OR_MORE, read_settings
from integration.omero.address import DEFAULT_PORT, OmeroAddress
from integration.omero.settings import OmeroSettings
from integration.primitives.text_files import read_text

SESSION_KEY_PATTERN = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ENVIRONMENT_FIELDS = ("host", "user", "password", "password_file", "session_key", "ca_file")


class LoginError(UsageError):
    """The credentials are missing, or OMERO rejected them."""


@dataclass(frozen=True)
class OmeroLogin:
    """A user name and password. To join a session, both are the session key."""

    name: str = field(repr=False)
    password: str = field(repr=False)

    @classmethod
    def from_session_key(cls, session_key: str) -> Self:
        """Return the login that joins the session `session_key`."""
        # OMERO would treat any other string as a user name and password, such as guest/guest.
        if not SESSION_KEY_PATTERN.fullmatch(session_key):
            raise LoginError("That is not an OMERO session key")
        return cls(session_key, session_key)

    @property
    def is_session(self) -> bool:
        return self.name == self.password and bool(SESSION_KEY_PATTERN.fullmatch(self.name))


class _SettingsFile(BaseModel):
    server: Annotated[tuple[OmeroSettings, ...], ONE_OR_MORE] = ()


def get_settings_path() -> Path:
    """Return the path of omero.toml: $SLIDEGRADE_OMERO_SETTINGS, or the user's default."""
    default_path = platformdirs.user_config_path("slidegrade", appauthor=False) / "omero.toml"
    return Path(os.environ.get("SLIDEGRADE_OMERO_SETTINGS") or default_path)


def resolve_settings(address: OmeroAddress, access: Access) -> OmeroSettings:
    """Return the settings for the server of `address`.

    `access.options["omero"]` takes precedence. Otherwise OMERO_* variables override the settings file.
    """
    explicit_settings = dict(access.options).get("omero")
    if explicit_settings is not None:
        settings = _validate_settings(explicit_settings, "The OMERO settings")
        if not settings.matches_server(address.host, address.port):
            raise UsageError(
                f"Only the OMERO server {settings.server} is configured, and this target is elsewhere"
            )
        return settings
    variables = {
        name: value for name in _ENVIRONMENT_FIELDS if (value := os.environ.get(f"OMERO_{name.upper()}"))
    }
    fields: dict[str, Any] = {}
    if "host" not in variables:
        # OMERO_CA_FILE is not a secret, and ignoring it would silently disable certificate verification.
        fields = {name: value for name, value in variables.items() if name == "ca_file"}
    else:
        settings = _validate_settings({"host": variables["host"]}, "OMERO_HOST")
        if settings.matches_server(address.host, address.port):
            fields = variables | {"host": settings.host, "port": settings.port}
    port = fields.get("port", address.port)
    stored = next(
        (candidate for candidate in _read_stored_settings() if candidate.matches_server(address.host, port)),
        None,
    )
    defaults = stored.model_dump() if stored else {"host": address.host, "port": port or DEFAULT_PORT}
    is_other_user = fields.get("user", defaults.get("user")) != defaults.get("user")
    if is_other_user or fields.keys() & {"password", "password_file", "session_key"}:
        defaults |= {"password": None, "password_file": None, "session_key": None}
    return _validate_settings(defaults | fields, "The OMERO_ variables")


def get_configured_login(settings: OmeroSettings) -> OmeroLogin | None:
    """Return the login in `settings`, or None if they contain no credentials."""
    if settings.session_key:
        return OmeroLogin.from_session_key(settings.session_key.get_secret_value())
    if settings.user and settings.password:
        return OmeroLogin(settings.user, settings.password.get_secret_value())
    if settings.user and settings.password_file:
        return OmeroLogin(settings.user, read_text(settings.password_file).rstrip("\n"))
    return None


def iter_candidate_logins(settings: OmeroSettings, access: Access) -> Iterator[OmeroLogin]:
    """Yield the logins to try, in order. A configured login has no fallback."""
    if login := get_configured_login(settings):
        yield login
        return
    if "omero" not in dict(access.options):
        yield from _find_cli_logins(settings)
    if access.interactive:
        yield _prompt_for_login(settings)


def format_missing_login_message(settings: OmeroSettings) -> str:
    """Return the error message for a server without usable credentials."""
    return (
        f"There is no live login for the OMERO server {settings.server}. Run `omero login`, or set "
        f"OMERO_HOST={settings.server} with OMERO_USER and OMERO_PASSWORD, or add the server to {get_settings_path()}"
    )


def _read_stored_settings() -> tuple[OmeroSettings, ...]:
    path = get_settings_path()
    return read_settings(path, _SettingsFile).server if path.exists() else ()


def _validate_settings(fields: object, source: str) -> OmeroSettings:
    try:
        return OmeroSettings.model_validate(fields)
    except ValidationError as error:
        raise UsageError(f"{source}: {format_validation_errors(error.errors())}") from None


def _find_cli_logins(settings: OmeroSettings) -> Iterator[OmeroLogin]:
    """Yield the session that `omero login` stored for the host, port and user of `settings`."""
    from omero.util import get_omero_userdir

    # Read the files directly, because omero-py's SessionsStore creates directories on lookup.
    sessions_directory = Path(os.environ.get("OMERO_SESSIONDIR") or Path(get_omero_userdir(), "sessions"))
    for host_directory in sessions_directory.glob("*"):
        if host_directory.name.lower() != quote(settings.host, safe="").lower():
            continue
        try:
            user = settings.user or (host_directory / "._LASTUSER_").read_text().strip()
            session_key = (host_directory / user / "._LASTSESS_").read_text().strip()
            lines = (host_directory / user / session_key).read_text().splitlines()
        except OSError:  # logged out
            continue
        ports = [line.removeprefix("omero.port=") for line in lines if line.startswith("omero.port=")]
        if (ports or [str(DEFAULT_PORT)]) == [str(settings.port)]:
            yield OmeroLogin.from_session_key(session_key)


def _prompt_for_login(settings: OmeroSettings) -> OmeroLogin:
    user = settings.user
    try:
        if not user:
            # Prompt on stderr, because stdout may carry JSON.
            print(f"OMERO user on {settings.server}: ", end="", file=sys.stderr, flush=True)
            user = input().strip()
        return OmeroLogin(user, getpass.getpass(f"Password of {user} on {settings.server}: "))
    except EOFError:
        raise LoginError(format_missing_login_message(settings)) from None
