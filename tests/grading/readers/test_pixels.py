"""Compares decoded levels and regions with OpenSlide and with the source pixels."""

import io
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import openslide
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from grading.readers import jpeg, jpeg2000, open_slide
from grading.readers.openslide_slide import OpenSlideSlide
from grading.readers.sampling import read_scaled, resize, select_level
from tests import slides
from tests.grading.readers.support import compute_mean_difference, read_level, read_pixels

PIXELS = slides.generate_tissue(1024, 768)


def assert_matches_openslide(path):
    with open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        sizes = [(level.width_px, level.height_px) for level in slide.levels]
        for level, size in enumerate(reference.level_dimensions):
            region_size = min(size[0], 1500), min(size[1], 1500)
            expected = np.asarray(reference.read_region((0, 0), level, region_size).convert("RGB"))
            assert np.array_equal(slide.read(sizes.index(size), 0, 0, *region_size), expected)


@pytest.mark.parametrize(
    "name",
    [
        "scanners/skin-he.svs",
        "scanners/jpeg2000-no-pixel-size.svs",
        "scanners/overview-only.dcm",
        "scanners/fluorescence.ndpi",
        "sarcoma/Case-3-A12.tif",
        "prostate/1547c01d.tif",
    ],
)
def test_real_files_match_openslide(shared_data, name):
    assert_matches_openslide(shared_data / name)


@pytest.mark.parametrize("write", [slides.write_tiff, slides.write_svs])
@pytest.mark.parametrize("compression", ["jpeg", "lzw"])
def test_synthetic_files_match_openslide(tmp_path, write, compression):
    assert_matches_openslide(write(tmp_path / "a.tif", PIXELS, compression=compression))


@pytest.fixture(scope="module")
def lossless_slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("boxes") / "a.tif"
    with open_slide(slides.write_tiff(path, PIXELS[:301, :413], compression="zstd", tile=(48, 80))) as slide:
        yield slide


@given(st.lists(st.integers(0, 413), min_size=2, max_size=2, unique=True).map(sorted), st.integers(0, 300))
def test_any_region_equals_the_source_pixels(lossless_slide, x_range, top):
    left, right = x_range
    box = lossless_slide.read(0, left, top, right - left, 301 - top)
    assert np.array_equal(box, PIXELS[top:301, left:right])


@pytest.mark.parametrize(("compression", "tolerance"), [("jpeg", 3), (33005, 15)])
def test_a_single_level_also_decodes_at_reduced_scale(tmp_path, compression, tolerance):
    path = slides.write_svs(tmp_path / "a.svs", PIXELS[:400, :400], downsamples=(1,), compression=compression)
    with open_slide(path) as slide:
        assert [level.downsample_x for level in slide.levels] == [1, 2, 4, 8]
        for index, level in enumerate(slide.levels):
            expected = resize(read_level(slide), (level.width_px, level.height_px))
            assert compute_mean_difference(read_level(slide, index), expected) < tolerance


@pytest.mark.parametrize("reduction", [2, 4, 8])
def test_reduced_jpeg_2000_decoding_matches_openjpeg(reduction):
    data = imagecodecs.jpeg2k_encode(PIXELS[:240, :240].copy(), level=45, reversible=False)
    image = Image.open(io.BytesIO(data))
    image.reduce = reduction.bit_length() - 1
    image.load()
    assert np.array_equal(jpeg2000.decode_tile(data, False, reduction, (240, 240)), np.asarray(image))


def test_a_tile_that_concurrent_reads_overlap_is_decoded_once(tmp_path, monkeypatch):
    calls, decode_tile = [], jpeg.decode_tile
    monkeypatch.setattr(
        jpeg, "decode_tile", lambda *arguments: calls.append(arguments) or decode_tile(*arguments)
    )
    with open_slide(slides.write_svs(tmp_path / "a.svs", PIXELS)) as slide, ThreadPoolExecutor(4) as pool:
        origins = [(x, y) for y in range(0, 768, 256) for x in range(0, 1024, 256)]
        list(pool.map(lambda origin: slide.read(0, *origin, 256, 256), origins))
    assert len(calls) == 5 * 4


@pytest.mark.parametrize("opener", [open_slide, OpenSlideSlide])
def test_coordinates_are_exact_on_a_level_with_rounded_dimensions(tmp_path, opener):
    pixels = slides.generate_blank(16_003, 259)
    pixels[64:192, 15_744:15_872] = 0
    path = tmp_path / "a.tif"
    with slides.tifffile.TiffWriter(path) as writer:
        for step in (1, 4):
            level = pixels[: 259 // step * step : step, : 16_003 // step * step : step]
            writer.write(level, tile=(256, 256), compression="zstd", subfiletype=int(step > 1), metadata=None)
    with opener(path) as slide:
        assert slide.levels[select_level(slide, 4, 4)].width_px == 4000
        tile = read_scaled(slide, (15_680, 0, 256, 256), (64, 64))
    assert np.array_equal(tile < 128, pixels[0:256:4, 15_680:15_936:4] < 128)


def test_crop_to_bounds_sets_the_origin(tmp_path):
    path = slides.write_scn(tmp_path / "a.scn", PIXELS, offset_px=(2048, 1024))
    with open_slide(path) as cropped, open_slide(path, crop_to_bounds=False) as uncropped:
        assert (cropped.width_px, cropped.height_px, uncropped.width_px) == (1024, 768, 8192)
        assert np.array_equal(uncropped.read(0, 2048, 1024, 1024, 768), read_level(cropped))
        assert compute_mean_difference(read_level(cropped, 1), resize(PIXELS, (256, 192))) < 8
        assert (uncropped.read(0, 0, 0, 64, 64) == 255).all()
    assert compute_mean_difference(read_pixels(path), PIXELS) < 6


def test_label_and_macro_are_not_levels(tmp_path):
    with open_slide(slides.write_svs(tmp_path / "a.svs", PIXELS[:, :768])) as slide:  # square, like the label
        for level in range(len(slide.levels)):
            assert read_level(slide, level).mean(axis=(0, 1)) == pytest.approx(
                PIXELS.mean(axis=(0, 1)), abs=5
            )
