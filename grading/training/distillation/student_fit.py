"""Fits a student's regression, and estimates its error on held-out slides."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from grading.arrays import Doubles
from grading.bundles.manifest import CascadeSettings
from grading.inference.cascade.margins import compute_squared_errors, to_centred_logits
from grading.inference.cascade.student import StudentRegression
from grading.runtimes.networks.scaling import compute_feature_scale
from grading.training.distillation.trial import DistillationSlide, HeldOutSlide

_MAX_FITTED_TILES = 20_000
_PENALTY = 0.5  # multiplied by the feature count
_NOVELTY_QUANTILE = 0.99
_MEASURED_TILES_PER_SLIDE = 128
_ERROR_RANGE = (0.01, 30.0)  # in log odds


def fit_regression(slides: Sequence[DistillationSlide]) -> StudentRegression:
    """Fit a ridge regression to the teacher's scores. Its covariance is the prior for per-slide adaptation."""
    step = 1 + sum(len(slide.tiles) for slide in slides) // _MAX_FITTED_TILES
    features = np.concatenate([slide.features[~slide.unfamiliar][::step] for slide in slides])
    scores = to_centred_logits(
        np.concatenate([slide.probabilities[~slide.unfamiliar][::step] for slide in slides])
    )
    mean, scale, feature_count = (
        features.mean(axis=0),
        compute_feature_scale(features.std(axis=0)),
        features.shape[1],
    )
    standardised = ((features - mean) * scale).astype(np.float64)
    inverse = np.linalg.inv(standardised.T @ standardised + _PENALTY * feature_count * np.eye(feature_count))
    weights = np.vstack([inverse @ (standardised.T @ scores), scores.mean(axis=0)])
    # Scale the covariance so that the mean leave-one-out novelty is about 1.
    leverage = (standardised @ inverse * standardised).sum(axis=1)
    covariance = np.pad(inverse / ((leverage / (1 - leverage)).mean() + 1e-9), (0, 1))
    return StudentRegression(mean, scale, weights.astype(np.float32), covariance.astype(np.float32))


def estimate_cascade_limits(
    held_out: Sequence[HeldOutSlide], input_px: int, agreement: float
) -> CascadeSettings:
    """Estimate the tile, appearance and slide components of the student's error by maximum likelihood."""
    novelties, samples = [], []
    for item in held_out:
        is_familiar, regression = ~item.slide.unfamiliar, item.regression
        inputs = regression.build_inputs(item.slide.features[is_familiar])
        novelties.append(regression.compute_novelty(inputs))
        residuals = to_centred_logits(item.slide.probabilities[is_familiar]) - inputs @ regression.weights
        subsample = np.s_[:: 1 + len(inputs) // _MEASURED_TILES_PER_SLIDE]
        kernel = inputs[subsample].astype(np.float64) @ regression.covariance @ inputs[subsample].T
        eigenvalues, eigenvectors = np.linalg.eigh(kernel)
        samples.append(
            (np.maximum(eigenvalues, 0), eigenvectors.sum(axis=0), eigenvectors.T @ residuals[subsample])
        )

    def compute_negative_log_likelihood(log_errors: Doubles) -> float:
        tile_variance, appearance_variance, slide_variance = np.exp(2 * log_errors)
        total = 0.0
        for eigenvalues, ones, residuals in samples:
            cholesky = np.linalg.cholesky(
                np.diag(tile_variance + appearance_variance * eigenvalues)
                + slide_variance * np.outer(ones, ones)
            )
            total += (
                compute_squared_errors(np.linalg.solve(cholesky, residuals)).sum() / 2
                + np.log(cholesky.diagonal()).sum()
            )
        return total

    optimum = minimize(compute_negative_log_likelihood, np.zeros(3), bounds=[tuple(np.log(_ERROR_RANGE))] * 3)
    tile_error, appearance_error, slide_error = np.exp(optimum.x).round(4).tolist()
    return CascadeSettings(
        input_px=input_px,
        tile_error=tile_error,
        look_error=appearance_error,
        slide_error=slide_error,
        max_wrong_fraction=round((1 - agreement) / 2, 8),  # an expected value, so halve it as a margin
        max_novelty=round(float(np.quantile(np.concatenate(novelties), _NOVELTY_QUANTILE)) + 1e-4, 4),
    )
