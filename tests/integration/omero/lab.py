"""Test data setup through OMERO's client API only, so that the same tests run against a real server."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path

import omero
import omero.clients
import omero.cmd
import omero.model
import omero.sys
from omero.rtypes import rbool, rdouble, rstring, unwrap

from integration.access import Access
from integration.omero.address import DEFAULT_PORT, split_server
from integration.omero.labels import CLIENT_VALUES_NAMESPACE
from integration.omero.settings import OmeroSettings
from integration.targets import connect

ALL_GROUPS = {"omero.group": "-1"}


@dataclass(frozen=True)
class ServerInfo:
    host: str
    port: int
    root_password: str
    ca_file: Path | None

    @classmethod
    def from_environment(cls):
        """Return the real server that SLIDEGRADE_TEST_OMERO names."""
        host, port = split_server(os.environ["SLIDEGRADE_TEST_OMERO"])
        password = os.environ["SLIDEGRADE_TEST_OMERO_ROOT_PASSWORD"]
        ca_file = os.environ.get("SLIDEGRADE_TEST_OMERO_CA")
        return cls(host, port or DEFAULT_PORT, password, Path(ca_file) if ca_file else None)


def build_object(kind, **fields):
    """Return a new model object of type `kind`. Strings and numbers in `fields` are wrapped as RTypes."""
    model_object = getattr(omero.model, kind + "I")()
    for name, value in fields.items():
        if isinstance(value, str | int | float):
            value = rstring(value) if isinstance(value, str) else rdouble(value)
        setattr(model_object, name, value)
    return model_object


def build_reference(kind, row_id):
    return getattr(omero.model, kind + "I")(row_id, False)


def format_points(polygon):
    return " ".join(f"{x},{y}" for x, y in polygon.exterior.coords[:-1])


class OmeroTestSite:
    """Creates groups and accounts with unique names, so that tests can share a server."""

    def __init__(self, server):
        self.server, self._accounts = server, []
        self.root = self._log_in("root", server.root_password, 0)
        self._admin = self.root.sf.getAdminService()

    def create_group(self, level="rwra--"):
        group = build_object("ExperimenterGroup", name=f"lab-{uuid.uuid4().hex[:8]}", ldap=rbool(False))
        group.details.permissions = omero.model.PermissionsI(level)
        return self._admin.createGroup(group)

    def create_account(self, role, *group_ids, is_group_owner=False):
        name, password = f"{role}-{uuid.uuid4().hex[:8]}", uuid.uuid4().hex
        self.create_user(name, password, *group_ids, is_group_owner=is_group_owner)
        return self._log_in(name, password, group_ids[0])

    def create_user(self, name, password, *group_ids, is_group_owner=False):
        user = build_object("Experimenter", omeName=name, firstName=name, lastName="test", ldap=rbool(False))
        default_group, *other_groups = (
            build_reference("ExperimenterGroup", group_id) for group_id in (*group_ids, 1)
        )
        user_id = self._admin.createExperimenterWithPassword(
            user, rstring(password), default_group, other_groups
        )
        if is_group_owner:
            self._admin.setGroupOwner(default_group, build_reference("Experimenter", user_id))

    def create_sudo_administrator(self):
        """Create the recommended service account: a restricted administrator with only the Sudo privilege."""
        account = self.create_account("service", 0)
        self._admin.setAdminPrivileges(account.reference, [build_object("AdminPrivilege", value="Sudo")])
        return account

    def remove_from_group(self, account, group_id):
        """Remove `account` from `group_id`. Removal from group 1 deactivates the account."""
        self._admin.removeGroups(account.reference, [build_reference("ExperimenterGroup", group_id)])

    def _log_in(self, name, password, group_id):
        self._accounts.append(Account(self.server, name, password, group_id))
        return self._accounts[-1]

    def close(self):
        for account in self._accounts:
            account.close()


class Account:
    """A logged-in user who performs a viewer's operations. Writes go to the group `group_id`."""

    def __init__(self, server, name, password, group_id):
        self.server, self.name, self.password, self.group_id = server, name, password, group_id
        self.client = omero.client(server.host, server.port)
        self.sf = self.client.createSession(name, password)
        self.reference = build_reference("Experimenter", self.sf.getAdminService().getEventContext().userId)

    def close(self):
        self.client.closeSession()

    @property
    def context(self):
        return {"omero.group": str(self.group_id)}

    def build_settings(self, **fields):
        server = self.server
        login = {"user": self.name, "password": self.password}
        return OmeroSettings(host=server.host, port=server.port, ca_file=server.ca_file, **login | fields)

    def format_target(self, object_name):
        return f"omero://{self.server.host}:{self.server.port}/{object_name}"

    def connect(self, object_name, **fields):
        return connect(
            self.format_target(object_name), Access(options=(("omero", self.build_settings(**fields)),))
        )

    def save(self, model_object):
        return self.sf.getUpdateService().saveAndReturnObject(model_object, self.context)

    def find(self, query, row_id):
        parameters = omero.sys.ParametersI().addId(row_id)
        return self.sf.getQueryService().findAllByQuery(query, parameters, ALL_GROUPS)

    def delete(self, kind, row_id):
        self.client.submit(omero.cmd.Delete2(targetObjects={kind: [row_id]}), ctx=self.context).close(True)

    def create_container(self, kind="Dataset"):
        return self.save(build_object(kind, name="slides")).id.val

    def link(self, parent_kind, parent_id, child_kind, child):
        child = build_reference(child_kind, child) if isinstance(child, int) else child
        table = "Annotation" if child_kind.endswith("Annotation") else child_kind
        return self.save(
            build_object(
                f"{parent_kind}{table}Link", parent=build_reference(parent_kind, parent_id), child=child
            )
        )

    def create_image(self, name, pixels, spacing=(1.0, "MICROMETER"), dataset_id=None):
        height, width, channels = pixels.shape
        parameters = omero.sys.ParametersI().add("name", rstring(pixels.dtype.name))
        pixels_type = self.sf.getQueryService().findByQuery(
            "select t from PixelsType t where t.value = :name", parameters
        )
        create_image = self.sf.getPixelsService().createImage
        image_id = create_image(
            width, height, 1, 1, list(range(channels)), pixels_type, name, "", self.context
        ).val
        store = self.sf.createRawPixelsStore()
        try:
            store.setPixelsId(self.get_pixels(image_id).id.val, True, self.context)
            for channel in range(channels):
                plane = pixels[..., channel].astype(pixels.dtype.newbyteorder(">"))
                store.setPlane(plane.tobytes(), 0, channel, 0, self.context)
            store.save(self.context)
        finally:
            store.close()
        if spacing:
            self.set_spacing(image_id, *spacing)
        if dataset_id:
            self.link("Dataset", dataset_id, "Image", image_id)
        return image_id

    def get_pixels(self, image_id):
        return self.find("select p from Pixels p where p.image.id = :id", image_id)[0]

    def set_spacing(self, image_id, value, unit):
        pixels = self.get_pixels(image_id)
        pixels.physicalSizeX, pixels.physicalSizeY = (omero.model.LengthI(value, unit) for _ in "xy")
        self.save(pixels)

    def create_roi(self, image_id, *shapes, **fields):
        roi = build_object("Roi", image=build_reference("Image", image_id), **fields)
        for shape in shapes:
            roi.addShape(shape)
        return self.save(roi).id.val

    def get_roi(self, annotation):
        query = "select r from Roi r join fetch r.shapes where r.id = :id"
        return self.find(query, int(annotation.id.removeprefix("Roi:")))[0]

    def add_tag(self, image_id, text):
        return self.link(
            "Image", image_id, "TagAnnotation", build_object("TagAnnotation", textValue=text)
        ).child.id.val

    def set_values(self, image_id, values):
        annotation = build_object("MapAnnotation", ns=CLIENT_VALUES_NAMESPACE)
        annotation.setMapValue([omero.model.NamedValue(*pair) for pair in values.items()])
        return self.link("Image", image_id, "MapAnnotation", annotation).child

    def list_annotations(self, row_id, namespace, kind="Image"):
        query = (
            f"select l from {kind}AnnotationLink l join fetch l.child as a left outer join fetch a.file "
            "where l.parent.id = :id order by l.id"
        )
        return [link.child for link in self.find(query, row_id) if unwrap(link.child.ns) == namespace]

    def download(self, annotation):
        store = self.sf.createRawFileStore()
        try:
            store.setFileId(annotation.file.id.val, self.context)
            return store.read(0, annotation.file.size.val, self.context)
        finally:
            store.close()
