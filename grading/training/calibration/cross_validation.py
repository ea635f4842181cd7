"""Cross-validation, and the threshold, familiarity limits and review band derived from it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from grading.arrays import Booleans, Floats
from grading.bundles.bundle import Bundle
from grading.bundles.manifest import FamiliarityLimits, Manifest
from grading.errors import UsageError
from grading.evaluation.metrics import ConfusionMatrix, find_best_f1_threshold
from grading.evaluation.samples import EvaluatedSlide, Evaluation, TilePredictions
from grading.inference.prediction import Model
from grading.pipeline import compute_grade
from grading.quality.familiarity import FamiliarityModel
from grading.scoring.cleanup import (
    find_highest_region_threshold,
    label_regions,
    remove_small_regions,
    smooth_probabilities,
)
from grading.training.calibration.review_limits import (
    compute_familiarity_limits,
    compute_review_band,
    fit_familiarity,
    get_rule_out_threshold,
    validate_sensitivity,
)
from grading.training.calibration.slide_classifier import SlideClassifier, train_slide_classifier
from grading.training.datasets.dataset import UNKNOWN, SlideTiles
from grading.training.datasets.folds import assign_folds, split_by_fold
from grading.training.datasets.ground_truth import compare_with_ground_truth
from grading.training.datasets.simulated_maps import SlideMap
from grading.training.datasets.workspace import Workspace
from grading.training.options import TrainingOptions
from grading.training.recipe import FittedTileModel, Recipe

_MAX_FAMILIARITY_TILES = 20_000
_MAX_REGIONS_PER_SLIDE = 10
_MIN_POSITIVE_SLIDES = 4
_CONFIDENT_PROBABILITY = 0.9
_NEIGHBOUR_WEIGHTS = (0.0, 0.125, 0.25)

_ScoredCase = tuple[float | None, bool | None]  # a slide probability and the true label


@dataclass(frozen=True)
class _OperatingPoint:
    """The manifest fields that convert tile probabilities into classes."""

    threshold: float = 0.5
    neighbour_weight: float = 0.0


@dataclass(frozen=True, eq=False)
class _HeldOutPrediction:
    """The predictions for one slide by the model that was fitted without its fold."""

    tiles: SlideTiles
    fold: int
    probabilities: Floats  # shape (tiles, classes), before blending
    operating_point: _OperatingPoint
    tile_classes: TilePredictions
    distances: Floats
    variants: Mapping[str, TilePredictions]


def fit_familiarity_to_slides(
    fitted: FittedTileModel, slides: Sequence[SlideTiles], seed: int
) -> FamiliarityModel:
    """Fit the familiarity model to an evenly spaced sample of the tile features of `slides`."""
    samples = []
    for tiles in slides:
        features = fitted.predict(tiles).features
        assert features is not None
        samples.append(features[:: 1 + len(tiles) * len(slides) // _MAX_FAMILIARITY_TILES].copy())
    return fit_familiarity(np.concatenate(samples), seed)


def estimate_familiarity_limits(
    fitted: FittedTileModel, slides: Sequence[SlideTiles], options: TrainingOptions
) -> FamiliarityLimits:
    """Cross-validate the familiarity check alone, by patient. This needs no labels, but a fixed network."""
    patients = [tiles.slide.patient for tiles in slides]
    if len(set(patients)) < 2:
        raise UsageError(
            "Fitting the familiarity check requires slides of at least 2 patients, and there is 1"
        )
    folds = assign_folds(patients, [False] * len(slides), options.folds, options.seed)
    distances = []
    for training_slides, held_out in split_by_fold(slides, folds):
        familiarity = fit_familiarity_to_slides(fitted, training_slides, options.seed)
        for tiles in held_out:
            features = fitted.predict(tiles).features
            assert features is not None
            distances.append(familiarity.compute_distances(features))
    return compute_familiarity_limits(distances)


class CrossValidation:
    """Fits `recipe` once for each fold, and derives limits and metrics from the held-out predictions."""

    def __init__(self, slides: Sequence[SlideTiles], recipe: Recipe, workspace: Workspace) -> None:
        self._workspace, self._manifest, options = workspace, workspace.manifest, workspace.options
        self._positive_indices = self._manifest.positive_indices
        groups = [
            tiles.slide.patient if options.split_by == "patient" else tiles.slide.fingerprint
            for tiles in slides
        ]
        has_positive = [bool(workspace.is_positive(tiles.labels).any()) for tiles in slides]
        splits = split_by_fold(slides, assign_folds(groups, has_positive, options.folds, options.seed))
        self.method = f"{len(splits)} folds by {options.split_by}"
        self._predictions: list[_HeldOutPrediction] = []
        for fold, (training_slides, held_out) in enumerate(
            workspace.progress.track(splits, f"Folds by {options.split_by}")
        ):
            if not any(map(workspace.has_negative_tiles, training_slides)):
                raise UsageError(
                    "Every patient with negative tiles fell into one fold. Outline negative tissue on more "
                    "patients' slides, or choose another --seed or more --folds."
                )
            self._predict_fold(recipe.fit(training_slides, workspace), training_slides, held_out, fold)
        self.slide_classifier: SlideClassifier | None = None
        self._slide_probabilities: dict[_HeldOutPrediction, float] = {}  # from Wide & Deep
        if self._manifest.decision.wide_and_deep:
            self._add_slide_classifier()

    def build_calibrated_manifest(self, positive_patient_scores: Collection[float]) -> Manifest:
        """Return the manifest of the final model. `positive_patient_scores` must come from folds by patient."""
        operating_point = self._select_operating_point(
            {prediction.tiles: prediction.probabilities for prediction in self._predictions}
        )
        manifest = self._calibrate_manifest(
            self._predictions,
            operating_point,
            self.slide_classifier.negative_below if self.slide_classifier else None,
        )
        decision = validate_sensitivity(manifest.decision, positive_patient_scores)
        return manifest.model_copy(update={"decision": decision})

    def score_positive_patients(self, without_fold: int | None = None) -> list[float]:
        """Return, for each positive patient, the lowest held-out probability among their positive slides."""
        scores: dict[str, float] = {}
        for prediction in self._predictions:
            slide = prediction.tiles.slide
            if not slide.is_positive or prediction.fold == without_fold:
                continue
            score = (
                self._slide_probabilities[prediction]
                if self.slide_classifier
                else self._compute_slide_probability(prediction.tile_classes.probabilities, prediction.tiles)
            )
            if score is not None:
                scores[slide.patient] = min(score, scores.get(slide.patient, score))
        return list(scores.values())

    def build_evaluation(self) -> Evaluation:
        """Grade each fold as `grade` would, with limits that are derived from the other folds."""
        cases = []
        validated = validate_sensitivity(self._manifest.decision, self.score_positive_patients())
        for fold in sorted({prediction.fold for prediction in self._predictions}):
            fold_predictions = [prediction for prediction in self._predictions if prediction.fold == fold]
            manifest = self._calibrate_manifest(
                [prediction for prediction in self._predictions if prediction.fold != fold],
                fold_predictions[0].operating_point,
                self.slide_classifier.negative_below_by_fold.get(fold, 0.0)
                if self.slide_classifier
                else None,
            )
            # A fold gives the rule-out label only if the final model does, at a threshold from the other folds.
            decision = validated.model_copy(
                update=manifest.decision.model_dump(include={"review_low", "review_high"})
            )
            if validated.sensitivity_validation:
                bound = get_rule_out_threshold(self.score_positive_patients(without_fold=fold))
                decision = decision.model_copy(update={"review_low": min(decision.review_low, bound)})
            manifest = manifest.model_copy(update={"decision": decision})
            cases += [self._grade_slide(prediction, manifest) for prediction in fold_predictions]
        decision = self._manifest.decision
        return Evaluation(
            self._manifest.name,
            decision.positive_label,
            decision.negative_label,
            f"{self.method}. A fold's threshold comes from inner splits of its training slides; its review band "
            "and familiarity limit come from the other folds.",
            tuple(sorted(cases, key=lambda case: case.name)),
            tuple(self.slide_classifier.tables) if self.slide_classifier else (),
        )

    def _predict_fold(
        self, fitted: FittedTileModel, training_slides: list[SlideTiles], slides: list[SlideTiles], fold: int
    ) -> None:
        familiarity = fit_familiarity_to_slides(fitted, training_slides, self._workspace.options.seed)
        operating_point = self._select_operating_point(fitted.validation)
        variant_points = {
            name: self._select_operating_point(variant.validation)
            for name, variant in fitted.variants.items()
        }
        for tiles in slides:
            output = fitted.predict(tiles)
            assert output.features is not None
            variants = {
                name: self._classify_tiles(tiles, variant.predict(tiles).probabilities, variant_points[name])
                for name, variant in fitted.variants.items()
            }
            tile_classes = self._classify_tiles(tiles, output.probabilities, operating_point)
            distances = familiarity.compute_distances(output.features)
            self._predictions.append(
                _HeldOutPrediction(
                    tiles, fold, output.probabilities, operating_point, tile_classes, distances, variants
                )
            )

    def _blend_positive_probability(
        self, tiles: SlideTiles, probabilities: Floats, neighbour_weight: float
    ) -> Floats:
        """Return the summed probability of the positive classes on the grid, after blending."""
        blended = smooth_probabilities(tiles.scatter_to_grid(probabilities), neighbour_weight)
        return np.asarray(np.minimum(blended[..., self._positive_indices].sum(axis=-1), 1), np.float32)

    def _classify_tiles(
        self, tiles: SlideTiles, probabilities: Floats, operating_point: _OperatingPoint
    ) -> TilePredictions:
        grid = self._blend_positive_probability(tiles, probabilities, operating_point.neighbour_weight)
        return TilePredictions(
            grid,
            operating_point.threshold,
            remove_small_regions(grid >= operating_point.threshold, tiles.area_mm2, self._manifest.cleanup),
        )

    def _select_operating_point(self, predictions: Mapping[SlideTiles, Floats]) -> _OperatingPoint:
        """Maximise F1, preferring less blending in a tie. Wide & Deep uses isolated tiles, so it gets none."""
        if not predictions:
            return _OperatingPoint()
        labels = np.concatenate([tiles.labels for tiles in predictions])
        truth, scores = self._workspace.is_positive(labels[labels != UNKNOWN]), {}
        # Models fitted to very few positive slides score all others low, which would give a threshold near 0.
        positive_slide_count = sum(self._workspace.is_positive(tiles.labels).any() for tiles in predictions)
        may_blend = self._workspace.options.blend and not self._manifest.decision.wide_and_deep
        for weight in _NEIGHBOUR_WEIGHTS if may_blend else (0.0,):
            by_slide = [
                self._blend_positive_probability(tiles, probabilities, weight)[tuple(tiles.positions.T)]
                for tiles, probabilities in predictions.items()
            ]
            probability = np.concatenate(by_slide)[labels != UNKNOWN]
            threshold = (
                find_best_f1_threshold(truth, probability)
                if positive_slide_count >= _MIN_POSITIVE_SLIDES
                else 0.5
            )
            scores[_OperatingPoint(threshold, weight)] = ConfusionMatrix.from_predictions(
                truth, probability >= threshold
            ).f1
        return max(scores, key=scores.__getitem__)

    def _get_positive_mask(self, tiles: SlideTiles) -> Booleans:
        return tiles.scatter_to_grid(self._workspace.is_positive(tiles.labels), False)

    def _compute_slide_probability(self, probabilities: Floats, tiles: SlideTiles) -> float | None:
        return find_highest_region_threshold(probabilities, tiles.area_mm2, self._manifest.cleanup)

    def _add_slide_classifier(self) -> None:
        labelled = [
            prediction for prediction in self._predictions if prediction.tiles.slide.is_positive is not None
        ]
        maps = [
            SlideMap(
                prediction.tile_classes.probabilities,
                bool(prediction.tiles.slide.is_positive),
                prediction.tiles.slide.patient,
                prediction.fold,
                self._get_positive_mask(prediction.tiles),
                can_be_negative=bool(
                    prediction.tiles.area_mm2.sum() >= self._manifest.decision.min_negative_tissue_mm2
                ),
            )
            for prediction in labelled
        ]
        for _ in self._workspace.progress.track([None], "Wide & Deep"):
            self.slide_classifier = train_slide_classifier(maps, self._workspace.options)
            self._slide_probabilities |= dict(
                zip(labelled, map(float, self.slide_classifier.probabilities), strict=True)
            )

    def _calibrate_manifest(
        self,
        predictions: Sequence[_HeldOutPrediction],
        operating_point: _OperatingPoint,
        negative_below: float | None,
    ) -> Manifest:
        if negative_below is None:
            low, high = self._compute_region_review_band(predictions, operating_point)
        else:
            scored = [
                (self._slide_probabilities.get(prediction), prediction.tiles.slide.is_positive)
                for prediction in predictions
            ]
            low, high = _compute_review_band(scored, max(0.5, negative_below))
            low = min(low, negative_below)
        decision = self._manifest.decision.model_copy(update={"review_low": low, "review_high": high})
        limits = compute_familiarity_limits([prediction.distances for prediction in predictions])
        return self._manifest.model_copy(
            update={**asdict(operating_point), "familiarity": limits, "decision": decision}
        )

    def _compute_region_review_band(
        self, predictions: Sequence[_HeldOutPrediction], operating_point: _OperatingPoint
    ) -> tuple[float, float]:
        slide_cases, part_cases, weight = [], [], operating_point.neighbour_weight
        for prediction in predictions:
            tiles = prediction.tiles
            grid = self._blend_positive_probability(tiles, prediction.probabilities, weight)
            slide_cases.append((self._compute_slide_probability(grid, tiles), tiles.slide.is_positive))
            part_cases += self._score_slide_parts(prediction, grid, weight)
        low, high = _compute_review_band(slide_cases + part_cases, operating_point.threshold)
        # Errors on whole slides take precedence over the easier parts, for each label that has whole slides.
        slide_low, slide_high = _compute_review_band(slide_cases, operating_point.threshold)
        slide_labels = {is_positive for _, is_positive in slide_cases}
        low = min(low, slide_low) if False in slide_labels else low
        # Blending must not give a negative label to a one-tile-wide line of confidently positive tiles.
        line_probability = round(_CONFIDENT_PROBABILITY * (1 + weight) / (1 + 8 * weight), 4)
        return min(low, line_probability), max(high, slide_high) if True in slide_labels else high

    def _score_slide_parts(
        self, prediction: _HeldOutPrediction, grid: Floats, neighbour_weight: float
    ) -> list[_ScoredCase]:
        """Score a positive slide's negative tissue, and each of its largest regions, as separate slides.

        Annotated slides tend to have large lesions, so whole slides alone contain too few difficult cases.
        """
        tiles = prediction.tiles
        if not (positive_mask := self._get_positive_mask(tiles)).any():
            return []
        _, regions = label_regions(positive_mask)
        largest_regions = np.argsort(-np.bincount(regions.ravel())[1:])[:_MAX_REGIONS_PER_SLIDE] + 1
        is_negative = (tiles.labels != UNKNOWN) & ~self._workspace.is_positive(tiles.labels)
        negative_grid = self._blend_positive_probability(
            tiles, np.where(is_negative[:, None], prediction.probabilities, np.nan), neighbour_weight
        )
        return [
            (self._compute_slide_probability(negative_grid, tiles), False),
            *(
                (self._compute_slide_probability(np.where(regions == region, grid, np.nan), tiles), True)
                for region in largest_regions
            ),
        ]

    def _grade_slide(self, prediction: _HeldOutPrediction, manifest: Manifest) -> EvaluatedSlide:
        assert manifest.familiarity
        tiles = prediction.tiles
        tile_map = tiles.build_tile_map(
            prediction.probabilities, prediction.distances > manifest.familiarity.max_distance
        )
        # Wide & Deep has no out-of-fold probability for an unlabelled slide; the placeholder is not scored.
        probability = self._slide_probabilities.get(prediction, 0.0) if self.slide_classifier else None
        grade = compute_grade(
            tile_map.blend_neighbours(manifest), Model(Bundle(Path(), manifest)), probability=probability
        )
        case = replace(
            compare_with_ground_truth(tiles.slide, grade, manifest, tiles.overview),
            fold=prediction.fold + 1,
            variants=prediction.variants,
        )
        if self.slide_classifier and tiles.slide.is_positive is None:
            return replace(case, probability=None, predicted_positive=None)
        return case


def _compute_review_band(cases: Sequence[_ScoredCase], centre: float) -> tuple[float, float]:
    labelled_cases = np.array([case for case in cases if None not in case], np.float64).reshape(-1, 2)
    return compute_review_band(labelled_cases[:, 0], labelled_cases[:, 1] > 0, centre)
