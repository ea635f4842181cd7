"""Verifies the student's predictions on a whole slide, so that the slide's result matches the teacher's."""

import math
from collections.abc import Callable

import cv2
import numpy as np

from grading.arrays import Booleans, Floats
from grading.inference.cascade.decisive_tiles import DecisiveTileFinder
from grading.inference.cascade.margins import compute_categories_and_margins, to_log_odds
from grading.scoring.tile_map import TileMap

_SPOT_CHECK_COUNT = 8
_FIRST_ROUND_SIZE = 8


def verify_student_predictions(
    tiles: TileMap,
    uncertainties: Floats,
    finder: DecisiveTileFinder,
    run_teacher: Callable[[Booleans], object],
) -> None:
    """Run the teacher on a random sample, and then on every tile that could change the slide's result.

    `uncertainties` is 0 where the teacher has run. `run_teacher` takes a mask and updates `tiles` in place.
    """
    manifest = finder.manifest
    indices, sample = np.flatnonzero(uncertainties), np.zeros(uncertainties.shape, bool)
    if not len(indices):
        return
    sample_size = min(_SPOT_CHECK_COUNT, math.ceil(len(indices) / _SPOT_CHECK_COUNT))
    sample.flat[np.random.default_rng(0).choice(indices, sample_size, replace=False)] = True
    student_categories, _ = compute_categories_and_margins(tiles.probabilities[sample], manifest)
    run_teacher(sample)
    unverified = (uncertainties > 0) & ~sample
    mismatch_count = (
        student_categories != compute_categories_and_margins(tiles.probabilities[sample], manifest)[0]
    ).sum()
    # Only the teacher runs the familiarity check, so its rate is estimated from the verified tiles.
    verified = tiles.graded & ~unverified
    unfamiliar_rate = max(
        float(tiles.unfamiliar[sample].mean()), int(tiles.unfamiliar.sum()) / max(1, int(verified.sum()))
    )
    may_be_unfamiliar = (
        manifest.familiarity and unfamiliar_rate >= manifest.familiarity.max_unfamiliar_fraction / 2
    )
    if mismatch_count >= min(2, sample_size) or may_be_unfamiliar:
        run_teacher(unverified)
        return
    # One confirmed region often determines the label, so the most probable tiles are verified first.
    odds = to_log_odds(np.nan_to_num(tiles.get_positive_probability(manifest)))
    priorities, round_size = cv2.blur(odds, (5, 5)) + cv2.blur(odds, (3, 3)), _FIRST_ROUND_SIZE
    while unverified.any():
        if not len(indices := np.flatnonzero(finder.find_tiles(tiles, uncertainties * unverified))):
            return
        selected = np.zeros_like(unverified)
        selected.flat[indices[np.argsort(-priorities.flat[indices], kind="stable")[:round_size]]] = True
        run_teacher(selected)
        unverified &= ~selected
        round_size *= 2
