"""Writes each benchmark network as a WSInfer model directory, and as a bundle imported from it."""

import json
import warnings
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

from grading.bundles.manifest import Preprocessing
from grading.training.importing import import_model


def write_network(directory: Path, architecture: str) -> None:
    """Write `architecture` to `directory`. Weights are random, except for ResNet-18's backbone."""
    torch.manual_seed(0)
    name = "resnet18.a1_in1k" if architecture == "resnet18" else architecture
    network = timm.create_model(name, pretrained=name != architecture, num_classes=2).eval()
    torch.nn.init.normal_(network.get_classifier().weight, std=0.2 if name != architecture else 0.02)
    (source := directory / "source").mkdir(parents=True, exist_ok=True)
    save_file(network.state_dict(), source / "model.safetensors")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.jit.trace(network, torch.zeros(1, 3, 256, 256), check_trace=False).save(
            source / "torchscript_model.pt"
        )
    config = {
        "spec_version": "1.0",
        "architecture": architecture,
        "num_classes": 2,
        "class_names": ["negative", "positive"],
        "patch_size_pixels": 256,
        "spacing_um_px": 1.0,
        "transform": [
            {"name": "Resize", "arguments": {"size": 256}},
            {"name": "ToTensor"},
            {
                "name": "Normalize",
                "arguments": {"mean": Preprocessing().mean, "std": Preprocessing().deviation},
            },
        ],
    }
    (source / "config.json").write_text(json.dumps(config))
    import_model(source, directory / "bundle")
