"""Helpers that read and compare pixels."""

import numpy as np

from grading.readers import open_slide


def read_level(slide, level=0):
    return slide.read(level, 0, 0, slide.levels[level].width_px, slide.levels[level].height_px)


def read_pixels(path, **options):
    with open_slide(path, **options) as slide:
        return read_level(slide)


def compute_mean_difference(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(np.int16) - expected).mean()
