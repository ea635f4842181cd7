from collections import Counter

import numpy as np

from grading.bundles.manifest import Preprocessing, Tiling
from grading.inference.tile_source import TileSource
from grading.quality.checks import Exclusion, get_exclusion_review_reason
from grading.readers import open_slide
from grading.slide import Level, Slide, Spacing

ONE_UM = Spacing(1, 1)


class PixelSlide(Slide):
    def __init__(self, pixels):
        self.pixels = np.ascontiguousarray(pixels)
        self.levels, self.spacing = (Level(*pixels.shape[1::-1]),), ONE_UM

    def read(self, level, x, y, width, height):
        return self.pixels[y : y + height, x : x + width].copy()

    def close(self):
        pass


def count_exclusions(source, tile_px=256):
    """Return the number of tiles with each Exclusion value in `source`, a path or an RGB array."""
    with PixelSlide(source) if isinstance(source, np.ndarray) else open_slide(source) as slide:
        tiling = Tiling(tile_px=tile_px, spacing_um=1, input_px=tile_px)
        counts = Counter()
        for block in TileSource(slide, slide.spacing or ONE_UM, tiling, Preprocessing()).read_blocks():
            counts.update([Exclusion.NONE] * len(block.rows) + list(block.exclusions.values()))
    return counts


def is_gradable(counts):
    """Return whether any tile is graded and the exclusions give no review reason."""
    return counts[Exclusion.NONE] > 0 and get_exclusion_review_reason(counts) is None


def apply_illumination(pixels, glass):
    """Return `pixels` under an illumination that gives clear glass the colour `glass`."""
    return (pixels * (np.float32(glass) / 244)).round().astype(np.uint8)


"""In-memory slides and tile counts for the tests of tissue detection and quality checks."""
