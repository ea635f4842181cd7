"""The training API expands `~` in paths, and accepts loaded bundles and models."""

import pytest

from grading.errors import UsageError
from grading.inference.prediction import Model
from integration.datasets import LabelRules, TrainingOptions, evaluate
from integration.datasets.adaptation import fit_model
from tests.bundles import write_bundle
from tests.integration.datasets.cohort import write_cohort


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """Also sets the home directory to `tmp_path`, with slides in `~/slides` and their table in `~/table.csv`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    (write_cohort(tmp_path / "slides") / "slides.csv").rename(tmp_path / "table.csv")
    return write_bundle(tmp_path / "model")


def test_evaluate_accepts_home_paths_and_loaded_models(bundle, tmp_path):
    rules = LabelRules(table="~/table.csv")
    result = evaluate("~/slides", [bundle, Model(bundle)], out="~/report", rules=rules)
    assert [row["patient"] for row in result.slides] == [f"p{index}" for index in range(6)] * 2
    assert (tmp_path / "report" / "second" / "evaluation.json").is_file()


def test_fit_model_accepts_home_paths_and_a_loaded_model(bundle, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "test.txt").write_text("p5\n")
    rules = LabelRules(table="~/table.csv", test_patients="~/test.txt")
    options = TrainingOptions(folds=2, cache="~/cache")
    fitted = fit_model("~/slides", Model(bundle), "~/fitted", report="~/report", options=options, rules=rules)
    assert fitted.bundle.folder == tmp_path / "fitted" and len(fitted.bundle.manifest.training.slides) == 5
    assert (tmp_path / "report" / "evaluation.json").is_file() and any((tmp_path / "cache").iterdir())


def test_models_with_different_region_classes_are_not_compared(bundle, tmp_path):
    other = write_bundle(tmp_path / "other", region_class="Fibrosis")
    with pytest.raises(UsageError, match="cannot be compared"):
        evaluate("~/slides", [bundle, other])
