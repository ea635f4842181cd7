"""Tests whether the colours of sampled tissue are those of haematoxylin and eosin."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from grading.arrays import Floats, Pixels
from grading.tissue.background import WHITE
from grading.tissue.dyes import ColourMasks

_MIN_PIXEL_COUNT = 500
_MIN_DENSITY = 0.15
_BLACK_LEVEL = 8  # keeps the density of black finite
_NEIGHBOURHOOD_PX = 15, 15
_CONTRAST_SIGMA_PX = 1.5  # JPEG chroma subsampling corrupts finer colour detail
_CONTRAST_WINDOW_PX = 21, 21
_SPOT_WEIGHT = 1.5
_RESIDUAL_FLOOR = 0.005  # optical density; about the quantisation error
_MIN_SPOT_REDNESS = 0.01
_CLEAR_SPOT_BLUENESS = 0.02


@dataclass(frozen=True)
class ScoreLimits:
    """A score below `refusal` is not H&E. From there to `warning`, colour alone cannot decide."""

    refusal: float
    warning: float


@dataclass(frozen=True)
class StainLimits:
    """The defaults are the output of `benchmarks/stain_guard.py`."""

    hue: ScoreLimits = ScoreLimits(0.5, 0.91)
    eosin: ScoreLimits = ScoreLimits(0.36, 0.39)
    channel_order: ScoreLimits = ScoreLimits(-0.18, -0.05)


@dataclass(frozen=True, eq=False)
class StainSample:
    """Tissue pixels, and the colour scores computed from them."""

    pixels: Pixels  # white-balanced, at about 2 µm/px
    limits: StainLimits = StainLimits()

    @cached_property
    def dyes(self) -> ColourMasks:
        return ColourMasks(np.ascontiguousarray(self.pixels))

    def get_hue_fraction(self, start_deg: int, end_deg: int) -> float:
        """Return the fraction of the coloured pixels with a hue from `start_deg` up to `end_deg`, modulo 360."""
        is_in_range = (self._hues_deg - start_deg) % 360 < (end_deg - start_deg) % 360
        return np.count_nonzero(is_in_range) / max(1, len(is_in_range))

    @property
    def is_colourless(self) -> bool:
        return len(self._hues_deg) < 0.2 * cv2.countNonZero(self.dyes.ink)

    @property
    def is_brown_or_blue(self) -> bool:
        return (
            self.get_hue_fraction(10, 60) > 0.03 or self.get_hue_fraction(190, 262) > 0.7 or self._lacks_eosin
        )

    @property
    def is_other_stain(self) -> bool:
        if len(self._hues_deg) < _MIN_PIXEL_COUNT:
            return False  # too few coloured pixels to decide
        # A colour cast also makes H&E brown or blue, but leaves its eosin measurable.
        has_eosin = self._has_enough_pixels and self.eosin_score >= self.limits.eosin.warning
        return (
            self.hue_score < self.limits.hue.refusal
            or self._lacks_eosin
            or (self._lacks_pink and not has_eosin)
        )

    @property
    def is_unusual(self) -> bool:
        """Whether any score is below its warning limit."""
        if len(self._hues_deg) >= _MIN_PIXEL_COUNT and (
            self._lacks_pink or self.hue_score < self.limits.hue.warning
        ):
            return True
        return self._has_enough_pixels and (
            self.eosin_score < self.limits.eosin.warning
            or self.channel_order_score < self.limits.channel_order.warning
        )

    @property
    def is_clearly_he(self) -> bool:
        """A strict test, used to confirm that inverting or permuting the channels restores H&E."""
        return self.get_hue_fraction(236, 16) > 0.9 and not self.is_other_stain and self._spot_blueness > 0.01

    @property
    def has_red_and_blue_swapped(self) -> bool:
        """Swapping red and blue preserves the hue range, but makes nuclei redder than their neighbourhood."""
        return (
            self._spot_blueness < -_MIN_SPOT_REDNESS
            and self.channel_order_score < self.limits.channel_order.refusal
        )

    @property
    def may_have_red_and_blue_swapped(self) -> bool:
        """Whether one sign of a swap is present, and the other does not contradict it."""
        score, limit = self.channel_order_score if self._has_enough_pixels else 0, self.limits.channel_order
        # Blood lowers the score of correctly ordered channels, but the nuclei are then clearly blue.
        has_blue_nuclei = (
            self._spot_blueness >= _CLEAR_SPOT_BLUENESS and self.hue_score >= self.limits.hue.warning
        )
        return (score < limit.refusal and not has_blue_nuclei) or (
            self._spot_blueness < -_MIN_SPOT_REDNESS and score < -limit.refusal
        )

    @cached_property
    def hue_score(self) -> float:
        """The fraction of the coloured pixels that have a hue of H&E."""
        return self.get_hue_fraction(224, 16)

    @cached_property
    def eosin_score(self) -> float:
        """The 90th percentile of the excess absorption of green: DAB 0.1, haematoxylin 0.3, eosin 0.6."""
        red, green, blue = (density[self._stain_mask] for density in self._densities)
        return float(np.quantile(1 - (red + blue) / (2 * green), 0.9))

    @cached_property
    def channel_order_score(self) -> float:
        """Positive for H&E. Swapping red and blue negates it.

        Haematoxylin and eosin differ mainly in their absorption of red, so red varies more independently of
        green than blue does, and the darkest spots absorb more red than blue. Both terms use local contrasts
        of optical density, in which a colour cast cancels.
        """
        red, green, blue = (
            (cv2.GaussianBlur(density, (0, 0), _CONTRAST_SIGMA_PX) - cv2.blur(density, _CONTRAST_WINDOW_PX))[
                self._stain_mask
            ]
            for density in self._densities
        )
        red_residual, blue_residual = (
            np.abs(channel - green * (channel * green).sum() / ((green * green).sum() + 1e-6)).mean()
            + _RESIDUAL_FLOOR
            for channel in (red, blue)
        )
        is_spot = red + blue >= np.quantile(red + blue, 0.95)
        spot_blueness = (red - blue)[is_spot].mean() / max(
            _RESIDUAL_FLOOR, (red + green + blue)[is_spot].mean()
        )
        return float(np.log(red_residual / blue_residual) + _SPOT_WEIGHT * spot_blueness)

    @property
    def _lacks_pink(self) -> bool:
        is_brown = self.get_hue_fraction(12, 60) > max(0.04, self.get_hue_fraction(280, 350) / 2)
        return is_brown or self.get_hue_fraction(262, 360) < 0.1

    @property
    def _lacks_eosin(self) -> bool:
        """DAB over haematoxylin mixes to a mauve that has the hue of H&E, but is less saturated."""
        return self._has_enough_pixels and self.eosin_score < self.limits.eosin.refusal

    @cached_property
    def _hues_deg(self) -> np.ndarray:
        return self.dyes.get_hues_deg()

    @cached_property
    def _densities(self) -> list[Floats]:
        """Optical density in red, green and blue."""
        transmittance = (np.arange(256, dtype=np.float32) + _BLACK_LEVEL) / (WHITE + _BLACK_LEVEL)
        table = -np.log(np.minimum(transmittance, 1))
        return [np.asarray(cv2.LUT(channel, table), np.float32) for channel in cv2.split(self.pixels)]

    @cached_property
    def _stain_mask(self) -> np.ndarray:
        return (self.dyes.stained > 0) & (self._densities[1] > _MIN_DENSITY)

    @property
    def _has_enough_pixels(self) -> bool:
        return bool(np.count_nonzero(self._stain_mask) >= _MIN_PIXEL_COUNT)

    @cached_property
    def _blueness(self) -> np.ndarray:
        """From -1 for red to 1 for blue."""
        red, green, blue = self._densities
        return np.asarray((red - blue) / (red + green + blue + 0.05))

    @cached_property
    def _spot_blueness(self) -> float:
        """The blueness of the darkest spots, which in H&E are nuclei, relative to their neighbourhood."""
        if not self._has_enough_pixels:
            return 0.0
        weight = self._stain_mask.astype(np.float32)
        neighbourhood_weight = cv2.blur(weight, _NEIGHBOURHOOD_PX)[self._stain_mask]

        def compute_local_contrast(values: np.ndarray) -> np.ndarray:
            return np.asarray(
                values[self._stain_mask]
                - cv2.blur(values * weight, _NEIGHBOURHOOD_PX)[self._stain_mask] / neighbourhood_weight
            )

        darkness = compute_local_contrast(self._densities[0] + self._densities[2])
        return float(compute_local_contrast(self._blueness)[darkness >= np.quantile(darkness, 0.95)].mean())
