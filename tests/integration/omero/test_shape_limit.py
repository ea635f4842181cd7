"""The limit on the shapes of one image."""

import pytest

pytest.importorskip("omero")

from tests.integration.jobs.slide_fixture import SlideFixture
from tests.integration.omero.harness import OmeroHarness

pytestmark = pytest.mark.omero


def test_an_image_with_too_many_shapes_fails_and_keeps_its_result(owner, tmp_path, monkeypatch):
    slide = SlideFixture(OmeroHarness(owner), tmp_path)
    slide.grade()
    with monkeypatch.context() as patch:
        patch.setattr("integration.omero.rois.MAX_ANNOTATIONS", 0)
        result = slide.grade()
    assert (result.status, result.reason) == ("failed", "The image's ROIs exceed the limit of 0 shapes")
    assert slide.grade().status == "skipped"
