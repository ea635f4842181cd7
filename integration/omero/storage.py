"""OMERO's write operations: saving objects, uploading files and deleting."""

import hashlib
import mimetypes
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import omero.cmd
import omero.model
from omero.rtypes import rlong, rstring

from integration.omero import queries
from integration.omero.connection import (
    OmeroConnection,
    OmeroSession,
    WriteConflictError,
    build_group_context,
    run_concurrently,
    wait_for_response,
)
from integration.omero.labels import AnnotationStamp
from integration.omero.user_edits import detach_annotation, find_user_rows, has_user_text

_BLOCK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class FileUpload:
    """A file to upload, with the SHA-1 of its content."""

    name: str
    content: bytes
    sha1: str

    @classmethod
    def from_path(cls, path: Path, name: str) -> Self:
        """Read the file `path`, to be uploaded as `name`."""
        content = path.read_bytes()
        return cls(name, content, hashlib.sha1(content, usedforsecurity=False).hexdigest())


def stamp_annotation(annotation: Any, namespace: str, stamp: AnnotationStamp) -> Any:
    """Set the namespace of `annotation`, store `stamp` in its description, and return it."""
    annotation.ns, annotation.description = rstring(namespace), rstring(str(stamp))
    return annotation


@dataclass(frozen=True)
class AnnotationStorage:
    """Write operations on the image or container `kind`:`parent_id`, in its group `group_id`."""

    connection: OmeroConnection
    kind: str
    parent_id: int
    group_id: int

    def build_link(self, annotation: Any) -> Any:
        """Return an unsaved link from the parent object to `annotation`."""
        link = getattr(omero.model, f"{self.kind}AnnotationLinkI")()
        link.parent, link.child = getattr(omero.model, f"{self.kind}I")(self.parent_id, False), annotation
        return link

    def save(self, objects: Sequence[Any]) -> None:
        """Save `objects` in one transaction."""
        if objects:
            self.connection.write(
                lambda session: session.updates.saveArray(objects, build_group_context(self.group_id))
            )

    def attach(self, uploads: Sequence[FileUpload], namespace: str, stamp: AnnotationStamp) -> None:
        """Link and then upload `uploads`, so that an interrupted upload can be found and removed."""
        links = [self.build_link(_file_annotation(upload, namespace, stamp)) for upload in uploads]
        context = build_group_context(self.group_id)

        def upload_files(session: OmeroSession) -> None:
            stores: list[Any] = []

            def open_store() -> None:
                stores.append(session.factory.createRawFileStore(context))

            def write_file(store: Any, link: Any, upload: FileUpload) -> None:
                store.setFileId(link.child.file.id.val, context)
                for start in range(0, max(1, len(upload.content)), _BLOCK_BYTES):
                    block = upload.content[start : start + _BLOCK_BYTES]
                    store.write(block, start, len(block), context)
                store.save(context)  # the server computes the hash

            try:
                saved_links, *_ = run_concurrently(
                    lambda: session.updates.saveAndReturnArray(links, context), *[open_store] * len(uploads)
                )
                run_concurrently(
                    *(
                        partial(write_file, *arguments)
                        for arguments in zip(stores, saved_links, uploads, strict=True)
                    )
                )
            finally:
                run_concurrently(*(partial(self.connection.release, session, store) for store in stores))

        if uploads:
            self.connection.write(upload_files)

    def remove(
        self,
        links: Collection[Any],
        roi_ids: Collection[int] = (),
        handled_values: Mapping[str, str] | None = None,
    ) -> None:
        """Delete `links` and `roi_ids`, but detach each stamped annotation that has a user's additions.

        `handled_values` is passed to `find_user_rows`.
        """
        annotations = {
            link.child.id.val: link.child
            for link in links
            if not isinstance(link.child, omero.model.TagAnnotation)
            and link.child.details.permissions.canEdit()
        }
        (rows,) = queries.run_queries(
            self.connection, [queries.ANNOTATED_ANNOTATIONS], annotations, self.group_id
        )
        annotated_ids = {row[0] for row in rows}
        detached = {
            annotation_id: detach_annotation(annotation, user_rows)
            for annotation_id, annotation in annotations.items()
            if (user_rows := find_user_rows(annotation, handled_values or {}))
            or annotation_id in annotated_ids
            or has_user_text(annotation)
        }
        # If interrupted, a record must not outlive its regions, nor a tag the key-values that name it.
        map_ids = {key for key, value in detached.items() if isinstance(value, omero.model.MapAnnotation)}
        self.save([annotation for key, annotation in detached.items() if key not in map_ids])
        self._delete_links([link for link in links if link.child.id.val not in detached], roi_ids)
        self.save([annotation for key, annotation in detached.items() if key in map_ids])

    def _delete_links(self, links: Collection[Any], roi_ids: Collection[int]) -> None:
        """Delete `links` and `roi_ids`. Key-values and records cascade with their last link; tags do not."""
        files_by_link = {
            link.id.val: link.child for link in links if isinstance(link.child, omero.model.FileAnnotation)
        }
        link_kind = f"{self.kind}AnnotationLink"
        file_ids = [file.id.val for file in files_by_link.values() if file.details.permissions.canDelete()]
        # Delete ROIs first, to minimise the interval since the check that no user edited them.
        first_targets = {
            link_kind: [link.id.val for link in links if link.id.val not in files_by_link],
            "Roi": list(roi_ids),
        }
        _, unshared_ids = run_concurrently(
            lambda: self._delete(first_targets),
            lambda: self._find_unshared_files(file_ids, list(files_by_link)),
        )
        self._delete({link_kind: list(files_by_link), "FileAnnotation": unshared_ids})

    def _find_unshared_files(self, file_ids: list[int], link_ids: list[int]) -> list[int]:
        """Return the `file_ids` that have no links besides `link_ids`. Deleting a file deletes all its links."""
        cascade = self._delete({"FileAnnotation": file_ids}, dry_run=True)
        removed_links = {(f"{self.kind}AnnotationLink", link_id) for link_id in link_ids}
        cascaded_links = {
            (kind.rpartition(".")[2], link_id)
            for kind, ids in cascade.items()
            if kind.endswith("Link")
            for link_id in ids
        }
        if cascaded_links <= removed_links:
            return file_ids
        return [
            unshared_id
            for file_id in file_ids
            if len(file_ids) > 1
            for unshared_id in self._find_unshared_files([file_id], link_ids)
        ]

    def _delete(self, targets: Mapping[str, list[int]], dry_run: bool = False) -> Mapping[str, list[int]]:
        request = omero.cmd.Delete2(
            targetObjects={kind: ids for kind, ids in targets.items() if ids}, dryRun=dry_run
        )

        def submit(session: OmeroSession) -> Mapping[str, list[int]]:
            handle = session.factory.submit(request, build_group_context(self.group_id))
            try:
                response = wait_for_response(handle)
            finally:
                self.connection.release(session, handle)
            if isinstance(response, omero.cmd.ERR):
                reason = getattr(response, "message", None) or response.name
                raise WriteConflictError(f"OMERO did not remove the old result: {reason}")
            return dict(response.deletedObjects)

        return self.connection.write(submit) if request.targetObjects else {}


def _file_annotation(upload: FileUpload, namespace: str, stamp: AnnotationStamp) -> Any:
    file = omero.model.OriginalFileI()
    file.name, file.path, file.size = rstring(upload.name), rstring("slidegrade/"), rlong(0)
    file.mimetype = rstring(mimetypes.guess_type(upload.name)[0] or "application/octet-stream")
    file.hasher = omero.model.ChecksumAlgorithmI()
    file.hasher.value = rstring("SHA1-160")
    annotation = omero.model.FileAnnotationI()
    annotation.file = file
    return stamp_annotation(annotation, namespace, stamp.model_copy(update={"sha1": upload.sha1}))
