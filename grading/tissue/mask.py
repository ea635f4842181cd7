"""Tissue detection by stain colour. Unlike a histogram threshold, it also works on images without glass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from numpy.typing import ArrayLike

from grading.arrays import Booleans, Floats, Pixels
from grading.readers.sampling import downsample_stack
from grading.slide import Slide, Spacing
from grading.tissue.background import Background, find_background
from grading.tissue.dyes import (
    ColourMasks,
    Mask,
    close_gaps,
    compute_coverage,
    compute_coverages,
    find_dense_pixels,
    find_pixels_above,
    find_texture,
    make_square_kernel,
)
from grading.tissue.fading import (
    DARK_FRACTION,
    FADING_LIMITS,
    FadingLimit,
    amplify_stain,
    find_stain_traces,
    is_faded_patch,
)
from grading.tissue.overview import Overview, read_overview
from grading.tissue.patches import WORKING_UM, PatchGrid

_GAP_UM = 64.0  # narrower gaps are part of the tissue
_FAT_CELL_UM = 130.0
_MAX_CELL_FRACTION = 0.2  # of a tile; a larger gap may be glass
_MAX_ISOLATED_FRACTION = 0.35  # the most of a tile that isolated stained pixels can cover
_PEN_STROKE_UM = 1500.0
_MIN_INK_TO_REFINE = 0.15  # fraction of a tile
_FADING_PATCH_COUNT = 16
_FADING_REGION_COUNT = 8
_MIN_FADED_PATCH_COUNT = 3


@dataclass(frozen=True, eq=False)
class DownsampledTiles:
    """A stack of white-balanced tiles, downsampled to about WORKING_UM, with their masks.

    Tiles are processed as a stack because many small OpenCV calls from several threads contend for the GIL.
    """

    pixels: Pixels
    stained: Mask
    ink: Mask
    spacing_um: float

    def __getitem__(self, mask: Booleans) -> Self:
        return replace(self, pixels=self.pixels[mask], stained=self.stained[mask], ink=self.ink[mask])

    def find_tissue_tiles(self, min_fraction: float) -> Booleans:
        """Return whether each tile's tissue fraction is at least `min_fraction`."""
        has_tissue = compute_coverages(self.stained) >= min_fraction + _MAX_ISOLATED_FRACTION
        for index in np.flatnonzero(~has_tissue).tolist():
            has_tissue[index] = self.compute_tissue_fraction(index) >= min_fraction
        return has_tissue

    def compute_tissue_fraction(self, index: int) -> float:
        """Return the fraction of the tile at `index` that is not glass. Fat cells and ink count as tissue."""
        # Isolated pixels are noise or dust, which the closing would connect.
        connected_stain = self.stained[index] & find_dense_pixels(self.stained[index], 5, 0.14)
        filled = close_gaps(connected_stain, _GAP_UM / self.spacing_um) | self.ink[index]
        if (coverage := compute_coverage(filled)) > 0.5:
            return coverage
        gaps_px = cv2.connectedComponentsWithStats(~filled, connectivity=4)[2][1:, cv2.CC_STAT_AREA]
        largest_cell_px = min((_FAT_CELL_UM / self.spacing_um) ** 2, _MAX_CELL_FRACTION * filled.size)
        cells_px = gaps_px[gaps_px < largest_cell_px]
        # One or two small gaps are more likely tile corners separated by a strand of tissue.
        return coverage + (float(cells_px.sum()) / filled.size if len(cells_px) > 2 else 0)


@dataclass(frozen=True, eq=False)
class Tissue:
    """A slide's overview and background, and the tissue masks derived from them."""

    scan: Overview  # before white balancing
    background: Background
    is_faded: bool = False  # if true, pale stain is amplified for the tissue mask and the tile checks

    @cached_property
    def overview(self) -> Pixels:
        """The white-balanced overview, with square pixels."""
        return self.whiten(self.scan.pixels)

    def whiten(self, rgb: Pixels) -> Pixels:
        """Return `rgb` with grey glass and unscanned areas converted to white. May return `rgb` itself."""
        return self.background.whiten(rgb)

    def find_stained_pixels(self, rgb: Pixels) -> Booleans:
        """Return the mask of H&E-stained pixels in `rgb`, an image from this slide."""
        return ColourMasks(self.whiten(rgb)).stained > 0

    def downsample_tiles(self, tiles: Sequence[Pixels], spacing_um: float) -> DownsampledTiles:
        """Return `tiles`, which have `spacing_um`, white-balanced and downsampled for the quality checks."""
        step = max(1, min(round(WORKING_UM / spacing_um), *tiles[0].shape[:2]))
        downsampled = downsample_stack(np.stack([self.whiten(tile) for tile in tiles]), step)
        if self.is_faded:
            downsampled = np.stack([amplify_stain(tile) for tile in downsampled])
        dyes, shape = ColourMasks(downsampled.reshape(-1, *downsampled.shape[2:])), downsampled.shape[:3]
        stained, ink = dyes.stained.reshape(shape), dyes.ink.reshape(shape)
        for index in np.flatnonzero(compute_coverages(ink) > _MIN_INK_TO_REFINE):
            stained[index], ink[index] = ColourMasks(downsampled[index]).compute_tile_masks()
        return DownsampledTiles(downsampled, stained, ink, spacing_um * step)

    def compute_tissue_coverage(self, xs: ArrayLike, ys: ArrayLike) -> Floats:
        """Return each tile's fraction of possible tissue. `xs` and `ys` are tile edges at full resolution."""
        return self.compute_mask_coverage(self._candidate_mask, xs, ys)

    def compute_mask_coverage(self, mask: Mask, xs: ArrayLike, ys: ArrayLike) -> Floats:
        """Return the fraction of each tile that the overview `mask` covers, with shape (rows, columns)."""
        integral = cv2.integral(mask, sdepth=cv2.CV_32S)
        left, right = _get_pixel_spans(np.divide(xs, self.scan.downsample_x), mask.shape[1])
        top, bottom = _get_pixel_spans(np.divide(ys, self.scan.downsample_y), mask.shape[0])
        bands = integral[bottom] - integral[top]
        totals = (bands[:, right] - bands[:, left]).astype(np.float32)
        return np.asarray(totals / np.outer(255 * (bottom - top), right - left), np.float32)

    @cached_property
    def dyes(self) -> ColourMasks:
        """The stain and ink masks of the overview."""
        return ColourMasks(self.overview)

    @cached_property
    def stain_traces(self) -> Mask:
        """The overview pixels with any trace of stain."""
        return find_stain_traces(self.overview)

    @cached_property
    def inked_tissue(self) -> Mask:
        """The ink that has tissue texture under it or tissue on both sides. Ink on bare glass is omitted."""
        ink = self.dyes.ink
        if not cv2.countNonZero(ink):
            return ink
        solid = cv2.morphologyEx(self.dyes.stained, cv2.MORPH_OPEN, make_square_kernel(3))
        bridged = _close_interior_gaps(solid, min(201, _PEN_STROKE_UM / self.scan.spacing_um))
        return ink & (bridged | self.textured)

    @cached_property
    def textured(self) -> Mask:
        """The overview pixels that are surrounded by fine detail."""
        return find_texture(np.asarray(cv2.cvtColor(self.overview, cv2.COLOR_RGB2GRAY), np.uint8))

    @cached_property
    def _candidate_mask(self) -> Mask:
        """An overestimate of the tissue, because each candidate tile is checked again on its own pixels."""
        candidates = (
            _close_interior_gaps(self.dyes.faint, _FAT_CELL_UM / self.scan.spacing_um) | self.inked_tissue
        )
        if self.is_faded:
            candidates |= self.stain_traces
        for x, y, width, height in self.scan.damaged_boxes:
            left, right = int(x / self.scan.downsample_x), int((x + width) / self.scan.downsample_x)
            top, bottom = int(y / self.scan.downsample_y), int((y + height) / self.scan.downsample_y)
            candidates[top : bottom + 1, left : right + 1] = 255
        return candidates


def find_tissue(slide: Slide, spacing: Spacing) -> Tissue:
    """Read the overview of `slide`, and detect its background and whether its stain is faded."""
    overview = read_overview(slide, spacing)
    tissue = Tissue(overview, find_background(overview.pixels))
    grid = PatchGrid(slide, spacing)
    is_faded = any(_is_over_fading_limit(tissue, grid, limit) for limit in FADING_LIMITS)
    return replace(tissue, is_faded=True) if is_faded else tissue


def _is_over_fading_limit(tissue: Tissue, grid: PatchGrid, limit: FadingLimit) -> bool:
    dark = ~find_pixels_above(tissue.overview[..., 1], limit.green_level / 255)
    is_tissue = tissue.compute_mask_coverage(tissue.stain_traces | tissue.dyes.stained, *grid.edges) > 0.5
    is_candidate = is_tissue & (tissue.compute_mask_coverage(dark, *grid.edges) < DARK_FRACTION)

    def has_faded_patches(mask: Booleans, min_count: float) -> bool:
        """Fat and small nuclei also look pale in the overview, so a sample is verified at WORKING_UM."""
        if mask.sum() < min_count:
            return False
        patches = grid.sample_patches(mask, _FADING_PATCH_COUNT)
        faded_count = sum(is_faded_patch(tissue.whiten(patch), limit.green_level) for patch in patches)
        return bool(mask.sum() * faded_count / max(1, len(patches)) >= min_count)

    if has_faded_patches(is_candidate, max(_MIN_FADED_PATCH_COUNT, limit.tissue_fraction * is_tissue.sum())):
        return True
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_candidate.view(np.uint8))
    largest = 1 + np.argsort(-statistics[1:, cv2.CC_STAT_AREA])[:_FADING_REGION_COUNT]
    return any(
        has_faded_patches(labels == label, limit.region_mm2 * 1e6 / grid.patch_um**2) for label in largest
    )


def _close_interior_gaps(mask: np.ndarray, gap_px: float) -> Mask:
    """Close gaps up to `gap_px` within `mask`, but not those between it and the image border."""
    margin = int(gap_px) // 2 + 1
    return close_gaps(np.pad(mask, margin), gap_px)[margin:-margin, margin:-margin]


def _get_pixel_spans(edges: np.ndarray, pixel_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop overview pixel of each tile. Every span has at least one pixel."""
    starts = np.clip(edges[:-1].round(), 0, pixel_count - 1).astype(int)
    return starts, np.clip(edges[1:].round(), starts + 1, pixel_count).astype(int)
