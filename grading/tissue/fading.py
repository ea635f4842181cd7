"""Detects and amplifies stain that is too faint for the thresholds in `grading.tissue.dyes`."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from grading.arrays import Pixels
from grading.tissue.background import WHITE
from grading.tissue.dyes import Mask, compute_coverage, find_dense_pixels

_WINDOW_PX = 7
_MIN_GREEN_DEFICIT = 1.5  # 8-bit levels below the mean of red and blue
_MIN_TEXTURE_FRACTION = 0.25
# JPEG quantises a smaller deficit to zero in most blocks, so it needs a wider window and stronger texture.
_WIDE_WINDOW_PX = 21
_MIN_WEAK_GREEN_DEFICIT = 0.25
_MIN_STRONG_DETAIL = 0.45  # 8-bit levels, after a band-pass filter that suppresses sensor noise
_TARGET_CONTRAST = 100  # 8-bit levels between the glass and the darkest stain of a tile
_MAX_GAIN = 12
_MIN_TRACE_FRACTION = 0.75  # of a faded patch; the walls of fat cells cover less
DARK_FRACTION = 0.02  # the darkest pixels of a patch, which measure its stain strength


@dataclass(frozen=True)
class FadingLimit:
    """A slide is faded if patches with no stain darker than `green_level` reach either area limit."""

    green_level: int
    tissue_fraction: float
    region_mm2: float  # connected


FADING_LIMITS = (
    FadingLimit(185, tissue_fraction=0.05, region_mm2=0.25),  # the tissue mask misses some of this tissue
    FadingLimit(155, tissue_fraction=0.3, region_mm2=math.inf),  # it is detected, but resembles necrosis
)


def is_faded_patch(rgb: Pixels, green_level: int) -> bool:
    """Return whether `rgb` is filled with tissue that has no stain darker than `green_level`."""
    is_pale = np.quantile(rgb[..., 1], DARK_FRACTION) > green_level
    return bool(is_pale) and compute_coverage(find_stain_traces(rgb)) > _MIN_TRACE_FRACTION


def find_stain_traces(rgb: Pixels) -> Mask:
    """Return the textured pixels that absorb more green than red and blue. Tinted glass has no texture."""
    red, green, blue = cv2.split(rgb)
    deficit = cv2.addWeighted(red, 0.5, blue, 0.5, 0, dtype=cv2.CV_32F) - green
    is_pink = cv2.blur(deficit, (_WINDOW_PX, _WINDOW_PX)) >= _MIN_GREEN_DEFICIT
    strong_detail = np.abs(
        cv2.boxFilter(green, cv2.CV_32F, (3, 3)) - cv2.boxFilter(green, cv2.CV_32F, (9, 9))
    )
    is_pink |= (cv2.blur(deficit, (_WIDE_WINDOW_PX, _WIDE_WINDOW_PX)) >= _MIN_WEAK_GREEN_DEFICIT) & (
        cv2.blur(strong_detail, (_WINDOW_PX, _WINDOW_PX)) >= _MIN_STRONG_DETAIL
    )
    # A median filter preserves edges, so the boundary of a flat area is not texture.
    detail = np.uint8(255) * (green != cv2.medianBlur(green, 3))
    return np.asarray(find_dense_pixels(detail, _WINDOW_PX, _MIN_TEXTURE_FRACTION) * is_pink, np.uint8)


def amplify_stain(rgb: Pixels) -> Pixels:
    """Stretch the contrast of a pale tile on white glass. Only pixels with stain traces change."""
    darkest, brightest = np.quantile(rgb[..., 1], (DARK_FRACTION, 1 - DARK_FRACTION))
    glass = max(WHITE, brightest)
    gain = min(_MAX_GAIN, _TARGET_CONTRAST / max(1, glass - darkest))
    if gain <= 1:
        return rgb
    amplified = np.clip(WHITE - gain * (glass - rgb.astype(np.float32)), 0, WHITE).astype(np.uint8)
    return np.where(find_stain_traces(rgb)[..., None], amplified, rgb)
