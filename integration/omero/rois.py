"""Conversion of OMERO ROIs to annotations, and of predictions to ROIs."""

import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import reduce
from typing import Any

import omero.model
import shapely
from omero.rtypes import rint, rstring, unwrap
from shapely.geometry.base import BaseGeometry

from grading.errors import FailedError
from integration.formats.geojson import MAX_ANNOTATIONS
from integration.marks import Mark, content_hash
from integration.omero.shapes import format_polygon_points, parse_shape
from integration.repository import Annotation, Prediction

# The text format of QuPath's OMERO extension: type, class, object id, parent id, name.
_QUPATH_TEXT_PATTERN = re.compile(
    r"(Annotation|Detection):([^:]*):([0-9a-fA-F-]{36}):[^:]*(?::(.*))?", re.DOTALL
)
# Survives a round trip through QuPath, which drops the ROI description and therefore the mark.
_QUPATH_NAME = "slidegrade prediction"
_FILL_ALPHA = 48
_STROKE_PX = 2


@dataclass(frozen=True)
class _ShapeText:
    class_name: str | None
    name: str | None
    qupath_id: str | None = None
    is_detection: bool = False


def parse_roi_id(annotation_id: str) -> int:
    """Return the OMERO ROI id in a prediction's `annotation_id`."""
    return int(annotation_id.removeprefix("Roi:"))


def get_event_time(event: Any) -> datetime:
    """Return the time of an OMERO Event in UTC."""
    return datetime.fromtimestamp(event.time.val / 1000, UTC)


def read_rois(rois: Iterable[Any], linked_ids: Collection[int]) -> tuple[list[Annotation], list[str]]:
    """Return the annotations in `rois`, and an error message for each unreadable shape.

    `linked_ids` are the ids of marked ROIs that a user linked to an annotation or an OMERO Folder.
    """
    annotations: list[Annotation] = []
    errors: list[str] = []
    qupath_objects: dict[tuple[object, ...], list[Annotation]] = defaultdict(list)
    shape_count = 0
    for roi in sorted(rois, key=lambda roi: roi.id.val):
        parts = list(_read_shapes(roi, errors))
        if (shape_count := shape_count + len(parts)) > MAX_ANNOTATIONS:
            raise FailedError(f"The image's ROIs exceed the limit of {MAX_ANNOTATIONS:,} shapes")
        mark = Mark.find(unwrap(roi.description))
        if mark and parts:
            annotations.append(
                _build_marked_annotation(roi, mark, [part for part, _ in parts], roi.id.val in linked_ids)
            )
            continue
        for part, text in parts:
            if text.qupath_id:
                qupath_objects[text.qupath_id, part.author, part.class_name].append(part)
            else:
                annotations.append(part)
    return annotations + [_merge_qupath_parts(parts) for parts in qupath_objects.values()], errors


def build_roi(prediction: Prediction, model: str, run: str, image_id: int, qupath_text: bool) -> Any:
    """Return an unsaved ROI for `prediction`, with its mark and measurements in the description."""
    roi = omero.model.RoiI()
    roi.image = omero.model.ImageI(image_id, False)
    roi.name = rstring(f"slidegrade {model} {prediction.id}")
    text = prediction.class_name
    if qupath_text:
        text = f"Annotation:{text.replace(':', '&')}:{uuid.uuid4()}:NoParent:{_QUPATH_NAME}"
    for polygon in shapely.get_parts(prediction.geometry):
        shape = omero.model.PolygonI()
        shape.points, shape.textValue = rstring(format_polygon_points(polygon)), rstring(text)
        shape.strokeColor, shape.fillColor = (
            _encode_rgba(prediction.colour, 255),
            _encode_rgba(prediction.colour, _FILL_ALPHA),
        )
        shape.strokeWidth = omero.model.LengthI(_STROKE_PX, "PIXEL")
        roi.addShape(shape)
    measurements = "".join(f"\n{name}: {value:g}" for name, value in prediction.measurements.items())
    roi_hash = _hash_roi(
        roi, [parse_shape(shape) for shape in roi.copyShapes()], measurements, is_linked=False
    )
    roi.description = rstring(f"{Mark(model, run, prediction.id, roi_hash)}{measurements}")
    return roi


def _list_shapes(roi: Any) -> list[Any]:
    # An individually deleted shape leaves a null in the list.
    return [shape for shape in roi.copyShapes() if shape is not None]


def _read_shapes(roi: Any, errors: list[str]) -> Iterator[tuple[Annotation, _ShapeText]]:
    for shape in _list_shapes(roi):
        text = _parse_shape_text(unwrap(shape.textValue), unwrap(roi.name))
        if text.is_detection:
            continue
        try:
            geometry = parse_shape(shape)
        except ValueError as error:
            errors.append(f"Shape {shape.id.val} of ROI {roi.id.val} cannot be read: {error}")
            continue
        if geometry.is_empty:
            continue
        is_stray_prediction = text.name == _QUPATH_NAME and not Mark.find(unwrap(roi.description))
        annotation = Annotation(
            f"Shape:{shape.id.val}",
            geometry,
            None if is_stray_prediction else text.class_name,
            text.name,
            author=roi.details.owner.omeName.val,
            modified=max(get_event_time(item.details.updateEvent) for item in (roi, shape)),
            removable=roi.details.permissions.canDelete(),
        )
        yield annotation, text


def _parse_shape_text(shape_text: str | None, roi_name: str | None) -> _ShapeText:
    shape_text, roi_name = (shape_text or "").strip(), (roi_name or "").strip()
    match = _QUPATH_TEXT_PATTERN.fullmatch(shape_text)
    if match is None:
        return _ShapeText(shape_text or roi_name or None, roi_name or None)
    kind, classes, qupath_id, name = match.groups()
    class_name = ": ".join(level.strip() for level in classes.split("&"))
    return _ShapeText(
        None if class_name in ("", "NoClass") else class_name,
        None if name in ("", "NoName") else name,
        qupath_id,
        kind == "Detection",
    )


def _build_marked_annotation(roi: Any, mark: Mark, parts: list[Annotation], is_linked: bool) -> Annotation:
    geometries = [part.geometry for part in parts]
    description = unwrap(roi.description).replace(str(mark), "", 1)
    is_edited = _hash_roi(roi, geometries, description, is_linked) != mark.content_hash
    areas = [geometry for geometry in geometries if geometry.area > 0] or geometries
    # If a user reclassified one of several shapes, the latest edit determines the region's class.
    latest_part = max(parts, key=lambda part: part.modified or datetime.min)
    merged_geometry = areas[0] if len(areas) == 1 else shapely.union_all(areas)
    # OMERO records a shape's owner, but not its last editor.
    author = None if is_edited else latest_part.author
    return replace(
        latest_part,
        id=f"Roi:{roi.id.val}",
        geometry=merged_geometry,
        author=author,
        mark=mark,
        edited=is_edited,
    )


def _hash_roi(roi: Any, geometries: list[BaseGeometry], description: str, is_linked: bool) -> str:
    """Hash the editable content of `roi`. Colour, line width and plane are excluded: viewers change them."""
    texts = sorted(unwrap(shape.textValue) or "" for shape in _list_shapes(roi))
    shapes = shapely.GeometryCollection(geometries)
    return content_hash(shapes, texts, unwrap(roi.name), description.split(), is_linked)


def _merge_qupath_parts(parts: list[Annotation]) -> Annotation:
    """Merge the shapes of one QuPath object. Each shape is one ring, so a nested ring is a hole."""
    areas = [part.geometry for part in parts if part.geometry.area > 0]
    if areas:
        # An object that was sent twice has duplicate rings, which must not cancel each other.
        rings = {area.normalize().wkb: area for area in areas}.values()
        merged_geometry = reduce(lambda first, second: first.symmetric_difference(second), rings)
    else:
        merged_geometry = shapely.union_all([part.geometry for part in parts])
    return replace(
        parts[0], geometry=merged_geometry, modified=max(part.modified for part in parts if part.modified)
    )


def _encode_rgba(colour: tuple[int, int, int], alpha: int) -> Any:
    return rint(int.from_bytes(bytes([*colour, alpha]), signed=True))
