"""Reads a slide's tissue as network input tiles, for both training and grading."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from shapely.geometry.base import BaseGeometry

from grading.arrays import Booleans, Doubles, Integers, Pixels
from grading.bundles.manifest import Preprocessing, StainStatistics, Tiling
from grading.errors import DamagedRegionError, RefusedError
from grading.parallel import get_core_count, map_in_threads
from grading.quality import checks
from grading.quality.checks import Exclusion
from grading.quality.tile_score import compute_tile_score
from grading.readers.sampling import (
    MAX_READ_PX,
    approximate_bilinear_filter,
    read_scaled,
    resize,
    select_level,
)
from grading.slide import Slide, Spacing
from grading.tissue import normalisation
from grading.tissue.mask import find_tissue
from grading.tissue.tiling import Grid

MAX_UPSAMPLING = 1.2  # scanners differ this much at one objective power
_MIN_READER_COUNT = 4
_STAIN_SAMPLE_TILES = 48
_READ_OVERHEAD_TILES = 8

Position = tuple[int, int]  # row, column


@dataclass(frozen=True)
class TileBlock:
    """The tiles from one read of the slide, with their grid positions."""

    rows: Integers
    columns: Integers
    tiles: Pixels  # (count, input_px, input_px, 3)
    exclusions: dict[Position, Exclusion] = field(default_factory=dict)
    read_count: int = 0  # the number of tiles read, including glass

    @property
    def grid_index(self) -> tuple[Integers, Integers]:
        """The index of these tiles in an array of the grid's shape."""
        return self.rows, self.columns

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, indices: slice | Integers) -> "TileBlock":
        return TileBlock(self.rows[indices], self.columns[indices], self.tiles[indices])

    @staticmethod
    def join(blocks: Sequence["TileBlock"]) -> "TileBlock":
        rows, columns = np.concatenate([block.grid_index for block in blocks], axis=1)
        return TileBlock(rows, columns, np.concatenate([block.tiles for block in blocks]))


def _split_around_glass(positions: Integers) -> list[Integers]:
    """Split `positions` recursively wherever that avoids reading at least _READ_OVERHEAD_TILES of glass."""

    def count_bounding_tiles(part: Integers) -> int:
        return int(np.prod(np.ptp(part, axis=0) + 1))

    max_split_tiles = count_bounding_tiles(positions) - _READ_OVERHEAD_TILES
    if len(positions) > max_split_tiles:
        return [positions]
    partitions = (coordinates < edge for coordinates in positions.T for edge in np.unique(coordinates)[1:])
    splits = ((positions[is_first], positions[~is_first]) for is_first in partitions)
    first, second = min(
        splits, key=lambda split: count_bounding_tiles(split[0]) + count_bounding_tiles(split[1])
    )
    if count_bounding_tiles(first) + count_bounding_tiles(second) > max_split_tiles:
        return [positions]
    return _split_around_glass(first) + _split_around_glass(second)


class TileSource:
    """Reads blocks of a slide's tissue tiles, optionally restricted to the geometry `within`."""

    def __init__(
        self,
        slide: Slide,
        spacing: Spacing,
        tiling: Tiling,
        preprocessing: Preprocessing,
        within: BaseGeometry | None = None,
    ) -> None:
        """Raise RefusedError if the slide's resolution is too low or it does not show H&E tissue."""
        coarsest_um = max(spacing.x_um, spacing.y_um)
        if coarsest_um > tiling.spacing_um * MAX_UPSAMPLING:
            raise RefusedError(
                f"Scanned at {coarsest_um:.3g} µm/px, too coarse for a model that needs {tiling.spacing_um:.3g}"
            )
        self._slide, self._tiling, self._preprocessing = slide, tiling, preprocessing
        # Reading costs less than inference, and each reader holds several blocks in memory.
        cpu_count = get_core_count()
        self._reader_count = max(slide.read_concurrency, min(cpu_count, _MIN_READER_COUNT), cpu_count // 4)
        self.grid = Grid.from_tiling(slide.width_px, slide.height_px, spacing, tiling)
        self.tissue = find_tissue(slide, spacing)
        self.stain_warning = checks.check_slide(slide, spacing, self.tissue)

        self.area_mm2 = self.grid.compute_areas_mm2()
        full_tile_mm2 = self.grid.tile_um**2 / 1e6
        coverage = (
            self.tissue.compute_tissue_coverage(self.grid.xs, self.grid.ys) * self.area_mm2 / full_tile_mm2
        )
        # The overview selects candidates; `_check_tiles` makes the final decision on each tile's pixels.
        self.candidates: Booleans = coverage >= tiling.min_tissue_fraction / 2
        self.is_within_outlines = within is not None
        if within is not None:
            inside_mm2 = self.grid.compute_overlap_mm2(within, self.candidates)
            self.candidates &= inside_mm2 >= self.area_mm2 / 2
            self.area_mm2 = inside_mm2
        self._scale_x = self.grid.step_x_px / tiling.tile_px
        self._scale_y = self.grid.step_y_px / tiling.tile_px
        # If an imported network upsamples its tiles, read a finer level to preserve detail.
        zoom = max(1, tiling.input_px / tiling.tile_px) if tiling.resampling else 1
        self._level = select_level(slide, self._scale_x / zoom, self._scale_y / zoom)

    def read_blocks(self, mask: Booleans | None = None) -> Generator[TileBlock, None, None]:
        """Yield the candidate tiles within `mask`, prefetching on threads. Close the generator before the slide."""
        selected = self.candidates if mask is None else self.candidates & mask
        self.stain_statistics  # noqa: B018 - fills the cache before the reader threads start
        with closing(
            map_in_threads(self._read_block, self._group_positions(selected), self._reader_count)
        ) as blocks:
            yield from blocks

    def read_tile(self, row: int, column: int) -> Pixels:
        """Return one tile at the model's spacing, without preprocessing."""
        return self._resize_to_tile(self._read_tiles([(row, column)])[0])

    def read_shifted_tiles(self, positions: Doubles) -> dict[int, Pixels]:
        """Return network inputs at fractional (row, column) `positions`, by index.

        A tile is omitted if it is excluded, or if it overlaps a tile outside the tissue or the outlines.
        """
        side_length, width, height = self._tiling.tile_px, self.grid.step_x_px, self.grid.step_y_px

        def read_input(position: Doubles) -> Pixels | None:
            row, column = position.tolist()
            if not self.candidates[int(row) : math.ceil(row) + 1, int(column) : math.ceil(column) + 1].all():
                return None
            with suppress(DamagedRegionError):
                pixels = read_scaled(
                    self._slide, (column * width, row * height, width, height), (side_length, side_length)
                )
                if self._check_tiles([pixels]) == [Exclusion.NONE]:
                    return self._normalise_stain(self._build_network_input(pixels))
            return None

        inputs = map_in_threads(read_input, positions, self._reader_count)
        return {index: pixels for index, pixels in enumerate(inputs) if pixels is not None}

    @cached_property
    def stain_statistics(self) -> StainStatistics | None:
        """The stain statistics of the whole slide. Per-tile statistics would map eosin to haematoxylin."""
        if self._preprocessing.stain_target is None or not self.candidates.any():
            return None
        positions = np.argwhere(self.candidates)
        sample_indices = np.unique(np.linspace(0, len(positions) - 1, _STAIN_SAMPLE_TILES).astype(int))

        def read_tissue_pixels(position: Integers) -> Pixels:
            with suppress(DamagedRegionError):
                tile = self.read_tile(*position)
                if self._check_tiles([tile]) == [Exclusion.NONE]:
                    return self.tissue.whiten(tile)[self.tissue.find_stained_pixels(tile)]
            return np.empty((0, 3), np.uint8)

        samples = list(map_in_threads(read_tissue_pixels, positions[sample_indices], self._reader_count))
        return normalisation.measure_stain(np.concatenate(samples)) if sum(map(len, samples)) else None

    def _group_positions(self, selected: Booleans) -> Iterator[list[Position]]:
        read_px = self.grid.step_x_px / self._slide.levels[self._level].downsample_x
        side_length = max(1, int(MAX_READ_PX / max(read_px, self._tiling.tile_px, self._tiling.input_px)))
        for top in range(0, selected.shape[0], side_length):
            for left in range(0, selected.shape[1], side_length):
                positions = np.argwhere(selected[top : top + side_length, left : left + side_length])
                for part in _split_around_glass(positions) if len(positions) else ():
                    yield [(top + row, left + column) for row, column in part.tolist()]

    def _read_tiles(self, positions: list[Position]) -> list[Pixels]:
        """Return the tiles at `positions`, cropped from a single read."""
        if self._tiling.resampling:
            return self._read_level_tiles(positions)
        side_length = self._tiling.tile_px
        (top, left), (bottom, right) = np.min(positions, axis=0).tolist(), np.max(positions, axis=0).tolist()
        x, y, width, height = (
            left * side_length,
            top * side_length,
            (right - left + 1) * side_length,
            (bottom - top + 1) * side_length,
        )
        box = (x * self._scale_x, y * self._scale_y, width * self._scale_x, height * self._scale_y)
        pixels = read_scaled(self._slide, box, (width, height))
        corners = (((row - top) * side_length, (column - left) * side_length) for row, column in positions)
        return [pixels[y : y + side_length, x : x + side_length] for y, x in corners]

    def _read_level_tiles(self, positions: list[Position]) -> list[Pixels]:
        """Return the tiles at `positions` in the pixels of the pyramid level, without resampling."""
        level, grid, tiling = self._slide.levels[self._level], self.grid, self._tiling
        downsample = np.array([level.downsample_x, level.downsample_y])
        scale = np.array([self._scale_x, self._scale_y]) / downsample
        width, height = size = np.rint(tiling.tile_px * scale).astype(int)
        edges = np.array([(grid.xs[column], grid.ys[row]) for row, column in positions])
        corners = np.rint(edges / downsample).astype(int)
        origin, extent = corners.min(axis=0), np.ptp(corners, axis=0) + size
        (left, top), (box_width, box_height) = origin * downsample, extent * downsample
        pixels = read_scaled(
            self._slide, (left, top, box_width, box_height), tuple(extent.tolist()), self._level
        )
        return [pixels[y : y + height, x : x + width] for x, y in corners - origin]

    def _build_network_input(self, pixels: Pixels) -> Pixels:
        size, resampling = (self._tiling.input_px, self._tiling.input_px), self._tiling.resampling
        if resampling and pixels.shape[:2] != size:
            from PIL import Image

            pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling[resampling.upper()]))
        elif resampling == "bilinear" and self._level:
            pixels = approximate_bilinear_filter(pixels, self._slide.levels[self._level].downsample_x)
        tile = resize(pixels, size)
        return self.tissue.whiten(tile) if self._preprocessing.whiten else tile

    def _normalise_stain(self, tile: Pixels) -> Pixels:
        target = self._preprocessing.stain_target
        return (
            normalisation.normalise_stain(tile, self.stain_statistics, target)
            if target and self.stain_statistics
            else tile
        )

    def _read_undamaged_tiles(self, positions: list[Position]) -> list[Pixels | None]:
        """Return the tiles at `positions`, with None for each damaged tile."""
        try:
            return [*self._read_tiles(positions)]
        except DamagedRegionError:
            if len(positions) == 1:
                return [None]
            return [self._read_undamaged_tiles([position])[0] for position in positions]

    def _read_block(self, positions: list[Position]) -> TileBlock:
        size = (self._tiling.input_px, self._tiling.input_px)
        pixels_by_position = dict(zip(positions, self._read_undamaged_tiles(positions), strict=True))
        undamaged = {
            position: pixels for position, pixels in pixels_by_position.items() if pixels is not None
        }
        included, tiles = [], []
        excluded = {
            position: Exclusion.DAMAGED for position in pixels_by_position if position not in undamaged
        }
        exclusions = self._check_tiles([self._resize_to_tile(pixels) for pixels in undamaged.values()])
        for (position, pixels), exclusion in zip(undamaged.items(), exclusions, strict=True):
            if exclusion is Exclusion.NONE:
                included.append(position)
                tiles.append(self._normalise_stain(self._build_network_input(pixels)))
            elif exclusion is not None:
                excluded[position] = exclusion
        rows, columns = np.array(included, np.int64).reshape(-1, 2).T
        return TileBlock(
            rows, columns, np.array(tiles, np.uint8).reshape(-1, *size, 3), excluded, len(positions)
        )

    def _check_tiles(self, tiles: list[Pixels]) -> list[Exclusion | None]:
        """Return the exclusion status of each tile, or None for glass."""
        exclusions: list[Exclusion | None] = [None] * len(tiles)
        if not tiles:
            return exclusions
        downsampled = self.tissue.downsample_tiles(tiles, self._tiling.spacing_um)
        is_tissue = downsampled.find_tissue_tiles(self._tiling.min_tissue_fraction)
        for index in np.flatnonzero(~is_tissue).tolist():
            if downsampled.compute_tissue_fraction(index) >= self._tiling.min_tissue_fraction / 2:
                exclusions[index] = Exclusion.SPARSE
        if not is_tissue.any():
            return exclusions
        min_score = self._preprocessing.min_tile_score
        for index, exclusion in zip(
            np.flatnonzero(is_tissue).tolist(), checks.check_tiles(downsampled[is_tissue]), strict=True
        ):
            tile = tiles[index]
            is_debris = (
                not exclusion
                and min_score is not None
                and compute_tile_score(tile, self.tissue.find_stained_pixels(tile)) < min_score
            )
            exclusions[index] = Exclusion.DEBRIS if is_debris else exclusion
        return exclusions

    def _resize_to_tile(self, pixels: Pixels) -> Pixels:
        return resize(pixels, (self._tiling.tile_px,) * 2)
