"""Builds new PathObjects and an empty data file, in the serialised form that QuPath 0.3 and later load."""

import io
import json
import math
import struct
from collections.abc import Mapping
from functools import lru_cache

import shapely
from shapely.geometry.base import BaseGeometry

from integration.qupath.data_file import END_OF_FILE, OBJECTS_PACKAGE, VERSION_BLOCK
from integration.qupath.stream import values as v
from integration.qupath.stream.values import JavaObject, JavaString, SharedValue, Value
from integration.qupath.stream.writer import StreamWriter

IMAGE_TYPE = "BRIGHTFIELD_H_E"


def _build_class_descriptor(
    name: str,
    fields: str = "",
    version: int = 1,
    flags: int = v.SERIALIZABLE,
    parent: v.ClassDescriptor | None = None,
) -> v.ClassDescriptor:
    """Return a class descriptor. `fields` is like "size:I name:java.lang.String".

    Java's field order is required: primitives first, and each group sorted by name.
    """
    return v.ClassDescriptor(
        name, version, flags, tuple(_build_field_descriptor(*f.split(":")) for f in fields.split()), parent
    )


def _build_field_descriptor(name: str, type_name: str) -> v.FieldDescriptor:
    if type_name in v.PRIMITIVES:
        return v.FieldDescriptor(type_name, name)
    signature = type_name if type_name.startswith("[") else f"L{type_name.replace('.', '/')};"
    return v.FieldDescriptor(signature[0], name, SharedValue(JavaString(signature.encode())))


def _build_object_class_descriptor(name: str, parent: v.ClassDescriptor | None = None) -> v.ClassDescriptor:
    return _build_class_descriptor(
        OBJECTS_PACKAGE + name, flags=v.EXTERNALIZABLE | v.USES_BLOCKS, parent=parent
    )


_CUSTOM_SERIALIZABLE = v.SERIALIZABLE | v.HAS_WRITE_METHOD
_NUMBER = _build_class_descriptor("java.lang.Number", version=0x86AC951D0B94E08B)
_INTEGER = _build_class_descriptor("java.lang.Integer", "value:I", 0x12E2A0A4F7818738, parent=_NUMBER)
_BOOLEAN = _build_class_descriptor("java.lang.Boolean", "value:Z", 0xCD207280D59CFAEE)
_LIST = _build_class_descriptor("java.util.ArrayList", "size:I", 0x7881D21D99C7619D, _CUSTOM_SERIALIZABLE)
_MAP = _build_class_descriptor(
    "java.util.HashMap", "loadFactor:F threshold:I", 0x0507DAC1C31660D1, _CUSTOM_SERIALIZABLE
)
_OBJECTS = _build_class_descriptor("[Ljava.lang.Object;", version=0x90CE589F1073296C)
_BYTES = _build_class_descriptor("[B", version=0xACF317F8060854E0)
_FLOATS = _build_class_descriptor("[F", version=0x0B9C818922E00C42)
_ENUM = _build_class_descriptor("java.lang.Enum", version=0, flags=v.SERIALIZABLE | v.IS_ENUM)
_IMAGE_TYPE = _build_class_descriptor(
    "qupath.lib.images.ImageData$ImageType", version=0, flags=_ENUM.flags, parent=_ENUM
)

_OBJECT = _build_object_class_descriptor("PathObject")
_ROOT = _build_object_class_descriptor("PathRootObject", _OBJECT)
_ROI_OBJECT = _build_object_class_descriptor("PathROIObject", _OBJECT)
_ANNOTATION = _build_object_class_descriptor("PathAnnotationObject", _ROI_OBJECT)
_TILE = _build_object_class_descriptor(
    "PathTileObject", _build_object_class_descriptor("PathDetectionObject", _ROI_OBJECT)
)
_METADATA = _build_object_class_descriptor("MetadataMap")
_HIERARCHY = _build_class_descriptor(
    "qupath.lib.objects.hierarchy.PathObjectHierarchy",
    "rootObject:qupath.lib.objects.PathObject tmaGrid:qupath.lib.objects.hierarchy.TMAGrid",
)
_PATH_CLASS = _build_class_descriptor(
    "qupath.lib.objects.classes.PathClass",
    "colorRGB:java.lang.Integer name:java.lang.String parentClass:qupath.lib.objects.classes.PathClass",
)
_MEASUREMENTS = _build_class_descriptor(
    "qupath.lib.measurements.DefaultMeasurementList", "list:java.util.ArrayList"
)
_MEASUREMENT = _build_class_descriptor(
    "qupath.lib.measurements.DoubleMeasurement", "value:D name:java.lang.String"
)
_GEOMETRY = _build_class_descriptor(
    "qupath.lib.roi.GeometryROI$WKBSerializationProxy",
    "c:I t:I z:I stats:qupath.lib.roi.GeometryROI$GeometryStats wkb:[B",
)
_POINTS = _build_class_descriptor(
    "qupath.lib.roi.PointsROI$SerializationProxy", "c:I t:I z:I name:java.lang.String x:[F y:[F"
)
_RECTANGLE = _build_class_descriptor(
    "qupath.lib.roi.RectangleROI$SerializationProxy", "c:I t:I x:D x2:D y:D y2:D z:I name:java.lang.String"
)

_pack_int = v.PRIMITIVES["I"].pack
_pack_double = v.PRIMITIVES["D"].pack
_ALL_CHANNELS, _ZERO = _pack_int(-1), _pack_int(0)
_METADATA_VERSION = SharedValue(JavaObject(_INTEGER, [_pack_int(1)], []))
_BOOLEANS = {state: SharedValue(JavaObject(_BOOLEAN, [bytes([state])], [])) for state in (False, True)}


def pack_argb(colour: tuple[int, int, int]) -> int:
    """Return the RGB `colour` as an opaque, signed ARGB integer."""
    return int.from_bytes(bytes([255, *colour]), signed=True)


def _split_class_name(class_name: str | None) -> list[str]:
    """Split a derived class at its colons. QuPath trims each part and allows no line break."""
    parts = (" ".join(part.splitlines()).strip() for part in (class_name or "").split(":"))
    return [part for part in parts if part]


def format_class_name(class_name: str | None) -> str | None:
    """Return `class_name` as QuPath displays it, or None if it is blank."""
    return ": ".join(_split_class_name(class_name)) or None


@lru_cache(maxsize=256)
def build_path_class(class_name: str | None, colour: tuple[int, int, int]) -> Value:
    """Return the PathClass for `class_name`, or None if it is blank."""
    parent: Value = None
    for part in _split_class_name(class_name):
        parent = SharedValue(
            JavaObject(
                _PATH_CLASS,
                [JavaObject(_INTEGER, [_pack_int(pack_argb(colour))], []), JavaString.encode(part), parent],
                [],
            )
        )
    return parent


def build_annotation(
    geometry: BaseGeometry,
    classification: Value,
    metadata: Mapping[str, str],
    measurements: Mapping[str, float],
    *,
    locked: bool,
) -> JavaObject:
    """Return a PathAnnotationObject on the default plane."""
    plane: list[Value] = [_ALL_CHANNELS, _ZERO, _ZERO]
    if isinstance(geometry, shapely.Point | shapely.MultiPoint):
        x, y = (
            v.JavaArray(_FLOATS, axis.astype(">f4").tobytes()) for axis in shapely.get_coordinates(geometry).T
        )
        roi = JavaObject(_POINTS, [*plane, None, x, y], [])
    else:
        wkb = shapely.to_wkb(geometry, byte_order=0, output_dimension=2)
        roi = JavaObject(_GEOMETRY, [*plane, None, v.JavaArray(_BYTES, wkb)], [])
    return _build_roi_object(_ANNOTATION, metadata, measurements, [_BOOLEANS[locked], classification, roi])


def build_tile(
    corners: tuple[float, ...], metadata: Mapping[str, str], measurements: Mapping[str, float]
) -> JavaObject:
    """Return a PathTileObject for the rectangle `corners` (x, y, x2, y2)."""
    x, y, x2, y2 = map(_pack_double, corners)
    roi = JavaObject(_RECTANGLE, [_ALL_CHANNELS, _ZERO, x, x2, y, y2, _ZERO, None], [])
    return _build_roi_object(_TILE, metadata, measurements, [_BOOLEANS[False], None, roi])


def _build_roi_object(
    descriptor: v.ClassDescriptor,
    metadata: Mapping[str, str],
    measurements: Mapping[str, float],
    tail: list[Value],
) -> JavaObject:
    keys = v.JavaArray(_OBJECTS, [SharedValue(JavaString.encode(key)) for key in metadata])
    values = v.JavaArray(_OBJECTS, [JavaString.encode(value) for value in metadata.values()])
    count = _pack_int(len(measurements))
    entries = [
        JavaObject(_MEASUREMENT, [_pack_double(value), SharedValue(JavaString.encode(name))], [])
        for name, value in measurements.items()
    ]
    content: list[Value] = [
        None,  # name
        None,  # colour
        JavaObject(_METADATA, [], [[_METADATA_VERSION, keys, values]]),
        JavaObject(_MEASUREMENTS, [JavaObject(_LIST, [count], [[count, *entries]])], []),
        _ZERO,  # children
        *tail,
        _pack_double(math.nan),  # class probability
    ]
    return JavaObject(descriptor, [], [content])


def build_empty_data_file(server_builder: object, **header_fields: object) -> bytes:
    """Return a data file without objects. `header_fields` remain in its JSON header until QuPath saves it."""
    root = JavaObject(_ROOT, [], [[None, None, None, _ZERO]])
    file = io.BytesIO()
    writer = StreamWriter(file)
    for item in (
        VERSION_BLOCK,
        JavaString.encode(json.dumps({"dataVersion": 3, "server": server_builder, **header_fields})),
        v.JavaConstant(_IMAGE_TYPE, JavaString.encode(IMAGE_TYPE)),
        JavaObject(_HIERARCHY, [root, None], []),
        JavaObject(_MAP, [struct.pack(">f", 0.75), _pack_int(12)], [[_pack_int(16) + _ZERO]]),
        JavaString.encode(END_OF_FILE),
    ):
        writer.write_value(item)
    return file.getvalue()
