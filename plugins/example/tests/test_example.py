import contextlib
import sqlite3

import numpy as np
import pytest
from slidegrade_example.catalogue import SCHEMA
from slidegrade_example.raw_slide import write_raw_slide

from grading.errors import FailedError, RefusedError, UsageError
from integration.access import Access
from integration.contract import RepositoryContract
from integration.harness import Harness
from integration.targets import connect


class CatalogueHarness(Harness):
    def __init__(self, folder):
        self.path = folder / "lab.catalogue"

    def create(self, slides):
        with contextlib.closing(sqlite3.connect(self.path)) as database:
            database.executescript(SCHEMA)
        for slide in slides:
            write_raw_slide(self.path.with_name(f"{slide.name}.rawslide"), slide.pixels, slide.spacing_um)
            self.run("INSERT INTO slides VALUES (?)", f"{slide.name}.rawslide")

    def connect(self):
        return connect(str(self.path), Access())

    def add_outline(self, slide, geometry, class_name):
        values = f"{slide}.rawslide", geometry.wkt, class_name
        self.run("INSERT INTO shapes (slide, wkt, class_name) VALUES (?, ?, ?)", *values)

    def edit_prediction(self, slide, prediction, edit):
        self.run(
            "UPDATE shapes SET wkt = ?, class_name = ?, name = ?, description = ? WHERE id = ?",
            (edit.geometry or prediction.geometry).wkt,
            edit.class_name or prediction.class_name,
            edit.name,
            edit.description,
            prediction.id,
        )

    def delete_prediction(self, slide, prediction):
        self.run("DELETE FROM shapes WHERE id = ?", prediction.id)

    def set_metadata(self, slide, key, value):
        self.run("REPLACE INTO facts VALUES (?, 'metadata', ?, ?)", f"{slide}.rawslide", key, value)

    def run(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.path)) as database, database:
            database.execute(statement, values)


class TestCatalogue(RepositoryContract):
    @pytest.fixture
    def harness(self, tmp_path):
        return CatalogueHarness(tmp_path)


def test_a_missing_catalogue_is_a_wrong_call(tmp_path):
    with pytest.raises(UsageError):
        connect(str(tmp_path / "missing.catalogue"), Access())
    assert not list(tmp_path.iterdir())


def test_folders_gain_the_format_too(tmp_path):
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    for name in ("cut", "whole"):
        write_raw_slide(tmp_path / f"{name}.rawslide", pixels, 0.5)
    (tmp_path / "cut.rawslide").write_bytes((tmp_path / "whole.rawslide").read_bytes()[:-1])
    (tmp_path / "other.rawslide").write_text("some other format")
    folder = connect(str(tmp_path), Access())
    cut, other, whole = folder.entries()
    with folder.open(whole) as slide:
        assert np.array_equal(slide.read(0, 1, 2, 3, 2), pixels[2:, 1:4])
    with pytest.raises(FailedError, match="cut short"):
        folder.open(cut)
    with pytest.raises(RefusedError):
        folder.open(other)
