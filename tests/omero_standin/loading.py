"""Conversion of rows to model objects. As on the server, objects that were not fetched are unloaded."""

import omero.model

from tests.omero_standin.database import Row, get_inverse_side, get_model_class, get_table_name

DETAILS = {"owner": "owner", "group": "group", "creationEvent": "created", "updateEvent": "updated"}


class Loader:
    """Builds the object graph of one reply, with one object for each row."""

    def __init__(self, access):
        self.access = access
        self._objects = {}
        self._loaded = set()
        self._collections = set()

    def fetch(self, row, collection_name=None):
        self._loaded.add(row)
        if collection_name:
            self._collections.add((row, collection_name))

    def load(self, row):
        self.fetch(row)
        return self.build(row)

    def build(self, row):
        if row in self._objects:
            return self._objects[row]
        is_loaded = row in self._loaded
        model_object = self._objects[row] = get_model_class(row.kind)(row.id, is_loaded)
        if not is_loaded:
            return model_object
        model_object._toggleCollectionsLoaded(False)
        for name, value in row.fields.items():
            setattr(model_object, "_" + name, self.build(value) if isinstance(value, Row) else value)
        for name in model_object._field_info._fields:
            if (row, name) in self._collections:
                members = filter(self.access.can_see, row.list_referrers(*get_inverse_side(row.kind, name)))
                setattr(model_object, f"_{name}Seq", [self.load(member) for member in members])
                setattr(model_object, f"_{name}Loaded", True)
        for name, attribute in DETAILS.items():
            if related := getattr(row, attribute):
                setattr(model_object._details, "_" + name, self.build(related))
        model_object._details._permissions = self._build_permissions(row)
        return model_object

    def _build_permissions(self, row):
        group = row if get_table_name(row.kind) == "ExperimenterGroup" else row.group
        permissions = omero.model.PermissionsI(group.level if group else "rwr-r-")
        can_edit = self.access.can_edit(row)
        allowed = [self.access.can_link(row), can_edit, can_edit, self.access.can_annotate(row), False, False]
        permissions._restrictions = [not is_allowed for is_allowed in allowed]
        return permissions
