"""Reads the XML annotation formats of ASAP, Aperio ImageScope, Indica Labs HALO and Hamamatsu NDP.view."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, ParseError

import defusedxml
import shapely
from defusedxml.ElementTree import fromstring
from shapely import affinity
from shapely.geometry.base import BaseGeometry

from grading.readers import units
from integration.formats.geojson import MAX_ANNOTATIONS, FormatError, NotAnnotationsError, strip_text
from integration.repository import Annotation
from integration.shapes import MAX_COORDINATE_PX, build_ellipse, build_polygon, build_polyline, repaired

MAX_XML_MARKUP = 5_000_000  # tags and attributes, so over a million vertices

Point = tuple[float, float]
SlideProperties = Mapping[str, str]  # of the slide, as OpenSlide names them


@dataclass(frozen=True)
class _Shape:
    geometry: BaseGeometry
    class_name: str | None
    name: str | None


def read_xml(content: bytes, source: str, read_properties: Callable[[], SlideProperties]) -> list[Annotation]:
    """Return the annotations in `content`, shifted from whole-image coordinates to those of the scanned area.

    `source` is the prefix of their ids. `read_properties` is called only for a supported format.
    """
    root = _parse_xml(content)
    reader = {"ASAP_Annotations": _read_asap, "Annotations": _read_layers, "annotations": _read_ndpa}.get(
        root.tag
    )
    if not reader:
        raise NotAnnotationsError("it is not an ASAP, ImageScope, HALO or NDPA file")
    if sum(1 for item in root.iter() if item.tag in ("Annotation", "Region", "annotation")) > MAX_ANNOTATIONS:
        raise FormatError(f"it is over the limit of {MAX_ANNOTATIONS:,} annotations")
    properties = read_properties()
    left, top = (float(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    try:
        shapes = list(reader(root, properties))
    except FormatError:
        raise
    except (ValueError, shapely.errors.ShapelyError) as error:
        raise FormatError(f"a shape cannot be used: {error}") from error
    return [
        Annotation(
            f"{source}#{number}",
            repaired(affinity.translate(shape.geometry, -left, -top)) if left or top else shape.geometry,
            shape.class_name,
            shape.name,
        )
        for number, shape in enumerate(shapes, 1)
        if not shape.geometry.is_empty
    ]


def _parse_xml(content: bytes) -> Element:
    if content.count(b"<") + content.count(b"=") > MAX_XML_MARKUP:
        raise FormatError(f"it is over the limit of {MAX_XML_MARKUP:,} tags and attributes")
    try:
        root: Element = fromstring(content.lstrip())
    except defusedxml.DefusedXmlException as error:
        raise FormatError("it declares XML entities, which are not allowed") from error
    except (ParseError, ValueError, LookupError) as error:
        raise FormatError(f"broken or incomplete XML ({error})") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _parse_coordinate(text: str | None, location: str) -> float:
    """Parse `text`. These programs write a decimal comma in many locales, and never a thousands separator."""
    value = units.parse_decimal(text)
    if value is None or not abs(value) < MAX_COORDINATE_PX:
        raise FormatError(f"{location}: {(text or '')[:40]!r} is not a coordinate")
    return value


def _read_vertices(elements: Sequence[Element], location: str) -> list[Point]:
    return [
        (_parse_coordinate(point.get("X"), location), _parse_coordinate(point.get("Y"), location))
        for point in elements
    ]


def _build_rectangle(points: Sequence[Point]) -> BaseGeometry:
    """Build a rectangle from two opposite corners or from four in any order. More `points` give a polygon."""
    if len(points) > 4:
        return build_polygon(points)
    if len(points) == 2:
        (left, top), (right, bottom) = points
        points = [(left, top), (right, top), (right, bottom), (left, bottom)]
    return shapely.MultiPoint(points).convex_hull


def _read_asap(root: Element, _: SlideProperties) -> Iterator[_Shape]:
    """Yield the shapes of an ASAP file. A spline becomes the polygon of its control points, as in ASAP's masks."""
    for number, element in enumerate(root.iter("Annotation"), 1):
        location = f"annotation {number}"
        ordered = sorted(
            element.iter("Coordinate"), key=lambda point: _parse_coordinate(point.get("Order", "0"), location)
        )
        if not (points := _read_vertices(ordered, location)):
            continue
        match element.get("Type", "").strip().lower():
            case "dot" | "pointset":
                geometry = shapely.MultiPoint(points) if len(points) > 1 else build_polyline(points)
            case "measurement":
                geometry = build_polyline(points)
            case "rectangle":
                geometry = _build_rectangle(points)
            case _:
                geometry = build_polygon(points)
        group = strip_text(element.get("PartOfGroup"))
        yield _Shape(geometry, None if group == "None" else group, strip_text(element.get("Name")))


def _read_layers(root: Element, _: SlideProperties) -> Iterator[_Shape]:
    """Yield the shapes of an ImageScope or HALO file, with each layer's negative regions subtracted."""
    layers = root.findall("Annotation")
    if any(layer.find("Regions") is None for layer in layers):
        raise FormatError("an <Annotation> has no <Regions>, so this is not an ImageScope or HALO file")
    for number, layer in enumerate(layers, 1):
        regions = [
            (region, _read_region(region, f"layer {number}, region {region.get('Id', index)}"))
            for index, region in enumerate(layer.iter("Region"), 1)
        ]
        holes = shapely.STRtree([shape for region, shape in regions if _is_negative(region)])
        layer_class = _read_layer_class(layer)
        for region, shape in regions:
            if _is_negative(region):
                continue
            # A region drawn inside a negative one is an island in that hole.
            cutting_holes = [hole for hole in holes.geometries[holes.query(shape)] if not hole.covers(shape)]
            comments = (comment.get("Body") for comment in region.iterfind("Comments/Comment"))
            name = strip_text(region.get("Text")) or strip_text(next(comments, None))
            yield _Shape(
                shape.difference(shapely.union_all(cutting_holes)) if cutting_holes and shape.area else shape,
                layer_class or name or _read_attribute_text(region),
                name,
            )


def _is_negative(region: Element) -> bool:
    return _is_true(region.get("NegativeROA"))


def _is_true(value: str | None) -> bool:
    return (value or "").strip().lower() in ("1", "true")


def _read_layer_class(layer: Element) -> str | None:
    name = strip_text(layer.get("Name"))
    return name if name and not re.fullmatch(r"Layer ?\d+", name) else _read_attribute_text(layer)


def _read_attribute_text(element: Element) -> str | None:
    """Return the class name that a user typed as the value, or as the name, of the default attribute."""
    for attribute in element.iterfind("Attributes/Attribute"):
        name = attribute.get("Name", "").strip()
        is_default_name = name == "Description" or name.isdigit()
        if text := strip_text(attribute.get("Value")) or (None if is_default_name else name):
            return text
    return None


def _read_region(region: Element, location: str) -> BaseGeometry:
    """ImageScope numbers its region types and has <Vertex> elements; HALO names them and has <V>."""
    if not (points := _read_vertices([*region.iter("Vertex"), *region.iter("V")], location)):
        return shapely.Polygon()
    match region_type := region.get("Type", "0").strip().lower():
        case "1" | "rectangle":
            return _build_rectangle(points)
        case "2" | "ellipse" if len(points) == 2:
            (left, top), (right, bottom) = points
            return build_ellipse(
                (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
            )
        case "3" | "4" | "arrow" | "ruler":
            return build_polyline(points)
        case "5" | "pin":  # 5 is the counter
            return shapely.MultiPoint(points) if len(points) > 1 else build_polyline(points)
        case "polygon" if _is_open_line(region, points):
            return build_polyline(points)
    if region_type.isalpha() and region_type not in ("polygon", "ellipse"):
        raise FormatError(f"{location}: the region type {region_type[:40]!r} is not supported")
    return build_polygon(points)


def _is_open_line(region: Element, points: Sequence[Point]) -> bool:
    """Return whether a HALO polygon is an open pen stroke.

    HALO repeats the first vertex of a closed stroke. Scripts that write the format omit it, so a gap alone
    does not imply a line.
    """
    gap_px = math.dist(points[0], points[-1])
    if _is_true(region.get("HasEndcaps")):
        return gap_px > 0
    return len(points) > 4 and gap_px > sum(map(math.dist, points, points[1:])) / 2


def _read_ndpa(root: Element, properties: SlideProperties) -> Iterator[_Shape]:
    states = root.findall("ndpviewstate")
    if len(root) and not states:
        raise NotAnnotationsError("it has no <ndpviewstate>, so it is not an NDPA file")
    for number, state in enumerate(states, 1):
        for element in state.iterfind("annotation"):
            geometry_nm = _read_ndpa_shape(element, f"annotation {number}")
            if geometry_nm is not None:
                title = strip_text(state.findtext("title"))
                geometry = affinity.affine_transform(geometry_nm, _compute_nm_to_px_matrix(properties))
                yield _Shape(repaired(geometry), title, title)


def _read_ndpa_shape(element: Element, location: str) -> BaseGeometry | None:
    def read_point(parent: Element, suffix: str = "") -> Point:
        return _parse_coordinate(parent.findtext(f"x{suffix}"), location), _parse_coordinate(
            parent.findtext(f"y{suffix}"), location
        )

    if points := [read_point(item) for item in element.iterfind("pointlist/point")]:
        is_open = element.findtext("closed", "1").strip() == "0"
        return build_polyline(points) if is_open else build_polygon(points)
    if element.find("radius") is not None:
        radius = _parse_coordinate(element.findtext("radius"), location)
        return build_ellipse(*read_point(element), radius, radius)
    if element.find("x1") is not None:
        return build_polyline([read_point(element, "1"), read_point(element, "2")])
    return build_polyline([read_point(element)]) if element.find("x") is not None else None


def _compute_nm_to_px_matrix(properties: SlideProperties) -> list[float]:
    """Return the affine matrix from NDPA coordinates (nm from the centre of the glass slide) to pixels."""
    scales, origins = [], []
    try:
        for axis, extent in (("x", "width"), ("y", "height")):
            scale = 1 / (1000 * float(properties[f"openslide.mpp-{axis}"]))
            centre_nm = float(properties[f"hamamatsu.{axis.upper()}OffsetFromSlideCentre"])
            scales.append(scale)
            origins.append(float(properties[f"openslide.level[0].{extent}"]) / 2 - centre_nm * scale)
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise FormatError(
            "NDPA shapes need the original Hamamatsu slide, which stores its pixel size and "
            "its offset from the centre of the glass slide"
        ) from error
    return [scales[0], 0, 0, scales[1], *origins]
