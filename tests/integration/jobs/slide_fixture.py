"""A repository with one slide, a model, and a harness that acts as a reviewer."""

import pytest
import shapely

from grading.inference.prediction import Model
from integration.harness import SampleSlide
from integration.jobs.export import build_tables
from integration.jobs.inference import run_inference
from integration.jobs.result_removal import clean_entry
from integration.jobs.slide_job import GradingOptions, grade_entry
from tests.bundles import TILE_PX, draw_mosaic, write_bundle
from tests.integration.folder.harness import DirectoryHarness
from tests.integration.qupath.test_contract import QuPathHarness

# 30 tiles of tissue, 27 of them tumour, with necrosis of 4, 3 and 2 tiles.
LAYOUT = """
    ........
    .NNTTTN.
    .NNTTTN.
    .TTTTTN.
    .TTTTTT.
    .NNTSSS.
    ........
"""
SLIDE = "sample"


def _create_qupath_harness(request, directory):
    directory.mkdir()
    return QuPathHarness(directory)


def _create_omero_harness(request, directory):
    account = request.getfixturevalue("owner")
    from tests.integration.omero.harness import OmeroHarness

    return OmeroHarness(account)


HARNESSES = [
    pytest.param(lambda request, directory: DirectoryHarness(directory), id="folder"),
    pytest.param(_create_qupath_harness, id="qupath"),
    pytest.param(_create_omero_harness, id="omero", marks=pytest.mark.omero),
]


def build_tile_box(left, top, right, bottom):
    return shapely.box(left * TILE_PX, top * TILE_PX, right * TILE_PX, bottom * TILE_PX)


LARGE, MIDDLE, SMALL = build_tile_box(1, 1, 3, 3), build_tile_box(6, 1, 7, 4), build_tile_box(1, 5, 3, 6)


def approx_fraction(count):
    return pytest.approx(count / 30, abs=1e-6)


def export_tables(any_slide):
    with any_slide.harness.connect() as repository:
        return build_tables([(repository, entry) for entry in repository.entries()], None)


class SlideFixture:
    def __init__(self, harness, directory):
        self.harness, self.directory, self.inference_count = harness, directory, 0
        harness.create([SampleSlide(SLIDE, draw_mosaic(LAYOUT), 1.0)])
        self.use_model()

    def use_model(self, name="test", **fields):
        self.model = Model(write_bundle(self.directory / "models" / name, name, **fields))

    def grade(self, **options):
        def count_inference(*arguments):
            self.inference_count += 1
            return run_inference(*arguments)

        with self.harness.connect() as repository:
            (entry,) = repository.entries()
            return grade_entry(
                repository, entry, self.model, GradingOptions(**options), infer=count_inference
            )

    def clean(self, model="test"):
        with self.harness.connect() as repository:
            return clean_entry(repository, next(repository.entries()), model)

    def read(self):
        with self.harness.connect() as repository:
            return repository.read(next(repository.entries()))

    def get_predictions(self):
        return [annotation for annotation in self.read().annotations if annotation.is_prediction]

    def get_predicted_tile_counts(self):
        return sorted(
            round(annotation.geometry.area / TILE_PX**2, 2) for annotation in self.get_predictions()
        )

    def find_prediction(self, shape):
        (annotation,) = [
            annotation for annotation in self.get_predictions() if annotation.geometry.equals(shape)
        ]
        return annotation

    def delete(self, shape):
        self.harness.delete_prediction(SLIDE, self.find_prediction(shape))

    def edit(self, shape, edit):
        self.harness.edit_prediction(SLIDE, self.find_prediction(shape), edit)

    def draw(self, shape, class_name):
        self.harness.add_outline(SLIDE, shape, class_name)

    def set(self, **metadata):
        for key, value in metadata.items():
            self.harness.set_metadata(SLIDE, key, value)
