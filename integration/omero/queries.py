"""All HQL queries, and their batched execution.

The stand-in server cannot validate HQL as Hibernate does, so the queries use only forms that OME's clients
use. Each takes one list parameter, `:ids`. Inner joins are used only where the joined object always exists,
and no query fetches more than one collection.
"""

import contextlib
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from itertools import batched, product
from typing import Any

import omero
import omero.sys
from omero.rtypes import rlist, rlong, rstring

from integration.omero.connection import ALL_GROUPS, OmeroConnection, OmeroSession, build_group_context

MAX_IDS = 1000
_MAX_PENDING_QUERIES = 5  # the server's database pool has 10 connections by default

IMAGES_IN_DATASETS = "select link.child.id from DatasetImageLink link where link.parent.id in (:ids)"
DATASETS_IN_PROJECTS = "select link.child.id from ProjectDatasetLink link where link.parent.id in (:ids)"
DATASETS_OF_IMAGES = "select link.parent.id from DatasetImageLink link where link.child.id in (:ids)"
PROJECTS_OF_DATASETS = "select link.parent.id from ProjectDatasetLink link where link.child.id in (:ids)"
IMAGES_IN_GROUPS = "select image.id from Image image where image.details.group.id in (:ids)"

GROUP_NAMES = "select obj.name from ExperimenterGroup obj where obj.id in (:ids)"

IMAGES = """
    select image.id, image.name, owner.id, owner.omeName, image.details.group.id,
        pixels.id, pixels.sha1, image.details.creationEvent.time,
        pixels.sizeX, pixels.sizeY, pixels.sizeZ, pixels.sizeC, pixels.sizeT, ptype.value,
        pixels.physicalSizeX, pixels.physicalSizeY, objective.nominalMagnification
    from Image image join image.details.owner owner
    join image.pixels pixels join pixels.pixelsType ptype
    left outer join image.objectiveSettings settings left outer join settings.objective objective
    where image.id in (:ids)"""

TAGS = """
    select link.parent.id, link.id, ann.ns, ann.textValue
    from ImageAnnotationLink link join link.child ann
    where link.parent.id in (:ids) and ann.class=TagAnnotation"""
MAPS = """
    select link.parent.id, link.id, ann.ns, ann.description, ann.details.updateEvent.id
    from ImageAnnotationLink link join link.child ann
    where link.parent.id in (:ids) and ann.class=MapAnnotation"""
MAP_VALUES = """
    select link.id, mv.name, mv.value
    from ImageAnnotationLink link join link.child ann join ann.mapValue mv
    where link.parent.id in (:ids)"""

# Every save creates an event, so these aggregates change with any addition, edit or deletion.
LINK_AGGREGATES = """
    select link.parent.id, count(link.id), max(link.id), max(ann.details.updateEvent.id)
    from ImageAnnotationLink link join link.child ann
    where link.parent.id in (:ids) group by link.parent.id"""
SHAPE_AGGREGATES = """
    select roi.image.id, count(shape.id), max(shape.details.updateEvent.id), max(roi.details.updateEvent.id)
    from Roi roi join roi.shapes shape
    where roi.image.id in (:ids) group by roi.image.id"""

# Annotations and OMERO Folders that users linked to predicted ROIs. Deleting the ROI would delete the links.
_WHERE_MARKED = "where roi.image.id in (:ids) and roi.description like :mark"
MARKED_ROI_LINKS = (
    f"select roi.image.id, roi.id from RoiAnnotationLink link join link.parent roi {_WHERE_MARKED}",
    f"select roi.image.id, roi.id from ShapeAnnotationLink link join link.parent shape "
    f"join shape.roi roi {_WHERE_MARKED}",
    f"select roi.image.id, roi.id from FolderRoiLink link join link.child roi {_WHERE_MARKED}",
)

ANNOTATED_ANNOTATIONS = (
    "select link.parent.id from AnnotationAnnotationLink link where link.parent.id in (:ids)"
)

ROI_IDS = "select roi.id from Roi roi where roi.image.id in (:ids)"
ROIS = """
    select roi from Roi roi join fetch roi.details.owner join fetch roi.details.updateEvent
    left outer join fetch roi.shapes as shape left outer join fetch shape.transform
    left outer join fetch shape.details.updateEvent
    where roi.id in (:ids)"""

TAGS_BY_TEXT = (
    "select ann from TagAnnotation ann where ann.ns = :ns and ann.textValue = :text order by ann.id"
)


def build_id_query(kind: str) -> str:
    """Return a query for the ids among `:ids` that are visible objects of type `kind`."""
    return f"select obj.id from {kind} obj where obj.id in (:ids)"


def build_object_query(kind: str) -> str:
    """Return a query for the objects of type `kind` with `:ids`, with their owners loaded."""
    return f"select obj from {kind} obj join fetch obj.details.owner where obj.id in (:ids)"


def build_tagged_query(kind: str) -> str:
    """Return a query for the ids of the objects of type `kind` that are linked to the annotations `:ids`."""
    return f"select link.parent.id from {kind}AnnotationLink link where link.child.id in (:ids)"


def build_link_query(kind: str) -> str:
    """Return a query for the annotation links of the objects of type `kind` with `:ids`."""
    return f"""
        select link from {kind}AnnotationLink link
        join fetch link.details.owner join fetch link.details.creationEvent
        join fetch link.child as ann join fetch ann.details.owner join fetch ann.details.updateEvent
        left outer join fetch ann.file
        where link.parent.id in (:ids)"""


def run_queries(
    connection: OmeroConnection, queries: Sequence[str], ids: Collection[int], group_id: int = ALL_GROUPS
) -> list[list[Any]]:
    """Run each of `queries` with the same `ids`, and return their results as `run_requests` does."""
    return run_requests(connection, [(query, ids) for query in queries], group_id)


def run_requests(
    connection: OmeroConnection, requests: Sequence[tuple[str, Collection[int]]], group_id: int
) -> list[list[Any]]:
    """Run each (query, ids) in `requests`, pipelined and in chunks of `MAX_IDS`.

    Return one list for each request: distinct model objects, or rows of plain values for a projection.
    """

    def execute_in_visible_groups(session: OmeroSession) -> list[list[Any]]:
        if group_id != ALL_GROUPS:
            return execute_queries(session, [group_id])
        try:
            return execute_queries(session, session.read_group_ids)
        except omero.SecurityViolation as error:
            if "Group-sudo" not in error.message:
                raise
        session.read_group_ids = _find_sudo_group_ids(session)
        return execute_queries(session, session.read_group_ids)

    def execute_queries(session: OmeroSession, group_ids: Sequence[int]) -> list[list[Any]]:
        results: list[list[Any]] = [[] for _ in requests]
        pending_queries: deque[tuple[int, Any]] = deque()

        def collect_oldest() -> None:
            index, async_result = pending_queries.popleft()
            results[index] += _end_query(session, requests[index][0], async_result)

        for index, (query, ids) in enumerate(requests):
            # Empty `ids` give no chunk: "in ()" is invalid SQL.
            for chunk, context_id in product(batched(sorted(ids), MAX_IDS), group_ids):
                if len(pending_queries) == _MAX_PENDING_QUERIES:
                    collect_oldest()
                pending_queries.append((index, _begin_query(session, query, chunk, context_id)))
        while pending_queries:
            collect_oldest()
        return results

    return connection.read(execute_in_visible_groups)


def select_column(connection: OmeroConnection, query: str, ids: Collection[int]) -> set[int]:
    """Return the distinct values in the first column of the projection `query`."""
    return {row[0] for row in run_queries(connection, [query], ids)[0]}


def find_tags(connection: OmeroConnection, namespace: str, text: str, group_id: int) -> list[Any]:
    """Return the tags with `namespace` and `text` in the group `group_id`, oldest first."""
    parameters = omero.sys.ParametersI().add("ns", rstring(namespace)).add("text", rstring(text))
    return list(
        connection.read(
            lambda session: session.queries.findAllByQuery(
                TAGS_BY_TEXT, parameters, build_group_context(group_id)
            )
        )
    )


def _find_sudo_group_ids(session: OmeroSession) -> list[int]:
    """Return the groups that a group owner's sudo session may use. OMERO denies it `ALL_GROUPS`."""
    group_ids = []
    for group_id in session.admin.getEventContext().memberOfGroups:
        with contextlib.suppress(omero.SecurityViolation):
            session.admin.getEventContext(build_group_context(group_id))
            group_ids.append(group_id)
    return group_ids


def _selects_objects(query: str) -> bool:
    return "." not in query.split()[1]


def _begin_query(session: OmeroSession, query: str, ids: Sequence[int], group_id: int) -> Any:
    parameters = omero.sys.ParametersI().add("ids", rlist([*map(rlong, ids)]))
    if ":mark" in query:
        parameters.add("mark", rstring("%slidegrade v%"))
    begin = (
        session.queries.begin_findAllByQuery if _selects_objects(query) else session.queries.begin_projection
    )
    return begin(" ".join(query.split()), parameters, _ctx=build_group_context(group_id))


def _end_query(session: OmeroSession, query: str, async_result: Any) -> Iterable[Any]:
    if _selects_objects(query):
        # Hibernate repeats an object for each member of a fetched collection.
        return {
            model_object.id.val: model_object
            for model_object in session.queries.end_findAllByQuery(async_result)
        }.values()
    # Several times as fast as omero.rtypes.unwrap, which a sweep would call a million times.
    return (
        [None if cell is None else cell._val for cell in row]
        for row in session.queries.end_projection(async_result)
    )
