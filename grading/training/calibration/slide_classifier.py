"""Adds Wide & Deep to a recipe: cross-validation, a sensitivity threshold and the publication's tables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from grading.arrays import Booleans, Floats
from grading.errors import UsageError
from grading.evaluation.metrics import ConfusionMatrix, compute_auc, divide_or_nan, find_sensitivity_threshold
from grading.evaluation.samples import ReportTable, TableCell
from grading.scoring.slide_features import INPUT_SLICES, compute_slide_features
from grading.scoring.wide_deep import WideAndDeep
from grading.training.datasets.folds import INNER_FOLDS, assign_folds
from grading.training.datasets.simulated_maps import SMALL_FOCUS_TILES, SlideMap, simulate_biopsy
from grading.training.heads.baselines import BASELINES, Predictor
from grading.training.heads.wide_deep_fit import SEARCH_GRID, NetworkShape, SlideExamples, fit_network
from grading.training.options import TrainingOptions

_SIMULATED_PER_CLASS = 600
_MAX_SIMULATED_PER_SLIDE = 30
# A patch from a coarse annotation may contain no lesion, so some simulated foci are undetectable.
_MAX_FOCUS_SENSITIVITY = 0.95


@dataclass(frozen=True)
class SlideClassifier:
    """A fitted Wide & Deep network, with its thresholds and cross-validation results."""

    network: WideAndDeep  # trained on every slide
    probabilities: Floats  # out of fold, for each slide
    negative_below: float
    negative_below_by_fold: Mapping[int, float]  # each derived from the other folds
    tables: tuple[ReportTable, ...]


def train_slide_classifier(slides: Sequence[SlideMap], options: TrainingOptions) -> SlideClassifier:
    """Cross-validate Wide & Deep on `slides` and simulated maps, then fit it to all of them."""
    trainer = _WideAndDeepTrainer(slides, options)
    all_rows = np.ones(len(trainer.folds), bool)
    probabilities = trainer.predict_out_of_fold(
        lambda rows, is_validation: trainer.train_network(rows, is_validation).predict_probabilities
    )
    thresholds_by_fold = {
        fold: trainer.select_threshold(probabilities, trainer.folds != fold)
        for fold in set(trainer.folds.tolist())
    }
    network = trainer.train_network(trainer.examples, trainer.split_validation_rows(all_rows))
    tables = [trainer.build_sensitivity_table(probabilities, thresholds_by_fold)]
    if options.grid_search:
        names = [*(f"without fold {fold + 1}" for fold in sorted(thresholds_by_fold)), "all"]
        rows = tuple(
            (name, shape.layers, shape.units)
            for name, shape in zip(names, trainer.selected_shapes, strict=True)
        )
        note = "The sizes with the lowest loss on an inner split of the training slides."
        tables.append(ReportTable("Wide & Deep: grid search", ("slides", "layers", "units"), rows, note))
    if options.tables:
        tables += trainer.build_comparison_tables(probabilities)
    threshold = trainer.select_threshold(probabilities, all_rows)
    return SlideClassifier(
        network, probabilities[trainer.is_real], threshold, thresholds_by_fold, tuple(tables)
    )


class _WideAndDeepTrainer:
    """Holds one example for each slide, followed by simulated maps that each use the slides of one fold."""

    def __init__(self, slides: Sequence[SlideMap], options: TrainingOptions) -> None:
        self._options = options
        self.selected_shapes: list[NetworkShape] = []
        for fold in {slide.fold for slide in slides}:
            if len({slide.is_positive for slide in slides if slide.fold != fold}) < 2:
                raise UsageError(
                    "Wide & Deep needs both slide labels outside every fold. Label slides of more patients, "
                    "or pass --no-wide-and-deep."
                )
        rows = [(slide, compute_slide_features(slide.probabilities), 1.0) for slide in slides]
        for index, slide in enumerate(slides):
            rng = np.random.default_rng([options.seed, index])
            backgrounds = [] if slide.is_positive else [slide]
            if slide.is_positive and slide.lesion_mask.sum() >= SMALL_FOCUS_TILES[0]:
                backgrounds = [
                    other for other in slides if other.fold == slide.fold and not other.is_positive
                ]
            same_label_count = sum(other.is_positive == slide.is_positive for other in slides)
            map_count = (
                min(_MAX_SIMULATED_PER_SLIDE, -(-_SIMULATED_PER_CLASS // same_label_count))
                if backgrounds
                else 0
            )
            for _ in range(map_count):
                background = backgrounds[rng.integers(len(backgrounds))]
                grid = simulate_biopsy(background, slide if slide.is_positive else None, rng)
                rows.append((slide, compute_slide_features(grid), 1 / map_count))
        self._sources, features, weights = zip(*rows, strict=True)
        is_positive = np.array([slide.is_positive for slide in self._sources])
        self.examples = SlideExamples(np.array(features), is_positive, np.array(weights))
        self.folds = np.array([slide.fold for slide in self._sources])
        self.is_real = np.arange(len(rows)) < len(slides)

    def split_validation_rows(self, row_mask: Booleans) -> Booleans:
        """Return an early-stopping mask for the rows in `row_mask`, by patient. Empty if a side lacks a class."""
        slides = [self._sources[index] for index in np.flatnonzero(row_mask)]
        is_positive = self.examples.is_positive[row_mask]
        folds = assign_folds(
            [slide.patient for slide in slides], is_positive.tolist(), INNER_FOLDS, self._options.seed
        )
        is_validation = np.equal(folds, 0)
        has_both = all(len(set(is_positive[subset])) == 2 for subset in (is_validation, ~is_validation))
        return is_validation if has_both else np.zeros_like(is_validation)

    def train_network(
        self, examples: SlideExamples, is_validation: Booleans, shape: NetworkShape | None = None
    ) -> WideAndDeep:
        fit = partial(
            fit_network,
            examples[~is_validation],
            examples[is_validation] if is_validation.any() else examples,
            seed=self._options.seed,
        )
        if shape or not self._options.grid_search:
            return fit(shape or NetworkShape())[0]
        network, _, best = min(
            ((*fit(candidate), candidate) for candidate in SEARCH_GRID), key=lambda result: result[1]
        )
        self.selected_shapes.append(best)
        return network

    def predict_out_of_fold(self, fit: Callable[[SlideExamples, Booleans], Predictor]) -> Floats:
        probabilities = np.zeros(len(self.folds), np.float32)
        for fold in np.unique(self.folds):
            is_held_out = self.folds == fold
            probabilities[is_held_out] = fit(
                self.examples[~is_held_out], self.split_validation_rows(~is_held_out)
            )(self.examples.features[is_held_out])
        return probabilities

    def select_threshold(self, probabilities: Floats, row_mask: Booleans) -> float:
        sensitivity = self._options.sensitivity
        is_eligible = self.is_real & np.array([slide.can_be_negative for slide in self._sources])
        targets = ((is_eligible, sensitivity), (~self.is_real, min(sensitivity, _MAX_FOCUS_SENSITIVITY)))
        positives = (
            (probabilities[row_mask & subset & self.examples.is_positive], target)
            for subset, target in targets
        )
        return min(
            (find_sensitivity_threshold(scores, target) for scores, target in positives if len(scores)),
            default=0.0,
        )

    def build_sensitivity_table(
        self, probabilities: Floats, thresholds_by_fold: Mapping[int, float]
    ) -> ReportTable:
        is_negative = probabilities < np.array([thresholds_by_fold[fold] for fold in self.folds.tolist()])
        truth = self.examples.is_positive
        rows = tuple(
            (
                name,
                int((subset & truth).sum()),
                divide_or_nan(int((subset & truth & is_negative).sum()), int((subset & truth).sum())),
                int((subset & ~truth).sum()),
                divide_or_nan(int((subset & ~truth & is_negative).sum()), int((subset & ~truth).sum())),
                compute_auc(truth[subset], probabilities[subset]),
            )
            for name, subset in (("real", self.is_real), ("simulated", ~self.is_real))
        )
        return ReportTable(
            "Wide & Deep: real slides and simulated small foci",
            ("maps", "positive", "share_below_threshold", "negative", "share_below_threshold", "auc"),
            rows,
            "Only a slide below the threshold can get the negative label. A simulated map is a negative "
            "slide's tile probabilities laid out as a needle biopsy, with or without {} to {} neighbouring "
            "tiles from a positive slide's outlines.".format(*SMALL_FOCUS_TILES),
        )

    def build_comparison_tables(self, probabilities: Floats) -> list[ReportTable]:
        def predict_with_shape(shape: NetworkShape) -> Floats:
            return self.predict_out_of_fold(
                lambda rows, is_validation: (
                    self.train_network(rows, is_validation, shape).predict_probabilities
                )
            )

        methods = {
            "Wide & Deep": probabilities,
            "Network, 3 x 200": predict_with_shape(NetworkShape(3, 200, has_branches=False)),
            **{name: self.predict_out_of_fold(fit) for name, fit in BASELINES.items()},
        }
        ablations = {
            "nothing": probabilities,
            **{name: predict_with_shape(NetworkShape(ablated_input=name)) for name in INPUT_SLICES},
        }
        accuracy = {
            name: self._count_outcomes(scores, self.is_real).accuracy for name, scores in methods.items()
        }
        best = [name for name in methods if accuracy[name] == max(accuracy.values())]
        note = "Out of fold, at a threshold of 0.5 and with no review band."
        columns = ("accuracy", "sensitivity", "precision", "f1", "auc", "auc_on_simulated_maps")
        return [
            ReportTable(
                "Wide & Deep against other slide classifiers",
                ("method", *columns),
                self._build_table_rows(methods),
                f"{note} Most accurate on the real slides: {'; '.join(best)}.",
            ),
            ReportTable(
                "Wide & Deep with one input left out",
                ("left_out", *columns),
                self._build_table_rows(ablations),
                note,
            ),
        ]

    def _count_outcomes(self, probabilities: Floats, row_mask: Booleans) -> ConfusionMatrix:
        return ConfusionMatrix.from_predictions(
            self.examples.is_positive[row_mask], probabilities[row_mask] >= 0.5
        )

    def _build_table_rows(self, methods: Mapping[str, Floats]) -> tuple[tuple[TableCell, ...], ...]:
        rows: list[tuple[TableCell, ...]] = []
        for name, scores in methods.items():
            counts = self._count_outcomes(scores, self.is_real)
            aucs = [
                compute_auc(self.examples.is_positive[subset], scores[subset])
                for subset in (self.is_real, ~self.is_real)
            ]
            rows.append((name, counts.accuracy, counts.sensitivity, counts.precision, counts.f1, *aucs))
        return tuple(rows)
