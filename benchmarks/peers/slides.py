"""Builds the benchmark's slides: fields of real tissue at 1 µm/px, enlarged and stored as Aperio stores them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import shapely
import tifffile

FIELD_PX = 1024
_BACKGROUND_VALUE = 244


@dataclass(frozen=True)
class SlideKind:
    row_count: int  # rows of fields; a field is 16 tiles
    column_count: int
    power: int
    is_jpeg2000: bool = False


SLIDES = {
    "biopsy-40x-jpeg": SlideKind(2, 8, 40),
    "biopsy-20x-jpeg": SlideKind(2, 8, 20),
    "biopsy-40x-jp2k": SlideKind(2, 8, 40, is_jpeg2000=True),
    "biopsy-20x-jp2k": SlideKind(2, 8, 20, is_jpeg2000=True),
    "biopsy-10x-jpeg": SlideKind(2, 8, 10),  # where WSInfer and slidegrade see the same pixels
    "resection-40x-jpeg": SlideKind(9, 16, 40),
    "resection-20x-jpeg": SlideKind(9, 16, 20),
}


def read_fields(slides: Sequence[Path]) -> list[np.ndarray]:
    """Return the pixels of each square field outlined in the GeoJSON files of `slides`."""
    fields = []
    for path in slides:
        pixels = tifffile.imread(path)
        for feature in json.loads(path.with_suffix(".geojson").read_bytes())["features"]:
            x, y = map(int, shapely.geometry.shape(feature["geometry"]).bounds[:2])
            fields.append(pixels[y : y + FIELD_PX, x : x + FIELD_PX])
    return fields


def write_slide(path: Path, kind: SlideKind, fields: Sequence[np.ndarray]) -> None:
    """Write a mosaic of `fields`, repeated with rotation as needed, inside a background margin of one field."""
    mosaic = np.full(
        ((kind.row_count + 2) * FIELD_PX, (kind.column_count + 2) * FIELD_PX, 3), _BACKGROUND_VALUE, np.uint8
    )
    for index, (row, column) in enumerate(np.ndindex(kind.row_count, kind.column_count)):
        y, x = (row + 1) * FIELD_PX, (column + 1) * FIELD_PX
        mosaic[y : y + FIELD_PX, x : x + FIELD_PX] = np.rot90(
            fields[index % len(fields)], index // len(fields)
        )
    zoom, tile_px = kind.power // 10, 256 if kind.is_jpeg2000 else 240
    compression_options = (
        {"compression": 33005, "compressionargs": {"level": 42, "reversible": False, "codecformat": "J2K"}}
        if kind.is_jpeg2000
        else {"compression": "jpeg", "compressionargs": {"level": 80}}
    )
    height, width = (zoom * size for size in mosaic.shape[:2])
    description = (
        f"Aperio Image Library v12.0.0\n{width}x{height} ({tile_px}x{tile_px})"
        f"|AppMag = {kind.power}|MPP = {1 / zoom}"
    )
    base_options = {"photometric": "rgb", "metadata": None, "description": description}
    with tifffile.TiffWriter(temporary_path := path.with_suffix(".part")) as writer:
        tiled_options = {"tile": (tile_px, tile_px), **base_options, **compression_options}
        writer.write(
            _generate_upscaled_tiles(mosaic, zoom, tile_px),
            shape=(height, width, 3),
            dtype=np.uint8,
            **tiled_options,
        )
        writer.write(_downscale(mosaic, 16), **base_options)  # the thumbnail
        for downsample in (4, 16, 32):
            writer.write(_downscale(mosaic, downsample // zoom), **tiled_options)
    temporary_path.rename(path)


def _generate_upscaled_tiles(mosaic: np.ndarray, zoom: int, tile_px: int) -> Iterator[np.ndarray]:
    step = tile_px // zoom
    for y in range(0, len(mosaic), step):
        top = max(0, y - 2)
        band = cv2.resize(mosaic[top : y + step + 2], None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        band = band[(y - top) * zoom :][:tile_px]
        yield from (band[:, x : x + tile_px] for x in range(0, band.shape[1], tile_px))


def _downscale(mosaic: np.ndarray, factor: int) -> np.ndarray:
    return cv2.resize(mosaic, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
