"""An interpreter for a subset of HQL. It checks names against OMERO's model, but is not Hibernate."""

import re
from functools import cache, lru_cache
from operator import attrgetter

import omero
import omero.model
from omero.rtypes import RLongI, RStringI, rdouble, rmap, robject, rstring, unwrap

from tests.omero_standin.database import (
    Row,
    get_concrete_kinds,
    get_field_names,
    get_inverse_side,
    get_table_name,
)
from tests.omero_standin.dispatch import build_server_error, build_unimplemented_error
from tests.omero_standin.loading import DETAILS, Loader

_QUERY = re.compile(
    r"select (?P<distinct>distinct )?(?P<select>.+?) from (?P<kind>\w+) (?:as )?(?P<alias>\w+)(?P<joins>.*?)"
    r"(?: where (?P<where>.+?))?(?: group by (?P<group>\S+))?(?: order by (?P<order>\S+))?"
)
_JOIN = re.compile(r" (left (?:outer )?)?join (fetch )?([\w.]+)(?: (?:as )?(?!left\b|join\b)(\w+))?")
_CONDITION = re.compile(r"([\w.]+) ?(=| in | like ) ?\(?(:?\w+)\)?")
_AGGREGATE = re.compile(r"(count|max)\((.+)\)")
_MAX_PARAMETERS = 32767  # PostgreSQL's driver
_DETAIL_KINDS = {"owner": "Experimenter", "group": "ExperimenterGroup", "externalInfo": "ExternalInfo"}
_wrap_text = lru_cache(maxsize=4096)(RStringI)


@cache
def parse(text):
    return Query(" ".join(text.split()))


def _build_query_error(message):
    return build_server_error(omero.QueryException, message)


class Query:
    def __init__(self, text):
        parts = _QUERY.fullmatch(text)
        if not parts or _JOIN.sub("", parts["joins"]):
            raise build_unimplemented_error(f"HQL: {text}")
        if not hasattr(omero.model, parts["kind"]):
            raise _build_query_error(f"{parts['kind']} is not mapped")
        self.kind, self.distinct = parts["kind"], bool(parts["distinct"])
        # By alias: its column index, its type, and the field path from column 0 (None through a collection).
        self.aliases = {parts["alias"]: (0, self.kind, ())}
        self.joins = [self._compile_join(*match.groups()) for match in _JOIN.finditer(parts["joins"])]
        conditions = (
            [_CONDITION.fullmatch(part) for part in parts["where"].split(" and ")] if parts["where"] else []
        )
        if not all(conditions):
            raise build_unimplemented_error(f"HQL: {text}")
        self.conditions = [
            (*self._compile_path(path), operator.strip(), name)
            for path, operator, name in map(re.Match.groups, conditions)
        ]
        self.select, plain_columns = [], []
        for item in parts["select"].split(", "):
            aggregate = _AGGREGATE.fullmatch(item)
            self.select.append(
                (aggregate and aggregate[1], self._compile_path(aggregate[2] if aggregate else item)[0])
            )
            plain_columns += [] if aggregate else [item]
        if parts["group"] and plain_columns != [parts["group"]]:
            raise _build_query_error("A column must appear in the GROUP BY clause or in an aggregate")
        if "fetch" in parts["joins"] and parts["select"] != parts["alias"]:
            raise _build_query_error("The owner of the fetched association is not in the select list")
        self.group = parts["group"] and self._compile_path(parts["group"])[0]
        self.order = parts["order"] and self._compile_path(parts["order"])[0]

    def _resolve_path(self, path):
        alias, *names = path.replace(".details.", ".details:").split(".")
        if alias not in self.aliases:
            raise _build_query_error(f"Invalid path: {path}")
        column, kind, chain = self.aliases[alias]
        steps = []
        for name in names:
            step, kind = _compile_step(kind, name)
            steps.append(step)
            chain = None if chain is None or ":" in name else (*chain, (name, kind))
        return column, steps, kind, chain, names

    def _compile_path(self, path):
        column, steps, _, chain, _ = self._resolve_path(path)

        def read(record):
            value = record[column]
            for step in steps:
                if value is None:
                    break
                value = step(value)
            return value

        return read, chain

    def _compile_join(self, outer, fetch, path, alias):
        owner_path, _, name = path.rpartition(".")
        owner_kind = self._resolve_path(owner_path.removesuffix(".details"))[2]
        _, _, kind, chain, _ = self._resolve_path(path)
        is_collection = name == "mapValue" or (
            not owner_path.endswith(".details") and get_inverse_side(owner_kind, name)
        )
        self.aliases[alias or path] = (len(self.aliases), kind, None if is_collection else chain)
        owner = self._compile_path(owner_path.removesuffix(".details"))[0]
        return owner, self._compile_path(path)[0], name if is_collection else None, bool(outer), bool(fetch)

    def projection(self, call, parameters):
        records = self._select_records(call, parameters)
        if self.group:
            groups = {}
            for record in records:
                groups.setdefault(unwrap(self.group(record)), []).append(record)
            rows = [
                [_compute_aggregate(name, read, group) for name, read in self.select]
                for group in groups.values()
            ]
        else:
            reads = [read for _, read in self.select]
            rows = [[read(record) for read in reads] for record in records]
        for row in rows:
            for index, value in enumerate(row):
                if value is not None and not isinstance(value, omero.RType):
                    row[index] = _convert_to_rtype(value, call)
        if self.distinct:
            rows = list({tuple(unwrap(row)): row for row in rows}.values())
        return _apply_paging(rows, parameters)

    def find_objects(self, call, parameters):
        records, loader = self._select_records(call, parameters), Loader(call.access)
        for record in records:
            for column, (owner, _, many, _, fetch) in enumerate(self.joins, 1):
                if fetch and many and owner(record):
                    loader.fetch(owner(record), many)
                if fetch and record[column]:
                    loader.fetch(record[column])
        # As in Hibernate, a row is repeated for each member of a joined collection.
        rows = [self.select[0][1](record) for record in records]
        rows = _apply_paging(list(dict.fromkeys(rows)) if self.distinct else rows, parameters)
        for row in rows:
            loader.fetch(row)
        return [loader.build(row) for row in rows]

    def _select_records(self, call, parameters):
        values = unwrap(parameters.map or {}) if parameters else {}
        predicates = [
            (read, chain, operator, _resolve_operand(name, operator, values))
            for read, chain, operator, name in self.conditions
        ]
        can_see, kinds = call.access.can_see, get_concrete_kinds(self.kind)
        records = [
            (row,) for row in self._find_candidates(call.db, predicates) if row.kind in kinds and can_see(row)
        ]
        for _, read, many, outer, _ in self.joins:
            joined = []
            for record in records:
                joined_value = read(record)
                members = (joined_value or ()) if many else (joined_value,) if joined_value else ()
                if many and many != "mapValue":
                    members = list(filter(can_see, members))
                joined += [(*record, member) for member in members or ((None,) if outer else ())]
            records = joined
        for read, _, operator, operand in predicates:
            matches = operand.fullmatch if operator == "like" else operand.__contains__
            records = [record for record in records if (value := read(record)) and matches(value._val)]
        # Without "order by" the order is unspecified, so reverse it to expose clients that rely on it.
        return sorted(records, key=lambda record: unwrap(self.order(record))) if self.order else records[::-1]

    def _find_candidates(self, db, predicates):
        """Return the rows to scan. A condition on an id is followed through referrers, like an index lookup."""
        for _, chain, operator, operand in predicates:
            if chain and chain[-1][0] == "id" and operator != "like":
                kinds = [self.kind, *(kind for _, kind in chain[:-1])]
                rows = [row for row_id in sorted(operand) if (row := db.get(kinds[-1], row_id))]
                for kind, (field, _) in reversed(list(zip(kinds, chain[:-1], strict=False))):
                    rows = [
                        referrer
                        for row in rows
                        for referrer in row.list_referrers(get_table_name(kind), field)
                    ]
                return rows
        return db.rows(self.kind)


def _compile_step(kind, name):
    """Return a getter for the field `name` of `kind`, and the field's type."""
    if kind == "NamedValue" and name in ("name", "value"):
        return lambda pair: _wrap_text(getattr(pair, name)), None
    detail = name.removeprefix("details:")
    if kind and detail != name and (detail in DETAILS or detail == "externalInfo"):
        return attrgetter(DETAILS[detail]) if detail in DETAILS else lambda _: None, _DETAIL_KINDS.get(
            detail, "Event"
        )
    if kind and name == "class":
        return lambda row: _wrap_text(row.kind), None
    if kind in (None, "NamedValue") or (name != "id" and name not in get_field_names(kind)):
        raise _build_query_error(f"could not resolve property: {name} of: {kind}")
    if inverse_side := get_inverse_side(kind, name):
        return lambda row: row.list_referrers(*inverse_side), inverse_side[0]
    return lambda row: row.fields.get(name), "NamedValue" if name == "mapValue" else _get_target_kind(
        kind, name
    )


def _get_target_kind(kind, name):
    if name in ("parent", "child"):
        if kind == "GroupExperimenterMap":
            return "ExperimenterGroup" if name == "parent" else "Experimenter"
        ends = re.fullmatch(r"([A-Z][a-z]+)(\w+)Link", kind)
        return ends[1] if name == "parent" else ends[2]
    target_kind = {"file": "OriginalFile", "transform": "AffineTransform"}.get(
        name, name[0].upper() + name[1:]
    )
    return target_kind if hasattr(omero.model, target_kind + "I") else None


def _resolve_operand(name, operator, values):
    if not name.startswith(":"):
        if not name.isdigit() and not hasattr(omero.model, name):
            raise _build_query_error(f"{name} is not mapped")
        return {int(name) if name.isdigit() else name}
    if name[1:] not in values:
        raise _build_query_error(f"Not all named parameters have been set: {name}")
    value = values[name[1:]]
    if operator == "like":
        return re.compile(re.escape(value).replace("%", ".*").replace("_", "."), re.DOTALL)
    if isinstance(value, list) and not 0 < len(value) <= _MAX_PARAMETERS:
        raise _build_query_error(f"A list of {len(value)} values cannot be bound")
    return set(value) if isinstance(value, list) else {value}


def _compute_aggregate(name, read, records):
    if not name:
        return read(records[0])
    values = [value._val for record in records if (value := read(record))]
    return RLongI(len(values)) if name == "count" else RLongI(max(values)) if values else None


def _convert_to_rtype(value, call):
    if isinstance(value, Row):
        return robject(Loader(call.access).load(value))
    unit = {"unit": rstring(str(value.getUnit())), "symbol": rstring(value.getSymbol())}
    return rmap({"value": rdouble(value.getValue()), **unit})


def _apply_paging(rows, parameters):
    limits = parameters and parameters.theFilter
    start, count = (unwrap(limits.offset) or 0, unwrap(limits.limit)) if limits else (0, None)
    return rows[start:][:count]
