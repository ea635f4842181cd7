"""`regions.geojson` of a repository that stores its regions elsewhere. Only unedited predictions are replaced."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grading.files.atomic import write_atomically
from grading.files.ownership import rename_to_unused
from grading.files.permissions import is_read_only
from integration.formats import geojson
from integration.repository import REGIONS_FILE, Prediction


def write_regions(directory: Path, predictions: Sequence[Prediction], model: str, run: str) -> list[Path]:
    """Keep people's features. A file that cannot be updated is renamed, and its new path is returned."""
    path = directory / REGIONS_FILE
    content = _read_user_content(path)
    renamed = [] if content else [rename_to_unused(path, "edited")]
    features, members = content or ([], {})
    features += [geojson.build_prediction_feature(prediction, model, run) for prediction in predictions]
    write_atomically(path, geojson.encode_collection(features, members))
    return renamed


def remove_regions(directory: Path) -> list[Path]:
    """Remove the unedited predictions. Return the file's path if it stays."""
    path = directory / REGIONS_FILE
    content = _read_user_content(path)
    if content == ([], {}):
        path.unlink(missing_ok=True)
        return []
    if content:
        write_atomically(path, geojson.encode_collection(*content))
    return [path]


def _read_user_content(path: Path) -> tuple[list[geojson.Feature], dict[str, Any]] | None:
    """The features and top-level members that people added or edited. None if `path` must not be rewritten."""
    if path.is_symlink() or is_read_only(path):
        return None
    try:
        document = geojson.parse_json(path.read_bytes().strip() or b"[]")
        features = geojson.list_features(document)
        annotations = geojson.read_features(features, REGIONS_FILE)
    except FileNotFoundError:
        return [], {}
    except (OSError, geojson.FormatError):
        return None
    predictions = [feature for feature, annotation in annotations if annotation.is_prediction]
    return geojson.remove_features(features, predictions), geojson.get_foreign_members(document)
