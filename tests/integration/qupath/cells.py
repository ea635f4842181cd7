"""Data files with synthetic cells, serialised as QuPath's cell detection saves them."""

import math
import struct
import uuid

import numpy as np

from integration.qupath import compose
from integration.qupath.compose import (
    _BOOLEANS,
    _FLOATS,
    _LIST,
    _METADATA,
    _METADATA_VERSION,
    _OBJECTS,
    _TILE,
)
from integration.qupath.data_file import ROOT, index_data_file
from integration.qupath.rewrite import DataFileEdit, apply_edit
from integration.qupath.stream.values import JavaArray, JavaObject, JavaString, SharedValue

MEASUREMENT_COUNT = 41
_DISTINCT_CELL_COUNT, _SKIPPED_OBJECT_COUNT = 1000, 50

_CELL = compose._build_object_class_descriptor("PathCellObject", _TILE.parent)
_POLYGON = compose._build_class_descriptor(
    "qupath.lib.roi.PolygonROI$SerializationProxy",
    "c:I t:I z:I name:java.lang.String stats:qupath.lib.roi.ClosedShapeStatistics x:[F y:[F",
)
_NUMERIC = "qupath.lib.measurements.NumericMeasurementList$"
_FLOAT_LIST = compose._build_class_descriptor(
    _NUMERIC + "FloatList",
    "values:[F",
    parent=compose._build_class_descriptor(
        _NUMERIC + "AbstractNumericMeasurementList", "isClosed:Z map:java.util.Map names:java.util.List"
    ),
)
_COUNT = MEASUREMENT_COUNT.to_bytes(4)
_NAMES = SharedValue(
    JavaObject(
        _LIST, [_COUNT], [[_COUNT, *(JavaString.encode(f"Measure {i}") for i in range(MEASUREMENT_COUNT))]]
    )
)


def _build_float_array(values):
    return JavaArray(_FLOATS, np.asarray(values, ">f4").tobytes())


def _build_polygon_roi(centre, radius, vertex_count):
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    x, y = centre[0] + radius * np.cos(angles), centre[1] + radius * np.sin(angles)
    return JavaObject(
        _POLYGON,
        [b"\xff" * 4, bytes(4), bytes(4), None, None, _build_float_array(x), _build_float_array(y)],
        [],
    )


def _build_cell(rng):
    centre = rng.uniform(100, 1100, 2)
    keys = JavaArray(_OBJECTS, [SharedValue(JavaString.encode("Object ID"))])
    values = JavaArray(_OBJECTS, [JavaString.encode(str(uuid.UUID(bytes=rng.bytes(16))))])
    content = [
        None,
        None,
        JavaObject(_METADATA, [], [[_METADATA_VERSION, keys, values]]),
        JavaObject(_FLOAT_LIST, [b"\1", None, _NAMES, _build_float_array(rng.random(MEASUREMENT_COUNT))], []),
        bytes(4),
        _BOOLEANS[False],
        compose.build_path_class([None, "Tumor", "Stroma"][rng.integers(3)], (200, 0, 0)),
        _build_polygon_roi(centre, 9, rng.integers(20, 45)),
        struct.pack(">d", math.nan),
        _build_polygon_roi(centre, 4, rng.integers(12, 32)),
    ]
    return JavaObject(_CELL, [], [content])


def build_data_with_cells(count):
    """Return a data file with `count` cells. After the first 1,000, the cells repeat."""
    rng = np.random.default_rng(0)
    cells = [_build_cell(rng) for _ in range(min(count, _DISTINCT_CELL_COUNT))]
    file = apply_edit(
        index_data_file(compose.build_empty_data_file(None)), DataFileEdit(add=cells, add_count=len(cells))
    )
    data, table = file.stream.data, file.objects
    root = table.children[ROOT]
    serialised_cells = [data[start:end] for start, end in zip(table.starts, table.ends, strict=True)][
        _SKIPPED_OBJECT_COUNT:
    ]
    repeated_cells = [serialised_cells[index % len(serialised_cells)] for index in range(count - len(cells))]
    return b"".join(
        [
            data[: root.count_position],
            count.to_bytes(4),
            data[root.start : root.end],
            *repeated_cells,
            data[root.end :],
        ]
    )
