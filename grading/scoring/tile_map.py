"""The per-tile results of a slide. All later stages use these, and read no pixels."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from grading.arrays import Booleans, Doubles, Floats
from grading.bundles.manifest import Manifest
from grading.quality.checks import Exclusion, StainWarning
from grading.scoring.cleanup import smooth_probabilities
from grading.tissue.tiling import Grid

_SPARSE_TISSUE_FRACTION = 0.2  # an estimate: by default a sparse tile has from 12.5% to 25% tissue


@dataclass(frozen=True)
class TileMap:
    """The network's outputs, as arrays with the shape of `grid`."""

    grid: Grid
    probabilities: Floats  # with a last axis of classes; NaN where no tile was graded
    area_mm2: Doubles  # 0 where no tile was graded
    unfamiliar: Booleans
    exclusions: NDArray[np.uint8]  # values of `grading.quality.checks.Exclusion`
    stain_warning: StainWarning = StainWarning.NONE
    # The highest positive probability before blending, of each tile or of a shifted tile that overlaps it.
    # None if `probabilities` are unblended and no shifted tile was classified.
    peak_probabilities: Floats | None = None

    @property
    def graded(self) -> Booleans:
        return self.area_mm2 > 0

    @property
    def excluded_area_mm2(self) -> Doubles:
        """The area of each tile that has tissue and was not classified."""
        fractions = np.where(
            self.exclusions == Exclusion.SPARSE, _SPARSE_TISSUE_FRACTION, self.exclusions > 0
        )
        return np.asarray(np.where(self.graded, 0, fractions * self.grid.compute_areas_mm2()), np.float64)

    def clear_sparse_edges(self) -> Self:
        """Return the map with sparse tiles as glass where they are only the edge of a larger piece of tissue."""
        is_sparse = self.exclusions == Exclusion.SPARSE
        is_tissue = self.graded | ((self.exclusions > 0) & ~is_sparse)
        is_edge = is_sparse & (cv2.dilate(is_tissue.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0)
        return replace(self, exclusions=self.exclusions * ~is_edge)

    def get_positive_probability(self, manifest: Manifest) -> Floats:
        """Return each tile's summed probability of the positive classes, or NaN if it was not graded."""
        total = self.probabilities[..., manifest.positive_indices].sum(axis=-1)
        return np.asarray(np.minimum(total, 1), np.float32)

    def get_peak_probabilities(self, manifest: Manifest) -> Floats:
        """Return each tile's highest positive probability before blending."""
        return (
            self.get_positive_probability(manifest)
            if self.peak_probabilities is None
            else self.peak_probabilities
        )

    def blend_neighbours(self, manifest: Manifest) -> Self:
        """Return the map with `manifest.neighbour_weight` applied, keeping the unblended peaks."""
        return replace(
            self,
            probabilities=smooth_probabilities(self.probabilities, manifest.neighbour_weight),
            peak_probabilities=self.get_peak_probabilities(manifest),
        )


@dataclass(frozen=True)
class TileClassification:
    """The class assigned to each tile, from which all areas are computed."""

    grid: Grid
    area_mm2: Doubles
    positive: Booleans
    viable: Booleans | None  # viable tumour, unless positive; None if the model cannot identify tumour
