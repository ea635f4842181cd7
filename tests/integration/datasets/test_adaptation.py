"""`models fit` and `models cascade`, on synthetic slides and a network that classifies by mean colour."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grading.bundles.bundle import load_bundle, seal_bundle
from grading.bundles.manifest import TrainingProvenance
from grading.inference.cascade.margins import compute_categories_and_margins
from grading.inference.cascade.student import Student
from grading.inference.prediction import Model, predict_tile_map
from grading.pipeline import compute_grade, open_tiles
from grading.readers import open_slide
from tests.bundles import TILE_PX, draw_mosaic, write_bundle
from tests.grading.training.importing.support import run_cli
from tests.slides import generate_tissue, write_tiff

for library in ("torch", "timm", "pnnx", "sklearn"):
    pytest.importorskip(library)

SIDE_TILES = 6


def write_case(path, seed, necrotic_rows):
    """Write tumour below necrosis. One row is an even mix of the two, which is hard to classify."""
    rng = np.random.default_rng(seed)
    is_necrotic = np.arange(SIDE_TILES)[:, None] < np.full(SIDE_TILES, necrotic_rows)
    necrosis_fractions = np.abs(is_necrotic - rng.uniform(0, 0.25, (SIDE_TILES, SIDE_TILES)))
    if necrotic_rows:
        necrosis_fractions[necrotic_rows] = rng.uniform(0.45, 0.55, SIDE_TILES)

    def mix_tile(fraction):
        mixed = fraction * draw_mosaic("N") + (1 - fraction) * draw_mosaic("T")
        return np.roll(mixed, rng.integers(TILE_PX, size=2), (0, 1)).astype(np.uint8)

    write_tiff(path, np.vstack([np.hstack(list(map(mix_tile, row))) for row in necrosis_fractions]))
    edge, right = necrotic_rows * TILE_PX, SIDE_TILES * TILE_PX
    outlines = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[0, top], [right, top], [right, bottom], [0, bottom], [0, top]]],
            },
            "properties": {"classification": {"name": name}},
        }
        for name, top, bottom in (("Necrosis", 0, edge), ("Tumor", edge, right))
        if bottom > top
    ]
    path.with_suffix(".geojson").write_text(json.dumps({"type": "FeatureCollection", "features": outlines}))
    return path


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    (directory / "slides").mkdir()
    table = ["slide,patient,label"]
    for index in range(8):
        rows = (0, 4, 0, 1)[index % 4]
        write_case(directory / "slides" / f"{index}.tif", index, rows)
        table.append(f"{index}.tif,patient {index},{'necrosis' if rows else 'no necrosis'}")
    (directory / "slides" / "slides.csv").write_text("\n".join(table))
    network = {"architecture": "mean colour", "options": {"features": "colour"}}
    write_bundle(directory / "heavy", "heavy", 200.0, network=network, familiarity=None)
    return directory


def run_models_command(cohort_directory, command, model, out, *options, status=0):
    arguments = (
        cohort_directory / "slides",
        "--model",
        model,
        "--out",
        out,
        "--cache",
        cohort_directory / "cache",
        *options,
    )
    return run_cli("models", command, *arguments, status=status)


STUDENT_OPTIONS = ("--backbone", "shallow", "--stages", 0, "--input-px", 32)


@pytest.fixture(scope="module")
def cascade(cohort_directory):
    assert (
        "held out in turn"
        in run_models_command(
            cohort_directory,
            "cascade",
            cohort_directory / "heavy",
            cohort_directory / "fast",
            *STUDENT_OPTIONS,
            "--agreement",
            0.98,
        ).stdout
    )
    return load_bundle(cohort_directory / "fast")


def replace_limits(bundle, **limits):
    changed = {"cascade": bundle.manifest.cascade.model_copy(update=limits)}
    return replace(bundle, manifest=bundle.manifest.model_copy(update=changed))


def grade_and_count_tiles(path, bundle):
    """Return the grade, and the number of tiles that the teacher network classified."""
    model, counts = Model(bundle), []
    network = model.network
    model.network = lambda tiles: counts.append(len(tiles)) or network(tiles)
    with open_slide(path) as slide:
        return compute_grade(predict_tile_map(open_tiles(slide, bundle.manifest), model), model), sum(counts)


def test_cascade_matches_the_teacher_with_fewer_teacher_tiles(cohort_directory, cascade, tmp_path):
    slide = write_case(tmp_path / "new.tif", 100, 4)
    (teacher_grade, tile_count), (cascade_grade, teacher_tile_count) = (
        grade_and_count_tiles(slide, load_bundle(cohort_directory / "heavy")),
        grade_and_count_tiles(slide, cascade),
    )
    assert cascade_grade.figures == teacher_grade.figures and cascade_grade.figures.label == "necrosis"
    assert (cascade_grade.classification.positive == teacher_grade.classification.positive).all()
    assert tile_count == SIDE_TILES**2 and 0 < teacher_tile_count < tile_count / 2
    assert cascade.checksum != load_bundle(cohort_directory / "heavy").checksum


def test_unfamiliar_tile_exceeds_the_novelty_limit(cascade):
    familiar_tile, student = (
        (0.1 * draw_mosaic("N") + 0.9 * draw_mosaic("T")).astype(np.uint8),
        Student(cascade),
    )
    inputs = student.regression.build_inputs(
        student.extract_features(np.array([familiar_tile, 255 - familiar_tile]))
    )
    assert (student.regression.compute_novelty(inputs) > cascade.manifest.cascade.max_novelty).tolist() == [
        False,
        True,
    ]


def test_teacher_classifies_low_margin_and_novel_tiles(cohort_directory, cascade, tmp_path):
    slide = write_case(tmp_path / "new.tif", 100, 4)
    exact = grade_and_count_tiles(slide, load_bundle(cohort_directory / "heavy"))[0].tiles.probabilities
    margins = compute_categories_and_margins(exact.reshape(-1, 3), cascade.manifest)[1].reshape(
        SIDE_TILES, SIDE_TILES
    )
    spot_check_count = grade_and_count_tiles(
        slide, replace_limits(cascade, max_wrong_fraction=1, max_novelty=1e12)
    )[1]
    assert spot_check_count == 5
    assert (
        grade_and_count_tiles(slide, replace_limits(cascade, max_wrong_fraction=1, max_novelty=1e-12))[1]
        == SIDE_TILES**2
    )
    cascade_grade, teacher_tile_count = grade_and_count_tiles(
        slide, replace_limits(cascade, tile_error=3.0, max_novelty=1e12)
    )
    closest = margins < 4
    assert 0 < closest.sum() < teacher_tile_count < SIDE_TILES**2
    assert (cascade_grade.tiles.probabilities[closest] == exact[closest]).all()


def test_every_tile_is_classified_across_several_groups(cohort_directory, cascade, tmp_path, monkeypatch):
    monkeypatch.setattr("grading.inference.prediction.GROUP_TILES", 10)
    monkeypatch.setattr("grading.inference.tile_source.MAX_READ_PX", 2 * TILE_PX)
    slide = write_case(tmp_path / "new.tif", 100, 4)
    teacher_grade, cascade_grade = (
        grade_and_count_tiles(slide, bundle)[0]
        for bundle in (load_bundle(cohort_directory / "heavy"), cascade)
    )
    assert (
        np.isfinite(cascade_grade.tiles.probabilities).all()
        and cascade_grade.figures == teacher_grade.figures
    )


def test_cascade_requires_enough_tiles_to_validate_its_agreement(cohort_directory, tmp_path):
    assert (
        "400 tiles"
        in run_models_command(
            cohort_directory,
            "cascade",
            cohort_directory / "heavy",
            tmp_path / "out",
            *STUDENT_OPTIONS,
            status=2,
        ).stderr
    )
    assert not (tmp_path / "out").exists()


@given(st.lists(st.floats(-6, 6), min_size=3, max_size=3), st.integers(0, 2), st.floats(-0.99, 0.99))
def test_error_within_the_margin_changes_no_class(cohort_directory, logits, changed, fraction):
    manifest = load_bundle(cohort_directory / "heavy").manifest

    def classify(values):
        return compute_categories_and_margins(np.exp([values]) / np.exp(values).sum(), manifest)

    call, margin = classify(logits)
    logits[changed] += fraction * max(0, margin[0] - 0.02)
    assert classify(logits)[0] == call


def test_fit_adds_familiarity_and_wide_and_deep_and_keeps_the_network(cohort_directory, cascade, tmp_path):
    start = shutil.copytree(cascade.folder, tmp_path / "start")
    seal_bundle(start, cascade.manifest.model_copy(update={"threshold": 1.0}))
    run_models_command(cohort_directory, "fit", start, tmp_path / "fitted", "--wide-and-deep", "--folds", 2)
    fitted, heavy = load_bundle(tmp_path / "fitted"), load_bundle(cohort_directory / "heavy")
    manifest = fitted.manifest
    added = {
        name: value for name, value in manifest.checksums.items() if name not in heavy.manifest.checksums
    }
    assert heavy.manifest.checksums.items() <= manifest.checksums.items()
    assert set(added) == {"familiarity.safetensors", "wide_and_deep.safetensors"}
    assert manifest.cascade is None and manifest.classes == heavy.manifest.classes
    assert 0.2 < manifest.threshold < 0.8

    other, _ = grade_and_count_tiles(
        write_tiff(tmp_path / "other.tif", generate_tissue(512, 512, nuclei_per_mm2=9000)), fitted
    )
    assert other.review_reason.startswith("unfamiliar tissue")
    positive, negative = (
        grade_and_count_tiles(write_case(tmp_path / f"{rows}.tif", 50, rows), fitted)[0] for rows in (4, 0)
    )
    assert not positive.is_unfit and positive.probability > 0.5 > negative.probability

    # Limits cannot be fitted to slides that the network was trained on.
    network = heavy.manifest.network.model_copy(update={"options": {"features": "colour", "backbone": {}}})
    updates = {"network": network, "training": TrainingProvenance(data="", slides=manifest.training.slides)}
    seal_bundle(fitted.folder, manifest.model_copy(update=updates))
    assert (
        "was trained on 8 of these"
        in run_models_command(cohort_directory, "fit", fitted.folder, tmp_path / "again", status=2).stderr
    )
