"""Estimates the background: the colour of the glass, and the fill colours of unscanned areas."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from grading.arrays import Booleans, Pixels
from grading.tissue.dyes import ColourMasks, find_texture, make_square_kernel

WHITE = 244  # scanners set clear glass a little below 255
Colour = tuple[int, int, int]

_BLACK = (0, 0, 0)
_BLACK_TOLERANCE = 12
_GREY_TOLERANCE = 4
_SOLID_KERNEL = np.ones((5, 5), np.uint8)
_MIN_BACKGROUND_FRACTION = 0.02  # of the overview, for a colour to count as background
_SAMPLE_SIDE_PX = 256
# The lowest ratio of the darkest to the brightest channel of glass. It is higher for the hues of H&E.
_MIN_TINT_RATIO = 0.45
_MIN_PINK_TINT_RATIO = 0.7
_MAX_FILL_SPREAD = 40  # between the channels
_MIN_LUMEN_LEVEL = 180  # mean of the channels
_MAX_GLASS_RANGE = 6  # of the green channel within 5 × 5 overview pixels
_MAX_EXCESS_BRIGHTNESS = 1.06  # of tissue over glass
_ADJACENT_SAMPLES = 15  # side of the neighbourhood in which glass is adjacent to tissue


@dataclass(frozen=True)
class Background:
    """The background colours of one slide."""

    glass: Colour | None = None  # None if the glass is already white, or absent
    fills: tuple[Colour, ...] = ()

    def whiten(self, rgb: Pixels) -> Pixels:
        """Return `rgb` white-balanced, with fill colours replaced by white. May return `rgb` itself."""
        result = rgb if self.glass is None else np.asarray(cv2.LUT(rgb, self._gains), np.uint8)
        for fill in self.fills:
            if cv2.countNonZero(fill_mask := _find_solid_area(rgb, fill)):
                fill_mask = cv2.dilate(
                    fill_mask, _SOLID_KERNEL
                )  # includes the border blurred by scaling and JPEG
                result = np.asarray(
                    cv2.copyTo(np.full_like(result, WHITE), fill_mask, result.copy()), np.uint8
                )
        return result

    @cached_property
    def _gains(self) -> Pixels:
        glass = np.array(self.glass)
        levels = np.arange(256)[:, None, None] * max(WHITE, glass.max()) / glass
        return np.asarray(np.minimum(levels.round(), 255), np.uint8)


def find_background(overview: Pixels) -> Background:
    """Estimate the glass and fill colours from the slide's `overview`."""
    fills = [_BLACK] if cv2.countNonZero(_find_solid_area(overview, _BLACK)) else []
    if min(overview.shape[:2]) < 2:
        return Background(None, tuple(fills))
    sample = _ColourSample(overview)
    glass = None
    if sample.is_glass.mean() > _MIN_BACKGROUND_FRACTION:
        median_colour, glass = (
            _get_quantile_colour(sample.pixels[sample.is_glass], quantile) for quantile in (0.5, 0.85)
        )
        # Tissue only absorbs light, so a grey that is darker than the tissue is a fill colour.
        saturated_brightness = sample.brightest[sample.is_saturated]
        if (
            len(saturated_brightness)
            and (saturated_brightness > _MAX_EXCESS_BRIGHTNESS * max(glass)).mean() > 0.1
        ):
            glass = WHITE, WHITE, WHITE
        if max(median_colour) < 0.9 * max(glass) and np.ptp(median_colour) <= _MAX_FILL_SPREAD:
            fills.append(median_colour)
    glass = sample.find_mountant_colour(glass) or glass
    is_white = glass is None or (min(glass) >= WHITE - 6 and max(glass) - min(glass) <= 2)
    return Background(None if is_white else glass, tuple(fills))


class _ColourSample:
    """A regular subsample of an overview, with the pixels that may be glass."""

    def __init__(self, overview: Pixels) -> None:
        step = max(2, max(overview.shape[:2]) // _SAMPLE_SIDE_PX)
        grid = np.s_[:-1:step, :-1:step]
        self.pixels = overview[grid].astype(np.int16)
        green = np.ascontiguousarray(overview[..., 1])
        # Reductions over the first axis are faster than over the last.
        self._channels = np.ascontiguousarray(np.moveaxis(self.pixels, 2, 0))
        self.brightest, darkest = self._channels.max(axis=0), self._channels.min(axis=0)
        spread = self.brightest - darkest
        self.is_saturated = spread > np.where(self.pixels[..., 1] == darkest, 18, _MAX_FILL_SPREAD)
        self._has_stain_hue = ColourMasks(np.ascontiguousarray(overview[grid])).faint > 0
        self._is_uniform = (
            cv2.morphologyEx(green, cv2.MORPH_GRADIENT, _SOLID_KERNEL)[grid] <= _MAX_GLASS_RANGE
        )
        self._is_textured = find_texture(green)[grid] > 0
        min_ratio = np.where(self._has_stain_hue, _MIN_PINK_TINT_RATIO, _MIN_TINT_RATIO)
        self._is_plausible = (darkest >= min_ratio * self.brightest) & (self.brightest >= 100)
        # Only its lack of texture distinguishes tinted glass from pale tissue.
        is_flat = np.abs(self.pixels[..., 1] - green[1::step, 1::step]) <= 3
        is_flat &= self._is_uniform | ~(self._has_stain_hue | self.is_saturated)
        # Unscanned areas are read as pure white, so they are excluded from the glass estimate.
        self.is_glass: Booleans = is_flat & self._is_plausible & (darkest < 252)

    def find_mountant_colour(self, glass: Colour | None) -> Colour | None:
        """Return the tint around or within the tissue if it differs from the brightest `glass`, else None.

        Mountant covers only a part of the slide, and a field that is full of tissue has no open glass.
        """
        if not self._is_textured.any():
            return None
        is_adjacent = cv2.dilate(self._is_textured.view(np.uint8), make_square_kernel(_ADJACENT_SAMPLES)) > 0
        candidates = is_adjacent & self.is_glass & self._is_uniform
        if glass is None:
            luminance = self._channels.sum(axis=0) * (self._channels.min(axis=0) < 252)
            candidates = luminance >= max(3 * _MIN_LUMEN_LEVEL, np.quantile(luminance, 0.995))
        is_tinted = (
            self._is_plausible & ~self._has_stain_hue & (np.ptp(self._channels, axis=0) > _MAX_GLASS_RANGE)
        )
        if (candidates & is_tinted).sum() <= candidates.sum() / 2:
            return None
        colour = _get_quantile_colour(self.pixels[candidates & is_tinted], 0.5)
        if glass and np.ptp(np.subtract(colour, glass)) <= _MAX_GLASS_RANGE:
            return None
        is_brighter = (self.pixels[self._is_textured] > _MAX_EXCESS_BRIGHTNESS * np.array(colour)).any(axis=1)
        return colour if is_brighter.mean() <= 0.05 else None


def _get_quantile_colour(pixels: np.ndarray, quantile: float) -> Colour:
    """Return the median colour of the `pixels` whose green level is near `quantile`."""
    level = np.quantile(pixels[:, 1], quantile, method="nearest")
    red, green, blue = np.median(pixels[np.abs(pixels[:, 1] - level) <= 4], axis=0)
    return round(red), round(green), round(blue)


def _find_solid_area(rgb: Pixels, colour: Colour) -> np.ndarray:
    tolerance = _BLACK_TOLERANCE if colour == _BLACK else _GREY_TOLERANCE
    matches = cv2.inRange(rgb, np.subtract(colour, tolerance), np.add(colour, tolerance))
    return cv2.morphologyEx(matches, cv2.MORPH_OPEN, _SOLID_KERNEL) if cv2.countNonZero(matches) else matches
