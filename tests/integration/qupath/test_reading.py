"""Compares slidegrade's reading of data files with QuPath's own export and dump of them."""

import json

import numpy as np
import pytest
import shapely
from shapely.geometry import shape

from integration.formats.geojson import read_geojson
from integration.formats.qupath_marks import ID_KEY
from integration.qupath.data_file import KINDS, index_data_file
from integration.qupath.objects import ObjectReader
from tests.integration.qupath.support import (
    FIXTURES,
    VERSIONS,
    copy_project,
    list_objects,
    open_project,
    read_snapshot,
)

EXPORTS = sorted(FIXTURES.glob("v*/expected/*.geojson"))
ELLIPSE_VERTICES = 101  # in an export; nothing else in the fixtures has as many
parametrize_exports = pytest.mark.parametrize(
    "export", EXPORTS, ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)


def read_data_file(export):
    return (export.parents[1] / "project" / "data" / export.name[0] / "data.qpdata").read_bytes()


def get_vertices(geometry):
    return shapely.get_coordinates(shapely.normalize(geometry))


def test_every_version_has_its_exports():
    assert len(EXPORTS) == 7 * len(VERSIONS)


@parametrize_exports
def test_shapes_equal_qupaths_export(export):
    actual = list_objects(read_data_file(export))
    features = json.loads(export.read_bytes())["features"]
    assert len(actual) == len(features)
    for feature in features:
        expected = shape(feature["geometry"])
        match = min(actual, key=lambda item: item[4].hausdorff_distance(expected))
        actual.remove(match)
        _, name, _, _, geometry = match
        assert geometry.is_valid
        if name == "bowtie" or len(get_vertices(expected)) == ELLIPSE_VERTICES:
            assert geometry.area == pytest.approx(expected.area, rel=1e-3)
            assert geometry.symmetric_difference(expected).area < 2e-3 * expected.area
        else:
            np.testing.assert_array_equal(get_vertices(geometry), get_vertices(expected))


@parametrize_exports
def test_objects_equal_qupaths_dump(export):
    file = index_data_file(read_data_file(export))
    reader, table = ObjectReader(file), file.objects
    items = [reader.read_object(index) for index in range(1, len(table.kinds))]
    actual = [
        {
            "type": KINDS[table.kinds[item.index]],
            "id": item.metadata.get(ID_KEY),
            "name": item.name,
            "parent": table.parents[item.index] - 1 if table.parents[item.index] else None,
            "cls": item.class_name,
            "plane": list(reader.read_plane(item)),
            "metadata": {key: value for key, value in item.metadata.items() if key != ID_KEY},
        }
        for item in items
    ]
    dump = json.loads(export.with_suffix(".objects.json").read_bytes())
    assert actual == [
        {key: item.get(key) for key in actual_item} for actual_item, item in zip(actual, dump, strict=True)
    ]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_snapshot_has_nested_annotations_and_no_cells_tiles_or_cores(tmp_path, version):
    repository = open_project(copy_project(tmp_path, version))
    nested = read_snapshot(repository, 2)
    assert [(a.name, a.class_name) for a in nested.annotations] == [
        ("outer", None),
        ("middle", "Tumor"),
        ("inner", "Stroma"),
    ]
    assert len({a.id for a in nested.annotations}) == 3
    assert [len(read_snapshot(repository, entry_id).annotations) for entry_id in (1, 3, 4, 5)] == [
        11,
        1,
        0,
        0,
    ]
    assert read_snapshot(repository, 1).metadata == {"diagnosis": "tumor"}


def test_predictions_exported_from_a_project_are_still_predictions():
    exported = read_geojson((FIXTURES / "saved" / "0.7.0" / "reviewed.geojson").read_bytes(), "")
    assert {a.mark.region: a.edited for a in exported if a.mark} == {"ring": False, "pair": True}
