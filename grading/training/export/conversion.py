"""Conversion to ncnn: torch modules are exported to ONNX, and pnnx converts ONNX and TorchScript files."""

import shutil
import subprocess
import warnings
from pathlib import Path

import pnnx
import torch

from grading.errors import BundleError
from grading.runtimes.ncnn import GRAPH_FILE, WEIGHTS_FILE


def export_onnx(network: torch.nn.Module, input_px: int, path: Path) -> None:
    """Write `network` to `path` for a batch of one image. Raise `BundleError` if ONNX lacks an operator."""
    images = torch.zeros(1, 3, input_px, input_px)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            # The dynamo exporter emits Gather and ReduceMax nodes that pnnx cannot map to ncnn layers.
            torch.onnx.export(network, (images,), str(path), dynamo=False)
    except torch.onnx.OnnxExporterError as error:
        raise BundleError(f"ONNX export failed: {str(error).splitlines()[0]}") from error


def convert_to_ncnn(
    source: Path, input_px: int, output_directory: Path, half_precision: bool = False
) -> None:
    """Convert `source` to ncnn files. pnnx writes working files beside it, so use a temporary directory."""
    # pnnx's own Python wrapper prints the whole graph and then imports the code that it generates.
    arguments = (
        f"inputshape=[1,3,{input_px},{input_px}]",
        f"ncnnparam={GRAPH_FILE}",
        f"ncnnbin={WEIGHTS_FILE}",
        f"fp16={int(half_precision)}",
    )
    process = subprocess.run(
        [pnnx.EXEC_PATH, source.name, *arguments], cwd=source.parent, capture_output=True, check=False
    )
    if process.returncode or not (source.parent / WEIGHTS_FILE).is_file():
        raise BundleError(
            f"pnnx ended with status {process.returncode}: {process.stderr[-200:].decode(errors='replace')}"
        )
    output_directory.mkdir(exist_ok=True)
    for name in (GRAPH_FILE, WEIGHTS_FILE):
        shutil.move(source.parent / name, output_directory / name)
