"""Finds connected areas of excluded or unfamiliar tiles that are large enough to hide a positive finding."""

import math

import cv2
import numpy as np

from grading.arrays import Booleans, Doubles
from grading.bundles.manifest import Manifest
from grading.quality.checks import Exclusion
from grading.scoring.cleanup import label_regions
from grading.scoring.tile_map import TileMap

MAX_AREA_MM2 = 0.25
_MIN_LIMIT_MM2 = 0.06
_MAX_CHANCE_GROUP_COUNT = 0.002
_MARGIN_DEPTH_UM = 300
_MIN_MARGIN_ELONGATION = 2.5  # the length of marginal ink divided by its depth


def find_unclassified_areas(tiles: TileMap, manifest: Manifest) -> Booleans:
    """Return the mask of excluded tiles, other than marginal ink, in areas that reach the model's limit."""
    area_mm2 = tiles.excluded_area_mm2 * ~find_marginal_ink(tiles)
    limit_mm2 = manifest.decision.max_excluded_mm2 or _derive_limit_mm2(tiles, area_mm2, manifest)
    area_mm2 = area_mm2 + tiles.area_mm2 * _find_unfamiliar_border(tiles, area_mm2 > 0)
    # Below MAX_AREA_MM2, tiles must share an edge: chains through corners are six times as frequent by chance.
    return _find_large_areas(area_mm2, limit_mm2, connectivity=4) | _find_large_areas(
        area_mm2, max(limit_mm2, MAX_AREA_MM2)
    )


def find_unfamiliar_areas(tiles: TileMap) -> Booleans:
    """Return the mask of unfamiliar tiles in areas of MAX_AREA_MM2.

    A tile that mixes familiar tissue with glass, marginal ink or another tissue is often unfamiliar. Such tiles
    form lines, so an area must be two tiles wide without them, or extend away from familiar tissue.
    """
    is_near_familiar = _compute_distances(tiles.graded & ~tiles.unfamiliar) <= 1
    is_counted = tiles.unfamiliar & ~(_find_tissue_edge(tiles) & is_near_familiar)
    # An excluded tile hides a part of the area, as under the centre of a pen dot.
    is_area = is_counted | ((tiles.exclusions > 0) & ~find_marginal_ink(tiles))
    squares = is_area[:-1, :-1] & is_area[:-1, 1:] & is_area[1:, :-1] & is_area[1:, 1:]
    padded = np.pad(squares, 1)
    is_wide = padded[:-1, :-1] | padded[:-1, 1:] | padded[1:, :-1] | padded[1:, 1:]
    return _find_large_areas(tiles.area_mm2 * (is_counted & (is_wide | ~is_near_familiar)), MAX_AREA_MM2)


def _find_unfamiliar_border(tiles: TileMap, is_excluded: Booleans) -> Booleans:
    """Return the mask of unfamiliar tiles beside two or more adjoining excluded tiles: their cause covers a part."""
    groups = _find_large_areas(
        (is_excluded & (tiles.exclusions != Exclusion.SPARSE)).astype(np.float64), 2, 4
    )
    return tiles.unfamiliar & (_compute_distances(groups) <= 1) & ~_find_tissue_edge(tiles)


def _find_tissue_edge(tiles: TileMap) -> Booleans:
    """Return the mask of tiles at or beside glass, marginal ink or the border of the slide."""
    is_outside = (~tiles.graded & (tiles.exclusions == 0)) | find_marginal_ink(tiles)
    return _compute_distances(np.pad(is_outside, 1, constant_values=True))[1:-1, 1:-1] <= 1


def _find_large_areas(area_mm2: Doubles, limit_mm2: float, connectivity: int = 8) -> Booleans:
    """Return the mask of the connected components of `area_mm2 > 0` whose sum reaches `limit_mm2`."""
    _, labels = label_regions(area_mm2 > 0, connectivity)
    is_large = np.bincount(labels.ravel(), area_mm2.ravel()) >= limit_mm2 - 1e-9
    return np.asarray(is_large[labels], bool)


def find_marginal_ink(tiles: TileMap) -> Booleans:
    """Return the mask of inked tiles in a narrow band between classified tissue and the surrounding glass.

    A dot at the edge is not elongated, and a stroke that covers a whole core has no classified tissue beside it.
    """
    is_ink = tiles.exclusions == Exclusion.PEN
    if not is_ink.any():
        return is_ink
    max_depth = math.ceil(_MARGIN_DEPTH_UM / tiles.grid.tile_um)
    _, glass_labels = label_regions(
        np.pad(~tiles.graded & (tiles.exclusions == 0), 1, constant_values=True), 4
    )
    depths = _compute_distances(glass_labels == glass_labels[0, 0])[1:-1, 1:-1]
    band = is_ink & (depths <= max_depth) & (_compute_distances(tiles.graded) <= max_depth + 1)
    label_count, components, statistics, _ = cv2.connectedComponentsWithStats(band.astype(np.uint8))
    labels = np.asarray(components, np.int64)
    lengths = statistics[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1)
    component_depths = np.zeros(label_count)
    np.maximum.at(component_depths, labels[band], depths[band])
    is_elongated: Booleans = np.greater_equal(lengths, _MIN_MARGIN_ELONGATION * component_depths)
    is_margin: Booleans = is_elongated[labels]
    return band & is_margin


def _derive_limit_mm2(tiles: TileMap, excluded_mm2: Doubles, manifest: Manifest) -> float:
    """Return the model's smallest region, at most MAX_AREA_MM2.

    It is at least three tiles, or four where isolated exclusions are frequent enough to form three by chance.
    """
    tile_mm2 = (tiles.grid.tile_um / 1000) ** 2
    _, labels = label_regions((excluded_mm2 > 0) & (tiles.exclusions != Exclusion.SPARSE), 4)
    tile_count = tiles.graded.sum()
    isolated_rate = (np.bincount(labels.ravel())[1:] == 1).sum() / tile_count
    chance_group_count = 6 * tile_count * isolated_rate**3  # three tiles connect in six shapes
    min_tile_count = 4 if chance_group_count > _MAX_CHANCE_GROUP_COUNT else 3
    # Half a tile less, because tile edges are rounded to pixels.
    smallest_mm2 = max(manifest.cleanup.min_region_mm2, (min_tile_count - 0.5) * tile_mm2, _MIN_LIMIT_MM2)
    return min(smallest_mm2, MAX_AREA_MM2)


def _compute_distances(mask: Booleans) -> Doubles:
    """Return each tile's chessboard distance to the nearest tile of `mask`."""
    return np.asarray(cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_C, 3), np.float64)
