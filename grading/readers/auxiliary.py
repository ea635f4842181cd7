"""Classifies a file's unnamed secondary images by their pixels: photograph, reduced copy, or another scan."""

from collections.abc import Sequence
from contextlib import ExitStack

import cv2
import numpy as np

from grading.errors import DamagedRegionError
from grading.readers.sampling import read_scaled
from grading.readers.tiled import TiledSlide, TileGrid

MAX_PHOTOGRAPH_SIDE_PX = 4096
_MAX_MACRO_SIDE_PX, _PREVIEW_SIDE_PX = 2048, 512
_GLASS_ASPECT_RATIOS = 2.0, 3.6  # 75 x 25 mm, with or without the label
_MAX_LABEL_TISSUE_FRACTION, _MAX_MACRO_TISSUE_FRACTION = 0.01, 0.05
_MIN_RED_EXCESS, _MIN_LOCAL_RANGE, _MAX_INK_VALUE = 10, 12, 70  # in 8-bit values


def find_photographs(grids: Sequence[TileGrid | None]) -> list[bool]:
    """Return, for each secondary image, whether it is a label or a macro. None is an unreadable image.

    A label has no stained tissue. A macro has the shape of the glass, and little tissue or the label before it.
    """
    results, follows_label = [], False
    for grid in grids:
        fraction = _measure_tissue_fraction(grid)
        is_label = fraction < _MAX_LABEL_TISSUE_FRACTION
        is_macro = _has_macro_size(grid) and (follows_label or fraction < _MAX_MACRO_TISSUE_FRACTION)
        results.append(is_label or is_macro)
        follows_label = is_label
    return results


def is_reduced_copy(grid: TileGrid | None, main_grid: TileGrid | None) -> bool:
    """Return whether `grid` shows `main_grid` at a lower resolution, with or without padding."""
    if grid is None or main_grid is None:
        return False
    with TiledSlide([main_grid, grid], None, ExitStack(), untrusted_indices={1}) as slide:
        return 1 in slide.stored_levels


def _has_macro_size(grid: TileGrid | None) -> bool:
    if grid is None or max(grid.size_px) > _MAX_MACRO_SIDE_PX:
        return False
    return _GLASS_ASPECT_RATIOS[0] <= max(grid.size_px) / min(grid.size_px) <= _GLASS_ASPECT_RATIOS[1]


def _measure_tissue_fraction(grid: TileGrid | None) -> float:
    """Return the fraction with the colour and texture of H&E, or 1 if `grid` cannot be a photograph."""
    if grid is None or max(grid.size_px) > MAX_PHOTOGRAPH_SIDE_PX:
        return 1.0
    step = -(-max(grid.size_px) // _PREVIEW_SIDE_PX)
    size_px = max(1, grid.size_px[0] // step), max(1, grid.size_px[1] // step)
    try:
        with TiledSlide([grid], None, ExitStack()) as slide:
            preview = read_scaled(slide, (0, 0, *grid.size_px), size_px)
    except DamagedRegionError:
        return 1.0
    red, green, blue = preview.astype(np.int16).transpose(2, 0, 1)
    kernel = np.ones((5, 5), np.uint8)
    is_stained = (red - green > _MIN_RED_EXCESS) & (blue > green)
    is_textured = cv2.morphologyEx(preview[..., 1], cv2.MORPH_GRADIENT, kernel) > _MIN_LOCAL_RANGE
    is_near_ink = cv2.erode(preview.max(axis=2), kernel) < _MAX_INK_VALUE  # printed text on a pink label
    return float(np.mean(is_stained & is_textured & ~is_near_ink))
