"""Conversion between OMERO shapes and shapely geometry."""

import re
from typing import Any

import numpy as np
import omero.model
import shapely
import shapely.affinity
from omero.rtypes import unwrap
from shapely.geometry.base import BaseGeometry

from grading.arrays import Doubles
from integration.shapes import build_ellipse, build_polygon, build_polyline, repaired

_LEGACY_POINTS_PATTERN = re.compile(r"points\[(.*?)\]")  # OMERO.insight's format; further lists follow
_STRAIGHT_PATH_PATTERN = re.compile(r"\s*M([^a-df-zA-DF-KM-Z]*)([zZ]?)\s*")
_MASK_BAND_ROW_COUNT = 256


def parse_shape(shape: Any) -> BaseGeometry:
    """Return the geometry of `shape` in image pixels. Raise `ValueError` if it is malformed or unsupported."""
    geometry = _parse_untransformed_shape(shape)
    if shape.transform is None:
        return geometry
    matrix = _read_numbers(shape.transform, "a00", "a01", "a10", "a11", "a02", "a12")
    return repaired(shapely.affinity.affine_transform(geometry, matrix))


def format_polygon_points(polygon: shapely.Polygon) -> str:
    """Return `polygon` as the `points` string of an OMERO Polygon.

    OMERO polygons have no holes, so a zero-width cut joins each hole to the exterior ring. Holes are
    traversed in reverse, so viewers leave them unfilled under either fill rule.
    """
    polygon = shapely.orient_polygons(polygon)
    ring = shapely.get_coordinates(polygon.exterior)[:-1]
    holes = [shapely.get_coordinates(hole)[:-1] for hole in polygon.interiors]
    for hole in sorted(holes, key=lambda points: tuple(points.min(axis=0))):
        start_index = int(hole[:, 0].argmin())
        nearest_index = int(((ring - hole[start_index]) ** 2).sum(axis=1).argmin())
        ring = np.concatenate(
            [ring[: nearest_index + 1], hole[start_index:], hole[: start_index + 1], ring[nearest_index:]]
        )
    return " ".join(f"{x:.12g},{y:.12g}" for x, y in ring.tolist())


def _parse_untransformed_shape(shape: Any) -> BaseGeometry:
    match shape:
        case omero.model.Polygon():
            return _build_polygon(_parse_points(unwrap(shape.points) or ""))
        case omero.model.Polyline():
            return build_polyline(_parse_points(unwrap(shape.points) or ""))
        case omero.model.Rectangle():
            x, y, width, height = _read_numbers(shape, "x", "y", "width", "height")
            return build_polygon([(x, y), (x + width, y), (x + width, y + height), (x, y + height)])
        case omero.model.Ellipse():
            return build_ellipse(*_read_numbers(shape, "x", "y", "radiusX", "radiusY"))
        case omero.model.Line():
            return build_polyline([_read_numbers(shape, "x1", "y1"), _read_numbers(shape, "x2", "y2")])
        case omero.model.Point() | omero.model.Label():
            return build_polyline([_read_numbers(shape, "x", "y")])
        case omero.model.Mask():
            return _parse_mask(shape)
    path = _STRAIGHT_PATH_PATTERN.fullmatch(unwrap(shape.d) or "")
    if path is None:
        raise ValueError("a path with curves or several parts is not supported")
    return (_build_polygon if path[2] else build_polyline)(_parse_points(path[1].replace("L", " ")))


def _read_numbers(model_object: Any, *field_names: str) -> list[float]:
    values = [unwrap(getattr(model_object, name)) for name in field_names]
    if None in values or not np.isfinite(values).all():
        raise ValueError(f"one of {', '.join(field_names)} is not a number")
    return values


def _parse_points(text: str) -> Doubles:
    legacy_match = _LEGACY_POINTS_PATTERN.search(text)
    try:
        points = np.array(
            (legacy_match[1] if legacy_match else text).replace(",", " ").split(), float
        ).reshape(-1, 2)
    except ValueError:
        raise ValueError("its points are not pairs of numbers") from None
    if not len(points) or not np.isfinite(points).all():
        raise ValueError("it has no points, or one that is not a number")
    return points


def _build_polygon(points: Doubles) -> BaseGeometry:
    """Return the polygon of `points`. Zero-width cuts become holes again, also after a user's edit."""
    vertices = list(map(tuple, points.tolist()))
    edges = list(zip(vertices, vertices[1:] + vertices[:1], strict=True))
    edge_indices: dict[tuple[Any, Any], int] = {}
    holes: list[list[Any]] = []
    exterior: list[Any] = []
    for start, end in edges:
        exterior.append(start)
        cut_index = edge_indices.get((end, start))
        if (
            cut_index is not None
            and start != end
            and exterior[cut_index : cut_index + 2] == [end, start]
            and len(exterior) - cut_index > 4
        ):
            holes.append(exterior[cut_index + 1 : -1])
            del exterior[cut_index:]
        else:
            edge_indices[start, end] = len(exterior) - 1
    if holes and len(exterior) > 2:
        polygon = shapely.Polygon(exterior, holes)
        if polygon.is_valid:
            return repaired(polygon)
    return build_polygon(points)


def _parse_mask(shape: Any) -> BaseGeometry:
    x, y, width, height = _read_numbers(shape, "x", "y", "width", "height")
    packed_bits = np.frombuffer(shape.getBytes() or b"", np.uint8)
    if not (min(width, height) >= 1 and width * height <= packed_bits.size * 8):
        raise ValueError("its bits do not fill its size")
    column_count, row_count = int(width), int(height)
    bands = []
    for top in range(0, row_count, _MASK_BAND_ROW_COUNT):
        first_bit, bit_count = top * column_count, min(_MASK_BAND_ROW_COUNT, row_count - top) * column_count
        bits = np.unpackbits(packed_bits[first_bit // 8 : (first_bit + bit_count + 7) // 8])[
            :bit_count
        ].reshape(-1, column_count)
        row, column = np.nonzero(np.diff(bits, prepend=0, append=0, axis=1))
        run_top = y + top + row[::2]
        bands.append(shapely.union_all(shapely.box(x + column[::2], run_top, x + column[1::2], run_top + 1)))
    return repaired(shapely.union_all(bands).simplify(0))
