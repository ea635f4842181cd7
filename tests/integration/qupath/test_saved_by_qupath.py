"""Files that QuPath's core library saved after slidegrade wrote three regions and four tiles.

See fixtures/README.md. They also pin the mark format: a change that fails here would make every stored
prediction look edited.
"""

from collections import Counter

import pytest

from integration.formats.qupath_marks import MARK_KEY
from integration.qupath.data_file import TILE, index_data_file
from integration.qupath.rewrite import apply_edit
from integration.qupath.stored_annotations import QuPathAnnotations
from integration.repository import Change
from tests.integration.qupath.support import FIXTURES, SHAPES, list_objects

pytestmark = pytest.mark.parametrize("version", ["0.3.2", "0.4.4", "0.5.1", "0.7.0"])


def load_fixture(version, name):
    return QuPathAnnotations(index_data_file((FIXTURES / "saved" / version / f"{name}.qpdata").read_bytes()))


def get_edited_flags(stored):
    return {a.mark.region: a.edited for a in stored.annotations.values() if a.mark}


def remove_result(stored):
    all_ids = tuple(annotation.id for annotation in stored.annotations.values())
    return QuPathAnnotations(apply_edit(stored.file, stored.build_edit(Change("m", None, remove=all_ids))))


def test_saving_unlocking_measuring_and_resolving_are_not_edits(version):
    stored = load_fixture(version, "resolved")
    assert get_edited_flags(stored) == dict.fromkeys(SHAPES, False) and stored.has_records


def test_user_objects_under_a_prediction_survive_its_removal(version):
    stored = load_fixture(version, "resolved")
    ring = next(index for index, a in stored.annotations.items() if a.mark and a.mark.region == "ring")
    assert Counter(stored.file.objects.parents)[ring] >= 2
    user_objects = [item for item in list_objects(stored.file.stream.data) if MARK_KEY not in item[3]]
    after = remove_result(stored)
    assert list_objects(after.file.stream.data) == user_objects and len(user_objects) == 13
    # The user drew one in the predicted class, whose PathClass is a reference into the removed prediction.
    assert [a.class_name for a in after.annotations.values()].count("Necrosis (predicted)") == 1
    assert not after.has_records


def test_a_moved_region_a_duplicate_and_a_classified_tile_are_the_users(version):
    stored = load_fixture(version, "reviewed")
    assert get_edited_flags(stored) == {"ring": False, "pair": True}
    after = remove_result(stored)
    assert get_edited_flags(after) == {"pair": True}
    assert sum(a.geometry.equals(SHAPES["square"]) for a in after.annotations.values()) == 1
    objects = list_objects(after.file.stream.data)
    assert [item[2] for item in objects if item[0] == TILE and MARK_KEY in item[3]] == ["Tumor"]


def test_record_survives_deleting_all_objects(version):
    stored = load_fixture(version, "all-deleted")
    assert stored.has_records and len(stored.file.objects.kinds) == 1


def test_regions_imported_from_geojson_are_predictions(version):
    stored = load_fixture(version, "imported")
    assert [a.is_prediction for a in stored.annotations.values()] == [True] * 3
    renamed = stored.file.stream.data.replace(b"Necrosis (predicted)", b"Necrosis (confirmed)")
    assert [a.edited for a in QuPathAnnotations(index_data_file(renamed)).annotations.values()] == [True] * 3
