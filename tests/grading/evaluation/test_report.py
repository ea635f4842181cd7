import json
import re

import numpy as np
import pytest

from grading.evaluation import charts
from grading.evaluation.report import HTML_FILE, JSON_FILE, write_report
from grading.evaluation.samples import (
    UNLABELLED,
    EvaluatedSlide,
    Evaluation,
    FractionAgreement,
    ReportTable,
    TilePredictions,
)
from grading.evaluation.summary import summarise_evaluation


def make_slide(name, probabilities, truth, **fields):
    grid = np.atleast_2d(np.float32(probabilities))
    predictions = TilePredictions(grid, 0.5, grid >= 0.5)
    return EvaluatedSlide(name, fields.pop("patient", name), predictions, np.atleast_2d(truth), **fields)


def make_evaluation(*slides, tables=()):
    return Evaluation("model", "malignant", "normal", "Synthetic.", slides, tables)


def test_only_graded_labelled_tiles_are_counted():
    slide = make_slide("a", [0.9, 0.2, 0.8, 0.1, 0.1, 0.9, np.nan], [1, 1, 0, 0, 0, UNLABELLED, 1])
    tiles = summarise_evaluation(make_evaluation(slide))["overall"]["tiles"]
    assert tiles["counts"] == {"tp": 1, "fn": 1, "fp": 1, "tn": 2}
    assert tiles["figures"]["f1"] == {"value": 0.5, "low": None, "high": None}


def test_review_slides_are_excluded_from_accuracy_of_given_labels():
    predictions = [(True, True), (True, None), (True, False), (False, False), (False, False), (None, True)]
    slides = [
        make_slide(str(index), [0.5], [0], is_positive=truth, predicted_positive=prediction, probability=0.5)
        for index, (truth, prediction) in enumerate(predictions)
    ]
    headline = summarise_evaluation(make_evaluation(*slides))["headline"]
    assert (headline["labelled_rightly"], headline["given_labels_right"]) == (0.6, 0.75)
    assert (headline["sent_to_review"], headline["positives_called_negative"]) == (0.2, 1)


def test_intervals_resample_patients_not_slides_or_tiles():
    def compute_interval(patient_count):
        slides = [
            make_slide(str(index), [0.9 * (index % 2)] * 100, [1] * 100, patient=str(index % patient_count))
            for index in range(40)
        ]
        metric = summarise_evaluation(make_evaluation(*slides))["overall"]["tiles"]["figures"]["sensitivity"]
        return metric["low"], metric["high"]

    assert compute_interval(2) == (0, 1)
    assert compute_interval(40) == pytest.approx((0.35, 0.65), abs=0.03)


def test_metrics_are_computed_for_each_fold():
    summary = summarise_evaluation(
        make_evaluation(make_slide("a", [0.9], [1], fold=1), make_slide("b", [0.1], [1], fold=2))
    )
    assert [fold["tiles"]["figures"]["f1"]["value"] for fold in summary["folds"]] == [1, 0]


def test_training_slides_are_excluded_from_metrics(tmp_path):
    training_slide = make_slide("seen", [0.9], [1], was_trained_on=True)
    summary = summarise_evaluation(make_evaluation(training_slide, make_slide("new", [0.1], [1])))
    assert (summary["headline"]["tile_f1"], summary["trained_on"]) == (0, ["seen"])
    assert write_report(make_evaluation(training_slide), tmp_path)["figures_are_on_training_slides"]
    assert "trained on every one" in (tmp_path / HTML_FILE).read_text(encoding="utf-8")


def test_variants_before_and_after_threshold_and_clean_up():
    grid = np.float32([[0.9, 0.6, 0.8]])
    variant = TilePredictions(grid, 0.7, np.array([[True, False, False]]))
    (table,) = summarise_evaluation(
        make_evaluation(make_slide("a", grid, [1, 0, 0], variants={"plain": variant}))
    )["tables"]
    assert [row[table["columns"].index("f1")] for row in table["rows"]] == [0.5, 0.6667, 1]


def test_html_is_self_contained_and_escapes_names(tmp_path):
    name = '<script src="x">Ødegård'
    slides = [
        make_slide(
            name + str(index),
            [0.9, 0.2, 0.8, 0.1],
            [1, 1, 0, 0],
            is_positive=bool(index),
            probability=0.3 + index / 2,
            agreement=FractionAgreement(0.2, 0.3 + index / 10, index, index),
            overview=np.zeros((30, 100, 3), np.uint8),
            read_tile=lambda row, column: np.zeros((64, 64, 3), np.uint8),
        )
        for index in range(2)
    ]
    summary = write_report(
        make_evaluation(*slides, tables=(ReportTable(name, (name,), ((name,),), name),)), tmp_path
    )
    assert json.loads((tmp_path / JSON_FILE).read_bytes()) == summary
    assert (summary["agreement"]["bias"], summary["agreement"]["weighted_kappa"]) == (0.15, 1)
    page = (tmp_path / HTML_FILE).read_text(encoding="utf-8")
    assert "<script" not in page
    assert "Ødegård" in page
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * 6
    assert page.count("<svg") == 7
    assert "nan" not in re.sub(r'"data:[^"]*"', "", page).replace("malignant", "")


@pytest.mark.parametrize("slides", [(), (make_slide("a", [np.nan], [UNLABELLED]),)])
def test_report_without_labels_has_no_metrics(slides, tmp_path):
    assert write_report(make_evaluation(*slides), tmp_path)["overall"] == {"tiles": None, "slides": None}


def test_single_error_is_visible_on_downsampled_map():
    grid = np.zeros((1500, 2000))
    grid[1200, 500] = 1
    image = charts._render_error_map(make_slide("a", grid, np.zeros(grid.shape, int)))
    assert (np.ptp(image, axis=2) > 50)[252, 105]
