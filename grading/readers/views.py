"""Wrappers that crop, rotate, flip or recalibrate a slide. Closing a wrapper closes its source."""

import math
from dataclasses import replace

import numpy as np

from grading.arrays import Pixels
from grading.errors import RefusedError
from grading.slide import Level, Slide, Spacing


class _SlideView(Slide):
    def __init__(self, source: Slide) -> None:
        self._source = source
        self.levels = source.levels
        self.spacing = source.spacing
        self.read_concurrency, self.has_corrected_levels = (
            source.read_concurrency,
            source.has_corrected_levels,
        )

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self._source.read(level, x, y, width, height)

    def close(self) -> None:
        self._source.close()


class RecalibratedSlide(_SlideView):
    """`source` with its pixel size replaced by `spacing`."""

    def __init__(self, source: Slide, spacing: Spacing | None) -> None:
        super().__init__(source)
        self.spacing = spacing


class CroppedSlide(_SlideView):
    """A full-resolution rectangle of `source`, white outside it. On reduced levels the origin is rounded."""

    def __init__(self, source: Slide, x: int, y: int, width: int, height: int) -> None:
        super().__init__(source)
        if not (
            max(x, 0) < min(x + width, source.width_px) and max(y, 0) < min(y + height, source.height_px)
        ):
            raise RefusedError(f"The cropped region {(x, y, width, height)} lies outside the slide")
        self._origin_px = x, y
        self.levels = tuple(
            replace(
                level,
                width_px=max(1, math.floor(width / level.downsample_x)),
                height_px=max(1, math.floor(height / level.downsample_y)),
            )
            for level in source.levels
        )

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        source_level = self._source.levels[level]
        x += round(self._origin_px[0] / source_level.downsample_x)
        y += round(self._origin_px[1] / source_level.downsample_y)
        left, top = max(x, 0), max(y, 0)
        right, bottom = min(x + width, source_level.width_px), min(y + height, source_level.height_px)
        if (right - left, bottom - top) == (width, height):
            return self._source.read(level, x, y, width, height)
        pixels = np.full((height, width, 3), 255, np.uint8)
        if left < right and top < bottom:
            source_pixels = self._source.read(level, left, top, right - left, bottom - top)
            pixels[top - y : bottom - y, left - x : right - x] = source_pixels
        return pixels


class FlippedSlide(_SlideView):
    """`source` mirrored horizontally (`left_right`), vertically (`top_bottom`) or both."""

    def __init__(self, source: Slide, *, left_right: bool, top_bottom: bool) -> None:
        super().__init__(source)
        self._left_right, self._top_bottom = left_right, top_bottom

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        if self._left_right:
            x = self.levels[level].width_px - x - width
        if self._top_bottom:
            y = self.levels[level].height_px - y - height
        pixels = self._source.read(level, x, y, width, height)
        return np.ascontiguousarray(
            pixels[:: -1 if self._top_bottom else 1, :: -1 if self._left_right else 1]
        )


class _TransposedSlide(_SlideView):
    def __init__(self, source: Slide) -> None:
        super().__init__(source)
        self.levels = tuple(
            Level(level.height_px, level.width_px, level.downsample_y, level.downsample_x)
            for level in source.levels
        )
        if spacing := source.spacing:
            self.spacing = replace(spacing, x_um=spacing.y_um, y_um=spacing.x_um)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        # Not contiguous: the flip that is always applied next makes a copy.
        return self._source.read(level, y, x, height, width).swapaxes(0, 1)


def rotate_slide(source: Slide, quarter_turns: int) -> Slide:
    """Return `source` rotated clockwise by `quarter_turns` times 90 degrees."""
    turns = quarter_turns % 4
    unflipped = _TransposedSlide(source) if turns % 2 else source
    return FlippedSlide(unflipped, left_right=turns in (1, 2), top_bottom=turns in (2, 3))
