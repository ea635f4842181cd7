"""Searches between the grid's tiles for a small positive focus.

A focus of one tile's size that lies on a corner of the grid fills a quarter of four tiles, and none is positive.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from grading.arrays import Doubles, Floats
from grading.bundles.manifest import Manifest
from grading.scoring.negative_label import get_confident_probability, get_model_review_reason
from grading.scoring.tile_map import TileMap

_MIN_FOCUS_UM = 256  # a focus of this size always contains a whole tile of half its size
_MAX_START_COUNT = 6
_MIN_START_PROBABILITY = 0.005
_MIN_GAIN = 5  # a low probability is pursued if it is this multiple of the median or of the last step
_STEPS = (0.5, 0.25, 0.125)  # in tiles
_DIRECTIONS = np.array([offset for offset in product((-1, 0, 1), repeat=2) if any(offset)])


def search_shifted_tiles(tiles: TileMap, manifest: Manifest, classify: Callable[[Doubles], Floats]) -> Floats:
    """Return the peak probabilities of `tiles`, raised where hill climbing finds a more positive shifted tile.

    `classify` maps fractional (row, column) positions to positive probabilities, with 0 for unusable tiles.
    """
    peaks = tiles.get_peak_probabilities(manifest).copy()
    confident_probability = get_confident_probability(manifest)
    if (
        not tiles.graded.any()
        or tiles.grid.tile_um <= _MIN_FOCUS_UM / 2
        or get_model_review_reason(manifest)
        or (peaks >= confident_probability).any()
    ):
        return peaks
    # A tile that mixes two kinds of tissue is often unfamiliar, whatever its probability.
    priorities = np.nan_to_num(peaks) + _MIN_START_PROBABILITY * tiles.unfamiliar
    min_priority = min(_MIN_START_PROBABILITY, _MIN_GAIN * float(np.nanmedian(peaks)))
    for index in np.argsort(-priorities, axis=None, kind="stable")[:_MAX_START_COUNT].tolist():
        if priorities.flat[index] <= min_priority:
            break
        position, best_probability = (
            np.array(divmod(index, peaks.shape[1]), np.float64),
            float(peaks.flat[index]),
        )
        for step in _STEPS:
            candidates = np.clip(position + step * _DIRECTIONS, 0, np.subtract(peaks.shape, 1))
            probabilities, previous_probability = classify(candidates), best_probability
            if probabilities.max() > best_probability:
                position, best_probability = candidates[probabilities.argmax()], float(probabilities.max())
            if best_probability >= confident_probability or best_probability < min(
                _MIN_START_PROBABILITY / step**2, _MIN_GAIN * previous_probability
            ):
                break
        peaks.flat[index] = best_probability
        if best_probability >= confident_probability:
            break
    return peaks
