"""Paged listing of a target's images with their key-values, tags and revisions."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import omero.model

from grading.errors import UsageError
from grading.readers.photographs import is_photograph
from grading.slide import Spacing
from integration.omero import queries
from integration.omero.address import OmeroAddress
from integration.omero.connection import OmeroConnection
from integration.omero.labels import (
    TAG_NAMESPACE,
    VALUES_NAMESPACE,
    AnnotationStamp,
    ImageLabels,
    KeyValueLink,
    TagLink,
)
from integration.repository import compute_digest

_MODEL_KINDS = {"Tag": "TagAnnotation", "Group": "ExperimenterGroup"}


@dataclass(frozen=True, slots=True)
class OmeroImage:
    """The attributes of an OMERO image and its primary Pixels object."""

    id: int
    name: str
    owner_id: int
    owner: str
    group_id: int
    pixels_id: int
    pixels_sha1: str
    imported_ms: int
    width_px: int
    height_px: int
    plane_count: int
    channel_count: int
    time_point_count: int
    pixel_type: str
    spacing: Spacing | None

    @property
    def fingerprint(self) -> str:
        # OMERO's SHA-1 is often a placeholder, but imported pixels never change under their id.
        size = (self.width_px, self.height_px, self.plane_count, self.channel_count, self.time_point_count)
        pixel_hash = compute_digest(self.pixels_id, self.pixels_sha1, self.imported_ms, size, self.pixel_type)
        return f"{pixel_hash}@{self.spacing.x_um:.9g}x{self.spacing.y_um:.9g}" if self.spacing else pixel_hash

    @property
    def is_photograph(self) -> bool:
        """Whether this is a label or macro image. Only a name with the importer's `[series]` suffix counts."""
        size_px = self.width_px, self.height_px
        return self.name.rstrip().endswith("]") and is_photograph(self.name, size_px, self.spacing)


@dataclass(frozen=True)
class ImageListing:
    """An image with the metadata and revision that listing returns."""

    image: OmeroImage
    revision: str
    metadata: Mapping[str, str]
    tags: tuple[str, ...]
    shape_count: int


def list_image_ids(connection: OmeroConnection, address: OmeroAddress) -> list[int]:
    """Return the sorted ids of the images that `address` selects.

    A tag selects the tagged images, and the images of tagged datasets and projects.
    """

    def select_ids(query: str, ids: Collection[int]) -> set[int]:
        return queries.select_column(connection, query, ids)

    ids_by_kind: dict[str, set[int]] = defaultdict(set, {address.kind: {address.id}})
    for kind in ("Project", "Dataset", "Image"):
        ids_by_kind[kind] |= select_ids(queries.build_tagged_query(kind), ids_by_kind["Tag"])
    ids_by_kind["Dataset"] |= select_ids(queries.DATASETS_IN_PROJECTS, ids_by_kind["Project"])
    ids_by_kind["Image"] |= select_ids(queries.IMAGES_IN_DATASETS, ids_by_kind["Dataset"])
    return sorted(ids_by_kind["Image"] | select_ids(queries.IMAGES_IN_GROUPS, ids_by_kind["Group"]))


def find_related_datasets(connection: OmeroConnection, address: OmeroAddress) -> set[int]:
    """Return the datasets that hold the images of `address`, and the other datasets of their projects."""
    if address.kind in ("Project", "Group"):
        return set()
    dataset_ids = {address.id}
    if address.kind != "Dataset":
        dataset_ids = queries.select_column(
            connection, queries.DATASETS_OF_IMAGES, list_image_ids(connection, address)
        )
    project_ids = queries.select_column(connection, queries.PROJECTS_OF_DATASETS, dataset_ids)
    dataset_ids |= queries.select_column(connection, queries.DATASETS_IN_PROJECTS, project_ids)
    return dataset_ids - {address.id} if address.kind == "Dataset" else dataset_ids


def check_exists(connection: OmeroConnection, address: OmeroAddress) -> None:
    """Raise `UsageError` unless the object of `address` exists and is visible to the login."""
    kind = _MODEL_KINDS.get(address.kind, address.kind)
    exists = bool(queries.select_column(connection, queries.build_id_query(kind), [address.id]))
    if exists and address.kind == "Group":  # groups are visible to non-members too
        context = connection.read(lambda session: session.admin.getEventContext())
        exists = context.isAdmin or address.id in context.memberOfGroups
    if not exists:
        server = connection.settings.server
        raise UsageError(f"{address.kind}:{address.id} is not on {server}, or this login may not see it")


def list_page(connection: OmeroConnection, ids: Collection[int]) -> Iterator[ImageListing]:
    """Yield the images with `ids`, omitting those that are deleted or not visible to the login."""
    state_queries = (queries.SHAPE_AGGREGATES, queries.LINK_AGGREGATES, *queries.MARKED_ROI_LINKS)
    page_queries = (queries.MAP_VALUES, queries.IMAGES, queries.TAGS, queries.MAPS, *state_queries)
    pair_rows, image_rows, tag_rows, map_rows, *state_rows = queries.run_queries(
        connection, page_queries, ids
    )
    pairs, tags, maps, *states_by_image = map(
        _group_by_first_column, (pair_rows, tag_rows, map_rows, *state_rows)
    )
    for image_id, rows in sorted(_group_by_first_column(image_rows).items()):
        image = _parse_image_row(
            image_id, *min(rows, key=lambda row: row[4])
        )  # the lowest Pixels id is primary
        labels = ImageLabels(
            (
                TagLink(link_id, text or "", namespace == TAG_NAMESPACE)
                for link_id, namespace, text in tags[image_id]
            ),
            (
                KeyValueLink(
                    link_id,
                    event_id,
                    AnnotationStamp.find(text) if namespace == VALUES_NAMESPACE else None,
                    pairs[link_id],
                )
                for link_id, namespace, text, event_id in maps[image_id]
            ),
        )
        metadata = {key: value for key, (value, _) in sorted(labels.get_visible_values().items())}
        tag_texts = tuple(labels.get_visible_tags())
        state = [sorted(by_image[image_id]) for by_image in states_by_image]
        revision = compute_digest(
            image.fingerprint, image.name, image.owner_id, image.group_id, metadata, tag_texts, state
        )
        yield ImageListing(image, revision, metadata, tag_texts, state[0][0][0] if state[0] else 0)


def _group_by_first_column(rows: list[list[Any]]) -> dict[int, list[Any]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row[0]].append(tuple(row[1:]))
    return grouped


def _parse_image_row(*row: Any) -> OmeroImage:
    *fields, size_x, size_y, objective_power = row
    spacing = Spacing.plausible(_parse_length_um(size_x), _parse_length_um(size_y or size_x))
    return OmeroImage(*fields, spacing or Spacing.from_objective(objective_power))  # type: ignore[call-arg]


def _parse_length_um(length: Mapping[str, Any] | None) -> float | None:
    return None if length is None else _convert_to_um(length["value"].getValue(), length["unit"].getValue())


@lru_cache(maxsize=256)
def _convert_to_um(value: float, unit: str) -> float | None:
    if unit in ("PIXEL", "REFERENCEFRAME"):  # not lengths
        return None
    return float(omero.model.LengthI(omero.model.LengthI(value, unit), "MICROMETER").getValue())
