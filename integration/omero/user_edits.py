"""Detection of users' edits to slidegrade's annotations. An edited annotation is detached, never deleted."""

from collections.abc import Mapping, Sequence
from typing import Any

import omero.model
from omero.rtypes import rstring, unwrap

from integration.formats.metadata_hashes import hash_pair, parse_hashes
from integration.omero.labels import CLIENT_VALUES_NAMESPACE, DETACHED_NAMESPACE, AnnotationStamp
from integration.repository import key_prefix

KeyValueRow = tuple[str, str]


def find_user_rows(annotation: Any, handled_values: Mapping[str, str]) -> list[KeyValueRow]:
    """Return the rows that a user added to or changed in the stamped map annotation `annotation`.

    `handled_values` are the rows that `writeback` has read. It copies a user's edits among them to the new
    key-values, so they are not returned.
    """
    stamp = AnnotationStamp.find(unwrap(annotation.description))
    if stamp is None or not isinstance(annotation, omero.model.MapAnnotation):
        return []
    rows = [(pair.name, pair.value) for pair in annotation.getMapValue() or () if pair]
    hashes, details = parse_hashes(dict(rows), stamp.model), annotation.details
    is_updated = details.updateEvent.id.val != details.creationEvent.id.val
    return [
        (key, value)
        for key, value in rows
        if not key.startswith(key_prefix(stamp.model))
        or (
            handled_values.get(key) != value
            and (hash_pair(key, value) not in hashes if hashes else is_updated)
        )
    ]


def has_user_text(annotation: Any) -> bool:
    """Return whether a user named a stamped annotation, extended its description or renamed its file."""
    stamp, user_text = AnnotationStamp.split_description(unwrap(annotation.description))
    if stamp is None:
        return False
    file = annotation.file if isinstance(annotation, omero.model.FileAnnotation) else None
    is_renamed = file is not None and not file.name.val.startswith(f"slidegrade-{stamp.model}-")
    return bool(user_text or unwrap(annotation.name) or is_renamed)


def detach_annotation(annotation: Any, user_rows: Sequence[KeyValueRow]) -> Any:
    """Remove the stamp from `annotation`, and all rows except `user_rows`. Its links are unchanged."""
    annotation.description = rstring(AnnotationStamp.split_description(unwrap(annotation.description))[1])
    annotation.ns = rstring(DETACHED_NAMESPACE)
    if isinstance(annotation, omero.model.MapAnnotation):
        annotation.ns = rstring(CLIENT_VALUES_NAMESPACE)
        annotation.setMapValue([omero.model.NamedValue(*row) for row in user_rows])
    return annotation
