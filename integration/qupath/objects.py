"""Decodes one PathObject of a data file: an annotation, tile, cell or TMA core."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from grading.arrays import Doubles
from integration import shapes
from integration.primitives.wkb import parse_wkb
from integration.qupath.data_file import OBJECTS_PACKAGE, DataFile
from integration.qupath.limits import MAX_EXPANSION
from integration.qupath.stream import values as v
from integration.qupath.stream.values import StreamError, Value

_MAX_CLASS_PARTS = 64
_TEXT_OVERHEAD_BYTES = 32


@dataclass(frozen=True)
class PathObject:
    """A decoded object. `index` is its position in the ObjectTable; `roi` is decoded on demand."""

    index: int
    name: str | None
    colour: int | None
    metadata: Mapping[str, str]
    class_name: str | None
    roi: v.JavaObject


class ObjectReader:
    """Decodes the objects of `file`, up to a total of MAX_EXPANSION times its size."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._resolved: dict[int, Value] = {}
        self._remaining_bytes = MAX_EXPANSION * len(file.stream.data) + 2**24

    def read_object(self, index: int) -> PathObject:
        """Decode the object at `index` in the ObjectTable. Raises StreamError."""
        stream, table = self._file.stream, self._file.objects
        parser = stream.create_parser(table.starts[index] + 1)
        parser.read_header()
        head = [self._resolve_reference(value) for value in parser.read_until_block()]
        parser.read_value()
        if index in table.children:
            parser = stream.create_parser(table.children[index].end)
        tail = list(parser.read_until_block())
        if len(head) not in (3, 4) or len(tail) != 3:
            raise StreamError("has an object in an unknown layout")
        colour = (
            None
            if head[1] is None
            else int(self._decode_number(self._require_instance(head[1]), "value", "I"))
        )
        metadata = self._decode_metadata(head[2]) if len(head) == 4 else {}
        return PathObject(
            index,
            self._decode_text(head[0]),
            colour,
            metadata,
            self._decode_class_name(tail[1]),
            self._require_instance(tail[2]),
        )

    def read_plane(self, path_object: PathObject) -> tuple[int, ...]:
        """Return the channel, z-slice and time point of the ROI."""
        return tuple(int(self._decode_number(path_object.roi, axis, "I")) for axis in "czt")

    def read_corners(self, path_object: PathObject) -> tuple[float, ...] | None:
        """Return x, y, x2 and y2 if the ROI is a rectangle, and otherwise None."""
        return (
            self._decode_corners(path_object.roi)
            if _get_roi_class_name(path_object.roi) == "RectangleROI$SerializationProxy"
            else None
        )

    def read_geometry(self, path_object: PathObject) -> BaseGeometry:
        """Return the ROI as a valid geometry on QuPath's grid of 0.01 px."""
        try:
            with np.errstate(all="ignore"):
                return snap_to_grid(self._decode_roi(path_object.roi))
        except StreamError:
            raise
        except (ValueError, shapely.errors.ShapelyError) as error:
            raise StreamError(f"has a damaged shape ({error})") from error

    def _decode_roi(self, roi: v.JavaObject) -> BaseGeometry:
        match _get_roi_class_name(roi):
            case "GeometryROI$WKBSerializationProxy":
                return parse_wkb(self._decode_bytes(roi.get_field("wkb")))
            case "RectangleROI$SerializationProxy":
                x, y, x2, y2 = self._decode_corners(roi)
                return shapes.build_polygon([(x, y), (x, y2), (x2, y2), (x2, y)])
            case "EllipseROI$SerializationProxy":
                x, y, x2, y2 = self._decode_corners(roi)
                return shapes.build_ellipse((x + x2) / 2, (y + y2) / 2, (x2 - x) / 2, (y2 - y) / 2)
            case "LineROI$SerializationProxy":
                return shapes.build_polyline(np.reshape(self._decode_corners(roi), (2, 2)))
            case "PolygonROI$SerializationProxy":
                return shapes.build_polygon(self._decode_vertices(roi))
            case "PolylineROI$SerializationProxy":
                return shapes.build_polyline(self._decode_vertices(roi))
            case "PointsROI$SerializationProxy":
                points = self._decode_vertices(roi)
                return shapely.Point(points[0]) if len(points) == 1 else shapely.MultiPoint(points)
            case other:
                raise StreamError(f"holds an old or unknown kind of ROI, {other.partition('$')[0]!r}")

    def _decode_corners(self, roi: v.JavaObject) -> tuple[float, ...]:
        return tuple(self._decode_number(roi, name, "D") for name in ("x", "y", "x2", "y2"))

    def _decode_vertices(self, roi: v.JavaObject) -> Doubles:
        x, y = self._decode_bytes(roi.get_field("x")), self._decode_bytes(roi.get_field("y"))
        if len(x) != len(y) or len(x) % 4:
            raise StreamError("has a shape with unpaired coordinates")
        return np.frombuffer(x + y, ">f4").reshape(2, -1).T.astype(np.float64)

    def _decode_metadata(self, value: Value) -> dict[str, str]:
        match self._require_instance(value):
            case v.JavaObject(v.ClassDescriptor(name), _, [[_, keys, values]]) if (
                name == OBJECTS_PACKAGE + "MetadataMap"
            ):
                return dict(zip(self._decode_texts(keys), self._decode_texts(values), strict=False))
        raise StreamError("has object metadata in an unknown layout")

    def _decode_class_name(self, value: Value) -> str | None:
        names: list[str] = []
        for _ in range(_MAX_CLASS_PARTS):
            if value is None:
                return ": ".join(filter(None, reversed(names))) or None
            path_class = self._require_instance(value)
            names.append(self._decode_text(path_class.get_field("name")) or "")
            value = path_class.get_field("parentClass")
        raise StreamError("has a class that is derived from itself")

    def _resolve_reference(self, value: Value) -> Value:
        if not isinstance(value, v.Reference):
            return value
        if value.handle not in self._resolved:
            self._resolved[value.handle] = self._file.stream.resolve(value)
        return self._resolved[value.handle]

    def _count_decoded_bytes(self, byte_count: int) -> None:
        """Enforce MAX_EXPANSION. Objects can share values, so a small file could otherwise decode to any size."""
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise StreamError(f"expands beyond the limit of {MAX_EXPANSION} times its size")

    def _require_instance(self, value: Value) -> v.JavaObject:
        if isinstance(value := self._resolve_reference(value), v.JavaObject):
            return value
        raise StreamError("has an object with a missing field")

    def _decode_text(self, value: Value) -> str | None:
        if (value := self._resolve_reference(value)) is None or isinstance(value, v.JavaString):
            self._count_decoded_bytes(_TEXT_OVERHEAD_BYTES + (len(value.encoded) if value else 0))
            return None if value is None else str(value)
        raise StreamError("has a name that is not text")

    def _decode_texts(self, value: Value) -> list[str]:
        if isinstance(value := self._resolve_reference(value), v.JavaArray) and isinstance(
            value.elements, list
        ):
            return [self._decode_text(element) or "" for element in value.elements]
        raise StreamError("has damaged object metadata")

    def _decode_bytes(self, value: Value) -> bytes:
        if isinstance(value := self._resolve_reference(value), v.JavaArray) and isinstance(
            value.elements, bytes
        ):
            self._count_decoded_bytes(len(value.elements))
            return value.elements
        raise StreamError("has a shape without coordinates")

    @staticmethod
    def _decode_number(instance: v.JavaObject, name: str, code: str) -> float:
        raw, primitive = instance.get_field(name), v.PRIMITIVES[code]
        if not isinstance(raw, bytes) or len(raw) != primitive.size:
            raise StreamError(f"has a {instance.descriptor.name} whose '{name}' is not a number")
        return float(primitive.unpack(raw)[0])


def snap_to_grid(shape: BaseGeometry) -> BaseGeometry:
    """Round `shape` to 0.01 px and keep it valid. QuPath's own rounding can make a polygon self-intersect."""
    valid = shapes.repaired(shape)
    rounded = shapely.transform(valid, lambda points: points.round(2))
    return rounded if rounded.is_valid else shapely.set_precision(valid, 0.01)


def _get_roi_class_name(roi: v.JavaObject) -> str:
    return roi.descriptor.name.removeprefix("qupath.lib.roi.")
