"""A slide backed by stored tiles, with an LRU cache for the tiles that several reads overlap."""

import math
import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from grading.arrays import Pixels
from grading.errors import DamagedRegionError
from grading.readers.pyramid import has_corrections, resolve_levels
from grading.readers.sampling import read_scaled
from grading.slide import Level, Slide, Spacing

CACHE_BYTES = 48_000_000
_ENTRY_OVERHEAD_BYTES = 500


class TileGrid(Protocol):
    """One stored pyramid level, divided into tiles of `tile_px` (width, height)."""

    size_px: tuple[int, int]
    tile_px: tuple[int, int]
    reductions: tuple[int, ...]  # the supported values of `reduction`, ascending from 1

    def read_tile(self, column: int, row: int, reduction: int) -> Pixels | None:
        """Decode a tile at 1/`reduction` scale, or return None if it is not stored. It may include padding."""


class _LevelSource(NamedTuple):
    grid_index: int
    reduction: int
    is_probe: bool = False  # read before the downsample is known, so a missing tile cannot be filled


@dataclass
class _CacheEntry:
    """A cached tile. `lock` is held while it is decoded."""

    size_bytes: int
    pixels: Pixels | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class TiledSlide(Slide):
    """A slide whose levels are the stored `grids` and their reduced-resolution decodings.

    Args:
        grids: The full resolution, then candidates for reduced levels, which `resolve_levels` validates.
        spacing: The size of a full-resolution pixel, or None if unknown.
        resources: Closed together with the slide.
        untrusted_indices: The indices of the `grids` that may be photographs.
        fill_missing_tiles: Whether a tile that a reduced level lacks is read from the next larger level.
    """

    def __init__(
        self,
        grids: Sequence[TileGrid],
        spacing: Spacing | None,
        resources: ExitStack,
        *,
        untrusted_indices: Collection[int] = (),
        fill_missing_tiles: bool = True,
    ) -> None:
        self.spacing = spacing
        self._resources, self._grids, self._fill_missing_tiles = resources, grids, fill_missing_tiles
        self._cache: OrderedDict[tuple[_LevelSource, int, int], _CacheEntry] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()
        self._sources: list[_LevelSource] = []
        declared_levels = [Level.from_size(grid.size_px, grids[0].size_px) for grid in grids]
        unpadded_indices = {
            index for index, grid in enumerate(grids) if np.remainder(grid.size_px, grid.tile_px).any()
        }
        try:
            self.stored_levels = resolve_levels(
                declared_levels,
                self._read_stored,
                untrusted_indices=untrusted_indices,
                unpadded_indices=unpadded_indices,
            )
        except BaseException:
            self.close()
            raise
        self.has_corrected_levels = has_corrections(declared_levels, self.stored_levels)
        self._cache.clear()
        self._cached_bytes = 0
        levels = []
        next_levels = [*list(self.stored_levels.values())[1:], None]
        for (index, level), next_level in zip(self.stored_levels.items(), next_levels, strict=True):
            for reduction in grids[index].reductions:
                width, height = (-(-side // reduction) for side in (level.width_px, level.height_px))
                if reduction == 1 or next_level is None or width > 1.2 * next_level.width_px:
                    self._sources.append(_LevelSource(index, reduction))
                    downsamples = level.downsample_x * reduction, level.downsample_y * reduction
                    levels.append(Level(width, height, *downsamples))
        self.levels = tuple(levels)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self._read_source(self._sources[level], x, y, width, height)

    def close(self) -> None:
        self._cache.clear()
        self._resources.close()

    def take_resources(self, resources: ExitStack) -> None:
        """Take ownership of `resources`, which are then closed together with the slide."""
        self._resources.push(resources.pop_all())

    def _read_stored(self, index: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self._read_source(_LevelSource(index, 1, is_probe=True), x, y, width, height)

    def _read_source(self, source: _LevelSource, x: int, y: int, width: int, height: int) -> Pixels:
        grid = self._grids[source.grid_index]
        tile_width, tile_height, level_width, level_height = (
            -(-side // source.reduction) for side in (*grid.tile_px, *grid.size_px)
        )
        column_overlaps = _list_overlaps(x, width, tile_width, level_width)
        canvas = np.empty((height, width, 3), np.uint8)
        for row, rows, target_rows, full_height in _list_overlaps(y, height, tile_height, level_height):
            for column, columns, target_columns, full_width in column_overlaps:
                target = canvas[target_rows, target_columns]
                if target.shape[:2] == (full_height, full_width):
                    tile = self._decode_tile(source, column, row)
                else:
                    tile = self._get_cached_tile(source, column, row, 3 * tile_width * tile_height)
                target[:] = 255 if tile is None else tile[rows, columns]
        return canvas

    def _get_cached_tile(self, source: _LevelSource, column: int, row: int, size_bytes: int) -> Pixels | None:
        """Return a tile that several reads share. The first thread decodes it while the others wait."""
        key = source, column, row
        with self._lock:
            if (entry := self._cache.get(key)) is None:
                entry = self._cache[key] = _CacheEntry(size_bytes + _ENTRY_OVERHEAD_BYTES)
                self._cached_bytes += entry.size_bytes
            self._cache.move_to_end(key)
            while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
                self._cached_bytes -= self._cache.popitem(last=False)[1].size_bytes
        with entry.lock:
            if entry.pixels is None:
                entry.pixels = self._decode_tile(source, column, row)
            return entry.pixels

    def _decode_tile(self, source: _LevelSource, column: int, row: int) -> Pixels | None:
        grid = self._grids[source.grid_index]
        tile = grid.read_tile(column, row, source.reduction)
        if tile is not None or source.grid_index == 0:
            return tile
        if source.is_probe:
            raise DamagedRegionError(f"Tile ({column}, {row}) of level {source.grid_index} is not stored")
        stored_level = self.stored_levels[source.grid_index]
        width = grid.tile_px[0] * stored_level.downsample_x
        height = grid.tile_px[1] * stored_level.downsample_y
        box = column * width, row * height, width, height
        larger_level = self._sources.index(_LevelSource(source.grid_index, 1)) - 1
        if not self._fill_missing_tiles or not self._has_tiles(larger_level, box):
            return None
        size_px = -(-grid.tile_px[0] // source.reduction), -(-grid.tile_px[1] // source.reduction)
        return read_scaled(self, box, size_px, larger_level)

    def _has_tiles(self, level: int, box: tuple[float, float, float, float]) -> bool:
        """Return whether `level` or a larger one stores a tile in the full-resolution `box`."""
        x, y, width, height = box
        for index in dict.fromkeys(source.grid_index for source in self._sources[level::-1]):
            grid, stored_level = self._grids[index], self.stored_levels[index]
            columns = _get_tile_range(
                x, width, stored_level.downsample_x, grid.tile_px[0], stored_level.width_px
            )
            rows = _get_tile_range(
                y, height, stored_level.downsample_y, grid.tile_px[1], stored_level.height_px
            )
            if any(
                grid.read_tile(*position, grid.reductions[-1]) is not None
                for position in product(columns, rows)
            ):
                return True
        return False


def _get_tile_range(start: float, length: float, downsample: float, tile_px: int, limit_px: int) -> range:
    end_px = min(limit_px, (start + length) / downsample)
    return range(int(start / downsample / tile_px), math.ceil(end_px / tile_px))


def _list_overlaps(
    start: int, length: int, tile_px: int, limit_px: int
) -> list[tuple[int, slice, slice, int]]:
    """Return (tile index, source slice, target slice, tile length) for each tile that a read overlaps on one axis."""
    overlaps = []
    for index in range(start // tile_px, (start + length - 1) // tile_px + 1):
        origin = index * tile_px
        overlap_start, overlap_end = max(start, origin), min(start + length, origin + tile_px)
        source_slice = slice(overlap_start - origin, overlap_end - origin)
        target_slice = slice(overlap_start - start, overlap_end - start)
        overlaps.append((index, source_slice, target_slice, min(tile_px, limit_px - origin)))
    return overlaps
