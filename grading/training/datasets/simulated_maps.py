"""Simulates the tile maps of needle biopsies from the tile probabilities of real slides.

Training sets often contain only large tumours, so a slide classifier would miss small ones. Positive and
negative maps have the same distribution of shapes, so that shape does not predict the label.
"""

from dataclasses import dataclass

import numpy as np

from grading.arrays import Booleans, Floats
from grading.scoring.cleanup import label_regions

SMALL_FOCUS_TILES = (12, 40)
_WIDTH_TILES = (4, 8)
_BIOPSY_TILES = (100, 800)


@dataclass(frozen=True, eq=False)
class SlideMap:
    """The positive-class probabilities of one slide's tiles, as input for the slide classifier."""

    probabilities: Floats  # out of fold; NaN where there is no graded tile
    is_positive: bool
    patient: str
    fold: int
    positive_mask: Booleans | None = None  # the tiles annotated as positive, from which a focus is sampled
    can_be_negative: bool = True  # False if it has too little tissue ever to get the negative label

    @property
    def lesion_mask(self) -> Booleans:
        graded = ~np.isnan(self.probabilities)
        outlined = graded if self.positive_mask is None else graded & self.positive_mask
        return outlined if outlined.any() else graded


def simulate_biopsy(background: SlideMap, lesion: SlideMap | None, rng: np.random.Generator) -> Floats:
    """Return a biopsy map sampled from `background`, with a small focus from `lesion` if given."""
    width = int(rng.integers(*_WIDTH_TILES, endpoint=True))
    length = round(np.exp(rng.uniform(*np.log(_BIOPSY_TILES))) / width)
    tissue = _flatten_by_component(background.probabilities)
    start = int(rng.integers(len(tissue)))
    biopsy = tissue.take(start + np.arange(length * width), mode="wrap")
    if lesion:
        focus = _sample_focus(lesion, rng)
        side = min(width, int(np.ceil(np.sqrt(len(focus)))))
        rows, columns = np.divmod(np.arange(len(focus)), side)
        biopsy[(rows + rng.integers(length - rows[-1])) * width + columns] = focus
    return biopsy.reshape(length, width)


def _flatten_by_component(probabilities: Floats) -> Floats:
    """Flatten the graded tiles by connected component, to preserve the spatial correlation of errors."""
    graded = ~np.isnan(probabilities)
    _, components = label_regions(graded)
    return probabilities[graded][np.argsort(components[graded], kind="stable")]


def _sample_focus(source: SlideMap, rng: np.random.Generator) -> Floats:
    """Return the probabilities of the annotated tiles nearest to a random one, whatever their predictions."""
    positions = np.argwhere(source.lesion_mask)
    distances = np.square(positions - positions[rng.integers(len(positions))]).sum(axis=1)
    nearest = np.argsort(distances, kind="stable")[: rng.integers(*SMALL_FOCUS_TILES, endpoint=True)]
    return np.asarray(source.probabilities[tuple(positions[np.sort(nearest)].T)], np.float32)
