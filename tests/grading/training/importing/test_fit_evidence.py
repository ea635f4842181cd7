"""What `models fit` must establish before a model gives its negative label, on synthetic slides."""

import pytest

from grading.bundles.bundle import load_bundle
from tests.bundles import write_bundle
from tests.grading.training.importing.support import run_cli
from tests.integration.datasets.test_adaptation import grade_and_count_tiles, write_case
from tests.slides import generate_tissue, write_tiff

DECISION = {"positive_label": "necrosis", "negative_label": "normal", "review_low": 0.4, "review_high": 0.6}


def write_cohort(directory, necrotic_row_counts, is_labelled=True):
    directory.mkdir()
    rows = ["slide,patient,label"]
    for index, row_count in enumerate(necrotic_row_counts):
        path = write_case(directory / f"{index}.tif", index, row_count)
        rows.append(f"{path.name},p{index},{'necrosis' if row_count else 'normal'}")
        if not is_labelled:
            path.with_suffix(".geojson").unlink()
    if is_labelled:
        (directory / "slides.csv").write_text("\n".join(rows))


def run_fit(directory, status=0):
    paths = ("--model", directory / "model", "--out", directory / "fitted", "--cache", directory / "cache")
    return run_cli("models", "fit", directory / "slides", *paths, "--folds", 2, status=status)


def test_unlabelled_slides_fit_the_familiarity_check_and_nothing_else(tmp_path):
    original = write_bundle(tmp_path / "model", sharpness=200.0, familiarity=None)
    write_cohort(tmp_path / "slides", (0, 4, 0, 2, 0, 3), is_labelled=False)
    slide = write_case(tmp_path / "new.tif", 50, 0)
    assert grade_and_count_tiles(slide, original)[0].review_reason.startswith("model not validated")
    assert "only the familiarity check" in run_fit(tmp_path).stderr
    fitted = load_bundle(tmp_path / "fitted")
    assert (fitted.manifest.threshold, fitted.manifest.decision) == (0.5, original.manifest.decision)
    assert grade_and_count_tiles(slide, fitted)[0].figures.label == "no necrosis"
    write_tiff(tmp_path / "other.tif", generate_tissue(512, 512, nuclei_per_mm2=9000))
    assert grade_and_count_tiles(tmp_path / "other.tif", fitted)[0].review_reason.startswith(
        "unfamiliar tissue"
    )


def test_fit_requires_two_patients(tmp_path):
    write_bundle(tmp_path / "model", familiarity=None)
    write_cohort(tmp_path / "slides", (0,), is_labelled=False)
    assert "at least 2 patients" in run_fit(tmp_path, status=2).stderr
    assert not (tmp_path / "fitted").exists()


@pytest.mark.parametrize(("positive_count", "expected"), [(4, None), (59, "normal")])
def test_a_rule_out_label_needs_59_positive_patients(tmp_path, positive_count, expected):
    write_bundle(tmp_path / "model", sharpness=200.0, decision=DECISION | {"rule_out_label": "normal"})
    write_cohort(tmp_path / "slides", (0,) * 8 + (3,) * positive_count)
    write_case(tmp_path / "slides" / "unlabelled.tif", 99, 0).with_suffix(".geojson").unlink()
    assert ("and there are 4" in run_fit(tmp_path).stderr) == (expected is None)
    fitted = load_bundle(tmp_path / "fitted")
    assert len(fitted.manifest.training.slides) == positive_count + 9
    assert (
        grade_and_count_tiles(write_case(tmp_path / "new.tif", 100, 0), fitted)[0].figures.label == expected
    )
