"""The student: a small feature network, and a Bayesian linear regression to the teacher's centred logits."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grading.arrays import Floats, Pixels
from grading.bundles.bundle import Bundle
from grading.bundles.manifest import Manifest, NetworkSpec, Preprocessing
from grading.bundles.stored_arrays import StoredArrays
from grading.readers.sampling import resize
from grading.runtimes import load_network, run_in_batches

STUDENT_PREFIX = "student."


@dataclass(frozen=True)
class StudentRegression(StoredArrays):
    """The prior weights and covariance of the student's regression."""

    file_name = "regression.safetensors"
    description = "a student's regression"

    mean: Floats
    scale: Floats  # standardises the features
    weights: Floats  # inputs by classes
    covariance: Floats  # of the weights on a new slide, in units of the manifest's `look_error` squared

    def build_inputs(self, features: Floats) -> Floats:
        """Return the standardised `features`, with a final column of ones for the intercept."""
        return np.pad((features - self.mean) * self.scale, ((0, 0), (0, 1)), constant_values=1)

    def compute_novelty(self, inputs: Floats) -> Floats:
        """Return the leverage of each row of `inputs`, which is high far from the training tiles."""
        return np.asarray((inputs @ self.covariance * inputs).sum(axis=1))


def build_student_manifest(manifest: Manifest, input_px: int) -> Manifest:
    """Return the manifest of the student's feature network, which takes the same tiles at `input_px`."""
    return manifest.model_copy(
        update={
            "tiling": manifest.tiling.model_copy(update={"input_px": input_px}),
            "preprocessing": Preprocessing(),
            "network": NetworkSpec(architecture="The student"),
        }
    )


def resize_tiles(tiles: Pixels, input_px: int) -> Pixels:
    """Resize each of `tiles` to `input_px` square."""
    return np.stack([resize(tile, (input_px, input_px)) for tile in tiles])


@dataclass(frozen=True)
class _StudentBundle(Bundle):
    """A view of a bundle that prefixes file names with STUDENT_PREFIX."""

    def file(self, name: str) -> Path:
        return super().file(STUDENT_PREFIX + name)


class Student:
    """The loaded feature network and regression of a bundle that has a cascade."""

    def __init__(self, bundle: Bundle) -> None:
        assert bundle.manifest.cascade
        self._input_px = bundle.manifest.cascade.input_px
        student_bundle = _StudentBundle(
            bundle.folder, build_student_manifest(bundle.manifest, self._input_px)
        )
        self._network = load_network(student_bundle, "ncnn")
        self.regression = StudentRegression.load(student_bundle)

    def extract_features(self, tiles: Pixels) -> Floats:
        features = run_in_batches(self._network, resize_tiles(tiles, self._input_px)).features
        assert features is not None
        return features
