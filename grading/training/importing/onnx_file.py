"""Imports an ONNX file. pnnx converts it, and OpenCV runs the original for comparison."""

from pathlib import Path

import cv2
import numpy as np
import onnx

from grading.arrays import Floats
from grading.bundles.manifest import NetworkSpec
from grading.errors import UsageError
from grading.training.export.conversion import convert_to_ncnn
from grading.training.importing.external_model import ExternalModel, get_side_px
from grading.training.importing.torch_source import read_converted_spec


def read_onnx(path: Path) -> ExternalModel:
    """Validate and load the ONNX classifier at `path`."""
    try:
        model = onnx.load(path)  # refuses external weights outside the file's directory
    except Exception as error:  # protobuf and onnx share no base class
        raise UsageError(f"{path} cannot be read as ONNX: {error}") from error
    initialiser_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initialiser_names]
    shape = [dimension.dim_value for dimension in inputs[0].type.tensor_type.shape.dim] if inputs else []
    if len(inputs) != 1 or len(model.graph.output) != 1 or len(shape) != 4 or 3 not in (shape[1], shape[3]):
        raise UsageError(f"{path} is not a tile classifier, which takes one RGB image and has one output")
    if inputs[0].type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
        raise UsageError(
            f"{path} does not take 32-bit floats. Export it again without half precision or int8."
        )
    is_channels_last = shape[1] != 3
    side_px = get_side_px(shape[1:3] if is_channels_last else shape[2:], path)
    return ExternalModel(
        "ONNX", lambda: _OnnxNetwork(model, inputs[0].name, is_channels_last), input_px=side_px or None
    )


class _OnnxNetwork:
    def __init__(self, model: onnx.ModelProto, input_name: str, is_channels_last: bool) -> None:
        self._model, self._input_name, self._is_channels_last = model, input_name, is_channels_last

    def __call__(self, images: Floats) -> Floats:
        network = cv2.dnn.readNetFromONNX(np.frombuffer(self._model.SerializeToString(), np.uint8))
        rows = []
        for image in images if self._is_channels_last else images.transpose(0, 3, 1, 2):
            network.setInput(np.ascontiguousarray(image[None]))
            rows.append(np.array(network.forward(), np.float32).ravel())
        return np.stack(rows)

    def write_files(self, input_px: int, output_directory: Path, temporary_directory: Path) -> NetworkSpec:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph, name = model.graph, self._input_name
        if self._is_channels_last:
            name = "slidegrade_channels_first"
            graph.node.insert(
                0, onnx.helper.make_node("Transpose", [name], [self._input_name], perm=[0, 2, 3, 1])
            )
        del graph.input[:], graph.value_info[:]
        graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 3, input_px, input_px])
        )
        graph.output[0].type.tensor_type.ClearField("shape")
        (temporary_directory / "model.onnx").write_bytes(model.SerializeToString())
        convert_to_ncnn(temporary_directory / "model.onnx", input_px, output_directory)
        return read_converted_spec("ONNX", output_directory)
