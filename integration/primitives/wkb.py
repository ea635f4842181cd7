"""Parses untrusted well-known binary."""

import struct

import shapely
from shapely.geometry.base import BaseGeometry

_POINT, _LINE, _POLYGON, _LAST_COLLECTION = 1, 2, 3, 7
_POINT_BYTES = 16
_MAX_NESTING = 16


def parse_wkb(wkb: bytes) -> BaseGeometry:
    """Return the 2D geometry in `wkb`. Raises ValueError for anything else."""
    try:
        _find_shape_end(wkb, 0, 0)  # GEOS would recurse into nested collections until the process crashes
        return shapely.from_wkb(wkb)
    except (struct.error, IndexError, shapely.errors.ShapelyError) as error:
        raise ValueError("it is not well-known binary") from error


def _find_shape_end(wkb: bytes, offset: int, depth: int) -> int:
    unpack_integer = struct.Struct("<I" if wkb[offset] else ">I").unpack_from
    geometry_type: int = unpack_integer(wkb, offset + 1)[0]
    if wkb[offset] > 1 or not _POINT <= geometry_type <= _LAST_COLLECTION or depth > _MAX_NESTING:
        raise ValueError("it is of an unknown kind, or nested too deeply")
    if geometry_type == _POINT:
        return offset + 5 + _POINT_BYTES
    count: int = unpack_integer(wkb, offset + 5)[0]
    offset += 9
    if geometry_type == _LINE:
        return offset + count * _POINT_BYTES
    for _ in range(count):
        if geometry_type == _POLYGON:
            offset += 4 + unpack_integer(wkb, offset)[0] * _POINT_BYTES
        else:
            offset = _find_shape_end(wkb, offset, depth + 1)
    return offset
