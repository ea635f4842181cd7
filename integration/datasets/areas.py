"""Converts a slide's annotations and verdicts to disjoint labelled areas."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import shapely
from shapely.geometry.base import BaseGeometry

from grading.training.datasets.dataset import LabelledArea, LabelSource
from integration.datasets.rules import UNCLASSIFIED, AnnotationRole, ClassNameMapper
from integration.primitives.overlaps import resolve_overlaps, union_areas
from integration.repository import Annotation, Snapshot
from integration.review import reviewed_result
from integration.review.verdicts import parse_verdict, read_region_verdicts

_Layers = dict[tuple[int, LabelSource], BaseGeometry]
_WHOLE_SLIDE = shapely.box(-1e8, -1e8, 1e8, 1e8)


@dataclass(frozen=True)
class SlideAnnotations:
    """The annotations and verdicts of one slide, merged from one or more repositories."""

    drawn: Mapping[str, Sequence[LabelledArea]]  # by annotator
    roles: Mapping[AnnotationRole, Sequence[BaseGeometry]]
    unmapped: Sequence[BaseGeometry]  # predictions, and annotations whose class is not mapped
    unknown_names: Sequence[str]
    accepted: BaseGeometry
    rejected: BaseGeometry


def read_slide_annotations(snapshots: Sequence[Snapshot], mapper: ClassNameMapper) -> SlideAnnotations:
    """Sort the annotations of `snapshots` into drawn areas, roles, verdicts and unmapped shapes."""
    drawn: dict[str, list[LabelledArea]] = defaultdict(list)
    roles: dict[AnnotationRole, list[BaseGeometry]] = {role: [] for role in AnnotationRole}
    unmapped, unknown_names, accepted, rejected = [], [], [], []
    for snapshot_index, snapshot in enumerate(snapshots):
        models = {
            name
            for name, record in snapshot.get_stored_records().items()
            if mapper.matches_schema(record.vocabulary)
        }
        for model in sorted(models):
            reviewed_areas = reviewed_result.compute_reviewed_areas(snapshot, model)
            verdicts = read_region_verdicts(snapshot, snapshot.get_stored_records()[model])
            # Splitting or merging a region deletes it and adds unmarked pieces, which count as accepted.
            accepted += [reviewed_areas.accepted, verdicts.removed.intersection(verdicts.added)]
            rejected.append(reviewed_areas.rejected)
        reviewed_geometry = union_areas([*accepted, *rejected])
        for annotation in snapshot.annotations:
            if not annotation.geometry.area:
                continue
            name, mapped_class = _read_class(annotation, mapper)
            if annotation.mark:
                is_reviewed = annotation.mark.model in models and mapped_class in mapper.positives
            else:
                is_reviewed = mapper.is_predicted_class(name) and reviewed_geometry.intersects(
                    annotation.geometry
                )
            if annotation.is_prediction or is_reviewed or parse_verdict(annotation) is not None:
                unmapped.append(annotation.geometry)  # it becomes a label only through a verdict
            elif mapped_class is None:
                unmapped.append(annotation.geometry)
                unknown_names.append(name)
            elif isinstance(mapped_class, AnnotationRole):
                roles[mapped_class].append(annotation.geometry)
            else:
                drawn[annotation.author or f"#{snapshot_index}"].append(
                    LabelledArea(annotation.geometry, mapped_class)
                )
    return SlideAnnotations(
        drawn, roles, unmapped, unknown_names, union_areas(accepted), union_areas(rejected)
    )


def _read_class(annotation: Annotation, mapper: ClassNameMapper) -> tuple[str, int | AnnotationRole | None]:
    name = annotation.class_name or annotation.name or UNCLASSIFIED
    mapped_class = mapper.map_class(name)
    if mapped_class is None and not annotation.class_name:
        return UNCLASSIFIED, mapper.map_class(UNCLASSIFIED)
    # Only a mark proves that a user edited a prediction, and exports remove marks.
    if mapped_class is None and annotation.mark and mapper.is_predicted_class(name):
        return name, mapper.positives[0]
    return name, mapped_class


def build_labelled_areas(
    annotations: SlideAnnotations, mapper: ClassNameMapper, is_complete: bool, consensus: int | None = None
) -> tuple[LabelledArea, ...]:
    """Return disjoint labelled areas. If `is_complete`, unannotated tissue is negative."""
    positive = mapper.positives[0]
    drawn_areas = [area for areas in annotations.drawn.values() for area in areas]
    if consensus:
        layers = _compute_consensus(
            [_resolve_layers(areas) for areas in annotations.drawn.values()], consensus
        )
    else:
        layers = _resolve_layers(drawn_areas)
    drawn_positive = union_areas(area.geometry for area in drawn_areas if area.label in mapper.positives)

    # A verdict takes precedence over a negative annotation, but never over a positive one.
    accepted, rejected = (
        annotations.accepted.difference(drawn_positive),
        annotations.rejected.difference(drawn_positive),
    )
    rejected = rejected.difference(accepted)
    for (label, _), geometry in list(layers.items()):
        if label not in mapper.positives:
            layers[label, LabelSource.REJECTED] = geometry.intersection(rejected)
            layers[label, LabelSource.DRAWN] = geometry.difference(rejected).difference(accepted)
    drawn = union_areas(layers.values())
    layers[positive, LabelSource.ACCEPTED] = accepted
    layers[mapper.negative, LabelSource.REJECTED] = union_areas(
        [rejected.difference(drawn), layers.get((mapper.negative, LabelSource.REJECTED), shapely.Polygon())]
    )
    complete = _WHOLE_SLIDE if is_complete else union_areas(annotations.roles[AnnotationRole.COMPLETE])
    marked = union_areas([*layers.values(), drawn_positive, *annotations.unmapped])
    layers[mapper.negative, LabelSource.UNMARKED] = complete.difference(marked)

    ignored = union_areas(annotations.roles[AnnotationRole.IGNORE])
    areas = (
        LabelledArea(union_areas([shape.difference(ignored)]), *key) for key, shape in sorted(layers.items())
    )
    return tuple(area for area in areas if area.geometry.area)


def _resolve_layers(areas: Sequence[LabelledArea]) -> _Layers:
    resolved = resolve_overlaps([(area.geometry, area.label) for area in areas])
    return {(label, LabelSource.DRAWN): geometry for label, geometry in resolved.items()}


def _compute_consensus(layers_by_annotator: Sequence[_Layers], min_votes: int) -> _Layers:
    """Keep the areas that at least `min_votes` annotators labelled alike and that have no rival majority."""
    agreed = {}
    for key in {key for layers in layers_by_annotator for key in layers}:
        area_by_votes: list[BaseGeometry] = [_WHOLE_SLIDE, *[shapely.Polygon()] * min_votes]
        for layers in layers_by_annotator:
            for votes in range(min_votes, 0, -1) if key in layers else ():
                area_by_votes[votes] = union_areas(
                    [area_by_votes[votes], area_by_votes[votes - 1].intersection(layers[key])]
                )
        agreed[key] = area_by_votes[min_votes]
    return {
        key: shape.difference(
            union_areas(other_shape for other_key, other_shape in agreed.items() if other_key != key)
        )
        for key, shape in agreed.items()
    }
