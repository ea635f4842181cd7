"""The conditions under which a slide may get its model's negative label."""

import numpy as np

from grading.arrays import Booleans
from grading.bundles.manifest import MIN_POSITIVE_PATIENT_COUNT, Manifest
from grading.quality.checks import Exclusion
from grading.scoring.excluded_areas import find_unclassified_areas, find_unfamiliar_areas
from grading.scoring.tile_map import TileMap

_CONFIDENT_PROBABILITY = 0.75


def get_confident_probability(manifest: Manifest) -> float:
    """Return the probability from which a single tile withholds the negative label."""
    return max(manifest.threshold, _CONFIDENT_PROBABILITY)


def get_negative_review_reason(tiles: TileMap, regions: Booleans, manifest: Manifest) -> str | None:
    """Return the reason to withhold the negative label, or None. `regions` is the positive mask after clean-up."""
    return (
        _check_positive_tiles(tiles, regions, manifest)
        or _check_excluded_areas(tiles, manifest)
        or _check_unfamiliar_areas(tiles)
        or get_model_review_reason(manifest)
    )


def get_model_review_reason(manifest: Manifest) -> str | None:
    """Return the review reason that replaces this model's negative label on every slide, if there is one."""
    decision = manifest.decision
    if manifest.familiarity is None:
        return (
            f"model not validated: {manifest.name} cannot detect unfamiliar tissue, which the label "
            f"'{decision.negative_label}' requires. Run `slidegrade models fit`"
        )
    if decision.rule_out_label is not None and decision.sensitivity_validation is None:
        return (
            f"model not validated: the label '{decision.rule_out_label}' requires a sensitivity of 95% with 95% "
            f"confidence on at least {MIN_POSITIVE_PATIENT_COUNT} held-out positive patients, "
            f"which {manifest.name} has not shown"
        )
    return None


def _check_positive_tiles(tiles: TileMap, regions: Booleans, manifest: Manifest) -> str | None:
    label = manifest.decision.positive_label
    if regions.any():
        return f"positive tiles: regions of {tiles.area_mm2[regions].sum():.2f} mm² are predicted as {label}"
    peaks = tiles.get_peak_probabilities(manifest)
    row, column = divmod(int(np.nanargmax(peaks)), peaks.shape[1])
    if peaks[row, column] < get_confident_probability(manifest):
        return None
    return (
        f"positive tiles: a focus too small for a region, {_format_location(tiles, row, column)}, is {label} "
        f"with a probability of {peaks[row, column]:.2f}"
    )


def _check_excluded_areas(tiles: TileMap, manifest: Manifest) -> str | None:
    mask = find_unclassified_areas(tiles, manifest) & ~tiles.graded
    if not mask.any():
        return None
    causes = " or ".join(Exclusion(value).description for value in np.unique(tiles.exclusions[mask]).tolist())
    return (
        f"tissue not classified: {tiles.excluded_area_mm2[mask].sum():.2f} mm², "
        f"{_format_location(tiles, *np.argwhere(mask)[0])}, is {causes}"
    )


def _check_unfamiliar_areas(tiles: TileMap) -> str | None:
    mask = find_unfamiliar_areas(tiles)
    if not mask.any():
        return None
    return (
        f"unfamiliar tissue: {tiles.area_mm2[mask].sum():.2f} mm², "
        f"{_format_location(tiles, *np.argwhere(mask)[0])}, is unlike the model's training tissue"
    )


def _format_location(tiles: TileMap, row: int, column: int) -> str:
    x, y, width, height = tiles.grid.get_box(row, column)
    return f"near x={x + width // 2} y={y + height // 2}"
