"""Out-of-distribution detection: the distance of a tile's features from the training tiles."""

from dataclasses import dataclass

import numpy as np

from grading.arrays import Floats
from grading.bundles.stored_arrays import StoredArrays

FAMILIARITY_FILE = "familiarity.safetensors"


@dataclass(frozen=True)
class FamiliarityModel(StoredArrays):
    """The Mahalanobis distance to the nearest cluster centre, with a low-rank covariance."""

    file_name = FAMILIARITY_FILE
    description = "a familiarity model"

    mean: Floats
    scale: Floats  # standardises the features
    components: Floats  # (feature_count, axis_count), orthonormal
    weights: Floats  # one for each axis; the residual has weight 1
    centres: Floats  # (centre_count, axis_count), in weighted coordinates

    def compute_distances(self, features: Floats) -> Floats:
        """Return the distance of each row of `features`, in the units of the manifest's `max_distance`."""
        standardised = (features - self.mean) * self.scale
        # einsum avoids BLAS, whose busy-waiting threads would compete with the network.
        projected = np.einsum("ij,jk->ik", standardised, self.components)
        residual = _compute_squared_norms(standardised) - _compute_squared_norms(projected)
        projected *= self.weights
        dot_products = np.einsum("ij,kj->ik", projected, self.centres)
        nearest = _compute_squared_norms(projected) + (
            _compute_squared_norms(self.centres) - 2 * dot_products
        ).min(axis=1)
        return np.asarray(np.sqrt(np.maximum(residual + nearest, 0) / len(self.mean)), np.float32)


def _compute_squared_norms(rows: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", rows, rows), np.float32)
