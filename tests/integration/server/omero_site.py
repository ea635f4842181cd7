"""Accounts and images on the OMERO stand-in or a real server, and a Facility configured for it."""

import uuid
from contextlib import closing

from omero.rtypes import rstring

from integration.omero.logins import open_session
from integration.omero.settings import OmeroSettings
from tests.bundles import draw_mosaic
from tests.integration.omero.lab import Account, OmeroTestSite, ServerInfo
from tests.integration.server.support import NECROTIC
from tests.omero_standin import rights

PASSWORD = "a test password"


class OmeroSite:
    """Accounts by role, set up through the client API.

    `owner`, `colleague` and `member` share a group that `head` owns, `stranger` has another, and `service` is
    an administrator. `names` maps each role to its user name, which has a unique suffix on a real server.
    """

    def __init__(self, omero_server, facility, level=rights.READ_ANNOTATE):
        self.omero_server, self.facility = omero_server, facility
        self.server = {name: getattr(omero_server, name) for name in ("host", "port", "ca_file")}
        self.server = {name: value for name, value in self.server.items() if value}
        self.standin = None if isinstance(omero_server, ServerInfo) else omero_server
        suffix = "" if self.standin else f"-{uuid.uuid4().hex[:8]}"
        with closing(OmeroTestSite(omero_server)) as site:
            self.group = site.create_group(level)
            self._groups = dict.fromkeys(("owner", "colleague", "member", "head"), self.group)
            self._groups |= {"stranger": site.create_group(), "service": rights.SYSTEM_GROUP_ID}
            self.names = {role: role + suffix for role in self._groups}
            for role, group in self._groups.items():
                site.create_user(self.names[role], PASSWORD, group, is_group_owner=role == "head")
        with self.log_in("owner") as owner:
            self.dataset = owner.create_container()

    def log_in(self, role):
        """Return a context manager for the `Account` of `role`."""
        return closing(Account(self.omero_server, self.names[role], PASSWORD, self._groups[role]))

    def get_address(self, path):
        return f"omero://{self.omero_server.host}:{self.omero_server.port}/{path}"

    def configure(self, server=(), account="service", **sweep):
        login = {"user": self.names[account], "password": PASSWORD, "web_url": "https://omero.example.org"}
        return self.facility.configure(
            server, self.server | login, target=self.get_address(f"Dataset:{self.dataset}"), **sweep
        )

    def add_image(self, name, layout=NECROTIC, spacing=(1.0, "MICROMETER")):
        with self.log_in("owner") as owner:
            return owner.create_image(name, draw_mosaic(layout), spacing, self.dataset)

    def open_session(self, role):
        return open_session(OmeroSettings(**self.server), self.names[role], PASSWORD, 3600)

    def create_session_headers(self, role):
        return {"X-OMERO-Session": self.open_session(role)}

    def read_snapshot(self, image):
        with self.log_in("owner") as owner, owner.connect(f"Image:{image}") as repository:
            return repository.read(repository.entry(str(image)))

    def list_owners(self, kind):
        """Return the role of the owner of each object of type `kind` in the shared group, oldest first."""
        query = (
            f"select obj from {kind} obj join fetch obj.details.owner "
            "where obj.details.group.id = :id order by obj.id"
        )
        roles = {name: role for role, name in self.names.items()}
        with self.log_in("head") as head:
            return [roles[row.details.owner.omeName.val] for row in head.find(query, self.group)]

    def rename_image(self, image, name):
        with self.log_in("owner") as owner:
            (row,) = owner.find("select image from Image image where image.id = :id", image)
            row.name = rstring(name)
            owner.save(row)

    def delete_image(self, image):
        with self.log_in("owner") as owner:
            owner.delete("Image", image)
