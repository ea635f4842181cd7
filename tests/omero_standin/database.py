"""An in-memory database. Its types and fields come from omero-py's generated model."""

import itertools
import threading
import time
from collections import defaultdict
from functools import cache

import omero.model
from omero.rtypes import rlong, rtime

# The inverse side of each collection: (table, foreign key field).
_COLLECTIONS = {
    ("Dataset", "imageLinks"): ("DatasetImageLink", "parent"),
    ("Dataset", "projectLinks"): ("ProjectDatasetLink", "child"),
    ("Experimenter", "groupExperimenterMap"): ("GroupExperimenterMap", "child"),
    ("ExperimenterGroup", "groupExperimenterMap"): ("GroupExperimenterMap", "parent"),
    ("Folder", "roiLinks"): ("FolderRoiLink", "parent"),
    ("Image", "datasetLinks"): ("DatasetImageLink", "child"),
    ("Image", "pixels"): ("Pixels", "image"),
    ("Image", "rois"): ("Roi", "image"),
    ("Job", "originalFileLinks"): ("JobOriginalFileLink", "parent"),
    ("Project", "datasetLinks"): ("ProjectDatasetLink", "parent"),
    ("Roi", "folderLinks"): ("FolderRoiLink", "child"),
    ("Roi", "shapes"): ("Shape", "roi"),
}
_SHARED_TABLES = ("Annotation", "Shape", "Job")


def get_model_class(kind):
    return getattr(omero.model, kind + "I")


@cache
def get_table_name(kind):
    base = getattr(omero.model, kind)
    return next((name for name in _SHARED_TABLES if issubclass(base, getattr(omero.model, name))), kind)


@cache
def get_concrete_kinds(kind):
    """Return the concrete types that a query for `kind` matches."""

    def list_subclasses(base):
        return [base, *(member for child in base.__subclasses__() for member in list_subclasses(child))]

    names = (member.__name__ for member in list_subclasses(getattr(omero.model, kind)))
    return frozenset(name[:-1] for name in names if name.endswith("I"))


@cache
def get_field_names(kind):
    return frozenset(
        name for member in get_concrete_kinds(kind) for name in get_model_class(member)._field_info._fields
    )


@cache
def get_inverse_side(kind, name):
    table = get_table_name(kind)
    return (
        (table + "AnnotationLink", "parent") if name == "annotationLinks" else _COLLECTIONS.get((table, name))
    )


class Row:
    """A database row. Values in `fields` are RTypes, plain values or other rows."""

    __slots__ = ("created", "fields", "group", "id", "kind", "level", "owner", "referrers", "updated")

    def __init__(self, kind, row_id, owner, group, event):
        self.kind, self.id, self.owner, self.group = kind, row_id, owner, group
        self.created = self.updated = event
        self.fields = {"id": rlong(row_id)}
        self.referrers = {}
        self.level = None  # the permission string, for groups only

    def list_referrers(self, table, field):
        return list(self.referrers.get((table, field), {}).values())

    def value(self, name):
        wrapped = self.fields.get(name)
        return None if wrapped is None else wrapped.getValue()


class Database:
    def __init__(self):
        self.lock = threading.RLock()
        self.tables = defaultdict(dict)
        self.files = {}  # bytes by OriginalFile id
        self.pixels = {}  # sources by Pixels id
        # Each table has its own id sequence, as on the server, so that tests detect an id of the wrong type.
        self._ids = defaultdict(lambda: itertools.count(1))
        self._ids["Experimenter"], self._ids["ExperimenterGroup"] = itertools.count(), itertools.count()

    def get(self, kind, row_id):
        row = self.tables[get_table_name(kind)].get(row_id)
        return row if row and row.kind in get_concrete_kinds(kind) else None

    def rows(self, kind):
        with self.lock:
            return [
                row
                for row in self.tables[get_table_name(kind)].values()
                if row.kind in get_concrete_kinds(kind)
            ]

    def find_by_field(self, kind, field, name):
        return next((row for row in self.rows(kind) if row.value(field) == name), None)

    def create_event(self):
        event = Row("Event", next(self._ids["Event"]), None, None, None)
        event.fields["time"] = rtime(int(time.time() * 1000))
        self.tables["Event"][event.id] = event
        return event

    def create_row(self, kind, owner, group, event):
        """Return a row with a new id. It is not stored until `write` is called."""
        return Row(kind, next(self._ids[get_table_name(kind)]), owner, group, event)

    def insert(self, kind, by=None, group=None, **fields):
        with self.lock:
            row = self.create_row(kind, by, group, self.create_event())
            self.write(row, fields)
            return row

    def write(self, row, fields):
        table = get_table_name(row.kind)
        self.tables[table][row.id] = row
        for name, value in fields.items():
            if isinstance(previous_value := row.fields.get(name), Row):
                previous_value.referrers[table, name].pop(row.id)
            if isinstance(value, Row):
                value.referrers.setdefault((table, name), {})[row.id] = row
            row.fields[name] = value

    def remove(self, row):
        table = get_table_name(row.kind)
        del self.tables[table][row.id]
        for name, value in row.fields.items():
            if isinstance(value, Row):
                value.referrers[table, name].pop(row.id)
        if table == "OriginalFile":
            self.files.pop(row.id, None)
