"""The stand-in server, with setup methods that the client API lacks, such as importing a pyramid."""

import math
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import Glacier2
import Ice
import omero
import omero.all
import omero.model
import omero.ObjectFactoryRegistrar
from omero.rtypes import rbool, rstring

from tests.omero_standin import rights
from tests.omero_standin.database import Database
from tests.omero_standin.dispatch import Faults, build_servant
from tests.omero_standin.saving import get_enumeration
from tests.omero_standin.scripts import ScriptState
from tests.omero_standin.services import Factory
from tests.omero_standin.sessions import Router, Sessions, get_default_group
from tests.omero_standin.stores import insert_image

HOST = "127.0.0.1"


def make_certificate(directory, address=HOST):
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -keyout key.pem -out ca.pem"
    names = ["-subj", f"/CN={address}", "-addext", f"subjectAltName=IP:{address}"]
    bundle = "pkcs12 -export -inkey key.pem -in ca.pem -passout pass:standin -out server.p12"
    for arguments in ([*command.split(), *names], bundle.split()):
        subprocess.run(["openssl", *arguments], cwd=directory, check=True, capture_output=True)
    return Path(directory, "ca.pem")


class StandIn:
    """An OMERO stand-in on loopback, TLS only. `gaps` lists requests for unimplemented features."""

    host = HOST

    def __init__(self, port=0, certified_address=HOST):
        self.db, self.sessions, self.faults, self.scripts = Database(), Sessions(), Faults(), ScriptState()
        self.calls, self.gaps, self.logins = [], [], []
        self.spans = []  # (start, end) time of each call
        self.root_password = uuid.uuid4().hex
        # With an upgrade URL, logging in to OMERO.web would call an outside host.
        self.config = {"omero.version": "5.6.16", "omero.mail.config": "false", "omero.upgrades.url": ""}
        self.config["omero.sessions.max_user_time_to_live"] = "0"
        self.config["omero.sessions.max_user_time_to_idle"] = "6000000"
        for name in ("system", "user", "guest"):
            self.add_group(name, rights.PRIVATE)
        self.add_user("root", self.root_password, rights.SYSTEM_GROUP_ID)
        self.add_user("guest", "guest", 2)
        for name in ("uint8", "uint16", "float"):
            get_enumeration(self.db, "PixelsType", name)
        self._certificate_directory = tempfile.mkdtemp(prefix="omero-standin-")
        self.ca_file = make_certificate(self._certificate_directory, certified_address)
        self._listen(port)

    def _listen(self, port):
        initialization_data = Ice.InitializationData()
        initialization_data.properties = Ice.createProperties()
        for key, value in {
            "Ice.ACM.Close": "0",
            "Ice.IPv6": "0",
            "Ice.MessageSizeMax": "65536",
            "Ice.Plugin.IceSSL": "IceSSL:createIceSSL",
            "Ice.ThreadPool.Server.Size": "24",
            "Ice.Warn.Dispatch": "0",
            "IceSSL.CertFile": "server.p12",
            "IceSSL.DefaultDir": self._certificate_directory,
            "IceSSL.Password": "standin",
            "IceSSL.VerifyPeer": "0",
        }.items():
            initialization_data.properties.setProperty(key, value)
        self._communicator = Ice.initialize(initialization_data)
        omero.ObjectFactoryRegistrar.registerObjectFactory(self._communicator, None)
        for factory in omero.rtypes.ObjectFactories.values():
            factory.register(self._communicator)
        self.adapter = self._communicator.createObjectAdapterWithEndpoints(
            "standin", f"ssl -h {HOST} -p {port}"
        )
        self.port = self.adapter.getEndpoints()[0].getInfo().port
        self.adapter.add(
            build_servant(Glacier2.Router, Router(), self), Ice.Identity("router", "OMERO.Glacier2")
        )
        self.adapter.addDefaultServant(
            build_servant(omero.api.ServiceFactory, Factory(self), self), "session"
        )
        self.adapter.activate()

    def add(self, skeleton, implementation, session=None, category=""):
        """Register a servant and return its proxy. With `session`, it is an active service until `release`."""
        identity = Ice.Identity(str(uuid.uuid4()), session.key if session else category)
        if session:
            session.services.add(identity.name)
        proxy = self.adapter.add(build_servant(skeleton, implementation, self), identity)
        module = getattr(omero, skeleton.ice_staticId().split("::")[2])
        return getattr(module, skeleton.__name__ + "Prx").uncheckedCast(proxy)

    def release(self, identity):
        self.adapter.remove(identity)
        if session := self.sessions.open.get(identity.category):
            session.services.discard(identity.name)

    def add_group(self, name, level=rights.READ_ANNOTATE):
        group = self.db.insert("ExperimenterGroup", name=rstring(name), ldap=rbool(False))
        group.level = level
        return group.id

    def add_user(self, name, password, *group_ids):
        """Add a user and return the id. `group_ids[0]` is the default group. Group 0 is for administrators."""
        names = dict.fromkeys(("omeName", "firstName", "lastName"), rstring(name))
        user = self.db.insert("Experimenter", ldap=rbool(False), **names)
        for group_id in dict.fromkeys((*group_ids, rights.USER_GROUP_ID)):
            group = self.db.get("ExperimenterGroup", group_id)
            self.db.insert("GroupExperimenterMap", parent=group, child=user, owner=rbool(False))
        self.sessions.passwords[name] = password
        return user.id

    def set_group_owner(self, user_id, group_id):
        for link in self.db.get("Experimenter", user_id).list_referrers("GroupExperimenterMap", "child"):
            if link.fields["parent"].id == group_id:
                self.db.write(link, {"owner": rbool(True)})

    def add_dataset(self, owner, name="slides"):
        user = self.db.find_by_field("Experimenter", "omeName", owner)
        return self.db.insert("Dataset", user, get_default_group(user), name=rstring(name)).id

    def add_image(self, owner, name, source, spacing_um=(1.0, 1.0), dataset_id=None):
        """Add an image with the pixels of `source` (`ArrayPixels` or `SlidePixels`), and return its id."""
        user = self.db.find_by_field("Experimenter", "omeName", owner)
        dataset = self.db.get("Dataset", dataset_id)
        group = dataset.group if dataset else get_default_group(user)
        sizes = {
            f"physicalSize{axis}": omero.model.LengthI(size, "MICROMETER")
            for axis, size in zip("XY", spacing_um or (), strict=False)
        }
        image = insert_image(self.db, user, group, name, source, **sizes)
        if dataset:
            self.db.insert("DatasetImageLink", user, group, parent=dataset, child=image)
        return image.id

    def count_round_trips(self):
        """Return the length of the longest sequence of non-overlapping calls in `spans`."""
        count, last_end = 0, -math.inf
        for start, end in sorted(self.spans, key=lambda span: span[1]):
            if start >= last_end:
                count, last_end = count + 1, end
        return count

    def stop(self):
        self._communicator.destroy()
        shutil.rmtree(self._certificate_directory)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
