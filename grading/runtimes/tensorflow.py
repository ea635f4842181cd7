"""The runtime for imported Keras classifiers. The bundle stores their layer configuration and weights."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from grading.arrays import Pixels
from grading.bundles.bundle import Bundle
from grading.errors import BundleError
from grading.parallel import get_core_count
from grading.runtimes import Output, normalise_tiles, to_probabilities
from grading.runtimes.keras_layers import check_layers, import_keras

LAYERS_FILE = "keras.layers"
WEIGHTS_FILE = "keras.safetensors"


class KerasNetwork:
    """A `Network` that rebuilds a Keras model and runs it with TensorFlow."""

    batch_tiles = 16
    callers = 2  # TensorFlow parallelises each batch over the cores

    def __init__(self, bundle: Bundle) -> None:
        keras, path = import_keras(), bundle.file(LAYERS_FILE)
        import tensorflow as tf

        with suppress(RuntimeError):  # the setting is immutable once TensorFlow is initialised
            tf.config.threading.set_intra_op_parallelism_threads(get_core_count())
        try:
            layers = json.loads(path.read_bytes())
            check_layers(layers, path)
            model = keras.saving.deserialize_keras_object(layers, safe_mode=True)
            weights = load_file(bundle.file(WEIGHTS_FILE))
            model.set_weights([weights[str(index)] for index in range(len(weights))])
        except (KeyError, SafetensorError, TypeError, ValueError) as error:
            raise BundleError(f"Keras cannot load the network in {bundle.folder}: {error}") from error
        self._manifest, input_px = bundle.manifest, bundle.manifest.tiling.input_px
        self._forward = tf.function(_add_feature_output(model), autograph=False).get_concrete_function(
            tf.TensorSpec((None, input_px, input_px, 3), tf.float32)
        )

    def __call__(self, tiles: Pixels) -> Output:
        outputs = self._forward(normalise_tiles(tiles, self._manifest.preprocessing))
        values, features = (np.array(output, np.float32).reshape(len(tiles), -1) for output in outputs)
        return Output(to_probabilities(values, self._manifest.network.output == "logits"), features)


def iterate_leaf_layers(model: Any) -> Iterator[Any]:
    """Yield the layers of `model` in order, descending into nested models."""
    for layer in model.layers:
        yield from iterate_leaf_layers(layer) if hasattr(layer, "layers") else [layer]


def _add_feature_output(model: Any) -> Callable[[Any], tuple[Any, Any]]:
    """Return a function from images to (outputs, features).

    The features are the input of the last Dense layer at any nesting depth, or the outputs if there is none.
    """
    captured_inputs = []
    for layer in [layer for layer in iterate_leaf_layers(model) if type(layer).__name__ == "Dense"][-1:]:
        original_call = layer.call

        def capture_input(
            inputs: Any, training: bool | None = None, original_call: Any = original_call
        ) -> Any:
            captured_inputs.append(inputs)
            return original_call(inputs)

        layer.call = capture_input

    def forward(images: Any) -> tuple[Any, Any]:
        outputs = model(images, training=False)
        return outputs, captured_inputs[-1] if captured_inputs else outputs

    return forward
