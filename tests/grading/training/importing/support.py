"""Small networks in third-party formats, and slides of synthetic tissue."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from integration.cli import main
from tests.slides import generate_tissue, write_tiff

MEAN, STD = [0.6462, 0.507, 0.8055], [0.1381, 0.1674, 0.1358]
TORCHSCRIPT_DIRECTORY = Path(__file__).with_name("torchscript")


def run_cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def make_varied_tissue(side_px, spacing_um=1.0, seed=0):
    """Return tissue with a brightness gradient, so that tiles differ, and a grey strip that must not be whitened."""
    ramp = np.add.outer(*[np.linspace(0, 0.15, side_px)] * 2)[..., None]
    pixels = (generate_tissue(side_px, side_px, spacing_um=spacing_um, seed=seed) * (1 - ramp)).astype(
        np.uint8
    )
    pixels[:, -side_px // 8 :] = 222
    return pixels


def grade_tiles(directory, bundle, pixels, spacing_um):
    """Grade `pixels` as a slide. Return each tile's image and its predicted probability."""
    slide = write_tiff(
        directory / "slide.tif", pixels, spacing_um=spacing_um, compression="zlib", downsamples=(1,)
    )
    line = json.loads(
        run_cli("grade", slide, "--model", bundle, "--json", "--out", directory / "results").stdout
    )
    with (Path(line["files"]) / "tiles.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    boxes = [[int(row[name]) for name in ("x", "y", "width", "height")] for row in rows]
    tiles = [Image.fromarray(pixels[y : y + height, x : x + width]) for x, y, width, height in boxes]
    assert len(tiles) >= 9
    return tiles, np.array([float(row["probability"]) for row in rows])


def calibrate_batch_norms(network, side_px):
    """Calibrate the batch norms of `network` on tissue, so that its outputs are neither saturated nor constant."""
    import torch

    pixels = make_varied_tissue(4 * side_px).reshape(4, side_px, 4, side_px, 3).transpose(0, 2, 4, 1, 3)
    images = (pixels.reshape(-1, 3, side_px, side_px) / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(
        STD, (3, 1, 1)
    )
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.ones_(layer.weight)
    with torch.no_grad():
        network.train()(torch.tensor(images, dtype=torch.float32))
    return network.eval()


def build_small_cnn(output_count=2, side_px=48):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 8, 3, 2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
    ]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, output_count))
    nn.init.normal_(network[-1].weight, std=0.7)
    return calibrate_batch_norms(network, side_px)


def build_small_resnet(output_count=2, side_px=48):
    import timm
    import torch

    torch.manual_seed(0)
    return calibrate_batch_norms(timm.create_model("test_resnet", num_classes=output_count), side_px)


def copy_torchscript(name, path):
    return Path(shutil.copyfile(TORCHSCRIPT_DIRECTORY / f"{name}.pt", path))


def load_fixture_network(output_count):
    """The eager network with the weights of the TorchScript fixtures."""
    import torch

    network = build_small_cnn(output_count)
    with np.load(TORCHSCRIPT_DIRECTORY / f"weights_{output_count}.npz") as weights:
        network.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()})
    return network


def write_wsinfer(
    directory, classes=("other", "tumour"), architecture="custom", patch_px=96, size_px=48, **fields
):
    directory.mkdir()
    config = {
        "spec_version": "1.0",
        "architecture": architecture,
        "num_classes": len(classes),
        "class_names": list(classes),
        "patch_size_pixels": patch_px,
        "spacing_um_px": 1.0,
        "transform": [
            {"name": "Resize", "arguments": {"size": size_px}},
            {"name": "ToTensor"},
            {"name": "Normalize", "arguments": {"mean": MEAN, "std": STD}},
        ],
    }
    (directory / "config.json").write_text(json.dumps(config | fields))
    return directory


def predict_like_wsinfer(network, tiles, size_px=48, interpolation=2):
    """Predict as WSInfer does: torchvision transforms on Pillow images, then softmax, or sigmoid for one output."""
    import torch
    from torchvision import transforms

    transform = transforms.Compose(
        [transforms.Resize(size_px, interpolation), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    )
    with torch.no_grad():
        logits = network(torch.stack(list(map(transform, tiles))))
    return (logits.softmax(1) if logits.shape[1] > 1 else logits.sigmoid()).numpy()


def assert_same_probabilities(actual, expected):
    assert np.ptp(expected) > 0.02, "the network must distinguish the tiles, or any preprocessing would pass"
    np.testing.assert_allclose(actual, expected, atol=0.001)
