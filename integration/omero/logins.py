"""Shared connections, and session management for other users: validation, extension and sudo."""

import contextlib
import re
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import omero
import omero.model
import omero.sys
from omero.rtypes import rstring

from grading.errors import FailedError
from integration.access import Access
from integration.omero import queries
from integration.omero.connection import OmeroConnection, OmeroSession, PermissionDeniedError
from integration.omero.credentials import (
    LoginError,
    OmeroLogin,
    format_missing_login_message,
    iter_candidate_logins,
)
from integration.omero.settings import OmeroSettings

_OWNER_IDLE_MS = 600_000
_WEB_AGENT = "OMERO.web"
_USER_GROUP_ID = 1  # of all active accounts
_WRITE_PRIVILEGES = {"WriteOwned", "WriteFile"}
_TIMEOUT_LIMIT_PATTERN = re.compile(r"Cannot modify (timeToLive|timeToIdle) beyond maximum: (\d+)")

# A connection appears once for each active `log_in` context, so the list is its reference count.
_shared_connections: dict[tuple[OmeroSettings, bool], list[OmeroConnection]] = {}
_shared_connections_lock = threading.Lock()


@dataclass(frozen=True)
class OmeroUser:
    """The user of a session."""

    id: int
    name: str
    group: str  # name of the session's group
    is_admin: bool


@contextlib.contextmanager
def log_in(settings: OmeroSettings, access: Access | None = None) -> Iterator[OmeroConnection]:
    """Yield a connection. Without `access`, only the credentials in `settings` are used.

    Concurrent callers with equal settings share one connection, which closes when the last one exits.
    """
    access = access or Access(options=(("omero", settings),))
    key = settings, "omero" in dict(access.options)
    with _shared_connections_lock:
        if connection := next(iter(_shared_connections.get(key, ())), None):
            _shared_connections[key].append(connection)
    if connection is None:
        connection = _connect_with_first_valid_login(settings, access)  # slow, so not locked
        with _shared_connections_lock:
            _shared_connections.setdefault(key, []).append(connection)
    try:
        yield connection
    finally:
        with _shared_connections_lock:
            _shared_connections[key].remove(connection)
            is_last = connection not in _shared_connections[key]
            if not _shared_connections[key]:
                del _shared_connections[key]
        if is_last:
            connection.close()


def open_session(settings: OmeroSettings, name: str, password: str, lifetime_s: float) -> str:
    """Create a session and return its key, so that `password` need not be stored.

    It lasts `lifetime_s`, or less if the server sets `omero.sessions.max_user_time_to_live`.
    """
    timeouts_ms = dict.fromkeys(("timeToLive", "timeToIdle"), _convert_to_ms(lifetime_s))

    def create_session(session: OmeroSession) -> str:
        while True:
            try:
                return str(session.sessions.createUserSession(*timeouts_ms.values(), group).uuid.val)
            except omero.SecurityViolation as error:
                # Only administrators may read the limits from the configuration.
                limit = _TIMEOUT_LIMIT_PATTERN.search(error.message)
                if limit is None or timeouts_ms[limit[1]] <= int(limit[2]):
                    raise
                timeouts_ms[limit[1]] = int(limit[2])

    with _connect(settings, OmeroLogin(name, password)) as connection:
        group = get_user(connection).group
        return connection.write(create_session)


def extend_session(
    settings: OmeroSettings, session_key: str, lifetime_s: float, image_ids: Collection[int] = ()
) -> str:
    """Create a session for the user of `session_key` that lasts `lifetime_s` and can read `image_ids`.

    OMERO allows createUserSession only after a password login, never in a joined session. This therefore
    requires sudo: the user's as an administrator or group owner, or that of the account in `settings`.
    Return the new session's key.
    """
    lifetime_ms, user_settings = _convert_to_ms(lifetime_s), settings.with_session_key(session_key)
    with log_in(user_settings) as user_connection:
        user = get_user(user_connection)
    sudoers = [settings, user_settings] if settings.has_login else [user_settings]
    # An administrator's own sudo comes first, because it retains all their privileges.
    for sudoer in reversed(sudoers) if user.is_admin else sudoers:
        with contextlib.suppress(LoginError), log_in(sudoer) as connection:
            if new_key := _create_sudo_session(connection, user.name, user.group, lifetime_ms, lifetime_ms):
                # A group owner's sudo session is confined to the groups that they own.
                with contextlib.suppress(PermissionDeniedError, LoginError):
                    if not image_ids or filter_visible_images(
                        settings.with_session_key(new_key), image_ids
                    ) == set(image_ids):
                        return new_key
                connection.write(partial(_close_session, session_key=new_key))
    raise LoginError(
        f"To work for {user.name} after their session ends, the configured OMERO account must be able to log "
        "in, and be an administrator with the Sudo privilege or an owner of the images' groups"
    )


def end_session(settings: OmeroSettings, session_key: str) -> None:
    """Close the session `session_key` for all its clients. Do nothing if it is already closed."""
    with contextlib.suppress(LoginError), log_in(settings.with_session_key(session_key)) as connection:
        connection.write(lambda session: _close_session(session, session_key))


def list_web_sessions(settings: OmeroSettings) -> set[int]:
    """Return the ids of the open OMERO.web sessions of the user in `settings`."""
    with log_in(settings) as connection:
        sessions = connection.read(lambda session: session.sessions.getMyOpenAgentSessions(_WEB_AGENT))
    return {session.id.val for session in sessions}


def filter_visible_images(settings: OmeroSettings, image_ids: Collection[int]) -> set[int]:
    """Return the subset of `image_ids` that is visible to the login in `settings`."""
    with log_in(settings) as connection:
        return queries.select_column(connection, queries.build_id_query("Image"), image_ids)


def filter_annotatable_images(settings: OmeroSettings, image_ids: Collection[int]) -> set[int]:
    """Return the subset of `image_ids` that the login in `settings` may annotate."""
    with log_in(settings) as connection:
        (images,) = queries.run_queries(connection, [queries.build_object_query("Image")], image_ids)
    return {image.id.val for image in images if image.details.permissions.canAnnotate()}


def get_user(connection: OmeroConnection) -> OmeroUser:
    """Return the user of `connection`. The result is not cached, so this also validates the session."""
    context = connection.read(lambda session: session.admin.getEventContext())
    if context.userName == "guest":
        raise LoginError("OMERO's guest account cannot be used")
    return OmeroUser(context.userId, context.userName, context.groupName, context.isAdmin)


class OwnerUnavailableError(FailedError):
    """Sudo is permitted, but the image's owner is deactivated or cannot write in the image's group."""


class OwnerConnection(OmeroConnection):
    """A sudo connection as an image's owner. If sudo is denied, only that owner's slides fail."""

    def __init__(self, service_connection: OmeroConnection, user_name: str, group_id: int) -> None:
        self._service_connection, self._user_name = service_connection, user_name
        self._session_key: str | None = None
        self._group_name = queries.run_queries(service_connection, [queries.GROUP_NAMES], [group_id])[0][0][0]
        with contextlib.ExitStack() as stack:
            stack.callback(self._end_last_session)
            with contextlib.suppress(PermissionDeniedError, LoginError):
                super().__init__(service_connection.settings, self._create_login)
                stack.callback(self.close)
                # OMERO creates a sudo session for any user, and checks the membership only in its calls.
                if _can_write(self.read(lambda session: session.admin.getEventContext()), group_id):
                    stack.pop_all()
                    return
        raise OwnerUnavailableError(
            f"Sudo cannot write as {user_name}, who is deactivated or not a member of the group {self._group_name}"
        )

    def close(self) -> None:
        super().close()
        self._end_last_session()

    def _create_login(self) -> OmeroLogin:
        self._end_last_session()
        self._session_key = _create_sudo_session(
            self._service_connection, self._user_name, self._group_name, 0, _OWNER_IDLE_MS
        )
        if self._session_key is None:
            raise FailedError(
                f"Cannot act as {self._user_name} in the group {self._group_name}. That requires an administrator "
                "with the Sudo privilege or an owner of the group"
            )
        return OmeroLogin.from_session_key(self._session_key)

    def _end_last_session(self) -> None:
        key, self._session_key = self._session_key, None
        if key:
            with contextlib.suppress(FailedError, LoginError):  # the idle timeout then closes it
                self._service_connection.write(lambda session: _close_session(session, key))


def _can_write(context: Any, group_id: int) -> bool:
    """Return whether the session with the EventContext `context` can create objects in `group_id`."""
    is_member = group_id in context.memberOfGroups
    has_privileges = set(context.adminPrivileges) >= _WRITE_PRIVILEGES
    return _USER_GROUP_ID in context.memberOfGroups and (is_member or has_privileges)


def _connect_with_first_valid_login(settings: OmeroSettings, access: Access) -> OmeroConnection:
    for login in iter_candidate_logins(settings, access):
        try:
            return _connect(settings, login)
        except LoginError:
            if settings.session_key or not login.is_session:  # only `omero login` has a fallback
                raise
    if "omero" in dict(access.options):  # explicit settings have no fallback
        raise LoginError(
            f"There is no account for {settings.server}. Give `user` and `password_file` under [omero]"
        )
    raise LoginError(format_missing_login_message(settings))


def _connect(settings: OmeroSettings, login: OmeroLogin) -> OmeroConnection:
    return OmeroConnection(settings, lambda: login)


def _convert_to_ms(lifetime_s: float) -> int:
    return max(1, round(lifetime_s * 1000))  # 0 would disable the timeout


def _create_sudo_session(
    connection: OmeroConnection, user_name: str, group_name: str, lifetime_ms: int, idle_ms: int
) -> str | None:
    def create_session(session: OmeroSession) -> str | None:
        principal = omero.sys.Principal(user_name, group_name, "User")
        try:
            return str(session.sessions.createSessionWithTimeouts(principal, lifetime_ms, idle_ms).uuid.val)
        except omero.SecurityViolation:
            return None

    # Safe to retry: a session whose key was lost is unreachable, and expires.
    return connection.read(create_session)


def _close_session(session: OmeroSession, session_key: str) -> None:
    session_model = omero.model.SessionI()
    session_model.uuid = rstring(session_key)
    # Each call decrements the session's reference count and returns the remainder.
    while session.sessions.closeSession(session_model) > 0:
        pass
