"""Applies a `Change` to one image, leaving one result despite a crash, a lost reply or a concurrent writer.

1. Upload the attachments. They are part of a result only once a record names them.
2. Save the regions, record, key-values and tag in one transaction.
3. Read the image again, and delete the objects of superseded results.

OMERO offers clients no locks. None is needed: concurrent writers agree on which result is the newest, and the
last to read sees both.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import omero.model
from omero.rtypes import rstring

from grading.errors import FailedError
from integration.omero import queries, stored_annotations
from integration.omero.connection import OmeroConnection, WriteConflictError, run_concurrently
from integration.omero.images import OmeroImage
from integration.omero.labels import (
    ATTACHMENT_NAMESPACE,
    RECORD_NAMESPACE,
    TABLE_NAMESPACE,
    TAG_NAMESPACE,
    VALUES_NAMESPACE,
    AnnotationStamp,
)
from integration.omero.rois import build_roi, parse_roi_id
from integration.omero.storage import AnnotationStorage, FileUpload, stamp_annotation
from integration.omero.stored_annotations import (
    StampedLink,
    StoredAnnotations,
    find_stamped_links,
    format_record_xml,
)
from integration.omero.user_edits import detach_annotation, find_user_rows
from integration.repository import Change, Snapshot

_MAX_ATTEMPTS = 3
_MAX_VALUE_BYTES = 2000  # PostgreSQL cannot index much more. The record has the full text.


class ImageWriter:
    """Writes results to one image with the permissions of `connection`."""

    def __init__(self, connection: OmeroConnection, image: OmeroImage) -> None:
        self._connection, self._image = connection, image
        self._storage = AnnotationStorage(connection, "Image", image.id, image.group_id)

    def update(self, decide: Callable[[Snapshot], Change | None]) -> Sequence[str]:
        """Apply the change that `decide` returns for a fresh snapshot. Return notes on undeletable objects."""

        def decide_and_save() -> tuple[StoredAnnotations, Change | None]:
            before = self._fetch()
            change = decide(before.build_snapshot())
            if change and _is_removal_denied(change, before):
                return before, change
            if change and self._split_user_rows(before, change.model):
                before = self._fetch()
                change = decide(before.build_snapshot())
            if change:
                self._save_change(change, before)
            return before, change

        before, change = _retry_on_conflict(decide_and_save)
        return _retry_on_conflict(lambda: self._remove_superseded(change, before)) if change else ()

    def _fetch(self, with_regions: bool = True) -> StoredAnnotations:
        annotations_by_image = stored_annotations.fetch_stored_annotations(
            self._connection, [self._image.id], self._image.group_id, with_regions
        )
        if not annotations_by_image:
            raise build_missing_image_error(self._image.id)
        return annotations_by_image[self._image.id]

    def _split_user_rows(self, before: StoredAnnotations, model: str) -> bool:
        """Move the result's rows to a new map annotation if a user added rows. Return whether they moved.

        The save changes the modification time of a `review` row, so it must precede the decision that is
        stored.
        """
        if model not in before.labels.current:
            return False
        stamp, values = before.labels.current[model]
        annotation, result_values = before.links[values.link_id].child, before.labels.get_result_values(model)
        user_rows = find_user_rows(annotation, result_values)
        if not (user_rows and annotation.details.permissions.canEdit()):
            return False
        new_link = self._storage.build_link(_build_map_annotation(stamp, result_values.items()))
        self._storage.save([new_link, detach_annotation(annotation, user_rows)])
        return True

    def _save_change(self, change: Change, before: StoredAnnotations) -> None:
        if _removes_all(change):
            return
        model, current_record = change.model, before.current_records.get(change.model)
        run = change.record.run if change.record else None
        values_stamp, values = before.labels.current.get(model, (None, None))
        stamps = [stamp for stamp in (current_record and current_record.stamp, values_stamp) if stamp]
        generation = max((stamp.generation + (stamp.run != run) for stamp in stamps), default=1)
        stamp = AnnotationStamp(model=model, run=run, generation=generation)
        annotations, rois = [], []
        file_names, tag = run_concurrently(
            lambda: self._upload_attachments(change, before, stamp) if change.record else (),
            lambda: (
                self._find_or_build_tag(change.tag)
                if change.tag and not before.labels.has_slidegrade_tag(change.tag)
                else None
            ),
        )
        if change.record:
            record_stamp, text = (
                stamp.model_copy(update={"files": file_names}),
                format_record_xml(change.record),
            )
            if current_record is None or (current_record.stamp, current_record.text) != (record_stamp, text):
                annotations.append(
                    stamp_annotation(omero.model.XmlAnnotationI(), RECORD_NAMESPACE, record_stamp)
                )
                annotations[-1].textValue = rstring(text)
            qupath_text = self._connection.settings.qupath_text
            rois = [
                build_roi(prediction, model, change.record.run, self._image.id, qupath_text)
                for prediction in change.add
            ]
        stale_tags = {
            text
            for link_id, text in before.find_tag_links(model).items()
            if text != change.tag and not before.can_remove(link_id)
        }
        if values_stamp and values_stamp.run == run:  # so that the tags' owner has no reason to rewrite it
            stale_tags.update(values_stamp.stale_tags)
        new_values_stamp = stamp.model_copy(
            update={"tag": change.tag, "stale_tags": tuple(sorted(stale_tags))}
        )
        stored_values = before.labels.get_result_values(model)
        pairs = [
            (key, value if stored_values.get(key) == value else _truncate_value(value))
            for key, value in change.metadata.items()
        ]
        is_stored = values is not None and (values_stamp, list(values.pairs)) == (new_values_stamp, pairs)
        if (pairs or change.tag) and not is_stored:
            annotations.append(_build_map_annotation(new_values_stamp, pairs))
        if tag is not None:
            annotations.append(tag)
        self._storage.save([*rois, *map(self._storage.build_link, annotations)])

    def _upload_attachments(
        self, change: Change, before: StoredAnnotations, stamp: AnnotationStamp
    ) -> tuple[str, ...]:
        """Upload the missing or changed attachments of `change`. Return the run's attachment names."""
        uploaded_files = before.find_uploaded_files(change.model, stamp.run)
        # OMERO.web lists files by name alone, and an image may hold several models' results.
        uploads = [
            FileUpload.from_path(path, f"slidegrade-{change.model}-{path.name}")
            for path in change.attachments
        ]
        pending_uploads = [
            file
            for file in uploads
            if file.name not in uploaded_files or uploaded_files[file.name].stamp.sha1 != file.sha1
        ]
        self._storage.attach(pending_uploads, ATTACHMENT_NAMESPACE, stamp)
        return tuple(sorted([upload.name for upload in uploads] or uploaded_files))

    def _find_or_build_tag(self, text: str) -> Any:
        """Return the group's oldest linkable tag with `text`, or a new one.

        In a read-only group, a login can link only the tags that it owns.
        """
        for tag in queries.find_tags(self._connection, TAG_NAMESPACE, text, self._image.group_id):
            if tag.details.permissions.canAnnotate():
                return omero.model.TagAnnotationI(tag.id.val, False)
        tag = omero.model.TagAnnotationI()
        tag.ns, tag.textValue = rstring(TAG_NAMESPACE), rstring(text)
        tag.description = rstring("Set by slidegrade, which is research software. Not a diagnosis.")
        return tag

    def _remove_superseded(self, change: Change, before: StoredAnnotations) -> Sequence[str]:
        # Read again, to detect regions that a user edited since the first read.
        after, model = self._fetch(with_regions=bool(change.remove)), change.model
        if not change.remove and _get_run_ids(after, model) - {change.record and change.record.run}:
            after = self._fetch()  # a concurrent writer's regions may need deleting
        link_ids, region_ids = after.find_stale_link_ids(model), set(change.remove)
        link_ids |= (
            before.find_tag_links(model).keys() & after.links.keys()
        ) - after.labels.get_current_link_ids(model)
        kept_ids: set[int] = set()
        if _is_removal_denied(change, before):
            # The current result stays complete, although this login may own its tag or its regions.
            record = before.current_records[model]
            link_ids, kept_ids = after.find_stale_link_ids(model), {record.id} & after.links.keys()
            new_runs = _get_run_ids(after, model) - _get_run_ids(before, model)
            region_ids -= _get_region_ids(after, model, {record.stamp.run, *new_runs})
        elif change.record is None:
            earlier_ids = before.find_link_ids(model) & after.links.keys()
            link_ids = (
                earlier_ids
                if _removes_all(change)
                else earlier_ids - after.labels.get_current_link_ids(model)
            )
            region_ids -= _get_region_ids(
                after, model, _get_run_ids(after, model) - _get_run_ids(before, model)
            )
        elif current_record := after.current_records.get(model):
            if current_record.stamp.run != change.record.run:
                region_ids.clear()  # the newer run's writer is responsible for them
            elif not (change.metadata or change.tag):
                old_link_ids = before.labels.get_current_link_ids(
                    model
                )  # no new key-values have superseded them
                link_ids |= old_link_ids & after.links.keys()
            elif change.attachments and after.has_missing_files(model):
                # A concurrent writer deleted them as orphans before this record was saved.
                self._upload_attachments(change, after, current_record.stamp.model_copy(update={"files": ()}))
            runs = _get_run_ids(after, model)
            superseded_runs = runs - {current_record.stamp.run, *_get_run_ids(before, model)}
            region_ids |= _get_region_ids(after, model, superseded_runs)
            # Keep files whose run has no record: a concurrent writer may be about to save it.
            link_ids -= {
                file.id
                for file in after.attachments
                if file.id not in before.links and file.stamp.run not in runs | {change.record.run}
            }
        stale_regions = [
            region for region in after.annotations if region.id in region_ids and region.is_prediction
        ]
        removable_ids = set(filter(after.can_remove, link_ids))
        self._storage.remove(
            [after.links[link_id] for link_id in removable_ids],
            [parse_roi_id(region.id) for region in stale_regions if region.removable],
            before.labels.get_result_values(model),
        )
        kept_ids |= link_ids - removable_ids
        owners = {after.links[link_id].details.owner.omeName.val for link_id in kept_ids}
        owners |= {region.author for region in stale_regions if not region.removable}
        return [
            f"Parts of an earlier result stay, because only {owner} may remove them"
            for owner in sorted(owners)
        ]


def replace_table(storage: AnnotationStorage, model: str, table: FileUpload | None) -> None:
    """Replace the results table of `model` on the container of `storage`. None removes it.

    Concurrent writers agree on the table to keep: the newest that is completely uploaded.
    """

    def fetch_tables() -> list[StampedLink]:
        (links,) = queries.run_queries(
            storage.connection,
            [queries.build_link_query(storage.kind)],
            [storage.parent_id],
            storage.group_id,
        )
        files = find_stamped_links(links, omero.model.FileAnnotation, TABLE_NAMESPACE)
        return [file for file in files if file.stamp.model == model]

    def remove_superseded() -> None:
        files = fetch_tables()
        if table:
            newest_id = max((file.id for file in files if file.is_uploaded), default=0)
            files = [file for file in files if file.id < newest_id]
        storage.remove([file.link for file in files if file.link.details.permissions.canDelete()])

    if table:
        newest = next(reversed(fetch_tables()), None)
        if not (newest and newest.is_uploaded and newest.stamp.sha1 == table.sha1):
            try:
                storage.attach([table], TABLE_NAMESPACE, AnnotationStamp(model=model))
            except FailedError:
                # A concurrent writer deletes an unfinished upload once its own table is complete.
                if not any(
                    file.is_uploaded and file.id > (newest.id if newest else 0) for file in fetch_tables()
                ):
                    raise
    _retry_on_conflict(remove_superseded)


def build_missing_image_error(image_id: object) -> FailedError:
    """Return the error for an image that is deleted or not visible to the login."""
    return FailedError(f"Image:{image_id} is not in OMERO, or this login may not see it")


def _build_map_annotation(stamp: AnnotationStamp, pairs: Iterable[tuple[str, str]]) -> Any:
    annotation = stamp_annotation(omero.model.MapAnnotationI(), VALUES_NAMESPACE, stamp)
    annotation.setMapValue([omero.model.NamedValue(*pair) for pair in pairs])
    return annotation


def _get_run_ids(stored: StoredAnnotations, model: str) -> set[str | None]:
    return {record.stamp.run for record in stored.records if record.stamp.model == model}


def _get_region_ids(stored: StoredAnnotations, model: str, runs: set[str | None]) -> set[str]:
    return {
        region.id
        for region in stored.annotations
        if region.mark and region.mark.model == model and region.mark.run in runs
    }


def _is_removal_denied(change: Change, stored: StoredAnnotations) -> bool:
    """Return whether `change` removes a record that the login may not delete."""
    record = stored.current_records.get(change.model)
    return change.record is None and record is not None and not stored.can_remove(record.id)


def _removes_all(change: Change) -> bool:
    return not (change.record or change.metadata or change.tag)


def _truncate_value(value: str) -> str:
    return value.encode()[:_MAX_VALUE_BYTES].decode(errors="ignore")


def _retry_on_conflict[T](operation: Callable[[], T]) -> T:
    """Run `operation`, retrying after a `WriteConflictError`, which guarantees that nothing was written."""
    for _ in range(_MAX_ATTEMPTS - 1):
        with contextlib.suppress(WriteConflictError):
            return operation()
    return operation()
