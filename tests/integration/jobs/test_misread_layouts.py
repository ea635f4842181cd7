"""A result that earlier rules computed from misread levels is replaced once."""

import slidegrade
from tests import slides
from tests.grading.readers import layouts


def test_only_a_slide_with_corrected_levels_is_graded_again(tmp_path, monkeypatch):
    slides.write_tiff(tmp_path / "complete.tif", layouts.SCAN)
    layouts.remove_tiles(slides.write_tiff(tmp_path / "sparse.tif", layouts.SCAN), 1, {0})

    def get_skipped_slides():
        results = slidegrade.grade(tmp_path, model="synthetic-demo")
        return [result.slide for result in results if result.status == "skipped"]

    with monkeypatch.context() as patch:
        patch.setattr("integration.jobs.writeback.RULE_REVISION", 1)
        assert get_skipped_slides() == []
    assert get_skipped_slides() == ["complete.tif"]
    assert get_skipped_slides() == ["complete.tif", "sparse.tif"]
