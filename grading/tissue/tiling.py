"""The grid of tiles over a slide."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from grading.arrays import Booleans, Doubles, Integers
from grading.bundles.manifest import Tiling
from grading.slide import Spacing

_OVERLAP_CHUNK_SIZE = 20_000  # tiles; bounds the memory of the shapely boxes


@dataclass(frozen=True)
class Grid:
    """Tiles starting at the slide's origin. Each edge is rounded separately, so that errors do not accumulate."""

    width_px: int
    height_px: int
    tile_um: float
    spacing: Spacing

    @classmethod
    def from_tiling(cls, width_px: int, height_px: int, spacing: Spacing, tiling: Tiling) -> Self:
        """Return the grid of `tiling` for a slide of the given size and pixel `spacing`."""
        return cls(width_px, height_px, tiling.tile_px * tiling.spacing_um, spacing)

    @property
    def step_x_px(self) -> float:
        return self.tile_um / self.spacing.x_um

    @property
    def step_y_px(self) -> float:
        return self.tile_um / self.spacing.y_um

    @cached_property
    def xs(self) -> Integers:
        """The column edges at full resolution."""
        return _compute_edges(self.width_px, self.step_x_px)

    @cached_property
    def ys(self) -> Integers:
        """The row edges at full resolution."""
        return _compute_edges(self.height_px, self.step_y_px)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ys) - 1, len(self.xs) - 1

    @property
    def pixel_mm2(self) -> float:
        return self.spacing.x_um * self.spacing.y_um / 1e6

    def get_box(self, row: int, column: int) -> tuple[int, int, int, int]:
        """Return a tile's x, y, width and height at full resolution."""
        x, y = int(self.xs[column]), int(self.ys[row])
        return x, y, int(self.xs[column + 1]) - x, int(self.ys[row + 1]) - y

    def compute_areas_mm2(self) -> Doubles:
        """Return the area of each tile. The last row and column are clipped to the slide."""
        return np.asarray(np.outer(np.diff(self.ys), np.diff(self.xs)) * self.pixel_mm2, np.float64)

    def compute_overlap_mm2(self, geometry: BaseGeometry, mask: Booleans | None = None) -> Doubles:
        """Return the area of each tile that `geometry` covers, or 0 for tiles outside `mask`."""
        overlap = np.zeros(self.shape)
        rows, columns = np.nonzero(np.ones(self.shape, bool) if mask is None else mask)
        parts = shapely.get_parts(geometry)
        shapely.prepare(parts)
        tree = shapely.STRtree(parts)
        for start in range(0, len(rows), _OVERLAP_CHUNK_SIZE):
            row, column = (
                rows[start : start + _OVERLAP_CHUNK_SIZE],
                columns[start : start + _OVERLAP_CHUNK_SIZE],
            )
            boxes = shapely.box(self.xs[column], self.ys[row], self.xs[column + 1], self.ys[row + 1])
            box_indices, part_indices = tree.query(boxes)
            paired_boxes, paired_parts = boxes[box_indices], parts[part_indices]
            is_contained = shapely.contains(paired_parts, paired_boxes)
            is_partial = shapely.intersects(paired_parts, paired_boxes) & ~is_contained
            areas = np.where(is_contained, shapely.area(paired_boxes), 0)
            areas[is_partial] = shapely.area(
                shapely.intersection(paired_boxes[is_partial], paired_parts[is_partial])
            )
            overlap[row, column] = np.bincount(box_indices, areas, len(boxes)) * self.pixel_mm2
        return overlap


def _compute_edges(size_px: int, step_px: float) -> Integers:
    edges = np.rint(np.arange(math.ceil(size_px / step_px) + 1) * step_px).astype(np.int64)
    return np.append(edges[edges < size_px], size_px)
