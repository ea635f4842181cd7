"""Runs TIAToolbox's PatchPredictor in its own environment, and times its network."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
import zarr
from safetensors.torch import load_file
from tiatoolbox import rcParam
from tiatoolbox.models.architecture.vanilla import CNNModel
from tiatoolbox.models.engine.patch_predictor import PatchPredictor
from tiatoolbox.models.models_abc import ModelABC

DURATIONS_S = []
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Classifier(ModelABC):
    """Equivalent to CNNModel, whose constructor always downloads ImageNet weights."""

    postproc = staticmethod(CNNModel.postproc)

    def __init__(self, model: Path) -> None:
        super().__init__()
        config = json.loads((model / "config.json").read_bytes())
        self.network = timm.create_model(config["architecture"], num_classes=config["num_classes"])
        self.network.load_state_dict(load_file(model / "model.safetensors"))
        self.network.to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.network(images.contiguous(memory_format=torch.channels_last)).softmax(1)

    @staticmethod
    def preproc(image):
        return (image / np.float32(255) - MEAN) / DEVIATION

    @staticmethod
    def infer_batch(model, batch_data, device="cpu"):
        start = time.perf_counter()
        probabilities = CNNModel.infer_batch(model, batch_data, device)
        DURATIONS_S.append(time.perf_counter() - start)
        return probabilities


def main(
    slide_directory: str,
    model: str,
    output_directory: str,
    compile_mode: str,
    worker_count: str,
    batch_size: str,
) -> None:
    (slide,) = Path(slide_directory).iterdir()
    rcParam["torch_compile_mode"] = compile_mode
    predictor = PatchPredictor(Classifier(Path(model)), int(batch_size), int(worker_count), verbose=False)
    stores = predictor.run(
        [slide],
        patch_mode=False,
        input_resolutions=[{"units": "mpp", "resolution": 1.0}],
        patch_input_shape=(256, 256),
        save_dir=Path(output_directory, "results"),
        output_type="zarr",
        return_probabilities=True,
    )
    store = zarr.open(stores[slide], mode="r")
    tile_keys = (f"{x},{y} at 1 µm" for x, y, *_ in store["coordinates"][:])
    tiles = dict(zip(tile_keys, store["probabilities"][:, -1].tolist(), strict=True))
    Path(output_directory, "measured.json").write_text(
        json.dumps({"tiles": tiles, "network_s": sum(DURATIONS_S)})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
