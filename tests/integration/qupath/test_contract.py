import uuid

import pytest

from integration.contract import RepositoryContract
from integration.formats.qupath_marks import ID_KEY
from integration.harness import Harness
from integration.qupath import compose
from integration.qupath.create import NewSlide, create_project
from integration.qupath.data_file import ANNOTATION, index_data_file
from integration.qupath.objects import ObjectReader
from integration.qupath.rewrite import DataFileEdit, apply_edit
from integration.qupath.stream.values import JavaString
from tests.integration.qupath.support import edit_entry, get_data_path, open_project


class QuPathHarness(Harness):
    """Simulates a QuPath user with slidegrade's codec. test_saved_by_qupath covers files that QuPath saved."""

    def __init__(self, directory):
        self.project = directory / "project.qpproj"

    def create(self, slides):
        self.ids = {slide.name: entry_id for entry_id, slide in enumerate(slides, 1)}
        create_project(self.project, [NewSlide(slide.write_tiff(self.project.parent)) for slide in slides])

    def connect(self):
        return open_project(self.project)

    def add_outline(self, slide, geometry, class_name):
        self._save(slide, add=[_build_annotation(geometry, class_name, {ID_KEY: str(uuid.uuid4())})])

    def edit_prediction(self, slide, prediction, edit):
        item = self._find_object(slide, prediction)
        metadata = item.metadata | ({"ANNOTATION_DESCRIPTION": edit.description} if edit.description else {})
        edited = _build_annotation(
            edit.geometry or prediction.geometry, edit.class_name or item.class_name, metadata
        )
        edited.extras[0][0] = edit.name and JavaString.encode(edit.name)
        self._save(slide, remove=[item.index], add=[edited])

    def delete_prediction(self, slide, prediction):
        self._save(slide, remove=[self._find_object(slide, prediction).index])

    def set_metadata(self, slide, key, value):
        edit_entry(self.project, self.ids[slide], lambda entry: entry["metadata"].update({key: value}))

    def _index_file(self, slide):
        path = get_data_path(self.project, self.ids[slide])
        return index_data_file(path.read_bytes() if path.exists() else compose.build_empty_data_file(None))

    def _find_object(self, slide, prediction):
        file = self._index_file(slide)
        items = map(ObjectReader(file).read_object, file.objects.find_indices(ANNOTATION))
        return next(item for item in items if item.metadata[ID_KEY] == prediction.id)

    def _save(self, slide, remove=(), add=()):
        data = apply_edit(self._index_file(slide), DataFileEdit(remove, add, len(add))).stream.data
        path = get_data_path(self.project, self.ids[slide])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def _build_annotation(geometry, class_name, metadata):
    return compose.build_annotation(
        geometry, compose.build_path_class(class_name, (1, 2, 3)), metadata, {}, locked=False
    )


class TestQuPath(RepositoryContract):
    @pytest.fixture
    def harness(self, tmp_path):
        return QuPathHarness(tmp_path)
