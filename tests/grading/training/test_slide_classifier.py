from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("sklearn")

import torch

from grading.errors import UsageError
from grading.scoring.slide_features import INPUT_SLICES, compute_slide_features
from grading.scoring.wide_deep import WideAndDeep
from grading.training.calibration import slide_classifier
from grading.training.calibration.slide_classifier import train_slide_classifier
from grading.training.datasets.simulated_maps import SMALL_FOCUS_TILES, SlideMap, simulate_biopsy
from grading.training.heads import wide_deep_fit
from grading.training.heads.wide_deep_fit import NetworkShape, SlideExamples, fit_network
from grading.training.options import TrainingOptions


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    monkeypatch.setattr(slide_classifier, "_SIMULATED_PER_CLASS", 40)
    monkeypatch.setattr(
        wide_deep_fit, "_SCHEDULE", replace(wide_deep_fit._SCHEDULE, epochs=12, learning_rate=2e-3)
    )
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def make_probability_grid(rng, focus_side=0, side=16):
    """Return scattered low-confidence false positives, and a high-confidence focus of `focus_side` tiles."""
    grid = np.where(rng.random((side, side)) < 0.05, 0.6, 0.1).astype(np.float32)
    grid[:focus_side, :focus_side] = rng.uniform(0.85, 1, (focus_side, focus_side))
    return grid


def make_slide_maps(count=16, folds=2):
    rng = np.random.default_rng(0)
    return [
        SlideMap(
            make_probability_grid(rng, 16 * (index % 2)), bool(index % 2), f"p{index}", index // 2 % folds
        )
        for index in range(count)
    ]


def test_small_focus_is_detected_after_training_on_large_tumours():
    result = train_slide_classifier(make_slide_maps(), TrainingOptions())
    assert ((result.probabilities >= 0.5) == [slide.is_positive for slide in make_slide_maps()]).all()
    rng = np.random.default_rng(1)
    small, clean = (
        result.network.predict_probability(compute_slide_features(make_probability_grid(rng, side, 24)))
        for side in (5, 0)
    )
    assert clean < 0.5 < small
    assert clean < result.negative_below <= result.probabilities[1::2].min()


def test_fold_labels_do_not_leak_into_its_probabilities():
    slides = make_slide_maps(18, 3)
    flipped = [replace(s, is_positive=not s.is_positive) if s.fold == 2 else s for s in slides]
    first, second = (
        train_slide_classifier(slide_maps, TrainingOptions()).probabilities
        for slide_maps in (slides, flipped)
    )
    is_in_fold = np.array([slide.fold == 2 for slide in slides])
    assert np.array_equal(first[is_in_fold], second[is_in_fold])
    assert not np.array_equal(first[~is_in_fold], second[~is_in_fold])


def test_tables_and_grid_search(monkeypatch):
    monkeypatch.setattr(slide_classifier, "SEARCH_GRID", (NetworkShape(1, 1), NetworkShape(1, 100)))
    result = train_slide_classifier(make_slide_maps(), TrainingOptions(grid_search=True, tables=True))
    _, grid_search, methods, ablations = result.tables
    assert [row[1:] for row in grid_search.rows] == [(1, 100)] * 3
    assert result.network.weights["MPH.0.weight"].shape == (100, 10)
    assert [row[1] for row in methods.rows] == [1.0] * 6
    assert "Threshold on the ratio" in methods.note
    assert [row[0] for row in ablations.rows] == ["nothing", *INPUT_SLICES]


def test_one_label_outside_a_fold_is_refused():
    slides = [replace(slide, fold=int(slide.is_positive)) for slide in make_slide_maps()]
    with pytest.raises(UsageError, match="both slide labels"):
        train_slide_classifier(slides, TrainingOptions())


def test_default_shape_is_the_published_one_and_numpy_matches_torch():
    network = wide_deep_fit._WideAndDeepModule(NetworkShape())
    weights = {name: value.numpy() for name, value in network.state_dict().items()}
    assert {name: value.shape for name, value in weights.items() if name.endswith("weight")} == {
        "MPH.0.weight": (300, 10),
        "LSRL.0.weight": (300, 2),
        "MCC.0.weight": (300, 5),
        **{f"{name}.1.weight": (300, 300) for name in ("MPH", "LSRL", "MCC", "joined")},
        "joined.0.weight": (300, 901),
        "output.weight": (2, 300),
    }
    features = np.random.default_rng(0).random((5, 18), np.float32)
    model = WideAndDeep({**weights, "mean": np.float32(1), "scale": np.float32(2)})
    expected = network(torch.from_numpy((wide_deep_fit.compress_features(features) - 1) * 2)).softmax(1)[:, 1]
    assert model.predict_probabilities(features) == pytest.approx(expected.detach().numpy(), abs=1e-5)


def test_ablated_input_has_no_effect():
    features = np.random.default_rng(0).random((20, 18), np.float32)
    examples = SlideExamples(features, features[:, 13] > 0.5, np.ones(20))
    network, _ = fit_network(examples, examples, NetworkShape(1, 20, ablated_input="MCC"), 0)
    changed = features.copy()
    changed[:, INPUT_SLICES["MCC"]] = 0
    assert np.array_equal(network.predict_probabilities(features), network.predict_probabilities(changed))


@pytest.mark.parametrize("seed", range(20))
def test_a_simulated_focus_is_small_connected_and_from_inside_the_outlines(seed):
    outlined = np.zeros((20, 20), bool)
    outlined[:10] = True
    lesion = SlideMap(np.where(outlined, 0.9, 0.3).astype(np.float32), True, "a", 0, outlined)
    background = SlideMap(np.array([[0.1, np.nan, 0.2]], np.float32), False, "b", 0)
    grid = simulate_biopsy(background, lesion, np.random.default_rng(seed))
    assert set(np.unique(grid)) == set(np.float32([0.1, 0.2, 0.9]))
    count = (grid > 0.5).sum()
    assert SMALL_FOCUS_TILES[0] <= count <= SMALL_FOCUS_TILES[1]
    assert compute_slide_features(grid)[13] * count == pytest.approx(1)
    assert simulate_biopsy(background, None, np.random.default_rng(seed)).shape == grid.shape


def test_a_slide_that_is_too_small_to_be_called_negative_does_not_lower_the_threshold():
    tiny_slide = SlideMap(np.full((2, 3), 0.1, np.float32), True, "tiny", 0)
    included, excluded = (
        train_slide_classifier(
            [*make_slide_maps(), replace(tiny_slide, can_be_negative=can_be_negative)], TrainingOptions()
        )
        for can_be_negative in (True, False)
    )
    assert included.negative_below <= included.probabilities[-1] < excluded.negative_below
