"""The Wide & Deep slide classifier of Duran-Lopez et al. (2021), run with numpy alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from grading.arrays import Floats
from grading.bundles.bundle import Bundle
from grading.errors import BundleError
from grading.runtimes import to_probabilities
from grading.scoring.slide_features import FEATURE_COUNT, INPUT_SLICES

WEIGHTS_FILE = "wide_and_deep.safetensors"


def compress_features(features: Floats) -> Floats:
    """Return `features` transformed to the network's input.

    The histogram becomes a reverse cumulative sum, which varies less than single bins. Tissue fractions are
    scaled with arcsinh, so that the step from 0 to 1% is about as large as that from 1% to 10%.
    """
    fraction_columns = slice(0, INPUT_SLICES["MCC"].start)
    compressed = features.astype(np.float32)
    reversed_histogram = compressed[..., INPUT_SLICES["MPH"]][..., ::-1]
    reversed_histogram[:] = reversed_histogram.cumsum(axis=-1)
    compressed[..., fraction_columns] = np.arcsinh(compressed[..., fraction_columns] * 500)
    return compressed


@dataclass(frozen=True)
class WideAndDeep:
    """A trained slide classifier.

    `weights` has `mean` and `scale` for the compressed features, and a `.weight` and `.bias` for `output`
    and for each hidden layer: `MPH.0`, `MPH.1` and so on for the deep inputs and for `joined`.
    """

    weights: Mapping[str, Floats]

    @classmethod
    def load(cls, bundle: Bundle) -> Self:
        """Read the network from `bundle`. Raise BundleError if it is invalid."""
        path = bundle.file(WEIGHTS_FILE)
        try:
            model = cls(load_file(path))
            model.predict_probability(np.zeros(FEATURE_COUNT, np.float32))
        except (SafetensorError, KeyError, ValueError, IndexError) as error:
            raise BundleError(f"{path} is not a Wide & Deep network: {error!r}") from error
        return model

    def save(self, directory: Path) -> None:
        save_file(dict(self.weights), directory / WEIGHTS_FILE)

    def predict_probability(self, features: Floats) -> float:
        """Return the probability that the slide with these `features` is positive."""
        return float(self.predict_probabilities(features[None])[0])

    def predict_probabilities(self, features: Floats) -> Floats:
        """Return the positive probability for each row of `features`."""
        scaled = (compress_features(features) - self.weights["mean"]) * self.weights["scale"]
        branches = [
            self._apply_hidden_layers(name, scaled[:, columns]) for name, columns in INPUT_SLICES.items()
        ]
        joined = self._apply_hidden_layers("joined", np.hstack(branches))
        return to_probabilities(self._apply_linear("output", joined))[:, 1]

    def _apply_hidden_layers(self, block: str, values: Floats) -> Floats:
        layer_index = 0
        while f"{block}.{layer_index}.weight" in self.weights:
            values = np.maximum(self._apply_linear(f"{block}.{layer_index}", values), 0)
            layer_index += 1
        return values

    def _apply_linear(self, name: str, values: Floats) -> Floats:
        return np.asarray(values @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"])
