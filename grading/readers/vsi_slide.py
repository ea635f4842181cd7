"""An Olympus VSI slide, read with slideio."""

import json
import os
import re
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import slideio

from grading.arrays import Pixels
from grading.errors import DamagedRegionError, RefusedError
from grading.readers.colour import estimate_bit_depth, to_rgb
from grading.readers.read_errors import (
    check_size,
    check_smallest_level,
    make_channel_count_error,
    make_series_error,
    make_truncation_error,
)
from grading.readers.tiff import ome
from grading.readers.tiled import TiledSlide
from grading.readers.units import convert_pixel_size
from grading.slide import Slide, Spacing

# Tags in the metadata tree of a VSI file.
_COLLECTION, _IMAGE, _FRAME, _PROPERTIES, _STACK_TYPE = 2000, 2001, 2002, 2005, 2074
_EXTERNAL_FILE, _HAS_EXTERNAL_FILE, _TILE_ORIGIN = 2018, 20005, 2410
_SCAN_TYPES = ("0", "64")  # a default image or an extended-focus stack: the scenes of slideio
_SAMPLE_SIDE_PX = 2048


@dataclass(frozen=True)
class _VsiStack:
    """An image with an ETS file in the data directory. Bio-Formats has one series for each."""

    is_scan: bool
    has_tile_offset: bool


def open_vsi(path: Path, series: int | None) -> Slide:
    """Open the only scan of the VSI file, or the scan with the Bio-Formats index `series`."""
    with ExitStack() as resources:
        try:
            file = resources.enter_context(slideio.open_slide(os.fsencode(path), "VSI"))
            stacks = _list_stacks(json.loads(file.raw_metadata or "{}"))
            scenes = [resources.enter_context(file.get_scene(index)) for index in range(file.num_scenes)]
        except (RuntimeError, ValueError) as error:
            with path.open("rb") as content:
                if content.read(4) == b"II*\0":
                    raise make_truncation_error(path, "slideio cannot parse it") from error
            raise RefusedError(f"{path.name} is not an Olympus VSI file") from error
        scene, spacing = _choose_scene(path, stacks, scenes, series)
        grids = _open_grids(path, scene)
        check_smallest_level(path, *grids[-1].size_px)
        return TiledSlide(grids, spacing, resources.pop_all())


def _choose_scene(
    path: Path, stacks: list[_VsiStack], scenes: list[Any], series: int | None
) -> tuple[Any, Spacing | None]:
    scan_indices = [index for index, stack in enumerate(stacks) if stack.is_scan]
    if not scan_indices:
        raise RefusedError(
            f"{path.name} is an Olympus VSI file without a tiled scan. Convert it to OME-TIFF."
        )
    if len(scenes) != len(scan_indices):  # slideio omits a scan whose ETS file is missing or truncated
        raise make_truncation_error(
            path, f"the directory _{path.stem}_ has {len(scenes)} of its {len(scan_indices)} scans"
        )
    if series is not None and series not in scan_indices:
        raise make_series_error(path, series)
    images = [
        ome.OmeImage(
            name=scene.name,
            size_px=scene.size,
            spacing=convert_pixel_size(*((size, "m") for size in scene.resolution))
            or Spacing.from_objective(scene.magnification),
            plane_count=scene.num_z_slices * scene.num_t_frames,
            pages=(),
        )
        for scene in scenes
    ]
    selected_image = ome.select_image(path, images, None if series is None else scan_indices.index(series))
    index = next(index for index, image in enumerate(images) if image is selected_image)
    if stacks[scan_indices[index]].has_tile_offset:
        raise RefusedError(
            f"{path.name} has a tile origin other than (0, 0), which slideio ignores, so regions would be "
            "misplaced. Convert it to OME-TIFF, or grade it through QuPath or OMERO."
        )
    return scenes[index], selected_image.spacing


def _find_nodes(node: dict[str, Any], *tags: int) -> list[dict[str, Any]]:
    nodes = [node]
    for tag in tags:
        children = (child for node in nodes if isinstance(node.get("value"), list) for child in node["value"])
        nodes = [child for child in children if child["tag"] == tag]
    return nodes


def _list_stacks(metadata: dict[str, Any]) -> list[_VsiStack]:
    stacks = []
    for image in sorted(_find_nodes(metadata, _COLLECTION, _IMAGE), key=lambda node: node["secondTag"]):
        if any(
            node["value"] == "1" for node in _find_nodes(image, _FRAME, _EXTERNAL_FILE, _HAS_EXTERNAL_FILE)
        ):
            origins = _find_nodes(image, _FRAME, _EXTERNAL_FILE, _TILE_ORIGIN)
            stacks.append(
                _VsiStack(
                    all(
                        node["value"] in _SCAN_TYPES for node in _find_nodes(image, _PROPERTIES, _STACK_TYPE)
                    ),
                    any(int(number) for node in origins for number in re.findall(r"\d+", node["value"])[:2]),
                )
            )
    return stacks


def _open_grids(path: Path, scene: Any) -> list["_VsiGrid"]:
    if scene.num_channels != 3:
        raise make_channel_count_error(path, scene.num_channels)
    if (sample_type := scene.get_channel_data_type(0)) not in (np.uint8, np.uint16):
        raise RefusedError(f"{path.name} has samples of type {sample_type}. Save it as uint8 or uint16.")
    lock = threading.Lock()
    grids = [_VsiGrid(path, scene, level, lock) for level in range(scene.num_zoom_levels)]
    if sample_type == np.uint16:
        width, height = (min(side, _SAMPLE_SIDE_PX) for side in grids[-1].size_px)
        bits = estimate_bit_depth([grids[-1].read_samples(0, 0, width, height)])
        for grid in grids:
            grid.bits = bits
    return grids


class _VsiGrid:
    """Implements `tiled.TileGrid` for one level of a scene."""

    reductions: tuple[int, ...] = (1,)
    bits = 8

    def __init__(self, path: Path, scene: Any, level: int, lock: threading.Lock) -> None:
        self._path, self._scene, self._level, self._lock = path, scene, level, lock
        info = scene.get_zoom_level_info(level)
        self.size_px: tuple[int, int] = info.size.width, info.size.height
        self.tile_px: tuple[int, int] = info.tile_size.width, info.tile_size.height
        check_size(path, *self.size_px, 3 * self.tile_px[0] * self.tile_px[1])

    def read_tile(self, column: int, row: int, reduction: int) -> Pixels:
        width, height = self.tile_px
        return to_rgb(self.read_samples(column * width, row * height, width, height), self.bits)

    def read_samples(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        box = x, y, min(width, self.size_px[0] - x), min(height, self.size_px[1] - y)
        try:
            with self._lock:
                samples: np.ndarray = self._scene.read_block_from_level(self._level, box)
        except RuntimeError as error:
            raise DamagedRegionError(
                f"The tile at x={x}, y={y} of level {self._level} of {self._path.name} cannot be decoded"
            ) from error
        return samples.reshape(box[3], box[2], 3)
