"""Imports a .keras or .h5 file. Its layers are validated before Keras loads it."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from grading.arrays import Floats
from grading.bundles.manifest import NetworkSpec
from grading.errors import UsageError
from grading.runtimes.keras_layers import check_layers, import_keras
from grading.runtimes.tensorflow import LAYERS_FILE, WEIGHTS_FILE, iterate_leaf_layers
from grading.training.importing.external_model import ExternalModel, get_side_px

_MAX_SCALED_RANGE = 5  # from black to white; ImageNet's deviation gives 4.5
_MAX_CENTRED_BLACK = -50  # Caffe preprocessing only subtracts a mean of over 100


def read_keras(path: Path) -> ExternalModel:
    """Validate and load the Keras classifier at `path`."""
    keras = import_keras()
    check_layers(layers := _read_layer_config(path), path)
    if path.suffix == ".keras":  # load_model would also build the unchecked optimiser of a nested model
        model = keras.saving.deserialize_keras_object(layers, safe_mode=True)
        model.load_weights(path.resolve())
    else:
        model = keras.saving.load_model(path.resolve(), compile=False, safe_mode=True)
    shape = model.input_shape
    if len(model.inputs) != 1 or len(model.outputs) != 1 or len(shape) != 4 or shape[3] != 3:
        raise UsageError(f"{path} is not a tile classifier, which takes one RGB image and has one output")
    return ExternalModel(
        "Keras",
        lambda: _KerasSourceNetwork(model),
        input_px=get_side_px(shape[1:3], path),
        scales_pixels=_detect_pixel_scaling(model, shape[1] or 224),
    )


def _detect_pixel_scaling(model: Any, side_px: int) -> bool:
    """Probe the first weighted layer with black and white images, since `preprocess_input` adds no layer."""
    first_layer = next((layer for layer in iterate_leaf_layers(model) if layer.weights), None)
    if first_layer is None:
        return False
    call, recorded_inputs = first_layer.call, []

    def record_call(inputs: Any, **options: Any) -> Any:
        recorded_inputs.append(inputs)
        return call(inputs, **options)

    first_layer.call = record_call
    model(np.full((2, side_px, side_px, 3), np.reshape((0, 255), (2, 1, 1, 1)), np.float32), training=False)
    first_layer.call = call
    black, white = np.asarray(recorded_inputs[0])
    return bool(np.abs(white - black).max() < _MAX_SCALED_RANGE or black.min() < _MAX_CENTRED_BLACK)


class _KerasSourceNetwork:
    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, images: Floats) -> Floats:
        return np.asarray(self._model(images, training=False), np.float32)

    def write_files(self, input_px: int, output_directory: Path, temporary_directory: Path) -> NetworkSpec:
        layers = import_keras().saving.serialize_keras_object(self._model)
        (output_directory / LAYERS_FILE).write_text(json.dumps(layers), encoding="utf-8")
        weights = {
            str(index): np.array(values, order="C") for index, values in enumerate(self._model.get_weights())
        }
        save_file(weights, output_directory / WEIGHTS_FILE)
        reshaping_layers = {"Dropout", "Flatten", "Identity", "Reshape"}
        last_layer = [
            layer
            for layer in iterate_leaf_layers(self._model)
            if type(layer).__name__ not in reshaping_layers
        ][-1]
        outputs_probabilities = (
            last_layer.get_config().get("activation") in ("sigmoid", "softmax")
            or type(last_layer).__name__ == "Softmax"
        )
        return NetworkSpec(
            runtime="tensorflow",
            architecture="Keras",
            output="probabilities" if outputs_probabilities else "logits",
        )


def _remove_compile_config(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove the loss and the optimiser, which are never loaded."""
    return {name: value for name, value in fields.items() if name != "compile_config"}


def _read_layer_config(path: Path) -> Any:
    import h5py

    def check_weights(file: Any) -> None:
        def find_external_data(name: str, link: Any) -> bool | None:
            if not isinstance(link, h5py.HardLink):
                return True
            return (
                isinstance(file[name], h5py.Dataset) and bool(file[name].external or file[name].is_virtual)
            ) or None

        if file.visititems_links(find_external_data):
            raise UsageError(f"{path} takes weights from other files, so it is not imported")

    if path.suffix == ".keras" and zipfile.is_zipfile(path):
        with (
            zipfile.ZipFile(path) as archive,
            h5py.File(io.BytesIO(archive.read("model.weights.h5"))) as file,
        ):
            check_weights(file)
            return json.loads(archive.read("config.json"), object_hook=_remove_compile_config)
    if path.suffix == ".keras" or not h5py.is_hdf5(path):
        raise UsageError(f"{path} is damaged, or its content does not match the extension {path.suffix}")
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise UsageError(f"{path} holds weights alone. Save the whole model with model.save().")
        check_weights(file)
        return json.loads(file.attrs["model_config"])
