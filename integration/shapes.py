"""Builds valid geometry from hand-drawn shapes."""

import numpy as np
import shapely
from numpy.typing import ArrayLike
from shapely.geometry.base import BaseGeometry

MAX_COORDINATE_PX = 1e9
MAX_CROSSINGS = 100_000

_EDGE_BATCH_SIZE = 64


def repaired(geometry: BaseGeometry) -> BaseGeometry:
    """Return a valid 2D geometry that covers the drawn area: both halves of a bow-tie, and overlaps once.

    A valid shape keeps its vertices. An outline with no area becomes a line or a point.

    Args:
        geometry: Any shape, in full-resolution pixels.

    Raises:
        ValueError: A coordinate exceeds `MAX_COORDINATE_PX`, or the shape has over `MAX_CROSSINGS` self-crossings.
    """
    if not (np.abs(shapely.get_coordinates(geometry)) <= MAX_COORDINATE_PX).all():
        raise ValueError("a coordinate is not a number, or far outside any slide")
    if geometry.has_z:
        geometry = shapely.force_2d(geometry)
    if geometry.is_valid:
        return geometry
    _check_crossings(geometry)
    fixed = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
    if not fixed.is_valid:  # GEOS leaves parts that share an edge if the ring traces that edge twice
        fixed = shapely.union_all(shapely.get_parts(fixed))
    return shapely.make_valid(geometry, method="structure") if fixed.is_empty else fixed


def build_polyline(points: ArrayLike) -> BaseGeometry:
    """Return an open line through one or more points."""
    vertices = np.asarray(points, dtype=float)
    return repaired(shapely.Point(vertices[0]) if len(vertices) == 1 else shapely.LineString(vertices))


def build_polygon(points: ArrayLike) -> BaseGeometry:
    """Return the polygon of one or more points, whether or not the first is repeated at the end."""
    vertices = np.asarray(points, dtype=float)
    return build_polyline(vertices) if len(vertices) < 3 else repaired(shapely.Polygon(vertices))


def build_ellipse(centre_x: float, centre_y: float, radius_x: float, radius_y: float) -> BaseGeometry:
    """Return a polygon whose area is within 0.05% of the ellipse's."""
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return build_polygon(np.c_[centre_x + radius_x * np.cos(angles), centre_y + radius_y * np.sin(angles)])


def _check_crossings(geometry: BaseGeometry) -> None:
    """Raise ValueError above `MAX_CROSSINGS`: repair is linear in crossings, of which n vertices can make n²."""
    if shapely.get_num_coordinates(geometry) ** 2 <= 2 * MAX_CROSSINGS:
        return
    points, ring = shapely.get_coordinates(shapely.get_rings(shapely.get_parts(geometry)), return_index=True)
    edges = np.asarray(shapely.linestrings(np.stack([points[:-1], points[1:]], 1)[ring[:-1] == ring[1:]]))
    tree, crossing_count = shapely.STRtree(edges), 0
    for start in range(0, len(edges), _EDGE_BATCH_SIZE):
        crossing_count += tree.query(edges[start : start + _EDGE_BATCH_SIZE], predicate="crosses").shape[1]
        if crossing_count > 2 * MAX_CROSSINGS:  # each is found from both its edges
            raise ValueError(f"the outline is over the limit of {MAX_CROSSINGS:,} crossings with itself")
