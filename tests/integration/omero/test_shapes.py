"""Reading each OMERO shape type, and writing polygons with holes."""

import uuid

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("omero")

import omero_marshal
from omero.rtypes import rint, rstring

from integration.contract import SLIDE, RepositoryClient, build_sample_change, get_predictions
from integration.omero.shapes import format_polygon_points, parse_shape
from tests.integration.omero.lab import build_object, format_points

pytestmark = pytest.mark.omero

TRIANGLE = shapely.Polygon([(0, 0), (10, 0), (0, 5.5)])


def build_mask(bits, **fields):
    shape = build_object("Mask", width=bits.shape[1], height=bits.shape[0], **fields)
    shape.setBytes(np.packbits(bits).tobytes())
    return shape


def build_cell_geometry(bits):
    rows, columns = np.nonzero(bits)
    return shapely.union_all(shapely.box(columns, rows, columns + 1, rows + 1))


def generate_grids():
    return st.lists(st.sampled_from([1, 1, 0]), min_size=81, max_size=81).map(
        lambda bits: np.reshape(bits, (9, 9))
    )


def test_all_shape_types_are_read(owner, lab):
    rotation = build_object("AffineTransform", a00=0, a01=-1, a02=100, a10=2, a11=0, a12=7)
    expected = {
        "polygon": (build_object("Polygon", points="0,0 10,0 0,5.5 "), TRIANGLE),
        "legacy": (
            build_object("Polygon", points="points[0,0, 10,0, 0,5.5] points1[1,1] mask[0,0,0]"),
            TRIANGLE,
        ),
        "bow tie": (
            build_object("Polygon", points="0,0 2,2 2,0 0,2"),
            shapely.from_wkt("MULTIPOLYGON(((0 0,1 1,0 2,0 0)),((2 0,2 2,1 1,2 0)))"),
        ),
        "rectangle": (build_object("Rectangle", x=1, y=2, width=3, height=4), shapely.box(1, 2, 4, 6)),
        "rotated": (
            build_object("Rectangle", x=1, y=2, width=3, height=4, transform=rotation),
            shapely.box(94, 9, 98, 15),
        ),
        "line": (build_object("Line", x1=1, y1=2, x2=3, y2=4), shapely.LineString([(1, 2), (3, 4)])),
        "polyline": (
            build_object("Polyline", points="1,2 3,4 9,4"),
            shapely.LineString([(1, 2), (3, 4), (9, 4)]),
        ),
        "accept": (build_object("Point", x=1, y=2), shapely.Point(1, 2)),
        "reject": (build_object("Label", x=3, y=4), shapely.Point(3, 4)),
        "mask": (
            build_mask(np.tri(2, 3, dtype=int), x=5, y=0),
            shapely.box(5, 0, 6, 2) | shapely.box(6, 1, 7, 2),
        ),
        "path": (build_object("Path", d="M 0 0 L 10 0 L 0 5.5 z"), TRIANGLE),
    }
    for text, (shape, _) in expected.items():
        shape.textValue = rstring(text)
    image = lab.harness.ids[SLIDE]
    owner.create_roi(image, *(shape for shape, _ in expected.values()), name="notes")
    owner.create_roi(image, build_object("Ellipse", x=50, y=60, radiusX=20, radiusY=10), name="Tumor")
    owner.create_roi(image)
    snapshot = lab.read()
    annotations_by_class = {annotation.class_name: annotation for annotation in snapshot.annotations}
    assert annotations_by_class.pop("Tumor").geometry.bounds == pytest.approx((30, 50, 70, 70))
    assert annotations_by_class.keys() == expected.keys() and not snapshot.faults
    for text, (_, geometry) in expected.items():
        assert annotations_by_class[text].geometry.equals(geometry), text
        assert (annotations_by_class[text].name, annotations_by_class[text].author) == (
            "notes",
            owner.name,
        ) and annotations_by_class[text].modified


@pytest.mark.parametrize("text", ["", "1,2 3", "np.float64(1),2 3,4 5,6", "nan,1 2,3 4,9", "1e300,1 2,3 4,9"])
def test_unreadable_shape_is_reported_and_others_are_read(owner, lab, text):
    owner.create_roi(
        lab.harness.ids[SLIDE], build_object("Polygon", points=text), build_object("Point", x=1, y=1)
    )
    snapshot = lab.read()
    assert len(snapshot.annotations) == len(snapshot.faults) == 1 and "cannot be read" in snapshot.faults[0]


def test_qupath_extension_shapes_are_read(owner, lab):
    ring = shapely.box(0, 0, 100, 100) - shapely.box(20, 20, 80, 80)
    text = f"Annotation:Tumor& Positive:{uuid.uuid4()}:NoParent:left: upper"
    for polygon, shape_text in (
        (shapely.box(0, 0, 100, 100), text),
        (shapely.box(20, 20, 80, 80), text),
        (shapely.box(0, 0, 100, 100), text),
        (TRIANGLE, f"Annotation:NoClass:{uuid.uuid4()}:{uuid.uuid4()}:NoName"),
        (TRIANGLE, f"Detection:Tumor:{uuid.uuid4()}:NoParent:NoName"),
    ):
        owner.create_roi(
            lab.harness.ids[SLIDE],
            build_object("Polygon", points=format_points(polygon), textValue=shape_text),
        )
    tumour, unclassified = lab.read().annotations
    assert (tumour.class_name, tumour.name) == ("Tumor: Positive", "left: upper") and tumour.geometry.equals(
        ring
    )
    assert (unclassified.class_name, unclassified.name) == (None, None)


def test_prediction_copied_through_qupath_has_no_class(owner, lab):
    change = build_sample_change()
    RepositoryClient(lab.harness.with_account(owner, qupath_text=True)).write(change)
    prediction = get_predictions(lab.read())[0]
    shape = owner.get_roi(prediction).getShape(0)
    assert (
        shape.textValue.val.split(":")[:2]
        == ["Annotation", prediction.class_name]
        == ["Annotation", change.add[0].class_name]
    )
    owner.create_roi(
        lab.harness.ids[SLIDE],
        build_object("Polygon", points=shape.points.val, textValue=shape.textValue.val),
    )
    assert [annotation.class_name for annotation in lab.read().annotations if not annotation.mark] == [None]


def test_recolouring_prediction_in_iviewer_is_not_an_edit(owner, lab):
    lab.write(build_sample_change())
    shape = owner.get_roi(get_predictions(lab.read())[1]).getShape(0)
    encoded = omero_marshal.get_encoder(type(shape)).encode(shape)
    assert encoded["StrokeColor"] == int.from_bytes(bytes([200, 30, 30, 255]), signed=True)
    shape.points = rstring(" ".join(f"{pair}.0" for pair in encoded["Points"].split(" ")))
    shape.fillColor, shape.theZ = rint(-1), rint(0)
    owner.save(shape)
    assert len(get_predictions(lab.read())) == 3


@given(generate_grids())
def test_holes_round_trip_exactly_and_render_unfilled(bits):
    for polygon in shapely.get_parts(build_cell_geometry(bits).simplify(0)):
        text = format_polygon_points(polygon)
        assert parse_shape(build_object("Polygon", points=text)).equals(polygon)
        ring = np.array([pair.split(",") for pair in text.split(" ")], np.int32)
        # Check both fill rules: non-zero (signed area) and even-odd (crossing count).
        assert cv2.contourArea(ring) == polygon.area
        x, y = np.mgrid[:9, :9].reshape(2, -1) + np.array([[0.4137], [0.2719]])
        drawn = [cv2.pointPolygonTest(ring, point, False) > 0 for point in zip(x, y, strict=True)]
        assert drawn == shapely.contains_xy(polygon, x, y).tolist()


@given(generate_grids())
def test_mask_geometry_matches_its_bits(bits):
    tall = np.tile(bits, (30, 1)) * (np.arange(270) > 245)[:, None]
    assert parse_shape(build_mask(tall, x=0, y=0)).equals(build_cell_geometry(tall))
