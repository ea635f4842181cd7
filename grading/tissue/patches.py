"""Samples small patches of a slide at the resolution of the quality checks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grading.arrays import Booleans, Doubles, Integers, Pixels
from grading.errors import DamagedRegionError
from grading.parallel import map_in_threads
from grading.readers.sampling import read_scaled
from grading.slide import Slide, Spacing

WORKING_UM = 2.0  # tiles are checked at this spacing, which still resolves the wall of a fat cell
_PATCH_PX = 64


@dataclass(frozen=True)
class PatchGrid:
    """A grid of square patches over `slide`, at WORKING_UM or the slide's coarser spacing."""

    slide: Slide
    spacing: Spacing

    @property
    def spacing_um(self) -> float:
        return max(WORKING_UM, self.spacing.x_um, self.spacing.y_um)

    @property
    def patch_um(self) -> float:
        return _PATCH_PX * self.spacing_um

    @cached_property
    def edges(self) -> tuple[Doubles, Doubles]:
        """The x and y coordinates of the patch boundaries, at full resolution."""
        width, height = self.patch_um / self.spacing.x_um, self.patch_um / self.spacing.y_um
        return (
            np.arange(0, max(self.slide.width_px, width) + 1, width),
            np.arange(0, max(self.slide.height_px, height) + 1, height),
        )

    def sample_patches(self, mask: Booleans, max_count: int) -> list[Pixels]:
        """Read up to `max_count` evenly spaced patches where `mask` is true, omitting damaged ones."""
        xs, ys = self.edges
        positions = np.argwhere(mask)
        positions = positions[np.linspace(0, len(positions) - 1, min(len(positions), max_count)).astype(int)]

        def read_patch(position: Integers) -> Pixels | None:
            box = xs[position[1]], ys[position[0]], xs[1], ys[1]
            try:
                return read_scaled(self.slide, box, (_PATCH_PX, _PATCH_PX))
            except DamagedRegionError:
                return None  # the tile checks report damage

        worker_count = self.slide.read_concurrency
        patches = (
            map_in_threads(read_patch, positions, worker_count)
            if worker_count
            else map(read_patch, positions)
        )
        return [patch for patch in patches if patch is not None]
