"""Converts stored samples to 8-bit RGB."""

from collections.abc import Iterable

import cv2
import numpy as np

from grading.arrays import Pixels


def estimate_bit_depth(samples: Iterable[np.ndarray]) -> int:
    """Return the bit depth in use in uint16 `samples`, estimated from their maximum.

    Cameras store 8 to 14 bits in 16 without declaring it, and a brightfield image always has a nearly white pixel.
    """
    used_bits = max((int(block[..., :3].max()) for block in samples), default=0).bit_length()
    return max(8, used_bits + used_bits % 2) if used_bits else 16


def to_rgb(samples: np.ndarray, bits: int = 8, *, premultiplied: bool = False) -> Pixels:
    """Convert RGB or RGBA `samples` with `bits` significant bits to 8-bit RGB, composited over white."""
    if samples.dtype != np.uint8:
        alpha = samples[..., 3:]
        samples = np.minimum(samples >> (bits - 8), 255).astype(np.uint8)
        if alpha.size and int(alpha.max()) >> bits:  # alpha may use all 16 bits although the colours do not
            samples[..., 3:] = alpha >> 8
    if samples.shape[2] == 3:
        return samples
    colour = np.asarray(cv2.cvtColor(samples, cv2.COLOR_RGBA2RGB), np.uint8)
    if samples[..., 3].min() == 255:
        return colour
    opacity = cv2.cvtColor(samples[..., 3], cv2.COLOR_GRAY2RGB)
    foreground = colour if premultiplied else cv2.multiply(colour, opacity, scale=1 / 255)
    return np.asarray(cv2.add(foreground, cv2.bitwise_not(opacity)), np.uint8)


def convert_ycbcr_to_rgb(samples: Pixels) -> Pixels:
    return np.asarray(cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB), np.uint8)
