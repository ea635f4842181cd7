"""IUpdate: each call is one transaction, checked for groups, permissions and uniqueness."""

import omero
import omero.model
from omero.rtypes import unwrap
from omero_model_UnitBase import UnitBase

from tests.omero_standin.database import Row, get_inverse_side, get_table_name
from tests.omero_standin.dispatch import build_server_error
from tests.omero_standin.loading import Loader

_ENUMERATIONS = {"ChecksumAlgorithm", "Correction", "DimensionOrder", "Immersion", "JobStatus", "PixelsType"}
_REQUIRED = {"Dataset": ["name"], "Image": ["name"], "OriginalFile": ["name", "path"], "Shape": ["roi"]}
_INDEXED = {"Annotation": ["name", "ns"], "Roi": ["name"]}
_MAX_INDEXED_BYTES = 2700  # PostgreSQL's B-tree


def get_enumeration(db, kind, value):
    return db.find_by_field(kind, "value", value) or db.insert(kind, value=omero.rtypes.rstring(value))


class Update:
    def saveAndReturnArray(self, call, objects):
        with call.db.lock:
            transaction = Transaction(call)
            rows = transaction.save(objects)
            loader = Loader(call.access)
            for row, name in transaction.sent:
                loader.fetch(row, name)
            return [loader.build(row) for row in rows]

    def saveAndReturnIds(self, call, objects):
        with call.db.lock:
            return [row.id for row in Transaction(call).save(objects)]

    def saveAndReturnObject(self, call, item):
        return self.saveAndReturnArray(call, [item])[0]

    def saveArray(self, call, objects):
        self.saveAndReturnIds(call, objects)

    def saveObject(self, call, item):
        self.saveAndReturnIds(call, [item])


class Transaction:
    def __init__(self, call):
        self.db, self.access, self.event = call.db, call.access, call.db.create_event()
        self.sent = []  # the rows and collections that the client sent loaded
        self._rows, self._writes, self._links, self._orphans = {}, {}, set(), []

    def save(self, objects):
        rows = [self._visit(item) for item in objects]
        for row, fields in self._writes.items():
            self._validate_row(row, fields)
        for row, fields in self._writes.items():
            row.updated = self.event
            self.db.write(row, fields)
        for row in self._orphans:
            self.db.remove(row)
        return rows

    def _visit(self, item):
        if id(item) in self._rows:
            return self._rows[id(item)]
        kind = type(item).__name__[:-1]
        if kind in _ENUMERATIONS and item._id is None:
            return get_enumeration(self.db, kind, item._value.val)
        if item._id is None:
            row = self.db.create_row(kind, self.access.user, self.access.group, self.event)
        elif (row := self.db.get(kind, item._id.val)) is None:
            raise build_server_error(
                omero.ValidationException, f"No row with the given identifier exists: {kind}"
            )
        elif not self.access.can_see(row):
            raise build_server_error(omero.SecurityViolation, f"Cannot read {kind}:{row.id}")
        self._rows[id(item)] = row
        if item._loaded:
            self._visit_fields(item, row)
        return row

    def _visit_fields(self, item, row):
        self.sent.append((row, None))
        changes = {}
        for name in item._field_info._fields:
            if hasattr(item, f"_{name}Seq"):
                members = [self._visit(member) for member in getattr(item, f"_{name}Seq")]
                if getattr(item, f"_{name}Loaded") and (inverse_side := get_inverse_side(row.kind, name)):
                    self.sent.append((row, name))
                    if name == "shapes":
                        self._orphans += [
                            old_shape
                            for old_shape in row.list_referrers(*inverse_side)
                            if old_shape not in members
                        ]
            elif name != "details":
                value = getattr(item, "_" + name)
                value = self._visit(value) if isinstance(value, omero.model.IObject) else value
                if _unwrap_value(value) != _unwrap_value(row.fields.get(name)):
                    changes[name] = value
        if changes or item._id is None:
            self._writes[row] = changes

    def _validate_row(self, row, changes):
        table, fields = get_table_name(row.kind), row.fields | changes
        if row.id in self.db.tables[table] and not self.access.can_edit(row):
            raise build_server_error(omero.SecurityViolation, f"Updating {row.kind}:{row.id} not allowed")
        linked = [value for value in changes.values() if isinstance(value, Row) and value.group]
        row.group = row.group or next((value.group for value in linked), None)
        if row.group is None:
            raise build_server_error(omero.ApiUsageException, "No valid permissions available! Set a group")
        if row.id not in self.db.tables[table] and not self.access.can_create(row.group):
            raise build_server_error(omero.SecurityViolation, f"You are not authorized to create {row.kind}")
        is_annotation = table.endswith("AnnotationLink") or table == "Roi"
        for value in linked:
            if value.group is not row.group:
                raise build_server_error(omero.GroupSecurityViolation, "MIXED GROUP")
            if not (self.access.can_annotate if is_annotation else self.access.can_link)(value):
                raise build_server_error(
                    omero.SecurityViolation, f"You are not authorized to link to {value.kind}:{value.id}"
                )
        is_link = table.endswith("Link")
        if any(
            fields.get(name) is None
            for name in (["parent", "child"] if is_link else _REQUIRED.get(table, []))
        ):
            raise build_server_error(
                omero.ValidationException, f"not-null property of {row.kind} references a null value"
            )
        texts = [unwrap(fields.get(name)) or "" for name in _INDEXED.get(table, [])]
        texts += [text for pair in fields.get("mapValue") or [] for text in (pair.name, pair.value)]
        if any(len(text.encode()) > _MAX_INDEXED_BYTES for text in texts):
            raise build_server_error(omero.InternalException, "index row size exceeds maximum")
        if is_link:
            self._check_unique(row, table, fields)

    def _check_unique(self, row, table, fields):
        key = (table, fields["parent"], fields["child"], row.owner)
        sibling_links = (link for link in fields["parent"].list_referrers(table, "parent") if link is not row)
        if key in self._links or any((link.fields["child"], link.owner) == key[2:] for link in sibling_links):
            raise build_server_error(
                omero.ValidationException, "duplicate key value violates unique constraint"
            )
        self._links.add(key)


def _unwrap_value(value):
    if isinstance(value, list):
        return [(pair.name, pair.value) for pair in value]
    if isinstance(value, UnitBase):
        return value.getValue(), value.getUnit()
    return unwrap(value) if isinstance(value, omero.RType) else value
