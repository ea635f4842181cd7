"""Resolves overlaps between outlines, for review and for training."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry


def union_areas(geometries: Iterable[BaseGeometry]) -> BaseGeometry:
    """Return the union of the parts that have an area: shapes that only touch intersect in lines."""
    parts = shapely.get_parts(shapely.get_parts([shapely.Polygon(), *geometries]))
    polygons = parts[shapely.area(parts) > 0]
    return shapely.union_all(polygons) if len(polygons) else shapely.Polygon()


def resolve_overlaps[Label: Hashable](
    outlines: Sequence[tuple[BaseGeometry, Label]],
) -> dict[Label, BaseGeometry]:
    """Return each label's area. Where labels overlap, the smaller outline takes precedence; a tie goes to neither."""
    geometries = np.array([geometry for geometry, _ in outlines], object)
    areas = shapely.area(geometries)
    indices_by_label = defaultdict(list)
    for index, (_, label) in enumerate(outlines):
        indices_by_label[label].append(index)
    resolved = {}
    for label, indices in indices_by_label.items():
        others = np.setdiff1d(np.arange(len(outlines)), indices)
        left, right = shapely.STRtree(geometries[others]).query(geometries[indices], "intersects")
        smaller = defaultdict(list)
        for index, other_index in zip(np.take(indices, left).tolist(), others[right].tolist(), strict=True):
            if areas[other_index] <= areas[index]:
                smaller[index].append(geometries[other_index])
        resolved[label] = union_areas(
            geometries[index].difference(union_areas(smaller[index]))
            if index in smaller
            else geometries[index]
            for index in indices
        )
    return resolved
