"""Authenticates the administrator by token, and users against the configured OMERO server."""

import logging
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlencode

from grading.errors import SlidegradeError, UsageError
from integration.omero.credentials import LoginError
from integration.omero.settings import OmeroSettings
from integration.primitives.text_files import read_text
from integration.server.config import Config, ServerSettings
from integration.server.queue.ledger import write_private_file

PAGE_LOGIN_TIMEOUT_S = 8 * 3600
_MIN_TOKEN_LENGTH = 16
_MAX_LOGINS = 2000
_MAX_FAILURES, _FAILURE_WINDOW_S = 10, 300

_log = logging.getLogger(__name__)


class LimitExceededError(SlidegradeError):
    """A queue or rate limit is reached (HTTP 429). The same request may succeed later."""


@dataclass(frozen=True)
class Caller:
    """An authenticated OMERO user, or the administrator."""

    name: str
    user_id: int | None = None  # the OMERO experimenter ID; None for the administrator
    session_key: str | None = field(default=None, repr=False)

    @property
    def is_admin(self) -> bool:
        return self.user_id is None

    @property
    def link_query(self) -> str:
        """The query string that restricts a link to this caller's page login."""
        return "" if self.is_admin else f"?{urlencode({'user': self.name})}"


@dataclass(frozen=True)
class PageLogin:
    """A browser session. `form_token` is its CSRF token."""

    caller: Caller
    expires_s: float
    form_token: str = field(default_factory=secrets.token_urlsafe, repr=False)
    web_session_ids: set[int] = field(default_factory=set)  # the user's OMERO.web sessions seen so far


_ADMINISTRATOR = Caller("administrator")


def load_admin_token(settings: ServerSettings) -> str:
    """Read the administrator's token. If `token_file` is not set, generate it on first use."""
    path = settings.token_path
    if settings.token_file is None and not path.exists():
        write_private_file(path, secrets.token_urlsafe(32) + "\n")
    token = read_text(path).strip()
    if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise UsageError(
            f"{path} must hold one line: a token of {_MIN_TOKEN_LENGTH} or more ASCII characters"
        )
    return token


class Authenticator:
    """Validates credentials, raising LoginError for invalid ones. Page logins are stored only in memory."""

    def __init__(self, config: Config) -> None:
        self._token, self._omero_settings = load_admin_token(config.server), config.omero_settings
        self._logins: dict[str, PageLogin] = {}
        self._failure_times: dict[str, list[float]] = {}
        self._lock = threading.Lock()

    def authenticate_token(self, token: str) -> Caller:
        if not secrets.compare_digest(token.strip().encode(errors="replace"), self._token.encode()):
            raise LoginError("That is not the administrator's token")
        return _ADMINISTRATOR

    @contextmanager
    def authenticate_session(self, key: str) -> Iterator[Caller]:
        """Yield the user of `key`. The session stays joined, so a request needs only one OMERO login."""
        settings = self._require_omero_settings()
        from integration.omero.connection import PermissionDeniedError
        from integration.omero.logins import get_user, log_in

        with log_in(settings.with_session_key(key)) as connection:
            try:
                user = get_user(connection)
            except PermissionDeniedError as error:  # OMERO refuses every call of such a session
                raise LoginError(
                    "This account was deactivated or removed from the session's group. Log in again"
                ) from error
            yield Caller(user.name, user.id, key)

    def authenticate_password(self, name: str, password: str) -> Caller:
        """Open an OMERO session for `name`. Raises TooManyError after `_MAX_FAILURES` recent failures."""
        settings = self._require_omero_settings()
        from integration.omero.logins import open_session

        # Failures are counted by account, because behind a proxy all requests share one IP address.
        account, now_s = name.casefold(), time.monotonic()
        with self._lock:
            self._failure_times = {
                other_account: recent_times
                for other_account, times in self._failure_times.items()
                if (recent_times := [failed_s for failed_s in times if now_s - failed_s < _FAILURE_WINDOW_S])
            }
            if len(self._failure_times.get(account, ())) >= _MAX_FAILURES:
                raise LimitExceededError("Too many wrong passwords. Try again in five minutes")
            self._failure_times.setdefault(account, []).append(now_s)
        with (
            self.authenticate_session(open_session(settings, name, password, PAGE_LOGIN_TIMEOUT_S)) as caller,
            self._lock,
        ):
            self._failure_times.pop(account, None)
        return caller

    def log_in(self, caller: Caller) -> str:
        """Create a page login for `caller`, and return its cookie value."""
        cookie, now_s = secrets.token_urlsafe(32), time.time()
        login = PageLogin(caller, now_s + PAGE_LOGIN_TIMEOUT_S)
        self._check_web_sessions(login)
        with self._lock:
            unexpired_logins = [
                (other_cookie, other_login)
                for other_cookie, other_login in self._logins.items()
                if other_login.expires_s > now_s
            ]
            self._logins = dict(unexpired_logins[-_MAX_LOGINS:]) | {cookie: login}
        return cookie

    @contextmanager
    def authenticate_cookie(self, cookie: str, link_user: str | None = None) -> Iterator[PageLogin]:
        """Yield the login of `cookie`. It ends if `link_user` is another user, or with an OMERO.web session."""
        with ExitStack() as stack:
            try:
                login = self._logins.get(cookie)
                if login is None or login.expires_s < time.time():
                    raise LoginError("Log in first")
                if link_user is not None and (login.caller.is_admin or login.caller.name != link_user):
                    raise LoginError("This link belongs to another user")
                if key := login.caller.session_key:
                    stack.enter_context(self.authenticate_session(key))
                self._check_web_sessions(login)
            except LoginError:
                self.log_out(cookie)
                raise
            yield login

    def has_login(self, cookie: str) -> bool:
        return cookie in self._logins

    def log_out(self, cookie: str) -> None:
        """End the login of `cookie`, if any. Succeeds even if OMERO is unreachable."""
        with self._lock:
            login = self._logins.pop(cookie, None)
        if login and login.caller.session_key:
            from integration.omero.logins import end_session

            try:
                end_session(self._require_omero_settings(), login.caller.session_key)
            except SlidegradeError as error:
                _log.warning(
                    "The OMERO session of %s stays open until it expires: %s", login.caller.name, error
                )

    def filter_visible(self, caller: Caller, uris: Iterable[str]) -> set[str]:
        """Return the `uris` that `caller` may read. Not cached, so permission changes apply immediately."""
        if caller.session_key is None:
            return set(uris)
        from integration.omero.logins import filter_visible_images

        settings = self._require_omero_settings()
        prefix = f"omero://{settings.server}/Image:"
        image_ids = {uri: int(uri.removeprefix(prefix)) for uri in uris if uri.startswith(prefix)}
        visible_ids = (
            filter_visible_images(settings.with_session_key(caller.session_key), set(image_ids.values()))
            if image_ids
            else set()
        )
        return {uri for uri, image_id in image_ids.items() if image_id in visible_ids}

    def _check_web_sessions(self, login: PageLogin) -> None:
        """Raise LoginError once any of `web_session_ids` has ended: it may have been this browser's."""
        if key := login.caller.session_key:
            from integration.omero.logins import list_web_sessions

            seen_ids = login.web_session_ids.copy()  # before the query, because requests run concurrently
            open_ids = list_web_sessions(self._require_omero_settings().with_session_key(key))
            if not seen_ids <= open_ids:
                raise LoginError("The OMERO.web login has ended")
            login.web_session_ids.update(open_ids)

    def _require_omero_settings(self) -> OmeroSettings:
        if self._omero_settings is None:
            raise LoginError("This server has no OMERO configured, so only the administrator's token works")
        return self._omero_settings
