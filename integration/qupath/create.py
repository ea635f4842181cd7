"""Creates a QuPath project from slide files, without QuPath or Java."""

import colorsys
import time
import uuid
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shapely.geometry.base import BaseGeometry

from grading.errors import UsageError
from grading.files.atomic import write_atomically
from grading.readers import open_slide
from grading.slide import Slide
from integration.formats.qupath_marks import ID_KEY
from integration.qupath import builders, compose, sidecar_files
from integration.qupath.data_file import index_data_file
from integration.qupath.entry_directory import EntryDirectory
from integration.qupath.json_text import format_gson
from integration.qupath.objects import snap_to_grid
from integration.qupath.rewrite import DataFileEdit, apply_edit

_PROJECT_VERSION = "0.6.0"  # the first version with tags; older versions can still open the project
_CHANNELS = {"Red": (255, 0, 0), "Green": (0, 255, 0), "Blue": (0, 0, 255)}
_TILE_PX = 256


@dataclass(frozen=True)
class NewSlide:
    """A slide to add to a project with `create_project`.

    Attributes:
        path: The slide file. The project refers to it by absolute path; it is not copied.
        annotations: Pairs of a class name (None for unclassified) and a shapely geometry in full-resolution
            pixels. A colon denotes a derived class, as in "Tumor: Positive".
        metadata: The entry's metadata, such as `{"patient": "P1"}`.
        tags: The entry's tags. QuPath shows them from version 0.6.

    Example:
        >>> from shapely import box
        >>> slide = NewSlide(Path("scans/a.svs"), annotations=[("Tumor", box(0, 0, 5000, 4000))], tags=["train"])
    """

    path: Path
    annotations: Sequence[tuple[str | None, BaseGeometry]] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    tags: Sequence[str] = ()


def create_project(path: Path, slides: Iterable[NewSlide]) -> Path:
    """Create a QuPath project with one entry for each of `slides`.

    Args:
        path: The new `.qpproj` file. Its directory is created if necessary.
        slides: The slides to add. Their entries get the ids 1, 2, ... in this order.

    Returns:
        `path`, which is a valid target for `slidegrade.grade` and the other commands.

    Raises:
        UsageError: `path` exists, or its directory holds the entry data of another project.
        SlidegradeError: A slide cannot be opened. Nothing is written in that case.

    Example:
        >>> slides = [NewSlide(path, metadata={"site": "A"}) for path in sorted(Path("scans").glob("*.svs"))]
        >>> project = create_project(Path("cohort/project.qpproj"), slides)
    """
    if path.exists() or any((path.parent / "data").glob("[0-9]*")):
        raise UsageError(f"{path.parent} already holds a QuPath project")
    slides = list(slides)
    entries = [_build_entry(entry_id, slide) for entry_id, slide in enumerate(slides, 1)]
    path.parent.mkdir(parents=True, exist_ok=True)
    for slide, entry in zip(slides, entries, strict=True):
        if slide.annotations:
            _write_entry_data(
                EntryDirectory(path.parent, str(entry["entryID"])), entry["serverBuilder"], slide
            )
    if colours := {name: _derive_colour(name) for slide in slides for name, _ in slide.annotations if name}:
        classes_path = path.parent / sidecar_files.CLASSES_FILE
        classes_path.parent.mkdir(exist_ok=True)
        write_atomically(
            classes_path, format_gson({"pathClasses": sidecar_files.build_class_list(colours)}).encode()
        )
    timestamp_ms = time.time_ns() // 10**6
    project = {
        "version": _PROJECT_VERSION,
        "createTimestamp": timestamp_ms,
        "modifyTimestamp": timestamp_ms,
        "uri": path.resolve().as_uri(),
        "lastID": len(entries),
        "images": entries,
    }
    write_atomically(path, format_gson(project).encode())
    return path


def _build_entry(entry_id: int, new_slide: NewSlide) -> dict[str, object]:
    from openslide import OpenSlide

    name = new_slide.path.name
    with open_slide(new_slide.path) as slide:
        metadata = _build_image_metadata(name, slide)
    uses_openslide = OpenSlide.detect_format(new_slide.path) is not None
    return {
        "serverBuilder": {
            "builderType": "uri",
            "providerClassName": builders.OPENSLIDE if uses_openslide else builders.BIO_FORMATS,
            "uri": new_slide.path.resolve().as_uri(),
            "args": [],
            "metadata": metadata,
        },
        "entryID": entry_id,
        "randomizedName": str(uuid.uuid4()),
        "imageName": name,
        "metadata": dict(new_slide.metadata),
        "tags": list(new_slide.tags),
    }


def _build_image_metadata(name: str, slide: Slide) -> dict[str, object]:
    spacing = slide.spacing
    sizes, unit = (
        ((spacing.x_um, spacing.y_um), "µm") if spacing and not spacing.nominal else ((1.0, 1.0), "px")
    )
    return {
        "name": name,
        "width": slide.width_px,
        "height": slide.height_px,
        "sizeZ": 1,
        "sizeT": 1,
        "channelType": "DEFAULT",
        "isRGB": True,
        "pixelType": "UINT8",
        "levels": [
            {"downsample": level.downsample_x, "width": level.width_px, "height": level.height_px}
            for level in slide.levels
        ],
        "channels": [
            {"name": name, "color": compose.pack_argb(colour)} for name, colour in _CHANNELS.items()
        ],
        "pixelCalibration": {
            "pixelWidth": {"value": sizes[0], "unit": unit},
            "pixelHeight": {"value": sizes[1], "unit": unit},
            "zSpacing": {"value": 1.0, "unit": "z-slice"},
            "timeUnit": "SECONDS",
            "timepoints": [],
        },
        "preferredTileWidth": _TILE_PX,
        "preferredTileHeight": _TILE_PX,
    }


def _write_entry_data(directory: EntryDirectory, server_builder: object, slide: NewSlide) -> None:
    objects = [
        compose.build_annotation(
            snap_to_grid(geometry),
            compose.build_path_class(class_name, _derive_colour(class_name or "")),
            {ID_KEY: str(uuid.uuid4())},
            {},
            locked=False,
        )
        for class_name, geometry in slide.annotations
    ]
    empty_file = index_data_file(compose.build_empty_data_file(server_builder))
    file = apply_edit(empty_file, DataFileEdit(add=objects, add_count=len(objects)))
    directory.path.mkdir(parents=True)
    write_atomically(directory.data, file.stream.data)
    write_atomically(
        directory.path / sidecar_files.SUMMARY_FILE, sidecar_files.build_empty_summary(server_builder)
    )
    sidecar_files.refresh_summary(
        directory.path, file, (compose.format_class_name(name) for name, _ in slide.annotations)
    )


def _derive_colour(class_name: str) -> tuple[int, int, int]:
    hue = zlib.crc32(class_name.encode(errors="replace")) / 2**32
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.9, 0.75))
    return red, green, blue
