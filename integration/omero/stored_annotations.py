"""The annotations and ROIs stored on an image, fetched for a page of images at a time."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from html import escape, unescape
from typing import Any

import omero.model
from omero.rtypes import unwrap

from integration.omero import queries
from integration.omero.connection import OmeroConnection
from integration.omero.labels import (
    ATTACHMENT_NAMESPACE,
    RECORD_NAMESPACE,
    TAG_NAMESPACE,
    VALUES_NAMESPACE,
    AnnotationStamp,
    ImageLabels,
    KeyValueLink,
    TagLink,
)
from integration.omero.rois import get_event_time, read_rois
from integration.record import RunRecord
from integration.repository import Annotation, Authorship, Snapshot


def format_record_xml(record: RunRecord) -> str:
    """Return `record` as the text of an XML annotation.

    XML annotations have no length limit and load with the image's other annotations. Key-values are indexed
    and therefore limited in length, and a file annotation would need extra calls for each image.
    """
    return f"<record>{escape(record.model_dump_json(), quote=False)}</record>"


@dataclass(frozen=True)
class StampedLink:
    """An annotation link to a record or file that slidegrade wrote, with its stamp."""

    link: Any
    stamp: AnnotationStamp

    @property
    def id(self) -> int:
        return int(self.link.id.val)

    @property
    def text(self) -> str:
        return unwrap(self.link.child.textValue) or ""

    @property
    def file_name(self) -> str:
        return unwrap(self.link.child.file and self.link.child.file.name) or ""

    @property
    def is_uploaded(self) -> bool:
        return bool(self.link.child.file and unwrap(self.link.child.file.hash) == self.stamp.sha1)


def find_stamped_links(links: Collection[Any], kind: Any, namespace: str) -> list[StampedLink]:
    """Return the `links` to stamped annotations of class `kind` in `namespace`, oldest first."""
    stamped_links = [
        StampedLink(link, stamp)
        for link in links
        if isinstance(link.child, kind)
        and unwrap(link.child.ns) == namespace
        and (stamp := AnnotationStamp.find(unwrap(link.child.description)))
    ]
    return sorted(stamped_links, key=lambda stamped_link: (stamped_link.stamp.generation, stamped_link.id))


class StoredAnnotations:
    """One image's annotation links and ROIs. Parsing is lazy, so one malformed image does not fail its page."""

    def __init__(
        self, image: Any, links: Sequence[Any], rois: Sequence[Any], linked_roi_ids: set[int]
    ) -> None:
        self.can_annotate: bool = image.details.permissions.canAnnotate()
        self.links = {link.id.val: link for link in links}
        self._rois, self._linked_roi_ids = rois, linked_roi_ids

    @cached_property
    def records(self) -> list[StampedLink]:
        return find_stamped_links(self.links.values(), omero.model.XmlAnnotation, RECORD_NAMESPACE)

    @cached_property
    def attachments(self) -> list[StampedLink]:
        return find_stamped_links(self.links.values(), omero.model.FileAnnotation, ATTACHMENT_NAMESPACE)

    @cached_property
    def current_records(self) -> dict[str, StampedLink]:
        return {record.stamp.model: record for record in self.records}

    @cached_property
    def labels(self) -> ImageLabels:
        tags, values = [], []
        for link_id, link in self.links.items():
            annotation, namespace = link.child, unwrap(link.child.ns)
            if isinstance(annotation, omero.model.TagAnnotation):
                tags.append(TagLink(link_id, unwrap(annotation.textValue) or "", namespace == TAG_NAMESPACE))
            elif isinstance(annotation, omero.model.MapAnnotation):
                stamp = (
                    AnnotationStamp.find(unwrap(annotation.description))
                    if namespace == VALUES_NAMESPACE
                    else None
                )
                pairs = [(pair.name, pair.value) for pair in annotation.getMapValue() or () if pair]
                values.append(KeyValueLink(link_id, annotation.details.updateEvent.id.val, stamp, pairs))
        return ImageLabels(tags, values)

    @property
    def annotations(self) -> list[Annotation]:
        return self._parsed_rois[0]

    @cached_property
    def _parsed_rois(self) -> tuple[list[Annotation], list[str]]:
        return read_rois(self._rois, self._linked_roi_ids)

    def find_uploaded_files(self, model: str, run: str | None) -> dict[str, StampedLink]:
        """Return the newest completely uploaded attachment of `run` for each file name."""
        run_files = (file for file in self.attachments if (file.stamp.model, file.stamp.run) == (model, run))
        return {file.file_name: file for file in run_files if file.is_uploaded}

    def find_link_ids(self, model: str) -> set[int]:
        """Return the ids of all links that slidegrade created for `model`."""
        link_ids = {
            stamped_link.id
            for stamped_link in (*self.records, *self.attachments)
            if stamped_link.stamp.model == model
        }
        return link_ids | self.labels.find_value_links(model).keys() | self.find_tag_links(model).keys()

    def find_tag_links(self, model: str) -> dict[int, str]:
        """Return the texts of the tags that slidegrade linked for `model`, by link id."""
        record = self._parsed_records.get(model)
        return self.labels.find_tag_links(model, has_record=record is not None and not record.is_tombstone)

    @cached_property
    def _parsed_records(self) -> dict[str, RunRecord]:
        return {model: _parse_record(record) for model, record in self.current_records.items()}

    def find_stale_link_ids(self, model: str) -> set[int]:
        """Return the ids of the links for `model` that are not part of its current result."""
        current_ids = self.labels.get_current_link_ids(model)
        if record := self.current_records.get(model):
            files = self.find_uploaded_files(model, record.stamp.run)
            current_ids |= {record.id, *(files[name].id for name in record.stamp.files if name in files)}
        return self.find_link_ids(model) - current_ids

    def has_missing_files(self, model: str) -> bool:
        """Return whether the current record of `model` names a missing or incomplete attachment."""
        record = self.current_records.get(model)
        return bool(
            record and set(record.stamp.files) - self.find_uploaded_files(model, record.stamp.run).keys()
        )

    def can_remove(self, link_id: int) -> bool:
        """Return whether the login has permission to delete the link `link_id`."""
        return bool(self.links[link_id].details.permissions.canDelete())

    def build_snapshot(self) -> Snapshot:
        """Return the image's annotations, records, metadata and tags as a `Snapshot`."""
        values, tags = self.labels.get_visible_values(), self.labels.get_visible_tags()
        authorship = {}
        for text, link_id in tags.items():
            details = self.links[link_id].details
            authorship[text] = Authorship(details.owner.omeName.val, get_event_time(details.creationEvent))
        for key, (_, link_id) in values.items():
            details = self.links[link_id].child.details
            authorship[key] = Authorship(details.owner.omeName.val, get_event_time(details.updateEvent))
        models = {
            stamped_link.stamp.model for stamped_link in (*self.records, *self.attachments)
        } | self.labels.current.keys()
        result_keys = {key for model in models for key in self.labels.get_result_values(model)}
        result_tags = {text for model in models for text in self.find_tag_links(model).values()}
        return Snapshot(
            annotations=tuple(self.annotations),
            records=self._parsed_records,
            metadata={key: value for key, (value, _) in values.items()},
            tags=tuple(tags),
            authorship=authorship,
            untidy=frozenset(filter(self._needs_repair, models)),
            faults=tuple(self._parsed_rois[1]),
            protected=frozenset((values.keys() - result_keys) | (tags.keys() - result_tags)),
        )

    def _needs_repair(self, model: str) -> bool:
        """Return whether the result of `model` has stale links or missing files that this login can repair."""
        has_leftovers = any(map(self.can_remove, self.find_stale_link_ids(model)))
        return self.can_annotate and (has_leftovers or self.has_missing_files(model))


def fetch_stored_annotations(
    connection: OmeroConnection, image_ids: Collection[int], group_id: int, with_regions: bool = True
) -> dict[int, StoredAnnotations]:
    """Return the stored annotations by image id, omitting deleted and invisible images.

    All `image_ids` must be in the group `group_id`. A result is written in one transaction, and records are
    read before regions. A concurrent write can therefore show regions without their record, but never the
    reverse.
    """
    run_in_group = partial(queries.run_requests, connection, group_id=group_id)
    roi_image_ids = image_ids if with_regions else ()
    while True:
        links, images, roi_rows = run_in_group(
            [
                (queries.build_link_query("Image"), image_ids),
                (queries.build_object_query("Image"), image_ids),
                (queries.ROI_IDS, roi_image_ids),
            ]
        )
        records = (
            find_stamped_links(links, omero.model.XmlAnnotation, RECORD_NAMESPACE) if with_regions else ()
        )
        if record_ids := {record.id for record in records}:
            (roi_rows,) = run_in_group([(queries.ROI_IDS, image_ids)])  # may have changed since
        rois, *link_rows = run_in_group(
            [
                (queries.ROIS, [row[0] for row in roi_rows]),
                *((query, image_ids if roi_rows else ()) for query in queries.MARKED_ROI_LINKS),
            ]
        )
        # Retry if another client replaced a result meanwhile: it would look like a user's deletion.
        (record_rows,) = run_in_group([(queries.build_id_query("ImageAnnotationLink"), record_ids)])
        if len(record_rows) == len(record_ids):
            break
    links_by_image, rois_by_image = defaultdict(list), defaultdict(list)
    for link in links:
        links_by_image[link.parent.id.val].append(link)
    for roi in rois:
        rois_by_image[roi.image.id.val].append(roi)
    linked_roi_ids = {roi_id for rows in link_rows for _, roi_id in rows}
    return {
        image.id.val: StoredAnnotations(
            image, links_by_image[image.id.val], rois_by_image[image.id.val], linked_roi_ids
        )
        for image in images
    }


def _parse_record(record: StampedLink) -> RunRecord:
    return RunRecord.parse(unescape(record.text.removeprefix("<record>").removesuffix("</record>")))
