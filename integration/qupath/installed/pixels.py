"""Reads an entry's pixels through QuPath."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from grading.arrays import Pixels
from grading.errors import FailedError, RefusedError
from grading.readers import photographs, read_errors
from grading.readers.colour import to_rgb
from grading.readers.tiled import TiledSlide
from grading.slide import Slide
from integration.qupath import builders
from integration.qupath.installed.pipe import Fields
from integration.qupath.installed.process import (
    OPEN_TIMEOUT_S,
    READ_TIMEOUT_S,
    InstalledQuPath,
    QuPathError,
    WorkerProcess,
)


def open_in_qupath(qupath: InstalledQuPath, image: builders.Image, find_file: Callable[[str], Path]) -> Slide:
    """Open `image` through `qupath`. `find_file` maps a stored URI to its path. Raises QuPathError."""
    path = find_file(image.uris[0])
    # The stored metadata may rule the image out before Java is started.
    _require_brightfield(path, image.source.get("metadata"))
    source = builders.replace_uris(image.source, find_file)
    process = qupath.get_process()
    if source["builderType"] != "uri":
        for file in {repr(file): file for file in builders.find_file_builders(source)}.values():
            with _open_server(process, file) as (_, metadata):
                builders.parse_step(file).require_size(metadata["width"], metadata["height"])
    with ExitStack() as resources:
        handle, metadata = resources.enter_context(_open_server(process, source))
        _require_brightfield(path, metadata)
        tile_px = metadata["preferredTileWidth"], metadata["preferredTileHeight"]
        grids = [
            _QuPathTileGrid(
                process, handle, level_index, (level["width"], level["height"]), tile_px, path.name
            )
            for level_index, level in enumerate(metadata["levels"])
        ]
        read_errors.check_size(path, *grids[0].size_px, segment_bytes=4 * tile_px[0] * tile_px[1])
        read_errors.check_smallest_level(path, *grids[-1].size_px)
        spacing = builders.parse_step(source | {"metadata": metadata}).resolve_spacing(None)
        # An empty tile is unscanned glass here, and each lookup in a larger level would be a call to Java.
        return image.apply_steps(TiledSlide(grids, spacing, resources.pop_all(), fill_missing_tiles=False))


@contextlib.contextmanager
def _open_server(process: WorkerProcess, builder: Fields) -> Iterator[tuple[int, Fields]]:
    # With the stored metadata, QuPath would report the stored size even for another file of that name.
    builder_without_metadata = {key: value for key, value in builder.items() if key != "metadata"}
    server, _ = process.call("open", OPEN_TIMEOUT_S, builder=builder_without_metadata)
    try:
        yield server["handle"], server["metadata"]
    finally:
        with contextlib.suppress(FailedError):  # a terminated process has no open servers
            process.call("close", READ_TIMEOUT_S, handle=server["handle"])


def _require_brightfield(path: Path, metadata: Any) -> None:
    if not metadata or "isRGB" not in metadata:
        return
    if not metadata["isRGB"]:
        if (channel_count := len(metadata.get("channels") or ())) != 3:
            raise read_errors.make_channel_count_error(path, channel_count)
        raise RefusedError(
            f"QuPath shows {path.name} as 3 channels of {metadata.get('pixelType')}, not as RGB. "
            "If it is a brightfield scan, convert it to an RGB OME-TIFF."
        )
    if (plane_count := metadata.get("sizeZ", 1) * metadata.get("sizeT", 1)) > 1:
        raise read_errors.make_plane_count_error(path, plane_count)
    if photographs.is_photograph(name := str(metadata.get("name")), (1, 1), None):
        raise RefusedError(f"'{name}' is a label or overview photograph, not a scan")


@dataclass
class _QuPathTileGrid:
    """The tiles of one level, which QuPath returns without resampling."""

    process: WorkerProcess
    handle: int
    level: int
    size_px: tuple[int, int]
    tile_px: tuple[int, int]
    name: str
    reductions: tuple[int, ...] = (1,)

    def read_tile(self, column: int, row: int, shrink: int) -> Pixels | None:
        x, y = column * self.tile_px[0], row * self.tile_px[1]
        width, height = min(self.tile_px[0], self.size_px[0] - x), min(self.tile_px[1], self.size_px[1] - y)
        box = x, y, width, height
        try:
            size, payload = self.process.call(
                "tile", READ_TIMEOUT_S, handle=self.handle, level=self.level, box=box
            )
        except QuPathError as error:
            # Java's exceptions do not distinguish a damaged tile from an I/O error, so no tile is skipped.
            raise FailedError(f"QuPath cannot read a part of {self.name}: {error}") from error
        if not payload:
            return None
        bgra = np.frombuffer(payload, np.uint32).astype("<u4", copy=False).view(np.uint8)
        pixels = to_rgb(cv2.cvtColor(bgra.reshape(size["height"], size["width"], 4), cv2.COLOR_BGRA2RGBA))
        # On a smaller level, QuPath's rounding can leave out the last row or column.
        missing_rows, missing_columns = max(0, height - size["height"]), max(0, width - size["width"])
        if missing_columns or missing_rows:
            pixels = np.pad(pixels, ((0, missing_rows), (0, missing_columns), (0, 0)), "edge")
        return _fill_unscanned_areas(pixels)


def _fill_unscanned_areas(pixels: Pixels) -> Pixels:
    """Set pure black areas that touch the tile's edge to white. QuPath uses black for unscanned areas."""
    black = cv2.inRange(pixels, np.zeros(3), np.zeros(3))
    edges = np.s_[[0, -1], :], np.s_[:, [0, -1]]
    if any(black[side].any() for side in edges):
        component_labels = cv2.connectedComponents(black)[1]
        edge_labels = np.concatenate([component_labels[side].ravel() for side in edges])
        pixels[np.isin(component_labels, edge_labels[edge_labels > 0])] = 255
    return pixels
