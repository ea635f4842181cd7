import json
import math

import pytest

from tests.integration.folder.test_annotation_files import list_classes_and_areas, read_snapshot


def format_region(region_type, *points, is_negative=False, has_endcaps=False, comment=""):
    vertices = "".join(f'<V X="{x}" Y="{y}" />' for x, y in points)
    comments = comment and f'<Comments><Comment Author="a" Body="{comment}" /></Comments>'
    attributes = f'Type="{region_type}" HasEndcaps="{has_endcaps:d}" NegativeROA="{is_negative:d}"'
    return f"<Region {attributes}><Vertices>{vertices}</Vertices>{comments}</Region>"


def read_layers(directory, layers, suffix=".annotations", encoding="utf-8"):
    body = "".join(
        f'<Annotation LineColor="255" Name="{name}" Visible="False"><Regions>{regions}</Regions></Annotation>'
        for name, regions in layers.items()
    )
    (directory / f"a{suffix}").write_text(f"<Annotations>{body}</Annotations>", encoding)
    return read_snapshot(directory)


SQUARE = (0, 0), (10, 0), (10, 10), (0, 10)


@pytest.mark.parametrize(
    ("region", "geometry_type", "area"),
    [
        (format_region("Rectangle", (30, 20), (10, 10)), "Polygon", 200),
        (format_region("Ellipse", (0, 0), (20, 10)), "Polygon", 50 * math.pi),
        (format_region("Polygon", *SQUARE, SQUARE[0]), "Polygon", 100),
        (format_region("Polygon", *SQUARE), "Polygon", 100),
        (format_region("Polygon", *SQUARE, has_endcaps=True), "LineString", 0),
        (format_region("Polygon", (0, 0), (10, 3), (20, 4), (30, 3), (40, 0)), "LineString", 0),
        (format_region("Ruler", (0, 0), (10, 10)), "LineString", 0),
        (format_region("Pin", (5, 5)), "Point", 0),
    ],
)
def test_region_types(tmp_path, region, geometry_type, area):
    (annotation,) = read_layers(tmp_path, {"Tumor": region}).annotations
    assert (annotation.class_name, annotation.geometry.geom_type) == ("Tumor", geometry_type)
    assert annotation.geometry.area == pytest.approx(area, rel=1e-3)


@pytest.mark.parametrize(
    ("suffix", "encoding"),
    [
        (".annotations", "utf-8"),
        (".tif.Annotations", "utf-8-sig"),
        (".annotation", "utf-16"),
        (".xml", "utf-8"),
    ],
)
def test_negative_regions_cut_their_own_layer_only(tmp_path, suffix, encoding):
    outer = format_region("Rectangle", (0, 0), (100, 100))
    hole = format_region("Rectangle", (10, 10), (60, 60), is_negative=True)
    island = format_region("Rectangle", (20, 20), (30, 30))
    snapshot = read_layers(tmp_path, {"Nécrose": hole + outer + island, "Tumor": outer}, suffix, encoding)
    assert list_classes_and_areas(snapshot) == [("Nécrose", 7500), ("Nécrose", 100), ("Tumor", 10000)]


def test_a_default_layer_name_is_not_a_class(tmp_path):
    regions = format_region("Polygon", *SQUARE) + format_region("Polygon", *SQUARE, comment="Stroma")
    assert list_classes_and_areas(read_layers(tmp_path, {"Layer 1": regions})) == [
        (None, 100),
        ("Stroma", 100),
    ]


def test_non_xml_content_in_a_halo_file_is_an_error(tmp_path):
    (tmp_path / "a.annotations").write_text(json.dumps({"layers": []}))
    (error,) = read_snapshot(tmp_path).faults
    assert "a.annotations" in error
