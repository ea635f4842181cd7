"""The services behind the script menu. The scripts themselves run in the real `omero.processor`."""

import hashlib
import posixpath

import omero
import omero.grid
from omero.rtypes import rlong, robject, rstring

from tests.omero_standin.dispatch import build_server_error
from tests.omero_standin.loading import Loader
from tests.omero_standin.rights import USER_GROUP_ID
from tests.omero_standin.saving import get_enumeration
from tests.omero_standin.stores import Stateful, get_visible_row

_SCRIPT_TYPE = "text/x-python"


class ScriptState:
    def __init__(self):
        self.processor = self.processor_connection = None
        self.script_of_job = {}
        self.parameters = {}  # by script hash, as in the server's ParamsCache
        self.timeout_ms = 3_600_000  # omero.scripts.timeout


class SharedResources:
    def __init__(self, state):
        self.state = state

    def addProcessor(self, call, processor):
        self.state.processor = call.create_callback_proxy(processor, omero.grid.ProcessorPrx)
        self.state.processor_connection = call.current.con

    def removeProcessor(self, call, processor):
        self.state.processor = None


class Scripts:
    def __init__(self, state):
        self.state = state

    def uploadOfficialScript(self, call, path, text):
        if not call.access.is_admin:
            raise build_server_error(omero.SecurityViolation, "Only administrators upload official scripts")
        if self.getScriptID(call, path) >= 0:
            raise build_server_error(
                omero.ApiUsageException, f"Use editScript to modify existing official scripts: {path}"
            )
        directory, name = posixpath.split(posixpath.join("/", path))
        script = call.db.insert(
            "OriginalFile",
            call.access.user,
            call.db.get("ExperimenterGroup", USER_GROUP_ID),
            path=rstring(directory + "/"),
            name=rstring(name),
            mimetype=rstring(_SCRIPT_TYPE),
        )
        self._store_script(call, script, text)
        return script.id

    def editScript(self, call, file, text):
        script = get_visible_row(call, "OriginalFile", file.id.val)
        if not call.access.can_edit(script):
            raise build_server_error(omero.SecurityViolation, "Only administrators edit official scripts")
        self._store_script(call, script, text)

    def getScriptID(self, call, path):
        full_path = posixpath.join("/", path)
        return next(
            (
                row.id
                for row in self._list_scripts(call)
                if row.value("path") + row.value("name") == full_path
            ),
            -1,
        )

    def getScripts(self, call):
        return [Loader(call.access).load(row) for row in self._list_scripts(call)]

    def getScriptText(self, call, script_id):
        return call.db.files[script_id].decode()

    def validateScript(self, call, job, accepted):
        return Loader(call.access).load(self.state.script_of_job[job.id.val])

    def getParams(self, call, script_id):
        script_hash = get_visible_row(call, "OriginalFile", script_id).value("hash")
        parameters = self.state.parameters.get(script_hash)
        if parameters is None or omero.constants.namespaces.NSDYNAMIC in (parameters.namespaces or []):
            job, session = self._create_job(call, script_id, "ParseJob")
            parameters = self.state.parameters[script_hash] = self.state.processor.parseJob(session.key, job)
        return parameters

    def runScript(self, call, script_id, inputs, wait_s):
        parameters = self.getParams(call, script_id)
        job, session = self._create_job(call, script_id, "ScriptJob")
        session.inputs = dict(inputs or {})
        identity = self.state.processor.processJob(session.key, parameters, job).ice_getIdentity()
        process = omero.grid.ProcessPrx.uncheckedCast(self.state.processor_connection.createProxy(identity))
        # OMERO.web's Activities panel identifies script processes by this category.
        return call.server.add(
            omero.grid.ScriptProcess, ScriptProcess(process, job, session), category="ProcessCallback"
        )

    def _list_scripts(self, call):
        return [row for row in call.db.rows("OriginalFile") if row.value("mimetype") == _SCRIPT_TYPE]

    def _store_script(self, call, script, text):
        content = call.db.files[script.id] = bytearray(text.encode())
        call.db.write(
            script, {"hash": rstring(hashlib.sha1(content).hexdigest()), "size": rlong(len(content))}
        )

    def _create_job(self, call, script_id, kind):
        if self.state.processor is None:
            raise build_server_error(omero.NoProcessorAvailable, "No processor available!", processorCount=0)
        user, group = call.access.user, call.access.group or call.session.group
        job = call.db.insert(kind, user, group, status=get_enumeration(call.db, "JobStatus", "Waiting"))
        self.state.script_of_job[job.id] = call.db.get("OriginalFile", script_id)
        session = call.server.sessions.create(user, group, live_ms=self.state.timeout_ms)
        return Loader(call.access).load(job), session


class ScriptProcess(Stateful):
    def __init__(self, process, job, session):
        self.process, self.job, self.session = process, job, session

    def poll(self, call):
        return self.process.poll()

    def registerCallback(self, call, callback):
        pass

    def unregisterCallback(self, call, callback):
        pass

    def getJob(self, call):
        return self.job

    def getResults(self, call, wait_s):
        links = call.db.get("Job", self.job.id.val).list_referrers("JobOriginalFileLink", "parent")
        files = [link.fields["child"] for link in links]
        return self.session.outputs | {
            row.value("name"): robject(Loader(call.access).load(row)) for row in files
        }

    def close(self, call, detach):
        super().close(call)


class JobHandle(Stateful):
    def attach(self, call, job_id):
        self.job = call.db.get("Job", job_id)
        return Loader(call.access).load(self.job.fields["status"])

    def jobFinished(self, call):
        return None

    def setStatus(self, call, status):
        previous_status = self.job.fields["status"].value("value")
        call.db.write(self.job, {"status": get_enumeration(call.db, "JobStatus", status)})
        return previous_status
