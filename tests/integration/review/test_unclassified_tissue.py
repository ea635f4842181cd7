"""Rejecting a slide's regions is no verdict on its tissue that was not classified."""

import cv2
import numpy as np

from tests.bundles import draw_mosaic
from tests.integration.jobs.slide_fixture import LARGE, SLIDE
from tests.slides import write_tiff


def test_a_rejection_gives_no_negative_label_beside_a_blurred_area(directory_slide):
    fixture, pixels = directory_slide, draw_mosaic("TTTTTTTTTT " + "TNNTTTTTTT " * 2 + "TTTTTTTTTT " * 7)
    blurred = np.s_[512:1024, 512:1152]
    pixels[blurred] = cv2.GaussianBlur(pixels[blurred], (0, 0), 4)
    write_tiff(fixture.harness.directory / f"{SLIDE}.tif", pixels)
    assert fixture.grade().label == "necrosis"
    fixture.draw(LARGE, "reject")
    result = fixture.grade()
    assert (result.reviewed_fraction, result.reviewed_label, result.reviewed_score) == (0, None, None)
    fixture.set(review="accept")
    assert fixture.grade().reviewed_label == "no necrosis"
