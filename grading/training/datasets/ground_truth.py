"""Compares a slide's grade with its ground truth. Does not require torch."""

from dataclasses import replace
from functools import partial

import numpy as np

from grading.arrays import Booleans, Integers, Pixels
from grading.bundles.manifest import Manifest
from grading.evaluation.samples import UNLABELLED, EvaluatedSlide, FractionAgreement, TilePredictions
from grading.inference.tile_source import TileSource
from grading.pipeline import Grade
from grading.readers.encoding import make_thumbnail
from grading.readers.sampling import read_scaled
from grading.scoring.figures import compute_necrosis_score, measure_areas
from grading.scoring.tile_map import TileClassification
from grading.tissue.tiling import Grid
from grading.training.datasets.dataset import NOT_POSITIVE, UNKNOWN, LabelledSlide, label_tiles

_OVERVIEW_PX = 512
_TILE_IMAGE_PX = 192
_MIN_LABELLED_FRACTION = 0.9  # of the tissue, for the annotations to count as a whole-slide measurement


def compare_with_ground_truth(
    slide: LabelledSlide, grade: Grade, manifest: Manifest, overview: Pixels
) -> EvaluatedSlide:
    """Return the evaluation case that pairs `grade` with the labels and areas of `slide`."""
    tiles = grade.tiles
    labels, _ = label_tiles(tiles.grid, tiles.graded, slide.areas, manifest)
    positive = np.isin(labels, manifest.positive_indices)
    is_familiar = None
    if manifest.familiarity:
        is_familiar = (
            tiles.unfamiliar.sum() / tiles.graded.sum() <= manifest.familiarity.max_unfamiliar_fraction
        )
    label = grade.figures.label
    return EvaluatedSlide(
        name=slide.name,
        patient=slide.patient,
        tiles=TilePredictions(
            tiles.get_positive_probability(manifest), manifest.threshold, grade.classification.positive
        ),
        truth=np.where(labels == UNKNOWN, UNLABELLED, positive),
        is_positive=slide.is_positive,
        probability=grade.probability,
        predicted_positive=None if label is None else label == manifest.decision.positive_label,
        is_familiar=None if is_familiar is None else bool(is_familiar),
        agreement=_measure_agreement(grade.classification, labels, positive, manifest),
        overview=overview,
        read_tile=partial(_read_tile, slide, tiles.grid),
    )


def resize_overview(source: TileSource) -> Pixels:
    return make_thumbnail(source.tissue.overview, _OVERVIEW_PX)


def _read_tile(slide: LabelledSlide, grid: Grid, row: int, column: int) -> Pixels:
    x, y, _, _ = grid.get_box(row, column)
    with slide.open() as reader:
        return read_scaled(reader, (x, y, grid.step_x_px, grid.step_y_px), (_TILE_IMAGE_PX, _TILE_IMAGE_PX))


def _measure_agreement(
    tile_classes: TileClassification, labels: Integers, positive: Booleans, manifest: Manifest
) -> FractionAgreement | None:
    """Compare necrosis as a fraction of tumour or, without tumour labels, the positive fraction of tissue."""
    area_mm2 = tile_classes.area_mm2 * (labels != UNKNOWN)
    if area_mm2.sum() < _MIN_LABELLED_FRACTION * tile_classes.area_mm2.sum():
        return None
    viable = np.isin(
        labels, manifest.get_class_indices(manifest.necrosis.viable_classes if manifest.necrosis else ())
    )
    predicted = measure_areas(replace(tile_classes, area_mm2=area_mm2))
    annotated = measure_areas(TileClassification(tile_classes.grid, area_mm2, positive, viable))
    has_tumour_labels = viable.any() or not (labels == NOT_POSITIVE).any()
    if tile_classes.viable is None or not has_tumour_labels:
        return FractionAgreement(annotated.positive_fraction, predicted.positive_fraction)
    true_percent, percent = annotated.necrosis_percent or 0, predicted.necrosis_percent or 0
    return FractionAgreement(
        true_percent / 100,
        percent / 100,
        compute_necrosis_score(true_percent),
        compute_necrosis_score(percent),
    )
