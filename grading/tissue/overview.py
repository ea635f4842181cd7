"""Reads a low-resolution image of a whole slide, in bounded memory and tolerating damaged regions."""

import math
from dataclasses import dataclass

import numpy as np

from grading.arrays import Pixels
from grading.errors import DamagedRegionError, FailedError
from grading.parallel import get_core_count, map_in_threads
from grading.readers.sampling import MAX_READ_PX, read_scaled, select_level
from grading.slide import Slide, Spacing

MAX_SIDE_PX = 2048
_FINEST_SPACING_UM = 4.0
_MAX_READER_COUNT = 8  # each holds a full read in memory
_MIN_RETRY_PX = 128
_MAX_FAILED_READS = 5_000

Box = tuple[float, float, float, float]  # x, y, width, height at full resolution


@dataclass(frozen=True, eq=False)
class Overview:
    """A low-resolution image of a whole slide, with square pixels."""

    pixels: Pixels
    spacing_um: float
    downsample_x: float
    downsample_y: float
    damaged_boxes: tuple[Box, ...]  # regions that are damaged at every level; white in `pixels`


def read_overview(slide: Slide, spacing: Spacing) -> Overview:
    """Return an overview of `slide` whose longer side is at most MAX_SIDE_PX."""
    longest_um = max(slide.width_px * spacing.x_um, slide.height_px * spacing.y_um)
    target_um = max(longest_um / MAX_SIDE_PX, min(0.85 * _FINEST_SPACING_UM, longest_um / 256))
    # A power of two is usually a level, which then needs no resampling.
    spacing_um = spacing.x_um * 2 ** max(0, math.ceil(math.log2(target_um / spacing.x_um)))
    downsample_x, downsample_y = spacing_um / spacing.x_um, spacing_um / spacing.y_um
    size_px = max(1, int(slide.width_px / downsample_x)), max(1, int(slide.height_px / downsample_y))
    tolerant_slide = _DamageTolerantSlide(slide)
    source_level = slide.levels[select_level(slide, downsample_x, downsample_y)]
    band_px = max(1, int(MAX_READ_PX * source_level.downsample_y / downsample_y))

    def read_band(top: int) -> Pixels:
        height = min(band_px, size_px[1] - top)
        return read_scaled(
            tolerant_slide,
            (0, top * downsample_y, size_px[0] * downsample_x, height * downsample_y),
            (size_px[0], height),
        )

    band_tops = range(0, size_px[1], band_px)
    worker_count = min(len(band_tops), _MAX_READER_COUNT, max(slide.read_concurrency, get_core_count()))
    pixels = np.vstack(list(map_in_threads(read_band, band_tops, worker_count)))
    return Overview(pixels, spacing_um, downsample_x, downsample_y, tuple(tolerant_slide.gaps))


class _DamageTolerantSlide(Slide):
    """Bisects a failed read, and reads the damaged boxes from the next higher-resolution level."""

    def __init__(self, slide: Slide) -> None:
        self._slide = slide
        self.levels, self.spacing = slide.levels, slide.spacing
        self.gaps: list[Box] = []
        self._failure_count = 0

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        try:
            return self._slide.read(level, x, y, width, height)
        except DamagedRegionError as error:
            self._failure_count += 1
            if self._failure_count > _MAX_FAILED_READS:
                raise FailedError(f"Much of the slide is damaged. {error}") from error
        if width > max(height, _MIN_RETRY_PX):
            half = width // 2
            return np.hstack(
                [self.read(level, x, y, half, height), self.read(level, x + half, y, width - half, height)]
            )
        if height > _MIN_RETRY_PX:
            half = height // 2
            return np.vstack(
                [self.read(level, x, y, width, half), self.read(level, x, y + half, width, height - half)]
            )
        downsample_x, downsample_y = self.levels[level].downsample_x, self.levels[level].downsample_y
        box = x * downsample_x, y * downsample_y, width * downsample_x, height * downsample_y
        if level:
            return read_scaled(self, box, (width, height), level - 1)
        self.gaps.append(box)
        return np.full((height, width, 3), 255, np.uint8)

    def close(self) -> None:
        """Do nothing: the caller owns the wrapped slide."""
