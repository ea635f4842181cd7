"""Blur and noise detection, from the ratio of nucleus-scale to cell-scale detail."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from grading.arrays import Booleans, Pixels
from grading.readers.sampling import downsample_stack
from grading.tissue.dyes import (
    Mask,
    compute_coverage,
    compute_coverages,
    find_pixels_above,
    make_square_kernel,
)

_COARSE_DOWNSAMPLE = 4
MIN_SIDE_PX = 6 * _COARSE_DOWNSAMPLE
# These limits separate focused tissue, including smooth cartilage, from tissue blurred by 2 µm or more.
_NOISE_FLOOR = 1.6
_MIN_RATIO = 0.24
_MIN_FRAGMENT_RATIO = 0.17  # the edges of small fragments add to the coarse detail
_NOISE_RATIO = 2.8  # white noise gives 4, tissue about 1
_MIN_INTERIOR_FRACTION = 0.15
_MIN_HALF_TILE_UM = 112  # the ratio is unreliable on a narrower region
_MIN_HALF_TILE_COVERAGE = 0.6


@dataclass(frozen=True)
class FocusDetail:
    """The mean absolute Laplacian of the green channel, which both stains absorb."""

    fine: float
    coarse: float
    includes_edges: bool

    @property
    def is_blurred(self) -> bool:
        """Uses the ratio of the scales, because pale or smooth tissue has low contrast at both."""
        ratio = _MIN_FRAGMENT_RATIO if self.includes_edges else _MIN_RATIO
        return self.fine < _NOISE_FLOOR + ratio * self.coarse

    @property
    def is_noise(self) -> bool:
        return self.fine > _NOISE_RATIO * self.coarse and not self.is_blurred


def find_blurred_tiles(rgb: Pixels, foreground: Mask, spacing_um: float) -> Booleans:
    """Return whether each tile in the stack `rgb` is blurred as a whole, or in a half that is mostly tissue.

    Without the halves, a blurred area that is not aligned with the grid would exclude only its central tiles.
    """
    is_blurred = np.array([detail.is_blurred for detail in measure_details(rgb, foreground)])
    height, width = (side // 2 for side in rgb.shape[1:3])
    if min(height, width) * spacing_um >= _MIN_HALF_TILE_UM and min(height, width) >= MIN_SIDE_PX:
        for half in (np.s_[:, :height], np.s_[:, height:], np.s_[:, :, :width], np.s_[:, :, width:]):
            mask = np.ascontiguousarray(foreground[half])
            is_blurred |= (compute_coverages(mask) >= _MIN_HALF_TILE_COVERAGE) & [
                detail.is_blurred for detail in measure_details(rgb[half], mask)
            ]
    return is_blurred


def measure_details(rgb: Pixels, foreground: Mask) -> list[FocusDetail]:
    """Return the detail of each tile in the stack `rgb`.

    Only the interior of `foreground` is measured if it is large enough, because a blurred area can have a
    sharp edge.
    """
    height, width = (side - side % _COARSE_DOWNSAMPLE for side in rgb.shape[1:3])
    green = np.ascontiguousarray(rgb[:, :height, :width, 1])
    interior = _filter_stack(
        downsample_stack(foreground, _COARSE_DOWNSAMPLE),
        lambda strip: cv2.erode(find_pixels_above(strip, 0.5), make_square_kernel(3)),
    )
    is_fragmented = compute_coverages(interior) < _MIN_INTERIOR_FRACTION
    interior[is_fragmented] = 255
    fine = _compute_mean_laplacians(
        green, interior.repeat(_COARSE_DOWNSAMPLE, axis=2).repeat(_COARSE_DOWNSAMPLE, axis=1)
    )
    return list(
        map(
            FocusDetail,
            fine,
            _compute_mean_laplacians(downsample_stack(green, _COARSE_DOWNSAMPLE), interior),
            is_fragmented.tolist(),
        )
    )


def is_smooth(rgb: Pixels, foreground: Mask) -> bool:
    """Return whether the interior of `foreground` is as uniform as a pen stroke."""
    interior = np.asarray(cv2.erode(foreground, make_square_kernel(5), borderValue=(0,)), np.uint8)
    if compute_coverage(interior) <= compute_coverage(foreground) / 3:
        return False
    return _compute_mean_laplacians(rgb[None, ..., 1], interior[None])[0] < 2 * _NOISE_FLOOR


def _compute_mean_laplacians(grey: Pixels, mask: Mask) -> list[float]:
    magnitudes = np.abs(_filter_stack(grey, lambda strip: cv2.Laplacian(strip, cv2.CV_16S))) * (mask > 0)
    return list(
        (magnitudes.sum(axis=(1, 2), dtype=np.int64) / (compute_coverages(mask) * mask[0].size)).tolist()
    )


def _filter_stack(stack: Pixels, apply_filter: Callable[[Pixels], np.ndarray]) -> np.ndarray:
    """Apply a 3 × 3 filter to the whole `stack` in one call, with reflected rows between the images."""
    padded = np.pad(stack, ((0, 0), (1, 1), (0, 0)), mode="reflect")
    return apply_filter(padded.reshape(-1, stack.shape[2])).reshape(padded.shape)[:, 1:-1]
