import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grading.errors import RefusedError
from grading.readers import views
from grading.slide import Level, Slide, Spacing

PIXELS = np.random.default_rng(0).integers(0, 255, (24, 40, 3), np.uint8)


class TwoLevelSlide(Slide):
    levels = (Level(40, 24), Level(10, 6, 4.0, 4.0))
    spacing = Spacing(0.25, 0.5)
    closed = False

    def read(self, level, x, y, width, height):
        pixels = PIXELS[:: 4**level, :: 4**level]
        assert 0 <= x < x + width <= pixels.shape[1] and 0 <= y < y + height <= pixels.shape[0]
        return pixels[y : y + height, x : x + width]

    def close(self):
        self.closed = True


@given(st.integers(0, 3), st.booleans(), st.booleans(), st.integers(0, 1), st.data())
def test_any_box_of_a_stack_of_views_is_that_box_of_the_transformed_image(turns, flip_x, flip_y, level, data):
    cropped = views.CroppedSlide(TwoLevelSlide(), -4, 8, 32, 20)
    slide = views.FlippedSlide(views.rotate_slide(cropped, turns), left_right=flip_x, top_bottom=flip_y)
    padded = np.pad(PIXELS, ((0, 4), (4, 0), (0, 0)), constant_values=255)[8 : 28 : 4**level, : 32 : 4**level]
    expected = np.rot90(padded, -turns)[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
    assert (slide.levels[level].height_px, slide.levels[level].width_px) == expected.shape[:2]
    (top, bottom), (left, right) = (
        sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2)))
        for size in expected.shape[:2]
    )
    pixels = slide.read(level, left, top, right - left, bottom - top)
    assert np.array_equal(pixels, expected[top:bottom, left:right]) and pixels.flags.c_contiguous


def test_a_quarter_turn_swaps_the_pixel_size_and_closing_reaches_the_source():
    source = TwoLevelSlide()
    with views.rotate_slide(source, 1) as slide:
        assert slide.spacing == Spacing(0.5, 0.25)
        assert views.RecalibratedSlide(slide, Spacing(1, 2)).spacing == Spacing(1, 2)
    assert source.closed


def test_a_crop_outside_the_slide_is_refused():
    with pytest.raises(RefusedError, match="outside"):
        views.CroppedSlide(TwoLevelSlide(), 40, 0, 10, 10)
