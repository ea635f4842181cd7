"""An encrypted OMERO connection with keep-alive, reconnection and error translation."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Self, TypeVar

import Glacier2
import Ice
import omero
import omero.clients

from grading.errors import FailedError, UsageError
from integration.omero.credentials import SESSION_KEY_PATTERN, LoginError, OmeroLogin
from integration.omero.settings import OmeroSettings

ALL_GROUPS = -1
KEEP_ALIVE_INTERVAL_S = 60.0
RETRY_DELAYS_S = (0.0, 1.0, 4.0, 10.0)
_CONNECT_TIMEOUT_MS = 15_000
_CALL_TIMEOUT_MS = 600_000

_T = TypeVar("_T")
_logger = logging.getLogger(__name__)


class ConnectionLostError(FailedError):
    """The connection or session was lost. The last call may or may not have been committed."""


class PermissionDeniedError(FailedError):
    """The server denied a call, because the session lacks the permission."""


class WriteConflictError(FailedError):
    """The server rolled back a write that conflicts with its current state."""


def build_group_context(group_id: int) -> dict[str, str]:
    """Return the Ice call context for `group_id`. Without one, a call sees only the session's group."""
    return {"omero.group": str(group_id)}


def run_concurrently(*calls: Callable[[], Any]) -> list[Any]:
    """Run `calls` in parallel threads and return their results. Wait for all before raising an error."""
    with ThreadPoolExecutor(max(1, len(calls))) as pool:
        futures = [pool.submit(call) for call in calls]
    return [future.result() for future in futures]


class OmeroSession:
    """One logged-in client and its raw service proxies.

    BlitzGateway is not used: it drops TLS after the login and logs the arguments of failed calls.
    """

    def __init__(self, settings: OmeroSettings, login: OmeroLogin) -> None:
        if not login.name or not login.password:
            raise LoginError("OMERO needs both a user name and a password")
        self.client = _create_client(settings)
        try:
            self.factory = self.client.createSession(login.name, login.password)
            if login.is_session:
                # Otherwise the server closes the joined session if this client is the last to disconnect.
                self.factory.detachOnDestroy()
        except BaseException:
            self.close()
            raise
        self.key: str = self.client.getSessionId()
        # The group contexts that together cover everything that this session can read.
        self.read_group_ids: Sequence[int] = (ALL_GROUPS,)

    @cached_property
    def queries(self) -> Any:
        return self.factory.getQueryService()

    @cached_property
    def updates(self) -> Any:
        return self.factory.getUpdateService()

    @cached_property
    def sessions(self) -> Any:
        return self.factory.getSessionService()

    @cached_property
    def admin(self) -> Any:
        return self.factory.getAdminService()

    def close(self) -> None:
        try:
            self.client.closeSession()
        except Ice.Exception as error:
            _logger.debug("The OMERO session was already closed: %s", type(error).__name__)


class OmeroConnection:
    """A thread-safe connection. It raises only slidegrade's errors, with session keys redacted."""

    def __init__(self, settings: OmeroSettings, get_login: Callable[[], OmeroLogin]) -> None:
        self.settings, self._get_login = settings, get_login
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._session: OmeroSession | None = None
        self._unclosed_services: list[tuple[str, Any]] = []
        with self._translate_errors():
            self._get_session()
        threading.Thread(target=self._keep_alive, name="omero-keep-alive", daemon=True).start()

    def read(self, call: Callable[[OmeroSession], _T]) -> _T:
        """Run the idempotent `call`, reconnecting and retrying after each delay in `RETRY_DELAYS_S`."""
        for delay_s in RETRY_DELAYS_S:
            try:
                return self.write(call)
            except ConnectionLostError as error:
                _logger.info("%s. Retrying", error)
                if self._closed.wait(delay_s):
                    raise
        return self.write(call)

    def write(self, call: Callable[[OmeroSession], _T]) -> _T:
        """Run `call` without retries, because a call whose reply was lost may have been committed."""
        with self._translate_errors():
            session = self._get_session()
        try:
            with self._translate_errors():
                return call(session)
        except ConnectionLostError:
            self._discard_session(session)
            raise

    def release(self, session: OmeroSession, service: Any) -> None:
        """Close the store or handle `service`. If the connection is lost, close it after reconnecting."""
        try:
            service.close()
        except Ice.Exception as error:
            _logger.debug("Could not close an OMERO service: %s", type(error).__name__)
            if _is_connection_error(error):
                with self._lock:
                    self._unclosed_services.append((session.key, service))
                    if self._session and self._session is not session:
                        self._close_pending_services(self._session)

    def close(self) -> None:
        """Close pending services and disconnect. A joined session stays open on the server."""
        if self._session is None and self._unclosed_services and not self._closed.is_set():
            with contextlib.suppress(FailedError, LoginError):  # the server closes them with the session
                self.write(lambda _: None)
        self._closed.set()
        if self._session:
            self._discard_session(self._session)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_session(self) -> OmeroSession:
        with self._lock:
            if self._closed.is_set():
                raise FailedError("The OMERO connection is closed")
            if self._session is None:
                self._session = OmeroSession(self.settings, self._get_login())
                self._close_pending_services(self._session)
            return self._session

    def _close_pending_services(self, session: OmeroSession) -> None:
        while self._unclosed_services:
            key, service = self._unclosed_services.pop()
            if key == session.key:
                with contextlib.suppress(Ice.Exception, omero.ClientError):  # it may be closed already
                    service.uncheckedCast(
                        session.client.getCommunicator().stringToProxy(str(service))
                    ).close()

    def _discard_session(self, session: OmeroSession) -> None:
        with self._lock:
            if self._session is not session:
                return
            self._session = None
        session.close()

    def _keep_alive(self) -> None:
        """Ping the server periodically. Reconnect if needed, so that a joined session does not expire."""
        while not self._closed.wait(KEEP_ALIVE_INTERVAL_S):
            try:
                self.write(lambda session: session.factory.keepAlive(None))
            except FailedError as error:
                _logger.debug("OMERO keep-alive failed: %s", error)
            except UsageError:
                return  # retrying a rejected password would lock the account

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (Ice.Exception, omero.ClientError) as error:
            raise _translate_error(error, self.settings.server) from None


def wait_for_response(handle: Any) -> Any:
    """Poll the `handle` of an asynchronous delete request and return its response."""
    deadline, poll_interval_s = time.monotonic() + _CALL_TIMEOUT_MS / 1000, 0.002
    while (response := handle.getResponse()) is None:
        if time.monotonic() > deadline:
            raise FailedError(
                f"Timed out after {_CALL_TIMEOUT_MS // 1000} s deleting the old result. Run this again later"
            )
        time.sleep(poll_interval_s)
        poll_interval_s = min(1.0, poll_interval_s * 2)
    return response


def _create_client(settings: OmeroSettings) -> Any:
    # Ignore ICE_CONFIG, whose file could redirect the password to another host or disable encryption.
    initialization_data = Ice.InitializationData()
    initialization_data.properties = Ice.createProperties()
    host = settings.host.strip("[]")
    properties = {
        "Ice.Default.Router": f'OMERO.Glacier2/router:ssl -p {settings.port} -h "{host}"',
        "Ice.Default.InvocationTimeout": _CALL_TIMEOUT_MS,
        "Ice.Override.ConnectTimeout": _CONNECT_TIMEOUT_MS,
        "Ice.Override.Secure": 1,
    }
    if settings.ca_file:
        properties |= {
            "IceSSL.CAs": settings.ca_file.absolute(),
            "IceSSL.CheckCertName": int(settings.check_host_name),
            "IceSSL.VerifyPeer": 1,
        }
    for key, value in properties.items():
        initialization_data.properties.setProperty(key, str(value))
    try:
        client = omero.client(id=initialization_data)
    except Ice.PluginInitializationException as error:
        raise UsageError(f"Cannot use {settings.ca_file} as OMERO's CA file: {error.reason}") from None
    client.setAgent("slidegrade")
    return client


def _is_connection_error(error: Exception) -> bool:
    # Ice.UnknownException is a LocalException, but reports a reply from the server.
    is_reply = isinstance(error, Ice.UnknownException | Ice.MemoryLimitException)
    return isinstance(error, Ice.LocalException | omero.SessionException | omero.ClientError) and not is_reply


def _translate_error(error: Exception, server: str) -> Exception:
    texts = (getattr(error, name, None) for name in ("message", "reason", "unknown"))
    text = next((text.strip() for text in texts if isinstance(text, str) and text.strip()), "")
    detail = SESSION_KEY_PATTERN.sub("…", text.partition("\n")[0][:300]) or type(error).__name__
    if isinstance(error, Glacier2.PermissionDeniedException):
        return LoginError(f"{server} refused the login: the password is wrong, or the session has ended")
    if isinstance(error, Glacier2.CannotCreateSessionException):
        return FailedError(f"{server} cannot start a session now: {detail}")
    if isinstance(error, Ice.SecurityException):
        return UsageError(f"No trusted connection to {server} could be made, so no login was sent: {detail}")
    if _is_connection_error(error):
        return ConnectionLostError(f"No connection to the OMERO server {server} ({type(error).__name__})")
    if isinstance(error, omero.MissingPyramidException):
        return FailedError("OMERO has not built this image's pyramid yet. Run this again later")
    if isinstance(error, omero.ConcurrencyException):
        return FailedError(f"OMERO is busy ({detail}). Run this again later")
    if isinstance(error, omero.SecurityViolation):
        return PermissionDeniedError(f"OMERO does not allow this: {detail}")
    if isinstance(error, omero.ValidationException) and not isinstance(error, omero.QueryException):
        return WriteConflictError(f"OMERO did not accept this: {detail}")
    return FailedError(f"OMERO failed: {detail}")
