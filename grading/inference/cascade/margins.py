"""Tile categories, and their distances from the decision boundaries in log odds."""

import numpy as np

from grading.arrays import Floats, Integers
from grading.bundles.manifest import Manifest

_EPSILON = 1e-7
_PROBABILITY_FLOOR = np.exp(-10.0)  # bounds the regression targets


def compute_categories_and_margins(probabilities: Floats, manifest: Manifest) -> tuple[Integers, Floats]:
    """Return each tile's category (2 positive, 1 viable tumour, 0 other) and its margin in log odds."""

    def compute_log_probability(classes: tuple[str, ...]) -> Floats:
        return np.asarray(
            np.log(probabilities[:, manifest.get_class_indices(classes)].sum(axis=1) + _EPSILON)
        )

    negative_classes = tuple(name for name in manifest.classes if name not in manifest.positive_classes)
    positive = (
        compute_log_probability(manifest.positive_classes)
        - compute_log_probability(negative_classes)
        - to_log_odds(manifest.threshold)
    )
    viable = np.full_like(positive, -np.inf)
    if manifest.necrosis and (classes := manifest.necrosis.viable_classes):
        viable = compute_log_probability(classes) - compute_log_probability(
            tuple(name for name in negative_classes if name not in classes)
        )
    margins = np.where(positive >= 0, positive, np.minimum(-positive, np.abs(viable)))
    return np.where(positive >= 0, 2, viable >= 0), margins.astype(np.float32)


def to_log_odds(probability: Floats | float) -> Floats:
    """Return the logit of `probability`, which is finite also at 0 and 1."""
    return np.asarray(np.log(probability + _EPSILON) - np.log(np.maximum(1 - probability, 0) + _EPSILON))


def to_centred_logits(probabilities: Floats) -> Floats:
    """Return the student's regression targets: logits centred on zero for each tile."""
    logits = np.log(probabilities + _PROBABILITY_FLOOR)
    return np.asarray(logits - logits.mean(axis=1, keepdims=True), np.float32)


def compute_squared_errors(differences: Floats) -> Floats:
    """Return each tile's squared log-odds error, averaged over class pairs, from `differences` of logits."""
    return np.asarray(2 * (differences**2).sum(axis=1) / (differences.shape[1] - 1))
