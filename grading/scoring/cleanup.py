"""Spatial smoothing of tile probabilities, and removal of small positive regions."""

from bisect import bisect_left

import cv2
import numpy as np

from grading.arrays import Booleans, Doubles, Floats, Integers
from grading.bundles.manifest import CleanupSettings

_INVERSION_STEP_COUNT = 100


def label_regions(mask: Booleans, connectivity: int = 8) -> tuple[int, Integers]:
    """Return the number of connected regions, and each tile's region label: from 1, or 0 outside `mask`."""
    count, labels = cv2.connectedComponents(mask.astype(np.uint8), connectivity=connectivity)
    return count - 1, labels.astype(np.int64)


def smooth_probabilities(probabilities: Floats, neighbour_weight: float) -> Floats:
    """Return `probabilities` (rows, columns, classes) with each graded tile blended with its graded neighbours."""
    if not neighbour_weight:
        return probabilities
    kernel = np.full((3, 3), neighbour_weight, np.float32)
    kernel[1, 1] = 1
    sums = cv2.filter2D(np.nan_to_num(probabilities), -1, kernel, borderType=cv2.BORDER_CONSTANT)
    totals = np.where(np.isnan(probabilities[..., :1]), np.nan, sums.sum(axis=-1, keepdims=True))
    return np.asarray(sums / totals, np.float32)


def invert_smoothing(blended: Floats, neighbour_weight: float) -> Floats:
    """Estimate the probabilities before blending, by projected Richardson iteration."""
    estimate = blended
    for _ in range(_INVERSION_STEP_COUNT if neighbour_weight else 0):
        estimate = np.maximum(estimate + blended - smooth_probabilities(estimate, neighbour_weight), 0)
        estimate /= estimate.sum(axis=-1, keepdims=True)
    return estimate


def remove_small_regions(positive: Booleans, area_mm2: Doubles, cleanup: CleanupSettings) -> Booleans:
    """Return the mask `positive` without the regions that are smaller than `cleanup` allows."""
    _, labels = label_regions(positive)
    is_retained = np.bincount(labels.ravel(), area_mm2.ravel()) >= cleanup.min_region_mm2 - 1e-9
    if cleanup.remove_isolated:
        is_retained &= np.bincount(labels.ravel()) > 1
    return np.asarray(is_retained[labels] & positive, bool)


def find_highest_region_threshold(
    probability: Floats, area_mm2: Doubles, cleanup: CleanupSettings
) -> float | None:
    """Return the highest threshold at which a region remains after clean-up, or None if there is none."""
    thresholds = list(np.unique(probability[np.isfinite(probability)]))
    count_with_region = bisect_left(
        thresholds,
        True,
        key=lambda threshold: not remove_small_regions(probability >= threshold, area_mm2, cleanup).any(),
    )
    return float(thresholds[count_with_region - 1]) if count_with_region else None
