"""Truncated, corrupt, oversized and non-RGB files."""

import random
import struct
import zlib
from contextlib import suppress

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from grading.errors import DamagedRegionError, FailedError, RefusedError, SlidegradeError
from grading.readers import open_slide
from grading.readers.openslide_slide import OpenSlideSlide
from tests import slides
from tests.grading.readers.support import compute_mean_difference, read_level

PIXELS = slides.generate_tissue(512, 512)
WRITERS = {
    "a.tif": lambda path: slides.write_tiff(path, PIXELS),
    "a.svs": lambda path: slides.write_svs(path, PIXELS),
    "a.ome.tif": lambda path: slides.write_ome_tiff(path, {"scan": PIXELS}, compression="jpeg"),
    "a.scn": lambda path: slides.write_scn(path, PIXELS),
    "strips.tif": lambda path: Image.fromarray(PIXELS).save(path, compression="tiff_lzw"),
    "raw.tif": lambda path: tifffile.imwrite(path, PIXELS),
    "a.png": lambda path: Image.fromarray(PIXELS).save(path),
    "a.jpg": lambda path: Image.fromarray(PIXELS).save(path),
    "level-1.dcm": lambda path: slides.write_dicom(path.parent, PIXELS),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_truncated_at_any_offset_fails_to_open(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    data = path.read_bytes()
    for length in (0, 2, 6, 100, 300, *(len(data) * tenth // 10 for tenth in range(1, 10)), len(data) - 40):
        path.write_bytes(data[:length])
        with pytest.raises(FailedError, match="being copied"):
            open_slide(path)


@pytest.mark.parametrize("name", WRITERS)
def test_an_incomplete_preallocated_copy_fails_to_open(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    data = path.read_bytes()
    for copied_bytes in (0, len(data) // 2):
        path.write_bytes(data[:copied_bytes].ljust(len(data), b"\0"))
        if copied_bytes and name == "raw.tif":
            continue  # uncompressed zeros are black pixels
        with pytest.raises(FailedError, match="being copied"):
            open_slide(path)


def test_a_dicom_directory_fails_while_any_level_is_incomplete(tmp_path):
    level = slides.write_dicom(tmp_path, PIXELS) / "level-1.dcm"
    for length in (5000, 150, 0):
        level.write_bytes(level.read_bytes()[:length])
        with pytest.raises(FailedError, match="level-1"):
            open_slide(tmp_path)


def test_missing_files_fail(tmp_path):
    (tmp_path / "a.mrxs").write_bytes(b"\xff\xd8\xff")
    for name, reason in [("gone.svs", r"gone\.svs"), ("a.mrxs", "requires the sibling directory")]:
        with pytest.raises(FailedError, match=reason):
            open_slide(tmp_path / name)


@pytest.mark.parametrize("opener", [open_slide, OpenSlideSlide])
@pytest.mark.parametrize("compression", ["jpeg", "zlib", 33005])
def test_one_corrupt_tile_leaves_the_rest_readable(tmp_path, opener, compression):
    path = slides.damage_tiles(slides.write_svs(tmp_path / "a.svs", PIXELS, compression=compression), [0])
    with opener(path) as slide:
        for _ in range(2):
            with pytest.raises(DamagedRegionError):
                slide.read(0, 10, 10, 100, 100)
            assert compute_mean_difference(slide.read(0, 256, 256, 200, 200), PIXELS[256:456, 256:456]) < 6


def test_a_truncated_jpeg_tile_raises_instead_of_decoding_as_grey(tmp_path):
    path = slides.write_tiff(tmp_path / "a.tif", PIXELS)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[0] + tiff.pages[0].databytecounts[0] // 2)
        file.write(b"\xff\xd9")
    with open_slide(path) as slide, pytest.raises(DamagedRegionError):
        slide.read(0, 0, 0, 256, 256)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_random_header_corruption_gives_pixels_or_a_slidegrade_error(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    data, rng = path.read_bytes(), random.Random(0)
    for _ in range(40):
        corrupted = bytearray(data)
        for _ in range(2):
            corrupted[rng.choice((1, 1, -1)) * rng.randrange(400)] = rng.randrange(256)
        path.write_bytes(corrupted)
        with suppress(SlidegradeError), open_slide(path) as slide:
            size = min(slide.width_px, 300), min(slide.height_px, 300)
            pixels = slide.read(0, 0, 0, *size)
            assert (pixels.shape, pixels.dtype) == ((size[1], size[0], 3), np.uint8)


@pytest.mark.parametrize(
    ("data", "options", "reason"),
    [
        (PIXELS[..., 0], {}, "greyscale"),
        (np.zeros((5, 64, 64), np.uint16), {"ome": True, "metadata": {"axes": "CYX"}}, "5 channels"),
        (np.zeros((2, 64, 64), np.uint16), {}, "2 channels"),
        (np.stack([PIXELS] * 2), {"ome": True, "metadata": {"axes": "ZYXS"}}, "2 focal planes"),
        (np.stack([PIXELS] * 2), {}, "2 focal planes"),
        (PIXELS.astype(np.float32), {"photometric": "rgb"}, "float32"),
        (np.zeros((64, 64, 4), np.uint8), {"photometric": "separated"}, "not stored as RGB"),
        (np.zeros((2001, 2, 2), np.uint8), {}, "2,000 pages"),
    ],
)
def test_tiffs_that_are_not_one_rgb_image_are_refused(tmp_path, data, options, reason):
    tifffile.imwrite(tmp_path / "a.tif", data, **options)
    with pytest.raises(RefusedError, match=reason):
        open_slide(tmp_path / "a.tif")


def test_other_content_is_refused(tmp_path):
    (tmp_path / "a.svs").write_text("<html>Sign in</html>")
    Image.fromarray(PIXELS).convert("L").save(tmp_path / "a.png")
    radiograph = pydicom.dcmread(slides.write_dicom(tmp_path, PIXELS, downsamples=(1,)) / "level-1.dcm")
    radiograph.SOPClassUID = pydicom.uid.CTImageStorage
    radiograph.save_as(tmp_path / "level-1.dcm")
    for name, reason in [
        ("a.svs", "not a slide"),
        ("a.png", "greyscale"),
        ("level-1.dcm", "not a whole-slide"),
    ]:
        with pytest.raises(RefusedError, match=reason):
            open_slide(tmp_path / name)


def test_an_oversized_png_is_refused_before_it_is_decoded(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(PIXELS).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(RefusedError, match="tiled TIFF"):
        open_slide(path)


@pytest.mark.parametrize(("side_px", "reason"), [(50_000, "tiled TIFF"), (2_000_000, "a side must be")])
def test_an_oversized_tiff_is_refused_before_it_is_decoded(tmp_path, side_px, reason):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, compression="zlib", rowsperstrip=512, metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[tag].overwrite(side_px)
    with pytest.raises(RefusedError, match=reason):
        open_slide(tmp_path / "a.tif")


def test_an_oversized_sparse_tiff_without_a_pyramid_is_refused(tmp_path):
    options = {"shape": (256_000, 256_000, 3), "dtype": "uint8", "tile": (4000, 4000), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", iter([b"x", *[b""] * 4095]), **options)
    with pytest.raises(RefusedError, match="with a pyramid"):
        open_slide(tmp_path / "a.tif")


def test_openslide_fails_if_the_open_file_is_truncated(tmp_path):
    # With a second level, opening would compare the levels and leave their tiles in OpenSlide's cache.
    with open_slide(slides.write_dicom(tmp_path, PIXELS, downsamples=(1,))) as slide:
        (tmp_path / "level-1.dcm").write_bytes(b"")
        with pytest.raises(FailedError, match="truncated"):
            read_level(slide)


def test_the_tiff_reader_fails_if_the_open_file_is_truncated(tmp_path):
    path = slides.write_tiff(tmp_path / "a.tif", PIXELS)
    with open_slide(path) as slide, path.open("r+b") as file:
        file.truncate(2000)
        with pytest.raises(FailedError, match="truncated"):
            read_level(slide)
