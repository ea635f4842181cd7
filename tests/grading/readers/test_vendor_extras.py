"""The Olympus VSI and Philips iSyntax readers, on synthetic files."""

import os
import shutil

import cv2
import numpy as np
import pytest

from grading import errors
from grading.errors import FailedError, RefusedError
from grading.readers import open_slide
from grading.slide import Spacing
from tests import slides
from tests.grading.readers.support import compute_mean_difference, read_level, read_pixels
from tests.grading.readers.vendor_files import write_isyntax, write_vsi

PIXELS = slides.generate_tissue(700, 530)
OTHER_PIXELS = slides.generate_tissue(600, 530, seed=1)


@pytest.mark.parametrize(("name", "extra"), [("a.vsi", "vsi"), ("a.iSyntax", "isyntax")])
def test_a_missing_extra_refuses_the_slide_with_the_install_command(tmp_path, monkeypatch, name, extra):
    monkeypatch.setitem(errors.EXTRAS, extra, ("module_that_is_not_installed",))
    (tmp_path / name).write_bytes(b"content")
    with pytest.raises(RefusedError, match=rf'pip install ".\[{extra}\]"'):
        open_slide(tmp_path / name)


class TestVsi:
    @pytest.fixture(autouse=True)
    def require_slideio(self):
        pytest.importorskip("slideio")

    @pytest.mark.parametrize("name", ["a.vsi", os.fsdecode(b"n\xe9crose.vsi")])
    def test_the_scan_is_read_and_the_overview_is_not(self, tmp_path, name):
        with open_slide(write_vsi(tmp_path / name, [PIXELS], spacing_um=0.35)) as slide:
            assert slide.spacing.x_um == pytest.approx(0.35)
            assert [level.downsample_x for level in slide.levels] == [1, 2, 4]
            assert compute_mean_difference(read_level(slide), PIXELS) < 3
            assert (
                compute_mean_difference(
                    read_level(slide, 1), cv2.resize(PIXELS, (350, 265), interpolation=cv2.INTER_AREA)
                )
                < 3
            )

    def test_several_scans_need_a_series(self, tmp_path):
        path = write_vsi(tmp_path / "a.vsi", [PIXELS, OTHER_PIXELS])
        with pytest.raises(RefusedError, match="2 scans"):
            open_slide(path)
        with pytest.raises(RefusedError, match="Series 0"):
            open_slide(path, series=0)
        assert compute_mean_difference(read_pixels(path, series=2), OTHER_PIXELS) < 3

    @pytest.mark.parametrize("is_truncated", [False, True])
    def test_a_missing_scan_fails_instead_of_selecting_the_other(self, tmp_path, is_truncated):
        path = write_vsi(tmp_path / "a.vsi", [PIXELS, OTHER_PIXELS])
        if is_truncated:
            os.truncate(tmp_path / "_a_/stack10002/frame_t.ets", 5000)
        else:
            shutil.rmtree(tmp_path / "_a_/stack10002")
        with pytest.raises(FailedError, match="1 of its 2 scans"):
            open_slide(path)

    def test_a_tile_origin_that_slideio_ignores_is_refused(self, tmp_path):
        with pytest.raises(RefusedError, match="tile origin"):
            open_slide(write_vsi(tmp_path / "a.vsi", [PIXELS], tile_origin=(0, -37)))

    def test_a_symbolic_link_finds_the_data_directory_of_its_target(self, tmp_path):
        (tmp_path / "link.vsi").symlink_to(write_vsi(tmp_path / "share/a.vsi", [PIXELS]))
        assert compute_mean_difference(read_pixels(tmp_path / "link.vsi"), PIXELS) < 3


class TestISyntax:
    @pytest.fixture
    def path(self, tmp_path):
        pytest.importorskip("isyntax")
        return write_isyntax(tmp_path / "a.isyntax", PIXELS)

    def test_levels_pixel_size_and_colours(self, path):
        expected = cv2.blur(PIXELS, (7, 7))
        with open_slide(path) as slide:
            assert slide.spacing == Spacing(0.5, 0.5)
            assert [(level.width_px, level.downsample_x) for level in slide.levels] == [(700, 1), (350, 2)]
            assert compute_mean_difference(read_level(slide), expected) < 5
            assert compute_mean_difference(read_level(slide, 1), expected[1::2, 1::2]) < 5
            assert np.array_equal(slide.read(0, 300, 200, 64, 32), read_level(slide)[200:232, 300:364])

    def test_a_missing_pixel_size_does_not_default_to_one_micrometre(self, path):
        with open_slide(write_isyntax(path, PIXELS, spacing_um=0)) as slide:
            assert slide.spacing is None

    @pytest.mark.parametrize("is_preallocated", [False, True])
    @pytest.mark.parametrize("fraction", [0.005, 0.5])
    def test_an_incomplete_copy_fails(self, path, fraction, is_preallocated):
        size = path.stat().st_size
        os.truncate(path, int(size * fraction))
        if is_preallocated:
            os.truncate(path, size)
        with pytest.raises(FailedError, match="truncated"):
            read_pixels(path)

    def test_a_header_that_crashes_libisyntax_is_refused(self, path):
        path.write_bytes(path.read_bytes().replace(b'Element="0x2009"', b'Element="0x2999"'))
        with pytest.raises(RefusedError, match="libisyntax cannot read"):
            open_slide(path)

    def test_other_content_is_refused(self, path):
        slides.write_tiff(path, PIXELS)
        with pytest.raises(RefusedError, match="not a Philips iSyntax"):
            open_slide(path)
