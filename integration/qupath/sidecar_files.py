"""Updates `classes.json` and `summary.json`. QuPath needs neither, so a damaged or read-only one is skipped."""

import json
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from grading.files.permissions import is_read_only
from integration.qupath import compose
from integration.qupath.concurrent_files import get_file_signature, read_limited, replace_if_unchanged
from integration.qupath.data_file import ANNOTATION, CELL, DETECTION, TILE, DataFile
from integration.qupath.json_text import format_gson
from integration.qupath.limits import MAX_PROJECT_BYTES

CLASSES_FILE = Path("classifiers", "classes.json")
SUMMARY_FILE = "summary.json"

# QuPath drops this key when it next saves the list. The class then counts as the user's.
_ADDED_MARKER = {"addedBy": "slidegrade"}
_TIMESTAMP = rb'"timestamp": ?\d+'
_UNCLASSIFIED = "Unclassified"

_log = logging.getLogger(__name__)


def add_classes(project_directory: Path, colours: Mapping[str, tuple[int, int, int]]) -> None:
    """Add the missing classes in `colours`. The file is never created: that would hide QuPath's default classes."""

    def add_missing_classes(document: Any) -> None:
        existing_names = {path_class.get("name") for path_class in document["pathClasses"]}
        document["pathClasses"] += [
            path_class | _ADDED_MARKER
            for path_class in build_class_list(colours)
            if path_class["name"] not in existing_names
        ]

    _update_json_file(project_directory / CLASSES_FILE, add_missing_classes, depth=0)


def remove_added_classes(project_directory: Path) -> None:
    """Remove the classes that `add_classes` added, unless QuPath has saved the list since."""

    def drop_added_classes(document: Any) -> None:
        document["pathClasses"] = [
            c for c in document["pathClasses"] if not _ADDED_MARKER.items() <= c.items()
        ]

    _update_json_file(project_directory / CLASSES_FILE, drop_added_classes, depth=0)


def build_class_list(colours: Mapping[str, tuple[int, int, int]]) -> list[dict[str, object]]:
    """Return the `pathClasses` items for `colours`, which maps class names to RGB."""
    normalised = {compose.format_class_name(name): colour for name, colour in colours.items()}
    return [{"name": name, "color": compose.pack_argb(colour)} for name, colour in normalised.items() if name]


def build_empty_summary(server_builder: Any) -> bytes:
    """Return the `summary.json` of an image without objects."""
    metadata = server_builder.get("metadata") if isinstance(server_builder, dict) else None
    size = {
        key: metadata[key] for key in ("width", "height") if isinstance(metadata, dict) and key in metadata
    }
    summary = {
        "timestamp": time.time_ns() // 10**6,
        "imageType": compose.IMAGE_TYPE,
        "server": size | {"sizeC": 3, "sizeZ": 1, "sizeT": 1},
        "hierarchy": {
            "nObjects": 1,
            "objectTypeCounts": {"Root objects": 1},
            "annotationClassificationCounts": {},
            "detectionClassificationCounts": {},
        },
    }
    return format_gson(summary, depth=None).encode()


def is_empty_summary(content: bytes, server_builder: Any) -> bool:
    """Return whether `content` equals the result of `build_empty_summary`, apart from the timestamp."""
    return re.sub(_TIMESTAMP, b"", content) == re.sub(_TIMESTAMP, b"", build_empty_summary(server_builder))


def refresh_summary(entry_directory: Path, file: DataFile, annotation_classes: Iterable[str | None]) -> None:
    """Update the annotation and tile counts. The timestamp remains that of QuPath's last save."""
    kinds = file.objects.kinds

    def update_counts(summary: Any) -> None:
        counts = summary["hierarchy"]
        counts["nObjects"] = len(kinds)
        _set_counts(
            counts["objectTypeCounts"], {"Annotations": kinds.count(ANNOTATION), "Tiles": kinds.count(TILE)}
        )
        class_counts = counts["annotationClassificationCounts"]
        _set_counts(
            class_counts,
            dict.fromkeys(class_counts, 0) | Counter(c or _UNCLASSIFIED for c in annotation_classes),
        )
        class_counts = counts["detectionClassificationCounts"]
        classified_count = sum(count for name, count in class_counts.items() if name != _UNCLASSIFIED)
        _set_counts(
            class_counts, {_UNCLASSIFIED: sum(map(kinds.count, (TILE, CELL, DETECTION))) - classified_count}
        )

    _update_json_file(entry_directory / SUMMARY_FILE, update_counts, depth=None)


def _set_counts(counts: dict[str, int], new_counts: Mapping[str, int]) -> None:
    """Apply `new_counts`, dropping zeros. Key order is preserved, so that undoing a change restores the text."""
    for name, count in new_counts.items():
        if count > 0:
            counts[name] = count
        else:
            counts.pop(name, None)


def _update_json_file(path: Path, change: Callable[[Any], None], *, depth: int | None) -> None:
    if (signature := get_file_signature(path)) is None or is_read_only(path):
        return
    try:
        document = json.loads(read_limited(path, MAX_PROJECT_BYTES))
        before = format_gson(document, depth=depth)
        change(document)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        _log.warning("%s is damaged and was not updated: %r", path, error)
        return
    if (after := format_gson(document, depth=depth)) != before:
        replace_if_unchanged(path, after.encode(), lambda: get_file_signature(path) == signature)
