"""The CPU runtime. A network takes a normalised image as `in0` and returns `out0` and optional features."""

import ncnn
import numpy as np

from grading.arrays import Floats, Pixels
from grading.bundles.bundle import Bundle
from grading.errors import BundleError
from grading.runtimes import Output, to_probabilities
from grading.runtimes.ncnn_mosaic import (
    MAX_FEATURE_MAP_PX,
    extract_blob,
    find_large_convolutions,
    run_batched_convolution,
)

GRAPH_FILE = "network.param"
WEIGHTS_FILE = "network.bin"
_MOSAIC_BATCH_SIZE = 8


class NcnnNetwork:
    """A `Network` that runs a bundle's ncnn graph in float32, on the calling thread."""

    def __init__(self, bundle: Bundle) -> None:
        manifest, preprocessing = bundle.manifest, bundle.manifest.preprocessing
        self._net = ncnn.Net()
        options = self._net.opt
        options.num_threads = 1  # one tile for each core is faster than several cores for one tile
        options.use_vulkan_compute = False
        # Full precision, so that results do not depend on the CPU.
        options.use_fp16_storage = options.use_fp16_packed = options.use_fp16_arithmetic = False
        options.use_bf16_storage = False
        # On small feature maps, 6 × 6 Winograd blocks are no faster than 4 × 4, and use more memory.
        options.use_winograd63_convolution = False
        graph, weights = bytes(bundle.file(GRAPH_FILE)), bytes(bundle.file(WEIGHTS_FILE))
        if self._net.load_param(graph) or self._net.load_model(weights):
            raise BundleError(f"ncnn cannot load the network in {bundle.folder}")
        channel_step = -1 if preprocessing.bgr else 1
        self._pixel_type = getattr(ncnn.Mat.PixelType, "PIXEL_RGB2BGR" if preprocessing.bgr else "PIXEL_RGB")
        self._mean = [255 * value for value in preprocessing.mean[::channel_step]]
        self._scale = [1 / (255 * value) for value in preprocessing.deviation[::channel_step]]
        self._is_logits = manifest.network.output == "logits"
        features = manifest.network.options.get("features", "out1" in self._net.output_names() and "out1")
        # Features first: ncnn frees a blob as soon as the next layer has used it.
        self._output_blobs = [str(features), "out0"] if features else ["out0"]
        probe = self._create_extractor(np.zeros((manifest.tiling.input_px,) * 2 + (3,), np.uint8))
        self._batched_convolutions = [
            convolution
            for convolution in find_large_convolutions(bundle.file(GRAPH_FILE))
            if extract_blob(probe, convolution.input_blob).shape[-1] <= MAX_FEATURE_MAP_PX
        ]
        if self._batched_convolutions:
            self.batch_tiles = _MOSAIC_BATCH_SIZE

    def __call__(self, tiles: Pixels) -> Output:
        batch_size = _MOSAIC_BATCH_SIZE if self._batched_convolutions else 1
        rows = [
            row
            for start in range(0, len(tiles), batch_size)
            for row in self._run_batch(tiles[start : start + batch_size])
        ]
        *features, values = (np.stack(column) for column in zip(*rows, strict=True))
        return Output(to_probabilities(values, self._is_logits), features[0] if features else None)

    def _run_batch(self, tiles: Pixels) -> list[list[Floats]]:
        extractors = [self._create_extractor(tile) for tile in tiles]
        for convolution in self._batched_convolutions if len(tiles) > 1 else ():
            run_batched_convolution(self._net, extractors, convolution)
        return [
            [extract_blob(extractor, blob).ravel() for blob in self._output_blobs] for extractor in extractors
        ]

    def _create_extractor(self, tile: Pixels) -> ncnn.Extractor:
        height, width = tile.shape[:2]
        image = ncnn.Mat.from_pixels(np.ascontiguousarray(tile), self._pixel_type, width, height)
        image.substract_mean_normalize(self._mean, self._scale)
        extractor = self._net.create_extractor()
        extractor.input("in0", image)
        return extractor
