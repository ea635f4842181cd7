import json
import shutil
import subprocess
import sys

import pytest
import tifffile
from click.testing import CliRunner

from grading.bundles.bundle import load_bundle
from integration.api import grade
from integration.cli import main
from integration.datasets import evaluate
from integration.files import content_fingerprint
from integration.targets import Selection
from tests.bundles import write_bundle
from tests.integration.datasets.cohort import NEGATIVE, build_outline, render_layout, write_outlines
from tests.integration.folder.harness import read_tree
from tests.slides import write_tiff

NEVER_POSITIVE_DECISION = {
    "positive_label": "necrosis",
    "negative_label": "no necrosis",
    "review_low": 0.4,
    "review_high": 1.01,
}


def test_json_has_a_line_for_each_slide_and_the_target_is_unchanged(cohort, tmp_path):
    directory = shutil.copytree(cohort, tmp_path / "slides")
    (directory / "broken.tif").write_bytes((directory / "s0.tif").read_bytes()[:2000])
    other_outlines = ("Tumor", build_outline(NEGATIVE, "T")), ("Stroma", build_outline(NEGATIVE, "S"))
    write_outlines(directory / "s1.geojson", [("Necrosis", build_outline("NN", "N")), *other_outlines])
    before, model = read_tree(directory), str(write_bundle(tmp_path / "model").folder)
    result = CliRunner().invoke(main, ["evaluate", str(directory), "--model", model, "--json"])
    lines = {line["slide"]: line for line in map(json.loads, result.stdout.splitlines())}
    assert (
        result.exit_code == 1 and len(lines) == 7 and lines["broken.tif"]["status"] in ("failed", "refused")
    )
    assert [lines["s0.tif"][name] for name in ("label", "tp", "fp", "tiles")] == ["necrosis", 4, 0, 20]
    assert [lines["s1.tif"][name] for name in ("label", "true_label", "fn")] == ["no necrosis", "necrosis", 2]
    summary = json.loads((tmp_path / "slidegrade-evaluation" / "evaluation.json").read_text())
    assert summary["headline"]["tile_f1"] == pytest.approx(24 / 26, abs=1e-4)
    assert summary["agreement"]["bias"] == pytest.approx(-2 / 18 / 6, abs=1e-4)
    assert read_tree(directory) == before


def test_two_models_list_the_slides_whose_label_would_change(cohort, tmp_path):
    old, new = (
        write_bundle(tmp_path / "old"),
        write_bundle(tmp_path / "new", decision=NEVER_POSITIVE_DECISION),
    )
    result = evaluate(cohort, [old.folder, new.folder], out=tmp_path / "report")
    assert result.changes.rows == tuple((f"s{n}.tif", "necrosis", "necrosis", "review") for n in (0, 2, 4))
    assert ("sent to review", 0, 0.5) in result.figures.rows
    assert "label would change" in (tmp_path / "report" / "second" / "evaluation.html").read_text("utf-8")


def test_training_patients_are_flagged_and_excluded_from_the_metrics(cohort, tmp_path):
    directory = shutil.copytree(cohort, tmp_path / "slides")
    (directory / "slides.csv").write_text("slide,patient\ns0,a\ns1,a\n")
    training = {"data": "s0", "slides": [content_fingerprint(directory / "s0.tif")]}
    (summary,) = evaluate(directory, write_bundle(tmp_path / "model", training=training).folder).summaries
    assert summary["trained_on"] == ["s0.tif", "s1.tif"] and summary["headline"]["slides"] == 4
    (summary,) = evaluate(directory, tmp_path / "model", selection=Selection(("s1*", "s2*"))).summaries
    assert summary["trained_on"] == ["s1.tif"] and summary["headline"]["slides"] == 1


def test_a_slide_with_a_damaged_tile_is_evaluated_as_it_is_graded(tmp_path):
    path = write_tiff(tmp_path / "a.tif", render_layout(" ".join(["NNTTTTTT"] * 8), 0), downsamples=(1,))
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[-1])
        file.write(bytes(64))
    model = write_bundle(tmp_path / "model").folder
    (graded,), (evaluated,) = grade(path, model, dry_run=True), evaluate(path, model).slides
    assert 0 < graded.tiles < 64 and (evaluated["status"], evaluated["tiles"]) == (
        graded.status,
        graded.tiles,
    )


def test_evaluating_needs_no_training_library(cohort):
    block_imports = "import sys; sys.modules.update(dict.fromkeys(['torch', 'sklearn', 'timm', 'pnnx']))"
    command = [sys.executable, "-c", f"{block_imports}; from integration.cli import main; main()"]
    process = subprocess.run([*command, "evaluate", cohort, "--model", "synthetic-demo"], capture_output=True)
    assert process.returncode == 0, process.stderr
    process = subprocess.run(
        [*command, "train", cohort, "--recipe", "necrosis", "--out", "m"], capture_output=True
    )
    assert process.returncode == 2 and b'"train" extra' in process.stderr


@pytest.mark.parametrize(("name", "limit_bytes"), [("necrosis-starter", 15e6), ("synthetic-demo", 3e5)])
def test_the_shipped_models_are_small(name, limit_bytes):
    assert sum(path.stat().st_size for path in load_bundle(name).folder.iterdir()) <= limit_bytes


def test_starter_flags_its_training_slides_and_finds_no_necrosis_in_skin_or_prostate(shared_data):
    (summary,) = evaluate(shared_data / "sarcoma" / "qupath" / "project.qpproj", "necrosis-starter").summaries
    assert summary["figures_are_on_training_slides"] and summary["headline"]["tile_f1"] > 0.9
    biopsies = sorted((shared_data / "prostate").glob("*.tif"))[::20]
    other_tissue = evaluate([shared_data / "scanners" / "skin-he.svs", *biopsies], "necrosis-starter").slides
    assert len(other_tissue) > 4 and not any(line["label"] == "necrosis" for line in other_tissue)
    assert other_tissue[0]["regions"] == 0
