import base64
from dataclasses import replace
from pathlib import Path

from integration.review.result_fields import FIELD_NAMES
from integration.review.reviewed_result import compute_reviewed_result


def test_jupyter_shows_the_heat_map_and_keeps_the_name_as_text(directory_slide):
    result = replace(directory_slide.grade(), slide="<script>.tif")
    html = result._repr_html_()
    assert base64.b64encode(Path(result.files, "heatmap.png").read_bytes()).decode() in html
    assert "&lt;script&gt;.tif" in html and "<script>" not in html
    assert "<img" not in directory_slide.grade(dry_run=True, force=True)._repr_html_()


def test_a_reviewed_result_provides_every_field(directory_slide):
    directory_slide.grade()
    snapshot = directory_slide.read()
    assert compute_reviewed_result(snapshot, snapshot.records["test"]).get_fields().keys() == set(FIELD_NAMES)
