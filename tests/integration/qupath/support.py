"""Helpers that copy projects saved by QuPath, and write results into them."""

import json
import shutil
from pathlib import Path

import shapely

from integration.access import Access
from integration.contract import build_sample_change
from integration.qupath.builders import BIO_FORMATS
from integration.qupath.data_file import index_data_file
from integration.qupath.objects import ObjectReader
from integration.repository import Change, Prediction, TileMeasurement
from integration.targets import connect

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = ["v0.3.2", "v0.5.1", "v0.6.0", "v0.7.0"]
SLIDE_NAME = "synthetic é 1.png"

SHAPES = {
    "ring": shapely.box(50, 50, 1500, 1400) - shapely.box(1300, 1200, 1400, 1300),
    "pair": shapely.box(1600, 100, 1700, 200) | shapely.box(1700, 200, 1800, 300),
    "square": shapely.box(1600, 600, 1900, 900),
}


def copy_project(directory, version="v0.7.0"):
    shutil.copytree(FIXTURES / version / "project", directory / "project")
    (directory / "slides").mkdir()
    shutil.copy(FIXTURES / "slide.png", directory / "slides" / SLIDE_NAME)
    return directory / "project" / "project.qpproj"


def open_project(project, **access):
    return connect(str(project), Access(**access))


def get_data_path(project, entry_id):
    return project.parent / "data" / str(entry_id) / "data.qpdata"


def read_tree(directory):
    return {
        path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")
    }


def edit_entry(project, entry_id, change):
    document = json.loads(project.read_bytes())
    change(next(entry for entry in document["images"] if entry["entryID"] == entry_id))
    project.write_bytes(json.dumps(document, indent=2).encode())


def build_record(model="m", run="r1"):
    return build_sample_change(model).record.model_copy(update={"run": run, "regions": SHAPES})


def generate_four_tiles():
    return (TileMeasurement((x, 60, 20, 20), {"Probability": x / 1000}) for x in (60, 80, 100, 120))


def list_predictions(snapshot, model="m"):
    return [a for a in snapshot.annotations if a.is_prediction and a.mark.model == model]


def write_result(repository, entry_id, model="m", run="r1", tiles=None):
    """Replace the result of `model` in the entry with the regions in SHAPES."""
    add = tuple(
        Prediction(name, shape, "Necrosis (predicted)", (20, 30, 40), {"Area µm²": shape.area})
        for name, shape in SHAPES.items()
    )

    def decide(snapshot):
        old_ids = tuple(a.id for a in list_predictions(snapshot, model))
        metadata = {f"slidegrade.{model}.label": "necrosis", f"slidegrade.{model}.checksum": "0123"}
        return Change(
            model, build_record(model, run), add, old_ids, metadata, f"slidegrade {model} necrosis", (), tiles
        )

    repository.update(repository.entry(str(entry_id)), decide)


def clean_result(repository, entry_id, model="m"):
    def decide(snapshot):
        return Change(model, None, remove=tuple(a.id for a in list_predictions(snapshot, model)))

    repository.update(repository.entry(str(entry_id)), decide)


def read_snapshot(repository, entry_id):
    return repository.read(repository.entry(str(entry_id)))


def list_objects(data):
    """Return (kind, name, class, metadata, shape) of every object except the root, in file order."""
    file = index_data_file(data)
    reader = ObjectReader(file)
    items = map(reader.read_object, range(1, len(file.objects.kinds)))
    return [
        (
            file.objects.kinds[item.index],
            item.name,
            item.class_name,
            item.metadata,
            reader.read_geometry(item),
        )
        for item in items
    ]


def build_bio_formats_builder(path, size_px, *arguments, **metadata):
    """Return a Bio-Formats `serverBuilder` for an RGB image at 0.5 µm per pixel."""
    stored = json.loads((FIXTURES / "v0.7.0" / "project" / "project.qpproj").read_bytes())
    size = dict(zip(("width", "height"), size_px, strict=True))
    metadata = stored["images"][0]["serverBuilder"]["metadata"] | size | metadata
    return {
        "builderType": "uri",
        "providerClassName": BIO_FORMATS,
        "uri": path.as_uri(),
        "args": list(arguments),
        "metadata": metadata | {"levels": [{"downsample": 1.0, **size}]},
    }


def use_builder(project, builder, entry_id=1):
    edit_entry(project, entry_id, lambda entry: entry.update(serverBuilder=builder))


def read_whole_slide(project, entry_id, **access):
    """Return all full-resolution pixels of the entry, and its spacing."""
    with (
        open_project(project, **access) as repository,
        repository.open(repository.entry(str(entry_id))) as slide,
    ):
        return slide.read(0, 0, 0, slide.width_px, slide.height_px), slide.spacing


def get_fingerprint(project, entry_id=1, **access):
    repository = open_project(project, **access)
    return repository.fingerprint(repository.entry(str(entry_id)))


def diagnose_project(project, **access):
    with open_project(project, **access) as repository:
        return list(repository.diagnose(list(repository.entries())))
