"""The `Repository` implementation for an OMERO target."""

import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import batched, islice
from pathlib import Path
from typing import Any

from grading.errors import FailedError
from grading.slide import Slide
from integration.access import Access
from integration.omero import images, queries, stored_annotations
from integration.omero.address import OmeroAddress
from integration.omero.connection import OmeroConnection
from integration.omero.credentials import resolve_settings
from integration.omero.images import ImageListing, OmeroImage
from integration.omero.logins import OmeroUser, OwnerConnection, OwnerUnavailableError, get_user, log_in
from integration.omero.pixels import OmeroSlide
from integration.omero.storage import AnnotationStorage, FileUpload
from integration.omero.stored_annotations import StoredAnnotations
from integration.omero.writing import ImageWriter, build_missing_image_error, replace_table
from integration.repository import RESULTS_FOLDER, Change, Entry, Finding, RelatedSlide, Repository, Snapshot

# A page for `read` contains whole records and outlines, so it is smaller than a listing page.
READ_PAGE_IMAGES = 100
_READ_PAGE_SHAPES = 5000
_MAX_OWNER_CONNECTIONS = 8

_logger = logging.getLogger(__name__)


class OmeroRepository(Repository):
    """The images that `address` selects. Annotations are fetched in pages, in listing order."""

    def __init__(self, address: OmeroAddress, access: Access) -> None:
        super().__init__(access)
        self._address, self._settings = address, resolve_settings(address, access)
        self._lock = threading.RLock()
        self._images: dict[int, OmeroImage] = {}
        self._unread_shape_counts: dict[int, int] = {}  # by image id, in listing order
        self._annotation_cache: dict[int, StoredAnnotations] = {}
        self._owner_connections: dict[tuple[int, int], OmeroConnection] = {}
        self._sudo_errors: dict[tuple[int, int], str] = {}  # by (owner id, group id)
        self._last_unpaged_id = -1  # the last image that was fetched individually
        self._shared_cache: dict[object, Any] = {}
        with ExitStack() as stack:
            self._connection = stack.enter_context(log_in(self._settings, access))
            images.check_exists(self._connection, address)
            self._login_stack = stack.pop_all()

    def entries(self) -> Iterator[Entry]:
        ids = images.list_image_ids(self._connection, self._address)
        for start in range(0, len(ids), queries.MAX_IDS):
            page = images.list_page(self._connection, ids[start : start + queries.MAX_IDS])
            # An Image target is always listed, so that a label or macro image is refused with a reason.
            scans = [
                listing
                for listing in page
                if not listing.image.is_photograph or self._address.kind == "Image"
            ]
            with self._lock:
                entries = [self._register_entry(listing) for listing in scans]
                self._unread_shape_counts |= {listing.image.id: listing.shape_count for listing in scans}
            yield from entries

    def entry(self, entry_id: str) -> Entry:
        is_id = entry_id.isascii() and entry_id.isdigit() and len(entry_id) < 19
        for listing in images.list_page(self._connection, [int(entry_id)] if is_id else []):
            return self._register_entry(listing)
        raise build_missing_image_error(entry_id)

    def fingerprint(self, entry: Entry) -> str:
        return self._get_image(entry).fingerprint

    def open(self, entry: Entry) -> Slide:
        return OmeroSlide(self._connection, self._get_image(entry))

    def read_header_spacing(self, entry: Entry) -> None:
        """Return None, because `fingerprint` already covers the pixel size."""

    def read(self, entry: Entry) -> Snapshot:
        return self._get_stored_annotations(self._get_image(entry)).build_snapshot()

    def update(self, entry: Entry, decide: Callable[[Snapshot], Change | None]) -> Sequence[str]:
        image = self._get_image(entry)
        try:
            return ImageWriter(
                self._get_owner_connection(image.owner_id, image.owner, image.group_id), image
            ).update(decide)
        finally:
            with self._lock:
                self._annotation_cache.pop(image.id, None)

    def results_root(self, entry: Entry) -> Path:
        # Image ids repeat between servers.
        return Path.cwd() / RESULTS_FOLDER / re.sub(r"[^\w.-]", "_", self._settings.server)

    def check_writable(self, entry: Entry) -> None:
        image = self._get_image(entry)
        if self._get_stored_annotations(image).can_annotate:
            return
        if sudo_error := self._sudo_errors.get((image.owner_id, image.group_id)):
            raise FailedError(
                f"{sudo_error}, and {self._user.name} may not annotate the image. "
                "Ask an OMERO administrator to change its owner to an active member of the group"
            )
        raise FailedError(
            f"This login may not annotate the images of {image.owner} in this group. Log in as {image.owner}, "
            "use sudo, or have the group made read-annotate. --files-only grades without writing back"
        )

    def publish_table(self, model: str, table: Path | None) -> None:
        kind, container_id = self._address.kind, self._address.id
        if kind not in ("Dataset", "Project"):
            return
        for container in queries.run_queries(
            self._connection, [queries.build_object_query(kind)], [container_id]
        )[0]:
            owner, group_id = container.details.owner, container.details.group.id.val
            connection = self._get_owner_connection(owner.id.val, owner.omeName.val, group_id)
            if table and connection is self._connection and not container.details.permissions.canAnnotate():
                _logger.warning(
                    "The results table is not attached: this login may not annotate the %s", kind.lower()
                )
                return
            upload = FileUpload.from_path(table, f"slidegrade-{model}-{table.name}") if table else None
            replace_table(AnnotationStorage(connection, kind, container_id, group_id), model, upload)

    def share_cache(self, cache: dict[object, Any]) -> None:
        self._shared_cache = cache

    def find_related_slides(self) -> Mapping[str, Sequence[RelatedSlide]]:
        slides_by_dataset = {}
        for dataset_id in sorted(images.find_related_datasets(self._connection, self._address)):
            if (key := self._format_uri("Dataset", dataset_id)) not in self._shared_cache:
                self._shared_cache[key] = tuple(self._list_related_slides(dataset_id))
            slides_by_dataset[key] = self._shared_cache[key]
        return slides_by_dataset

    def diagnose(self, entries: Sequence[Entry]) -> Iterator[Finding]:
        yield Finding("ok", "OMERO login", f"{self._user.name} on {self._settings.server}, encrypted")
        if not self._settings.ca_file:
            yield Finding("note", "OMERO certificate", "It is not verified. Set OMERO_CA_FILE or `ca_file`")

    def close(self) -> None:
        with self._lock:
            while self._owner_connections:
                self._owner_connections.popitem()[1].close()
        self._login_stack.close()

    @cached_property
    def _user(self) -> OmeroUser:
        return get_user(self._connection)

    def _format_uri(self, kind: str, object_id: int) -> str:
        return f"omero://{self._settings.server}/{kind}:{object_id}"

    def _list_related_slides(self, dataset_id: int) -> Iterator[RelatedSlide]:
        ids = sorted(queries.select_column(self._connection, queries.IMAGES_IN_DATASETS, [dataset_id]))
        reason = f"in Dataset:{dataset_id}, but not in the target"
        for page in batched(ids, queries.MAX_IDS):
            for listing in images.list_page(self._connection, page):
                if not listing.image.is_photograph:
                    uri = self._format_uri("Image", listing.image.id)
                    yield RelatedSlide(listing.image.name, reason, listing.metadata, uri)

    def _register_entry(self, listing: ImageListing) -> Entry:
        image, web_url = listing.image, self._settings.web_url
        with self._lock:
            self._images[image.id] = image
            self._annotation_cache.pop(image.id, None)
        return Entry(
            id=str(image.id),
            uri=self._format_uri("Image", image.id),
            name=image.name,
            revision=listing.revision,
            metadata=listing.metadata,
            tags=listing.tags,
            owner=image.owner,
            link=web_url and f"{web_url.rstrip('/')}/webclient/?show=image-{image.id}",
        )

    def _get_image(self, entry: Entry) -> OmeroImage:
        if int(entry.id) not in self._images:  # it was listed by another process
            self.entry(entry.id)
        return self._images[int(entry.id)]

    def _get_stored_annotations(self, image: OmeroImage) -> StoredAnnotations:
        with self._lock:
            if image.id not in self._annotation_cache:
                connection = self._get_owner_connection(image.owner_id, image.owner, image.group_id)
                ids = self._take_page_ids(image)
                if len(ids) == 1:  # a worker process, or an image with many shapes: cache only one
                    self._annotation_cache.pop(self._last_unpaged_id, None)
                    self._last_unpaged_id = image.id
                # Several pages are in use if the listing alternates between groups or owners.
                retained = dict(list(self._annotation_cache.items())[-2 * READ_PAGE_IMAGES :])
                self._annotation_cache = retained | stored_annotations.fetch_stored_annotations(
                    connection, ids, image.group_id
                )
            if image.id not in self._annotation_cache:
                raise build_missing_image_error(image.id)
            return self._annotation_cache[image.id]

    def _take_page_ids(self, first_image: OmeroImage) -> list[int]:
        """Return the ids of `first_image` and the next unread images that need the same permissions."""
        if first_image.id not in self._unread_shape_counts:
            return [first_image.id]
        ids: list[int] = []
        shape_count = 0
        following = (
            self._images[image_id] for image_id in self._unread_shape_counts if image_id >= first_image.id
        )
        for image in islice(following, 2 * READ_PAGE_IMAGES):
            if image.group_id == first_image.group_id and (
                image.owner_id == first_image.owner_id or not self._settings.sudo
            ):
                shape_count += self._unread_shape_counts[image.id]
                if ids and (len(ids) == READ_PAGE_IMAGES or shape_count > _READ_PAGE_SHAPES):
                    break
                ids.append(image.id)
        for image_id in ids:
            del self._unread_shape_counts[image_id]
        return list({first_image.id, *ids})

    def _get_owner_connection(self, owner_id: int, owner: str, group_id: int) -> OmeroConnection:
        """Return a sudo connection as `owner`, or the login's own if sudo is off or `owner` is unavailable."""
        key = owner_id, group_id
        if not self._settings.sudo or self._user.id == owner_id or key in self._sudo_errors:
            return self._connection
        with self._lock:
            try:
                connection = self._owner_connections.pop(key, None) or OwnerConnection(
                    self._connection, owner, group_id
                )
            except OwnerUnavailableError as error:
                _logger.info("%s. Acting as %s", error, self._user.name)
                self._sudo_errors[key] = str(error)
                return self._connection
            self._owner_connections[key] = connection
            if len(self._owner_connections) > _MAX_OWNER_CONNECTIONS:
                self._owner_connections.pop(next(iter(self._owner_connections))).close()
            return connection
