"""Adapts plain Python objects to Ice's generated skeletons, and injects latency and faults."""

import threading
import time
import traceback
from dataclasses import dataclass
from functools import cached_property

import Ice
import omero
import omero.all

from tests.omero_standin.rights import USER_GROUP_ID, AccessContext

# Operations whose None result is a null return value rather than a void one.
NULLABLE_OPERATIONS = {
    "find",
    "findByQuery",
    "getInput",
    "getOutput",
    "getParams",
    "getResponse",
    "jobFinished",
    "save",
    "validateScript",
}


def build_server_error(kind, message, **fields):
    return kind(serverStackTrace="", serverExceptionClass="standin", message=message, **fields)


def build_unimplemented_error(what):
    """Return the error for a feature that the stand-in lacks. It is recorded in `StandIn.gaps`."""
    return build_server_error(omero.InternalException, f"stand-in lacks {what}")


class Call:
    """The context of one request, passed as the first argument of every operation."""

    def __init__(self, server, current):
        self.server, self.current, self.db = server, current, server.db

    @cached_property
    def client(self):
        client = self.server.sessions.clients.get(self.current.con.toString())
        if client is None:
            raise Ice.ObjectNotExistException()
        return client

    @cached_property
    def session(self):
        return self.server.sessions.touch(self.client.session.key)

    @cached_property
    def access(self):
        session = self.session
        group_id = int(self.current.ctx.get("omero.group", session.group.id))
        if session.sudo_group_ids is not None and group_id not in session.sudo_group_ids:
            raise build_server_error(omero.SecurityViolation, "Group-sudo session cannot change context!")
        group = None if group_id < 0 else self.db.get("ExperimenterGroup", group_id)
        access = AccessContext(session.user, group, session.sudoer)
        if USER_GROUP_ID not in access.groups:  # a deactivated account
            raise build_server_error(omero.SecurityViolation, "No matching roles found")
        if group_id >= 0 and not access.can_enter():
            raise build_server_error(omero.SecurityViolation, f"User is not a member of group {group_id}")
        return access

    def create_callback_proxy(self, proxy, kind):
        """Return a proxy that calls the client over the client's own connection, as Glacier2 does."""
        return kind.uncheckedCast(self.current.con.createProxy(proxy.ice_getIdentity()))


@dataclass
class _ScheduledDisconnect:
    remaining_calls: int
    operations: tuple[str, ...]
    after_commit: bool
    outage: bool


class Faults:
    """Injects latency, disconnections and hooks into client calls."""

    def __init__(self):
        self.delay_s = 0.0
        self.is_down = False  # every call is disconnected
        self.before = {}  # operation -> function, run once before it
        self._disconnect = None
        self._lock = threading.Lock()

    def schedule_disconnect(self, skip_count=0, *operations, after_commit=False, outage=False):
        """Close the connection after `skip_count` calls of `operations` (default: any operation).

        The call is dropped before it runs or, with `after_commit`, before its reply. With `outage`, all later
        calls are dropped until `reset`.
        """
        self._disconnect = _ScheduledDisconnect(skip_count, operations, after_commit, outage)

    @property
    def is_disconnect_pending(self):
        return self._disconnect is not None

    def reset(self):
        self.delay_s, self.is_down, self.before, self._disconnect = 0.0, False, {}, None

    def run(self, operation, connection, invoke):
        time.sleep(self.delay_s)
        if hook := self.before.pop(operation, None):
            hook()
        disconnect = self._take_due_disconnect(operation)
        if not disconnect and not self.is_down:
            return invoke()
        try:
            if disconnect and disconnect.after_commit:
                invoke()
        finally:
            connection.close(True)
        raise Ice.UnknownException("injected disconnect")

    def _take_due_disconnect(self, operation):
        with self._lock:
            disconnect = self._disconnect
            if disconnect is None or (disconnect.operations and operation not in disconnect.operations):
                return None
            disconnect.remaining_calls -= 1
            if disconnect.remaining_calls >= 0:
                return None
            self._disconnect, self.is_down = None, disconnect.outage
            return disconnect


def build_servant(skeleton, implementation, server):
    """Return a servant that dispatches each operation to `implementation.operation(call, *arguments)`."""

    def run(operation, *arguments):
        *arguments, current = arguments
        server.calls.append(operation)
        start_s = time.monotonic()

        def invoke():
            method = getattr(implementation, operation, None)
            if method is None:
                raise build_unimplemented_error(f"{skeleton.__name__}.{operation}")
            return method(Call(server, current), *arguments)

        try:
            return server.faults.run(operation, current.con, invoke)
        except omero.InternalException as exception:
            if exception.message.startswith("stand-in lacks"):
                server.gaps.append(exception.message)
            raise
        except Ice.Exception:
            raise
        except Exception:
            server.gaps.append(traceback.format_exc())
            raise
        finally:
            server.spans.append((start_s, time.monotonic()))

    def wrap_synchronous(operation):
        return lambda _, *arguments: run(operation, *arguments)

    def wrap_asynchronous(operation):
        def method(_, reply, *arguments):
            try:
                result = run(operation, *arguments)
            except Exception as exception:
                reply.ice_exception(exception)
            else:
                reply.ice_response(
                    *([] if result is None and operation not in NULLABLE_OPERATIONS else [result])
                )

        return method

    methods = {}
    for name in dir(skeleton):
        if name.startswith("_op_") and not name.startswith("_op_ice_"):
            operation = name.removeprefix("_op_")
            if hasattr(skeleton, operation + "_async"):
                methods[operation + "_async"] = wrap_asynchronous(operation)
            else:
                methods[operation] = wrap_synchronous(operation)
    return type(skeleton.__name__ + "I", (skeleton,), methods)()
