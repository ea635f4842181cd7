import json
import unicodedata
from pathlib import Path

import pytest
import shapely
from click.testing import CliRunner

from integration.cli import main
from tests.bundles import write_bundle, write_mosaic
from tests.integration.folder.harness import build_feature, read_features, read_tree, write_features

TWO_REGIONS = "NNTTTTNN NNTTTTNN TTTTTTTT TTTTTTTT"


@pytest.fixture
def grade(tmp_path):
    write_bundle(tmp_path / "model")

    def grade(target, *options):
        result = CliRunner().invoke(
            main, ["grade", str(target), "--model", str(tmp_path / "model"), "--json", *options]
        )
        return [json.loads(line) for line in result.stdout.splitlines()]

    return grade


@pytest.fixture
def slides(tmp_path):
    (tmp_path / "slides/x").mkdir(parents=True)
    return tmp_path / "slides"


def test_equal_names_with_special_characters_get_separate_results_that_clean_removes(grade, slides):
    name = "=a é & b.tif"
    write_mosaic(slides / name, TWO_REGIONS)
    write_mosaic(slides / "x" / name, TWO_REGIONS.replace("N", "T"))
    before = read_tree(slides)
    assert [(row["slide"], row["label"]) for row in grade(slides)] == [
        (name, "necrosis"),
        (f"x/{name}", "no necrosis"),
    ]
    assert [row["status"] for row in grade(slides)] == ["skipped"] * 2
    assert CliRunner().invoke(main, ["clean", str(slides)]).exit_code == 0
    assert read_tree(slides) == before


def test_result_survives_unicode_normalisation_of_the_slide_name(grade, slides):
    slide = write_mosaic(slides / "é.tif", TWO_REGIONS)
    grade(slides)
    assert grade(slide.rename(slides / unicodedata.normalize("NFD", "é.tif")))[0]["status"] == "skipped"


def test_deletion_exported_over_the_regions_file_persists(grade, slides):
    write_mosaic(slides / "a.tif", TWO_REGIONS)
    (first,) = grade(slides)
    regions = Path(first["files"]) / "regions.geojson"
    kept, _ = read_features(regions)
    write_features(regions, [kept])
    for options in ((), ("--force",)):
        (row,) = grade(slides, *options)
        assert row["reviewed_fraction"] == pytest.approx(first["positive_fraction"] / 2, rel=0.01)
        assert [item["geometry"] for item in read_features(regions)] == [kept["geometry"]]


def test_exported_copy_of_predictions_is_neither_a_review_nor_an_outline(grade, slides):
    write_mosaic(slides / "a.tif", TWO_REGIONS)
    regions = Path(grade(slides)[0]["files"]) / "regions.geojson"
    write_features(slides / "a.geojson", read_features(regions))
    (row,) = grade(slides, "--force")
    assert (row["regions"], row["reviewed_label"], len(read_features(regions))) == (2, None, 2)
    assert grade(slides, "--within", "Necrosis (predicted)")[0]["status"] == "refused"


def test_invalid_annotation_file_fails_only_runs_that_need_it(grade, slides):
    for name in "ab":
        write_mosaic(slides / f"{name}.tif", TWO_REGIONS)
    (slides / "a.geojson").write_text('{"type": ')
    write_features(slides / "b.geojson", [build_feature(shapely.box(0, 0, 512, 512), "Tumor")])
    invalid_row, valid_row = grade(slides, "--within", "Tumor")
    assert (invalid_row["status"], valid_row["status"]) == (
        "failed",
        "graded",
    ) and "a.geojson" in invalid_row["reason"]
    assert [row["status"] for row in grade(slides)] == ["graded"] * 2
