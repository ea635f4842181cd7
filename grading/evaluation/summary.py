"""Computes the metrics of an evaluation as a JSON object."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple
from typing import Any

import numpy as np

from grading.arrays import Booleans, Doubles, Floats
from grading.evaluation import metrics
from grading.evaluation.metrics import ConfusionMatrix, divide_or_nan
from grading.evaluation.samples import UNLABELLED, EvaluatedSlide, Evaluation, ReportTable

FORMAT_VERSION = 1
_TILE_METRICS = ("sensitivity", "specificity", "precision", "f1", "accuracy", "balanced_accuracy")
# Probabilities are binned by rank, so that the cost of a resample does not depend on the tile count.
_RANK_BIN_COUNT = 2048

Json = dict[str, Any]


def summarise_evaluation(evaluation: Evaluation) -> Json:
    """Return the report's JSON. Undefined metrics are None; 95% intervals come from resampling patients."""
    slides = select_counted_slides(evaluation)
    folds = sorted({slide.fold for slide in slides if slide.fold is not None})
    overall = _summarise_levels(slides)
    familiarity_flags = [slide.is_familiar for slide in slides if slide.is_familiar is not None]
    familiar_fraction = divide_or_nan(sum(familiarity_flags), len(familiarity_flags))
    agreement = _summarise_agreement(slides)
    summary: Json = _to_json_value(
        {
            "format_version": FORMAT_VERSION,
            "model": evaluation.model,
            "method": evaluation.method,
            "headline": _build_headline(slides, overall, familiar_fraction, agreement),
            "trained_on": [slide.name for slide in evaluation.slides if slide.was_trained_on],
            "figures_are_on_training_slides": any(slide.was_trained_on for slide in slides),
            "overall": overall,
            "folds": [
                {"fold": fold, **_summarise_levels([slide for slide in slides if slide.fold == fold])}
                for fold in folds
            ],
            "agreement": agreement,
            "tables": [asdict(table) for table in (*_build_variant_tables(slides), *evaluation.tables)],
            "slides": [_build_slide_row(slide, evaluation) for slide in evaluation.slides],
        }
    )
    return summary


def select_counted_slides(evaluation: Evaluation) -> Sequence[EvaluatedSlide]:
    """Return the slides that the model was not trained on, or all slides if there are none."""
    return [slide for slide in evaluation.slides if not slide.was_trained_on] or evaluation.slides


def get_labelled_mask(slide: EvaluatedSlide) -> Booleans:
    """Return the mask of tiles that are both graded and labelled."""
    return np.asarray((slide.truth != UNLABELLED) & ~np.isnan(slide.tiles.probabilities))


def collect_tile_scores(slides: Sequence[EvaluatedSlide]) -> tuple[Booleans, Floats]:
    """Return the ground truth and probability of each graded, labelled tile."""
    return (
        np.concatenate(
            [np.zeros(0, bool), *(slide.truth[get_labelled_mask(slide)] == 1 for slide in slides)]
        ),
        np.concatenate(
            [
                np.zeros(0, np.float32),
                *(slide.tiles.probabilities[get_labelled_mask(slide)] for slide in slides),
            ]
        ),
    )


def collect_slide_scores(slides: Sequence[EvaluatedSlide]) -> tuple[Booleans, Floats]:
    """Return the ground truth and probability of each slide that has both."""
    scored = [slide for slide in slides if slide.is_positive is not None and slide.probability is not None]
    return np.array([slide.is_positive for slide in scored], bool), np.array(
        [slide.probability for slide in scored], np.float32
    )


def _count_tile_outcomes(slide: EvaluatedSlide, predicted: Booleans | None = None) -> ConfusionMatrix:
    is_labelled = get_labelled_mask(slide)
    return ConfusionMatrix.from_predictions(
        slide.truth[is_labelled], (slide.tiles.positive if predicted is None else predicted)[is_labelled]
    )


def _summarise_levels(slides: Sequence[EvaluatedSlide]) -> Json:
    return {
        "tiles": _summarise_level(
            [slide for slide in slides if get_labelled_mask(slide).any()],
            ("tp", "fn", "fp", "tn"),
            lambda slide: astuple(_count_tile_outcomes(slide)),
            collect_tile_scores,
            lambda *counts: {name: getattr(ConfusionMatrix(*counts), name) for name in _TILE_METRICS},
        ),
        "slides": _summarise_level(
            [slide for slide in slides if slide.is_positive is not None],
            ("tp", "fn", "positive_in_review", "fp", "tn", "negative_in_review"),
            lambda slide: [
                slide.is_positive == truth and slide.predicted_positive == prediction
                for truth in (True, False)
                for prediction in (True, False, None)
            ],
            collect_slide_scores,
            _compute_slide_metrics,
        ),
    }


def _compute_slide_metrics(
    tp: int, fn: int, positive_in_review: int, fp: int, tn: int, negative_in_review: int
) -> dict[str, float]:
    decided = ConfusionMatrix(tp, fn, fp, tn)
    total = decided.total + positive_in_review + negative_in_review
    return {
        "labelled_rightly": divide_or_nan(tp + tn, total),
        "given_labels_right": decided.accuracy,
        "sent_to_review": divide_or_nan(total - decided.total, total),
        "sensitivity": divide_or_nan(tp, tp + fn + positive_in_review),
        "specificity": divide_or_nan(tn, tn + fp + negative_in_review),
    }


def _summarise_level(
    slides: Sequence[EvaluatedSlide],
    count_names: tuple[str, ...],
    count_outcomes: Callable[[EvaluatedSlide], Sequence[int]],
    collect_scores: Callable[[Sequence[EvaluatedSlide]], tuple[Booleans, Floats]],
    compute_metrics: Callable[..., dict[str, float]],
) -> Json | None:
    """Return the counts, metrics and confidence intervals at tile or slide level, or None without slides."""
    if not slides:
        return None
    patients = defaultdict(list)
    for slide in slides:
        patients[slide.patient].append(slide)
    truth, probabilities = collect_scores(slides)
    edges = np.unique(np.sort(probabilities)[:: 1 + len(probabilities) // _RANK_BIN_COUNT])

    def build_patient_row(patient_slides: Sequence[EvaluatedSlide]) -> Doubles:
        patient_truth, patient_probabilities = collect_scores(patient_slides)
        ranks = np.searchsorted(edges, patient_probabilities, "right")
        histograms = [
            np.bincount(ranks[mask], minlength=len(edges) + 1) for mask in (patient_truth, ~patient_truth)
        ]
        return np.concatenate(
            [np.sum([count_outcomes(slide) for slide in patient_slides], axis=0), *histograms], dtype=float
        )

    def compute_resample_metrics(sums: Doubles) -> list[float]:
        roc_area = metrics.compute_histogram_auc(*sums[len(count_names) :].reshape(2, -1))
        return [*compute_metrics(*sums[: len(count_names)].tolist()).values(), roc_area]

    rows = np.array([build_patient_row(patient_slides) for patient_slides in patients.values()])
    counts = rows[:, : len(count_names)].sum(axis=0).astype(int).tolist()
    values = {**compute_metrics(*counts), "auc": metrics.compute_auc(truth, probabilities)}
    intervals = metrics.compute_bootstrap_intervals(rows, compute_resample_metrics).tolist()
    return {
        "patients": len(patients),
        "counts": dict(zip(count_names, counts, strict=True)),
        "figures": {
            name: {"value": value, "low": low, "high": high}
            for (name, value), (low, high) in zip(values.items(), intervals, strict=True)
        },
    }


def _build_headline(
    slides: Sequence[EvaluatedSlide], overall: Json, familiar_fraction: float, agreement: Json | None
) -> Json:
    headline: Json = {"slides": len(slides), "patients": len({slide.patient for slide in slides})}
    if tiles := overall["tiles"]:
        for name in ("f1", "auc", "sensitivity", "specificity"):
            headline[f"tile_{name}"] = tiles["figures"][name]["value"]
    if labels := overall["slides"]:
        headline["slide_auc"] = labels["figures"]["auc"]["value"]
        for name in ("labelled_rightly", "given_labels_right", "sent_to_review"):
            headline[name] = labels["figures"][name]["value"]
        headline["positives_called_negative"] = labels["counts"]["fn"]
    if not math.isnan(familiar_fraction):
        headline["familiar"] = familiar_fraction
    if agreement:
        headline |= {"fraction_bias": agreement["bias"], "score_kappa": agreement["weighted_kappa"]}
    return headline


def _summarise_agreement(slides: Sequence[EvaluatedSlide]) -> Json | None:
    pairs = [slide.agreement for slide in slides if slide.agreement]
    if not pairs:
        return None
    scored = [pair for pair in pairs if pair.true_score is not None and pair.score is not None]
    return {
        "slides": len(pairs),
        **asdict(
            metrics.BlandAltman.from_measurements(
                [pair.true_fraction for pair in pairs], [pair.fraction for pair in pairs]
            )
        ),
        "scored_slides": len(scored),
        "weighted_kappa": metrics.compute_weighted_kappa(
            *np.reshape([(pair.true_score, pair.score) for pair in scored], (-1, 2)).T
        ),
    }


def _build_variant_tables(slides: Sequence[EvaluatedSlide]) -> list[ReportTable]:
    rows = []
    for name in dict.fromkeys(name for slide in slides for name in slide.variants):
        stages = defaultdict(list)
        for slide in slides:
            if predictions := slide.variants.get(name):
                for stage, predicted in (
                    ("threshold 0.5", predictions.probabilities >= 0.5),
                    ("best threshold", predictions.probabilities >= predictions.threshold),
                    ("best threshold and clean-up", predictions.positive),
                ):
                    stages[stage].append(astuple(_count_tile_outcomes(slide, predicted)))
        for stage, slide_counts in stages.items():
            counts = ConfusionMatrix(*np.sum(slide_counts, axis=0).tolist())
            rows.append((name, stage, *(getattr(counts, metric) for metric in _TILE_METRICS)))
    if not rows:
        return []
    best = max(rows, key=lambda row: np.nan_to_num(row[2 + _TILE_METRICS.index("f1")]))
    columns = ("variant", "stage", *_TILE_METRICS)
    return [ReportTable("Tile model variants", columns, tuple(rows), f"Best F1: {best[0]}, {best[1]}.")]


def _build_slide_row(slide: EvaluatedSlide, evaluation: Evaluation) -> Json:
    labels = {True: evaluation.positive_label, False: evaluation.negative_label, None: None}
    return {
        "slide": slide.name,
        "patient": slide.patient,
        "fold": slide.fold,
        "true_label": labels[slide.is_positive],
        "label": labels[slide.predicted_positive],
        "probability": slide.probability,
        "familiar": slide.is_familiar,
        "trained_on": slide.was_trained_on,
        **asdict(_count_tile_outcomes(slide)),
    }


def _to_json_value(value: Any) -> Any:
    """Convert `value` recursively to JSON types. Floats are rounded to 4 decimals, and NaN becomes None."""
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return round(value, 4) if math.isfinite(value) else None
    return value
