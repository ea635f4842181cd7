"""A complete file with an invalid offset is read or refused. Only an incomplete copy fails, and is retried."""

import struct

import numpy as np
import pytest
import tifffile

from grading.errors import FailedError, RefusedError
from grading.readers import open_slide
from tests import slides
from tests.grading.readers.support import read_pixels
from tests.grading.readers.test_converters import write_mirax

PIXELS = slides.generate_tissue(512, 512)
OPTIONS = {"tile": (128, 128), "compression": "zlib"}


def write_subifd_pyramid(path, is_bigtiff=False):
    with tifffile.TiffWriter(path, bigtiff=is_bigtiff) as writer:
        writer.write(PIXELS, subifds=2, **OPTIONS)
        for level in slides.build_pyramid(PIXELS, (2, 4)):
            writer.write(level, subfiletype=1, **OPTIONS)
    return path


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("is_bigtiff", [False, True])
@pytest.mark.parametrize("offset", [1, 5001, 0x7FFFFFF0, 0xFFFFFFFF])
@pytest.mark.parametrize("indices", [[0], [1], [0, 1]], ids=str)
def test_a_level_with_an_invalid_subifd_offset_is_ignored(tmp_path, name, is_bigtiff, offset, indices):
    path = write_subifd_pyramid(tmp_path / name, is_bigtiff)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tag = tiff.pages[0].tags["SubIFDs"]
        tag.overwrite([offset if index in indices else value for index, value in enumerate(tag.value)])
    with open_slide(path) as slide:
        assert len(slide.levels) == 3 - len(indices)
    assert np.array_equal(read_pixels(path), PIXELS)


@pytest.mark.parametrize("distance", [-(10**9), 1000], ids=["zero", "past the end"])
def test_an_invalid_subifd_offset_is_ignored_if_the_last_value_is_complete(tmp_path, distance):
    path = write_subifd_pyramid(tmp_path / "a.ome.tif")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["SubIFDs"].overwrite([max(0, path.stat().st_size + distance)] * 2)
    assert np.array_equal(read_pixels(path), PIXELS)


@pytest.mark.parametrize("is_preallocated", [False, True])
def test_an_incomplete_copy_of_a_subifd_pyramid_fails(tmp_path, is_preallocated):
    path = write_subifd_pyramid(tmp_path / "a.tif")
    data = path.read_bytes()
    with tifffile.TiffFile(path) as tiff:
        offsets = tiff.pages[0].subifds
    for length in (offset + distance for offset in offsets for distance in (-500, 0, 1, 10, 100, 1000)):
        if is_preallocated and length > offsets[1] + 100:
            continue  # only tiles of the last level are missing, which are reported as damaged
        path.write_bytes(data[:length].ljust(len(data) * is_preallocated, b"\0"))
        with pytest.raises(FailedError, match="being copied"):
            open_slide(path)


@pytest.mark.parametrize("offset", [5001, 0x7FFFFFF0])
def test_an_invalid_offset_to_the_next_page_is_refused(tmp_path, offset):
    tifffile.imwrite(path := tmp_path / "a.tif", PIXELS, **OPTIONS)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages.next_page_offset)
        file.write(struct.pack("<I", offset))
    with pytest.raises(RefusedError, match="invalid offset"):
        open_slide(path)


@pytest.mark.parametrize("offset", [0, 5, 7, 15, 19, 23, 35, 39, 47])
def test_a_corrupt_mirax_index_is_refused(tmp_path, offset):
    path = write_mirax(tmp_path)
    with (tmp_path / "scan/Index.dat").open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 4)
    with pytest.raises(RefusedError, match="OpenSlide cannot read"):
        open_slide(path)


@pytest.mark.parametrize("name", ["Index.dat", "Slidedat.ini"])
def test_a_truncated_mirax_file_fails(tmp_path, name):
    path = write_mirax(tmp_path)
    data = (tmp_path / "scan" / name).read_bytes()
    for length in range(0, len(data) - 8, 3):
        (tmp_path / "scan" / name).write_bytes(data[:length])
        with pytest.raises(FailedError):
            open_slide(path)
