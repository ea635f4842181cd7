"""The 18 slide features of Duran-Lopez et al. (2021), from a map of tile probabilities before clean-up."""

import itertools
import math

import cv2
import numpy as np
from numpy.typing import NDArray

from grading.arrays import Booleans, Floats

# The slice of the feature vector for each input of the Wide & Deep network.
INPUT_SLICES = {"MTR": slice(0, 1), "MPH": slice(1, 11), "LSRL": slice(11, 13), "MCC": slice(13, 18)}
FEATURE_COUNT = 18
LINK_RADII_TILES = (1.42, 2.83, 4.25, 5.66, 7.08)  # 1 to 5 tile diagonals

_BIN_EDGES = (np.arange(10, 21) / 20).astype(np.float32)
_BIN_CENTRES = np.arange(10.5, 20) / 20


def compute_slide_features(probabilities: Floats) -> Floats:
    """Return the feature vector of the tile grid `probabilities`, which is NaN where no tile was graded."""
    probabilities = probabilities.astype(np.float32, copy=False)
    tissue_count = probabilities.size - np.count_nonzero(np.isnan(probabilities))
    positive = probabilities >= 0.5
    positive_count = np.count_nonzero(positive)
    if not positive_count:
        return np.zeros(FEATURE_COUNT, np.float32)
    histogram = np.histogram(np.minimum(probabilities[positive], 1), _BIN_EDGES)[0] / tissue_count
    regression_line = np.polyfit(_BIN_CENTRES, histogram, 1)
    components = np.divide(_count_components(positive), positive_count)
    return np.concatenate([[positive_count / tissue_count], histogram, regression_line, components]).astype(
        np.float32
    )


def _count_components(positive: Booleans) -> list[int]:
    """Return the component count at each link radius, merging the previous radius's components incrementally."""
    max_offset = math.floor(LINK_RADII_TILES[-1])
    left, top, width, height = cv2.boundingRect(positive.view(np.uint8))
    padded = np.pad(positive[top : top + height, left : left + width], max_offset)
    label_count, labelled = cv2.connectedComponents(padded.view(np.uint8), connectivity=8)
    groups = np.asarray(labelled, np.int32).ravel()
    cells = np.flatnonzero(groups)
    counts = [label_count - 1]
    for inner, outer in itertools.pairwise(LINK_RADII_TILES):
        parents = np.arange(label_count, dtype=np.int32)
        cell_groups = groups[cells]
        # Any link between two groups has an end outside the largest one, which can be most of the slide.
        outside = cell_groups != np.bincount(cell_groups).argmax()
        starts, start_groups = cells[outside], cell_groups[outside]
        for row_offset, column_offset in itertools.product(range(-max_offset, max_offset + 1), repeat=2):
            if inner < math.hypot(row_offset, column_offset) <= outer:
                neighbour_groups = groups[starts + (row_offset * padded.shape[1] + column_offset)]
                linked = (neighbour_groups != 0) & (neighbour_groups != start_groups)
                _merge_pairs(parents, start_groups[linked], neighbour_groups[linked])
        groups[cells] = parents[cell_groups]
        counts.append(counts[-1] - int(np.count_nonzero(parents != np.arange(label_count))))
    return counts


def _merge_pairs(parents: NDArray[np.int32], first: NDArray[np.int32], second: NDArray[np.int32]) -> None:
    """Vectorised union-find: unite each pair of `first` and `second`, with full path compression in `parents`."""
    while len(first):
        first, second = parents[first], parents[second]
        is_disjoint = first != second
        first, second = first[is_disjoint], second[is_disjoint]
        if not len(first):
            return
        np.minimum.at(parents, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(grandparents := parents[parents], parents):
            parents[:] = grandparents
