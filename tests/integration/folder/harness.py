"""Test harness for the directory repository. It edits GeoJSON files and `slides.csv` as a user would."""

import csv
import json

from shapely.geometry import mapping

from integration.access import Access
from integration.harness import Harness
from integration.targets import connect


def build_feature(geometry, class_name=None, **properties):
    if class_name:
        properties["classification"] = {"name": class_name}
    return {"type": "Feature", "geometry": mapping(geometry), "properties": properties}


def write_features(path, features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def read_features(path):
    return json.loads(path.read_bytes())["features"] if path.exists() else []


def read_tree(directory):
    """Return the content of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class DirectoryHarness(Harness):
    def __init__(self, directory, out=None):
        self.directory, self.out, self.rows = directory, out, {}

    def create(self, slides):
        self.directory.mkdir(exist_ok=True)
        for slide in slides:
            slide.write_tiff(self.directory)

    def connect(self):
        return connect(str(self.directory), Access(out=self.out))

    def regions_file(self, slide, model="model"):
        repository = self.connect()
        return repository.get_result_directory(repository.entry(f"{slide}.tif"), model) / "regions.geojson"

    def add_outline(self, slide, geometry, class_name):
        path = self.directory / f"{slide}.geojson"
        write_features(path, [*read_features(path), build_feature(geometry, class_name)])

    def edit_prediction(self, slide, prediction, edit):
        def change(features, matching_feature):
            if edit.geometry:
                matching_feature["geometry"] = mapping(edit.geometry)
            if edit.class_name:
                matching_feature["properties"]["classification"] = {"name": edit.class_name}
            if edit.name:
                matching_feature["properties"]["name"] = edit.name
            if edit.description:
                matching_feature["properties"]["metadata"]["ANNOTATION_DESCRIPTION"] = edit.description

        self._edit_feature(slide, prediction, change)

    def delete_prediction(self, slide, prediction):
        self._edit_feature(slide, prediction, list.remove)

    def set_metadata(self, slide, key, value):
        self.rows.setdefault(slide, {"slide": slide})[key] = value
        with (self.directory / "slides.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list({key: None for row in self.rows.values() for key in row}))
            writer.writeheader()
            writer.writerows(self.rows.values())

    def _edit_feature(self, slide, prediction, change):
        path = self.regions_file(slide, prediction.mark.model)
        document = json.loads(path.read_bytes())
        features = document["features"]
        change(features, next(f for f in features if str(prediction.mark) in json.dumps(f)))
        self._save(path, document)

    def _save(self, path, document):
        path.write_text(json.dumps(document, indent=2))


class ExportingHarness(DirectoryHarness):
    """Saves as QuPath's export does: only the features, without the collection's other members."""

    def _save(self, path, document):
        write_features(path, document["features"])
