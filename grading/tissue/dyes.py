"""Classifies white-balanced pixels by colour as H&E stain, ink or background.

H&E hues range from blue-violet through pink to red. Glass, dust and coverslip edges are unsaturated, so no
threshold has to be fitted to a slide.
"""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from grading.arrays import Doubles, Pixels

Mask = NDArray[np.uint8]  # 0 or 255

# (start hue in degrees, maximum saturation of H&E from that hue). Blue ink is more saturated.
_SATURATION_BY_HUE = ((0, 1.0), (16, 0.0), (224, 0.45), (236, 0.65), (256, 1.0))
# (brightness, minimum saturation of stain). Black ink transmits some of the tissue's colour.
_STAIN_BY_BRIGHTNESS = ((25, 1.0), (40, 0.6), (60, 0.4), (100, 0.2), (170, 0.07), (230, 0.045))
_FAINT_SATURATION = 0.017
_INK_SATURATION = 0.1
_INK_BRIGHTNESS = 0.67
_TEXTURE_CONTRAST = 0.01
_MIN_REFERENCE_FRACTION = 0.1  # of a tile that must be stained to serve as the reference for its ink
_MAX_GLASS_SATURATION = 0.35
_MIN_GLASS_GREEN = 100
_MIN_GLASS_CONTRAST = 1.25  # against the median green of the tissue
_MIN_VIOLET_HUE_DEG, _MAX_VIOLET_HUE_DEG = 240, 280


class ColourMasks:
    """The `stained` and `ink` masks of a white-balanced RGB image."""

    def __init__(self, rgb: Pixels) -> None:
        self._hue, self._saturation, self._brightness = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV))
        self._green = rgb[..., 1]
        max_saturation = cv2.LUT(self._hue, _build_max_saturation_table())
        self._has_stain_hue = np.asarray(cv2.compare(self._saturation, max_saturation, cv2.CMP_LE), np.uint8)
        is_saturated = cv2.compare(
            self._saturation, cv2.LUT(self._brightness, _build_min_saturation_table()), cv2.CMP_GT
        )
        self.stained: Mask = self._has_stain_hue & np.asarray(is_saturated, np.uint8)
        self._coloured = find_pixels_above(self._saturation, _INK_SATURATION)
        # Pixels that are dark, or have a hue outside H&E. This includes other stains.
        self.ink: Mask = (
            self._coloured | ~find_pixels_above(self._brightness, _INK_BRIGHTNESS)
        ) & ~self.stained

    @property
    def faint(self) -> Mask:
        """The mask of weakly stained pixels, such as fat in an overview."""
        return self._has_stain_hue & find_pixels_above(self._saturation, _FAINT_SATURATION) & ~self.ink

    def compute_tile_masks(self) -> tuple[Mask, Mask]:
        """Return `stained` and `ink` for a single tile, with its ink compared against its own tissue.

        Pen absorbs light, so a weak colour that is brighter than the tissue is glass under a colour cast.
        Saturated violet in tissue that is violet throughout is dense haematoxylin.
        """
        if compute_coverage(self.stained) < _MIN_REFERENCE_FRACTION:
            return self.stained, self.ink
        is_stained, is_ink = self.stained > 0, self.ink > 0
        is_glass = (self._saturation < 255 * _MAX_GLASS_SATURATION) & (
            self._green
            > max(_MIN_GLASS_GREEN, _MIN_GLASS_CONTRAST * float(np.median(self._green[is_stained])))
        )
        is_violet = is_ink & (self._hue >= _MIN_VIOLET_HUE_DEG // 2) & (self._hue < _MAX_VIOLET_HUE_DEG // 2)
        is_violet &= (self._brightness > 60) & (self._saturation > 255 * _MAX_GLASS_SATURATION)
        # The offset of 90° keeps the reds on both sides of 0° above violet.
        is_violet &= np.median((2 * self._hue[is_stained].astype(int) - 90) % 360) + 90 < _MAX_VIOLET_HUE_DEG
        return np.uint8(255) * (is_stained | is_violet), np.uint8(255) * (is_ink & ~is_glass & ~is_violet)

    def get_hues_deg(self) -> NDArray[np.int64]:
        """Return the hue in degrees of every clearly coloured pixel."""
        return 2 * np.asarray(
            self._hue[(self._coloured & find_pixels_above(self._brightness, 0.15)) > 0], np.int64
        )


def compute_coverage(mask: np.ndarray) -> float:
    """Return the fraction of nonzero pixels in `mask`."""
    return cv2.countNonZero(mask) / mask.size


def compute_coverages(masks: Mask) -> Doubles:
    """Return the fraction of nonzero pixels in each of a stack of `masks`."""
    return np.asarray(masks.sum(axis=(1, 2), dtype=np.uint32) / (255 * masks[0].size))


def close_gaps(mask: np.ndarray, gap_px: float) -> Mask:
    """Return the morphological closing of `mask`, which fills gaps up to `gap_px` wide."""
    return np.asarray(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, make_square_kernel(gap_px)), np.uint8)


def find_pixels_above(values: np.ndarray, fraction: float) -> Mask:
    """Return the mask of the uint8 `values` that exceed `fraction` of 255."""
    return np.asarray(cv2.threshold(values, 255 * fraction, 255, cv2.THRESH_BINARY)[1], np.uint8)


def find_dense_pixels(mask: np.ndarray, side_px: float, fraction: float) -> Mask:
    """Return the pixels around which `mask` fills more than `fraction` of a square of `side_px`."""
    return find_pixels_above(cv2.blur(mask, make_square_kernel(side_px).shape), fraction)


def find_texture(grey: Pixels) -> Mask:
    """Return the pixels that are surrounded by fine detail, which a single edge does not produce."""
    return find_dense_pixels(
        find_pixels_above(cv2.absdiff(grey, cv2.medianBlur(grey, 3)), _TEXTURE_CONTRAST), 11, 0.3
    )


def make_square_kernel(side_px: float) -> Mask:
    """Return a square structuring element, with `side_px` rounded to an odd number."""
    return np.ones((round(side_px) | 1,) * 2, np.uint8)


@cache
def _build_max_saturation_table() -> Mask:
    table = np.zeros(256, np.uint8)
    for hue_deg, saturation in _SATURATION_BY_HUE:
        table[hue_deg // 2 :] = round(255 * saturation)
    return table


@cache
def _build_min_saturation_table() -> Mask:
    brightness, saturation = zip(*_STAIN_BY_BRIGHTNESS, strict=True)
    return np.asarray(255 * np.interp(np.arange(256), brightness, saturation), np.uint8)
