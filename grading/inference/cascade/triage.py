"""Selects tiles for the teacher, and updates the student's regression online from the teacher's outputs.

The student's errors on a new slide are correlated between similar tiles, so one update corrects many tiles.
"""

import math
from collections.abc import Callable

import numpy as np

from grading.arrays import Booleans, Floats, Integers
from grading.bundles.manifest import Manifest
from grading.inference.cascade.margins import (
    compute_categories_and_margins,
    compute_squared_errors,
    to_centred_logits,
)
from grading.inference.cascade.student import StudentRegression
from grading.runtimes import to_probabilities

GROUP_TILES = 256  # the number of tiles whose pixels are buffered for one triage
_TILES_PER_SPOT_CHECK = 64
_MIN_ROUND_SIZE = 8
_PRIOR_OBSERVATION_COUNT = 8  # the weight of the error measured in training, in tiles
# Errors are heavy-tailed, so they are modelled as logistic with unit variance instead of normal.
_LOGISTIC_SCALE = math.pi / math.sqrt(3)


class Triage:
    """The online state for one slide. It is not reused, so a result does not depend on earlier slides."""

    def __init__(self, regression: StudentRegression, manifest: Manifest) -> None:
        assert manifest.cascade
        self._regression, self._manifest, self._limits = regression, manifest, manifest.cascade
        self._weights = regression.weights.astype(np.float64)
        self._covariance = self._limits.look_error**2 * regression.covariance.astype(np.float64)
        self._covariance[-1, -1] = self._limits.slide_error**2
        self._normalised_error_sum = self._observation_count = float(_PRIOR_OBSERVATION_COUNT)
        self._rng = np.random.default_rng(0)

    def classify_tiles(
        self, features: Floats, run_teacher: Callable[[Integers], Floats]
    ) -> tuple[Floats, Floats]:
        """Return each tile's probabilities and uncertainty.

        The uncertainty is the standard deviation of the log odds, or 0 if the teacher classified the tile.
        `run_teacher` maps row indices of `features` to the teacher's probabilities.
        """
        inputs = self._regression.build_inputs(features)
        is_pending, noise_variance = np.ones(len(inputs), bool), self._limits.tile_error**2
        teacher_probabilities = np.zeros((len(inputs), self._weights.shape[1]), np.float32)
        is_forced = ~(self._regression.compute_novelty(inputs) <= self._limits.max_novelty)
        is_forced[self._rng.permutation(len(inputs))[: len(inputs) // _TILES_PER_SPOT_CHECK]] = True
        inputs = np.where(np.isfinite(inputs), inputs, 0)
        while True:
            logits = (inputs @ self._weights).astype(np.float32)
            cross_covariance = inputs @ self._covariance
            variances = (cross_covariance * inputs).sum(axis=1, dtype=np.float32) + noise_variance
            # Residuals above their predicted variance inflate the uncertainty of all tiles.
            uncertainties = np.sqrt(variances * max(1, self._normalised_error_sum / self._observation_count))
            probabilities = to_probabilities(logits)
            indices = np.flatnonzero(
                is_pending & (is_forced | self._select_riskiest(probabilities, uncertainties, is_pending))
            )
            if not len(indices):
                return np.where(
                    is_pending[:, None], probabilities, teacher_probabilities
                ), uncertainties * is_pending
            teacher_probabilities[indices], is_pending[indices] = run_teacher(indices), False
            differences = to_centred_logits(teacher_probabilities[indices]) - logits[indices]
            self._normalised_error_sum += float(
                (compute_squared_errors(differences) / variances[indices]).sum()
            )
            self._observation_count += len(indices)
            innovation_covariance = cross_covariance[indices] @ inputs[indices].T + noise_variance * np.eye(
                len(indices)
            )
            gain = np.linalg.solve(innovation_covariance, cross_covariance[indices]).T
            self._weights += gain @ differences
            self._covariance -= gain @ cross_covariance[indices]

    def _select_riskiest(
        self, probabilities: Floats, uncertainties: Floats, is_pending: Booleans
    ) -> Booleans:
        """Return the next tiles for the teacher, to bring the expected error rate within `max_wrong_fraction`.

        Only a part of the required tiles is selected, because the update may resolve the others.
        """
        odds = np.exp(
            -_LOGISTIC_SCALE
            * compute_categories_and_margins(probabilities, self._manifest)[1]
            / uncertainties
        )
        risks = is_pending * odds / (1 + odds)
        order = np.argsort(risks, kind="stable")
        required = order[np.cumsum(risks[order]) > self._limits.max_wrong_fraction * len(risks)][::-1]
        selected = np.zeros_like(is_pending)
        selected[required[: max(_MIN_ROUND_SIZE, len(required) // 3)]] = True
        return selected
