"""A self-test of the training libraries, for `doctor`."""

from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from grading.bundles.bundle import load_bundle
from grading.models import SYNTHETIC_DEMO
from grading.runtimes.networks.backbone import SHALLOW, Backbone, BackboneSpec
from grading.runtimes.networks.tile_network import LinearHead, TileNetwork
from grading.training.export.network_files import export_ncnn


def check_export() -> str:
    """Export a small untrained network to ncnn and compare the outputs. Raise if any step fails."""
    import_module("grading.training.importing.torchscript")  # fails if torch lacks the TorchScript loader
    manifest = load_bundle(SYNTHETIC_DEMO).manifest
    input_px = manifest.tiling.input_px
    tiles = np.random.default_rng(0).integers(0, 256, (2, input_px, input_px, 3), np.uint8)
    backbone = Backbone(BackboneSpec(name=SHALLOW, input_px=input_px), pretrained=False)
    network = TileNetwork(backbone, LinearHead(backbone.feature_count, len(manifest.classes)))
    with TemporaryDirectory() as directory:
        export_ncnn(network, manifest, tiles, Path(directory))
    return f"torch {torch.__version__} exports a network, and ncnn gives the same outputs"
