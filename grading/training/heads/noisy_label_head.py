"""A linear tile classifier that is robust to coarse annotations and few patients.

Plain logistic regression overfits to the sectioning and staining of each malignant slide, and then classifies
stroma as cancer. Three measures prevent that: stroma inside an annotation is relabelled as normal; each
annotation is a bag whose lowest-scoring tiles are dropped; and between-slide variance of normal tiles is penalised.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from sklearn.linear_model import LogisticRegression

from grading.arrays import Booleans, Doubles, Floats, Pixels
from grading.runtimes.networks.scaling import compute_feature_scale

_SPECIFICITY = 0.95


@dataclass(frozen=True)
class HeadSettings:
    penalty: float = 0.25
    slide_penalty: float = 1.0
    stroma_below: float = 0.22  # a threshold on the epithelium estimate
    dropped_fraction: float = 0.15  # of each bag
    hard_negative_exponent: float = 1.5  # the exponent with which a normal tile's weight grows with its score


@dataclass(frozen=True, eq=False)
class Bag:
    """One slide's labelled tiles, or a sample of them."""

    views: Floats  # shape (views, tiles, features); view 0 is not augmented
    is_annotated: Booleans
    epithelium_estimates: Doubles


@dataclass(frozen=True)
class LinearScorer:
    weight: Floats
    bias: float

    def __call__(self, features: Floats) -> Floats:
        scores: Floats = features @ self.weight + self.bias
        return scores


def fit_platt_scaling(scores: Floats, truth: Booleans) -> tuple[float, float]:
    """Return the slope and offset that convert held-out `scores` to logits.

    The offset is capped at `_SPECIFICITY`: Wide & Deep counts tiles from 0.5, and false positives mask a focus.
    """
    platt = LogisticRegression(class_weight="balanced").fit(scores[:, None], truth)
    slope = float(platt.coef_[0, 0])
    return slope, min(float(platt.intercept_[0]), -float(np.quantile(slope * scores[~truth], _SPECIFICITY)))


def estimate_epithelium(tile: Pixels) -> float:
    """Estimate epithelium as the square root of the haematoxylin-rich fraction of a stain-normalised `tile`."""
    density = -np.log(np.maximum(cv2.resize(tile, (16, 16), interpolation=cv2.INTER_AREA), 1) / 255)
    red, green = density[..., 0], density[..., 1]
    return float(np.sqrt(np.mean((red > 0.42 * green) & (red > 0.35))))


def fit_head(bags: Sequence[Bag], settings: HeadSettings) -> LinearScorer:
    """Fit a linear model whose scores are near 1 for malignant tiles and near -1 for normal ones."""
    views = np.concatenate([bag.views for bag in bags], axis=1)
    mean, scale = views[0].mean(axis=0), compute_feature_scale(views[0].std(axis=0))
    views -= mean
    views *= scale
    slide_indices = np.repeat(np.arange(len(bags)), [len(bag.is_annotated) for bag in bags])
    is_annotated = np.concatenate([bag.is_annotated for bag in bags])
    cue = np.concatenate([bag.epithelium_estimates for bag in bags])

    normal_masks = [
        (slide_indices == index) & ~is_annotated for index in np.unique(slide_indices[~is_annotated])
    ]
    epithelium = _predict_epithelium(views[0], cue, normal_masks)
    is_positive = is_annotated.copy()
    for index in np.unique(slide_indices[is_annotated]):
        bag = is_annotated & (slide_indices == index)
        # The annotation contains cancer, so at least half of its tiles stay positive, however pale.
        is_positive[bag] = epithelium[bag] >= min(settings.stroma_below, float(np.median(epithelium[bag])))
    centres = np.array([views[0][mask].mean(axis=0) for mask in normal_masks])
    penalty = settings.penalty * np.eye(len(mean)) + settings.slide_penalty * np.cov(centres.T, bias=True)

    weights = 1 / np.sqrt(
        np.bincount(slide_indices)[slide_indices]
    )  # a compromise between equal tile and slide weights
    scores = _fit_least_squares(views, is_positive, weights, penalty)(views[0])
    for index in np.unique(slide_indices[is_positive]):
        bag = is_positive & (slide_indices == index)
        weights[bag] *= scores[bag] >= np.quantile(scores[bag], settings.dropped_fraction)
    weights[~is_positive] *= np.exp(settings.hard_negative_exponent * scores[~is_positive].clip(max=1))
    standardised_model = _fit_least_squares(views, is_positive, weights, penalty)
    weight = standardised_model.weight * scale
    return LinearScorer(weight, standardised_model.bias - float(mean @ weight))


def _predict_epithelium(features: Floats, cue: Doubles, normal_masks: Sequence[Booleans]) -> Floats:
    """Regress `cue` on `features`, centred within each slide so that the fit ignores stain differences."""
    centred = np.concatenate([features[mask] - features[mask].mean(axis=0) for mask in normal_masks])
    target = np.concatenate([cue[mask] for mask in normal_masks]).astype(np.float32)
    covariance = centred.T @ centred / len(centred) + 3 * np.eye(features.shape[1], dtype=np.float32)
    weight = np.linalg.solve(covariance, centred.T @ target / len(centred))
    return np.asarray(features @ weight + cue.mean(), np.float32)


def _fit_least_squares(
    views: Floats, is_positive: Booleans, weights: Doubles, penalty: Doubles
) -> LinearScorer:
    """Fit penalised least squares, with equal total weight for both classes and for each view."""
    sample_weights = weights / np.bincount(is_positive, weights)[is_positive.astype(int)] / (2 * len(views))
    root_weights = np.sqrt(sample_weights).astype(np.float32)
    centre = (np.square(root_weights) @ views).sum(axis=0)
    covariance, cross_covariance = penalty.copy(), np.zeros(len(centre))
    for view in views:
        weighted = (view - centre) * root_weights[:, None]
        covariance += weighted.T @ weighted
        cross_covariance += np.where(is_positive, root_weights, -root_weights) @ weighted
    weight = np.linalg.solve(covariance, cross_covariance).astype(np.float32)
    return LinearScorer(weight, -float(centre @ weight))
