"""Feature standardisation for numpy arrays and torch tensors."""

from typing import Any


def compute_feature_scale(deviation: Any) -> Any:
    """Return a regularised `1 / deviation`, which limits the gain of features that barely varied in training."""
    return 1 / (deviation + 0.05 * deviation.mean() + 1e-6)
