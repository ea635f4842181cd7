import json

import pytest

from integration.datasets import LabelRules, evaluate
from tests.bundles import write_bundle
from tests.integration.datasets.cohort import RecordingProgress, write_cohort
from tests.integration.folder.test_annotation_files import read_snapshot


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.qpdata", "binary"),
        ("a.tif.MLD", "binary"),
        ("a.session.xml", "<session><graphic type='polygon'/></session>"),
        ("a.json", json.dumps({"shapes": [{"points": [[0, 0], [1, 1]]}]})),
    ],
)
def test_file_in_an_unsupported_format_is_listed_without_an_error(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    (tmp_path / "other.qpdata").write_text(content)
    snapshot = read_snapshot(tmp_path)
    assert (snapshot.unsupported_files, snapshot.faults) == ((name,), ())


def test_slide_with_an_unsupported_file_is_reported_and_not_negative(tmp_path):
    directory = tmp_path / "slides"
    directory.mkdir()
    write_cohort(directory, count=2)
    (directory / "slides.csv").unlink()
    (directory / "s0.geojson").rename(directory / "s0.qpdata")
    progress, model = RecordingProgress(), write_bundle(tmp_path / "model").folder
    result = evaluate(directory, model, rules=LabelRules(complete=True), progress=progress)
    assert any("s0.qpdata" in warning for warning in progress.warnings)
    assert {line["slide"]: line["true_label"] for line in result.slides}["s0.tif"] is None
