"""Finds the student's tiles whose misclassification could change the slide's label or score."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from grading.arrays import Booleans, Floats
from grading.bundles.manifest import Manifest, NecrosisScoring
from grading.scoring.cleanup import find_highest_region_threshold, remove_small_regions
from grading.scoring.figures import (
    classify_tiles,
    compute_necrosis_score,
    get_score_review_reason,
    measure_areas,
)
from grading.scoring.negative_label import get_confident_probability, get_model_review_reason
from grading.scoring.slide_features import compute_slide_features
from grading.scoring.tile_map import TileClassification, TileMap
from grading.scoring.wide_deep import WideAndDeep

_MAX_BIAS_DEVIATIONS = 2  # the assumed bound on a bias common to all tiles, in standard deviations


@dataclass(frozen=True)
class DecisiveTileFinder:
    """Tests the sensitivity of a slide's result to a bias in the student's predictions."""

    manifest: Manifest
    wide_and_deep: WideAndDeep | None = None
    is_within_tumour: bool = False

    def find_tiles(self, tiles: TileMap, uncertainties: Floats) -> Booleans:
        """Return the mask of tiles to verify. `tiles` is unblended; `uncertainties` is 0 where the teacher ran."""
        positive_classes, scoring = self.manifest.positive_classes, self.manifest.necrosis
        shifts = (-_MAX_BIAS_DEVIATIONS, 0, _MAX_BIAS_DEVIATIONS)
        maps = [self._add_log_odds(tiles, positive_classes, shift * uncertainties) for shift in shifts]
        lower, expected, upper = probability_maps = [
            shifted.get_positive_probability(self.manifest) for shifted in maps
        ]
        decision = self.manifest.decision
        review_limits = decision.review_low, decision.review_high
        if self.wide_and_deep:
            slide_probabilities = [
                self.wide_and_deep.predict_probability(compute_slide_features(probabilities))
                for probabilities in probability_maps
            ]
            if any(min(slide_probabilities) < limit <= max(slide_probabilities) for limit in review_limits):
                return uncertainties > 0
            # A positive label also requires a region that is familiar to the teacher.
            region_thresholds: tuple[float, ...] = (
                (self.manifest.threshold,) if slide_probabilities[1] >= review_limits[1] else ()
            )
            probability = slide_probabilities[1]
        else:
            region_thresholds = review_limits
            probability = (
                find_highest_region_threshold(expected, tiles.area_mm2, self.manifest.cleanup) or 0.0
            )
        decisive = np.zeros(uncertainties.shape, bool)
        if probability < decision.review_low and not get_model_review_reason(self.manifest):
            # The negative label is withheld for a region, a confident tile or an unfamiliar area.
            region_thresholds = (*region_thresholds, self.manifest.threshold)
            peaks = maps[-1].get_peak_probabilities(self.manifest)
            decisive |= (peaks >= get_confident_probability(self.manifest)) | _add_neighbours(
                tiles.unfamiliar
            )
        for threshold in region_thresholds:
            decisive |= self._find_region_tiles(
                tiles, uncertainties == 0, lower >= threshold, upper >= threshold, threshold
            )
        if scoring:
            if scoring.viable_classes:
                maps += [
                    self._add_log_odds(tiles, scoring.viable_classes, shift * uncertainties)
                    for shift in shifts[::2]
                ]
            decisive |= self._find_score_tiles(maps, scoring)
        return decisive & (uncertainties > 0)

    def _add_log_odds(self, tiles: TileMap, classes: tuple[str, ...], log_odds: Floats) -> TileMap:
        shifted = tiles.probabilities.astype(np.float64)
        shifted[..., self.manifest.get_class_indices(classes)] *= np.exp(np.clip(log_odds, -50, 50))[
            ..., None
        ]
        shifted /= shifted.sum(axis=-1, keepdims=True)
        return replace(tiles, probabilities=shifted.astype(np.float32)).blend_neighbours(self.manifest)

    def _find_region_tiles(
        self,
        tiles: TileMap,
        is_verified: Booleans,
        certainly_positive: Booleans,
        possibly_positive: Booleans,
        threshold: float,
    ) -> Booleans:
        """Return the tiles that may form a region at `threshold`, unless the teacher has confirmed a familiar one."""
        if remove_small_regions(
            certainly_positive & is_verified & ~tiles.unfamiliar, tiles.area_mm2, self.manifest.cleanup
        ).any():
            return np.zeros_like(is_verified)
        # A confirmed tile may be the edge of a focus that the student missed.
        confirmed = is_verified & (tiles.get_positive_probability(self.manifest) >= threshold)
        return self._add_blended_neighbours(
            remove_small_regions(possibly_positive, tiles.area_mm2, self.manifest.cleanup)
        ) | _add_neighbours(confirmed)

    def _find_score_tiles(self, maps: list[TileMap], scoring: NecrosisScoring) -> Booleans:
        """Return the tiles whose category differs between `maps`, if the necrosis score differs too."""

        def get_score(classification: TileClassification) -> int | None:
            figures = measure_areas(classification)
            return (
                None
                if get_score_review_reason(figures, scoring)
                else compute_necrosis_score(figures.necrosis_percent or 0)
            )

        classifications = [classify_tiles(tiles, self.manifest, self.is_within_tumour) for tiles in maps]
        if len(set(map(get_score, classifications))) == 1:
            return np.zeros(maps[0].grid.shape, bool)
        categories = [
            np.where(classification.positive, 2, classification.viable)
            for classification in classifications
            if classification.viable is not None
        ]
        return self._add_blended_neighbours(np.ptp(categories, axis=0) > 0)

    def _add_blended_neighbours(self, tiles: Booleans) -> Booleans:
        return _add_neighbours(tiles) if self.manifest.neighbour_weight else tiles


def _add_neighbours(tiles: Booleans) -> Booleans:
    return np.asarray(cv2.dilate(tiles.astype(np.uint8), np.ones((3, 3), np.uint8)), bool)
