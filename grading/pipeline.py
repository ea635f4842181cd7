"""Computes a slide's grade from its tile map. The manifest selects the stages."""

from dataclasses import dataclass, replace

import numpy as np
from shapely.geometry.base import BaseGeometry

from grading.bundles.manifest import Manifest
from grading.errors import RefusedError
from grading.inference.prediction import Model, ProgressCallback, predict_tile_map
from grading.inference.tile_source import TileSource
from grading.quality import checks
from grading.quality.checks import Exclusion, get_stain_review_reason
from grading.scoring.cleanup import find_highest_region_threshold, remove_small_regions
from grading.scoring.excluded_areas import find_marginal_ink
from grading.scoring.figures import (
    SlideMeasurements,
    apply_label,
    classify_tiles,
    compute_necrosis_score,
    get_score_review_reason,
    measure_areas,
)
from grading.scoring.negative_label import get_negative_review_reason
from grading.scoring.regions import PredictedRegions, build_regions
from grading.scoring.slide_features import compute_slide_features
from grading.scoring.tile_map import TileClassification, TileMap
from grading.slide import Slide, Spacing

# Incremented when `compute_grade` can give another label for the same tiles, so that stored results are checked again.
RULE_REVISION = 2


@dataclass(frozen=True)
class Grade:
    """The result for one slide. With a `review_reason` ("kind: details") it has no label and no score."""

    review_reason: str | None
    is_unfit: bool  # the model cannot classify this tissue, so the areas are unreliable
    probability: float | None
    figures: SlideMeasurements
    classification: TileClassification
    outlines: PredictedRegions
    tiles: TileMap
    likely_label: str | None  # the most probable label, also if it is withheld; None on unfamiliar tissue
    excluded_mm2: float  # tissue that was not classified


def grade_slide(
    slide: Slide,
    model: Model,
    mpp: float | None = None,
    within: BaseGeometry | None = None,
    progress: ProgressCallback | None = None,
) -> Grade:
    """Run inference on `slide`, optionally only `within` outlines, and return its grade."""
    return compute_grade(
        predict_tile_map(open_tiles(slide, model.manifest, mpp, within), model, progress), model, within
    )


def open_tiles(
    slide: Slide, manifest: Manifest, mpp: float | None = None, within: BaseGeometry | None = None
) -> TileSource:
    """Find the tissue of `slide`, run the slide checks, and return its tiles."""
    return TileSource(slide, resolve_spacing(slide, mpp), manifest.tiling, manifest.preprocessing, within)


def resolve_spacing(slide: Slide, mpp: float | None) -> Spacing:
    """Return the pixel size to grade with. `mpp` never replaces a measured size, so it is safe in a mixed batch."""
    if mpp is not None and (slide.spacing is None or slide.spacing.nominal):
        return Spacing(mpp, mpp)
    if slide.spacing is None:
        raise RefusedError("The slide has no believable pixel size. Give it in µm with --mpp.")
    return slide.spacing


def compute_grade(
    tiles: TileMap, model: Model, within: BaseGeometry | None = None, probability: float | None = None
) -> Grade:
    """Return the grade of `tiles`. Cross-validation passes the out-of-fold slide `probability`."""
    manifest = model.manifest
    if not tiles.graded.any():
        raise RefusedError(_describe_empty_slide(tiles, within))
    tile_probabilities = tiles.get_positive_probability(manifest)
    classification = classify_tiles(tiles, manifest, within is not None)
    if probability is None and model.wide_and_deep:
        probability = model.wide_and_deep.predict_probability(compute_slide_features(tile_probabilities))
    elif probability is None:
        probability = find_highest_region_threshold(tile_probabilities, tiles.area_mm2, manifest.cleanup)

    figures = measure_areas(classification)
    familiar = replace(
        classification,
        positive=remove_small_regions(
            classification.positive & ~tiles.unfamiliar, tiles.area_mm2, manifest.cleanup
        ),
    )
    unfit_reason = _check_tissue(tiles, manifest)
    reason = unfit_reason or _check_label(probability, figures, float(tiles.area_mm2.sum()), manifest)
    if reason is None and (probability or 0) >= manifest.decision.review_high:
        reason = unfit_reason = _check_regions_are_familiar(figures, measure_areas(familiar))
    elif reason is None:
        reason = get_negative_review_reason(tiles, classification.positive, manifest)
    if reason is None and probability is not None:
        decision = manifest.decision
        label = decision.positive_label if probability >= decision.review_high else decision.negative_label
        figures = apply_label(figures, label, decision.positive_label, manifest.necrosis)
    else:
        classification = familiar
        figures = measure_areas(replace(classification, viable=None) if unfit_reason else classification)
    is_unfamiliar = bool(_check_familiarity(tiles, manifest)) or (reason or "").startswith(
        "unfamiliar tissue"
    )
    return Grade(
        review_reason=reason,
        is_unfit=unfit_reason is not None,
        probability=probability,
        figures=figures,
        classification=classification,
        outlines=build_regions(classification, tile_probabilities, within),
        tiles=tiles,
        likely_label=None if is_unfamiliar else _get_likely_label(probability, manifest),
        excluded_mm2=round(float(tiles.excluded_area_mm2.sum()), 6),
    )


def count_exclusions(tiles: TileMap) -> dict[Exclusion, int]:
    """Return the number of tiles for each exclusion. Graded tiles count as `Exclusion.NONE`."""
    values, counts = np.unique(tiles.exclusions[tiles.exclusions > 0], return_counts=True)
    excluded = zip(map(Exclusion, values.tolist()), counts.tolist(), strict=True)
    return {Exclusion.NONE: int(tiles.graded.sum()), **dict(excluded)}


def _describe_empty_slide(tiles: TileMap, within: BaseGeometry | None) -> str:
    excluded = [f"{kind.description} ({count})" for kind, count in count_exclusions(tiles).items() if kind]
    if (tiles.exclusions[tiles.exclusions > 0] != Exclusion.SPARSE).any():
        return f"Every tile with tissue was left out: {', '.join(excluded)}"
    return "No tile has enough tissue" + (
        "" if within is None else " and lies at least half inside the outlines"
    )


def _check_tissue(tiles: TileMap, manifest: Manifest) -> str | None:
    without_margin = replace(tiles, exclusions=tiles.exclusions * ~find_marginal_ink(tiles))
    if description := checks.get_exclusion_review_reason(count_exclusions(without_margin)):
        return f"too much left out: {description}"
    if reason := _check_familiarity(tiles, manifest):
        return reason
    if tiles.area_mm2.sum() < manifest.decision.min_tissue_mm2:
        return f"too little tissue: {tiles.area_mm2.sum():.2f} mm²"
    return None


def _check_familiarity(tiles: TileMap, manifest: Manifest) -> str | None:
    unfamiliar_fraction = tiles.unfamiliar.sum() / tiles.graded.sum()
    if reason := get_stain_review_reason(
        tiles.stain_warning, unfamiliar_fraction if manifest.familiarity else None
    ):
        return reason
    if manifest.familiarity and unfamiliar_fraction > manifest.familiarity.max_unfamiliar_fraction:
        return f"unfamiliar tissue: {unfamiliar_fraction:.0%} of the tiles are unlike the model's training tissue"
    return None


def _get_likely_label(probability: float | None, manifest: Manifest) -> str | None:
    if probability is None:
        return None
    decision = manifest.decision
    boundary = 0.5 if decision.wide_and_deep else manifest.threshold
    is_positive = probability >= min(max(boundary, decision.review_low), decision.review_high)
    return decision.positive_label if is_positive else decision.negative_label


def _check_regions_are_familiar(figures: SlideMeasurements, familiar: SlideMeasurements) -> str | None:
    def get_finding(candidate: SlideMeasurements) -> tuple[bool, int]:
        return candidate.positive_mm2 > 0, compute_necrosis_score(candidate.necrosis_percent or 0)

    if get_finding(figures) == get_finding(familiar):
        return None
    return "unfamiliar tissue: the result rests on tiles that are unlike the model's training tissue"


def _check_label(
    probability: float | None, figures: SlideMeasurements, tissue_mm2: float, manifest: Manifest
) -> str | None:
    decision = manifest.decision
    if probability is None:
        return "too little tissue: no piece is as large as the smallest region"
    is_positive = probability >= decision.review_high
    contradicts_regions = not decision.wide_and_deep and is_positive != (figures.positive_mm2 > 0)
    if contradicts_regions or decision.review_low <= probability < decision.review_high:
        return f"too close to call: the probability of {decision.positive_label} is {probability:.2f}"
    if not is_positive and tissue_mm2 < decision.min_negative_tissue_mm2:
        return f"too little tissue: {tissue_mm2:.2f} mm² cannot rule out {decision.positive_label}"
    return get_score_review_reason(figures, manifest.necrosis) if manifest.necrosis else None
