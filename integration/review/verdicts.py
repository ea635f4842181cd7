"""Reads reviewers' verdicts on a model's regions, and on the slide, from a snapshot."""

from collections.abc import Iterable
from dataclasses import dataclass

import shapely
from shapely.geometry.base import BaseGeometry

from integration.primitives.class_synonyms import TUMOUR_NAMES, is_synonym
from integration.primitives.names import is_class, normalise_name
from integration.primitives.overlaps import resolve_overlaps, union_areas
from integration.record import LabelSchema, RunRecord
from integration.repository import Annotation, Authorship, Snapshot
from integration.review.corrections import Correction, find_enclosed_regions, map_correction, read_corrections
from integration.review.verdict_scope import (
    REVIEW_KEY,
    ScopedVerdicts,
    find_markers,
    find_rivals,
    parse_keyword,
    scope_verdicts,
)

ShapeVerdict = tuple[Annotation, bool]  # a shape, and whether it marks its area as positive


@dataclass(frozen=True)
class SlideVerdict:
    label: str | None = None  # None accepts the current result
    authorship: Authorship | None = None


@dataclass(frozen=True)
class RegionVerdicts:
    removed: BaseGeometry  # no longer positive, unless `added` covers it
    added: BaseGeometry  # marked as positive by a reviewer
    accepted: BaseGeometry  # the part of `added` that began as a prediction or is marked "accept"
    dismissed: tuple[BaseGeometry, ...]  # what later runs must not draw again
    deleted: tuple[str, ...]  # by `Mark.identity`
    confirmed: dict[str, BaseGeometry]  # regions that a person accepted or redrew, by `Mark.identity`
    is_cleared: bool  # all regions were deleted and nothing was drawn, which is not a verdict
    authorships: tuple[Authorship, ...]
    corrections: dict[Correction, BaseGeometry]  # disjoint from each other and from `added`; none is empty
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.corrections) or not (self.removed.is_empty and self.added.is_empty)

    @property
    def rejected(self) -> BaseGeometry:
        return self.removed.difference(self.added)


class _PointIndex:
    """The markers without an area, which act on the regions that they touch."""

    def __init__(self, markers: Iterable[ShapeVerdict]) -> None:
        self._points = [(marker, is_accept) for marker, is_accept in markers if marker.geometry.area == 0]
        self._tree = shapely.STRtree([marker.geometry for marker, _ in self._points])

    def find_touching(self, shape: BaseGeometry) -> list[ShapeVerdict]:
        return [self._points[index] for index in sorted(self._tree.query(shape, "intersects"))]


def parse_verdict(annotation: Annotation) -> bool | None:
    """Return True for a shape whose class or name is "accept", False for "reject", otherwise None."""
    keyword = parse_keyword(annotation.class_name, annotation.name)
    return keyword.is_accept if keyword else None


def find_positive_outlines(snapshot: Snapshot, schema: LabelSchema) -> dict[str, Annotation]:
    """Return people's outlines of the model's class or a synonym, by the hash of their shape."""
    class_names = dict.fromkeys(annotation.class_name for annotation in snapshot.annotations)
    return {
        key: outline
        for class_name in class_names
        if _is_positive_class(class_name, schema)
        for key, outline in snapshot.get_outlines(class_name).items()
    }


def is_exact_class(class_name: str | None, schema: LabelSchema) -> bool:
    return is_class(class_name, schema.region_class) or is_class(class_name, schema.predicted_class)


def find_accepted_prediction_ids(snapshot: Snapshot) -> frozenset[str]:
    """Return the ids of the predictions, of any run, that have an `accept` point and no `reject` point."""
    points = _PointIndex((marker, keyword.is_accept) for marker, keyword in find_markers(snapshot))
    decisions = {a.id: points.find_touching(a.geometry) for a in snapshot.annotations if a.is_prediction}
    return frozenset(
        key
        for key, verdicts in decisions.items()
        if verdicts and all(is_positive for _, is_positive in verdicts)
    )


def read_region_verdicts(snapshot: Snapshot, record: RunRecord) -> RegionVerdicts:
    """Return the verdicts on `record`'s regions: deletions, edits, markers and added outlines."""
    history, schema, scoped = record.history, record.vocabulary, scope_verdicts(snapshot, record)
    points = _PointIndex(scoped.markers)
    areas = [(a, is_positive) for a, is_positive in scoped.markers if a.geometry.area > 0]
    reviewed_annotations = [annotation for annotation, _ in areas]
    drawn, confirmed, dismissed = [], [], list(history.dismissed)
    present, untouched = set(), set()
    corrections, notes = read_corrections(snapshot, record)
    reviewed_annotations += [outline for outline, _ in corrections]
    boundaries = [outline.geometry for outline, correction in corrections if correction == Correction.VIABLE]

    for outline in _find_added_outlines(snapshot, record):
        # A split or merged region has lost its mark but not its class, and points still apply to it.
        is_piece = is_class(outline.class_name, schema.predicted_class)
        touching = points.find_touching(outline.geometry) if is_piece else []
        reviewed_annotations += [outline, *(point for point, _ in touching)]
        if all(is_positive for _, is_positive in touching):
            drawn.append((outline, True))
        else:
            areas.append((outline, False))

    for region in snapshot.annotations:
        if region.mark is None or region.mark.model not in (record.model, *history.forerunners):
            continue
        touching = points.find_touching(region.geometry)
        reviewed_annotations += [point for point, _ in touching] + [region] * region.edited
        decisions = [is_positive for _, is_positive in touching]
        if region.edited:
            keyword_decision = parse_verdict(region)
            decisions.append(
                _is_positive_class(region.class_name, schema)
                if keyword_decision is None
                else keyword_decision
            )
        if decisions and all(decisions):
            confirmed.append((region, True))
        elif decisions:
            dismissed.append(region.geometry)
            if region.edited and (correction := map_correction(region.class_name, record)):
                corrections.append((region, correction))
        present.add(region.mark.identity)
        if region.is_prediction:
            untouched.add(region.mark.identity)

    tracked = record.get_tracked_regions()
    verdict, _ = _select_slide_verdict(snapshot, schema, scoped)
    is_overruled = verdict is not None and verdict.label == schema.negative_label
    is_cleared = bool(tracked) and present.isdisjoint(tracked) and not (areas or drawn or is_overruled)
    was_removed = is_cleared or record.is_tombstone  # a missing region is then no verdict by itself
    deleted_before = set(history.deleted)
    deleted = tuple(
        key
        for key, shape in tracked.items()
        if key not in present
        and (
            not was_removed
            or key in deleted_before
            or not all(is_positive for _, is_positive in points.find_touching(shape))
        )
    )
    overruled = {*deleted, *(present - untouched)}
    dismissed += [shape for key, shape in tracked.items() if key in overruled]
    resolved = _resolve_shapes([*confirmed, *areas, *drawn, *corrections])
    enclosed = find_enclosed_regions(
        boundaries, [shape for key, shape in tracked.items() if key not in overruled]
    )
    if not enclosed.is_empty and Correction.VIABLE in resolved:
        resolved[Correction.VIABLE] = union_areas([resolved[Correction.VIABLE].difference(enclosed)])
        notes.append(
            "Regions wholly inside a tumour outline are kept, as it may be a boundary. Delete them to reject them"
        )
    return RegionVerdicts(
        removed=union_areas([*dismissed, *(a.geometry for a, is_positive in areas if not is_positive)]),
        added=resolved.get(True, shapely.Polygon()),
        accepted=_resolve_shapes([*confirmed, *areas, *corrections]).get(True, shapely.Polygon()),
        dismissed=tuple(dict.fromkeys(dismissed)),
        deleted=deleted,
        confirmed={a.mark.identity: a.geometry for a, _ in confirmed if a.mark},
        is_cleared=is_cleared and len(deleted) < len(tracked) and not record.is_tombstone,
        authorships=tuple(dict.fromkeys(Authorship(a.author, a.modified) for a in reviewed_annotations)),
        corrections={
            key: resolved[key] for key in Correction if key in resolved and not resolved[key].is_empty
        },
        notes=tuple(notes),
    )


def has_region_verdicts(snapshot: Snapshot, record: RunRecord) -> bool:
    """Return whether a shape in `snapshot` is a verdict on `record`."""
    return bool(read_region_verdicts(snapshot, record).authorships)


def read_slide_verdict(snapshot: Snapshot, record: RunRecord) -> tuple[SlideVerdict | None, list[str]]:
    """Return the verdict in the `review` key or tag, and notes on every verdict that is not applied."""
    return _select_slide_verdict(snapshot, record.vocabulary, scope_verdicts(snapshot, record))


def _select_slide_verdict(
    snapshot: Snapshot, schema: LabelSchema, scoped: ScopedVerdicts
) -> tuple[SlideVerdict | None, list[str]]:
    labels = {normalise_name(label): label for label in (schema.positive_label, schema.negative_label)}
    verdicts: dict[str | None, SlideVerdict] = {}
    notes = list(scoped.notes)
    for value in scoped.review_values:
        label, keyword = labels.get(normalise_name(value.text)), parse_keyword(value.text)
        if label or (keyword and keyword.is_accept):
            verdicts[label] = SlideVerdict(label, snapshot.authorship.get(value.source))
        else:
            notes.append(
                f"'{REVIEW_KEY}: {value.text}' is ignored: use accept, {' or '.join(labels.values())}"
            )
    label_verdicts = [verdict for label, verdict in verdicts.items() if label]
    if len(label_verdicts) > 1:
        return None, [*notes, f"'{REVIEW_KEY}' gives both labels, so neither is used"]
    return (label_verdicts[0] if label_verdicts else verdicts.get(None)), notes


def _find_added_outlines(snapshot: Snapshot, record: RunRecord) -> list[Annotation]:
    """Return the positive outlines that were drawn after the slide's first result.

    A synonym does not count where it has another use, as `Tumor` has for `--within` or under a necrosis model.
    """
    reserved = [other.origin.within for other in (record, *snapshot.records.values()) if other.origin.within]
    for rival in find_rivals(snapshot, record):
        reserved += [rival.vocabulary.region_class, *(TUMOUR_NAMES if rival.vocabulary.necrosis else ())]
    earlier = set(record.history.earlier_outlines or ())
    return [
        outline
        for key, outline in find_positive_outlines(snapshot, record.vocabulary).items()
        if key not in earlier
        and parse_verdict(outline) is None
        and (
            is_exact_class(outline.class_name, record.vocabulary)
            or not any(is_class(outline.class_name, name) for name in reserved)
        )
    ]


def _is_positive_class(class_name: str | None, schema: LabelSchema) -> bool:
    return is_exact_class(class_name, schema) or is_synonym(class_name, schema.region_class)


def _resolve_shapes(
    shapes: Iterable[tuple[Annotation, bool | Correction]],
) -> dict[bool | Correction, BaseGeometry]:
    return resolve_overlaps([(annotation.geometry, meaning) for annotation, meaning in shapes])
