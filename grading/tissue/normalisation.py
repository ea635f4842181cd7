"""Reinhard colour normalisation, in OpenCV's 8-bit CIELAB."""

import cv2
import numpy as np

from grading.arrays import Pixels
from grading.bundles.manifest import StainStatistics

# These limits prevent the amplification of noise in uniformly coloured tissue.
_MAX_GAIN = 3.0
_MIN_DEVIATION = 0.5
# Between these values of its darkest channel, a pixel is blended from normalised tissue to unchanged glass.
_GLASS_RAMP_START, _GLASS_RAMP_END = 215, 240


def measure_stain(pixels: Pixels) -> StainStatistics:
    """Return the stain statistics of tissue `pixels`, which have shape (pixel_count, 3).

    Sample them from the whole slide: per-tile normalisation would make stroma resemble glands.
    """
    stained = pixels[pixels.min(axis=1) < _GLASS_RAMP_START]
    lab = cv2.cvtColor((stained if len(stained) else pixels)[:, None], cv2.COLOR_RGB2LAB)
    mean, deviation = cv2.meanStdDev(lab)
    return StainStatistics(
        mean=tuple(mean.ravel().round(3)),
        deviation=tuple(np.maximum(deviation.ravel(), _MIN_DEVIATION).round(3)),
    )


def normalise_stain(rgb: Pixels, source: StainStatistics, target: StainStatistics) -> Pixels:
    """Map `rgb` from the `source` stain statistics to `target`, leaving glass unchanged."""
    levels = np.arange(256.0)
    gain = np.clip(np.divide(target.deviation, source.deviation), 1 / _MAX_GAIN, _MAX_GAIN)
    table = np.clip((levels[:, None, None] - source.mean) * gain + target.mean, 0, 255).round()
    lab = cv2.LUT(cv2.cvtColor(rgb, cv2.COLOR_RGB2LAB), table.astype(np.uint8))
    red, green, blue = cv2.split(rgb)
    ramp = np.interp(levels, (_GLASS_RAMP_START, _GLASS_RAMP_END), (0, 1)).astype(np.float32)
    glass_weight = np.asarray(cv2.LUT(cv2.min(cv2.min(red, green), blue), ramp), np.float32)
    return np.asarray(
        cv2.blendLinear(rgb, cv2.cvtColor(lab, cv2.COLOR_LAB2RGB), glass_weight, 1 - glass_weight), np.uint8
    )
