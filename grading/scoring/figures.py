"""Derives a slide's figures from its tile classes, and a sarcoma grade from those."""

from typing import Literal

import numpy as np

from grading.arrays import Booleans
from grading.bundles.manifest import FrozenModel, Manifest, NecrosisScoring
from grading.scoring.cleanup import remove_small_regions
from grading.scoring.tile_map import TileClassification, TileMap

Scheme = Literal["fnclcc", "canine"]


class SlideMeasurements(FrozenModel):
    """The label, areas and score of a slide or a patient. The field names are stored in run records."""

    label: str | None = None
    positive_fraction: float  # of the graded tissue
    positive_mm2: float
    tumour_mm2: float | None = None  # necrotic and viable
    necrosis_percent: float | None = None  # of tumour
    necrosis_score: int | None = None


def classify_tiles(tiles: TileMap, manifest: Manifest, is_within_tumour: bool) -> TileClassification:
    """Apply the manifest's threshold and clean-up to `tiles`."""
    is_above = tiles.get_positive_probability(manifest) >= manifest.threshold
    positive = remove_small_regions(is_above, tiles.area_mm2, manifest.cleanup)
    return TileClassification(
        tiles.grid, tiles.area_mm2, positive, _find_viable_tiles(tiles, manifest, is_within_tumour)
    )


def _find_viable_tiles(tiles: TileMap, manifest: Manifest, is_within_tumour: bool) -> Booleans | None:
    if manifest.necrosis is None:
        return None
    if not manifest.necrosis.viable_classes:
        return tiles.graded if is_within_tumour else None
    viable = tiles.probabilities[..., manifest.get_class_indices(manifest.necrosis.viable_classes)].sum(
        axis=-1
    )
    return np.asarray(viable >= 1 - tiles.get_positive_probability(manifest) - viable - 1e-6, bool)


def measure_areas(classification: TileClassification) -> SlideMeasurements:
    """Return the areas of `classification`, without label and score."""
    tile_mm2 = classification.area_mm2 * classification.positive
    positive = float(tile_mm2.sum())
    tumour = (
        None
        if classification.viable is None
        else positive + float((classification.area_mm2 - tile_mm2)[classification.viable].sum())
    )
    return build_figures(positive, float(classification.area_mm2.sum()), tumour)


def build_figures(positive_mm2: float, tissue_mm2: float, tumour_mm2: float | None) -> SlideMeasurements:
    """Return the figures that follow from three areas, without label and score."""
    return SlideMeasurements(
        positive_fraction=round(positive_mm2 / tissue_mm2, 6) if tissue_mm2 else 0,
        positive_mm2=round(positive_mm2, 6),
        tumour_mm2=None if tumour_mm2 is None else round(tumour_mm2, 6),
        necrosis_percent=round(100 * positive_mm2 / tumour_mm2, 4) if tumour_mm2 else None,
    )


def apply_label(
    figures: SlideMeasurements, label: str | None, positive_label: str, scoring: NecrosisScoring | None
) -> SlideMeasurements:
    """Return `figures` with `label`, and with a necrosis score if there is enough tumour and the areas agree."""
    labelled, percent = figures.model_copy(update={"label": label}), figures.necrosis_percent
    has_enough_tumour = scoring is not None and (figures.tumour_mm2 or 0) >= scoring.min_tumour_mm2
    if (
        label is None
        or percent is None
        or not has_enough_tumour
        or contradicts_areas(labelled, positive_label)
    ):
        return labelled
    return labelled.model_copy(update={"necrosis_score": compute_necrosis_score(percent)})


def contradicts_areas(figures: SlideMeasurements, positive_label: str) -> bool:
    """Return whether the label is positive without a positive area, or negative with one."""
    return figures.label is not None and (figures.positive_mm2 > 0) != (figures.label == positive_label)


def compute_necrosis_score(percent: float, scheme: Scheme = "fnclcc") -> int:
    """Return 0, 1 or 2 for `percent` necrosis. The schemes differ only at exactly 50%."""
    if percent == 0:
        return 0
    return 1 if percent < 50 or (percent == 50 and scheme == "canine") else 2


def get_score_review_reason(figures: SlideMeasurements, scoring: NecrosisScoring) -> str | None:
    """Return the reason to withhold the necrosis score, or None."""
    if figures.tumour_mm2 is None:
        return None
    if figures.necrosis_percent is None or figures.tumour_mm2 < scoring.min_tumour_mm2:
        return (
            f"too little tumour: {figures.tumour_mm2:.2f} mm², and a score needs {scoring.min_tumour_mm2:g}"
        )
    if abs(figures.necrosis_percent - 50) < 100 * scoring.review_margin:
        return f"too close to call: {figures.necrosis_percent:.0f}% of the tumour is necrotic; the cut-off is 50%"
    return None


def compute_sarcoma_grade(scheme: Scheme, differentiation: int, mitoses: int, necrosis_percent: float) -> int:
    """Return the grade, 1 to 3. `mitoses` is the count in ten high-power fields."""
    total = differentiation + min(mitoses // 10, 2) + 1 + compute_necrosis_score(necrosis_percent, scheme)
    return 1 if total <= 3 else 2 if total <= 5 else 3
