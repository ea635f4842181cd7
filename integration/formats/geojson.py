"""Reads GeoJSON from QuPath 0.2 to 0.7, and writes marked predictions that all those versions import."""

import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from integration.formats import qupath_marks
from integration.marks import Mark, content_hash
from integration.primitives.text_files import decode_text
from integration.repository import Annotation, Prediction
from integration.shapes import build_polygon, build_polyline, repaired

Feature = dict[str, Any]

MAX_ANNOTATIONS = 200_000
MAX_NESTING = 64
MAX_CONTAINERS = 10_000_000  # arrays and objects, so about as many vertices
MAX_VALUES = 25_000_000
UNKNOWN_RUN = "unknown"

_MARK_KEY = "slidegrade"
# QuPath 0.3 and 0.4 export no metadata, so the name holds the model and a prefix of the content hash.
_MARKED_NAME = re.compile(r"slidegrade (\S+) ([0-9a-f]{8})")
_CHILD_KEYS = ("childObjects", "children")
_TYPE_KEYS = ("objectType", "object_type", "type")
# Properties that a viewer rewrites automatically, or that the hash covers in another form.
_UNHASHED_PROPERTIES = {
    *_CHILD_KEYS, *_TYPE_KEYS, "classification", "color", "isLocked", "measurements", "metadata", "name"
}  # fmt: skip
_NON_ANNOTATION_TYPES = {
    "cell", "detection", "root", "tile", "tmaCore", "tma_core",
    "PathCellObject", "PathDetectionObject", "PathRootObject", "PathTileObject", "TMACoreObject",
}  # fmt: skip
_GEOMETRY_TYPES = (
    "Point", "MultiPoint", "LineString", "MultiLineString", "Polygon", "MultiPolygon", "GeometryCollection"
)  # fmt: skip


class FormatError(ValueError):
    """The location and cause of an error in an annotation file. The caller adds the file name."""


class NotAnnotationsError(FormatError):
    """The file is well-formed, but is not an annotation file."""


def read_geojson(content: bytes, source: str) -> list[Annotation]:
    """Return the annotations in `content`. Cells are dropped during parsing, which limits memory use."""
    return [
        annotation
        for _, annotation in read_features(list_features(parse_json(content, _strip_non_annotation)), source)
    ]


def parse_json(content: bytes, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse `content` within the size limits. Raises FormatError."""
    # Counting first bounds the memory that parsing can take.
    if content.count(b"[") + content.count(b"{") > MAX_CONTAINERS or content.count(b",") > MAX_VALUES:
        raise FormatError(
            f"it is over the limit of {MAX_CONTAINERS:,} vertices or {MAX_VALUES:,} values. "
            "Export only the annotations, without cells"
        )
    text = decode_text(content, FormatError, json.detect_encoding(content))
    try:
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        location, cause = f"line {error.lineno}, column {error.colno}", error.msg.removesuffix(" at")
        raise FormatError(f"{location}: broken or incomplete JSON ({cause})") from error
    except (RecursionError, ValueError) as error:
        raise FormatError("it is nested too deeply or holds an overlong number") from error


def list_features(document: Any) -> list[Feature]:
    """Return the top-level features of a FeatureCollection, a list, a feature or a bare geometry."""
    features = []
    for item in document if isinstance(document, list) else [document]:
        item_type = item.get("type") if isinstance(item, dict) else None
        if item_type in _GEOMETRY_TYPES:
            features.append({"type": "Feature", "geometry": item, "properties": {}})
        elif item_type == "FeatureCollection":
            if not isinstance(item.get("features"), list):
                raise FormatError("the FeatureCollection has no list of features")
            features += item["features"]
        elif item_type == "Feature":
            features.append(item)
        else:
            raise (FormatError if features else NotAnnotationsError)("it holds something other than GeoJSON")
    return features


def get_foreign_members(document: Any) -> dict[str, Any]:
    """Return the members of a FeatureCollection other than `type` and `features`. Other documents have none."""
    members = document if isinstance(document, dict) and "features" in document else {}
    return {name: value for name, value in members.items() if name not in ("type", "features")}


def read_features(features: Sequence[Feature], source: str) -> list[tuple[Feature, Annotation]]:
    """Return each annotation at any depth with its feature, omitting cells, tiles and TMA cores.

    `source` is the prefix of the annotation ids. Raises FormatError.
    """
    pairs: list[tuple[Feature, Annotation]] = []
    annotation_features = list(_walk_annotation_features(features, 0))
    if len(annotation_features) > MAX_ANNOTATIONS:
        raise FormatError(f"it is over the limit of {MAX_ANNOTATIONS:,} annotations")
    for number, feature in enumerate(annotation_features, 1):
        try:
            geometry = _parse_geometry(feature["geometry"])
            if not geometry.is_empty:
                pairs.append((feature, _parse_annotation(feature, geometry, f"{source}#{number}")))
        except KeyError as error:
            raise FormatError(f"annotation {number} has no {error}") from error
        except (ValueError, TypeError, OverflowError, RecursionError, shapely.errors.ShapelyError) as error:
            raise FormatError(f"annotation {number}: {error}") from error
    return pairs


def remove_features(features: Sequence[Feature], removed: Sequence[Feature]) -> list[Feature]:
    """Return the tree of `features` without `removed`. The children of a removed feature move to its parent."""
    removed_ids = {id(feature) for feature in removed}

    def filter_siblings(siblings: Sequence[Feature]) -> Iterator[Feature]:
        for feature in siblings:
            key, children = _get_children(feature)
            if id(feature) in removed_ids:
                yield from filter_siblings(children)
            elif children:
                yield {
                    **feature,
                    "properties": {**feature["properties"], key: list(filter_siblings(children))},
                }
            else:
                yield feature

    return list(filter_siblings(features))


def build_prediction_feature(prediction: Prediction, model: str, run: str) -> Feature:
    """Return `prediction` as a locked QuPath annotation, marked with `model` and `run`."""
    red, green, blue = prediction.colour
    properties: dict[str, Any] = {
        "objectType": "annotation",
        "object_type": "annotation",
        # QuPath 0.3 reads only the packed colour and the list of measurements. Later versions accept both.
        "classification": {
            "name": prediction.class_name,
            "color": [red, green, blue],
            "colorRGB": (red << 16 | green << 8 | blue) - 2**24,
        },
        "isLocked": True,
        "measurements": [
            {"name": name, "value": float(value)}
            for name, value in prediction.measurements.items()
            if np.isfinite(value)
        ],
    }
    mark = Mark(model, run, prediction.id, _hash_feature(prediction.geometry, properties))
    return {
        "type": "Feature",
        "id": str(uuid.uuid5(uuid.NAMESPACE_URL, str(mark))),
        "geometry": json.loads(shapely.to_geojson(prediction.geometry)),
        "properties": {"name": _format_marked_name(mark), **properties, "metadata": {_MARK_KEY: str(mark)}},
    }


def encode_collection(features: Sequence[Feature], members: Mapping[str, object]) -> bytes:
    """Encode a FeatureCollection, with each of `members` and `features` on a separate line."""
    head = "".join(f"{json.dumps(name)}: {json.dumps(value)},\n" for name, value in members.items())
    body = ",\n".join(json.dumps(feature, separators=(",", ":")) for feature in features)
    return f'{{"type": "FeatureCollection",\n{head}"features": [\n{body}\n]}}\n'.encode()


def _walk_annotation_features(features: Sequence[Feature], depth: int) -> Iterator[Feature]:
    if depth > MAX_NESTING:
        raise FormatError(f"objects are nested more than {MAX_NESTING} deep")
    for number, feature in enumerate(features, 1):
        if not isinstance(feature, dict) or not isinstance(feature.get("properties") or {}, dict):
            raise FormatError(f"item {number} is not a GeoJSON feature")
        if _is_annotation(feature) and feature.get("geometry", True) is not None:
            yield feature
        yield from _walk_annotation_features(_get_children(feature)[1], depth + 1)


def _is_annotation(feature: Feature) -> bool:
    properties = feature.get("properties") or {}
    # Before QuPath 0.3, `id` held the object type.
    object_type = next((properties[key] for key in _TYPE_KEYS if key in properties), feature.get("id"))
    return str(object_type) not in _NON_ANNOTATION_TYPES


def _strip_non_annotation(item: dict[str, Any]) -> dict[str, Any]:
    if "geometry" in item and isinstance(item.get("properties"), dict) and not _is_annotation(item):
        return {"type": "Feature", "geometry": None, "properties": {"children": _get_children(item)[1]}}
    return item


def _get_children(feature: Feature) -> tuple[str, list[Feature]]:
    properties = feature.get("properties") or {}
    lists = ((key, properties[key]) for key in _CHILD_KEYS if isinstance(properties.get(key), list))
    return next(lists, ("", []))


def _parse_annotation(feature: Feature, geometry: BaseGeometry, annotation_id: str) -> Annotation:
    properties = feature.get("properties") or {}
    name, class_name = (
        strip_text(properties.get("name")),
        _parse_class_name(properties.get("classification")),
    )
    metadata = {key: strip_text(value) or "" for key, value in _get_metadata(properties).items()}
    if mark := qupath_marks.find_mark({**metadata, qupath_marks.ID_KEY: str(feature.get("id"))}):
        editable = qupath_marks.EditableFields(
            class_name, name, metadata=qupath_marks.select_user_metadata(metadata)
        )
        edited = editable.hash_annotation(geometry) != mark.content_hash
    else:
        mark = Mark.find(metadata.get(_MARK_KEY))
        if not mark and (name_match := _MARKED_NAME.fullmatch(name or "")):
            mark = Mark(name_match[1], UNKNOWN_RUN, name_match[2], name_match[2])
        edited = mark is not None and not (
            name == _format_marked_name(mark)
            and _hash_feature(geometry, properties).startswith(mark.content_hash)
        )
    return Annotation(annotation_id, geometry, class_name, name, mark=mark, edited=edited)


def _format_marked_name(mark: Mark) -> str:
    return f"slidegrade {mark.model} {mark.content_hash[:8]}"


def _hash_feature(geometry: BaseGeometry, properties: dict[str, Any]) -> str:
    """Hash the editable content. The name is excluded, because it is derived from this hash."""
    return content_hash(
        geometry,
        _parse_class_name(properties.get("classification")),
        {key: value for key, value in _get_metadata(properties).items() if key != _MARK_KEY and value},
        {key: value for key, value in properties.items() if key not in _UNHASHED_PROPERTIES and value},
    )


def _get_metadata(properties: dict[str, Any]) -> dict[str, Any]:
    metadata = properties.get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def strip_text(value: object) -> str | None:
    return None if value is None else str(value).strip() or None


def _parse_class_name(classification: Any) -> str | None:
    if isinstance(classification, dict):
        leaf_names = classification.get("names") or [classification.get("name")]
        classification = [_parse_class_name(classification.get("parentClass")), *leaf_names]
    names = classification if isinstance(classification, list) else [classification]
    parts = (part.strip() for name in names for part in (strip_text(name) or "").split(":"))
    return ": ".join(filter(None, parts)) or None


def _parse_geometry(source: Any) -> BaseGeometry:
    geometry_type = source["type"] if isinstance(source, dict) else source
    if geometry_type not in _GEOMETRY_TYPES:
        raise ValueError(f"{str(geometry_type)[:40]!r} is not a GeoJSON geometry")
    if geometry_type == "GeometryCollection":
        return _merge_geometries([_parse_geometry(part) for part in source["geometries"]])
    coordinates = source["coordinates"]
    if not isinstance(coordinates, list):
        raise ValueError("its coordinates are not a list")
    if geometry_type == "MultiPoint" and coordinates:
        return repaired(shapely.multipoints(_parse_points(coordinates)))
    if geometry_type.startswith("Multi"):
        return _merge_geometries(
            [_parse_geometry({"type": geometry_type[5:], "coordinates": part}) for part in coordinates]
        )
    if coordinates in ([], [[]]):
        return shapely.Polygon()
    if geometry_type != "Polygon":
        return build_polyline(_parse_points([coordinates] if geometry_type == "Point" else coordinates))
    shell, *holes = (_parse_points(ring) for ring in coordinates if ring != [])
    holes = [hole for hole in holes if len(hole) >= 3]
    return repaired(shapely.Polygon(shell, holes)) if holes and len(shell) >= 3 else build_polygon(shell)


def _parse_points(coordinates: Any) -> Any:
    try:
        points = np.asarray_chkfinite(coordinates, dtype=float)
        return points[:, [0, 1]].reshape(len(coordinates), 2)
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError("its coordinates are not pairs of numbers") from error


def _merge_geometries(geometries: list[BaseGeometry]) -> BaseGeometry:
    """Return one geometry from the parts of the highest dimension, as QuPath does for mixed geometries."""
    parts = shapely.get_parts([geometry for geometry in geometries if not geometry.is_empty])
    if not len(parts):
        return shapely.Polygon()
    dimensions = shapely.get_dimensions(parts)
    geometry_class = (shapely.MultiPoint, shapely.MultiLineString, shapely.MultiPolygon)[
        int(dimensions.max())
    ]
    return repaired(geometry_class(list(parts[dimensions == dimensions.max()])))
