"""Reads outlines of a model's non-positive classes, and `Ignore*` outlines, as corrections of its result."""

from collections.abc import Sequence
from enum import StrEnum

import shapely
from pydantic import TypeAdapter
from shapely.geometry.base import BaseGeometry

from integration.primitives.class_synonyms import (
    IGNORE_CLASS,
    TUMOUR_NAMES,
    build_class_lookup,
    normalise_class_name,
)
from integration.primitives.names import is_class
from integration.primitives.overlaps import union_areas
from integration.record import RunRecord
from integration.repository import Annotation, Snapshot
from integration.review.verdict_scope import find_rivals, parse_keyword

_CLASS_NAMES = TypeAdapter(tuple[str, ...])


class Correction(StrEnum):
    """What an outline declares its area to be. The values are part of the stored baseline keys."""

    VIABLE = "viable"  # viable tumour, which counts towards the necrosis percentage
    OTHER = "other"  # any other non-positive class
    IGNORED = "ignored"  # no tissue


def map_correction(class_name: str | None, record: RunRecord) -> Correction | None:
    """Return the correction that an outline of `class_name` makes; None for a positive or unknown class."""
    parts = [normalise_class_name(part) for part in (class_name or "").split(":")]
    if parts[0] == IGNORE_CLASS:
        return Correction.IGNORED
    classes, positives = _get_classes(record, "classes"), _get_classes(record, "positive_classes")
    lookup = build_class_lookup(classes)
    names = [classes[lookup[key]] for key in (":".join(parts), *parts) if key in lookup]
    scoring = record.vocabulary.necrosis
    if not set(names).isdisjoint(positives):
        return None
    if scoring and (
        parts[0] in map(normalise_class_name, TUMOUR_NAMES) or set(names[:1]) & set(scoring.viable_classes)
    ):
        return Correction.VIABLE
    return Correction.OTHER if names else None


def find_correcting_outlines(
    snapshot: Snapshot, record: RunRecord
) -> dict[str, tuple[Annotation, Correction]]:
    """Return every outline with a correction, by a key that changes with its shape or its correction."""
    return {
        f"{shape_hash}:{correction}": (outline, correction)
        for class_name in dict.fromkeys(annotation.class_name for annotation in snapshot.annotations)
        if (correction := map_correction(class_name, record))
        for shape_hash, outline in snapshot.get_outlines(class_name).items()
    }


def read_corrections(
    snapshot: Snapshot, record: RunRecord
) -> tuple[list[tuple[Annotation, Correction]], list[str]]:
    """Return the corrections that were drawn after the slide's first result, and notes on ambiguous ones."""
    baseline = set(record.history.earlier_outlines or ())
    within_classes = [
        other.origin.within for other in (record, *snapshot.records.values()) if other.origin.within
    ]
    # An outline in a rival's baseline predates that rival's first result, and so was not meant for it.
    rivals = [
        (_build_lookup(rival), {key.partition(":")[0] for key in rival.history.earlier_outlines or ()})
        for rival in find_rivals(snapshot, record)
        if not rival.is_tombstone
    ]
    corrections, ambiguous_classes = [], set()
    for key, (outline, correction) in find_correcting_outlines(snapshot, record).items():
        class_name, shape_hash = outline.class_name or "", key.partition(":")[0]
        if key in baseline or parse_keyword(class_name, outline.name):
            continue
        if any(
            normalise_class_name(class_name) in lookup and shape_hash not in hashes
            for lookup, hashes in rivals
        ):
            ambiguous_classes.add(class_name)
        elif not any(is_class(class_name, name) for name in within_classes):
            corrections.append((outline, correction))
    return corrections, [
        f"Outlines of the class '{name}' are not applied, because more than one model on this slide has that class"
        for name in sorted(ambiguous_classes)
    ]


def find_enclosed_regions(
    boundaries: Sequence[BaseGeometry], regions: Sequence[BaseGeometry]
) -> BaseGeometry:
    """Return the `regions` that lie wholly inside one of the tumour outlines `boundaries`."""
    indices = shapely.STRtree(regions).query(boundaries, "covers")[1].tolist() if boundaries else []
    return union_areas(regions[index] for index in set(indices))


def _build_lookup(record: RunRecord) -> dict[str, int]:
    return build_class_lookup((*_get_classes(record, "classes"), record.vocabulary.region_class))


def _get_classes(record: RunRecord, setting: str) -> tuple[str, ...]:
    return _CLASS_NAMES.validate_python(record.origin.settings.get(setting, ()))
