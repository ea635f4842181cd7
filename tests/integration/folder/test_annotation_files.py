import gzip
import json
import re
import zipfile

import pytest
import shapely
from hypothesis import example, given
from hypothesis import strategies as st

from integration.access import Access
from integration.folder import annotation_files, xml_formats
from integration.formats import geojson
from integration.shapes import build_polygon
from integration.targets import connect
from tests.integration.folder.harness import build_feature, write_features

BOX = shapely.box(0, 0, 10, 10)


def read_snapshot(directory, slide="a.tif"):
    (directory / slide).touch()
    repository = connect(str(directory / slide), Access())
    return repository.read(repository.entry(slide))


@pytest.fixture
def read_content(tmp_path):
    def read_content(suffix, content):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (tmp_path / f"a{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_snapshot(tmp_path)

    return read_content


def list_classes_and_areas(snapshot):
    assert not snapshot.faults
    return [
        (annotation.class_name, round(annotation.geometry.area, 1)) for annotation in snapshot.annotations
    ]


def format_asap(points, shape_type="Polygon"):
    coordinates = "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, x, y in points)
    return (
        f'<ASAP_Annotations><Annotations><Annotation Type="{shape_type}" PartOfGroup="Tumor"><Coordinates>'
        f"{coordinates}</Coordinates></Annotation></Annotations></ASAP_Annotations>"
    )


def format_region(*points, shape_type=1, negative=0, text=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    attributes = f'Type="{shape_type}" NegativeROA="{negative}" Text="{text}"'
    return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"


def format_imagescope(**layers):
    body = "".join(f'<Annotation Name="{n}"><Regions>{r}</Regions></Annotation>' for n, r in layers.items())
    return f"<Annotations>{body}</Annotations>"


@pytest.mark.parametrize(
    "classification",
    [
        {"name": "Positive", "parentClass": {"name": "Tumor"}, "colorRGB": -1},
        {"names": ["Tumor", "Positive"], "color": [1, 2, 3]},
        {"name": "Tumor:Positive"},
        "Tumor: Positive",
    ],
)
@pytest.mark.parametrize(
    "wrap_feature", [dict, lambda f: [f], lambda f: {"type": "FeatureCollection", "features": [f]}]
)
def test_qupath_dialects(read_content, classification, wrap_feature):
    document = wrap_feature(
        build_feature(BOX, classification=classification, measurements={"m": float("nan")})
    )
    assert list_classes_and_areas(read_content(".geojson", document)) == [("Tumor: Positive", 100)]


def test_nested_annotations_are_read_and_cells_are_skipped(read_content):
    children = [
        build_feature(BOX, "inner"),
        build_feature(BOX, "cell", objectType="cell"),
        build_feature(BOX, "tile", object_type="tile"),
        {**build_feature(BOX, "old"), "id": "PathDetectionObject"},
    ]
    root = {"type": "Feature", "geometry": None, "properties": {"childObjects": children}}
    assert list_classes_and_areas(read_content(".json", root)) == [("inner", 100)]


@pytest.mark.parametrize(
    ("ring", "area"),
    [
        ([[0, 0], [10, 10], [10, 0], [0, 10], [0, 0]], 50),
        ([[0, 0], [10, 0], [0, 10]], 50),
        ([[0, 0], [10, 10], [0, 10], [0, 0], [10, 10], [10, 0]], 100),
        ([[0, 0, 7], [10, 0, 7], [0, 10, 7]], 50),
        ([[0, 0], [10, 0], [0, 0]], 0),
        ([[0, 0]], 0),
    ],
)
def test_invalid_rings_are_repaired(read_content, ring, area):
    assert list_classes_and_areas(read_content(".geojson", {"type": "Polygon", "coordinates": [ring]})) == [
        (None, area)
    ]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=12))
@example([(0, 0), (1, 1), (0, 1), (0, 0), (1, 1), (1, 0)])
def test_any_vertex_list_gives_a_valid_shape_within_its_hull(points):
    shape = build_polygon(points)
    assert shape.is_valid and not shape.is_empty
    assert shapely.MultiPoint(points).convex_hull.buffer(1e-6).covers(shape)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings(read_content, encoding):
    text = json.dumps(build_feature(BOX, "Nécrose"), ensure_ascii=False, indent=1).replace("\n", "\r\n")
    assert list_classes_and_areas(read_content(".GeoJSON", text.encode(encoding))) == [("Nécrose", 100)]


def test_compressed_exports(tmp_path):
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(json.dumps(build_feature(BOX, "gz")).encode()))
    with zipfile.ZipFile(tmp_path / "a.geojson.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.geojson", json.dumps(build_feature(BOX, "zip")))
    assert list_classes_and_areas(read_snapshot(tmp_path)) == [("gz", 100), ("zip", 100)]


def test_asap_with_decimal_commas_and_vertices_out_of_order(read_content):
    points = [(0, "0", "0"), (2, "10,5", "10"), (1, "10,5", "0"), (10, "0", "1e1")]
    assert list_classes_and_areas(read_content(".xml", format_asap(points))) == [("Tumor", 105)]
    assert list_classes_and_areas(read_content(".xml", format_asap(points, "PointSet"))) == [("Tumor", 0)]


def test_imagescope_holes_islands_and_region_types(read_content):
    tumour = (
        format_region((0, 0), (100, 100))
        + format_region((10, 10), (60, 60), negative=1)
        + format_region((20, 20), (30, 30))
    )
    other = format_region((0, 0), (20, 10), shape_type=2, text="Stroma") + format_region(
        (0, 0), (9, 9), shape_type=4
    )
    other += format_region((0, 0), (10, 0), (10, 10), (5, 5), (0, 10))
    assert list_classes_and_areas(read_content(".xml", format_imagescope(Tumor=tumour, Layer2=other))) == [
        ("Tumor", 7500),
        ("Tumor", 100),
        ("Stroma", 157),
        (None, 0),
        (None, 75),
    ]


def test_xml_coordinates_are_relative_to_the_slide_bounds():
    properties = {"openslide.bounds-x": "100", "openslide.bounds-y": "200"}
    (annotation,) = xml_formats.read_xml(format_asap([(0, 110, 230)], "Dot").encode(), "", lambda: properties)
    assert annotation.geometry == shapely.Point(10, 30)


NDPA = """<annotations><ndpviewstate><title>Tumor</title><x>9</x><y>9</y>
<annotation type="circle"><x>1005000</x><y>-2002500</y><radius>10000</radius></annotation>
</ndpviewstate></annotations>"""


def test_ndpa_coordinates_are_converted_to_pixels():
    properties = {
        "openslide.mpp-x": "0.5",
        "openslide.mpp-y": "0.25",
        "openslide.level[0].width": "1000",
        "openslide.level[0].height": "800",
        "hamamatsu.XOffsetFromSlideCentre": "1000000",
        "hamamatsu.YOffsetFromSlideCentre": "-2000000",
    }
    (annotation,) = xml_formats.read_xml(NDPA.encode(), "", lambda: properties)
    assert annotation.geometry.bounds == pytest.approx((490, 350, 530, 430))


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        (".geojson", '{"type": "Feature",\n "geom', "line 2"),
        (".geojson", "", "empty"),
        (".geojson", '{"scanner": 1}', "other than GeoJSON"),
        (".geojson", '{"type": "Feature"}', "annotation 1 has no 'geometry'"),
        (".geojson", '{"type": "Point", "coordinates": [NaN, 1]}', "not pairs of numbers"),
        (".geojson", '{"type": "Point", "coordinates": [1e300, 1]}', "far outside"),
        (".geojson", '{"type": "Point", "name": "é"}'.encode("cp1252"), "UTF-8"),
        pytest.param(".geojson", "[" * 100_000, "nested too deeply", id="deep"),
        (".geojson.gz", "plain", "decompressed"),
        (".xml", "<ASAP_Annotations>\n<Annot", "line 2"),
        (".xml", format_asap([(0, "1.234,5", 1)]), "annotation 1: '1.234,5' is not a coordinate"),
        (".xml", '<!DOCTYPE a [<!ENTITY e SYSTEM "a.tif">]><Annotations>&e;</Annotations>', "entities"),
        (".xml", '<!DOCTYPE a [<!ENTITY e "ee">]><Annotations>&e;</Annotations>', "entities"),
        (".xml", format_imagescope(a=format_region((0, 0), shape_type="Spiral")), "region type 'spiral'"),
        (".tif.ndpa", NDPA, "Hamamatsu"),
    ],
)
def test_error_names_the_file_and_the_cause(read_content, suffix, content, cause):
    (error,) = read_content(suffix, content).faults
    assert f"a{suffix}" in error and cause in error


@pytest.mark.parametrize(
    ("module", "limit", "suffix"),
    [
        (annotation_files, "MAX_FILE_BYTES", ".geojson"),
        (geojson, "MAX_CONTAINERS", ".geojson"),
        (geojson, "MAX_VALUES", ".geojson"),
        (geojson, "MAX_ANNOTATIONS", ".geojson"),
        (xml_formats, "MAX_XML_MARKUP", ".xml"),
        (xml_formats, "MAX_ANNOTATIONS", ".xml"),
    ],
)
def test_limits(read_content, monkeypatch, module, limit, suffix):
    monkeypatch.setattr(module, limit, 2)
    content = (
        [build_feature(BOX)] * 3
        if suffix == ".geojson"
        else format_imagescope(a=format_region((0, 0), (1, 1)) * 3)
    )
    assert "over the limit" in read_content(suffix, content).faults[0]


def test_size_limit_applies_after_decompression(read_content, monkeypatch):
    monkeypatch.setattr(annotation_files, "MAX_FILE_BYTES", 1000)
    assert "over the limit" in read_content(".geojson.gz", gzip.compress(b" " * 2000 + b"[]")).faults[0]


def test_self_intersections_are_limited_by_count_and_not_by_outline_length(read_content):
    vertices = [(n, n * n % 997, n**3 % 991) for n in range(3000)]
    assert "crossings" in read_content(".xml", format_asap(vertices)).faults[0]
    bow_tie = shapely.segmentize(shapely.LineString([(0, 0), (10, 10), (10, 0), (0, 10), (0, 0)]), 0.01)
    assert build_polygon(bow_tie.coords).area == pytest.approx(50)


def test_the_nesting_limit(read_content):
    document = build_feature(BOX)
    for _ in range(geojson.MAX_NESTING + 1):
        document = build_feature(BOX, childObjects=[document])
    assert "nested more than" in read_content(".geojson", document).faults[0]


KEYS = ["type", "geometry", "geometries", "properties", "coordinates", "features", "classification"]
KEYS += ["names", "name", "parentClass", "childObjects", "metadata", "slidegrade", "id"]
JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["Feature", "Polygon", "MultiPoint", "x"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
)


@pytest.mark.parametrize(
    "shape_type", ["Point", "LineString", "Polygon", "MultiPolygon", "GeometryCollection"]
)
@given(shape=JSON, properties=st.dictionaries(st.sampled_from(KEYS), JSON, max_size=3))
def test_any_json_is_read_or_refused(shape_type, shape, properties):
    features = [
        {**build_feature(BOX), "properties": properties},
        {"geometry": {"type": shape_type, "coordinates": shape, "geometries": shape}},
    ]
    for item in features:
        try:
            assert all(annotation.geometry.is_valid for _, annotation in geojson.read_features([item], ""))
        except geojson.FormatError as error:
            assert re.match("annotation|item", str(error))


def test_scanner_metadata_files_are_ignored(tmp_path):
    (tmp_path / "a.json").write_text('{"scanner": "x"}')
    (tmp_path / "a.xml").write_text("<ScanInfo/>")
    assert list_classes_and_areas(read_snapshot(tmp_path)) == []


def test_file_name_determines_slide_and_author(tmp_path):
    for name in ("a", "A.TIF.Reader 1", "a.second.reader", "a.b", "a.b.third", "ab", "c"):
        write_features(tmp_path / f"{name}.geojson", [build_feature(BOX, name)])
    annotations_by_slide = {
        slide: {(a.class_name, a.author) for a in read_snapshot(tmp_path, slide).annotations}
        for slide in ("a.b.svs", "a.tif", "c.ome.tif")
    }
    assert annotations_by_slide == {
        "a.tif": {("a", None), ("A.TIF.Reader 1", "Reader 1"), ("a.second.reader", "second.reader")},
        "a.b.svs": {("a.b", None), ("a.b.third", "third")},
        "c.ome.tif": {("c", None)},
    }


def test_file_that_matches_two_slides_is_an_error(tmp_path):
    (tmp_path / "a.svs").touch()
    write_features(tmp_path / "a.geojson", [build_feature(BOX)])
    snapshot = read_snapshot(tmp_path)
    assert not snapshot.annotations and "a.svs or a.tif" in snapshot.faults[0]


def test_real_annotation_files(shared_data, tmp_path):
    (tmp_path / "a.ndpi").symlink_to(shared_data / "scanners/fluorescence.ndpi")
    patterns = ("*.geojson", "*.xml", "*.ndpa", "qupath-*.json")
    paths = [path for pattern in patterns for path in (shared_data / "annotations").rglob(pattern)]
    for path in paths:
        (tmp_path / f"a.{path.name}").write_bytes(path.read_bytes())
    repository = connect(str(tmp_path), Access())
    snapshot = repository.read(repository.entry("a.ndpi"))
    assert not snapshot.faults
    only_cells = {"region_annotation_results"}
    assert {annotation.author for annotation in snapshot.annotations} == {
        path.stem for path in paths
    } - only_cells
    for path in (path for path in paths if b"NegativeROA" in path.read_bytes()):
        expected_areas = [float(area) for area in re.findall(r' Area="([\d.]+)"', path.read_text())]
        areas = [
            annotation.geometry.area for annotation in snapshot.annotations if annotation.author == path.stem
        ]
        assert areas == pytest.approx(expected_areas, rel=0.005)
