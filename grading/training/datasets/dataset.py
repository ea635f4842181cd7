"""The data types of training and evaluation: slides with labelled areas, and their tiles."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from grading.arrays import Booleans, Doubles, Floats, Integers, Pixels
from grading.bundles.manifest import Manifest
from grading.scoring.tile_map import TileMap
from grading.slide import Slide, Spacing
from grading.tissue.tiling import Grid

UNKNOWN = -1  # a tile that is graded, but excluded from training and metrics
NOT_POSITIVE = -2  # a tile of an unspecified negative class, as in a rejected region
_MIN_COVERAGE = 0.5  # the fraction of a tile that an area must cover to label it
_MIN_NECROSIS_COVERAGE = 0.3  # as in Rai et al.


class LabelSource(IntEnum):
    """The source of an area's label."""

    DRAWN = 0
    UNMARKED = 1  # not annotated, on a slide or in a region that is marked complete
    ACCEPTED = 2  # a prediction that a reviewer accepted
    REJECTED = 3  # a prediction that a reviewer rejected or deleted


@dataclass(frozen=True)
class LabelledArea:
    geometry: BaseGeometry
    label: int  # an index into the model's classes, or NOT_POSITIVE
    origin: LabelSource = LabelSource.DRAWN


@dataclass(frozen=True)
class LabelledSlide:
    """A slide with its patient, ground truth and a function that opens it."""

    name: str
    patient: str
    fingerprint: str
    open: Callable[[], Slide]
    spacing: Spacing
    areas: tuple[LabelledArea, ...]  # disjoint
    is_positive: bool | None  # None if neither a label nor the annotations determine it

    @property
    def has_labels(self) -> bool:
        return bool(self.areas) or self.is_positive is not None


@dataclass(frozen=True, eq=False)
class SlideTiles:
    """All tiles that grading would classify on one slide, including unlabelled ones."""

    slide: LabelledSlide
    key: str  # the pixel hash, for cache keys
    map_pixels: Callable[[], Pixels]
    positions: Integers  # the (row, column) of each tile
    labels: Integers  # class index, NOT_POSITIVE or UNKNOWN
    origins: Integers
    grid: Grid
    area_mm2: Doubles  # shape (rows, columns); 0 where there is no tile
    exclusions: NDArray[np.uint8]  # shape (rows, columns)
    overview: Pixels

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def pixels(self) -> Pixels:
        """Shape (tiles, input_px, input_px, 3). The array and its views hold a file descriptor: do not keep them."""
        return self.map_pixels()

    def scatter_to_grid(self, values: NDArray[Any], fill: float = np.nan) -> NDArray[Any]:
        """Scatter per-tile `values` into an array of shape (rows, columns, ...), with `fill` elsewhere."""
        result = np.full((*self.grid.shape, *values.shape[1:]), fill, values.dtype)
        result[tuple(self.positions.T)] = values
        return result

    def build_tile_map(self, probabilities: Floats, unfamiliar: Booleans) -> TileMap:
        """Build the tile map that grading has before blending, from per-tile network outputs."""
        return TileMap(
            self.grid,
            self.scatter_to_grid(probabilities),
            self.area_mm2,
            self.scatter_to_grid(unfamiliar, False),
            self.exclusions,
        ).clear_sparse_edges()


@dataclass(frozen=True, eq=False)
class TileSample:
    """A subset of the tiles of several slides."""

    slides: Sequence[SlideTiles]
    indices: Sequence[Integers]  # for each slide
    # As in PROMETEO: each epoch shifts every tile by a random offset into neighbours that have the same label.
    is_overlapping: bool = False

    @classmethod
    def from_labelled_tiles(cls, slides: Sequence[SlideTiles]) -> Self:
        return cls(slides, [np.flatnonzero(tiles.labels != UNKNOWN) for tiles in slides])

    def __iter__(self) -> Iterator[tuple[SlideTiles, Integers]]:
        return zip(self.slides, self.indices, strict=True)

    @property
    def labels(self) -> Integers:
        return np.concatenate([tiles.labels[indices] for tiles, indices in self])

    def iterate_batches(self, batch_size: int, rng: np.random.Generator) -> Iterator[tuple[Pixels, Integers]]:
        """Yield the pixels and labels of every tile once, shuffled, in batches of nearly equal size."""
        blocks = [
            (tiles, block)
            for tiles, indices in self
            for block in (_find_blocks(tiles, indices) if self.is_overlapping else indices[:, None].tolist())
        ]
        labels = self.labels
        for batch in np.array_split(rng.permutation(len(blocks)), -(-len(blocks) // batch_size)):
            yield np.stack([_crop_randomly(*blocks[position], rng) for position in batch]), labels[batch]


def label_tiles(
    grid: Grid, graded: Booleans, areas: Sequence[LabelledArea], manifest: Manifest
) -> tuple[Integers, Integers]:
    """Return the label and the label source of each grid cell, from its overlap with `areas`."""
    labels, origins = np.full(grid.shape, UNKNOWN), np.zeros(grid.shape, np.int64)
    positives = manifest.positive_indices
    min_positive_coverage = _MIN_NECROSIS_COVERAGE if manifest.necrosis else _MIN_COVERAGE
    tile_area_mm2 = grid.compute_areas_mm2()
    coverages = [grid.compute_overlap_mm2(area.geometry, graded) / tile_area_mm2 for area in areas]
    for is_positive, min_coverage in ((False, _MIN_COVERAGE), (True, min_positive_coverage)):
        area_indices = [index for index, area in enumerate(areas) if (area.label in positives) == is_positive]
        if area_indices:
            stacked = np.stack([coverages[index] for index in area_indices])
            is_covered = graded & (stacked.sum(axis=0) >= min_coverage - 1e-9)
            largest = stacked.argmax(axis=0)[is_covered]
            labels[is_covered] = np.array([areas[index].label for index in area_indices])[largest]
            origins[is_covered] = np.array([areas[index].origin for index in area_indices])[largest]
    return labels, origins


def _find_blocks(tiles: SlideTiles, indices: Integers) -> Iterator[list[int]]:
    """Yield each tile's 2 by 2 block, with the tile at top left, or the tile alone if the labels differ."""
    index_by_position = {(row, column): index for index, (row, column) in enumerate(tiles.positions.tolist())}
    for index in indices.tolist():
        row, column = tiles.positions[index].tolist()
        block = [
            index_by_position.get((row + row_offset, column + column_offset), -1)
            for row_offset in (0, 1)
            for column_offset in (0, 1)
        ]
        has_one_label = min(block) >= 0 and (tiles.labels[block] == tiles.labels[index]).all()
        yield block if has_one_label else [index]


def _crop_randomly(tiles: SlideTiles, block: list[int], rng: np.random.Generator) -> Pixels:
    pixels = tiles.pixels[block]
    if len(block) == 1:
        return np.asarray(pixels[0])
    side_px = pixels.shape[1]
    top, left = rng.integers(side_px, size=2)
    mosaic = np.vstack([np.hstack([*pixels[:2]]), np.hstack([*pixels[2:]])])
    return mosaic[top : top + side_px, left : left + side_px]
