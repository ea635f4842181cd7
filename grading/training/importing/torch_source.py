"""Functions shared by the formats that pnnx converts."""

from pathlib import Path
from typing import Literal

import torch

from grading.arrays import Floats
from grading.bundles.manifest import NetworkSpec
from grading.errors import UsageError
from grading.runtimes.ncnn import GRAPH_FILE

_RESHAPING_LAYERS = {"ExpandDims", "Flatten", "Noop", "Reshape", "Squeeze"}
_FUSED_SIGMOID = "9=4"


def run_module(module: torch.nn.Module, images: Floats) -> Floats:
    """Run `module` on channels-last `images`, and return its single output."""
    with torch.no_grad():
        outputs = module(torch.from_numpy(images).permute(0, 3, 1, 2).contiguous())
    if not isinstance(outputs, torch.Tensor):
        raise UsageError("The network gives several outputs, and a tile classifier must give one")
    return outputs.numpy()


def read_converted_spec(architecture: str, directory: Path) -> NetworkSpec:
    """Read the output type and the feature blob from the ncnn graph in `directory`.

    The features are the input of the last dense layer, or the network's output if there is none.
    """
    lines = (directory / GRAPH_FILE).read_text(encoding="utf-8").splitlines()[2:]
    layers = [
        fields for fields in map(str.split, reversed(lines)) if fields and fields[0] not in _RESHAPING_LAYERS
    ]
    features = next((fields[4] for fields in layers if fields[0] == "InnerProduct"), "out0")
    outputs_probabilities = layers[0][0] in ("Sigmoid", "Softmax") or _FUSED_SIGMOID in layers[0]
    output: Literal["logits", "probabilities"] = "probabilities" if outputs_probabilities else "logits"
    return NetworkSpec(architecture=architecture, output=output, options={"features": features})
