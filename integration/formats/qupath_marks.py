"""Marks on the objects of a QuPath project. QuPath's GeoJSON export preserves them."""

import hashlib
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from shapely.geometry.base import BaseGeometry

from integration.marks import Mark, content_hash

MARK_KEY = "slidegrade.mark"
ID_KEY = "Object ID"
_DEFAULT_PLANE = (-1, 0, 0)


@dataclass(frozen=True)
class EditableFields:
    """The fields of a PathObject, other than its ROI, that a user can edit. Their order is part of the hashes.

    Measurements and the lock are excluded, because QuPath's commands change them on all objects at once.
    """

    class_name: str | None = None
    name: str | None = None
    colour: int | None = None
    plane: tuple[int, ...] = _DEFAULT_PLANE
    metadata: tuple[tuple[str, str], ...] = ()  # includes the description

    def hash_annotation(self, geometry: BaseGeometry) -> str:
        """Return the content hash of an annotation with these fields and `geometry`."""
        return content_hash(geometry, *vars(self).values())

    def hash_tile(self, corners: tuple[float, ...] | None) -> str:
        """Return the content hash of a tile with these fields and the rectangle `corners`."""
        # Tiles are numerous and always rectangular, so this skips geometry normalisation.
        return hashlib.sha256(ascii((corners, *vars(self).values())).encode()).hexdigest()[:16]


def select_user_metadata(metadata: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Return the sorted, non-empty items of `metadata`, without the mark and the object id."""
    return tuple(
        sorted((key, text) for key, text in metadata.items() if text and key not in (ID_KEY, MARK_KEY))
    )


def build_mark_metadata(mark: Mark) -> Mapping[str, str]:
    """Return the object metadata that stores `mark`, with an object id derived from it."""
    return {MARK_KEY: str(mark), ID_KEY: _derive_object_id(mark)}


def find_mark(metadata: Mapping[str, str]) -> Mark | None:
    """Return the mark in `metadata`, or None. A user's duplicate has a new object id, and counts as unmarked."""
    mark = Mark.find(metadata.get(MARK_KEY))
    return mark if mark and metadata.get(ID_KEY) == _derive_object_id(mark) else None


def _derive_object_id(mark: Mark) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"slidegrade {mark.model} {mark.run} {mark.region}"))
