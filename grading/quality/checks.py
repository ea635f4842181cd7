"""Model-independent checks for stain, focus and pen marks."""

from collections.abc import Mapping
from enum import IntEnum

import cv2
import numpy as np

from grading.errors import RefusedError
from grading.quality.focus import MIN_SIDE_PX, find_blurred_tiles
from grading.quality.slide_content import find_colour_error, sample_stain
from grading.slide import Slide, Spacing
from grading.tissue.dyes import compute_coverage, compute_coverages, find_dense_pixels, make_square_kernel
from grading.tissue.mask import DownsampledTiles, Tissue

_MAX_EXCLUDED_FRACTION = 0.25
_MAX_DAMAGED_FRACTION = 0.1  # lower, because the content of damaged tiles is unknown
_MAX_INK_FRACTION = 0.15
_INK_PATCH_UM = 14  # ink is solid; a dark or blue nucleus is smaller than this

# Replaces the manifest's `max_unfamiliar_fraction` on a slide with unusual colours.
MAX_UNFAMILIAR_FRACTION = 0.1


class Exclusion(IntEnum):
    """The reason that a tile was not graded. The values are stored in results."""

    NONE = 0
    PEN = 1
    BLUR = 2
    DAMAGED = 3
    DEBRIS = 4
    SPARSE = 5  # the tile has tissue, but less than the model's `min_tissue_fraction`

    @property
    def description(self) -> str:
        return (
            *("graded", "covered by pen or ink", "out of focus", "damaged in the file", "debris"),
            "in strips or fragments too small for a tile",
        )[self]


class StainWarning(IntEnum):
    """A slide-level stain finding that does not justify a refusal. The values are stored in results."""

    NONE = 0
    UNUSUAL_COLOUR = 1  # colour statistics cannot decide whether the slide is H&E
    FADED = 2  # the tissue mask and the model are unreliable
    CHANNEL_ORDER = 3  # red and blue may be swapped, which the familiarity check does not detect reliably


def check_slide(slide: Slide, spacing: Spacing, tissue: Tissue) -> StainWarning:
    """Return the slide's stain warning. Raise RefusedError if it does not show brightfield H&E tissue."""
    sample = sample_stain(slide, spacing, tissue)
    if tissue.is_faded:
        return StainWarning.FADED  # the colours of a faded stain are unreliable
    if error := find_colour_error(sample, tissue):
        raise RefusedError(error)
    if sample.may_have_red_and_blue_swapped:
        return StainWarning.CHANNEL_ORDER
    return StainWarning.UNUSUAL_COLOUR if sample.is_unusual else StainWarning.NONE


def check_tiles(tiles: DownsampledTiles) -> list[Exclusion]:
    """Return the exclusion status of each tile: BLUR, PEN or NONE."""
    exclusions = [Exclusion.NONE] * len(tiles.pixels)
    if min(tiles.pixels.shape[1:3]) >= MIN_SIDE_PX:
        is_blurred = find_blurred_tiles(tiles.pixels, tiles.stained | tiles.ink, tiles.spacing_um)
        exclusions = [Exclusion.BLUR if value else Exclusion.NONE for value in is_blurred]
    patch_px = _INK_PATCH_UM / tiles.spacing_um
    for index in np.flatnonzero(compute_coverages(tiles.ink) > _MAX_INK_FRACTION).tolist():
        solid_ink = cv2.dilate(
            find_dense_pixels(tiles.ink[index], patch_px, 0.8), make_square_kernel(patch_px)
        )
        if compute_coverage(solid_ink & tiles.ink[index]) > _MAX_INK_FRACTION:
            exclusions[index] = Exclusion.PEN
    return exclusions


def get_exclusion_review_reason(counts: Mapping[Exclusion, int]) -> str | None:
    """Return a review reason if the fraction of excluded tiles in `counts` exceeds its limit, else None."""
    counts = {exclusion: count for exclusion, count in counts.items() if exclusion is not Exclusion.SPARSE}
    tile_count = sum(counts.values())
    fractions = {
        exclusion: count / tile_count for exclusion, count in sorted(counts.items()) if exclusion and count
    }
    if (
        sum(fractions.values()) <= _MAX_EXCLUDED_FRACTION
        and fractions.get(Exclusion.DAMAGED, 0) <= _MAX_DAMAGED_FRACTION
    ):
        return None
    return ", ".join(
        f"{fraction:.0%} of the tissue is {exclusion.description}"
        for exclusion, fraction in fractions.items()
    )


def get_stain_review_reason(warning: StainWarning, unfamiliar_fraction: float | None) -> str | None:
    """Return the reason to withhold every label, or None.

    `unfamiliar_fraction` is the fraction of graded tiles that are unfamiliar, or None if the model has no
    familiarity check.
    """
    if warning == StainWarning.FADED:
        return "faded stain: some or all of the tissue is too pale to be graded reliably"
    if warning == StainWarning.CHANNEL_ORDER:
        return "unusual stain: the red and blue channels may be swapped"
    if warning == StainWarning.NONE:
        return None
    if unfamiliar_fraction is None:
        return "unusual stain: the colours are atypical of H&E, and the model has no familiarity check"
    if unfamiliar_fraction > MAX_UNFAMILIAR_FRACTION:
        return (
            f"unfamiliar tissue: the colours are atypical of H&E, and {unfamiliar_fraction:.0%} of the tiles "
            "are unlike the model's training tissue"
        )
    return None
