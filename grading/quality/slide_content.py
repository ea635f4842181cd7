"""Determines the refusal reason for a slide that is not brightfield H&E, from its overview and sample patches."""

from itertools import permutations

import cv2
import numpy as np

from grading.arrays import Pixels
from grading.errors import FailedError, RefusedError
from grading.quality.focus import is_smooth, measure_details
from grading.quality.stain_check import StainSample
from grading.slide import Slide, Spacing
from grading.tissue.dyes import Mask, compute_coverage, make_square_kernel
from grading.tissue.mask import Tissue
from grading.tissue.patches import PatchGrid

_PATCH_COUNT = 16
_MIN_PATCH_COVERAGE = 0.08

_NO_TISSUE = "No tissue was found: the slide is blank"
_ONLY_PEN = "No tissue was found, only pen, ink or dirt"
_NOT_HE = "Not brightfield H&E: "
_INVERTED = _NOT_HE + "the colours are inverted"
_WRONG_ORDER = _NOT_HE + "the colour channels are in the wrong order, or it is another stain"


def sample_stain(slide: Slide, spacing: Spacing, tissue: Tissue) -> StainSample:
    """Return a colour sample of the tissue. Raise RefusedError if there is no focused brightfield tissue."""
    grid = PatchGrid(slide, spacing)
    stained = tissue.dyes.stained | tissue.stain_traces if tissue.is_faded else tissue.dyes.stained
    scanned = _read_patches(grid, tissue, stained | tissue.inked_tissue) or _read_patches(
        grid, tissue, tissue.dyes.ink
    )
    if not scanned:
        if tissue.scan.damaged_boxes:
            raise FailedError("The slide is damaged, and no tissue was found in the rest of it")
        raise RefusedError(
            _NOT_HE + "the image is greyscale or noise"
            if compute_coverage(tissue.textured) > 0.25
            else _NO_TISSUE
        )
    is_dark = (_get_channel_extremes(tissue.scan.pixels[::4, ::4])[1] < 50).mean() > 0.2
    if is_dark and not _has_glass(tissue) and (error := _find_dark_field_error(np.vstack(scanned))):
        raise RefusedError(error)
    downsampled = tissue.downsample_tiles(scanned, grid.spacing_um)
    patches, stained, ink = downsampled.pixels, downsampled.stained, downsampled.ink
    details = measure_details(patches, stained | ink)
    if np.mean([detail.is_noise for detail in details]) > 0.75:
        raise RefusedError(_NOT_HE + "the image is noise")
    if np.mean([detail.is_blurred for detail in details]) > 0.9:
        if cv2.meanStdDev(tissue.scan.pixels)[1].max() < 3:
            raise RefusedError(_NOT_HE + "the image is one flat colour")
        if ink.sum() > stained.sum():
            raise RefusedError(_ONLY_PEN)
        raise RefusedError("No tissue is in focus: the scan is blurred, or shows only pen or a flat colour")
    # Partial pen marks are handled by the tile checks.
    is_ink_free = ink.sum(axis=(1, 2)) < 0.1 * stained.sum(axis=(1, 2))
    return StainSample(np.vstack(list(patches[is_ink_free] if is_ink_free.mean() >= 0.25 else patches)))


def _read_patches(grid: PatchGrid, tissue: Tissue, mask: Mask) -> list[Pixels]:
    """Read evenly spaced patches that are well covered by the overview `mask`."""
    coverage = tissue.compute_mask_coverage(mask, *grid.edges)
    is_covered = coverage >= max(_MIN_PATCH_COVERAGE, min(0.4, float(coverage.max()) / 2))
    patches = grid.sample_patches(is_covered, _PATCH_COUNT)
    if is_covered.any() and not patches:
        raise FailedError("The slide is damaged wherever it shows tissue")
    return patches


def _has_glass(tissue: Tissue) -> bool:
    is_glass = _get_channel_extremes(tissue.scan.pixels[::4, ::4])[0] > 180
    return bool(is_glass.mean() > 0.2)


def _find_dark_field_error(scanned: Pixels) -> str | None:
    """Return the refusal reason for a dark slide, or None if the black areas are only unscanned glass."""
    if StainSample(255 - scanned).is_clearly_he:
        return _INVERTED
    darkest, brightest = _get_channel_extremes(scanned)
    is_bright = cv2.erode((brightest > 15).view(np.uint8), make_square_kernel(5)) > 0
    if is_bright.mean() > 0.05 and np.median(darkest[is_bright]) >= 25:
        # Fluorescence decays to black. Brightfield tissue has white gaps, or stays far from black.
        dim, bright = np.quantile(brightest[is_bright], (0.05, 0.95))
        if (darkest[is_bright] > 180).mean() > 0.02 or dim > 0.5 * bright:
            return None
    return _NOT_HE + "it is bright on a dark background, as fluorescence or an inverted image is"


def find_colour_error(sample: StainSample, tissue: Tissue) -> str | None:
    """Return the reason to refuse the slide for the colours of `sample`, or None."""
    if (sample.is_colourless or sample.is_other_stain) and is_smooth(sample.pixels, sample.dyes.ink):
        return _ONLY_PEN
    if sample.is_colourless:
        is_tissue = compute_coverage(tissue.textured & tissue.dyes.ink) > 0.3 * compute_coverage(
            tissue.dyes.ink
        )
        return _NOT_HE + "the image is greyscale" if is_tissue else _ONLY_PEN
    if not sample.is_other_stain:
        return _WRONG_ORDER if sample.has_red_and_blue_swapped else None
    if not _has_glass(tissue) and StainSample(255 - sample.pixels).is_clearly_he:
        return _INVERTED
    if any(StainSample(sample.pixels[..., order]).is_clearly_he for order in permutations(range(3))):
        return _WRONG_ORDER
    if sample.is_brown_or_blue:
        return _NOT_HE + "it is brown or blue without eosin, as immunohistochemistry is"
    return _NOT_HE + "its colours are those of another stain, or of pen"


def _get_channel_extremes(rgb: Pixels) -> tuple[Pixels, Pixels]:
    """Return the minimum and maximum channel value of each pixel."""
    red, green, blue = np.moveaxis(rgb, 2, 0)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
