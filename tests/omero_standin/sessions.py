"""Logins, reference counts, expiry and sudo, modelled on SessionManagerImpl, SessionBean and SessionI."""

import itertools
import time
import uuid
from dataclasses import dataclass, field

import Glacier2
import Ice
import omero
import omero.model
from omero.rtypes import rlong, rstring

from tests.omero_standin.database import Row
from tests.omero_standin.dispatch import build_server_error
from tests.omero_standin.rights import USER_GROUP_ID

# Glacier2.py rebinds this name to a plain class that Ice cannot serialise.
_SessionNotExistException = next(
    kind for kind in Ice.UserException.__subclasses__() if kind.__name__ == "SessionNotExistException"
)


@dataclass(eq=False)
class Session:
    user: Row
    group: Row
    live_ms: int = 0
    idle_ms: int = 600_000
    references: int = 1
    agent: str | None = None
    sudoer: Row | None = None
    sudo_group_ids: set | None = (
        None  # the only permitted group contexts, if `sudoer` lacks the Sudo privilege
    )
    id: int = field(default_factory=itertools.count(1).__next__)
    key: str = field(default_factory=lambda: str(uuid.uuid4()))
    started_s: float = field(default_factory=time.monotonic)
    last_used_s: float = field(default_factory=time.monotonic)
    services: set = field(default_factory=set)  # names of open stores and handles
    inputs: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)

    @property
    def has_expired(self):
        now_s = time.monotonic()
        return (
            0 < self.live_ms < (now_s - self.started_s) * 1000
            or 0 < self.idle_ms < (now_s - self.last_used_s) * 1000
        )

    def to_model(self):
        session = omero.model.SessionI(self.id, True)
        session.uuid, session.timeToIdle, session.timeToLive = (
            rstring(self.key),
            rlong(self.idle_ms),
            rlong(self.live_ms),
        )
        return session


@dataclass
class Client:
    """One connection to a session."""

    session: Session
    has_password: bool
    closes_session: bool = True


class Sessions:
    def __init__(self):
        self.open = {}  # by key
        self.clients = {}  # by connection
        self.passwords = {}  # by user name

    def create(self, user, group=None, **fields):
        session = Session(user, group or get_default_group(user), **fields)
        self.open[session.key] = session
        return session

    def find(self, key):
        session = self.open.get(key)
        if session and session.has_expired:
            self.open.pop(key, None)
            return None
        return session

    def touch(self, key):
        session = self.find(key)
        if session is None:
            raise build_server_error(omero.RemovedSessionException, f"No context for {key}")
        session.last_used_s = time.monotonic()
        return session

    def disconnect(self, connection_name):
        client = self.clients.pop(connection_name, None)
        if client:
            client.session.references -= 1
            if client.closes_session and client.session.references < 1:
                self.open.pop(client.session.key, None)
        return client


def get_default_group(user):
    groups = [link.fields["parent"] for link in user.list_referrers("GroupExperimenterMap", "child")]
    return next(group for group in groups if group.id != USER_GROUP_ID)


class _DisconnectCallback(Ice.ConnectionCallback):
    def __init__(self, sessions, name):
        self.sessions, self.name = sessions, name

    def heartbeat(self, connection):
        pass

    def closed(self, connection):
        self.sessions.disconnect(self.name)


class Router:
    """Glacier2. With no client proxy, all traffic stays on the connection that the client opened."""

    def getClientProxy(self, call):
        return None

    def getServerProxy(self, call):
        return call.server.adapter.createProxy(Ice.Identity("dummy", "callback"))

    def addProxies(self, call, proxies):
        return []

    def getCategoryForClient(self, call):
        return "callback"

    def getSessionTimeout(self, call):
        return 600

    def getACMTimeout(self, call):
        return 0

    def refreshSession(self, call):
        pass

    def createSession(self, call, name, password):
        sessions = call.server.sessions
        call.server.logins.append(name)
        if name == password and (session := sessions.find(name)):
            session.references += 1
        elif sessions.passwords.get(name) == password:
            user = call.db.find_by_field("Experimenter", "omeName", name)
            session = sessions.create(user, agent=call.current.ctx.get("omero.agent"))
        else:
            raise Glacier2.PermissionDeniedException("Password check failed")
        connection = call.current.con
        sessions.clients[connection.toString()] = Client(session, has_password=name != session.key)
        connection.setCallback(_DisconnectCallback(sessions, connection.toString()))
        return Glacier2.SessionPrx.uncheckedCast(
            call.server.adapter.createProxy(Ice.Identity(session.key, "session"))
        )

    def destroySession(self, call):
        if not call.server.sessions.disconnect(call.current.con.toString()):
            raise _SessionNotExistException()


class SessionService:
    def getSession(self, call, key):
        return call.server.sessions.touch(key).to_model()

    def getMyOpenAgentSessions(self, call, agent):
        sessions = filter(None, map(call.server.sessions.find, list(call.server.sessions.open)))
        return [
            session.to_model()
            for session in sessions
            if (session.user, session.agent) == (call.session.user, agent)
        ]

    def closeSession(self, call, model):
        session = call.server.sessions.find(model.uuid.val)
        if session is None:
            return -1
        session.references -= 1
        if session.references > 0:
            return session.references
        del call.server.sessions.open[session.key]
        return -2

    def createUserSession(self, call, live_ms, idle_ms, group_name):
        if not call.client.has_password:
            raise build_server_error(
                omero.SecurityViolation, "Bad authentication credentials for this action."
            )
        group = call.db.find_by_field("ExperimenterGroup", "name", group_name)
        config = call.server.config
        if int(config["omero.sessions.max_user_time_to_live"]):  # it also enables the idle limit
            for name, timeout_ms in (("Live", live_ms), ("Idle", idle_ms)):
                max_ms = int(config[f"omero.sessions.max_user_time_to_{name.lower()}"])
                if not 0 < timeout_ms <= max_ms:
                    raise build_server_error(
                        omero.SecurityViolation, f"Cannot modify timeTo{name} beyond maximum: {max_ms}"
                    )
        return call.server.sessions.create(
            call.session.user, group, live_ms=live_ms, idle_ms=idle_ms
        ).to_model()

    def createSessionWithTimeouts(self, call, principal, live_ms, idle_ms):
        user = call.db.find_by_field("Experimenter", "omeName", principal.name)
        if user is None:
            raise build_server_error(omero.ApiUsageException, f"No such experimenter: {principal.name}")
        group = call.db.find_by_field("ExperimenterGroup", "name", principal.group) or get_default_group(user)
        group_ids = None
        if "Sudo" not in call.access.privileges:
            group_ids = {group_id for group_id, is_owner in call.access.groups.items() if is_owner}
            if group.id not in group_ids:
                raise build_server_error(
                    omero.SecurityViolation, f"Group sudo is not permitted for group {principal.group}"
                )
        # The server checks the membership of `user` in each call of the new session, not here.
        sudoer = call.session.sudoer or call.session.user
        return call.server.sessions.create(
            user, group, live_ms=live_ms, idle_ms=idle_ms, sudoer=sudoer, sudo_group_ids=group_ids
        ).to_model()

    def getInput(self, call, key, name):
        return call.server.sessions.touch(key).inputs.get(name)

    def getInputs(self, call, key):
        return call.server.sessions.touch(key).inputs

    def getInputKeys(self, call, key):
        return list(call.server.sessions.touch(key).inputs)

    def setInput(self, call, key, name, value):
        call.server.sessions.touch(key).inputs[name] = value

    def getOutput(self, call, key, name):
        return call.server.sessions.touch(key).outputs.get(name)

    def getOutputKeys(self, call, key):
        return list(call.server.sessions.touch(key).outputs)

    def setOutput(self, call, key, name, value):
        call.server.sessions.touch(key).outputs[name] = value
