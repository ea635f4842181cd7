"""Determines the true downsample of each stored level, and excludes images that are not levels.

Dimensions alone are not sufficient: a level that is padded to whole tiles fits several downsamples, and a
label can have the aspect ratio of the scan. In these cases, patches are compared with a larger level.
"""

import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from statistics import median

import numpy as np

from grading.arrays import Pixels
from grading.errors import DamagedRegionError
from grading.readers.sampling import read_scaled, resize
from grading.slide import Level, Slide

# (index, x, y, width, height) of a stored level. Raises DamagedRegionError where it has no pixels.
RegionReader = Callable[[int, int, int, int, int], Pixels]

_MAX_AMBIGUOUS_SIDE_PX = 4096  # above this size, an exact ratio cannot come from padding or a photograph
_MIN_TILE_PX, _MAX_PADDING_PX = 16, 4096
_MAX_TILE_ASPECT_RATIO = 8
_MAX_STEP = 64  # between the downsamples of consecutive levels
_COMMON_STEPS = {*range(2, 11), 12, 16, 18, 24, 27, 32}
_MAX_CANDIDATES = 8  # in addition to the common steps
_BLOCK_PX, _MAX_BLOCKS = 128, 128
_PATCH_PX, _PATCH_COUNT = 32, 3
_NOISE_VARIANCE = 16.0  # of compression and of the sensor, in 8-bit values
# Identical patches have a mismatch of 0, and unrelated patches of about 1.
_CLEAR_MISMATCH, _MAX_ALTERNATIVE_MISMATCH, _MAX_MISMATCH = 0.02, 0.12, 0.35


def resolve_levels(
    declared_levels: Sequence[Level],
    read_region: RegionReader,
    *,
    untrusted_indices: Collection[int] = (),
    unpadded_indices: Collection[int] = (),
) -> dict[int, Level]:
    """Return the levels without padding, largest first, by their index in `declared_levels`.

    `declared_levels` starts with the full resolution. Those in `untrusted_indices` may be photographs, and those
    in `unpadded_indices` are known not to be a whole number of tiles. Unambiguous levels are not read.
    """
    full_level = declared_levels[0]
    levels = {0: full_level}
    for index in sorted(range(1, len(declared_levels)), key=lambda index: -_get_area(declared_levels[index])):
        declared = declared_levels[index]
        # Levels that are padded to the same size may be stored in any order.
        larger_indices = [i for i in levels if i == 0 or _get_area(declared_levels[i]) > _get_area(declared)]
        reference_index = max(larger_indices, key=lambda i: levels[i].downsample_x)
        previous_downsample = levels[reference_index].downsample_x
        candidates = _list_candidates(declared, full_level, previous_downsample)
        is_exact = declared in candidates and _has_integer_downsample(declared)
        is_small = max(declared.width_px, declared.height_px) <= _MAX_AMBIGUOUS_SIDE_PX
        may_be_photograph = is_small and index in untrusted_indices
        may_hide_padding = index not in unpadded_indices and _may_hide_padding(declared, previous_downsample)
        level = declared if is_exact and not may_be_photograph else None
        if level is None or (is_small and may_hide_padding):
            if is_exact and not may_hide_padding:
                candidates = [declared]
            reference = _StoredLevel(levels[reference_index], reference_index, read_region)
            level = _choose_candidate(candidates, declared, index, read_region, reference) or level
        if level and all(level.downsample_x != other.downsample_x for other in levels.values()):
            levels[index] = level
    return dict(sorted(levels.items(), key=lambda item: item[1].downsample_x))


def has_corrections(declared_levels: Sequence[Level], levels: Mapping[int, Level]) -> bool:
    """Return whether `resolve_levels` changed or excluded any of `declared_levels`."""
    return levels != dict(enumerate(declared_levels))


def has_same_shape(size_px: tuple[int, int], full_size_px: tuple[int, int]) -> bool:
    """Return whether the aspect ratios are equal but for rounding."""
    (width, height), (full_width, full_height) = size_px, full_size_px
    return abs(width * full_height - height * full_width) <= 1.5 * (full_width + full_height)


def _list_candidates(declared: Level, full_level: Level, previous_downsample: float) -> list[Level]:
    """Return the interpretations that the dimensions of `declared` allow, the most probable first."""
    sides = (declared.width_px, full_level.width_px), (declared.height_px, full_level.height_px)
    candidates = []
    min_downsample = math.floor(previous_downsample) + 1
    for downsample in range(
        min_downsample, min(min_downsample * _MAX_STEP, max(full_level.width_px, full_level.height_px))
    ):
        # The full resolution may be padded too, which makes an unpadded level look too small.
        shortfall_px = 1 + _may_be_padded(full_level) * _MAX_PADDING_PX / downsample
        if all(-shortfall_px <= side - full_side / downsample < _MAX_PADDING_PX for side, full_side in sides):
            width, height = (min(side, math.ceil(full_side / downsample)) for side, full_side in sides)
            candidates.append(Level(width, height, float(downsample), float(downsample)))
    candidates.sort(key=lambda level: _compute_sort_key(level, declared, previous_downsample))
    is_proportional = has_same_shape(
        (declared.width_px, declared.height_px), (full_level.width_px, full_level.height_px)
    )
    if is_proportional and declared.downsample_x > previous_downsample:
        candidates.insert(int(_may_be_padded(declared) and not _has_integer_downsample(declared)), declared)
    common_steps = (
        level for level in candidates if level.downsample_x / previous_downsample in _COMMON_STEPS
    )
    return list(dict.fromkeys([*candidates[:_MAX_CANDIDATES], *common_steps]))


def _compute_sort_key(level: Level, declared: Level, previous_downsample: float) -> tuple[bool, float]:
    """Prefer multiples of `previous_downsample`, then little padding, no cropping and powers of two."""
    step = level.downsample_x / previous_downsample
    octaves = math.log2(level.downsample_x / max(declared.downsample_x, declared.downsample_y))
    return not step.is_integer(), abs(octaves) + (octaves < -0.01) + (not math.log2(step).is_integer())


def _choose_candidate(
    candidates: Sequence[Level], declared: Level, index: int, read_region: RegionReader, reference: Slide
) -> Level | None:
    best_candidate, best_mismatch, unconfirmed_candidate = None, _MAX_MISMATCH, None
    has_texture = False
    read_block = cache(read_region)
    for candidate in candidates:
        patches = _sample_patches(candidate, index, read_block)
        textured_patches = [patch for patch in patches if patch.is_textured]
        mismatch = _measure_mismatch(textured_patches or patches, candidate, reference)
        if textured_patches:
            has_texture = True
            limit = _MAX_MISMATCH if candidate is candidates[0] else _MAX_ALTERNATIVE_MISMATCH
            if mismatch < min(best_mismatch, limit):
                best_candidate, best_mismatch = (
                    candidate,
                    0.7 * mismatch,
                )  # a less probable one must be clearly better
            if mismatch < _CLEAR_MISMATCH:
                break
        elif candidate is candidates[0] and mismatch < _MAX_MISMATCH:
            unconfirmed_candidate = candidate
    # Sampling can miss sparse tissue in a large level. A small level without texture is discarded.
    is_fully_sampled = _get_area(declared) <= _MAX_BLOCKS * _BLOCK_PX**2
    is_probable = (
        unconfirmed_candidate == declared
        or max(declared.width_px, declared.height_px) > _MAX_AMBIGUOUS_SIDE_PX
    )
    return unconfirmed_candidate if is_probable and not (has_texture or is_fully_sampled) else best_candidate


@dataclass(frozen=True)
class _Patch:
    x: int
    y: int
    pixels: Pixels
    variance: float

    @property
    def is_textured(self) -> bool:
        return self.variance > _NOISE_VARIANCE


def _sample_patches(level: Level, index: int, read_region: RegionReader) -> list[_Patch]:
    """Return the most informative patch from each of a few blocks of `level`."""
    # The last row and column of a level can be mixed with padding.
    sides = max(1, level.width_px - 1), max(1, level.height_px - 1)
    block_size_px = [min(_BLOCK_PX, side) for side in sides]
    width, height = (min(_PATCH_PX, side) for side in sides)
    origins = list(product(*map(_list_offsets, sides, block_size_px)))
    patches: list[_Patch] = []
    for left, top in random.Random(0).sample(origins, min(len(origins), _MAX_BLOCKS)):
        try:
            block = read_region(index, left, top, block_size_px[0], block_size_px[1])
        except DamagedRegionError:
            continue
        block_patches = []
        for x, y in product(*map(_list_offsets, block_size_px, (width, height))):
            pixels = block[y : y + height, x : x + width]
            block_patches.append(_Patch(left + x, top + y, pixels, _get_variance(_smooth_patch(pixels))))
        # Two downsamples differ least near the origin.
        block_patches.sort(key=lambda patch: -patch.variance * (patch.x + patch.y + _PATCH_PX) ** 2)
        patches += block_patches[: max(1, _PATCH_COUNT // len(origins))]
        if sum(patch.is_textured for patch in patches) >= _PATCH_COUNT:
            break
    return sorted(patches, key=lambda patch: -patch.variance)[:_PATCH_COUNT]


def _list_offsets(length_px: int, window_px: int) -> list[int]:
    """Return the offsets of windows that cover `length_px`. The last may overlap its predecessor."""
    return [*range(0, length_px - window_px, window_px), length_px - window_px]


def _measure_mismatch(patches: Sequence[_Patch], level: Level, reference: Slide) -> float:
    """Return the median squared difference from `reference`, relative to the variance of the patches."""
    mismatches = []
    for patch in patches:
        height, width = patch.pixels.shape[:2]
        scale_x, scale_y = level.downsample_x, level.downsample_y
        box = (patch.x - 1) * scale_x, (patch.y - 1) * scale_y, (width + 2) * scale_x, (height + 2) * scale_y
        try:
            reference_pixels = read_scaled(reference, box, (width + 2, height + 2), 0)
        except DamagedRegionError:
            continue
        # Writers that round the level size, or pick the nearest pixel, shift a level by up to one pixel.
        shifts = [reference_pixels[y : y + height, x : x + width] for y, x in product(range(3), repeat=2)]
        expected = np.stack([_smooth_patch(pixels) for pixels in shifts])
        squared_difference = float(((_smooth_patch(patch.pixels) - expected) ** 2).mean(axis=(1, 2, 3)).min())
        mismatches.append(
            squared_difference / (patch.variance + _get_variance(expected[4]) + _NOISE_VARIANCE)
        )
    return median(mismatches) if mismatches else math.inf


def _smooth_patch(pixels: Pixels) -> np.ndarray:
    """Average out the differences between resampling filters."""
    return resize(pixels, (-(-pixels.shape[1] // 4), -(-pixels.shape[0] // 4))).astype(np.float32)


def _get_variance(samples: np.ndarray) -> float:
    return float(samples.var(axis=(0, 1)).mean())


def _get_area(level: Level) -> int:
    return level.width_px * level.height_px


def _may_be_padded(level: Level) -> bool:
    """Return whether both sides are multiples of some tile size."""
    return math.gcd(level.width_px, level.height_px) >= _MIN_TILE_PX


def _may_hide_padding(level: Level, previous_downsample: float) -> bool:
    """Return whether the next greater downsample, padded to whole tiles, could give the same dimensions."""
    padding_fraction = previous_downsample / (level.downsample_x + previous_downsample)
    max_tile_px = _MAX_TILE_ASPECT_RATIO * math.gcd(level.width_px, level.height_px)
    return _may_be_padded(level) and padding_fraction * max(level.width_px, level.height_px) < max_tile_px


def _has_integer_downsample(level: Level) -> bool:
    return level.downsample_x == level.downsample_y and level.downsample_x.is_integer()


class _StoredLevel(Slide):
    """One stored level as a slide, for `read_scaled`."""

    def __init__(self, level: Level, index: int, read_region: RegionReader) -> None:
        self.levels, self.spacing = (level,), None
        self._index, self._read_region = index, read_region

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self._read_region(self._index, x, y, width, height)

    def close(self) -> None:
        """The caller owns the file."""
