"""Exports a torch network to ncnn, and verifies that the outputs match."""

import copy
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from timm.layers import LayerNorm2d
from timm.models.convnext import ConvNeXtBlock
from torch import nn

from grading.arrays import Pixels
from grading.bundles.bundle import seal_bundle
from grading.bundles.manifest import Manifest
from grading.errors import BundleError, UsageError
from grading.runtimes import normalise_tiles
from grading.runtimes.ncnn import GRAPH_FILE, WEIGHTS_FILE, NcnnNetwork
from grading.training.export.conversion import convert_to_ncnn, export_onnx

_MAX_PROBABILITY_ERROR = 0.01
_MAX_FEATURE_ERROR = 0.01  # relative to the L2 norm of the features


class NotExportableError(UsageError):
    """The network has a layer that ncnn lacks or computes differently."""


def export_ncnn(network: torch.nn.Module, manifest: Manifest, tiles: Pixels, output_directory: Path) -> None:
    """Export `network`, which returns logits and features, in half precision if it is accurate on `tiles`."""
    images = torch.from_numpy(normalise_tiles(tiles, manifest.preprocessing)).permute(0, 3, 1, 2).contiguous()
    network = network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    with torch.no_grad():
        logits, features = network(images)
    reason = ""
    with TemporaryDirectory() as name:
        temporary_directory = Path(name)
        onnx_path = temporary_directory / "network.onnx"
        for half_precision in (True, False):
            try:
                if not onnx_path.exists():
                    export_onnx(convert_linear_to_pointwise(network), manifest.tiling.input_px, onnx_path)
                convert_to_ncnn(
                    onnx_path, manifest.tiling.input_px, temporary_directory / "ncnn", half_precision
                )
                output = NcnnNetwork(seal_bundle(temporary_directory / "ncnn", manifest))(tiles)
            except BundleError as error:
                reason = str(error)
                break
            assert output.features is not None
            probability_error = float(np.abs(output.probabilities - logits.softmax(1).numpy()).max())
            feature_error = np.linalg.norm(output.features - features.numpy()) / np.linalg.norm(
                features.numpy()
            )
            if probability_error <= _MAX_PROBABILITY_ERROR and feature_error <= _MAX_FEATURE_ERROR:
                for file_name in (GRAPH_FILE, WEIGHTS_FILE):
                    shutil.copyfile(temporary_directory / "ncnn" / file_name, output_directory / file_name)
                return
            reason = (
                f"its probabilities differ from torch's by {probability_error:.3f}, "
                f"and its features by {feature_error:.1%}"
            )
    raise NotExportableError(f"{manifest.network.architecture} cannot run on the CPU runtime: {reason}")


def convert_linear_to_pointwise(network: nn.Module) -> nn.Module:
    """Return an equivalent copy of `network` whose ConvNeXt blocks have 1 by 1 convolutions for linear layers.

    In ncnn, reshaping for a linear layer costs ten times the layer itself.
    """
    network = copy.deepcopy(network)
    for block in list(network.modules()):
        if isinstance(block, ConvNeXtBlock) and _is_convertible(block):
            for name in ("fc1", "fc2"):
                linear = block.mlp.get_submodule(name)
                convolution = nn.Conv2d(linear.in_features, linear.out_features, 1)
                convolution.weight = nn.Parameter(linear.weight.detach()[..., None, None])
                convolution.bias = linear.bias
                block.mlp.set_submodule(name, convolution)
            norm = LayerNorm2d(len(block.norm.weight), eps=block.norm.eps)
            norm.load_state_dict(block.norm.state_dict())
            block.norm, block.use_conv_mlp = norm, True
    return network.eval()


def _is_convertible(block: ConvNeXtBlock) -> bool:
    return not block.use_conv_mlp and isinstance(block.norm, nn.LayerNorm) and not hasattr(block.mlp, "grn")
