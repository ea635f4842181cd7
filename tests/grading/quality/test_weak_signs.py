"""Swapped channels and faded stain with only weak signs. The alterations of the real tissue are synthetic."""

import imagecodecs
import numpy as np
import pytest
import tifffile

from grading.bundles.bundle import load_bundle
from grading.inference.prediction import Model
from grading.pipeline import grade_slide
from grading.quality.checks import StainWarning
from grading.readers import open_slide
from tests.grading.quality.test_stain_variation import SLIDE, fade_stain, get_warning


def test_swapped_channels_on_familiar_tissue_get_no_label(shared_data, tmp_path):
    pixels = tifffile.imread(shared_data / "sarcoma/Case-3-A15.tif")[:1450, :2700, ::-1]
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(256, 256), compression="jpeg")
    with open_slide(tmp_path / "a.tif") as slide:
        grade = grade_slide(slide, Model(load_bundle("necrosis-starter")), mpp=1)
    assert grade.review_reason == "unusual stain: the red and blue channels may be swapped"
    assert (grade.figures.label, grade.likely_label) == (None, None)


@pytest.mark.parametrize(
    ("columns", "strength"), [(np.s_[:1350], 0.1), (np.s_[1350:], 0.05)], ids=["loose", "dense"]
)
def test_a_very_faded_part_has_a_warning_after_jpeg_compression(shared_data, columns, strength):
    pixels = tifffile.imread(shared_data / "sarcoma/Case-3-A15.tif")[:1450, :2700]
    pixels[:, columns] = fade_stain(pixels[:, columns], strength)
    compressed = imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(pixels, level=80))
    assert get_warning(compressed) == StainWarning.FADED


def test_noisy_pinkish_glass_is_not_faded_tissue():
    noise = np.random.default_rng(0).normal((0, -1, 0), 4, SLIDE.shape)
    assert get_warning(np.clip(SLIDE + noise, 0, 255).round().astype(np.uint8)) == StainWarning.NONE
