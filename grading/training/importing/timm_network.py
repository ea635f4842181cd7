"""Imports a timm classifier."""

from contextlib import suppress
from pathlib import Path

from safetensors.torch import save_file

from grading.arrays import Floats
from grading.bundles.manifest import NetworkSpec
from grading.errors import BundleError
from grading.runtimes.devices import TORCH_WEIGHTS_FILE
from grading.runtimes.networks.timm_classifier import ClassifierWithFeatures, TimmSpec, build_classifier
from grading.training.export.conversion import convert_to_ncnn, export_onnx
from grading.training.importing.torch_source import run_module


class TimmNetwork:
    def __init__(self, spec: TimmSpec, weights: Path) -> None:
        self._spec, self._model = spec, build_classifier(spec, weights)

    def __call__(self, images: Floats) -> Floats:
        return run_module(self._model, images)

    def write_files(self, input_px: int, output_directory: Path, temporary_directory: Path) -> NetworkSpec:
        with suppress(BundleError):  # verification then finds no ncnn network, and falls back to torch
            export_onnx(
                ClassifierWithFeatures(self._model).eval(), input_px, temporary_directory / "network.onnx"
            )
            convert_to_ncnn(temporary_directory / "network.onnx", input_px, output_directory)
        state = {name: value.contiguous().clone() for name, value in self._model.state_dict().items()}
        save_file(state, output_directory / TORCH_WEIGHTS_FILE)
        return NetworkSpec(architecture=self._spec.name, options={"timm": self._spec.model_dump(mode="json")})
