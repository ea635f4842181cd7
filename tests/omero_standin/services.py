"""The service factory and the stateless services."""

import re

import omero
import omero.api
import omero.cmd
import omero.grid
import omero.model
from omero.rtypes import unwrap

from tests.omero_standin import deleting, hql, scripts, stores
from tests.omero_standin.dispatch import build_server_error, build_unimplemented_error
from tests.omero_standin.loading import Loader
from tests.omero_standin.rights import get_privileges
from tests.omero_standin.saving import Update
from tests.omero_standin.sessions import SessionService


class Factory:
    def __init__(self, server):
        stateless = {
            "getAdminService": (omero.api.IAdmin, Admin()),
            "getConfigService": (omero.api.IConfig, Config()),
            "getContainerService": (omero.api.IContainer, Containers()),
            "getPixelsService": (omero.api.IPixels, stores.PixelsService()),
            "getQueryService": (omero.api.IQuery, Query()),
            "getRoiService": (omero.api.IRoi, Rois()),
            "getScriptService": (omero.api.IScript, scripts.Scripts(server.scripts)),
            "getSessionService": (omero.api.ISession, SessionService()),
            "getUpdateService": (omero.api.IUpdate, Update()),
            "sharedResources": (omero.grid.SharedResources, scripts.SharedResources(server.scripts)),
        }
        for operation, service in stateless.items():
            proxy = server.add(*service)
            setattr(self, operation, lambda call, proxy=proxy: call.session and proxy)

    def createRawPixelsStore(self, call):
        return call.server.add(omero.api.RawPixelsStore, stores.PixelStore(), call.session)

    def createRawFileStore(self, call):
        return call.server.add(omero.api.RawFileStore, stores.FileStore(), call.session)

    def createJobHandle(self, call):
        return call.server.add(omero.api.JobHandle, scripts.JobHandle(), call.session)

    def submit(self, call, request):
        if not isinstance(request, omero.cmd.Delete2):
            raise build_unimplemented_error(type(request).__name__)
        return call.server.add(
            omero.cmd.Handle, deleting.Handle(deleting.delete(call, request)), call.session
        )

    def activeServices(self, call):
        return sorted(call.session.services)

    def detachOnDestroy(self, call):
        call.client.closes_session = False

    def closeOnDestroy(self, call):
        call.client.closes_session = True

    def keepAlive(self, call, proxy):
        return bool(call.session)

    def keepAllAlive(self, call, proxies):
        return call.session and 0

    def setCallback(self, call, callback):
        pass


class Admin:
    def getEventContext(self, call):
        session, access = call.session, call.access
        return omero.sys.EventContext(
            shareId=-1,
            sessionUuid=session.key,
            userId=session.user.id,
            userName=session.user.value("omeName"),
            groupId=session.group.id,
            groupName=session.group.value("name"),
            isAdmin=access.is_admin,
            memberOfGroups=list(access.groups),
            leaderOfGroups=[group_id for group_id, is_owner in access.groups.items() if is_owner],
            adminPrivileges=sorted(access.privileges),
            groupPermissions=omero.model.PermissionsI(session.group.level),
        )

    def getSecurityRoles(self, call):
        return omero.sys.Roles(0, "root", 0, "system", 1, "user", 1, "guest", 2, "guest")

    def getExperimenter(self, call, user_id):
        return Loader(call.access).load(stores.get_visible_row(call, "Experimenter", user_id))

    def getGroup(self, call, group_id):
        return Loader(call.access).load(stores.get_visible_row(call, "ExperimenterGroup", group_id))

    def createGroup(self, call, group):
        self._require_admin(call)
        return call.server.add_group(group.name.val, str(group.details.permissions))

    def createExperimenterWithPassword(self, call, user, password, default_group, other_groups):
        self._require_admin(call)
        group_ids = [group.id.val for group in (default_group, *other_groups)]
        return call.server.add_user(user.omeName.val, password.val, *group_ids)

    def setGroupOwner(self, call, group, user):
        self._require_admin(call)
        call.server.set_group_owner(user.id.val, group.id.val)

    def removeGroups(self, call, user, groups):
        self._require_admin(call)
        for link in call.db.get("Experimenter", user.id.val).list_referrers("GroupExperimenterMap", "child"):
            if link.fields["parent"].id in {group.id.val for group in groups}:
                call.db.remove(link)

    def setAdminPrivileges(self, call, user, privileges):
        self._require_admin(call)
        row = call.db.get("Experimenter", user.id.val)
        denied = get_privileges(row) - {privilege.value.val for privilege in privileges}
        row.fields["config"] = [omero.model.NamedValue(f"AdminPrivilege:{name}", "false") for name in denied]

    def _require_admin(self, call):
        if not call.access.is_admin:
            raise build_server_error(omero.SecurityViolation, "No matching roles found")


class Config:
    def getClientConfigValues(self, call):
        return {}

    def getClientConfigDefaults(self, call):
        return {}

    def getConfigValues(self, call, pattern):
        return {key: value for key, value in call.server.config.items() if re.search(pattern, key)}

    def getConfigValue(self, call, key):
        return call.server.config.get(key, "")

    def getVersion(self, call):
        return "5.6.16-ice36-b1"


class Query:
    def get(self, call, kind, row_id):
        with call.db.lock:
            return Loader(call.access).load(stores.get_visible_row(call, kind.removesuffix("I"), row_id))

    def find(self, call, kind, row_id):
        return self.get(call, kind, row_id) if call.db.get(kind.removesuffix("I"), row_id) else None

    def findAllByQuery(self, call, text, parameters):
        with call.db.lock:
            return hql.parse(text).find_objects(call, parameters)

    def findByQuery(self, call, text, parameters):
        objects_by_id = {item.id.val: item for item in self.findAllByQuery(call, text, parameters)}
        if len(objects_by_id) > 1:
            raise build_server_error(omero.ApiUsageException, "findByQuery found more than one object")
        return next(iter(objects_by_id.values()), None)

    def projection(self, call, text, parameters):
        with call.db.lock:
            return hql.parse(text).projection(call, parameters)


class Containers:
    def getImages(self, call, kind, ids, options):
        if kind != "Image":
            raise build_unimplemented_error(f"getImages of a {kind}")
        text = "select i from Image i join fetch i.pixels p join fetch p.pixelsType where i.id in (:ids)"
        return Query().findAllByQuery(call, text, omero.sys.ParametersI().addIds(ids))


class Rois:
    def findByImage(self, call, image_id, options):
        text = "select distinct r from Roi r join fetch r.shapes where r.image.id = :id order by r.id"
        parameters = omero.sys.ParametersI().addId(unwrap(image_id))
        return omero.api.RoiResult(opts=options, rois=Query().findAllByQuery(call, text, parameters))
