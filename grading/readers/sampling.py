"""Resampling: reads a region of a slide at any scale, from the cheapest sufficient level and in bounded memory."""

import math

import cv2
import numpy as np

from grading.arrays import Pixels
from grading.slide import Slide

MAX_READ_PX = 2048
# A level may be this much coarser than requested, because scanners' 10x ranges from 0.88 to 1.01 µm/px.
LEVEL_TOLERANCE = 1.1


def select_level(slide: Slide, downsample_x: float, downsample_y: float) -> int:
    """Return the index of the smallest level whose downsample is at most the requested one, with tolerance."""
    return max(
        (
            index
            for index, level in enumerate(slide.levels)
            if level.downsample_x <= downsample_x * LEVEL_TOLERANCE
            and level.downsample_y <= downsample_y * LEVEL_TOLERANCE
        ),
        default=0,
    )


def read_scaled(
    slide: Slide,
    box: tuple[float, float, float, float],
    size_px: tuple[int, int],
    level: int | None = None,
) -> Pixels:
    """Return the full-resolution `box` (x, y, width, height), resampled to `size_px` (width, height).

    Areas outside the slide are white. `level` overrides the automatic choice of the source level.
    """
    x, y, width, height = box
    scale_x, scale_y = width / size_px[0], height / size_px[1]
    index = select_level(slide, scale_x, scale_y) if level is None else level
    source = slide.levels[index]
    column_spans = _split_axis(
        x / source.downsample_x, scale_x / source.downsample_x, size_px[0], source.width_px
    )
    row_spans = _split_axis(
        y / source.downsample_y, scale_y / source.downsample_y, size_px[1], source.height_px
    )
    canvas = None
    for rows, top, bottom in row_spans:
        for columns, left, right in column_spans:
            block = resize(
                slide.read(index, left, top, right - left, bottom - top),
                (columns.stop - columns.start, rows.stop - rows.start),
            )
            if block.shape[1::-1] == size_px:
                return block
            if canvas is None:
                canvas = np.full((size_px[1], size_px[0], 3), 255, np.uint8)
            canvas[rows, columns] = block
    return np.full((size_px[1], size_px[0], 3), 255, np.uint8) if canvas is None else canvas


def resize(pixels: Pixels, size_px: tuple[int, int]) -> Pixels:
    """Resize `pixels` to (width, height), by area averaging for a reduction and bilinearly otherwise."""
    if pixels.shape[1::-1] == size_px:
        return pixels
    method = cv2.INTER_AREA if pixels.shape[1] > size_px[0] else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, size_px, interpolation=method), np.uint8)


def downsample_stack(stack: Pixels, step: int) -> Pixels:
    """Downsample each image of `stack` by averaging blocks of `step` x `step` px. Partial blocks are dropped."""
    image_count, height, width = len(stack), stack.shape[1] // step, stack.shape[2] // step
    strip = stack[:, : height * step, : width * step].reshape(-1, width * step, *stack.shape[3:])
    return resize(strip, (width, image_count * height)).reshape(image_count, height, width, *stack.shape[3:])


def approximate_bilinear_filter(level_pixels: Pixels, downsample: float) -> Pixels:
    """Approximate Pillow's bilinear reduction of the full resolution, given a level with that `downsample`.

    A level is box-filtered, whereas Pillow uses a triangle twice as wide. This blur adds the difference in variance.
    """
    side_weight = (1 + 2 / downsample**2) / 24
    weights = np.array([side_weight, 1 - 2 * side_weight, side_weight], np.float32)
    return np.asarray(cv2.sepFilter2D(level_pixels, -1, weights, weights, borderType=cv2.BORDER_REPLICATE))


def _split_axis(origin: float, scale: float, output_px: int, level_px: int) -> list[tuple[slice, int, int]]:
    """Split one axis into reads of at most `MAX_READ_PX`. Return (output slice, level start, level end) for each."""
    first = max(0, round(-origin / scale))
    last = min(output_px, round((level_px - origin) / scale))
    step = max(1, math.floor(MAX_READ_PX / scale))
    spans = []
    for start in range(first, last, step):
        stop = min(start + step, last)
        level_start = min(max(0, round(origin + start * scale)), level_px - 1)
        level_end = max(level_start + 1, min(level_px, round(origin + stop * scale)))
        spans.append((slice(start, stop), level_start, level_end))
    return spans
