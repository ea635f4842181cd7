"""Scores a tile's resemblance to H&E tissue, as opposed to pen or debris.

Duran-Lopez et al. name the three factors (coverage, hue, dispersion); the formula is specific to slidegrade.
"""

import cv2
import numpy as np

from grading.arrays import Booleans, Pixels

# OpenCV's hue range is 0 to 180. The stain's range wraps from violet through pink to red.
_STAIN_HUE_START, _STAIN_HUE_END = 120, 8
_MIN_SATURATION = 12  # hue is unreliable below this saturation
_MIN_BRIGHTNESS = 40  # or below this brightness
_FULL_SCORE_COVERAGE = 0.25
_FULL_SCORE_DISPERSION = 16.0  # the summed deviations of saturation and brightness; lower for ink


def compute_tile_score(rgb: Pixels, tissue_mask: Booleans) -> float:
    """Return the product of the three factors, from 0 to 1. `tissue_mask` may be smaller than `rgb`."""
    mask = np.ascontiguousarray(tissue_mask, np.uint8)
    if mask.shape != rgb.shape[:2]:
        mask = np.asarray(cv2.resize(mask, rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST), np.uint8)
    hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)
    hue, saturation, brightness = cv2.split(hsv)
    has_hue = (saturation >= _MIN_SATURATION) & (brightness >= _MIN_BRIGHTNESS)
    # A coarse mask includes lumens and fat, which are neither stain nor ink.
    is_foreground = (mask > 0) & (has_hue | (brightness < 200))
    foreground_count = np.count_nonzero(is_foreground)
    if not foreground_count:
        return 0.0
    stained_count = np.count_nonzero(
        is_foreground & has_hue & ((hue >= _STAIN_HUE_START) | (hue <= _STAIN_HUE_END))
    )
    dispersion = float(cv2.meanStdDev(hsv, mask=is_foreground.view(np.uint8))[1][1:].sum())
    coverage = np.count_nonzero(mask) / mask.size
    return float(
        min(1, coverage / _FULL_SCORE_COVERAGE)
        * stained_count
        / foreground_count
        * min(1, dispersion / _FULL_SCORE_DISPERSION)
    )
