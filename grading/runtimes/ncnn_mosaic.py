"""Batched convolutions for ncnn, which takes one image at a time.

A late convolution has tens of megabytes of weights for an 8 × 8 feature map, so it is memory-bound. The
feature maps of several tiles are packed into one mosaic, separated by zeros that act as their padding, and
share one pass over the weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ncnn
import numpy as np

from grading.arrays import Floats
from grading.errors import BundleError

MAX_FEATURE_MAP_PX = 12
_MIN_WEIGHT_COUNT = 9 * 256 * 256
_WINOGRAD_BLOCK_PX = 4
# ncnn parameter ids for a 3 × 3 kernel with no dilation, stride 1 and zero padding of 1.
_REQUIRED_PARAMETERS = {"1": "3", "11": "3", "2": "1", "12": "1", "3": "1", "13": "1", "4": "1", "14": "1"}
_IGNORED_PARAMETERS = {"0", "5", "6", "9", "-23310"}  # channels, bias, size and activation


@dataclass(frozen=True)
class Convolution:
    """The names of a convolution's input and output blobs."""

    input_blob: str
    output_blob: str


def find_large_convolutions(graph_path: Path) -> Iterator[Convolution]:
    """Yield the 3 × 3 convolutions in `graph_path` that have enough weights to benefit from batching."""
    for tokens in map(str.split, graph_path.read_text(encoding="utf-8").splitlines()):
        if tokens[:1] == ["Convolution"] and tokens[2:4] == ["1", "1"]:
            parameters = dict(token.split("=", 1) for token in tokens[6:])
            geometry = {key: value for key, value in parameters.items() if key not in _IGNORED_PARAMETERS}
            if geometry == _REQUIRED_PARAMETERS and int(parameters["6"]) >= _MIN_WEIGHT_COUNT:
                yield Convolution(tokens[4], tokens[5])


def extract_blob(extractor: ncnn.Extractor, blob: str) -> Floats:
    """Run the network up to `blob` and return a copy of its values."""
    status, values = extractor.extract(blob)
    if status:
        raise BundleError(f"ncnn cannot run this network (error {status} at {blob})")
    return np.array(values.numpy(), np.float32)


def run_batched_convolution(
    net: ncnn.Net, extractors: Sequence[ncnn.Extractor], convolution: Convolution
) -> None:
    """Run `convolution` once for all `extractors`, and set its output blob in each of them."""
    feature_maps = [extract_blob(extractor, convolution.input_blob) for extractor in extractors]
    channels, height, width = feature_maps[0].shape

    def get_mosaic_shape(column_count: int) -> tuple[int, int]:
        return -(-len(feature_maps) // column_count) * (height + 1) - 1, column_count * (width + 1) - 1

    def count_winograd_blocks(column_count: int) -> int:
        block_rows, block_columns = (
            -(-side // _WINOGRAD_BLOCK_PX) for side in get_mosaic_shape(column_count)
        )
        return block_rows * block_columns

    column_count = min(range(1, len(feature_maps) + 1), key=count_winograd_blocks)
    cells = (divmod(index, column_count) for index in range(len(feature_maps)))
    slices = [
        np.s_[:, y : y + height, x : x + width]
        for y, x in ((row * (height + 1), column * (width + 1)) for row, column in cells)
    ]
    mosaic = np.zeros((channels, *get_mosaic_shape(column_count)), np.float32)
    for tile_slice, values in zip(slices, feature_maps, strict=True):
        mosaic[tile_slice] = values
    mosaic_extractor = net.create_extractor()
    _set_blob(mosaic_extractor, convolution.input_blob, mosaic)
    result = extract_blob(mosaic_extractor, convolution.output_blob)
    for tile_slice, extractor in zip(slices, extractors, strict=True):
        _set_blob(extractor, convolution.output_blob, result[tile_slice])


def _set_blob(extractor: ncnn.Extractor, blob: str, values: Floats) -> None:
    contiguous = np.ascontiguousarray(values)
    extractor.input(blob, ncnn.Mat(contiguous).clone())  # a Mat only borrows the array's memory
