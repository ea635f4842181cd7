"""Slide-level verification of the cascade, with fixed student and teacher probabilities."""

import numpy as np
import pytest

from grading.bundles.manifest import FamiliarityLimits
from grading.inference.cascade.decisive_tiles import DecisiveTileFinder
from grading.inference.cascade.verification import verify_student_predictions
from grading.inference.prediction import Model
from grading.pipeline import compute_grade
from grading.scoring.tile_map import TileMap
from grading.slide import Spacing
from grading.tissue.tiling import Grid
from tests.bundles import write_bundle

GRID_SIDE = 20
EMPTY_MASK = np.zeros((GRID_SIDE, GRID_SIDE), bool)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = Model(write_bundle(tmp_path_factory.mktemp("teacher")))
    limits = FamiliarityLimits(max_distance=1, max_unfamiliar_fraction=0.5)
    model.manifest = model.manifest.model_copy(update={"familiarity": limits})
    return model


def make_probabilities(*patches):
    """Return viable tumour, except at `patches`, which are (index, necrosis probability) pairs."""
    necrosis = np.full((GRID_SIDE, GRID_SIDE), 1e-4, np.float32)
    for index, probability in patches:
        necrosis[index] = probability
    return np.stack([necrosis, 1 - necrosis, 0 * necrosis], axis=-1)


def make_tile_map(probabilities, unfamiliar):
    grid = Grid(GRID_SIDE, GRID_SIDE, 1, Spacing(1, 1))
    return TileMap(
        grid, probabilities.copy(), np.ones(EMPTY_MASK.shape), unfamiliar.copy(), EMPTY_MASK.astype(np.uint8)
    )


def run_verification(model, student, teacher, unfamiliar=EMPTY_MASK, verified=EMPTY_MASK):
    """Assert that the result equals the teacher's. Return it, and the number of tiles that the teacher classified."""
    tiles, verified = make_tile_map(student, EMPTY_MASK), verified.copy()

    def run_teacher(mask):
        tiles.probabilities[mask], tiles.unfamiliar[mask] = teacher[mask], unfamiliar[mask]
        verified[mask] = True

    run_teacher(verified)
    verify_student_predictions(tiles, np.float32(~verified), DecisiveTileFinder(model.manifest), run_teacher)
    actual, expected = (
        compute_grade(tile_map, model).figures for tile_map in (tiles, make_tile_map(teacher, unfamiliar))
    )
    assert (actual.label, actual.necrosis_score) == (expected.label, expected.necrosis_score)
    return (actual.label, actual.necrosis_score), verified.sum()


def test_unambiguous_slide_needs_few_teacher_tiles(model):
    assert run_verification(model, make_probabilities(), make_probabilities()) == (("no necrosis", 0), 8)
    result, verified_count = run_verification(model, *[make_probabilities((np.s_[:5], 0.9999))] * 2)
    assert result == ("necrosis", 1) and verified_count <= 16


def test_failed_spot_checks_send_all_tiles_to_the_teacher(model):
    assert run_verification(model, make_probabilities(), make_probabilities((np.s_[:], 0.99))) == (
        ("necrosis", 2),
        GRID_SIDE**2,
    )
    assert run_verification(model, make_probabilities(), make_probabilities(), unfamiliar=~EMPTY_MASK) == (
        (None, None),
        GRID_SIDE**2,
    )


@pytest.mark.parametrize(
    ("student", "teacher", "label"), [(0.1, 0.99, "necrosis"), (0.9999, 0.01, "no necrosis")]
)
def test_teacher_verifies_the_region_that_determines_the_label(model, student, teacher, label):
    focus = np.s_[4:6, 4:6]
    (actual_label, _), verified_count = run_verification(
        model, make_probabilities((focus, student)), make_probabilities((focus, teacher))
    )
    assert actual_label == label and verified_count < 30


def test_a_region_that_is_unfamiliar_to_the_teacher_sends_the_slide_to_review(model):
    unfamiliar = EMPTY_MASK.copy()
    unfamiliar[4:7, 4:7] = True
    assert run_verification(model, *[make_probabilities((unfamiliar, 0.9999))] * 2, unfamiliar)[0] == (
        None,
        None,
    )


def test_one_confirmed_tile_recovers_a_missed_focus(model):
    verified = EMPTY_MASK.copy()
    verified[5, 5] = True
    assert run_verification(
        model, make_probabilities(), make_probabilities((np.s_[5:7, 5:7], 0.99)), verified=verified
    )[0] == ("necrosis", 1)


def test_tiles_that_determine_the_necrosis_score_are_verified(model):
    confident, borderline = (np.s_[:8], 0.9999), np.s_[8:10, :15]
    result, verified_count = run_verification(
        model,
        make_probabilities(confident, (borderline, 0.3)),
        make_probabilities(confident, (borderline, 0.7)),
    )
    assert result == (None, None) and verified_count < 60
