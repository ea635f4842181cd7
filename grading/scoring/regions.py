"""Converts positive tiles to a bounded number of valid polygons with holes."""

from dataclasses import dataclass

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from grading.arrays import Booleans, Floats, Integers
from grading.scoring.cleanup import label_regions
from grading.scoring.tile_map import TileClassification

# OMERO.iviewer shows 500 ROIs at a time, and viewers slow down with every vertex.
MAX_RINGS = 400
MAX_VERTICES = 20_000


@dataclass(frozen=True)
class Region:
    """A connected region of positive tiles, in full-resolution pixels."""

    geometry: BaseGeometry  # several polygons where tiles touch only at a corner
    area_mm2: float
    tile_count: int
    mean_probability: float


@dataclass(frozen=True)
class PredictedRegions:
    """The predicted regions of a slide."""

    regions: tuple[Region, ...]  # largest first
    coarseness: int  # the side, in tiles, of the cells that the polygons follow; 1 is exact


def build_regions(
    classification: TileClassification, probability: Floats, within: BaseGeometry | None = None
) -> PredictedRegions:
    """Return the positive regions clipped to `within`, coarsened until MAX_RINGS and MAX_VERTICES are met."""
    coarseness, mask = 1, classification.positive
    while not _is_within_viewer_limits(mask):
        coarseness += 1
        mask = _downsample_mask(classification.positive, coarseness)
    region_count, labels = label_regions(mask)
    rows, columns = np.nonzero(classification.positive)
    region_labels = labels[rows // coarseness, columns // coarseness]
    tile_counts, areas_mm2, probability_sums = (
        np.bincount(region_labels, weights, region_count + 1)
        for weights in (None, classification.area_mm2[rows, columns], probability[rows, columns])
    )
    xs, ys = (
        np.append(edges[:-1:coarseness], edges[-1])
        for edges in (classification.grid.xs, classification.grid.ys)
    )
    regions = []
    for label, shape in enumerate(_build_polygons(labels, region_count, xs, ys), start=1):
        geometry = shape if within is None else snap_to_pixels(shape.intersection(within))
        if not geometry.is_empty:
            regions.append(
                Region(
                    geometry,
                    float(areas_mm2[label]),
                    int(tile_counts[label]),
                    probability_sums[label] / tile_counts[label],
                )
            )
    return PredictedRegions(tuple(sorted(regions, key=lambda region: -region.area_mm2)), coarseness)


def snap_to_pixels(geometry: BaseGeometry) -> BaseGeometry:
    """Return the polygons of `geometry` snapped to integer coordinates, so that rounding cannot invalidate them."""
    polygonal_parts = [part for part in shapely.get_parts(geometry) if part.area > 0]
    snapped = shapely.set_precision(shapely.union_all(polygonal_parts), 1)
    polygons = [part for part in shapely.get_parts(snapped) if part.area > 0]
    return shapely.set_precision(polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons), 0)


def _build_polygons(labels: Integers, region_count: int, xs: Integers, ys: Integers) -> list[BaseGeometry]:
    steps = np.diff(np.pad(labels > 0, ((0, 0), (1, 1))).astype(np.int8), axis=1)
    (rows, starts), (_, stops) = np.nonzero(steps == 1), np.nonzero(steps == -1)
    runs, region_labels = shapely.box(xs[starts], ys[rows], xs[stops], ys[rows + 1]), labels[rows, starts]
    return [
        shapely.union_all(runs[region_labels == label]).simplify(0) for label in range(1, region_count + 1)
    ]


def _is_within_viewer_limits(mask: Booleans) -> bool:
    padded = np.pad(mask, 1)
    top_left, top_right, bottom_left, bottom_right = (
        padded[:-1, :-1],
        padded[:-1, 1:],
        padded[1:, :-1],
        padded[1:, 1:],
    )
    vertex_count = (top_left ^ top_right ^ bottom_left ^ bottom_right).sum() + 2 * (
        (top_left == bottom_right) & (top_right == bottom_left) & (top_left != top_right)
    ).sum()
    ring_count = label_regions(padded, 4)[0] + label_regions(~padded, 4)[0] - 1
    return bool(vertex_count <= MAX_VERTICES and ring_count <= MAX_RINGS)


def _downsample_mask(mask: Booleans, factor: int) -> Booleans:
    """Downsample `mask` by `factor`, selecting the densest cells so that the total area is preserved."""
    padded = np.pad(mask, [(0, -size % factor) for size in mask.shape])
    counts = padded.reshape(padded.shape[0] // factor, factor, -1, factor).sum(axis=(1, 3))
    densest = np.argsort(-counts, axis=None, kind="stable")[: max(1, round(mask.sum() / factor**2))]
    coarse = np.zeros(counts.shape, bool)
    coarse.flat[densest] = True
    return coarse
