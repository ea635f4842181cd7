"""Installs the scripts of `omero_scripts` in OMERO's script menu, and checks their configuration."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING

from pydantic import SecretStr

from grading.errors import SlidegradeError, UsageError
from integration.repository import Finding
from integration.server.config import URL_PATTERN, Config
from integration.server.script_files import append_checksum, is_unedited_script

if TYPE_CHECKING:
    from integration.omero.connection import OmeroSession

_SCRIPT_NAMES = ("Grade_Slides.py", "Grading_Status.py", "Remove_Predictions.py")
_MENU_PATH = "/omero/slidegrade/"


def render_scripts(server_url: str) -> dict[str, str]:
    """Return the source of each script by file name, with SERVER_URL set to `server_url`."""
    if not re.fullmatch(URL_PATTERN, server_url):
        raise UsageError("Give the server's address as http://HOST:PORT or https://HOST")
    url_assignment = f"SERVER_URL = {server_url.rstrip('/')!r}"
    return {
        name: append_checksum(
            re.sub(
                r"(?m)^SERVER_URL = .*",
                lambda _: url_assignment,
                (files("omero_scripts") / name).read_text("utf-8"),
            )
        )
        for name in _SCRIPT_NAMES
    }


def upload_scripts(config: Config, texts: Mapping[str, str], user: str | None, password: str | None) -> None:
    """Upload `texts` as official scripts, visible to all users. Without `user`, use the configured account.

    Raises UsageError, and uploads none, if an installed script was edited.
    """
    if (settings := config.omero_settings) is None:
        raise UsageError("The configuration names no OMERO server. Add an [omero] section")
    config.require_extras()
    from integration.omero.logins import get_user, log_in

    if user and password:
        credentials = {
            "user": user,
            "password": SecretStr(password),
            "password_file": None,
            "session_key": None,
        }
        settings = settings.model_copy(update=credentials)
    with log_in(settings) as connection:
        if not (account := get_user(connection)).is_admin:
            raise UsageError(f"{account.name} is not an OMERO administrator. Name one with --user")
        for name, text in texts.items():
            connection.read(partial(_require_unedited_script, _MENU_PATH + name, text))
        for name, text in texts.items():
            connection.write(partial(_upload_script, _MENU_PATH + name, text))


def diagnose_menu(config: Config) -> Iterator[Finding]:
    """Yield `doctor` findings for the [omero] account, which no target exercises in a menu-only configuration."""
    if config.omero is None:
        return
    if config.server.public_url is None:
        yield Finding(
            "note", "public_url", "Not set, so the scripts reach this server only from the same machine"
        )
    if not config.omero.has_login:
        yield Finding("note", "OMERO account", "There is none, so menu jobs end with their script")
        return
    from integration.omero.logins import get_user, log_in

    try:
        with log_in(config.omero) as connection:
            account = get_user(connection)
    except SlidegradeError as error:
        yield Finding("problem", "OMERO account", str(error))
        return
    if account.is_admin:
        yield Finding("ok", "OMERO account", f"{account.name} is an administrator")
    else:
        limitation = "so menu jobs outlive their script only in groups that it owns"
        yield Finding("note", "OMERO account", f"{account.name} is no administrator, {limitation}")


def _require_unedited_script(path: str, text: str, session: "OmeroSession") -> None:
    script_service = session.factory.getScriptService()
    script_id = script_service.getScriptID(path)
    if script_id >= 0 and not is_unedited_script(script_service.getScriptText(script_id), text):
        raise UsageError(
            f"The script {path} was edited in OMERO, so no script is replaced. "
            f"Save it with `omero script cat {script_id}`, and remove it with `omero script delete {script_id}`."
        )


def _upload_script(path: str, text: str, session: "OmeroSession") -> None:
    import omero.model

    script_service = session.factory.getScriptService()
    if (script_id := script_service.getScriptID(path)) < 0:
        script_service.uploadOfficialScript(path, text)
    else:
        script_service.editScript(omero.model.OriginalFileI(script_id, False), text)
